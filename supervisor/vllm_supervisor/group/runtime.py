"""Present the whole group as one runtime, so that the leader's core sees one server.

No node starts before all have stopped, and the leader's own part starts last. So whenever the
leader and a member both run, they belong to one launch, and a restarted supervisor can attach to
it.
"""

import asyncio
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from signal import SIGTERM

from vllm_supervisor.group.leader import GroupProbes, Member, Members
from vllm_supervisor.group.protocol import HEARTBEAT, News, Start
from vllm_supervisor.model import observations as seen
from vllm_supervisor.model.actions import StopServer
from vllm_supervisor.model.diagnosis import CoreCause
from vllm_supervisor.model.launch import Endpoint, Launch, on_node
from vllm_supervisor.model.states import State
from vllm_supervisor.policy.schema import Policy
from vllm_supervisor.runtimes.base import Listener, Runtime, SharedRuntime, Started
from vllm_supervisor.system.waiting import wait_for_event
from vllm_supervisor.vllm.command import Command


class GroupRuntime(SharedRuntime):
    def __init__(
        self,
        own: Runtime,
        members: Members,
        probes: GroupProbes,
        policy: Callable[[], Policy],
        plan: Callable[[], Start],
        news: Callable[[], News],
    ) -> None:
        self._own, self.members, self.probes = own, members, probes
        self._policy, self._plan, self._news = policy, plan, news
        self._listener: Listener | None = None  # while the core is watching a launch
        # Whether no part of the server should be running; None until our own has been looked for.
        self._is_over: bool | None = None if isinstance(own, SharedRuntime) else True
        self._cleanup: asyncio.Task[object] | None = None
        members.on_output = lambda printed: self._listener(printed) if self._listener else None

    async def watch(self, report: Listener) -> None:
        def on_own_event(event: seen.Event) -> None:
            if isinstance(event, seen.StoppedExternally):
                self._listener, self._is_over = None, True
            elif isinstance(event, seen.Discovered) and self._is_over is None:
                self._is_over = not event.running
            report(event)

        await self.members.listen()
        async with asyncio.TaskGroup() as tasks:
            if isinstance(self._own, SharedRuntime):
                tasks.create_task(self._own.watch(on_own_event))
            await self._lead(report)

    def left_running(self) -> seen.Discovered | None:
        if found := self._own.left_running():
            self._is_over = False
        return found

    def expect_stop(self, is_expected: bool) -> None:
        self._own.expect_stop(is_expected)

    async def attach(self, listener: Listener) -> seen.Launched:
        launched = await self._own.attach(self._own_listener(listener))
        self._listen(listener)
        return launched

    async def start(self, launch: Launch, binds: Endpoint | None, listener: Listener) -> Started:
        members = dict(self.members.present)  # one that joins later has not been stopped
        if survivors := (await self.stop(self._quick_stop)).survivors:
            return seen.LaunchFailed.beside(survivors)
        self._is_over = False
        if self._cleanup:
            await self._cleanup
        failure = await self._start_members(members)
        started = failure or await self._own.start(launch, binds, self._own_listener(listener))
        if isinstance(started, seen.Launched):
            self._listen(listener)
        else:
            await self.stop(self._quick_stop)
        return started

    async def stop(self, order: StopServer) -> seen.ServerStopped:
        """Stop every node. A member that is out of contact is stopped when it returns."""
        self._listener = None
        try:
            if order.grace > self._quick_stop.grace:  # requests need every rank to finish
                own = await self._own.stop(order)
                theirs = await self._stop_members(self._quick_stop)
            else:
                own, theirs = await asyncio.gather(self._own.stop(order), self._stop_members(order))
        finally:
            self._is_over = True
        return seen.ServerStopped(own.survivors + theirs)

    async def processes(self) -> seen.ProcessesSampled:
        return await self.probes.processes(self._policy().probes.timeout)

    async def host(self, seconds: float) -> seen.Host:
        host = await self._own.host(seconds)
        return replace(host, oom_kills=self.probes.oom_kills(0, host.oom_kills))

    async def read_config(self, command: Command) -> Mapping[str, object]:
        return await self._own.read_config(command)

    def reach(self, endpoint: Endpoint) -> Endpoint | None:
        return self._own.reach(endpoint)

    def guess(self, likely: Endpoint) -> Endpoint | None:
        return self._own.guess(likely)

    def forward(self, signal: int) -> None:
        self._own.forward(signal)

    @property
    def _quick_stop(self) -> StopServer:
        return StopServer(SIGTERM, self._policy().stop.failed_grace)

    def _listen(self, listener: Listener) -> None:
        self._listener, self._is_over = listener, False
        self.members.changed.set()

    def _own_listener(self, listener: Listener) -> Listener:
        def on_own_event(event: seen.Event) -> None:
            if isinstance(event, seen.Exited):
                kills = self.probes.oom_kills(0, event.oom_kills)
                event = replace(event, oom_kills=kills, unseen_nodes=self.members.absent)
            listener(event)

        return on_own_event

    async def _lead(self, report: Listener) -> None:
        told: str | None = ""
        clear_at = 0.0
        while True:
            # After a gap, a verdict waits for a fresh look at what the member has been doing.
            if obstacle := self.members.blocker():
                clear_at = time.monotonic() + HEARTBEAT + 2 * self._policy().probes.interval
            elif not self._listener:
                clear_at = 0
            elif time.monotonic() < clear_at:
                obstacle = "all nodes are in contact; taking a fresh look at them"
            if obstacle != told:
                told = obstacle
                report(seen.Blocked(seen.Blocker.GROUP, obstacle))
            news = replace(self._news(), listening=self._listener is not None)
            for member in list(self.members.present.values()):
                member.link.send(news)
                self._check_on(member, is_held=news.state is State.HELD)
            await wait_for_event(self.members.changed, HEARTBEAT)

    def _check_on(self, member: Member, *, is_held: bool) -> None:
        status, is_cleaning_up = member.status, self._cleanup and not self._cleanup.done()
        if self._listener and not status.runs:
            kills = self.probes.oom_kills(member.node, status.oom_kills)
            self._listener(seen.NodeEnded(member.node, status.code, kills))
        elif self._is_over and status.holds and not (is_held or is_cleaning_up):
            self._cleanup = asyncio.create_task(self._stop_members(self._quick_stop))

    async def _start_members(self, stopped: Mapping[int, Member]) -> seen.LaunchFailed | None:
        if (obstacle := self.members.blocker()) or stopped != self.members.present:
            reason = obstacle or "contact with a node was lost during the launch"
            return seen.LaunchFailed(CoreCause.NODE_LOST.value, reason)
        members, plan = list(stopped.values()), self._plan()
        answers = await asyncio.gather(*(member.call(plan, object) for member in members))
        for member, answer in zip(members, answers, strict=True):
            if isinstance(answer, seen.LaunchFailed):
                known = answer.cause in self._policy().causes
                cause = answer.cause if known else CoreCause.LAUNCH_FAILED.value
                reason = f"on node {member.node}, {answer.reason}"
                return seen.LaunchFailed(cause, reason, answer.remedy)
            if answer is None:
                reason = f"contact with node {member.node} was lost during the launch"
                return seen.LaunchFailed(CoreCause.NODE_LOST.value, reason)
        return None

    async def _stop_members(self, order: StopServer) -> tuple[int, ...]:
        """Stop all members, and return the pids that survive."""
        members, order = list(self.members.present.values()), replace(order, leave_as=None)
        answers = await asyncio.gather(*(m.call(order, seen.ServerStopped) for m in members))
        return tuple(
            on_node(member.node, pid)
            for member, answer in zip(members, answers, strict=True)
            for pid in (answer.survivors if answer else ())
        )
