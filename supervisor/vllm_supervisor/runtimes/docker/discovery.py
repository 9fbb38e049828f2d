"""Find the containers that have certain labels, as they come and go."""

import json
from collections.abc import Collection, Mapping, Sequence

from vllm_supervisor.runtimes.docker.container import is_set_aside
from vllm_supervisor.runtimes.docker.engine import Engine
from vllm_supervisor.system import procfs

_ONE_OFF = "com.docker.compose.oneoff"  # `compose run` copies a service's labels
_ALIVE = ("running", "restarting", "paused")


def has_labels(labels: Mapping[str, str], wanted: Sequence[str]) -> bool:
    pairs = (label.partition("=") for label in wanted)
    return all(key in labels and (not valued or labels[key] == v) for key, valued, v in pairs)


async def discover(engine: Engine, wanted: Sequence[str], known: Collection[str]) -> set[str]:
    """Their names. One that does not run counts only if it is `known`: once in our care."""
    listing = await engine.get("containers/json", all="1", filters=json.dumps({"label": wanted}))
    own_id = procfs.own_container_id()
    names = set()
    for container in listing or ():
        # Legacy links add names such as /other/alias.
        name = min(container["Names"] or [""], key=lambda each: each.count("/")).removeprefix("/")
        is_a_server = container["Id"] != own_id and container["Labels"].get(_ONE_OFF) != "True"
        if (
            is_a_server
            and not is_set_aside(name)
            and (container["State"] in _ALIVE or name in known)
        ):
            names.add(name)
    return names
