"""Keep following a target's companions, whichever they are at the moment."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from typing import Protocol

from vllm_supervisor.model.observations import CompanionPrinted
from vllm_supervisor.policy.schema import Probes
from vllm_supervisor.report.events import Log


class Companion(Protocol):
    name: str

    def follow(self, timing: Probes) -> AsyncGenerator[CompanionPrinted | str | None, None]:
        """Its lines; and now and then what keeps it from being read, or None."""


class Followers:
    def __init__(self, listener: Callable[[CompanionPrinted], None], log: Log) -> None:
        self._listener, self._log = listener, log
        self._tasks: dict[str, asyncio.Task[None]] = {}

    def follow(self, companions: Sequence[Companion], timing: Probes) -> None:
        """These and no others. One that is followed already keeps its place in its log."""
        wanted = {companion.name: companion for companion in companions}
        for name in self._tasks.keys() - wanted.keys():
            self._tasks.pop(name).cancel()
        for name in wanted.keys() - self._tasks.keys():
            self._tasks[name] = asyncio.create_task(self._follow(wanted[name], timing))

    async def _follow(self, companion: Companion, timing: Probes) -> None:
        problem = None
        async with aclosing(companion.follow(timing)) as news:
            async for item in news:
                if isinstance(item, CompanionPrinted):
                    self._listener(item)
                elif item != problem:
                    problem = item
                    reason = f"unavailable: {problem}" if problem else "working again"
                    self._log.warning("probe", reason=reason, probe="companion", log=companion.name)
