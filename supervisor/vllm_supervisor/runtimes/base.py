"""What the daemon needs of any way to run a server."""

from collections.abc import Callable, Mapping
from typing import Protocol, runtime_checkable

from vllm_supervisor.model.actions import StopServer
from vllm_supervisor.model.launch import Endpoint, Launch
from vllm_supervisor.model.observations import (
    Event,
    Host,
    Launched,
    LaunchFailed,
    ProcessesSampled,
    ServerStopped,
    StoppedExternally,
)
from vllm_supervisor.vllm.command import Command

Listener = Callable[[Event], None]
Started = Launched | LaunchFailed | StoppedExternally


class Runtime(Protocol):
    async def start(self, launch: Launch, binds: Endpoint | None, listener: Listener) -> Started:
        """Never beside an earlier server. The listener hears nothing before this returns."""

    async def stop(self, order: StopServer) -> ServerStopped:
        """End every process of the server, and wait until what it held is free."""

    async def processes(self) -> ProcessesSampled: ...

    async def host(self, seconds: float) -> Host:
        """The machine, as the server has it."""

    async def read_config(self, command: Command) -> Mapping[str, object]:
        """vLLM's --config file as it is now. Raises UsageError."""

    def reach(self, endpoint: Endpoint) -> Endpoint | None:
        """Where we find what the started server binds."""

    def guess(self, likely: Endpoint) -> Endpoint | None:
        """The same for a server whose port is unknown, if it has its network to itself."""

    def forward(self, signal: int) -> None:
        """Pass on a signal that is not a request to stop."""


@runtime_checkable
class SharedRuntime(Runtime, Protocol):
    """Its server outlives us, and others start and stop it too."""

    async def watch(self, report: Listener) -> None:
        """Report what others do to it, until cancelled."""

    async def attach(self, listener: Listener) -> Launched:
        """Follow the server that was last reported as Found."""

    async def restore(self) -> ServerStopped: ...
