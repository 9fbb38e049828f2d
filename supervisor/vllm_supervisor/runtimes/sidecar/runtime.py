"""The launcher starts the server; we watch and stop it, through the pod's process namespace."""

import asyncio
import os
import secrets
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from signal import SIGKILL

from vllm_supervisor.model import observations as seen
from vllm_supervisor.model.actions import StopServer
from vllm_supervisor.model.diagnosis import CoreCause
from vllm_supervisor.model.errors import UsageError
from vllm_supervisor.model.launch import Endpoint, Launch
from vllm_supervisor.policy.schema import Policy
from vllm_supervisor.probes.host import HostReader, machine_oom_kills, oom_kills
from vllm_supervisor.runtimes import ports
from vllm_supervisor.runtimes.base import Listener, Started
from vllm_supervisor.runtimes.holdings import Holdings
from vllm_supervisor.runtimes.process import DEFAULTS, MARKER, read_config
from vllm_supervisor.runtimes.sidecar.volume import Facts, Order, Output, Run, Volume
from vllm_supervisor.system.waiting import Errand, wait_until
from vllm_supervisor.vllm.command import Command

_LOOK = 0.2  # seconds; the launcher lingers for longer than this, so that its last word is read
_STOPPING = "vLLM's container has been told to stop"
_NO_LAUNCHER = "the launcher in vLLM's container has not started"
_UNSEEN_LAUNCHER = "the launcher has ended, or the pod lacks `shareProcessNamespace: true`"
_HALF_BLIND = (
    "the server's reads and writes are hidden; give both containers the same user and rights"
)


@dataclass
class _Followed:
    """The run that the core is watching."""

    launcher: Facts
    output: Output
    listener: Listener
    is_past: bool  # what it has printed so far was before our time
    is_stopping: bool = False
    oom_kills: int | None = None
    machine_oom_kills: int | None = None


class SidecarRuntime:
    def __init__(
        self,
        volume: Volume,
        policy: Callable[[], Policy],
        new_holdings: Callable[[], Holdings],
        warn: Callable[[str], None],
        *,
        observing: bool,
    ) -> None:
        self._volume, self._policy, self._warn = volume, policy, warn
        self._new_holdings, self._holdings = new_holdings, new_holdings()
        self._held: Run | None = None  # whose holdings those are
        self._launcher: Facts | None = None  # while one is alive
        self._given: tuple[str, Launch] | None = None  # by the launcher of this id
        self._offered: tuple[Facts, Run] | None = None
        self._followed: _Followed | None = None
        self._binds: Endpoint | None = None
        self._problem: str | None = None
        self._errand = Errand()
        if not volume.folder.is_dir() or not os.access(volume.folder, os.W_OK):
            raise UsageError(f"{volume.folder} is not a directory that we can write to")
        if observing:
            volume.give(Order(None, defaults=DEFAULTS))
        else:  # an earlier supervisor's, which we know nothing of
            volume.withdraw_order()

    async def watch(self, report: Listener) -> None:
        told: str | None = None
        while True:
            launcher = self._look()
            if self._followed:
                self._follow_up(self._followed, report)
            if launcher and not launcher.stopping and not self._followed:
                await self._offer(launcher, report)
            if self._problem != told:
                told = self._problem
                report(seen.Deferred(seen.Deferrer.RUNTIME, told))
            await asyncio.sleep(_LOOK)

    async def attach(self, listener: Listener) -> seen.Launched:
        assert self._offered
        return self._follow(*self._offered, listener, is_past=True)

    async def start(self, launch: Launch, binds: Endpoint | None, listener: Listener) -> Started:
        if survivors := await self._release(SIGKILL, 0):
            return seen.LaunchFailed.beside(survivors)
        self._binds = binds and self.reach(binds, port_is_guess=False)
        if self._binds and ports.is_taken(self._binds):
            return seen.LaunchFailed(
                CoreCause.PORT_IN_USE.value, ports.describe_holder(self._binds)
            )
        try:
            launcher = await self._order(launch)
        except OSError as error:
            reason = f"cannot write to {self._volume.folder}: {error.strerror}"
            return seen.LaunchFailed(CoreCause.LAUNCH_FAILED.value, reason)
        except UsageError as error:
            return seen.LaunchFailed(CoreCause.LAUNCH_FAILED.value, str(error))
        if launcher.stopping or not launcher.run:
            return seen.Left(_STOPPING, answers_start=True)
        if launcher.run.error:
            return seen.LaunchFailed(CoreCause.LAUNCH_FAILED.value, launcher.run.error)
        return self._follow(launcher, launcher.run, listener, is_past=False)

    async def stop(self, order: StopServer) -> seen.ServerStopped:
        self._followed, binds = None, self._binds
        survivors = await self._release(order.signal, order.grace)
        if binds and not survivors:
            await wait_until(lambda: not ports.is_taken(binds), self._policy().stop.release_timeout)
        return seen.ServerStopped(survivors)

    async def restore(self) -> seen.ServerStopped:
        """Remedies go with each order, so there is nothing to put back."""
        return seen.ServerStopped()

    async def processes(self) -> seen.ProcessesSampled:
        followed, sample = self._followed, await self._holdings.sample()
        if not followed:
            return sample
        # Asked of the kernel, as /proc shows a process's files by the same right as its counters.
        hidden = (
            not os.access(followed.launcher.path_of("/"), os.R_OK) and followed.launcher.is_alive
        )
        problem = sample.problem or (_HALF_BLIND if hidden else None)
        return replace(sample, oom_kills=_oom_kills(followed), problem=problem)

    async def host(self, seconds: float) -> seen.Host:
        if self._launcher:
            return await HostReader(self._launcher.path_of("/")).read(seconds)
        host = await HostReader().read(seconds)  # but our control group is not the server's
        return replace(host, memory_limit_bytes=None, memory_used_bytes=None, oom_kills=None)

    async def read_config(self, command: Command) -> Mapping[str, object]:
        if not (launcher := self._launcher):
            raise UsageError(_UNSEEN_LAUNCHER)
        try:
            seconds = self._policy().probes.timeout
            return await self._errand.run(lambda: read_config(command, launcher.path_of), seconds)
        except TimeoutError:
            raise UsageError("vLLM's --config file cannot be read in time") from None

    def reach(self, endpoint: Endpoint, *, port_is_guess: bool) -> Endpoint:
        """The pod has one network, but each container its own files."""

        def ours(path: str | None) -> str | None:
            return str(self._launcher.path_of(path)) if path and self._launcher else path

        return replace(
            endpoint,
            unix_socket=ours(endpoint.unix_socket),
            certificate=ours(endpoint.certificate),
            certificate_key=ours(endpoint.certificate_key),
        )

    def forward(self, signal: int) -> None:
        """The launcher passes on those that its own container gets."""

    def _look(self) -> Facts | None:
        """The launcher, if one is alive. A file that cannot be read is no sign of its end."""
        try:
            facts, self._problem = self._volume.facts(), None
        except UsageError as error:
            facts, self._problem = None, str(error)
        facts = facts or self._launcher
        self._launcher = facts if facts and facts.is_alive else None
        if not self._launcher and not self._problem:
            self._problem = _UNSEEN_LAUNCHER if facts else _NO_LAUNCHER
        return self._launcher

    async def _offer(self, launcher: Facts, report: Listener) -> None:
        """A server that we do not know yet, or the chance to start one."""
        if not self._given or self._given[0] != launcher.id:
            given = Launch(launcher.argv, launcher.env)
            with suppress(UsageError):  # vLLM will report it
                config = await self.read_config(Command(given, self._policy().command_line))
                given = replace(given, config=config)
            if launcher.run and launcher.is_idle and not self._given:
                self._warn(f"the last server ended before our time, with code {launcher.run.code}")
            self._given = launcher.id, given
            return  # to look afresh
        given, run = self._given[1], launcher.run
        if launcher.is_idle:
            report(seen.Found(given, None))
        elif run and not (self._held and self._held.output == run.output):
            self._offered = launcher, run
            changes = {name: value for name, value in run.order.env.items() if name != MARKER}
            report(seen.Found(given, replace(run.order, env=changes).applied_to(given)))

    async def _order(self, launch: Launch) -> Facts:
        """The launcher, once it has obeyed or is stopping. Raises OSError and UsageError."""
        if not (first := self._look()):
            raise UsageError(self._problem)
        names = sorted({*first.env, *launch.env})
        env = {n: launch.env.get(n) for n in names if launch.env.get(n) != first.env.get(n)}
        order = Order(first.id, launch.argv, {**env, MARKER: secrets.token_hex(8)}, DEFAULTS)

        def has_answered() -> bool:
            now = self._look()
            if not now or now.id != first.id:
                raise UsageError("the launcher has ended")
            return now.stopping or (now.run is not None and now.run.order == order)

        self._volume.give(order)
        try:
            answered = await wait_until(has_answered, self._policy().stop.release_timeout)
        finally:
            self._volume.withdraw_order()
        if not answered or not self._launcher:
            raise UsageError("the launcher does not take the order to start")
        return self._launcher

    def _follow(
        self, launcher: Facts, run: Run, listener: Listener, *, is_past: bool
    ) -> seen.Launched:
        assert run.process
        self._hold(launcher, run)
        self._followed = _Followed(launcher, Output(self._volume, run), listener, is_past)
        return seen.Launched(run.process[0])

    def _hold(self, launcher: Facts, run: Run) -> None:
        if run.process and not (self._held and self._held.output == run.output):
            token = run.order.env.get(MARKER)
            self._held, self._holdings = run, self._new_holdings()
            self._holdings.adopt(run.process, f"{MARKER}={token}", reaper=launcher.process[0])

    async def _release(self, signal: int, grace: float) -> tuple[int, ...]:
        """Also what is left of a run that we never watched."""
        if survivors := await self._holdings.release(signal, grace):
            return survivors
        if (launcher := self._look()) and launcher.run:
            self._hold(launcher, launcher.run)
        return await self._holdings.release(signal, grace)

    def _follow_up(self, followed: _Followed, report: Listener) -> None:
        launcher = self._launcher
        if launcher and launcher.id != followed.launcher.id:
            launcher = None
        code = launcher.run.code if launcher and launcher.run else -SIGKILL
        lines = followed.output.read()  # after the facts, so that its last words are in
        if followed.is_past:
            followed.is_past = False
            followed.listener(seen.Recalled(lines))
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
            report(seen.Left(_STOPPING))
        else:
            followed.listener(seen.Exited(code, kills))


def _oom_kills(followed: _Followed) -> int | None:
    """The container's count. It goes with the container, if the kernel kills all of that."""
    before, followed.machine_oom_kills = followed.machine_oom_kills, machine_oom_kills()
    if (count := oom_kills(followed.launcher.path_of("/"))) is not None:
        followed.oom_kills = count
    elif followed.oom_kills is not None and before != followed.machine_oom_kills:
        followed.oom_kills += 1
    return followed.oom_kills
