"""The interface between the daemon and any way of running a server."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Protocol, runtime_checkable

from vllm_supervisor.model import observations as seen
from vllm_supervisor.model.actions import StopServer
from vllm_supervisor.model.launch import Endpoint, Launch
from vllm_supervisor.model.states import UsageError
from vllm_supervisor.policy.grammar import CommandLineGrammar
from vllm_supervisor.vllm.command import Command

Listener = Callable[[seen.Event], None]
Started = seen.Launched | seen.LaunchFailed | seen.StoppedExternally


class Runtime(Protocol):
    async def start(self, launch: Launch, binds: Endpoint | None, listener: Listener) -> Started:
        """Start the server, unless an earlier one remains. `listener` is called only later."""

    async def stop(self, order: StopServer) -> seen.ServerStopped:
        """End every process of the server, and wait until its resources are free."""

    def left_running(self) -> seen.Discovered | None:
        """Return the server that an earlier supervisor has started from our command."""
        return None

    async def attach(self, listener: Listener) -> seen.Launched:
        """Follow the server that was last reported as Discovered."""

    def expect_stop(self, is_expected: bool) -> None:
        """Say that the server is about to be stopped, so that no later supervisor adopts it."""
        return

    async def processes(self) -> seen.ProcessesSampled: ...

    async def host(self, seconds: float) -> seen.Host:
        """Read the machine's state, as the server sees it."""

    async def read_config(self, command: Command) -> Mapping[str, object]:
        """Read vLLM's --config file as it is now. Raises UsageError."""

    async def with_config(self, launch: Launch, grammar: CommandLineGrammar) -> Launch:
        """Return the launch with the present content of its --config file."""
        with suppress(UsageError):  # vLLM will report it
            return replace(launch, config=await self.read_config(Command(launch, grammar)))
        return launch

    def reach(self, endpoint: Endpoint) -> Endpoint | None:
        """Translate the address that the server binds into one that we can connect to."""
        return endpoint

    def guess(self, likely: Endpoint) -> Endpoint | None:
        """Guess the address of a server whose port is unknown, if it has a network to itself."""
        return None  # in a shared network, any port may belong to another program

    def forward(self, signal: int) -> None:
        """Pass on a signal that is not a request to stop."""
        return  # a server that is not our command gets its signals from whoever runs it


@runtime_checkable
class SharedRuntime(Runtime, Protocol):
    """A runtime whose server is left running when we stop, and that others start and stop too."""

    async def watch(self, report: Listener) -> None:
        """Report what others do to the server, until cancelled."""

    async def restore(self) -> seen.ServerStopped:
        """Undo the changes that remedies made outside the supervisor, if they made any."""
        return seen.ServerStopped()
