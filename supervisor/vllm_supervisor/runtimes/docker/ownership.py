"""Whose move it is with a container that we are not watching: ours, or the operator's.

What is known of the container that bears one name, and is written down before we act on it.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any, Protocol

from vllm_supervisor.model.ownership import Ownership
from vllm_supervisor.policy.schema import Stop
from vllm_supervisor.runtimes.docker.client import (
    DockerClient,
    ExitInfo,
    Refused,
    Unanswered,
    fate_of,
)
from vllm_supervisor.runtimes.docker.container import Container
from vllm_supervisor.system.waiting import BlockingCalls

_DISK = 10  # seconds


class Files(Protocol):
    def load(self, name: str) -> Ownership | None: ...
    def save(self, ownership: Ownership) -> None: ...
    def remove(self, name: str) -> None: ...


class Survived(Exception):
    def __init__(self, container: Container) -> None:
        self.pid = int(container.state["Pid"])
        super().__init__(f"pid {self.pid} of the container is still there after SIGKILL")


class ContainerOwner:
    def __init__(
        self,
        engine: DockerClient,
        name: str,
        target: str,
        files: Files,
        timing: Callable[[], Stop],
        tell: Callable[[str, str], None],
    ) -> None:
        """`tell` takes an event's name and its reason. Raises UsageError."""
        self.engine, self.name, self.timing, self.tell = engine, name, timing, tell
        self._files, self._blocking = files, BlockingCalls()
        self._nothing = Ownership(name, target, engine.url)
        self.ownership = replace(
            files.load(name) or self._nothing, target=target, engine=engine.url
        )
        # The last of ours that was seen under the name.
        self.latest = Container(self.ownership.latest) if self.ownership.latest else self.original
        self._signalled: dict[str, int | None] = {}  # the last run's; a busy engine soon forgets

    @property
    def original(self) -> Container | None:
        """None while the container that bears the name is the original, and here to stay."""
        return Container(self.ownership.original) if self.ownership.original else None

    def is_new(self, holder: Container | None) -> bool:
        return holder is not None and holder.id != self.ownership.current

    async def note(self, **changes: Any) -> bool:
        """Whether it is on disk. Supervision goes on if not, but no swap begins."""
        latest = self.latest.document if self.latest and self.latest.removes_itself else None
        before, self.ownership = self.ownership, replace(self.ownership, latest=latest, **changes)
        try:
            if (ownership := self.ownership) != before:
                await self._blocking.run(lambda: self._files.save(ownership), _DISK)
        except OSError as error:
            problem = error.strerror or "the disk does not answer"
            self.tell("store", f"cannot write down the container's state: {problem}")
            return False
        return True

    async def fate_of(self, container: Container) -> ExitInfo:
        known, grace = self._signalled.get(container.run), self.timing().operator_grace
        fate = await fate_of(self.engine, container, known, grace)
        self._signalled = {container.run: fate.signalled_at}
        return fate

    async def watching(self, container: Container) -> None:
        if self.is_new(container):  # all that we held of the last is void
            if (former := self.original) and (parked := await self.engine.inspect(former.id)):
                self.tell("recreate", f"a former original stays parked as {parked.name}")
            original = container.document if container.removes_itself else None
            self.ownership = replace(self._nothing, current=container.id, original=original)
        self.latest = container
        # One that is gone before we have seen it run has not been removed by the operator.
        stopping = "" if container.started_at else container.run
        await self.note(run=container.run, stopping=stopping, owes_start=False)

    async def let_be(self, holder: Container | None) -> None:
        """The operator has stopped or removed it. What `reset` could bring back is kept."""
        if holder and not self.is_new(holder):
            await self.note(owes_start=False, stopping=holder.run)  # Docker's events will not last
        elif self.ownership.made_for:
            await self.note(owes_start=False)
        elif self.ownership.current:
            self.ownership, self.latest = self._nothing, None
            with suppress(OSError):
                await self._blocking.run(lambda: self._files.remove(self.name), _DISK)

    async def stop(self, container: Container, grace: float) -> None:
        """Also ends a wait for its restart policy. Raises Survived."""
        await self.note(stopping=container.run)
        path, seconds = f"containers/{container.id}/stop", math.ceil(grace)
        patience = seconds + self.timing().kill_timeout
        with suppress(Refused, Unanswered):  # what counts is whether it still runs
            await self.engine.read(path, "POST", seconds=patience, t=seconds)
        if (after := await self.engine.inspect(container.id)) and after.run != container.run:
            await self.stop(after, grace)  # its restart policy began another run just then
        elif after and after.is_running:
            raise Survived(after)


class Standing(Enum):
    UNWATCHED = auto()  # it has a run, live or crashed, that the core has not heard of
    OWED = auto()  # we are to start it, or to start it again
    STOPPED = auto()  # by the operator, or not known to be otherwise
    REMOVED = auto()


@dataclass(frozen=True)
class Sight:
    container: Container | None  # that bears the name, or the last that did
    exists: bool
    fate: ExitInfo  # of its last run
    watched_run: str  # the last that this supervisor has watched
    began_at: int  # when this supervisor did


def standing(probes: Sight, ownership: Ownership) -> Standing:
    container, fate = probes.container, probes.fate
    if container is None:
        return Standing.REMOVED
    ended_by_us = ownership.stopping == container.run
    if not probes.exists:
        by_operator = fate.was_asked or (fate.removed and not container.started_at)
        went_by_itself = container.removes_itself and (ended_by_us or not by_operator)
        return Standing.OWED if ownership.owes_start and went_by_itself else Standing.REMOVED

    owed = ownership.owes_start and container.id == ownership.current
    watched = container.run == probes.watched_run
    if container.is_running:
        condemned = (ended_by_us and fate.was_asked) or (watched and not fate.was_asked)
        return Standing.OWED if owed and condemned else Standing.UNWATCHED
    if fate.was_asked and not ended_by_us:
        return Standing.STOPPED
    # A container that crashed long ago, in nobody's care, may be meant to stay down.
    in_our_time = container.run == ownership.run or container.started_at > probes.began_at
    crashed = container.is_restarting or (fate.exit_code is not None and in_our_time)
    dealt_with = watched or ended_by_us or (owed and container.run == ownership.run)
    if crashed and not dealt_with:
        return Standing.UNWATCHED
    return Standing.OWED if owed else Standing.STOPPED
