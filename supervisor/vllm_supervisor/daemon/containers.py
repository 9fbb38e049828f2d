"""Docker work outside any one target: resolve names, restore originals, and select by label."""

import asyncio
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from vllm_supervisor.daemon.services import Services
from vllm_supervisor.daemon.settings import TargetSpec
from vllm_supervisor.model.history import Ownership
from vllm_supervisor.model.states import UsageError
from vllm_supervisor.policy.errors import suggestion
from vllm_supervisor.policy.loading import CONTAINER_NAME
from vllm_supervisor.policy.schema import Stop
from vllm_supervisor.runtimes.docker.client import (
    ApiError,
    DockerClient,
    Unreachable,
    find_by_labels,
    has_labels,
)
from vllm_supervisor.runtimes.docker.container import Container, is_set_aside
from vllm_supervisor.runtimes.docker.ownership import ContainerOwner, SurvivedKill
from vllm_supervisor.runtimes.docker.replace import Replacer, SwapFailed
from vllm_supervisor.runtimes.docker.run import own_container
from vllm_supervisor.store.ownership import OwnershipFiles
from vllm_supervisor.system.waiting import wait_for_event

_POLL_INTERVAL = 30  # seconds between searches when no event comes
_SETTLE = 0.2  # seconds between searches at least, as events come in bursts


async def name_of(reference: str, url: str, files: OwnershipFiles) -> str:
    """Resolve a name or id to the container's name, which stays the same when it is replaced."""
    reference, engine = reference.removeprefix("/"), DockerClient(url)
    if not re.fullmatch(CONTAINER_NAME, reference):
        raise UsageError(f"--container takes a container's name or id, not {reference!r}")
    try:
        container = await engine.inspect(reference)
        ownership = files.load(reference)
        if ownership and (ownership.swap or ownership.owes_start):
            return reference  # no container may have the name at the moment
        if not container or (container.name != reference and len(reference) < 12):
            listing = await engine.get("containers/json", all="1") or ()
            names = [name[1:] for each in listing for name in each["Names"][:1]]
            raise UsageError(
                f"no container is named {reference}; {suggestion(reference, names[:20])}"
            )
        if why := container.why_not_ours(await own_container(engine)):
            raise UsageError(why)
    except (Unreachable, ApiError) as error:
        raise UsageError(str(error)) from None
    if is_set_aside(container.name):
        raise UsageError(f"{container.name} has been set aside by a supervisor; see `reset`")
    return container.name


async def restore(
    ownership: Ownership, files: OwnershipFiles, timing: Stop, say: Callable[[str], None]
) -> None:
    """Bring the original back. Call while holding the state directory's lock."""
    owner = ContainerOwner(
        DockerClient(ownership.engine),
        ownership.name,
        ownership.target,
        files,
        lambda: timing,
        lambda _, reason: say(reason),
    )
    try:
        await Replacer(owner).restore()
    except (Unreachable, ApiError, SwapFailed, SurvivedKill) as error:
        raise UsageError(f"cannot restore {ownership.name}: {error}") from None


class Selection:
    """Turns each entry that selects by label into one target per matching container."""

    def __init__(self, services: Services, warn: Callable[[str, str | None], None]) -> None:
        """`warn` takes a subject, and what is wrong with it or None."""
        self._services, self._warn = services, warn
        self._specs: Sequence[TargetSpec] = ()
        self._matches: dict[tuple[str, ...], set[str]] = {}
        self._wakeup = asyncio.Event()
        self._watcher: asyncio.Task[None] | None = None

    def select(self, specs: Sequence[TargetSpec]) -> None:
        self._specs = specs
        self._wakeup.set()
        if any(spec.labels for spec in specs):
            self._watcher = self._watcher or asyncio.create_task(self._watch())
        elif self._watcher:
            self._watcher.cancel()
            self._watcher = None

    def wanted(self) -> dict[str, TargetSpec]:
        """Return the targets. An entry that names a container wins, then the first label."""
        wanted = {spec.name: spec for spec in self._specs if not spec.labels}
        named = {spec.container for spec in wanted.values()}
        for spec in self._specs:
            for name in sorted(self._matches.get(spec.labels, set()) - named):
                if not wanted.setdefault(name, replace(spec, name=name, container=name)).labels:
                    self._warn(name, f"the container {name} is left alone: a target has its name")
        return wanted

    def still_selects(self, spec: TargetSpec) -> bool:
        """Whether the entry that found this container still exists, and no other claims it."""
        if any(each.container == spec.container for each in self._specs):
            return False
        return bool(spec.labels) and any(each.labels == spec.labels for each in self._specs)

    async def _watch(self) -> None:
        engine, event_stream = self._services.docker
        with event_stream.subscribed(self._wakeup, None):
            while True:
                try:
                    self._matches = await self._check(engine)
                    self._warn("labels", None)
                except (Unreachable, ApiError) as error:
                    self._warn("labels", f"cannot look for containers: {error}")
                await asyncio.sleep(_SETTLE)
                await wait_for_event(self._wakeup, _POLL_INTERVAL)

    async def _check(self, engine: DockerClient) -> dict[tuple[str, ...], set[str]]:
        known = self._services.ownership.names()
        owed = dict(self._to_start(known))
        return {
            labels: await find_by_labels(engine, labels, known)
            | {name for name, original in owed.items() if has_labels(original.labels, labels)}
            for labels in {spec.labels for spec in self._specs if spec.labels}
        }

    def _to_start(self, known: Sequence[str]) -> Iterator[tuple[str, Container]]:
        """Yield the names and originals of containers that may be missing during a recreate."""
        for name in known:
            with suppress(UsageError):
                ownership = self._services.ownership.load(name)
                if ownership and ownership.original and (ownership.swap or ownership.owes_start):
                    yield name, Container(ownership.original)
