"""The leader's side of a group: admit members, call them, and merge their probes with its own."""

import asyncio
import socket
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import count
from typing import TypeVar

from vllm_supervisor.group.protocol import (
    PROTOCOL,
    Call,
    Hello,
    Inspect,
    Link,
    LinkBroken,
    Message,
    PartStatus,
    ReadStacks,
    Refusal,
)
from vllm_supervisor.model import observations as seen
from vllm_supervisor.model.actions import SampleProcesses
from vllm_supervisor.model.launch import Membership, local_pid, node_of, on_node
from vllm_supervisor.model.observations import Printed
from vllm_supervisor.model.status import NodeStatus
from vllm_supervisor.probes.stacks import StackReader
from vllm_supervisor.runtimes.base import Runtime

T = TypeVar("T")
_MAX_COMPLAINTS = 64  # distinct ones are logged; a refused member keeps trying
_NETWORK_DELAY = 1  # seconds allowed for the network, on top of a member's own timeout
_NO_ANSWER = "its supervisor does not answer"


class Member:
    """A member, as the leader sees it for the length of one connection."""

    def __init__(self, node: int, link: Link, status: PartStatus) -> None:
        self.node, self.link, self.status = node, link, status
        self._numbers = count(1)
        self._answers: dict[int, asyncio.Future[Message | None]] = {}
        self._is_lost = False

    async def call(self, call: Call, kind: type[T], seconds: float | None = None) -> T | None:
        """Return the member's answer, or None if it is late or contact is lost."""
        if self._is_lost:
            return None
        number = next(self._numbers)
        self._answers[number] = future = asyncio.get_running_loop().create_future()
        self.link.send(call, number)
        try:
            answer = await asyncio.wait_for(future, seconds)
            return answer if isinstance(answer, kind) else None
        except TimeoutError:
            return None
        finally:
            del self._answers[number]

    def take(self, answer: Message | None, number: int) -> None:
        if (future := self._answers.get(number)) and not future.done():
            future.set_result(answer)

    def lose(self) -> None:
        self._is_lost = True
        for number in self._answers:
            self.take(None, number)


class Members:
    """Accepts the members' connections, and knows who is present."""

    def __init__(
        self, membership: Membership, listener: socket.socket, tell: Callable[[str, bool], None]
    ) -> None:
        """`tell` logs a message for the operator; its second argument marks a warning."""
        self._membership, self._listener, self._tell = membership, listener, tell
        self.present: dict[int, Member] = {}
        self.changed = asyncio.Event()  # who is present, or a member's status
        self.on_output: Callable[[Printed], None] = lambda _: None
        self._addresses: dict[int, str] = {}  # of all that have ever joined
        self._server: asyncio.Server | None = None
        self._complaints: set[str] = set()

    @property
    def absent(self) -> tuple[int, ...]:
        return tuple(n for n in range(1, self._membership.size) if n not in self.present)

    def statuses(self) -> tuple[NodeStatus, ...]:
        nodes = range(1, self._membership.size)
        return tuple(NodeStatus(n, n in self.present, self._addresses.get(n)) for n in nodes)

    def blocker(self) -> str | None:
        """Say why the group cannot be acted on as a whole, if so."""
        if absent := self.absent:
            named = ("node " if len(absent) == 1 else "nodes ") + ", ".join(map(str, absent))
            if self._addresses.keys().isdisjoint(absent):
                return f"waiting for {named} to join"
            return f"no contact with the supervisor of {named}"
        obstacles = ((n, member.status.obstacle) for n, member in sorted(self.present.items()))
        return next((f"on node {n}, {obstacle}" for n, obstacle in obstacles if obstacle), None)

    async def listen(self) -> None:
        self._server = self._server or await asyncio.start_server(self._serve, sock=self._listener)

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        address = (writer.get_extra_info("peername") or ("an unknown address",))[0]
        try:
            link = await Link.over(reader, writer, self._membership.secret, leads=True)
            await self._keep(await self._admit(link), address)
        except LinkBroken as error:
            complaint = f"{address} is turned away: {error}"
            if complaint not in self._complaints and len(self._complaints) < _MAX_COMPLAINTS:
                self._complaints.add(complaint)
                self._tell(complaint, True)
        except asyncio.CancelledError:  # at our exit; asyncio would log it as a fault
            pass
        finally:
            writer.close()

    async def _admit(self, link: Link) -> Member:
        try:
            hello, _ = await link.receive()
            if not isinstance(hello, Hello) or hello.protocol != PROTOCOL:
                raise LinkBroken("the versions differ; run one version on all nodes")
            status, _ = await link.receive()
            if not isinstance(status, PartStatus):
                raise LinkBroken("it is not understood")
            self._check(hello)
        except LinkBroken as error:
            link.send(Refusal(str(error)))  # its signature also reveals a wrong secret
            raise
        return Member(hello.node, link, status)

    def _check(self, hello: Hello) -> None:
        ours = self._membership
        if hello.leader != ours.leader:
            raise LinkBroken(f"this is the group of --leader {ours.leader}, not of {hello.leader}")
        if hello.size != ours.size or not 0 < hello.node < ours.size:
            raise LinkBroken(f"this group has {ours.size} nodes, not {hello.size}")
        if hello.node in self.present:
            raise LinkBroken(f"node {hello.node} has joined already")

    async def _keep(self, member: Member, address: str) -> None:
        node = member.node
        self.present[node], self._addresses[node] = member, address
        self._complaints.clear()
        self._tell(f"node {node} has joined from {address}", False)
        self.changed.set()
        try:
            while True:
                match await member.link.receive():
                    case Printed(lines), _:
                        self.on_output(Printed(lines, node))
                    case PartStatus() as status, _:
                        if status != member.status:
                            member.status = status
                            self.changed.set()
                    case answer, number:
                        member.take(answer, number)
        except LinkBroken as error:
            self._tell(f"contact with node {node} is lost: {error}", True)
        finally:
            del self.present[node]
            member.lose()
            self.changed.set()


class GroupProbes:
    """Probes every node, and combines the results as if they came from one machine."""

    def __init__(self, own: Runtime, stacks: StackReader, members: Members) -> None:
        self._own, self._stacks, self._members = own, stacks, members
        self._counts: dict[int, int] = {}
        self._oom_kills = 0

    async def processes(self, seconds: float) -> seen.ProcessesSampled:
        # Both are read now: a node that joins meanwhile must not look as if it had no processes.
        members, absent = dict(self._members.present), self._members.absent
        own, *answers = await asyncio.gather(
            self._own.processes(),
            *(m.call(SampleProcesses(), seen.ProcessesSampled, seconds) for m in members.values()),
        )
        assert own
        samples = dict.fromkeys(absent) | dict(zip(members, answers, strict=True))
        processes, unseen, problems = list[seen.ProcessSample](), [], []
        for node, answer in sorted((samples | {0: own}).items()):
            sample = answer or seen.ProcessesSampled((), _NO_ANSWER)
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
        nodes = dict.fromkeys(map(node_of, pids))
        samples = await asyncio.gather(*(self._stacks_on(node, pids, seconds) for node in nodes))
        stacks, problems = {}, {}
        for node, sample in zip(nodes, samples, strict=True):
            for pid, threads in sample.stacks.items():
                stacks[on_node(node, pid)] = threads
            for pid, problem in sample.problems.items():
                problems[on_node(node, pid)] = f"on node {node}, {problem}"
        return seen.StacksSampled(stacks, problems)

    async def machines(self, seconds: float) -> tuple[seen.Machine, ...]:
        members = [member for _, member in sorted(self._members.present.items())]
        call, limit = Inspect(seconds), seconds + _NETWORK_DELAY
        found = await asyncio.gather(*(m.call(call, seen.Machine, limit) for m in members))
        return tuple(replace(m, host=replace(m.host, oom_kills=None)) for m in found if m)

    def oom_kills(self, node: int, count: int | None) -> int:
        """Record a node's count, and return the group's. A node's first count adds nothing."""
        if count is not None:
            self._oom_kills += max(count - self._counts.get(node, count), 0)
            self._counts[node] = count
        return self._oom_kills

    async def _stacks_on(
        self, node: int, pids: Sequence[int], seconds: float
    ) -> seen.StacksSampled:
        local = [local_pid(pid) for pid in pids if node_of(pid) == node]
        if node == 0:
            return await self._stacks.sample(local, seconds)
        if member := self._members.present.get(node):
            call = ReadStacks(tuple(local), seconds)
            if sample := await member.call(call, seen.StacksSampled, seconds + _NETWORK_DELAY):
                return sample
        return seen.StacksSampled({}, dict.fromkeys(local, _NO_ANSWER))
