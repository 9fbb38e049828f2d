"""The output of a busy server, in vLLM's formats. No two lines are alike."""

from collections.abc import Callable, Iterator, Sequence
from itertools import count
from random import Random
from typing import NamedTuple

_WORDS = ("how", "do", "I", "explain", "the", "report", "for", "a", "model", "error", "in", "brief")


class Pids(NamedTuple):
    frontend: int = 100
    engine: int = 200
    workers: Sequence[int] = (300, 301)


class Line(NamedTuple):
    header: str
    message: str


def _logged(name: str, pid: int, level: str, place: str, number: int, message: str) -> Line:
    second = number // 1000
    time = f"{second // 3600 % 24:02}:{second // 60 % 60:02}:{second % 60:02}"
    return Line(f"({name} pid={pid}) {level} 03-14 {time} [{place}] ", message)


def requests(pids: Pids) -> Iterator[Line]:
    """The access log and --enable-log-requests: nearly all of it is clients' text."""
    random = Random(0)
    for n in count():
        name, api = f"cmpl-{random.getrandbits(64):016x}-0", ("APIServer", pids.frontend, "INFO")
        prompt = " ".join(random.choices(_WORDS, k=random.randrange(4, 24)))
        params = f"SamplingParams(n=1, temperature=0.7, max_tokens={random.randrange(1, 999)})"
        received = f"Received request {name}: prompt: '{prompt}', params: {params}."
        yield _logged(*api, "request_logger.py:63", n, received)
        yield _logged(*api, "async_llm.py:420", n, f"Added request {name}.")
        client = f"10.0.{n % 251}.{n % 241}:{32768 + n % 28000}"
        access = f'{client} - "POST /v1/completions HTTP/1.1" 200 OK'
        yield Line(f"(APIServer pid={pids.frontend}) INFO:     ", access)
        if n % 10_000 == 0:
            statistics = (
                f"Engine 000: Avg prompt throughput: {n + 1}.0 tokens/s, Avg generation "
                "throughput: 812.4 tokens/s, Running: 8 reqs, Waiting: 0 reqs"
            )
            yield _logged(*api, "loggers.py:310", n, statistics)


def debugging(pids: Pids) -> Iterator[Line]:
    """VLLM_LOGGING_LEVEL=DEBUG and NCCL_DEBUG=INFO: all of it is kept as evidence."""
    for n in count():
        iteration = f"Iteration({n}): 1 context requests, {n % 512} context tokens, 7 generation"
        yield _logged("EngineCore", pids.engine, "DEBUG", "core.py:382", n, iteration)
        for rank, pid in enumerate(pids.workers):
            batch = f"Running batch with cudagraph_mode: NONE, batch_descriptor: (num_tokens={n})"
            yield _logged(f"Worker_TP{rank}", pid, "DEBUG", "gpu_model_runner.py:3921", n, batch)
            collective = f"AllReduce: opCount {n:x} sendbuff 0x7f{n:010x} count 4096 datatype 9"
            yield Line("", f"node1:{pid}:{pid} [{rank}] NCCL INFO {collective}")


MIXES: dict[str, Callable[[Pids], Iterator[Line]]] = {"requests": requests, "debugging": debugging}
