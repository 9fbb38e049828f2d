"""The leader's side of the links: who has joined, and calls to them."""

import asyncio
import socket
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from typing import TypeVar

from vllm_supervisor.group.link import Broken, Link
from vllm_supervisor.group.messages import PROTOCOL, Call, Hello, Message, Refusal, Standing
from vllm_supervisor.model.nodes import Membership
from vllm_supervisor.model.observations import Printed
from vllm_supervisor.model.status import NodeStatus

T = TypeVar("T")
_MAX_COMPLAINTS = 64  # different ones; a member that is turned away tries again and again


class Member:
    """For as long as one connection lasts."""

    def __init__(self, node: int, link: Link, standing: Standing) -> None:
        self.node, self.link, self.standing = node, link, standing
        self._numbers = count(1)
        self._answers: dict[int, asyncio.Future[Message | None]] = {}
        self._is_lost = False

    async def call(self, call: Call, kind: type[T], seconds: float | None = None) -> T | None:
        """None if it does not answer in time, or contact is lost."""
        if self._is_lost:
            return None
        number = next(self._numbers)
        self._answers[number] = future = asyncio.get_running_loop().create_future()
        self.link.send(call, number)
        try:
            with suppress(TimeoutError):
                answer = await asyncio.wait_for(future, seconds)
                return answer if isinstance(answer, kind) else None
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
    def __init__(
        self, membership: Membership, listener: socket.socket, tell: Callable[[str, bool], None]
    ) -> None:
        """`tell` takes news for the operator, and whether it is bad."""
        self._membership, self._listener, self._tell = membership, listener, tell
        self.present: dict[int, Member] = {}
        self.changed = asyncio.Event()  # who is present, or a member's standing
        self.hear: Callable[[Printed], None] = lambda _: None
        self._addresses: dict[int, str] = {}  # of all that have ever joined
        self._server: asyncio.Server | None = None
        self._complaints: set[str] = set()

    @property
    def absent(self) -> tuple[int, ...]:
        return tuple(n for n in range(1, self._membership.size) if n not in self.present)

    def statuses(self) -> tuple[NodeStatus, ...]:
        nodes = range(1, self._membership.size)
        return tuple(NodeStatus(n, n in self.present, self._addresses.get(n)) for n in nodes)

    def obstacle(self) -> str | None:
        """To acting on the group as a whole."""
        if absent := self.absent:
            named = ("node " if len(absent) == 1 else "nodes ") + ", ".join(map(str, absent))
            if self._addresses.keys().isdisjoint(absent):
                return f"waiting for {named} to join"
            return f"no contact with the supervisor of {named}"
        obstacles = ((n, member.standing.obstacle) for n, member in sorted(self.present.items()))
        return next((f"on node {n}, {obstacle}" for n, obstacle in obstacles if obstacle), None)

    async def listen(self) -> None:
        self._server = self._server or await asyncio.start_server(self._serve, sock=self._listener)

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        address = (writer.get_extra_info("peername") or ("an unknown address",))[0]
        try:
            link = await Link.over(reader, writer, self._membership.secret, leads=True)
            await self._keep(await self._admit(link), address)
        except Broken as error:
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
                raise Broken("the versions differ; run one version on all nodes")
            standing, _ = await link.receive()
            if not isinstance(standing, Standing):
                raise Broken("it is not understood")
            self._check(hello)
        except Broken as error:
            link.send(Refusal(str(error)))  # by its signature, a wrong secret shows too
            raise
        return Member(hello.node, link, standing)

    def _check(self, hello: Hello) -> None:
        ours = self._membership
        if hello.leader != ours.leader:
            raise Broken(f"this is the group of --leader {ours.leader}, not of {hello.leader}")
        if hello.size != ours.size or not 0 < hello.node < ours.size:
            raise Broken(f"this group has {ours.size} nodes, not {hello.size}")
        if hello.node in self.present:
            raise Broken(f"node {hello.node} has joined already")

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
                        self.hear(Printed(lines, node))
                    case Standing() as standing, _:
                        if standing != member.standing:
                            member.standing = standing
                            self.changed.set()
                    case answer, number:
                        member.take(answer, number)
        except Broken as error:
            self._tell(f"contact with node {node} is lost: {error}", True)
        finally:
            del self.present[node]
            member.lose()
            self.changed.set()
