"""All watchers on one server, each in a thread."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass

from benchmarks.detection import probes, programs, settings
from benchmarks.detection.results import Alert
from benchmarks.detection.server import Server
from benchmarks.detection.waiting import Stopped, Waiter
from tests.harness import in_background


@dataclass(frozen=True)
class Watcher:
    name: str
    settings: str
    watch: Callable[[Server, Waiter], Iterator[Alert]]
    from_launch: bool = False  # the others would fire during every start-up
    sees_exit: bool = True  # it can still fire once the server has gone


WATCHERS = (
    Watcher(
        settings.US,
        "`--observe` on the default policy",
        probes.supervisor,
        from_launch=True,
    ),
    Watcher(
        "vLLM itself",
        f"it logs that the engine is dead, or exits; a step may take {settings.VLLM_TIMEOUT} s",
        probes.vllm_itself,
        from_launch=True,
    ),
    Watcher("Monit", f"`/health` {settings.MONIT}", programs.monit),
    Watcher("httpok", f"`/health` {settings.HTTPOK}", programs.httpok),
    Watcher("Liveness probe", f"`/health` {settings.LIVENESS}", probes.liveness_probe),
    Watcher("Canary", f"one token {settings.CANARY}", probes.canary),
    Watcher(
        "Step counter",
        f"an engine has requests running and no new token for {settings.STEP_COUNTER_GRACE} s; "
        f"`/metrics` every {settings.STEP_COUNTER.period} s",
        probes.step_counter,
        sees_exit=False,
    ),
    Watcher("Log grep", f"the first `{settings.SHM_WARNING}`", probes.log_grep, sees_exit=False),
)


class Panel:
    def __init__(self, server: Server) -> None:
        self._server, self._waiter = server, Waiter()
        self._alerts: dict[str, list[Alert]] = {watcher.name: [] for watcher in WATCHERS}
        self._threads: list[Future[None]] = [in_background(self._run, each) for each in WATCHERS]

    def __enter__(self) -> "Panel":
        return self

    def __exit__(self, *_: object) -> None:
        self._waiter.stop()
        wait(self._threads)

    def has_fired(self, name: str, since: float) -> bool:
        return any(alert.at >= since for alert in self._alerts[name])

    def has_said_all(self, since: float) -> bool:
        is_gone = self._server.has_exited()
        return all(
            self.has_fired(watcher.name, since) or (is_gone and not watcher.sees_exit)
            for watcher in WATCHERS
        )

    def take_alerts(self, zero: float) -> dict[str, list[Alert]]:
        """Those since the last call, timed from `zero`. Raises what broke a watcher."""
        for thread in self._threads:
            if thread.done():
                thread.result()
        taken = {}
        for name, alerts in self._alerts.items():
            new = [alerts.pop(0) for _ in range(len(alerts))]
            taken[name] = [a.model_copy(update={"at": round(a.at - zero, 3)}) for a in new]
        return taken

    def _run(self, watcher: Watcher) -> None:
        with suppress(Stopped):
            while not (watcher.from_launch or self._server.is_healthy()):
                self._waiter.sleep(0.5)
            for alert in watcher.watch(self._server, self._waiter):
                self._alerts[watcher.name].append(alert)
