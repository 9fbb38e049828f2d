"""Drives the target on a member of a group. It decides nothing, and shows the leader's verdict."""

import asyncio
from collections.abc import Callable, Sequence
from signal import SIGKILL

from vllm_supervisor.control.target import Target
from vllm_supervisor.daemon.driver import BaseDriver, Companion, Tools
from vllm_supervisor.daemon.settings import TargetSpec
from vllm_supervisor.group.member import LeaderConnection, Part
from vllm_supervisor.model import observations as seen
from vllm_supervisor.model.actions import StopServer
from vllm_supervisor.model.launch import Membership
from vllm_supervisor.model.states import Ending, State
from vllm_supervisor.model.status import NodeStatus, TargetStatus
from vllm_supervisor.runtimes.base import Runtime
from vllm_supervisor.system.waiting import wait_for_event


class Follower(BaseDriver):
    def __init__(
        self, target: Target, runtime: Runtime, tools: Tools, membership: Membership
    ) -> None:
        super().__init__(target, runtime, tools)
        self._membership, self._stop_signal = membership, 0
        self._part = Part(
            membership.node,
            runtime,
            None if target.attached else target.launch,
            lambda: target.policy,
            (tools.stacks, tools.gpus),
            lambda event, reason: self._log.info(event, reason=reason),
        )
        self._wakeup = asyncio.Event()
        self._line = LeaderConnection(membership, self._part, self._log, self._wakeup.set)
        self._killing: asyncio.Task[object] | None = None  # kept, or it could be collected

    async def run(self, on_change: Callable[[], None]) -> Ending:
        """Run until we are asked to stop. Only the leader gives up."""
        target, part = self.target, self._part
        async with asyncio.TaskGroup() as group:
            jobs = part.watch, self._line.keep
            tasks = [group.create_task(self._persist(job, "following the leader")) for job in jobs]
            while not self._stop_signal:
                self._mirror(on_change)
                if self._line.news is None and part.standing.holds:
                    await part.sample()  # to know what is ours, should we have to stop it
                await wait_for_event(self._wakeup, target.policy.probes.interval)
            self._mirror(on_change)
            if not target.attached:
                part.retire()
                stopping = group.create_task(part.stop(StopServer(self._stop_signal, target.grace)))
                while not (await asyncio.wait([stopping], timeout=1))[0]:
                    self.ticked_at = self._tools.clock()
            for task in tasks:
                task.cancel()
        return Ending.REQUESTED

    def feed(self, event: seen.Event) -> None:
        if isinstance(event, seen.StopRequested):
            if self._stop_signal and not self.target.attached:
                self._killing = asyncio.create_task(self._part.stop(StopServer(SIGKILL, 0)))
            self._stop_signal = event.signal
            self._wakeup.set()

    @property
    def is_busy(self) -> bool:
        return self._part.is_busy

    def reconfigure(self, spec: TargetSpec, companions: Sequence[Companion]) -> None:
        self.target.policy = spec.policy

    def status(self) -> TargetStatus:
        news, ours = self._line.news, self._membership
        shown = None if self._stop_signal else news
        return TargetStatus(
            self.target.name,
            *self._state(),
            restarts=shown.restarts if shown else 0,
            remedies=shown.remedies if shown else (),
            last_cause=shown.last_cause if shown else None,
            ready=shown.ready if shown else False,
            since=self.target.published.since,
            pid=self._part.pid,
            node=ours.node,
            nodes=(NodeStatus(0, news is not None, ours.leader),),
        )

    def _state(self) -> tuple[State, str]:
        if self._stop_signal:
            return State.STOPPED, "asked to stop"
        if news := self._line.news:
            return news.state, news.reason
        why = f": {self._line.problem}" if self._line.problem else ""
        if self._part.standing.runs:
            return State.SUSPECT, f"its part runs on, with no word from the leader{why}"
        return State.STARTING, f"waiting for the leader{why}"

    def _mirror(self, on_change: Callable[[], None]) -> None:
        self.ticked_at = self._tools.clock()
        for change in self.target.published.update(*self._state(), self.ticked_at):
            getattr(self._log, change.level)(change.event, reason=change.reason, **change.details)
            on_change()
