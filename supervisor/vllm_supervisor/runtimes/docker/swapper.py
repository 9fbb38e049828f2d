"""A container's flags cannot change, so a remedy needs a replacement.

It takes the original's place in a swap whose every step can be repeated:

1. Write the swap down, with the original's whole definition.
2. Create the incoming container under another name. It now holds the volumes too.
3. Stop the outgoing one.
4. Park it under another name if it is the user's original, or else remove it.
5. Give the incoming one the name, and write down that the swap is over.

One that was cut short is undone if the outgoing container runs, and is otherwise finished.
"""

import secrets
from contextlib import suppress
from dataclasses import replace
from http import HTTPStatus

from vllm_supervisor.model.custody import Document, Swap
from vllm_supervisor.model.launch import IMAGE, Launch
from vllm_supervisor.runtimes.docker.blueprint import blueprint, digest
from vllm_supervisor.runtimes.docker.container import Container
from vllm_supervisor.runtimes.docker.custodian import Custodian, Survived
from vllm_supervisor.runtimes.docker.engine import SLOW, Refused
from vllm_supervisor.system.waiting import wait_until

_COMPOSE = (
    "com.docker.compose.config-hash"  # its other labels are also on the images that it builds
)


class SwapFailed(Exception):
    """The message says why. The container is as it was."""


class Swapper:
    def __init__(self, custodian: Custodian) -> None:
        self.custodian, self._engine, self._name = custodian, custodian.engine, custodian.name

    async def holder(self) -> Container | None:
        """The container that bears the name, once any swap that was cut short is settled."""
        if swap := self.custodian.custody.swap:
            await self._resume(swap)
        holder = await self._engine.named(self._name)
        if holder and not self.custodian.is_new(holder):
            self.custodian.latest = holder
        return holder

    async def lasting_holder(self) -> Container | None:
        """As `holder`, once any removal that is under way is over."""
        if (holder := await self.holder()) and holder.is_going:
            await self.wait_until_gone(holder)
            return await self.holder()
        return holder

    def carries(self, launch: Launch, holder: Container) -> bool:
        return digest(launch, self.custodian.original or holder) == self.custodian.custody.made_for

    def is_original(self, launch: Launch, holder: Container) -> bool:
        return not digest(launch, self.custodian.original or holder)

    async def put_to_rest(self, holder: Container | None, launch: Launch, grace: float) -> None:
        """Leave it stopped, and with this launch if that can be done."""
        fleeting = holder is None or holder.is_fleeting
        if fleeting or (holder and not self.carries(launch, holder)):
            with suppress(SwapFailed):
                await self.swap(launch, grace)
                return
        if holder and holder.state["Running"] and not fleeting:
            await self.custodian.stop(holder, grace)

    async def restore(self) -> None:
        """Put the original back, running if its replacement was."""
        holder, custodian = await self.holder(), self.custodian
        if not (custodian.original and custodian.custody.made_for) or custodian.is_new(holder):
            return
        was_running = holder is not None and holder.state["Running"]
        owed_after = custodian.custody.owes_start and not was_running
        await custodian.note(owes_start=was_running or owed_after)
        try:
            original = await self.swap(custodian.original.launch, custodian.timing().grace)
        except SwapFailed:
            await custodian.note(owes_start=owed_after)
            raise
        if was_running:
            await self._engine.post(f"containers/{original.id}/start")
        await custodian.note(owes_start=owed_after)

    async def swap(self, launch: Launch, grace: float) -> Container:
        """Leave a stopped container with this launch under the name, which may have none."""
        custodian, before = self.custodian, self.custodian.custody
        assert custodian.latest
        if (outgoing := await self._engine.inspect(before.current)) and outgoing.name != self._name:
            raise SwapFailed(f"{self._name} has been renamed to {outgoing.name}")
        original = custodian.original or custodian.latest
        made_for = digest(launch, original)
        if not made_for and (parked := await self._engine.named(self._parking_name(original))):
            swap = Swap(before.current, parked.name, made_for, None)
        else:
            names = original.config["Image"], original.document["Image"], launch.container[IMAGE]
            images = {name: await self._engine.get(f"images/{name}/json") for name in names}
            body = blueprint(launch, original, custodian.latest, images)
            swap = Swap(before.current, f"{self._name}-next-{secrets.token_hex(6)}", made_for, body)
        if not await custodian.note(original=original.document, swap=swap):
            custodian.custody = before
            raise SwapFailed("the state directory cannot hold the original's definition")
        return await self._finish(swap, grace)

    async def _resume(self, swap: Swap) -> None:
        outgoing = await self._engine.inspect(swap.outgoing)
        holder = await self._engine.named(self._name)
        if holder and holder.id not in (swap.outgoing, swap.arrival):
            await self._undo(swap, "the user has made a new container meanwhile")
        elif outgoing and outgoing.name not in (self._name, self._parking_name(outgoing)):
            await self._undo(swap, "the user has renamed the container meanwhile")
        elif outgoing and outgoing.is_running and not await self._is_stopping(outgoing):
            await self._undo(swap, "it was cut short, and the container is running")
        else:
            self.custodian.tell("recreate", "finishing a recreate that was cut short")
            with suppress(SwapFailed, Survived):
                await self._finish(swap, self.custodian.timing().failed_grace)

    async def _is_stopping(self, container: Container) -> bool:
        """Whether our request to stop it has reached the engine."""
        asked = self.custodian.custody.stopping == container.run
        return asked and (await self.custodian.fate_of(container)).was_asked

    async def _finish(self, swap: Swap, grace: float) -> Container:
        custodian = self.custodian
        try:
            # An engine that restarts clears away stopped containers that were made with --rm.
            if not (incoming := swap.arrival and await self._engine.inspect(swap.arrival)):
                incoming = await self._create(swap)
                await custodian.note(swap=(swap := replace(swap, arrival=incoming.id)))
            outgoing = await self._engine.inspect(swap.outgoing)
            if outgoing and outgoing.state["Running"]:
                await custodian.stop(outgoing, grace)
            await self._retire(swap.outgoing)
            if swap.body is None:
                await self._restore_restart_policy(incoming)
            if incoming.name != self._name:
                await self._engine.post(f"containers/{incoming.id}/rename", name=self._name)
        except (Refused, Survived) as error:
            await self._undo(swap, str(error))
            raise error if isinstance(error, Survived) else SwapFailed(error) from None
        custodian.latest = incoming = await self._engine.inspect(incoming.id) or incoming
        await custodian.note(
            current=incoming.id,
            made_for=swap.made_for,
            original=custodian.custody.original
            if swap.made_for or incoming.removes_itself
            else None,
            stopping=incoming.run if incoming.started_at and not incoming.is_running else "",
            swap=None,
        )
        what = "a replacement with the remedies" if swap.made_for else "the original"
        custodian.tell("recreate", f"{what} now bears the name, as {incoming.id[:12]}")
        return incoming

    async def _create(self, swap: Swap) -> Container:
        """Old engines take one network at creation, and the others later."""
        networks: list[tuple[str, Document]] = []
        if swap.body:
            networks = list(swap.body["NetworkingConfig"]["EndpointsConfig"].items())
            if not await self._engine.named(swap.incoming):
                first = {"NetworkingConfig": {"EndpointsConfig": dict(networks[:1])}}
                await self._engine.post("containers/create", swap.body | first, name=swap.incoming)
        if not (incoming := await self._engine.named(swap.incoming)):
            raise Refused(HTTPStatus.NOT_FOUND, f"{swap.incoming} has been removed")
        for network, endpoint in networks[1:]:
            if network not in incoming.networks:
                request = {"Container": incoming.id, "EndpointConfig": endpoint}
                await self._engine.post(f"networks/{network}/connect", request)
        return incoming

    async def _retire(self, container_id: str) -> None:
        """Compose would take a parked container for a second replica; its file is the original."""
        if not (container := await self._engine.inspect(container_id)):
            return
        if container.is_going and await self.wait_until_gone(container):
            return
        if (
            not self._is_the_user_s(container)
            or _COMPOSE in container.labels
            or container.removes_itself
        ):
            await self._engine.remove(container.id)
        elif container.name != (name := self._parking_name(container)):
            await self._set_restart_policy(container, {"Name": "no"})  # or it would wake up beside
            await self._engine.post(f"containers/{container.id}/rename", name=name)

    async def wait_until_gone(self, container: Container) -> bool:
        async def is_gone() -> bool:
            return not await self._engine.inspect(container.id)

        return await wait_until(is_gone, SLOW)

    async def _undo(self, swap: Swap, why: str) -> None:
        custodian = self.custodian
        custodian.tell("recreate", f"undoing a recreate: {why}")
        outgoing = await self._engine.inspect(swap.outgoing)
        with suppress(Refused):
            if swap.body and (incoming := await self._engine.named(swap.incoming)):
                await self._engine.remove(incoming.id)
        with suppress(Refused):  # a new container may have the name, and then it stays parked
            if outgoing and outgoing.name == self._parking_name(outgoing):
                await self._engine.post(f"containers/{outgoing.id}/rename", name=self._name)
            if outgoing and self._is_the_user_s(outgoing):
                await self._restore_restart_policy(outgoing)
        needed = custodian.custody.made_for or not outgoing or outgoing.removes_itself
        await custodian.note(swap=None, original=custodian.custody.original if needed else None)

    def _is_the_user_s(self, container: Container) -> bool:
        return self.custodian.original is not None and self.custodian.original.id == container.id

    async def _restore_restart_policy(self, container: Container) -> None:
        if original := self.custodian.original:
            await self._set_restart_policy(container, original.host_config["RestartPolicy"])

    async def _set_restart_policy(self, container: Container, policy: Document) -> None:
        if (container.host_config["RestartPolicy"]["Name"] or "no") != (policy["Name"] or "no"):
            await self._engine.post(f"containers/{container.id}/update", {"RestartPolicy": policy})

    def _parking_name(self, original: Container) -> str:
        return f"{self._name}-original-{original.id[:12]}"
