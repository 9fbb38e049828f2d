"""The request that creates a container which differs from the user's only in its launch."""

import hashlib
import json
from collections.abc import Mapping, Sequence

from vllm_supervisor.model.custody import Document
from vllm_supervisor.model.launch import IMAGE, IPC, SHM_SIZE, Launch
from vllm_supervisor.runtimes.docker.container import Container

# Docker copies these from the image into each container, where they look like the user's.
_FROM_IMAGE = ("User", "WorkingDir", "Healthcheck", "StopSignal", "Shell")
_ASKED_OF_A_NETWORK = ("IPAMConfig", "Links", "DriverOpts", "GwPriority")


def digest(launch: Launch, original: Container) -> str:
    """Empty for the user's own launch."""
    ours, theirs = (
        json.dumps([each.argv, dict(each.env), dict(each.container)], sort_keys=True)
        for each in (launch, original.launch)
    )
    return "" if ours == theirs else hashlib.sha256(ours.encode()).hexdigest()[:16]


def blueprint(
    launch: Launch, original: Container, latest: Container, images: Mapping[str, Document | None]
) -> Document:
    """`latest` has what the operator has changed since: limits, restart policy and networks.

    `images` has what the original's image is by its name and by its id, and the launch's by its id.
    """
    config, image_id = original.config, launch.container[IMAGE]
    by_name = images[config["Image"]]
    if not by_name or by_name["Id"] != image_id:  # the tag may have moved on
        config["Image"] = image_id
    config |= _command(launch.argv, config)
    config["Env"] = _variables(launch.env, config.get("Env") or [])
    leaving, coming = (
        (images[each] or {}).get("Config") or {} for each in (original.document["Image"], image_id)
    )
    if image_id != original.document["Image"]:
        config = _less_image(config, leaving, coming)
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
    """Each word stays in the half that it was in."""
    entrypoint, command = list(config.get("Entrypoint") or ()), list(config.get("Cmd") or ())
    words = list(argv)
    cut = max(n for n in range(len(entrypoint) + 1) if words[:n] == entrypoint[:n])
    if cut < len(entrypoint) and words[(end := len(words) - len(command)) :] == command:
        cut = end
    return {"Entrypoint": words[:cut] or None, "Cmd": words[cut:] or None}


def _variables(wanted: Mapping[str, str], before: Sequence[str]) -> list[str]:
    """A name without a value keeps the image's from coming back."""
    names = dict.fromkeys([*(entry.partition("=")[0] for entry in before), *wanted])
    return [f"{name}={wanted[name]}" if name in wanted else name for name in names]


def _less_image(config: Document, leaving: Document, coming: Document) -> Document:
    """An old image must not run with a new one's PATH, CUDA version or entrypoint."""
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
    """Anonymous volumes are asked for by name, or the new container would get empty ones."""
    host = container.host_config
    in_use = {
        mount["Destination"]: mount["Name"]
        for mount in container.document["Mounts"]
        if mount["Type"] == "volume"
    }
    binds = [bind for bind in host.get("Binds") or () if ":" in bind]
    mounts = [
        mount | {"Source": in_use[_path(mount["Target"])]}
        if not mount.get("Source") and _path(mount["Target"]) in in_use
        else mount
        for mount in host.get("Mounts") or ()
    ]
    given = {_path(bind.split(":")[1]) for bind in binds} | {_path(m["Target"]) for m in mounts}
    mounts += [
        {"Type": "volume", "Source": mount["Name"], "Target": mount["Destination"]}
        | ({} if mount["RW"] else {"ReadOnly": True})
        for mount in container.document["Mounts"]
        if mount["Type"] == "volume" and mount["Destination"] not in given
    ]
    return {"Binds": binds or None, "Mounts": mounts or None}


def _path(text: str) -> str:
    return text.rstrip("/")


def _networks(container: Container) -> dict[str, Document]:
    """The first is the one to create it on."""
    mode = container.host_config.get("NetworkMode") or ""

    def is_first(name: str) -> bool:
        network_id = container.networks[name].get("NetworkID") or ""
        return name == {"default": "bridge"}.get(mode, mode) or network_id.startswith(mode)

    def asked(endpoint: Document) -> Document:
        aliases = [alias for alias in endpoint.get("Aliases") or () if alias != container.id[:12]]
        return {key: endpoint.get(key) for key in _ASKED_OF_A_NETWORK} | {
            "Aliases": aliases or None
        }

    names = sorted(container.networks, key=is_first, reverse=True)
    return {name: asked(container.networks[name]) for name in names}
