"""Supervise the server of a launcher in another container, through the pod's pid namespace."""

import asyncio
import os
import secrets
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from signal import SIGKILL

from vllm_supervisor.model import observations as seen
from vllm_supervisor.model.launch import Endpoint, Launch
from vllm_supervisor.model.states import UsageError
from vllm_supervisor.policy.schema import Policy
from vllm_supervisor.probes.host import HostReader, machine_oom_kills, oom_kills
from vllm_supervisor.runtimes.base import Listener, SharedRuntime, Started
from vllm_supervisor.runtimes.launcher.link import (
    ENDED,
    OTHER_VERSION,
    LauncherStatus,
    Link,
    StartOrder,
)
from vllm_supervisor.runtimes.launcher.runtime import DEFAULT_ENV, LauncherRuntime
from vllm_supervisor.runtimes.launcher.volume import Volume
from vllm_supervisor.runtimes.tree import Resources
from vllm_supervisor.system import procfs
from vllm_supervisor.system.waiting import BlockingCalls
from vllm_supervisor.vllm.command import Command
from vllm_supervisor.vllm.settings import read_config

_POLL_INTERVAL = 0.2  # seconds
_STOPPING = "vLLM's container has been told to stop"
_IO_HIDDEN = (
    "the server's reads and writes are hidden; give both containers the same user and rights"
)


@dataclass
class _Followed:
    """The run that the core is watching."""

    launcher: LauncherStatus
    is_stopping: bool = False
    sample: seen.ProcessesSampled = field(default_factory=lambda: seen.ProcessesSampled(()))
    oom_kills: int | None = None
    machine_oom_kills: int | None = None


class SidecarRuntime(LauncherRuntime, SharedRuntime):
    def __init__(
        self,
        volume: Volume,
        policy: Callable[[], Policy],
        new_resources: Callable[[], Resources],
        warn: Callable[[str], None],
        *,
        observing: bool,
    ) -> None:
        super().__init__(policy, new_resources, (), warn)
        self._volume, self._observing = volume, observing
        self._report: Listener = lambda _: None
        self._held: str | None = None  # the id of the run that `_resources` belongs to
        self._given: Launch | None = None  # the command, as it was given to the launcher
        self._is_ordering = False
        self._followed: _Followed | None = None
        self._problem: str | None = None  # why we could not connect
        self._obstacle: str | None = None  # to a launch, as last reported
        self._blocking, self._lock = BlockingCalls(), volume.claim()
        try:
            volume.leave_order(StartOrder(defaults=DEFAULT_ENV) if observing else None)
        except UsageError:
            self._lock.close()
            raise

    async def watch(self, report: Listener) -> None:
        self._report = report
        try:
            await self._watch(report)
        except asyncio.CancelledError:
            self._lock.close()
            if self._link:
                self._link.close()
            raise

    async def attach(self, listener: Listener) -> seen.Launched:
        assert self._link
        return self._follow(self._link, listener, is_adopted=True)

    async def processes(self) -> seen.ProcessesSampled:
        followed = self._followed if self._listener else None
        sample = await self._resources.sample()
        if not followed:
            return sample
        # /proc shows a process's I/O counters only to those who may read its files.
        hidden = not os.access(followed.launcher.path_of("/"), os.R_OK)
        # A container's processes are killed together, so none must appear to have died first.
        if procfs.command(followed.launcher.process[0]):
            problem = sample.problem or (_IO_HIDDEN if hidden else None)
            followed.sample = replace(sample, oom_kills=_oom_kills(followed), problem=problem)
        return followed.sample

    async def host(self, seconds: float) -> seen.Host:
        if self._launcher:
            return await HostReader(self._launcher.path_of("/")).read(seconds)
        host = await HostReader().read(seconds)  # but our control group is not the server's
        return replace(host, memory_limit_bytes=None, memory_used_bytes=None, oom_kills=None)

    async def read_config(self, command: Command) -> Mapping[str, object]:
        if not (launcher := self._launcher):
            raise UsageError(ENDED)
        try:
            seconds = self._policy().probes.timeout
            return await self._blocking.run(lambda: read_config(command, launcher.path_of), seconds)
        except TimeoutError:
            raise UsageError("vLLM's --config file cannot be read in time") from None

    def reach(self, endpoint: Endpoint) -> Endpoint:
        """Translate the endpoint's paths, as the containers share a network but no files."""

        def ours(path: str | None) -> str | None:
            return str(self._launcher.path_of(path)) if path and self._launcher else path

        return replace(
            endpoint,
            unix_socket=ours(endpoint.unix_socket),
            certificate=ours(endpoint.certificate),
            certificate_key=ours(endpoint.certificate_key),
        )

    @property
    def _launcher(self) -> LauncherStatus | None:
        """The launcher's status, while it is alive."""
        return self._link.status if self._link and self._link.is_open else None

    async def _watch(self, report: Listener) -> None:
        running_at = time.monotonic()
        while True:
            self._report_progress()
            if not self._launcher:
                await self._connect()
            launcher = self._launcher
            if launcher and not (launcher.stopping or self._listener or self._is_ordering):
                self._offer(launcher, report)
            self._report_obstacle()  # last, so that no relaunch has an earlier launcher's command
            if self._observing or not (launcher and launcher.stopping):
                running_at = time.monotonic()
            elif time.monotonic() - running_at > self._policy().stop.operator_grace:
                # The signal was not the kubelet's, or SIGKILL would have followed by now.
                self._warn("the server has long been told to stop, and is killed")
                running_at = time.monotonic()
                await self._release(SIGKILL, 0)
            await asyncio.sleep(_POLL_INTERVAL)

    async def _connect(self) -> None:
        try:
            link, self._problem = await self._volume.connect(self._policy().probes.timeout), None
        except UsageError as error:
            self._problem = f"{error}{'; recreate the pod' * (str(error) == OTHER_VERSION)}"
            return
        if link and not procfs.is_alive(*link.status.process):
            link.close()
            self._problem = "the launcher is out of sight; the pod needs `shareProcessNamespace`"
        elif link:
            self._link, self._given = link, None
            given = Launch(link.status.argv, link.status.env)
            self._given = await self.with_config(given, self._policy().command_line)

    def _report_obstacle(self) -> None:
        if (obstacle := self._why_no_launch()) != self._obstacle:
            self._obstacle = obstacle
            self._report(seen.Blocked(seen.Blocker.RUNTIME, obstacle))

    def _why_no_launch(self) -> str | None:
        if self._launcher:
            return "the launcher is about to exit" if self._launcher.stopping else None
        unseen = "the launcher in vLLM's container has not started"
        return self._problem or (ENDED if self._link else unseen)

    def _offer(self, launcher: LauncherStatus, report: Listener) -> None:
        """Report a server that we do not know yet, or that one can be started."""
        assert self._given
        run, server = launcher.run, launcher.server
        if run and server and run.id != self._held:
            report(seen.Discovered(self._given, replace(server, config=self._given.config)))
        elif not run or run.stopping or run.code is not None:
            report(seen.Discovered(self._given, None))

    async def _clear(self) -> tuple[int, ...]:
        self.expect_stop(True)
        return await self._release(SIGKILL, 0)

    async def _start(self, launch: Launch, listener: Listener) -> Started:
        if not (link := self._link) or not self._given:
            raise UsageError(self._why_no_launch() or "the launcher's command is not known yet")
        self._is_ordering = True
        try:
            failure = await self._order(link, launch, secrets.token_hex(8), self._volume.plugin)
        except UsageError:
            if link.status.stopping:
                return seen.StoppedExternally(_STOPPING, answers_start=True)
            raise
        finally:
            self._is_ordering = False
        return failure or self._follow(link, listener, is_adopted=False)

    def _follow(self, link: Link, listener: Listener, *, is_adopted: bool) -> seen.Launched:
        self._hold(link.status)
        self._followed = _Followed(link.status)
        return super()._follow(link, listener, is_adopted=is_adopted)

    def _hold(self, launcher: LauncherStatus) -> None:
        if (run := launcher.run) and run.process and run.id != self._held:
            self._held, self._resources = run.id, self._new_resources()
            self._resources.adopt(run.process, run.marker, reaper=launcher.process[0])

    async def _release(self, signal: int, grace: float) -> tuple[int, ...]:
        """Free the server's resources, and what is left of a run that we never watched."""
        earlier = self._resources
        if self._launcher:  # once, to spare a later run
            self._hold(self._launcher)
        latest = self._resources
        survivors = await earlier.release(signal, grace) if earlier is not latest else ()
        return survivors + await latest.release(signal, grace)

    def _report_progress(self) -> None:
        listener, link, output, followed = self._listener, self._link, self._output, self._followed
        if not (listener and link and output and followed):
            return
        if link.status.stopping and not followed.is_stopping:
            followed.is_stopping = True
            self._report(seen.Suspended(_STOPPING))
        kills = _oom_kills(followed)
        if output.code is None and link.is_open:
            return
        self._listener = None
        if followed.is_stopping:
            self._report(seen.StoppedExternally(_STOPPING))
        else:  # a container's processes go with its first
            listener(seen.Exited(-SIGKILL if output.code is None else output.code, kills))
        self._report_obstacle()


def _oom_kills(followed: _Followed) -> int | None:
    """Count the container's OOM kills. Once its counter is gone with it, use the machine's."""
    before, followed.machine_oom_kills = followed.machine_oom_kills, machine_oom_kills()
    if (count := oom_kills(followed.launcher.path_of("/"))) is not None:
        followed.oom_kills = count
    elif followed.oom_kills is not None and before != followed.machine_oom_kills:
        followed.oom_kills += 1
    return followed.oom_kills
