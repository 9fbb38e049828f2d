"""What is known of the container that bears one name, and is written down before we act on it."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, Protocol

from vllm_supervisor.model.custody import Custody
from vllm_supervisor.policy.schema import Stop
from vllm_supervisor.runtimes.docker.container import Container
from vllm_supervisor.runtimes.docker.engine import Engine, Refused, Unanswered
from vllm_supervisor.runtimes.docker.events import Fate, fate_of
from vllm_supervisor.system.waiting import Errand

_DISK = 10  # seconds


class Files(Protocol):
    def load(self, name: str) -> Custody | None: ...
    def save(self, custody: Custody) -> None: ...
    def remove(self, name: str) -> None: ...


class Survived(Exception):
    def __init__(self, container: Container) -> None:
        self.pid = int(container.state["Pid"])
        super().__init__(f"pid {self.pid} of the container is still there after SIGKILL")


class Custodian:
    def __init__(
        self,
        engine: Engine,
        name: str,
        target: str,
        files: Files,
        timing: Callable[[], Stop],
        tell: Callable[[str, str], None],
    ) -> None:
        """`tell` takes an event's name and its reason. Raises UsageError."""
        self.engine, self.name, self.timing, self.tell = engine, name, timing, tell
        self._files, self._errand = files, Errand()
        self._nothing = Custody(name, target, engine.url)
        self.custody = replace(files.load(name) or self._nothing, target=target, engine=engine.url)
        # The last of ours that was seen under the name.
        self.latest = Container(self.custody.latest) if self.custody.latest else self.original
        self._signalled: dict[str, int | None] = {}  # the last run's; a busy engine soon forgets

    @property
    def original(self) -> Container | None:
        """None while the container that bears the name is the original, and here to stay."""
        return Container(self.custody.original) if self.custody.original else None

    def is_new(self, holder: Container | None) -> bool:
        return holder is not None and holder.id != self.custody.current

    async def note(self, **changes: Any) -> bool:
        """Whether it is on disk. Supervision goes on if not, but no swap begins."""
        latest = self.latest.document if self.latest and self.latest.removes_itself else None
        before, self.custody = self.custody, replace(self.custody, latest=latest, **changes)
        try:
            if (custody := self.custody) != before:
                await self._errand.run(lambda: self._files.save(custody), _DISK)
        except OSError as error:
            problem = error.strerror or "the disk does not answer"
            self.tell("store", f"cannot write down the container's state: {problem}")
            return False
        return True

    async def fate_of(self, container: Container) -> Fate:
        known, grace = self._signalled.get(container.run), self.timing().operator_grace
        fate = await fate_of(self.engine, container, known, grace)
        self._signalled = {container.run: fate.signalled_at}
        return fate

    async def watching(self, container: Container) -> None:
        if self.is_new(container):  # all that we held of the last is void
            if (former := self.original) and (parked := await self.engine.inspect(former.id)):
                self.tell("recreate", f"a former original stays parked as {parked.name}")
            original = container.document if container.removes_itself else None
            self.custody = replace(self._nothing, current=container.id, original=original)
        self.latest = container
        # One that is gone before we have seen it run has not been removed by the operator.
        stopping = "" if container.started_at else container.run
        await self.note(run=container.run, stopping=stopping, owes_start=False)

    async def let_be(self, holder: Container | None) -> None:
        """The operator has stopped or removed it. What `reset` could bring back is kept."""
        if holder and not self.is_new(holder):
            await self.note(owes_start=False, stopping=holder.run)  # Docker's events will not last
        elif self.custody.made_for:
            await self.note(owes_start=False)
        elif self.custody.current:
            self.custody, self.latest = self._nothing, None
            with suppress(OSError):
                await self._errand.run(lambda: self._files.remove(self.name), _DISK)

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
