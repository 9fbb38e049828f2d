"""What is done with Docker before the daemon runs, or without it."""

import re
from collections.abc import Callable

from vllm_supervisor.model.custody import Custody
from vllm_supervisor.model.errors import UsageError
from vllm_supervisor.policy.config import CONTAINER_NAME
from vllm_supervisor.policy.mistakes import suggestion
from vllm_supervisor.policy.schema import Stop
from vllm_supervisor.runtimes.docker.container import is_set_aside
from vllm_supervisor.runtimes.docker.custodian import Custodian, Survived
from vllm_supervisor.runtimes.docker.engine import Engine, Refused, Unreachable
from vllm_supervisor.runtimes.docker.run import own_container
from vllm_supervisor.runtimes.docker.swapper import SwapFailed, Swapper
from vllm_supervisor.store.custody import CustodyFiles


async def name_of(reference: str, url: str, files: CustodyFiles) -> str:
    """Of the container with this name or id. By name we know it again when it has been replaced."""
    reference, engine = reference.removeprefix("/"), Engine(url)
    if not re.fullmatch(CONTAINER_NAME, reference):
        raise UsageError(f"--container takes a container's name or id, not {reference!r}")
    try:
        container = await engine.inspect(reference)
        custody = files.load(reference)
        if custody and (custody.swap or custody.owes_start):  # there may be none at the moment
            return reference
        if not container or (container.name != reference and len(reference) < 12):
            listing = await engine.get("containers/json", all="1") or ()
            names = [name[1:] for each in listing for name in each["Names"][:1]]
            raise UsageError(
                f"no container is named {reference}; {suggestion(reference, names[:20])}"
            )
        if why := container.why_not_ours(await own_container(engine)):
            raise UsageError(why)
    except (Unreachable, Refused) as error:
        raise UsageError(str(error)) from None
    if is_set_aside(container.name):
        raise UsageError(f"{container.name} has been set aside by a supervisor; see `reset`")
    return container.name


async def restore(
    custody: Custody, files: CustodyFiles, timing: Stop, say: Callable[[str], None]
) -> None:
    """Bring the original back. Call while holding the state directory's lock."""
    custodian = Custodian(
        Engine(custody.engine),
        custody.name,
        custody.target,
        files,
        lambda: timing,
        lambda _, reason: say(reason),
    )
    try:
        await Swapper(custodian).restore()
    except (Unreachable, Refused, SwapFailed, Survived) as error:
        raise UsageError(f"cannot restore {custody.name}: {error}") from None
