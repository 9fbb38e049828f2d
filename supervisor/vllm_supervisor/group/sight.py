"""The probes of every node, put together as if they were of one machine."""

import asyncio
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from vllm_supervisor.group.members import Members
from vllm_supervisor.group.messages import Inspect, ReadStacks
from vllm_supervisor.model import observations as seen
from vllm_supervisor.model.actions import SampleProcesses
from vllm_supervisor.model.nodes import local_pid, node_of, on_node
from vllm_supervisor.probes.stacks import StackReader
from vllm_supervisor.runtimes.base import Runtime

_ON_THE_WAY = 1  # seconds more than a member takes itself


class Sight:
    def __init__(self, own: Runtime, stacks: StackReader, members: Members) -> None:
        self._own, self._stacks, self._members = own, stacks, members
        self._counts: dict[int, int] = {}
        self._oom_kills = 0

    async def processes(self, seconds: float) -> seen.ProcessesSampled:
        members = dict(self._members.present)
        own, *answers = await asyncio.gather(
            self._own.processes(),
            *(m.call(SampleProcesses(), seen.ProcessesSampled, seconds) for m in members.values()),
        )
        assert own
        samples = dict.fromkeys(self._members.absent) | dict(zip(members, answers, strict=True))
        processes, unseen, problems = list[seen.ProcessSample](), [], []
        for node, answer in sorted((samples | {0: own}).items()):
            sample = answer or seen.ProcessesSampled((), "its supervisor does not answer")
            self.oom_kills(node, sample.oom_kills)
            processes += (
                replace(p, pid=on_node(node, p.pid), parent=on_node(node, p.parent))
                for p in sample.processes
            )
            if sample.problem:
                problems.append(f"on node {node}, {sample.problem}")
                unseen += [] if sample.processes else [node]
        problem = next(iter(problems), None)
        return seen.ProcessesSampled(
            tuple(processes), problem, self._oom_kills, own.listening, tuple(unseen)
        )

    async def stacks(self, pids: Sequence[int], seconds: float) -> seen.StacksSampled:
        by_node = defaultdict(list)
        for pid in pids:
            by_node[node_of(pid)].append(local_pid(pid))
        samples = await asyncio.gather(
            *(self._stacks_on(*each, seconds) for each in by_node.items())
        )
        pairs = list(zip(by_node, samples, strict=True))
        return seen.StacksSampled(
            {on_node(n, pid): threads for n, s in pairs for pid, threads in s.stacks.items()},
            {
                on_node(n, pid): f"on node {n}, {problem}"
                for n, s in pairs
                for pid, problem in s.problems.items()
            },
        )

    async def machines(self, seconds: float) -> tuple[seen.Machine, ...]:
        members = [member for _, member in sorted(self._members.present.items())]
        calls = (m.call(Inspect(seconds), seen.Machine, seconds + _ON_THE_WAY) for m in members)
        found = filter(None, await asyncio.gather(*calls))
        return tuple(replace(m, host=replace(m.host, oom_kills=None)) for m in found)

    def oom_kills(self, node: int, count: int | None) -> int:
        """Take in a node's running count. Returns the group's, which a new node does not raise."""
        if count is not None:
            self._oom_kills += max(count - self._counts.get(node, count), 0)
            self._counts[node] = count
        return self._oom_kills

    async def _stacks_on(self, node: int, pids: list[int], seconds: float) -> seen.StacksSampled:
        if node == 0:
            return await self._stacks.sample(pids, seconds)
        member, call = self._members.present.get(node), ReadStacks(tuple(pids), seconds)
        sample = (
            await member.call(call, seen.StacksSampled, seconds + _ON_THE_WAY) if member else None
        )
        return sample or seen.StacksSampled(
            {}, dict.fromkeys(pids, "its supervisor does not answer")
        )
