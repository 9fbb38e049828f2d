"""Docker's events: as a bell that says when to look, and as the record of who ended a run."""

import asyncio
import json
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from vllm_supervisor.model.custody import Document
from vllm_supervisor.runtimes.docker.container import SECOND, Container, as_query, nanoseconds
from vllm_supervisor.runtimes.docker.engine import QUICK, Engine, Refused, Unreachable

_KINDS = ["start", "kill", "oom", "die", "stop", "destroy", "pause", "unpause", "rename"]
_RECONNECT = 0.5  # seconds


class Bells:
    """One stream for all who listen. A missed event only delays a look, which reads the truth."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._listeners: dict[asyncio.Event, str | None] = {}
        self._follower: asyncio.Task[None] | None = None

    @contextmanager
    def ringing(self, bell: asyncio.Event, name: str | None) -> Iterator[None]:
        """For the container of this name, or for any."""
        self._listeners[bell] = name
        self._follower = self._follower or asyncio.create_task(self._follow())
        try:
            yield
        finally:
            del self._listeners[bell]
            if not self._listeners:
                self._follower.cancel()
                self._follower = None

    async def _follow(self) -> None:
        while True:
            with suppress(Unreachable, Refused):
                async with self._engine.stream("events", filters=_filters()) as lines:
                    self._ring(None)
                    async for line in lines:
                        about = json.loads(line)["Actor"]["Attributes"]
                        self._ring(None if "oldName" in about else about.get("name"))
            self._ring(None)
            await asyncio.sleep(_RECONNECT)

    def _ring(self, name: str | None) -> None:
        for bell, wanted in self._listeners.items():
            if name is None or wanted in (None, name):
                bell.set()


@dataclass(frozen=True)
class Fate:
    """What has happened to one run, as far as the engine remembers."""

    signalled_at: int | None = None  # when somebody last told it to end
    stopped: bool = False  # by `docker stop` or `restart`
    exit_code: int | None = None  # negative for a signal
    removed: bool = False
    oom_kills: int = 0

    @property
    def was_asked(self) -> bool:
        return self.stopped or self.signalled_at is not None


async def fate_of(engine: Engine, container: Container, known: int | None, grace: float) -> Fate:
    """`known` is a signal that was seen earlier. One outlived by `grace` seconds does not count."""
    now = time.time_ns()
    window = {"since": as_query(min(container.started_at, now - SECOND)), "until": as_query(now)}
    lines = await engine.read(
        "events", "GET", None, seconds=QUICK, filters=_filters(container.id), **window
    )
    events = [
        e for e in map(json.loads, lines.splitlines()) if e["timeNano"] >= container.started_at
    ]
    fate = _read_fate(events, container, now, known, grace)
    if fate.signalled_at and not known and fate.signalled_at < await _engine_ready_at(engine):
        return Fate()  # an engine that has crashed ends what it finds running when it comes back
    return fate


def _read_fate(
    events: Sequence[Document], container: Container, now: int, known: int | None, grace: float
) -> Fate:
    signalled_at, code, ended_at = known, None, now
    actions = []
    for event in events:
        action, about = event["Action"], event["Actor"]["Attributes"]
        if action == "start" and code is not None:
            break  # the next run
        actions.append(action)
        if action == "kill" and int(about.get("signal", 0)) in container.stop_signals:
            signalled_at = event["timeNano"]
        elif action == "die":
            code, ended_at = int(about["exitCode"]), event["timeNano"]
    if signalled_at and ended_at - signalled_at > grace * SECOND:
        signalled_at = None
    if code is not None and 128 < code <= 128 + 64:
        code = 128 - code
    return Fate(signalled_at, "stop" in actions, code, "destroy" in actions, actions.count("oom"))


async def _engine_ready_at(engine: Engine) -> int:
    """The engine does not say, but it makes its default network anew when no container runs."""
    with suppress(Refused):
        return nanoseconds((await engine.get("networks/bridge") or {}).get("Created", ""))
    return 0


def _filters(*containers: str) -> str:
    about = {"container": containers} if containers else {}
    return json.dumps({"type": ["container"], "event": _KINDS, **about})
