"""Turn each entry that selects by label into one target for each container that it matches."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from vllm_supervisor.daemon.services import Services
from vllm_supervisor.daemon.settings import Spec
from vllm_supervisor.model.errors import UsageError
from vllm_supervisor.runtimes.docker.container import Container
from vllm_supervisor.runtimes.docker.discovery import discover, has_labels
from vllm_supervisor.runtimes.docker.engine import Engine, Refused, Unreachable
from vllm_supervisor.system.waiting import hear

_UNASKED_LOOK = 30  # seconds
_SETTLE = 0.2  # seconds between looks, as events come in bursts


class Selection:
    def __init__(self, services: Services, warn: Callable[[str, str | None], None]) -> None:
        """`warn` takes a subject, and what is wrong with it or None."""
        self._services, self._warn = services, warn
        self._specs: Sequence[Spec] = ()
        self._matches: dict[tuple[str, ...], set[str]] = {}
        self._bell = asyncio.Event()
        self._watcher: asyncio.Task[None] | None = None

    def select(self, specs: Sequence[Spec]) -> None:
        self._specs = specs
        self._bell.set()
        if any(spec.labels for spec in specs):
            self._watcher = self._watcher or asyncio.create_task(self._watch())
        elif self._watcher:
            self._watcher.cancel()
            self._watcher = None

    def wanted(self) -> dict[str, Spec]:
        """An entry that names a container comes first, and then the first label that matches."""
        wanted = {spec.name: spec for spec in self._specs if not spec.labels}
        named = {spec.container for spec in wanted.values()}
        for spec in self._specs:
            for name in sorted(self._matches.get(spec.labels, set()) - named):
                if not wanted.setdefault(name, replace(spec, name=name, container=name)).labels:
                    self._warn(name, f"the container {name} is left alone: a target has its name")
        return wanted

    def still_selects(self, spec: Spec) -> bool:
        """Whether the entry that found this container still stands, and no other claims it."""
        if any(each.container == spec.container for each in self._specs):
            return False
        return bool(spec.labels) and any(each.labels == spec.labels for each in self._specs)

    async def _watch(self) -> None:
        engine, bells = self._services.docker
        with bells.ringing(self._bell, None):
            while True:
                try:
                    self._matches = await self._look(engine)
                    self._warn("labels", None)
                except (Unreachable, Refused) as error:
                    self._warn("labels", f"cannot look for containers: {error}")
                await asyncio.sleep(_SETTLE)
                await hear(self._bell, _UNASKED_LOOK)

    async def _look(self, engine: Engine) -> dict[tuple[str, ...], set[str]]:
        known = self._services.custody.names()
        owed = dict(self._owed(known))
        return {
            labels: await discover(engine, labels, known)
            | {name for name, original in owed.items() if has_labels(original.labels, labels)}
            for labels in {spec.labels for spec in self._specs if spec.labels}
        }

    def _owed(self, known: Sequence[str]) -> Iterator[tuple[str, Container]]:
        """With their originals. In the midst of a recreate no container may bear the name."""
        for name in known:
            with suppress(UsageError):
                custody = self._services.custody.load(name)
                if custody and custody.original and (custody.swap or custody.owes_start):
                    yield name, Container(custody.original)
