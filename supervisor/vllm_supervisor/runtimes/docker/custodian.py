"""Changes to the container that bears one name, each written down before it is made.

A container's flags cannot change, so a remedy needs a stand-in. It takes the original's place in
a swap whose every step can be repeated:

1. Write the swap down, with the original's whole definition.
2. Create the incoming container under another name. It now holds the volumes too.
3. Stop the outgoing one.
4. Park it under another name if it is the user's original, or else remove it.
5. Give the incoming one the name, and write down that the swap is over.

Up to the stop a swap is undone; from there on it is finished.
"""

import math
import secrets
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from http import HTTPStatus
from typing import Any, Protocol

from vllm_supervisor.model.custody import Custody, Document, Swap
from vllm_supervisor.model.launch import IMAGE, Launch
from vllm_supervisor.policy.schema import Stop
from vllm_supervisor.runtimes.docker.blueprint import blueprint, digest
from vllm_supervisor.runtimes.docker.container import Container
from vllm_supervisor.runtimes.docker.engine import SLOW, Engine, Refused, Unanswered
from vllm_supervisor.runtimes.docker.events import Fate, fate_of
from vllm_supervisor.system.waiting import Errand, wait_until

_COMPOSE = "com.docker.compose.project"
_DISK = 10  # seconds


class Files(Protocol):
    def load(self, name: str) -> Custody | None: ...
    def save(self, custody: Custody) -> None: ...
    def remove(self, name: str) -> None: ...


class SwapFailed(Exception):
    """The message says why. The container is as it was."""


class Survived(Exception):
    """The container runs on after SIGKILL."""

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
        self._engine, self._name, self._files = engine, name, files
        self._timing, self._tell = timing, tell
        self._nothing = Custody(name, target, engine.url)
        self.custody = replace(files.load(name) or self._nothing, target=target, engine=engine.url)
        self.latest = self.original  # the last of ours that was seen under the name
        self._errand = Errand()

    @property
    def original(self) -> Container | None:
        """None while the container that bears the name is the original itself."""
        return Container(self.custody.original) if self.custody.original else None

    async def note(self, **changes: Any) -> bool:
        """Whether it is on disk. Supervision goes on if not, but no swap begins."""
        before, self.custody = self.custody, replace(self.custody, **changes)
        try:
            if (custody := self.custody) != before:
                await self._errand.run(lambda: self._files.save(custody), _DISK)
        except OSError as error:
            self._tell("store", f"cannot write down the container's state: {_words(error)}")
            return False
        return True

    async def holder(self) -> Container | None:
        """The container that bears the name, once any swap that was cut short is settled."""
        if self.custody.swap:
            await self._resume(self.custody.swap)
        holder = await self._engine.named(self._name)
        if holder and not self.is_new(holder):
            self.latest = holder
        return holder

    def is_new(self, holder: Container | None) -> bool:
        return holder is not None and holder.id != self.custody.current

    def carries(self, launch: Launch, container: Container) -> bool:
        return digest(launch, self.original or container) == self.custody.made_for

    async def fate_of(self, container: Container) -> Fate:
        return await fate_of(self._engine, container, self._timing().operator_grace)

    async def watching(self, container: Container) -> None:
        if self.is_new(container):  # all that we held of the last is void
            if (former := self.original) and (parked := await self._engine.inspect(former.id)):
                self._tell("recreate", f"a former original stays parked as {parked.name}")
            original = container.document if container.removes_itself else None
            self.custody = replace(self._nothing, current=container.id, original=original)
        self.latest = container
        await self.note(run=container.run, stopping="", owes_start=False)

    async def let_be(self, holder: Container | None) -> None:
        """The operator has stopped or removed it. What `reset` could bring back is kept."""
        if holder and not self.is_new(holder):
            await self.note(owes_start=False, stopping=holder.run)  # Docker's events will not last
        elif self.custody.made_for:
            await self.note(owes_start=False)
        elif self.custody.current:
            self.custody, self.latest = self._nothing, None
            with suppress(OSError):
                await self._errand.run(lambda: self._files.remove(self._name), _DISK)

    async def stop(self, container: Container, grace: float) -> None:
        """Also ends a wait for its restart policy. Raises Survived."""
        await self.note(stopping=container.run)
        path, seconds = f"containers/{container.id}/stop", math.ceil(grace)
        patience = seconds + self._timing().kill_timeout
        with suppress(Refused, Unanswered):  # what counts is whether it still runs
            await self._engine.read(path, "POST", seconds=patience, t=seconds)
        if (after := await self._engine.inspect(container.id)) and after.run != container.run:
            await self.stop(after, grace)  # its restart policy began another run just then
        elif after and after.is_running:
            raise Survived(after)

    async def put_to_rest(self, holder: Container | None, launch: Launch, grace: float) -> None:
        """Leave it stopped, and with this launch if that can be done."""
        fleeting = holder is None or (holder.removes_itself and holder.is_running)
        if fleeting or (holder and not self.carries(launch, holder)):
            with suppress(SwapFailed):
                await self.swap(launch, grace)
                return
        if holder and holder.state["Running"] and not fleeting:
            await self.stop(holder, grace)

    async def restore(self) -> bool:
        """Put the original back, running if its stand-in was. Returns whether there was need."""
        holder = await self.holder()
        if not (self.original and self.custody.made_for) or self.is_new(holder):
            return False
        was_running = holder is not None and holder.state["Running"]
        await self.note(owes_start=was_running or self.custody.owes_start)
        original = await self.swap(self.original.launch, self._timing().grace)
        if was_running:
            await self._engine.post(f"containers/{original.id}/start")
        return True

    async def swap(self, launch: Launch, grace: float) -> Container:
        """Leave a stopped container with this launch under the name, which may have none."""
        outgoing = self.latest
        assert outgoing
        original = self.original or outgoing
        made_for = digest(launch, original)
        parked = await self._engine.named(self._parking_name(original))
        if parked and not made_for:
            swap = Swap(self.custody.current, parked.name, made_for, None)
        else:
            references = (
                original.config["Image"],
                original.document["Image"],
                launch.container[IMAGE],
            )
            images = {each: await self._engine.get(f"images/{each}/json") for each in references}
            body = blueprint(launch, original, outgoing, images)
            name = f"{self._name}-next-{secrets.token_hex(6)}"
            swap = Swap(self.custody.current, name, made_for, body)
        before = self.custody
        if not await self.note(original=original.document, swap=swap):
            self.custody = before
            raise SwapFailed("the state directory cannot hold the original's definition")
        return await self._finish(swap, grace)

    async def _resume(self, swap: Swap) -> None:
        outgoing = await self._engine.inspect(swap.outgoing)
        holder = await self._engine.named(self._name)
        if holder and holder.id not in (swap.outgoing, swap.arrival):
            await self._undo(swap, "the user has made a new container meanwhile")
        elif outgoing and outgoing.is_running and not await self._is_stopping(outgoing):
            await self._undo(swap, "it was cut short, and the container is running")
        else:
            self._tell("recreate", "finishing a recreate that was cut short")
            with suppress(SwapFailed, Survived):
                await self._finish(swap, self._timing().failed_grace)

    async def _is_stopping(self, container: Container) -> bool:
        """Whether our request to stop it has reached the engine."""
        return self.custody.stopping == container.run and (await self.fate_of(container)).was_asked

    async def _finish(self, swap: Swap, grace: float) -> Container:
        try:
            if not swap.arrival:
                arrival = await self._create(swap)
                await self.note(swap=(swap := replace(swap, arrival=arrival)))
            outgoing = await self._engine.inspect(swap.outgoing)
            if outgoing and outgoing.state["Running"]:
                await self.stop(outgoing, grace)
            await self._retire(swap.outgoing)
            incoming = await self._engine.inspect(swap.arrival)
            if incoming is None:  # an engine that restarts clears away those made with --rm
                await self.note(swap=(swap := replace(swap, arrival="")))
                return await self._finish(swap, grace)
            if swap.body is None:
                await self._restore_restart_policy(incoming)
            if incoming.name != self._name:
                await self._engine.post(f"containers/{incoming.id}/rename", name=self._name)
        except (Refused, Survived) as error:
            await self._undo(swap, str(error))
            raise error if isinstance(error, Survived) else SwapFailed(error) from None
        self.latest = incoming
        await self.note(
            current=incoming.id,
            made_for=swap.made_for,
            original=self.custody.original if swap.made_for or incoming.removes_itself else None,
            stopping=incoming.run if incoming.started_at and not incoming.is_running else "",
            swap=None,
        )
        what = "a stand-in with the remedies" if swap.made_for else "the original"
        self._tell("recreate", f"{what} now bears the name, as {incoming.id[:12]}")
        return incoming

    async def _create(self, swap: Swap) -> str:
        """Returns its id. Old engines take one network at creation, and the others later."""
        networks: dict[str, Document] = {}
        if swap.body:
            networks = swap.body["NetworkingConfig"]["EndpointsConfig"]
            if not await self._engine.named(swap.incoming):
                first = {"NetworkingConfig": {"EndpointsConfig": dict([*networks.items()][:1])}}
                await self._engine.post("containers/create", swap.body | first, name=swap.incoming)
        if not (incoming := await self._engine.named(swap.incoming)):
            raise Refused(HTTPStatus.NOT_FOUND, f"{swap.incoming} has been removed")
        for network, endpoint in [*networks.items()][1:]:
            if network not in incoming.networks:
                request = {"Container": incoming.id, "EndpointConfig": endpoint}
                await self._engine.post(f"networks/{network}/connect", request)
        return incoming.id

    async def _retire(self, container_id: str) -> None:
        """Compose would take a parked container for a second replica; its file is the original."""

        async def is_gone() -> bool:
            return not await self._engine.inspect(container_id)

        if not (container := await self._engine.inspect(container_id)):
            return
        if container.removes_itself and container.started_at and await wait_until(is_gone, SLOW):
            return
        is_original = self.original and self.original.id == container.id
        if not is_original or _COMPOSE in container.labels or container.removes_itself:
            await self._engine.remove(container.id)
        elif container.name != (name := self._parking_name(container)):
            await self._set_restart_policy(container, {"Name": "no"})  # or it would wake up beside
            await self._engine.post(f"containers/{container.id}/rename", name=name)

    async def _undo(self, swap: Swap, why: str) -> None:
        self._tell("recreate", f"undoing a recreate: {why}")
        outgoing = await self._engine.inspect(swap.outgoing)
        with suppress(Refused):
            if swap.body and (incoming := await self._engine.named(swap.incoming)):
                await self._engine.remove(incoming.id)
        with suppress(Refused):
            if outgoing and outgoing.name != self._name:
                await self._engine.post(f"containers/{outgoing.id}/rename", name=self._name)
            if outgoing and self.original and outgoing.id == self.original.id:
                await self._restore_restart_policy(outgoing)
        needed = self.custody.made_for or not outgoing or outgoing.removes_itself
        await self.note(swap=None, original=self.custody.original if needed else None)

    async def _restore_restart_policy(self, container: Container) -> None:
        if self.original:
            await self._set_restart_policy(container, self.original.host_config["RestartPolicy"])

    async def _set_restart_policy(self, container: Container, policy: Document) -> None:
        present = container.host_config["RestartPolicy"]
        if (present["Name"] or "no") != (policy["Name"] or "no"):
            await self._engine.post(f"containers/{container.id}/update", {"RestartPolicy": policy})

    def _parking_name(self, original: Container) -> str:
        return f"{self._name}-original-{original.id[:12]}"


def _words(error: OSError) -> str:
    return error.strerror or "the disk does not answer"
