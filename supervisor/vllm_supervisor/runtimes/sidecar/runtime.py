"""Have the launcher start the server, then watch and stop it through the pod's pid namespace."""

import asyncio
import os
import secrets
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from signal import SIGKILL

from vllm_supervisor.model import observations as seen
from vllm_supervisor.model.actions import StopServer
from vllm_supervisor.model.diagnosis import CoreCause
from vllm_supervisor.model.launch import Endpoint, Launch
from vllm_supervisor.model.states import UsageError
from vllm_supervisor.policy.schema import Policy
from vllm_supervisor.probes.host import HostReader, machine_oom_kills, oom_kills
from vllm_supervisor.probes.plugin.folder import place
from vllm_supervisor.runtimes.base import Listener, SharedRuntime, Started
from vllm_supervisor.runtimes.process import DEFAULT_ENV, MARKER, address_in_use, describe_conflict
from vllm_supervisor.runtimes.sidecar.volume import (
    LauncherRun,
    LauncherStatus,
    OutputReader,
    StartOrder,
    Volume,
)
from vllm_supervisor.runtimes.tree import Resources
from vllm_supervisor.system import procfs
from vllm_supervisor.system.waiting import BlockingCalls, wait_until
from vllm_supervisor.vllm.command import Command
from vllm_supervisor.vllm.settings import read_config

_POLL_INTERVAL = 0.2  # seconds; an exiting launcher waits longer, so we see its last status
_STOPPING = "vLLM's container has been told to stop"
_ENDED = "the launcher has ended"
_IO_HIDDEN = (
    "the server's reads and writes are hidden; give both containers the same user and rights"
)


@dataclass
class _Followed:
    """The run that the core is watching."""

    launcher: LauncherStatus
    output: OutputReader
    listener: Listener
    is_past: bool  # its output so far was printed before we attached
    is_stopping: bool = False
    sample: seen.ProcessesSampled = field(default_factory=lambda: seen.ProcessesSampled(()))
    oom_kills: int | None = None
    machine_oom_kills: int | None = None


class SidecarRuntime(SharedRuntime):
    def __init__(
        self,
        volume: Volume,
        policy: Callable[[], Policy],
        new_resources: Callable[[], Resources],
        warn: Callable[[str], None],
        *,
        observing: bool,
    ) -> None:
        self._volume, self._policy, self._warn = volume, policy, warn
        self._new_resources, self._resources = new_resources, new_resources()
        self._held: LauncherRun | None = None  # the run that `_resources` belongs to
        self._status: LauncherStatus | None = None  # as last read
        self._launcher: LauncherStatus | None = None  # the same, while the launcher is alive
        self._given: Launch | None = None  # the command, as it was given to a launcher
        self._given_to: str | None = None  # that launcher's id
        self._offered: tuple[LauncherStatus, LauncherRun] | None = None
        self._ordered: StartOrder | None = None  # while we wait for its server
        self._followed: _Followed | None = None
        self._binds: Endpoint | None = None
        self._problem: str | None = None
        self._blocking = BlockingCalls()
        self._observing, self._lock = observing, volume.claim()
        try:
            if observing:
                volume.write_order(StartOrder(None, defaults=DEFAULT_ENV))
            else:  # any order there is an earlier supervisor's
                volume.withdraw_order()
        except OSError as error:
            self._lock.close()
            raise UsageError(f"cannot write to {volume.folder}: {error.strerror}") from None

    async def watch(self, report: Listener) -> None:
        try:
            await self._watch(report)
        except asyncio.CancelledError:
            self._lock.close()
            raise

    async def attach(self, listener: Listener) -> seen.Launched:
        assert self._offered
        return self._follow(*self._offered, listener, is_past=True)

    async def start(self, launch: Launch, binds: Endpoint | None, listener: Listener) -> Started:
        if survivors := await self._release(SIGKILL, 0):
            return seen.LaunchFailed.beside(survivors)
        self._binds = binds and self.reach(binds)
        if self._binds and address_in_use(self._binds):
            return seen.LaunchFailed(CoreCause.PORT_IN_USE.value, describe_conflict(self._binds))
        try:
            launcher = await self._order(launch)
        except OSError as error:
            reason = f"cannot write to {self._volume.folder}: {error.strerror}"
            return seen.LaunchFailed(CoreCause.LAUNCH_FAILED.value, reason)
        except UsageError as error:
            return seen.LaunchFailed(CoreCause.LAUNCH_FAILED.value, str(error))
        if launcher.stopping or not launcher.run:
            return seen.StoppedExternally(_STOPPING, answers_start=True)
        if launcher.run.error:
            return seen.LaunchFailed(CoreCause.LAUNCH_FAILED.value, launcher.run.error)
        return self._follow(launcher, launcher.run, listener, is_past=False)

    async def stop(self, order: StopServer) -> seen.ServerStopped:
        self._followed, binds = None, self._binds
        survivors = await self._release(order.signal, order.grace)
        if binds and not survivors:
            await wait_until(lambda: not address_in_use(binds), self._policy().stop.release_timeout)
        return seen.ServerStopped(survivors)

    async def processes(self) -> seen.ProcessesSampled:
        followed, sample = self._followed, await self._resources.sample()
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
            raise UsageError(_ENDED)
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

    async def _watch(self, report: Listener) -> None:
        told, running_at = None, time.monotonic()
        while True:
            while (launcher := self._read_status()) and launcher.id != self._given_to:
                await self._read_command(launcher)
            if self._followed:
                self._report_progress(self._followed, report)
            if launcher and not launcher.stopping and not self._followed:
                self._offer(launcher, report)
            if self._problem != told:  # last, so that no relaunch has an earlier launcher's command
                told = self._problem
                report(seen.Blocked(seen.Blocker.RUNTIME, told))
            if self._observing or not (launcher and launcher.stopping):
                running_at = time.monotonic()
            elif time.monotonic() - running_at > self._policy().stop.operator_grace:
                # The signal was not the kubelet's, or SIGKILL would have followed by now.
                self._warn("the server has long been told to stop, and is killed")
                running_at = time.monotonic()
                await self._release(SIGKILL, 0)
            await asyncio.sleep(_POLL_INTERVAL)

    def _read_status(self) -> LauncherStatus | None:
        """Return the launcher's status if it is alive. An unreadable file is not an exit."""
        try:
            self._status, self._problem = self._volume.status() or self._status, None
        except UsageError as error:
            self._problem = str(error)
        self._launcher = self._status if self._status and self._status.is_alive else None
        self._problem = self._problem or self._why_no_launch()
        return self._launcher

    def _why_no_launch(self) -> str | None:
        if self._launcher:
            return "the launcher is about to exit" if self._launcher.stopping else None
        if not self._status:
            return "the launcher in vLLM's container has not started"
        if self._given:
            return _ENDED
        return f"{_ENDED}, or the pod lacks `shareProcessNamespace: true`"

    async def _read_command(self, launcher: LauncherStatus) -> None:
        grammar = self._policy().command_line
        given = await self.with_config(Launch(launcher.argv, launcher.env), grammar)
        if launcher.run and launcher.is_idle and not self._given:
            self._warn(f"the last server ended before our time, with code {launcher.run.code}")
        self._given, self._given_to = given, launcher.id

    def _offer(self, launcher: LauncherStatus, report: Listener) -> None:
        """Report a running server that we do not know yet, or that one can be started."""
        assert self._given
        given, run = self._given, launcher.run
        if launcher.is_idle:
            report(seen.Discovered(given, None))
        elif run and run.order != self._ordered and not self._holds(run):
            self._offered = launcher, run
            changes = {name: value for name, value in run.order.env.items() if name != MARKER}
            env = {name: v for name, v in {**given.env, **changes}.items() if v is not None}
            running = replace(given, argv=run.order.argv or given.argv, env=env)
            report(seen.Discovered(given, running))

    def _holds(self, run: LauncherRun) -> bool:
        return self._held is not None and self._held.output == run.output

    async def _order(self, launch: Launch) -> LauncherStatus:
        """Order a start, and wait until the launcher obeys or stops. Raises OSError, UsageError."""
        if not (first := self._read_status()):
            raise UsageError(self._problem)
        names = sorted({*first.env, *launch.env})
        env = {n: launch.env.get(n) for n in names if launch.env.get(n) != first.env.get(n)}
        env[MARKER] = secrets.token_hex(8)
        has_plugin = place(self._volume.plugin, launch.env)
        order = StartOrder(first.id, launch.argv, env, DEFAULT_ENV, has_plugin)

        def has_answered() -> bool:
            now = self._read_status()
            if not now or now.id != first.id:
                raise UsageError(_ENDED)
            return now.stopping or (now.run is not None and now.run.order == order)

        self._ordered = order
        self._volume.write_order(order)
        try:
            answered = await wait_until(has_answered, self._policy().stop.release_timeout)
        finally:
            self._ordered = None
            self._volume.withdraw_order()
        if not answered or not self._launcher:
            raise UsageError("the launcher does not take the order to start")
        return self._launcher

    def _follow(
        self, launcher: LauncherStatus, run: LauncherRun, listener: Listener, *, is_past: bool
    ) -> seen.Launched:
        assert run.process
        self._hold(launcher, run)
        self._followed = _Followed(launcher, OutputReader(self._volume, run), listener, is_past)
        return seen.Launched(run.process[0])

    def _hold(self, launcher: LauncherStatus, run: LauncherRun) -> None:
        if run.process and not self._holds(run):
            token = run.order.env.get(MARKER)
            self._held, self._resources = run, self._new_resources()
            self._resources.adopt(run.process, f"{MARKER}={token}", reaper=launcher.process[0])

    async def _release(self, signal: int, grace: float) -> tuple[int, ...]:
        """Free the server's resources, and what is left of a run that we never watched."""
        earlier = self._resources
        if (launcher := self._read_status()) and launcher.run:  # once, to spare a later run
            self._hold(launcher, launcher.run)
        latest = self._resources
        survivors = await earlier.release(signal, grace) if earlier is not latest else ()
        return survivors + await latest.release(signal, grace)

    def _report_progress(self, followed: _Followed, report: Listener) -> None:
        status = self._status
        launcher = status if status and status.id == followed.launcher.id else None
        code = launcher.run.code if launcher and launcher.run else None
        if code is None and not (launcher and self._launcher):
            code = -SIGKILL
        lines = followed.output.read()  # after the status, so that an ended run's last lines are in
        if followed.is_past:
            followed.is_past = False
            followed.listener(seen.EarlierOutput(lines))
        elif lines:
            followed.listener(seen.Printed(lines))
        if launcher and launcher.stopping and not followed.is_stopping:
            followed.is_stopping = True
            report(seen.Suspended(_STOPPING))
        kills = _oom_kills(followed)
        if code is None:
            return
        self._followed = None
        if followed.is_stopping:
            report(seen.StoppedExternally(_STOPPING))
        else:
            followed.listener(seen.Exited(code, kills))


def _oom_kills(followed: _Followed) -> int | None:
    """Count the container's OOM kills. Once its counter is gone with it, use the machine's."""
    before, followed.machine_oom_kills = followed.machine_oom_kills, machine_oom_kills()
    if (count := oom_kills(followed.launcher.path_of("/"))) is not None:
        followed.oom_kills = count
    elif followed.oom_kills is not None and before != followed.machine_oom_kills:
        followed.oom_kills += 1
    return followed.oom_kills
