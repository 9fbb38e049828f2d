"""What the daemon needs of any way to run a server."""

from collections.abc import Callable
from typing import Protocol

from vllm_supervisor.model.launch import Endpoint, Launch
from vllm_supervisor.model.observations import (
    Exited,
    Launched,
    LaunchFailed,
    Printed,
    ProcessesSampled,
    ServerStopped,
)

Listener = Callable[[Printed | Exited], None]


class Runtime(Protocol):
    async def start(
        self, launch: Launch, endpoint: Endpoint | None, listener: Listener
    ) -> Launched | LaunchFailed:
        """Never beside an earlier server. The listener hears nothing before this returns."""

    async def stop(self, signal: int, grace: float) -> ServerStopped:
        """End every process of the server, and wait until what it held is free."""

    async def processes(self) -> ProcessesSampled: ...

    def forward(self, signal: int) -> None:
        """Pass on a signal that is not a request to stop."""
