"""Supervise the container that bears a name, beside its operator and Docker's restart policy.

Events only say when to look. Each look reads the container's state afresh, so none can be missed.
"""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from http import HTTPStatus
from typing import TypeVar

from vllm_supervisor.model import observations as seen
from vllm_supervisor.model.actions import StopServer
from vllm_supervisor.model.diagnosis import CoreCause
from vllm_supervisor.model.launch import Endpoint, Launch
from vllm_supervisor.model.states import UsageError
from vllm_supervisor.policy.schema import Policy
from vllm_supervisor.probes.gpus import GpuReader, wait_for_gpu_memory
from vllm_supervisor.probes.host import HostReader
from vllm_supervisor.runtimes.base import Listener, Started
from vllm_supervisor.runtimes.docker.client import (
    SLOW,
    EventStream,
    ExitInfo,
    Refused,
    Unreachable,
    has_labels,
)
from vllm_supervisor.runtimes.docker.container import Container
from vllm_supervisor.runtimes.docker.ownership import (
    ContainerOwner,
    Sight,
    Standing,
    Survived,
    standing,
)
from vllm_supervisor.runtimes.docker.replace import Replacer, SwapFailed
from vllm_supervisor.runtimes.docker.run import Run, launch_of, own_container, read_config
from vllm_supervisor.system.waiting import wait_for_event
from vllm_supervisor.vllm.command import Command
from vllm_supervisor.vllm.settings import shutdown_seconds

T = TypeVar("T")

_UNASKED_LOOK = 10  # seconds
_RETRY = 0.5  # seconds
_REASONS = {
    Standing.STOPPED: "the container is stopped, and stays so until somebody starts it",
    Standing.REMOVED: "there is no container of this name",
}


class DockerRuntime:
    def __init__(
        self,
        event_stream: EventStream,
        owner: ContainerOwner,
        labels: Sequence[str],
        policy: Callable[[], Policy],
        gpus: GpuReader,
    ) -> None:
        self._owner, self._replacer = owner, Replacer(owner)
        self._engine, self._event_stream, self._tell = owner.engine, event_stream, owner.tell
        self._labels, self._policy, self._gpus = labels, policy, gpus
        self._turn, self._wakeup = asyncio.Lock(), asyncio.Event()  # one look or change at a time
        self._report: Listener = lambda _: None
        self._host, self._began_at = HostReader(), time.time_ns()
        self._found: Container | None = None
        self._run: Run | None = None  # the present one, or the last
        self._grace = policy().stop.failed_grace  # that the core last asked for
        self._obstacle: str | None = None
        self._lifting: asyncio.TimerHandle | None = None

    async def watch(self, report: Listener) -> None:
        self._report = report
        try:
            with self._event_stream.ringing(self._wakeup, self._owner.ownership.name):
                while True:
                    await self._in_turn(self._look)
                    await wait_for_event(self._wakeup, _UNASKED_LOOK)
        except asyncio.CancelledError:
            if self._run:
                self._run.close()
            raise

    async def attach(self, listener: Listener) -> seen.Launched:
        found = self._found
        assert found
        return await self._in_turn(lambda: self._follow(found, listener))

    async def start(self, launch: Launch, binds: Endpoint | None, listener: Listener) -> Started:
        try:
            return await self._in_turn(lambda: self._start(launch, listener))
        except Survived as error:
            return seen.LaunchFailed(CoreCause.UNKILLABLE.value, str(error))
        except SwapFailed as error:
            return seen.LaunchFailed(CoreCause.RECREATE_FAILED.value, str(error))

    async def stop(self, order: StopServer) -> seen.ServerStopped:
        pids = set(self._run.processes.tree.known) if self._run else set()
        self._grace = order.grace
        try:
            await self._in_turn(lambda: self._stop(order.leave_as))
        except Survived as error:
            return seen.ServerStopped((error.pid,))
        finally:
            if self._run:
                self._run.close()
        if pids and self._run and not self._run.processes.tree.scan():
            await wait_for_gpu_memory(self._gpus, pids, self._policy().stop.release_timeout)
        self._wakeup.set()
        return seen.ServerStopped()

    async def restore(self) -> seen.ServerStopped:
        try:
            await self._in_turn(self._replacer.restore)
        except (SwapFailed, Survived) as error:
            self._tell("recreate", f"cannot bring the original back: {error}")
        return seen.ServerStopped()

    async def processes(self) -> seen.ProcessesSampled:
        if not self._run:
            return seen.ProcessesSampled(())
        sample = await self._run.processes.sample(self._policy().probes.timeout)
        return replace(sample, oom_kills=self._run.oom_kills)

    async def host(self, seconds: float) -> seen.Host:
        host = await self._host.read(seconds)
        if not self._run:
            return host
        return replace(self._run.processes.within(host), oom_kills=self._run.oom_kills)

    async def read_config(self, command: Command) -> Mapping[str, object]:
        latest = self._owner.latest
        try:
            return await read_config(self._engine, latest, command) if latest else {}
        except Unreachable as error:
            raise UsageError(error) from None

    def reach(self, endpoint: Endpoint) -> Endpoint | None:
        return self._run.reach(endpoint) if self._run else None

    def guess(self, likely: Endpoint) -> Endpoint | None:
        return self._run.guess(likely) if self._run else None

    def forward(self, signal: int) -> None:
        """That is for `docker kill`."""

    async def _in_turn(self, work: Callable[[], Awaitable[T]]) -> T:
        """Every piece of work can be repeated, and is until the engine has seen it through."""
        async with self._turn:
            while True:
                try:
                    result = await work()
                except (Unreachable, Refused) as error:
                    self._defer(str(error))
                    await asyncio.sleep(_RETRY)
                else:
                    self._defer(None)
                    return result

    def _defer(self, obstacle: str | None) -> None:
        if bool(obstacle) == bool(self._obstacle):
            return
        self._obstacle = obstacle
        self._tell("docker", obstacle or "the Docker Engine answers again")
        if self._lifting:
            self._lifting.cancel()
        deferred = seen.Blocked(seen.Blocker.RUNTIME, obstacle)
        if obstacle:
            self._report(deferred)
        else:  # a server whose output nobody took may have been blocked, and needs a moment
            moment = self._policy().probes.timeout
            self._lifting = asyncio.get_running_loop().call_later(moment, self._report, deferred)

    async def _look(self) -> None:
        holder = await self._replacer.holder()
        if self._run and self._run.log and not await self._look_at_run(self._run, holder):
            return
        where, _ = await self._standing(holder)
        if where in _REASONS:
            await self._owner.let_be(holder)
            self._report(seen.StoppedExternally(_REASONS[where]))
        elif holder and self._owner.is_new(holder) and not has_labels(holder.labels, self._labels):
            self._report(
                seen.StoppedExternally("the container of this name does not have the label")
            )
        elif holder and (why := holder.why_not_ours(await own_container(self._engine))):
            self._report(seen.StoppedExternally(why))
        else:
            self._report(await self._describe(holder, where))

    async def _look_at_run(self, run: Run, holder: Container | None) -> bool:
        """Whether the core has been told that it is the operator's business from here."""
        fate = await self._owner.fate_of(run.container)
        run.oom_kills = max(run.oom_kills, fate.oom_kills)
        same = holder if holder and holder.id == run.container.id else None
        if same and same.run == run.container.run and same.is_running:
            if (suspension := _suspension(same, fate)) != run.suspension:
                run.suspension = suspension
                self._report(seen.Suspended(suspension))
            return False
        renamed = not same and not fate.removed and await self._engine.inspect(run.container.id)
        if run.log:
            await run.log.finish(same if same and same.run != run.container.run else None)
        run.close()
        if fate.was_asked or (renamed and renamed.is_running):
            self._report(
                seen.StoppedExternally(_REASONS[Standing.STOPPED if same else Standing.REMOVED])
            )
            await self._owner.note(owes_start=False)
            return True
        await self._owner.note(owes_start=True)
        unheard = fate.exit_code is None and not run.container.is_restarting
        code = run.container.state["ExitCode"] if fate.exit_code is None else fate.exit_code
        self._report(seen.Exited(code, run.oom_kills, with_docker=unheard))
        return False

    async def _standing(self, holder: Container | None) -> tuple[Standing, ExitInfo]:
        container = holder or self._owner.latest
        fate = await self._owner.fate_of(container) if container else ExitInfo()
        watched = self._run.container.run if self._run else ""
        probes = Sight(container, holder is not None, fate, watched, self._began_at)
        return standing(probes, self._owner.ownership), fate

    async def _describe(self, holder: Container | None, where: Standing) -> seen.Discovered:
        is_new, grammar = self._owner.is_new(holder), self._policy().command_line
        users = holder if is_new else self._owner.original or holder
        assert users
        launch = await launch_of(self._engine, users, holder, grammar)
        if holder is None or where is Standing.OWED:
            return seen.Discovered(launch, None)
        self._found = holder
        return seen.Discovered(launch, replace(holder.launch, config=launch.config), is_new)

    async def _follow(self, container: Container, listener: Listener) -> seen.Launched:
        run = await Run.of(self._engine, container)
        await self._owner.watching(container)
        self._run = run
        run.follow(self._engine, listener, partial(self._tell, "docker"))
        self._wakeup.set()
        return seen.Launched(run.processes.top, run.processes.host_pid or None)

    async def _stop(self, leave_as: Launch | None) -> None:
        owner, run = self._owner, self._run
        holder = await self._replacer.holder()
        if run and run.log:
            fate = await owner.fate_of(run.container)
            if fate.was_asked and owner.ownership.stopping != run.container.run:
                return  # the operator was quicker
            await owner.note(owes_start=True)
        if owner.is_new(holder) or not owner.ownership.owes_start:
            return
        if leave_as:
            await self._replacer.put_to_rest(holder, leave_as, self._grace)
        elif holder and holder.removes_itself:
            return  # it would be gone, so it runs on until it is restarted or replaced
        elif holder and holder.is_running and run and holder.run == run.container.run:
            await owner.stop(holder, self._grace)

    async def _start(self, launch: Launch, listener: Listener) -> Started:
        owner = self._owner
        if self._run and self._run.log:  # asked for: it serves on until its successor is ready
            self._run.close()
            policy = self._policy()
            self._grace = policy.stop.grace + shutdown_seconds(Command(launch, policy.command_line))
            await owner.note(owes_start=True)
        look = self._replacer.lasting_holder
        while (holder := await look()) and self._awaits_docker(holder, launch):
            await wait_for_event(self._wakeup, _RETRY)
        where, fate = await self._standing(holder)
        being_stopped = where is Standing.UNWATCHED and fate.was_asked
        if where in _REASONS or being_stopped or owner.is_new(holder):
            self._wakeup.set()
            return seen.StoppedExternally(
                _REASONS.get(where, "the operator has stepped in"), answers_start=True
            )

        if holder is None or not self._replacer.carries(launch, holder):
            await owner.note(owes_start=True)
            try:
                holder = await self._replacer.swap(launch, self._grace)
            except SwapFailed as error:
                if holder is None or not self._replacer.is_original(launch, holder):
                    raise
                return await self._keep_stand_in(holder, error)
        elif where is Standing.UNWATCHED:
            return await self._follow(holder, listener)
        try:
            await self._run_again(holder)
        except Refused as error:
            await owner.note(stopping=holder.run)  # with --rm it is gone, and not by request
            if await self._has_slipped_away(holder):
                return await self._start(launch, listener)
            return seen.LaunchFailed(self._cause_of(str(error), holder), str(error))
        return await self._follow(await self._engine.inspect(holder.id) or holder, listener)

    async def _keep_stand_in(self, holder: Container, error: SwapFailed) -> Started:
        """There is no remedy to take back, and it is better than no server. A look finds it."""
        reason = f"cannot bring the original back, so its replacement stays: {error}"
        self._tell("recreate", reason)
        with suppress(Refused):
            await self._engine.post(f"containers/{holder.id}/start")
        await self._owner.note(owes_start=False)
        self._wakeup.set()
        return seen.StoppedExternally(reason, answers_start=True)

    def _awaits_docker(self, holder: Container, launch: Launch) -> bool:
        """Its restart policy is about to do what we would, and once is enough."""
        watched = holder.run == self._owner.ownership.run
        return holder.is_restarting and watched and self._replacer.carries(launch, holder)

    async def _run_again(self, container: Container) -> None:
        if container.is_running and container.removes_itself:
            await self._owner.note(stopping=container.run)
            path, grace = f"containers/{container.id}/restart", math.ceil(self._grace)
            await self._engine.read(path, "POST", seconds=grace + SLOW, t=grace)
            if await self._engine.is_lost(container.id):
                await self._replacer.wait_until_gone(container)
                raise Refused(HTTPStatus.CONFLICT, "the container was removed as it restarted")
            return
        if container.is_running:
            await self._owner.stop(container, self._grace)
        await self._engine.post(f"containers/{container.id}/start")

    async def _has_slipped_away(self, container: Container) -> bool:
        """Whether its removal made the start fail, rather than the reverse.

        Somebody may have removed it just then. And Docker 20.10, asked to restart a container that
        was made with --rm, now and then removes it instead, even after it has reported success.
        """
        after = await self._engine.inspect(container.id)
        gone = after is None or (after.is_going and not container.is_going)  # or it never will be
        return gone and (container.is_fleeting or not container.removes_itself)

    def _cause_of(self, refusal: str, container: Container) -> str:
        policy = self._policy()
        for (kind, name), _ in policy.line_meanings.search(refusal):
            if kind == "signature":
                return policy.signatures[name].cause
        untried_stand_in = self._owner.ownership.made_for and not container.started_at
        return (CoreCause.RECREATE_FAILED if untried_stand_in else CoreCause.LAUNCH_FAILED).value


def _suspension(container: Container, fate: ExitInfo) -> str | None:
    if container.state["Paused"]:
        return "the container is paused"
    return "the container has been told to stop" if fate.was_asked else None
