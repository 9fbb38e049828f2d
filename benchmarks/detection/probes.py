"""The watchers that need no program of their own. Each yields its alerts until it is stopped."""

import re
import time
from collections.abc import Callable, Iterator

from benchmarks.detection import settings
from benchmarks.detection.results import Alert
from benchmarks.detection.server import Server
from benchmarks.detection.tail import Tail
from benchmarks.detection.waiting import GLANCE, Waiter

_ENGINE_DEAD = re.compile(
    r"Worker proc VllmWorker-(?P<rank>\d+) died unexpectedly"
    r"|EngineCore encountered a fatal error|EngineDeadError"
)


def vllm_itself(server: Server, waiter: Waiter) -> Iterator[Alert]:
    log = Tail(server.daemon.stdout, server.daemon.stderr)
    for _ in waiter.every(GLANCE):
        has_exited = server.has_exited()
        found = next(filter(None, map(_ENGINE_DEAD.search, log.new_lines())), None)
        if found or has_exited:
            ranks = [int(found["rank"])] if found and found["rank"] else []
            yield Alert(at=time.time(), ranks=ranks)
            return


def liveness_probe(server: Server, waiter: Waiter) -> Iterator[Alert]:
    return _poll(server.is_healthy, settings.LIVENESS, waiter)


def canary(server: Server, waiter: Waiter) -> Iterator[Alert]:
    return _poll(lambda timeout: server.completes(1, timeout=timeout), settings.CANARY, waiter)


def step_counter(server: Server, waiter: Waiter) -> Iterator[Alert]:
    """Each engine on its own, or a healthy one would hide its hung neighbour."""
    flat: dict[str, tuple[float | None, float]] = {}  # engine -> its tokens, and since when
    for _ in waiter.every(settings.STEP_COUNTER.period):
        running = server.series("num_requests_running", settings.STEP_COUNTER.timeout)
        tokens = server.series("generation_tokens_total", settings.STEP_COUNTER.timeout)
        now = time.time()
        flat = {engine: state for engine, state in flat.items() if running.get(engine) != 0}
        for engine in (engine for engine in tokens if running.get(engine)):
            count, since = flat.get(engine, (None, now))
            if count != tokens[engine]:
                flat[engine] = tokens[engine], now
            elif now - since >= settings.STEP_COUNTER_GRACE:
                del flat[engine]
                yield Alert(at=now)


def log_grep(server: Server, waiter: Waiter) -> Iterator[Alert]:
    log = Tail(server.daemon.stdout, server.daemon.stderr)
    log.new_lines()  # a healthy start-up prints the warning too
    for _ in waiter.every(GLANCE):
        if any(settings.SHM_WARNING in line for line in log.new_lines()):
            yield Alert(at=time.time())


def supervisor(server: Server, waiter: Waiter) -> Iterator[Alert]:
    told = 0
    for _ in waiter.every(1):
        for at, event in server.events("verdict")[told:]:
            told += 1
            yield Alert(at=at, ranks=event["ranks"], cause=event["cause"])


def _poll(
    succeeds: Callable[[float], bool], polling: settings.Polling, waiter: Waiter
) -> Iterator[Alert]:
    failures = 0
    for _ in waiter.every(polling.period):
        failures = 0 if succeeds(polling.timeout) else failures + 1
        if failures == polling.failures:
            failures = 0
            yield Alert(at=time.time())
