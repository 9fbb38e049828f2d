"""What looks like a hang and is not. Each takes a server that is up, and proves it was well.

One that first has to prepare the server returns the time at which the real work began.
"""

import time

from benchmarks.detection import strikes
from benchmarks.detection.scoring import SLOW_WITHIN
from benchmarks.detection.server import Broken, Server
from benchmarks.detection.settings import STEP_COUNTER_GRACE
from tests.e2e.real_vllm.server import MODEL

HOLD = STEP_COUNTER_GRACE + 20  # longer than the most patient watcher waits
_FATAL = "\ntorch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB\n"


def slow_start(server: Server) -> float:
    """The work is over by now, and counts from when it began."""
    server.wait_for_answers(server.submit(2))
    return strikes.when_planted_fault_strikes(server)


def overload(server: Server) -> None:
    server.wait_for_answers(*(server.submit(400) for _ in range(6)))


def long_prefill(server: Server) -> None:
    server.wait_for_answers(server.submit(1, prompt=list(range(1000, 1510))))


def pause(server: Server) -> None:
    kept = server.start_long_request()
    _hold(server, "/pause?mode=keep", "/resume")
    server.wait_for_answers(kept)


def sleep(server: Server) -> None:
    _hold(server, "/sleep", "/wake_up")
    server.wait_for_answers(server.submit(2))


def quote_a_fatal_error(server: Server) -> None:
    plain = {"model": MODEL, "prompt": _FATAL, "max_tokens": 1}
    chat = {"model": MODEL, "messages": [{"role": _FATAL, "content": _FATAL}]}
    for path, body in [
        ("/v1/completions", plain | {"stop": [_FATAL]}),
        ("/v1/completions", plain | {"model": _FATAL}),
        ("/v1/completions", plain | {"max_tokens": _FATAL}),
        ("/v1/completions", plain | {"structured_outputs": {"grammar": _FATAL}}),
        ("/v1/chat/completions", chat),
    ]:
        server.call(path, body, timeout=60, headers={"X-Request-Id": _FATAL.strip()})
    server.lab.waiter.sleep(20)  # longer than we take to act on a real one
    if "CUDA out of memory" not in server.daemon.stdout.read_text(errors="replace"):
        raise Broken("the server did not log the quoted error")
    server.wait_for_answers(server.submit(2))


def first_request_then_overload(server: Server) -> None:
    server.wait_for_answers(server.submit(2))
    if server.struck_at() is None:
        raise Broken("the planted compile did not take place")
    with server.lab.alone():
        overload(server)


def slow_steps(server: Server) -> float:
    with server.lab.alone():
        struck_at, clients = strikes.slow_down(server)
    server.lab.waiter.sleep(struck_at + max(HOLD, SLOW_WITHIN) - time.time())
    clients.finish()
    return struck_at


def always_slow(server: Server) -> None:
    """Five steps of 55 s outlast the deadlines for a first request, a stall and a crawl."""
    server.wait_for_answers(server.submit(5))
    if server.struck_at() is None:
        raise Broken("the steps were not slowed")


def _hold(server: Server, hold: str, release: str) -> None:
    _order(server, hold)
    server.lab.waiter.sleep(HOLD)
    _order(server, release)


def _order(server: Server, path: str) -> None:
    status, text = server.call(path, {}, timeout=60)
    if status != 200:
        raise Broken(f"{path} gave {status}: {text}")
