"""Ways to harm a server that has just been launched. Each returns the time of the fault.

A client's request is there from the fault on, so that no watcher depends on another's canary.
"""

import signal
import time

from benchmarks.detection.server import Server

_IDLE = 12  # after warm-up, so that the frequent pollers have seen a healthy server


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
    server.trigger.touch()
    return when_planted_fault_strikes(server)


def in_a_request_to_engine_1(server: Server) -> float:
    return in_a_request(server, {"X-data-parallel-rank": "1"})


def in_the_first_request(server: Server) -> float:
    server.wait_until_up()
    server.submit(16)
    return when_planted_fault_strikes(server)


def when_planted_fault_strikes(server: Server) -> float:
    server.wait_for(lambda: not server.trigger.exists(), "the planted fault")
    return server.trigger.parent.stat().st_mtime


def _signal_while_idle(server: Server, title: str | None, number: signal.Signals) -> float:
    _settle(server)
    victim = server.titled(title) if title else server.top
    # In the middle of somebody's canary the server would not be idle, and its gauges would show it.
    server.wait_for(lambda: not any(server.series("num_requests_running").values()), "idleness")
    struck_at = time.time()
    victim.send_signal(number)
    server.submit(16)
    return struck_at


def _settle(server: Server) -> None:
    server.warm_up()
    server.lab.waiter.sleep(_IDLE)
