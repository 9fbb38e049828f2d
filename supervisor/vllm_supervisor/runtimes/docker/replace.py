"""Replace a container with one that has other flags, since Docker cannot change them in place.

The replacement takes the original's place in a swap. Every step can safely be repeated:

1. Record the swap on disk, with the original's whole definition.
2. Create the incoming container under another name. It now holds the volumes too.
3. Stop the outgoing one.
4. Park it under another name if it is the user's original, or else remove it.
5. Give the incoming one the name, and record that the swap is over.

An interrupted swap is undone if the outgoing container still runs, and is otherwise finished.
"""

import secrets
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from http import HTTPStatus

from vllm_supervisor.model.digest import digest
from vllm_supervisor.model.history import Document, Swap
from vllm_supervisor.model.launch import IMAGE, IPC, SHM_SIZE, Launch
from vllm_supervisor.runtimes.docker.client import CHANGE_TIMEOUT, ApiError
from vllm_supervisor.runtimes.docker.container import Container
from vllm_supervisor.runtimes.docker.ownership import ContainerOwner, SurvivedKill
from vllm_supervisor.system.waiting import wait_until

# Docker copies these from the image into each container, where they look like the user's.
_FROM_IMAGE = ("User", "WorkingDir", "Healthcheck", "StopSignal", "Shell")
_ASKED_OF_A_NETWORK = ("IPAMConfig", "Links", "DriverOpts", "GwPriority")


def _made_for(launch: Launch, original: Container) -> str:
    """Return a hash of the launch, or an empty string if it is the user's own."""
    ours, theirs = (
        digest([each.argv, dict(each.env), dict(each.container)])
        for each in (launch, original.launch)
    )
    return "" if ours == theirs else ours


def creation_request(
    launch: Launch, original: Container, latest: Container, images: Mapping[str, Document | None]
) -> Document:
    """Build the request for a container that differs from the user's only in its launch.

    `latest` has what the operator has changed since: limits, restart policy and networks. `images`
    describes the original's image, by name and by id, and the launch's image, by id.
    """
    config, image_id = dict(original.config), launch.container[IMAGE]
    by_name = images[config["Image"]]
    if not by_name or by_name["Id"] != image_id:  # the tag may have moved on
        config["Image"] = image_id
    config |= _command(launch.argv, config)
    config["Env"] = _variables(launch.env, config.get("Env") or [])
    leaving, coming = (
        (images[each] or {}).get("Config") or {} for each in (original.document["Image"], image_id)
    )
    if image_id != original.document["Image"]:
        config = _without_image_defaults(config, leaving, coming)
    if not config["Entrypoint"] and coming.get("Entrypoint"):
        config["Entrypoint"] = [""]  # or Docker would put the image's back

    host = latest.host_config | _volumes(latest)
    host["ShmSize"] = int(launch.container.get(SHM_SIZE) or original.host_config["ShmSize"])
    if IPC in launch.container:
        host["IpcMode"] = launch.container[IPC]
        host["SecurityOpt"] = original.host_config["SecurityOpt"]  # Docker adds one for `host`
    if config["Hostname"] == original.id[:12] or host.get("UTSMode") == "host":
        config["Hostname"] = ""
    if latest.shares("NetworkMode"):  # Docker fills these in, and then refuses them
        config |= {"Hostname": "", "ExposedPorts": None}
    return config | {"HostConfig": host, "NetworkingConfig": {"EndpointsConfig": _networks(latest)}}


def _command(argv: Sequence[str], config: Document) -> Document:
    """Split `argv` into Entrypoint and Cmd, keeping each word in the one where it was."""
    entrypoint, command = list(config.get("Entrypoint") or ()), list(config.get("Cmd") or ())
    words = list(argv)
    cut = max(n for n in range(len(entrypoint) + 1) if words[:n] == entrypoint[:n])
    if cut < len(entrypoint) and words[(end := len(words) - len(command)) :] == command:
        cut = end
    return {"Entrypoint": words[:cut] or None, "Cmd": words[cut:] or None}


def _variables(wanted: Mapping[str, str], before: Sequence[str]) -> list[str]:
    """Build Env. A removed variable stays as a bare name, which hides the image's value."""
    names = dict.fromkeys([*(entry.partition("=")[0] for entry in before), *wanted])
    return [f"{name}={wanted[name]}" if name in wanted else name for name in names]


def _without_image_defaults(config: Document, leaving: Document, coming: Document) -> Document:
    """Drop what the previous image supplied, such as PATH, the CUDA version and the entrypoint."""
    config = {k: v for k, v in config.items() if k not in _FROM_IMAGE or v != leaving.get(k)}
    config["Env"] = [entry for entry in config["Env"] if entry not in (leaving.get("Env") or ())]
    labels, built_in = config.get("Labels") or {}, leaving.get("Labels") or {}
    config["Labels"] = {name: v for name, v in labels.items() if built_in.get(name) != v}
    if config["Entrypoint"] == (leaving.get("Entrypoint") or None):
        config["Entrypoint"] = coming.get("Entrypoint")
        if config["Cmd"] == (leaving.get("Cmd") or None):
            config["Cmd"] = coming.get("Cmd")
    return config


def _volumes(container: Container) -> Document:
    """Return the mounts, naming anonymous volumes so that they are not replaced by empty ones."""
    host = container.host_config
    volumes = {m["Destination"]: m for m in container.document["Mounts"] if m["Type"] == "volume"}
    binds = [bind for bind in host.get("Binds") or () if ":" in bind]
    given = {bind.split(":")[1].rstrip("/") for bind in binds}
    mounts = []
    for mount in host.get("Mounts") or ():
        path = mount["Target"].rstrip("/")
        given.add(path)
        is_anonymous = not mount.get("Source") and path in volumes
        mounts.append(mount | {"Source": volumes[path]["Name"]} if is_anonymous else mount)
    for path, volume in volumes.items():
        if path not in given:
            access = {} if volume["RW"] else {"ReadOnly": True}
            mounts.append({"Type": "volume", "Source": volume["Name"], "Target": path, **access})
    return {"Binds": binds or None, "Mounts": mounts or None}


def _networks(container: Container) -> dict[str, Document]:
    """Return the settings of each network, starting with the one to create the container on."""
    mode = container.host_config.get("NetworkMode") or ""

    def is_first(name: str) -> bool:
        network_id = container.networks[name].get("NetworkID") or ""
        return name == {"default": "bridge"}.get(mode, mode) or network_id.startswith(mode)

    def asked(endpoint: Document) -> Document:
        aliases = [alias for alias in endpoint.get("Aliases") or () if alias != container.id[:12]]
        settings = {key: endpoint.get(key) for key in _ASKED_OF_A_NETWORK}
        return settings | {"Aliases": aliases or None}

    names = sorted(container.networks, key=is_first, reverse=True)
    return {name: asked(container.networks[name]) for name in names}


class SwapFailed(Exception):
    """The swap was undone, so the container is unchanged. The message says why."""


class Replacer:
    def __init__(self, owner: ContainerOwner) -> None:
        self.owner, self._engine, self._name = owner, owner.engine, owner.name

    async def holder(self) -> Container | None:
        """Settle any interrupted swap, then return the container that has the name."""
        if swap := self.owner.ownership.swap:
            await self._resume(swap)
        holder = await self._engine.named(self._name)
        if holder and not self.owner.is_new(holder):
            self.owner.latest = holder
        return holder

    async def holder_after_removal(self) -> Container | None:
        """Like `holder`, but first wait for a removal that is under way."""
        if (holder := await self.holder()) and holder.is_being_removed:
            await self.wait_until_gone(holder)
            return await self.holder()
        return holder

    def has_launch(self, launch: Launch, holder: Container) -> bool:
        return _made_for(launch, self.owner.original or holder) == self.owner.ownership.made_for

    def is_original(self, launch: Launch, holder: Container) -> bool:
        return not _made_for(launch, self.owner.original or holder)

    async def leave_stopped(self, holder: Container | None, launch: Launch, grace: float) -> None:
        """Leave the container stopped, and replaced by one with this launch if possible."""
        removed_on_exit = holder is None or holder.is_removed_on_exit
        if removed_on_exit or (holder and not self.has_launch(launch, holder)):
            with suppress(SwapFailed):
                await self.swap(launch, grace)
                return
        if holder and holder.state["Running"] and not removed_on_exit:
            await self.owner.stop(holder, grace)

    async def restore(self) -> None:
        """Put the original back, running if its replacement was."""
        holder, owner = await self.holder(), self.owner
        if not (owner.original and owner.ownership.made_for) or owner.is_new(holder):
            return
        was_running = holder is not None and holder.state["Running"]
        owed_after = owner.ownership.owes_start and not was_running
        await owner.record(owes_start=was_running or owed_after)
        try:
            original = await self.swap(owner.original.launch, owner.timing().grace)
        except SwapFailed:
            await owner.record(owes_start=owed_after)
            raise
        if was_running:
            await self._engine.post(f"containers/{original.id}/start")
        await owner.record(owes_start=owed_after)

    async def swap(self, launch: Launch, grace: float) -> Container:
        """Put a stopped container with this launch under the name, even if the name is free."""
        owner, before = self.owner, self.owner.ownership
        assert owner.latest
        if (outgoing := await self._engine.inspect(before.current)) and outgoing.name != self._name:
            raise SwapFailed(f"{self._name} has been renamed to {outgoing.name}")
        original = owner.original or owner.latest
        made_for = _made_for(launch, original)
        if not made_for and (parked := await self._engine.named(self._parking_name(original))):
            swap = Swap(before.current, parked.name, made_for, None)
        else:
            names = original.config["Image"], original.document["Image"], launch.container[IMAGE]
            images = {name: await self._engine.get(f"images/{name}/json") for name in names}
            body = creation_request(launch, original, owner.latest, images)
            swap = Swap(before.current, f"{self._name}-next-{secrets.token_hex(6)}", made_for, body)
        if not await owner.record(original=original.document, swap=swap):
            owner.ownership = before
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
            self.owner.tell("recreate", "finishing a recreate that was cut short")
            with suppress(SwapFailed, SurvivedKill):
                await self._finish(swap, self.owner.timing().failed_grace)

    async def _is_stopping(self, container: Container) -> bool:
        """Whether our request to stop it has reached the engine."""
        asked = self.owner.ownership.stopping == container.run
        return asked and (await self.owner.read_exit_info(container)).was_asked

    async def _finish(self, swap: Swap, grace: float) -> Container:
        owner = self.owner
        try:
            # An engine that restarts clears away stopped containers that were made with --rm.
            if not (incoming := swap.arrival and await self._engine.inspect(swap.arrival)):
                incoming = await self._create(swap)
                await owner.record(swap=(swap := replace(swap, arrival=incoming.id)))
            outgoing = await self._engine.inspect(swap.outgoing)
            if outgoing and outgoing.state["Running"]:
                await owner.stop(outgoing, grace)
            await self._retire(swap.outgoing)
            if swap.body is None:
                await self._restore_restart_policy(incoming)
            if incoming.name != self._name:
                await self._engine.post(f"containers/{incoming.id}/rename", name=self._name)
        except (ApiError, SurvivedKill) as error:
            await self._undo(swap, str(error))
            raise error if isinstance(error, SurvivedKill) else SwapFailed(error) from None
        owner.latest = incoming = await self._engine.inspect(incoming.id) or incoming
        await owner.record(
            current=incoming.id,
            made_for=swap.made_for,
            original=owner.ownership.original if swap.made_for or incoming.removes_itself else None,
            stopping=incoming.run if incoming.started_at and not incoming.is_running else "",
            swap=None,
        )
        what = "a replacement with the remedies" if swap.made_for else "the original"
        owner.tell("recreate", f"{what} now bears the name, as {incoming.id[:12]}")
        return incoming

    async def _create(self, swap: Swap) -> Container:
        """Create the incoming container. Old engines accept only one network at creation."""
        networks: list[tuple[str, Document]] = []
        if swap.body:
            networks = list(swap.body["NetworkingConfig"]["EndpointsConfig"].items())
            if not await self._engine.named(swap.incoming):
                first = {"NetworkingConfig": {"EndpointsConfig": dict(networks[:1])}}
                await self._engine.post("containers/create", swap.body | first, name=swap.incoming)
        if not (incoming := await self._engine.named(swap.incoming)):
            raise ApiError(HTTPStatus.NOT_FOUND, f"{swap.incoming} has been removed")
        for network, endpoint in networks[1:]:
            if network not in incoming.networks:
                request = {"Container": incoming.id, "EndpointConfig": endpoint}
                await self._engine.post(f"networks/{network}/connect", request)
        return incoming

    async def _retire(self, container_id: str) -> None:
        """Park the outgoing container if it is the user's original, or else remove it.

        A Compose container is removed too: Compose would take a parked one for a second replica,
        and its file still defines the original.
        """
        if not (container := await self._engine.inspect(container_id)):
            return
        if container.is_being_removed and await self.wait_until_gone(container):
            return
        can_be_parked = container.definition is None and not container.removes_itself
        if not (can_be_parked and self._is_users_original(container)):
            await self._engine.remove(container.id)
        elif container.name != (name := self._parking_name(container)):
            # Without this, Docker could start it again beside its replacement.
            await self._set_restart_policy(container, {"Name": "no"})
            await self._engine.post(f"containers/{container.id}/rename", name=name)

    async def wait_until_gone(self, container: Container) -> bool:
        async def is_gone() -> bool:
            return not await self._engine.inspect(container.id)

        return await wait_until(is_gone, CHANGE_TIMEOUT)

    async def _undo(self, swap: Swap, why: str) -> None:
        owner = self.owner
        owner.tell("recreate", f"undoing a recreate: {why}")
        outgoing = await self._engine.inspect(swap.outgoing)
        with suppress(ApiError):
            if swap.body and (incoming := await self._engine.named(swap.incoming)):
                await self._engine.remove(incoming.id)
        with suppress(ApiError):  # a new container may have the name, and then it stays parked
            if outgoing and outgoing.name == self._parking_name(outgoing):
                await self._engine.post(f"containers/{outgoing.id}/rename", name=self._name)
            if outgoing and self._is_users_original(outgoing):
                await self._restore_restart_policy(outgoing)
        needed = owner.ownership.made_for or not outgoing or outgoing.removes_itself
        await owner.record(swap=None, original=owner.ownership.original if needed else None)

    def _is_users_original(self, container: Container) -> bool:
        return self.owner.original is not None and self.owner.original.id == container.id

    async def _restore_restart_policy(self, container: Container) -> None:
        if original := self.owner.original:
            await self._set_restart_policy(container, original.host_config["RestartPolicy"])

    async def _set_restart_policy(self, container: Container, policy: Document) -> None:
        if (container.host_config["RestartPolicy"]["Name"] or "no") != (policy["Name"] or "no"):
            await self._engine.post(f"containers/{container.id}/update", {"RestartPolicy": policy})

    def _parking_name(self, original: Container) -> str:
        return f"{self._name}-original-{original.id[:12]}"
