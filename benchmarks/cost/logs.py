"""The output of a busy server, in vLLM's formats."""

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


Mix = Callable[[Pids], Iterator[Line]]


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


def tracebacks(pids: Pids) -> Iterator[Line]:
    """Every request fails, by turns in the API server and in a worker that goes on."""
    for n in count():
        if n % 2:
            who, opener = ("APIServer", pids.frontend), "Error in preprocessing prompt inputs"
        else:
            who, opener = ("Worker_TP0", pids.workers[0]), f"Could not load adapter {n}"
        messages = [opener, "Traceback (most recent call last):"]
        for depth in range(12):
            messages.append(f'  File "/venv/vllm/module_{depth}.py", line {n % 997}, in call')
            messages += [f"    return self.inner_{depth}(request)", f"           {'^' * 21}"]
        messages.append(f"ValueError: item {n} is not valid")
        yield from (_logged(*who, "ERROR", "handler.py:252", 40 * n, text) for text in messages)


def only_errors(pids: Pids) -> Iterator[Line]:
    """The worst case: no line can take the shortcut."""
    for n in count():
        message = f"RuntimeError: CUDA error: an illegal memory access was encountered ({n})"
        yield _logged("Worker_TP0", pids.workers[0], "ERROR", "worker.py:9", n, message)


MIXES: dict[str, Mix] = {"requests": requests, "debugging": debugging, "tracebacks": tracebacks}
