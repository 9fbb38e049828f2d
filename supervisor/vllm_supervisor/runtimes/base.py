"""The interface between the daemon and any way of running a server."""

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
        """Start the server, unless an earlier one remains. `listener` is called only later."""

    async def stop(self, order: StopServer) -> ServerStopped:
        """End every process of the server, and wait until its resources are free."""

    async def processes(self) -> ProcessesSampled: ...

    async def host(self, seconds: float) -> Host:
        """Read the machine's state, as the server sees it."""

    async def read_config(self, command: Command) -> Mapping[str, object]:
        """Read vLLM's --config file as it is now. Raises UsageError."""

    def reach(self, endpoint: Endpoint) -> Endpoint | None:
        """Translate the address that the server binds into one that we can connect to."""

    def guess(self, likely: Endpoint) -> Endpoint | None:
        """Guess the address of a server whose port is unknown, if it has a network to itself."""

    def forward(self, signal: int) -> None:
        """Pass on a signal that is not a request to stop."""


@runtime_checkable
class SharedRuntime(Runtime, Protocol):
    """A runtime whose server outlives the supervisor, and may be started or stopped by others."""

    async def watch(self, report: Listener) -> None:
        """Report what others do to the server, until cancelled."""

    async def attach(self, listener: Listener) -> Launched:
        """Follow the server that was last reported as Discovered."""

    async def restore(self) -> ServerStopped:
        """Undo the changes that remedies made outside the supervisor."""
