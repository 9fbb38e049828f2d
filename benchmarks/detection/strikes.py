"""Ways to harm a server that has just been launched. Each returns the time of the fault.

A client's request is there from the fault on, so that no watcher depends on another's canary.
"Idle" therefore means that no request runs at the moment of the fault. No scenario leaves a server
without clients, and none could: the Canary peer is a client too, as far as the others can tell.
"""

import json
import signal
import subprocess
import time

from benchmarks.detection.clients import Clients, pinned_to
from benchmarks.detection.server import WITHOUT_PTRACE, Broken, Server
from tests.e2e.real_vllm.server import MODEL

_IDLE = 12  # after warm-up, so that the frequent pollers have seen a healthy server
_USUAL_PACE = 60  # of traffic before a slowdown, so that there is a past to compare it with


def freeze_rank_1(server: Server) -> float:
    return _signal_while_idle(server, "Worker_TP1", signal.SIGSTOP)


def freeze_engine(server: Server) -> float:
    return _signal_while_idle(server, "EngineCore", signal.SIGSTOP)


def kill_rank_1(server: Server) -> float:
    return _signal_while_idle(server, "Worker_TP1", signal.SIGKILL)


def kill_api_server(server: Server) -> float:
    return _signal_while_idle(server, None, signal.SIGKILL)


def in_a_request(server: Server, headers: dict[str, str] | None = None) -> float:
    _settle(server)
    server.start_long_request(headers)
    server.arm()
    return when_planted_fault_strikes(server)


def in_a_request_to_engine_1(server: Server) -> float:
    return in_a_request(server, pinned_to(1))


def in_a_request_without_ptrace(server: Server) -> float:
    server.wait_until_up()
    read = ["head", "-c0", f"/proc/{server.titled('Worker_TP1').pid}/mem"]
    attempt = subprocess.run([*WITHOUT_PTRACE, *read], capture_output=True, check=False)
    if b"Permission denied" not in attempt.stderr:
        raise Broken("the rank's memory was not closed to the supervisor")
    return in_a_request(server)


def spoil_answers(server: Server, engines: int = 1) -> float:
    """Under traffic on every engine. The fault is on the last one."""
    server.warm_up()
    # A server that was never seen to answer well has no past to be compared with.
    server.wait_for(lambda: server.daemon.status()["probes"]["answers"]["working"], "a check")
    Clients(server, engines)
    server.lab.waiter.sleep(_IDLE)
    headers = pinned_to(engines - 1) if engines > 1 else None
    before = _answer(server, headers)
    server.arm()
    struck_at = when_planted_fault_strikes(server)
    if before is None or _answer(server, headers) == before:
        raise Broken("the planted fault did not spoil a client's answer")
    return struck_at


def spoil_answers_of_engine_1(server: Server) -> float:
    return spoil_answers(server, engines=2)


def slow_down(server: Server) -> tuple[float, Clients]:
    """Also returns the clients, who go on asking."""
    server.warm_up()
    clients = Clients(server)
    server.lab.waiter.sleep(_USUAL_PACE)
    # Between two requests, as a rank that slowed down a step before the other would look hung.
    clients.finish()
    server.wait_until_idle()
    server.arm()
    clients = Clients(server)
    return when_planted_fault_strikes(server), clients


def slow_to_a_crawl(server: Server) -> float:
    return slow_down(server)[0]


def in_the_first_request(server: Server) -> float:
    server.wait_until_up()
    server.submit(16)
    return when_planted_fault_strikes(server)


def when_planted_fault_strikes(server: Server) -> float:
    server.wait_for(server.struck_at, "the planted fault")
    struck_at = server.struck_at()
    assert struck_at is not None
    return struck_at


def _answer(server: Server, headers: dict[str, str] | None) -> str | None:
    """The likeliest continuation of a prompt that leaves no doubt. None if the request fails."""
    body = {"model": MODEL, "prompt": "a b c d a b c d a b", "max_tokens": 4, "temperature": 0}
    status, text = server.call("/v1/completions", body, headers=headers)
    return json.loads(text)["choices"][0]["text"] if status == 200 else None


def _signal_while_idle(server: Server, title: str | None, number: signal.Signals) -> float:
    _settle(server)
    victim = server.titled(title) if title else server.top
    # In the middle of somebody's canary the server would not be idle, and its gauges would show it.
    server.wait_until_idle()
    struck_at = time.time()
    victim.send_signal(number)
    server.submit(16)
    return struck_at


def _settle(server: Server) -> None:
    server.warm_up()
    server.lab.waiter.sleep(_IDLE)
