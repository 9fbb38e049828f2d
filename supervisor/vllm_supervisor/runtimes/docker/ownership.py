"""Record what we do to a container, and decide whether to start it or leave it stopped.

The ownership record is written to disk before we act, so that a later supervisor can go on.
"""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from enum import Enum, auto
from typing import Any, Protocol

from vllm_supervisor.model.history import Ownership
from vllm_supervisor.policy.schema import Stop
from vllm_supervisor.runtimes.docker.client import (
    ApiError,
    DockerClient,
    ExitInfo,
    Unanswered,
    read_exit_info,
)
from vllm_supervisor.runtimes.docker.container import Container
from vllm_supervisor.system.waiting import BlockingCalls

_DISK_TIMEOUT = 10  # seconds


class Files(Protocol):
    def load(self, name: str) -> Ownership | None: ...
    def save(self, ownership: Ownership) -> None: ...
    def remove(self, name: str) -> None: ...


class SurvivedKill(Exception):
    def __init__(self, container: Container) -> None:
        self.pid = int(container.state["Pid"])
        super().__init__(f"pid {self.pid} of the container is still there after SIGKILL")


class ContainerStatus(Enum):
    UNWATCHED = auto()  # it has a live or crashed run that the core has not been told of
    TO_START = auto()  # we have to start or restart it
    STOPPED = auto()  # by the operator, as far as we know
    REMOVED = auto()


class ContainerOwner:
    """Keeps the ownership record of one container name, and stops the container."""

    def __init__(
        self,
        engine: DockerClient,
        name: str,
        target: str,
        files: Files,
        timing: Callable[[], Stop],
        tell: Callable[[str, str], None],
    ) -> None:
        """`tell` logs an event, given its name and its reason. Raises UsageError."""
        self.engine, self.name, self.timing, self.tell = engine, name, timing, tell
        self._files, self._blocking = files, BlockingCalls()
        self._began_at = time.time_ns()
        self._empty_record = Ownership(name, target, engine.url)
        self.ownership = replace(
            files.load(name) or self._empty_record, target=target, engine=engine.url
        )
        # The last container of ours that was seen under the name.
        self.latest = Container(self.ownership.latest) if self.ownership.latest else self.original
        # Stop signals of the last run are remembered here, because a busy engine soon forgets them.
        self._signalled: dict[str, int | None] = {}

    @property
    def original(self) -> Container | None:
        """The user's saved container. None if that still has the name and does not use --rm."""
        return Container(self.ownership.original) if self.ownership.original else None

    def is_new(self, holder: Container | None) -> bool:
        return holder is not None and holder.id != self.ownership.current

    async def record(self, **changes: Any) -> bool:
        """Update the record, and return whether it is on disk. If not, no swap may begin."""
        latest = self.latest.document if self.latest and self.latest.removes_itself else None
        before, self.ownership = self.ownership, replace(self.ownership, latest=latest, **changes)
        try:
            if (ownership := self.ownership) != before:
                await self._blocking.run(lambda: self._files.save(ownership), _DISK_TIMEOUT)
        except OSError as error:
            problem = error.strerror or "the disk does not answer"
            self.tell("store", f"cannot write down the container's state: {problem}")
            return False
        return True

    async def read_exit_info(self, container: Container) -> ExitInfo:
        known, grace = self._signalled.get(container.run), self.timing().operator_grace
        ending = await read_exit_info(self.engine, container, known, grace)
        self._signalled = {container.run: ending.signalled_at}
        return ending

    async def record_watching(self, container: Container) -> None:
        """Record that we now watch this run of the container."""
        if self.is_new(container):  # the record of the previous container no longer applies
            if (former := self.original) and (parked := await self.engine.inspect(former.id)):
                self.tell("recreate", f"a former original stays parked as {parked.name}")
            original = container.document if container.removes_itself else None
            self.ownership = replace(self._empty_record, current=container.id, original=original)
        self.latest = container
        # If it disappears before we have seen it run, the operator did not remove it.
        stopping = "" if container.started_at else container.run
        await self.record(run=container.run, stopping=stopping, owes_start=False)

    async def record_external_stop(self, holder: Container | None) -> None:
        """Record that the operator stopped or removed it. Keep what `reset` could restore."""
        if holder and not self.is_new(holder):
            await self.record(owes_start=False, stopping=holder.run)  # Docker soon forgets events
        elif self.ownership.made_for:
            await self.record(owes_start=False)
        elif self.ownership.current:
            self.ownership, self.latest = self._empty_record, None
            with suppress(OSError):
                await self._blocking.run(lambda: self._files.remove(self.name), _DISK_TIMEOUT)

    async def stop(self, container: Container, grace: float) -> None:
        """Stop the container, or its wait for its restart policy. Raises SurvivedKill."""
        await self.record(stopping=container.run)
        path, seconds = f"containers/{container.id}/stop", math.ceil(grace)
        timeout = seconds + self.timing().kill_timeout
        with suppress(ApiError, Unanswered):  # what counts is whether it still runs
            await self.engine.read(path, "POST", seconds=timeout, t=seconds)
        if (after := await self.engine.inspect(container.id)) and after.run != container.run:
            await self.stop(after, grace)  # its restart policy began another run just then
        elif after and after.is_running:
            raise SurvivedKill(after)

    async def status(
        self, holder: Container | None, watched_run: str
    ) -> tuple[ContainerStatus, ExitInfo]:
        """Decide whether to attach, to start or to leave it alone, and say how its last run ended.

        `holder` has the name now, and `watched_run` is the last run that this supervisor watched.
        """
        if not (container := holder or self.latest):
            return ContainerStatus.REMOVED, ExitInfo()
        ending = await self.read_exit_info(container)
        if holder:
            return self._status_of(holder, ending, holder.run == watched_run), ending
        ended_by_us = self.ownership.stopping == container.run
        by_operator = ending.was_asked or (ending.removed and not container.started_at)
        went_by_itself = container.removes_itself and (ended_by_us or not by_operator)
        owed = self.ownership.owes_start and went_by_itself
        return ContainerStatus.TO_START if owed else ContainerStatus.REMOVED, ending

    def _status_of(self, holder: Container, ending: ExitInfo, watched: bool) -> ContainerStatus:
        ownership = self.ownership
        ended_by_us = ownership.stopping == holder.run
        owed = ownership.owes_start and holder.id == ownership.current
        if holder.is_running:
            must_restart = ended_by_us if ending.was_asked else watched
            return ContainerStatus.TO_START if owed and must_restart else ContainerStatus.UNWATCHED
        if ending.was_asked and not ended_by_us:
            return ContainerStatus.STOPPED
        # A container that crashed long ago, while unsupervised, may be meant to stay down.
        in_our_time = holder.run == ownership.run or holder.started_at > self._began_at
        crashed = holder.is_restarting or (ending.exit_code is not None and in_our_time)
        dealt_with = watched or ended_by_us or (owed and holder.run == ownership.run)
        if crashed and not dealt_with:
            return ContainerStatus.UNWATCHED
        return ContainerStatus.TO_START if owed else ContainerStatus.STOPPED
