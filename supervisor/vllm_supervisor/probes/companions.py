"""Follow the log file of a program that works with the server, such as LMCache."""

import asyncio
from collections.abc import AsyncGenerator
from pathlib import Path

from vllm_supervisor.model.observations import CompanionPrinted
from vllm_supervisor.policy.schema import Probes
from vllm_supervisor.probes.log_file import LogFile


class CompanionLog:
    def __init__(self, path: Path) -> None:
        self.name, self._file = str(path), LogFile(path)

    async def follow(self, timing: Probes) -> AsyncGenerator[CompanionPrinted | str | None, None]:
        """Often, so that its lines are in before the server's exit is judged."""
        while True:
            if lines := await self._file.read(timing.timeout):
                yield CompanionPrinted(self.name, lines)
            yield self._file.problem
            await asyncio.sleep(min(0.25, timing.interval / 4))
