"""What every server under a launcher has: its start, its output and its stop.

The launcher only starts the server. We find and signal its processes ourselves.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from vllm_supervisor.model import observations as seen
from vllm_supervisor.model.actions import StopServer
from vllm_supervisor.model.diagnosis import CoreCause
from vllm_supervisor.model.launch import Endpoint, Launch
from vllm_supervisor.model.states import UsageError
from vllm_supervisor.policy.schema import Policy
from vllm_supervisor.probes.plugin.folder import place
from vllm_supervisor.runtimes.addresses import address_in_use, describe_conflict
from vllm_supervisor.runtimes.base import Listener, Runtime, Started
from vllm_supervisor.runtimes.launcher.link import (
    MARKER,
    Given,
    Link,
    Output,
    StartOrder,
    changes_between,
)
from vllm_supervisor.runtimes.tree import Resources
from vllm_supervisor.system.output import Sink
from vllm_supervisor.system.waiting import wait_until

DEFAULT_ENV = {
    "PYTHONUNBUFFERED": "1",
    "SPT_NOENV": "1",  # or a process's title would overwrite the marker in /proc
    "RAY_DEDUP_LOGS": "0",  # or Ray would hold back the lines that tell its workers' ranks
}
ANSWER_TIMEOUT = 60  # seconds; a busy machine must not make a launcher pass for a broken one
STOPPING = "the launcher has been told to stop"
_LAST_OUTPUT = 5  # seconds to read what an ended server has left in the pipes


class LauncherRuntime(Runtime):
    def __init__(
        self,
        policy: Callable[[], Policy],
        new_resources: Callable[[], Resources],
        writers: Sequence[Sink],
        warn: Callable[[str], None],
    ) -> None:
        """`writers` get the server's output, unless the launcher has somewhere to put it."""
        self._policy, self._writers, self._warn = policy, writers, warn
        self._new_resources, self._resources = new_resources, new_resources()
        self._link: Link | None = None
        self._output: Output | None = None  # of the run that was last followed
        self._listener: Listener | None = None  # until that run's end is reported, or is wanted
        self._binds: Endpoint | None = None

    async def start(self, launch: Launch, binds: Endpoint | None, listener: Listener) -> Started:
        if survivors := await self._clear():
            return seen.LaunchFailed.beside(survivors)
        self._binds, self._output = binds and self.reach(binds), None
        if self._binds and address_in_use(self._binds):
            return seen.LaunchFailed(CoreCause.PORT_IN_USE.value, describe_conflict(self._binds))
        try:
            return await self._start(launch, listener)
        except UsageError as error:
            return seen.LaunchFailed(CoreCause.LAUNCH_FAILED.value, str(error))

    async def stop(self, order: StopServer) -> seen.ServerStopped:
        link, output, binds, self._listener = self._link, self._output, self._binds, None
        self.expect_stop(True)
        if survivors := await self._release(order.signal, order.grace):
            return seen.ServerStopped(survivors)
        if link and output:
            with suppress(UsageError):
                await link.until(lambda: output.is_closed, _LAST_OUTPUT)
        await self._after_stop()
        if binds:
            await wait_until(lambda: not address_in_use(binds), self._policy().stop.release_timeout)
        return seen.ServerStopped()

    def expect_stop(self, is_expected: bool) -> None:
        if self._link:
            self._link.expect_stop(is_expected)

    async def _start(self, launch: Launch, listener: Listener) -> Started:
        """Get a launcher, and call `_order`. Raises UsageError."""
        raise NotImplementedError

    async def _clear(self) -> tuple[int, ...]:
        """End what is left of earlier servers. Returns the pids that survive."""
        raise NotImplementedError

    async def _release(self, signal: int, grace: float) -> tuple[int, ...]:
        return await self._resources.release(signal, grace)

    async def _after_stop(self) -> None:
        """The server has gone, and its output has been read."""

    def _report_progress(self) -> None:
        """Tell the listener if the server or its launcher has ended."""
        raise NotImplementedError

    async def _order(
        self, link: Link, launch: Launch, token: str, plugin: Path, given: Given | None = None
    ) -> seen.LaunchFailed | None:
        """Have the launcher start the server. Raises UsageError."""
        env = changes_between(link.status.env, launch.env) | {MARKER: token}
        folder = str(plugin) if place(plugin, launch.env) else None
        order = StartOrder(launch.argv, env, DEFAULT_ENV, folder, given)
        if not (run := await link.start(order, ANSWER_TIMEOUT)):
            raise UsageError(STOPPING)
        return seen.LaunchFailed(CoreCause.LAUNCH_FAILED.value, run.error) if run.error else None

    def _follow(self, link: Link, listener: Listener, *, is_adopted: bool) -> seen.Launched:
        run, reported = link.status.run, 0
        assert run
        assert run.process

        def on_lines(event: seen.Event) -> None:
            nonlocal reported
            if output.lost > reported:
                self._warn(f"{output.lost} bytes of the server's output were more than it can keep")
                reported = output.lost
            listener(event)

        self._output = output = Output(on_lines, self._writers, is_adopted=is_adopted)
        self._listener, link.on_change = listener, self._report_progress
        link.follow(output)
        return seen.Launched(run.process[0])
