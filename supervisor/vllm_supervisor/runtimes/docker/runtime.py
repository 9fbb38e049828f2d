"""Supervise a container by name, alongside its operator and Docker's restart policy.

Docker's events only trigger a check. Each check reads the container's state afresh, so a missed
event loses nothing.
"""

import asyncio
import math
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
from vllm_supervisor.probes.host import GpuReader, HostReader, wait_for_gpu_memory
from vllm_supervisor.runtimes.base import Listener, SharedRuntime, Started
from vllm_supervisor.runtimes.docker.client import (
    CHANGE_TIMEOUT,
    ApiError,
    EventStream,
    ExitInfo,
    Unreachable,
    has_labels,
)
from vllm_supervisor.runtimes.docker.container import Container
from vllm_supervisor.runtimes.docker.ownership import ContainerOwner, ContainerStatus, SurvivedKill
from vllm_supervisor.runtimes.docker.replace import Replacer, SwapFailed
from vllm_supervisor.runtimes.docker.run import ContainerRun, own_container, read_config
from vllm_supervisor.system.waiting import wait_for_event
from vllm_supervisor.vllm.command import Command
from vllm_supervisor.vllm.settings import shutdown_seconds

T = TypeVar("T")

_POLL_INTERVAL = 10  # seconds between checks when no event comes
_RETRY = 0.5  # seconds
_NO_LABEL = "the container of this name does not have the label"
_REASONS = {
    ContainerStatus.STOPPED: "the container is stopped, and stays so until somebody starts it",
    ContainerStatus.REMOVED: "there is no container of this name",
}


class DockerRuntime(SharedRuntime):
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
        self._lock, self._wakeup = asyncio.Lock(), asyncio.Event()  # one check or change at a time
        self._report: Listener = lambda _: None
        self._host = HostReader()
        self._found: Container | None = None
        self._run: ContainerRun | None = None  # the present one, or the last
        self._grace = policy().stop.failed_grace  # as the core last requested it
        self._blocker: str | None = None
        self._unblock_timer: asyncio.TimerHandle | None = None

    async def watch(self, report: Listener) -> None:
        self._report = report
        try:
            with self._event_stream.subscribed(self._wakeup, self._owner.ownership.name):
                while True:
                    await self._run_locked(self._check)
                    await wait_for_event(self._wakeup, _POLL_INTERVAL)
        except asyncio.CancelledError:
            if self._run:
                self._run.close()
            raise

    async def attach(self, listener: Listener) -> seen.Launched:
        found = self._found
        assert found
        return await self._run_locked(lambda: self._follow(found, listener))

    async def start(self, launch: Launch, binds: Endpoint | None, listener: Listener) -> Started:
        try:
            return await self._run_locked(lambda: self._start(launch, listener))
        except SurvivedKill as error:
            return seen.LaunchFailed(CoreCause.UNKILLABLE.value, str(error))
        except SwapFailed as error:
            return seen.LaunchFailed(CoreCause.RECREATE_FAILED.value, str(error))

    async def stop(self, order: StopServer) -> seen.ServerStopped:
        pids = set(self._run.tree.known) if self._run else set()
        self._grace = order.grace
        try:
            await self._run_locked(lambda: self._stop(order.leave_as))
        except SurvivedKill as error:
            return seen.ServerStopped((error.pid,))
        finally:
            if self._run:
                self._run.close()
        if pids and self._run and not self._run.tree.scan():
            await wait_for_gpu_memory(self._gpus, pids, self._policy().stop.release_timeout)
        self._wakeup.set()
        return seen.ServerStopped()

    async def restore(self) -> seen.ServerStopped:
        try:
            await self._run_locked(self._replacer.restore)
        except (SwapFailed, SurvivedKill) as error:
            self._tell("recreate", f"cannot bring the original back: {error}")
        return seen.ServerStopped()

    async def processes(self) -> seen.ProcessesSampled:
        if not self._run:
            return seen.ProcessesSampled(())
        sample = await self._run.sample(self._policy().probes.timeout)
        return replace(sample, oom_kills=self._run.oom_kills)

    async def host(self, seconds: float) -> seen.Host:
        host = await self._host.read(seconds)
        return self._run.within(host) if self._run else host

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

    async def _run_locked(self, work: Callable[[], Awaitable[T]]) -> T:
        """Run `work` under the lock, and repeat it until the engine has carried it out."""
        async with self._lock:
            while True:
                try:
                    result = await work()
                except (Unreachable, ApiError) as error:
                    self._set_blocker(str(error))
                    await asyncio.sleep(_RETRY)
                else:
                    self._set_blocker(None)
                    return result

    def _set_blocker(self, blocker: str | None) -> None:
        if bool(blocker) == bool(self._blocker):
            return
        self._blocker = blocker
        self._tell("docker", blocker or "the Docker Engine answers again")
        if self._unblock_timer:
            self._unblock_timer.cancel()
        event = seen.Blocked(seen.Blocker.RUNTIME, blocker)
        if blocker:
            self._report(event)
        else:  # the server may have blocked on its unread output, and needs a moment
            moment = self._policy().probes.timeout
            self._unblock_timer = asyncio.get_running_loop().call_later(moment, self._report, event)

    async def _check(self) -> None:
        holder = await self._replacer.holder()
        if self._run and self._run.log and not await self._check_run(self._run, holder):
            return
        status, _ = await self._status(holder)
        if status in _REASONS:
            await self._owner.record_external_stop(holder)
            self._report(seen.StoppedExternally(_REASONS[status]))
        elif holder and self._owner.is_new(holder) and not has_labels(holder.labels, self._labels):
            self._report(seen.StoppedExternally(_NO_LABEL))
        elif holder and (why := holder.why_not_ours(await own_container(self._engine))):
            self._report(seen.StoppedExternally(why))
        else:
            self._report(await self._describe(holder, status))

    async def _check_run(self, run: ContainerRun, holder: Container | None) -> bool:
        """Report a pause or the end of the run. Returns whether the operator ended it."""
        ending = await self._owner.read_exit_info(run.container)
        run.oom_kills = max(run.oom_kills, ending.oom_kills)
        same = holder if holder and holder.id == run.container.id else None
        if same and same.run == run.container.run and same.is_running:
            if (pause_reason := _pause_reason(same, ending)) != run.pause_reason:
                run.pause_reason = pause_reason
                self._report(seen.Suspended(pause_reason))
            return False
        renamed = not same and not ending.removed and await self._engine.inspect(run.container.id)
        if run.log:
            await run.log.finish(same if same and same.run != run.container.run else None)
        run.close()
        if ending.was_asked or (renamed and renamed.is_running):
            status = ContainerStatus.STOPPED if same else ContainerStatus.REMOVED
            self._report(seen.StoppedExternally(_REASONS[status]))
            await self._owner.record(owes_start=False)
            return True
        await self._owner.record(owes_start=True)
        ended_with_docker = ending.exit_code is None and not run.container.is_restarting
        code = run.container.state["ExitCode"] if ending.exit_code is None else ending.exit_code
        self._report(seen.Exited(code, run.oom_kills, with_docker=ended_with_docker))
        return False

    async def _status(self, holder: Container | None) -> tuple[ContainerStatus, ExitInfo]:
        return await self._owner.status(holder, self._run.container.run if self._run else "")

    async def _describe(self, holder: Container | None, status: ContainerStatus) -> seen.Discovered:
        is_new, grammar = self._owner.is_new(holder), self._policy().command_line
        users = holder if is_new else self._owner.original or holder
        assert users
        launch = users.launch
        if holder:
            with suppress(UsageError):  # vLLM will report it
                config = await read_config(self._engine, holder, Command(launch, grammar))
                launch = replace(launch, config=config)
        if holder is None or status is ContainerStatus.TO_START:
            return seen.Discovered(launch, None)
        self._found = holder
        running = replace(holder.launch, config=launch.config)
        return seen.Discovered(launch, running, is_new, definition=holder.definition)

    async def _follow(self, container: Container, listener: Listener) -> seen.Launched:
        run = await ContainerRun.of(self._engine, container)
        await self._owner.record_watching(container)
        self._run = run
        run.follow(self._engine, listener, partial(self._tell, "docker"))
        self._wakeup.set()
        return seen.Launched(run.top, run.host_pid or None)

    async def _stop(self, leave_as: Launch | None) -> None:
        owner, run = self._owner, self._run
        holder = await self._replacer.holder()
        if run and run.log:
            ending = await owner.read_exit_info(run.container)
            if ending.was_asked and owner.ownership.stopping != run.container.run:
                return  # the operator stopped it first
            await owner.record(owes_start=True)
        if owner.is_new(holder) or not owner.ownership.owes_start:
            return
        if leave_as:
            await self._replacer.leave_stopped(holder, leave_as, self._grace)
        elif holder and holder.removes_itself:
            return  # stopping would remove it, so it runs until restarted or replaced
        elif holder and holder.is_running and run and holder.run == run.container.run:
            await owner.stop(holder, self._grace)

    async def _start(self, launch: Launch, listener: Listener) -> Started:
        owner = self._owner
        # A requested restart: the server keeps serving until its replacement has been created.
        if self._run and self._run.log:
            self._run.close()
            policy = self._policy()
            self._grace = policy.stop.grace + shutdown_seconds(Command(launch, policy.command_line))
            await owner.record(owes_start=True)
        current = self._replacer.holder_after_removal
        while (holder := await current()) and self._awaits_docker(holder, launch):
            await wait_for_event(self._wakeup, _RETRY)
        status, ending = await self._status(holder)
        being_stopped = status is ContainerStatus.UNWATCHED and ending.was_asked
        if status in _REASONS or being_stopped or owner.is_new(holder):
            self._wakeup.set()
            reason = _REASONS.get(status, "the operator has stepped in")
            return seen.StoppedExternally(reason, answers_start=True)

        if holder is None or not self._replacer.has_launch(launch, holder):
            await owner.record(owes_start=True)
            try:
                holder = await self._replacer.swap(launch, self._grace)
            except SwapFailed as error:
                if holder is None or not self._replacer.is_original(launch, holder):
                    raise
                return await self._keep_replacement(holder, error)
        elif status is ContainerStatus.UNWATCHED:
            return await self._follow(holder, listener)
        try:
            await self._run_again(holder)
        except ApiError as error:
            await owner.record(stopping=holder.run)  # --rm may have removed it, not the operator
            if await self._was_removed_meanwhile(holder):
                return await self._start(launch, listener)
            return seen.LaunchFailed(self._cause_of(str(error), holder), str(error))
        return await self._follow(await self._engine.inspect(holder.id) or holder, listener)

    async def _keep_replacement(self, holder: Container, error: SwapFailed) -> Started:
        """Start the replacement, as that is better than no server. The next check attaches."""
        reason = f"cannot bring the original back, so its replacement stays: {error}"
        self._tell("recreate", reason)
        with suppress(ApiError):
            await self._engine.post(f"containers/{holder.id}/start")
        await self._owner.record(owes_start=False)
        self._wakeup.set()
        return seen.StoppedExternally(reason, answers_start=True)

    def _awaits_docker(self, holder: Container, launch: Launch) -> bool:
        """Whether its restart policy is about to start it, so that we need not."""
        watched = holder.run == self._owner.ownership.run
        return holder.is_restarting and watched and self._replacer.has_launch(launch, holder)

    async def _run_again(self, container: Container) -> None:
        if container.is_running and container.removes_itself:
            await self._owner.record(stopping=container.run)
            path, grace = f"containers/{container.id}/restart", math.ceil(self._grace)
            await self._engine.read(path, "POST", seconds=grace + CHANGE_TIMEOUT, t=grace)
            if await self._engine.is_lost(container.id):
                await self._replacer.wait_until_gone(container)
                raise ApiError(HTTPStatus.CONFLICT, "the container was removed as it restarted")
            return
        if container.is_running:
            await self._owner.stop(container, self._grace)
        await self._engine.post(f"containers/{container.id}/start")

    async def _was_removed_meanwhile(self, container: Container) -> bool:
        """Whether its removal made the start fail, rather than the reverse.

        Somebody may have removed it just then. And Docker 20.10, asked to restart a container that
        was made with --rm, now and then removes it instead, even after it has reported success.
        """
        after = await self._engine.inspect(container.id)
        # Without the second test, a container that is stuck in removal would be retried for ever.
        gone = after is None or (after.is_being_removed and not container.is_being_removed)
        return gone and (container.is_removed_on_exit or not container.removes_itself)

    def _cause_of(self, refusal: str, container: Container) -> str:
        policy = self._policy()
        for (kind, name), _ in policy.line_meanings.search(refusal):
            if kind == "signature":
                return policy.signatures[name].cause
        untried_replacement = self._owner.ownership.made_for and not container.started_at
        return (CoreCause.RECREATE_FAILED if untried_replacement else CoreCause.LAUNCH_FAILED).value


def _pause_reason(container: Container, ending: ExitInfo) -> str | None:
    if container.state["Paused"]:
        return "the container is paused"
    return "the container has been told to stop" if ending.was_asked else None
