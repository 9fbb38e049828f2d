"""Who may join a group, and what the options of one come to."""

import asyncio
import socket
from contextlib import asynccontextmanager
from dataclasses import replace
from types import SimpleNamespace

import pytest

from tests.timeline import command
from vllm_supervisor.daemon.settings import GroupOptions
from vllm_supervisor.group.leader import GroupProbes, Members
from vllm_supervisor.group.protocol import Hello, Inspect, Link, LinkBroken, PartStatus, Refusal
from vllm_supervisor.model.launch import Membership
from vllm_supervisor.model.observations import Machine, Printed, ProcessesSampled
from vllm_supervisor.model.states import UsageError
from vllm_supervisor.system.waiting import wait_until

SECRET = b"correct horse battery"


class Leader:
    def __init__(self):
        listener = socket.create_server(("127.0.0.1", 0))
        self.group = Membership(3, 0, *listener.getsockname(), SECRET)
        self.told, self.heard, self.writers = [], [], []
        self.members = Members(self.group, listener, lambda news, _: self.told.append(news))
        self.members.on_output = self.heard.append

    async def dial(self):
        reader, writer = await asyncio.open_connection(self.group.host, self.group.port)
        self.writers.append(writer)
        return reader, writer

    async def join(self, secret=SECRET, **hello):
        """The link, and every byte that went over it."""
        reader, writer = await self.dial()
        sent, write = [], writer.write
        writer.write = lambda content: (sent.append(content), write(content))
        link = await Link.over(reader, writer, secret, leads=False)
        link.send(replace(Hello(1, 3, self.group.leader), **hello))
        link.send(PartStatus())
        return link, sent

    async def says(self, words):
        return await wait_until(lambda: any(words in news for news in self.told), 20)


@asynccontextmanager
async def leading():
    leader = Leader()
    await leader.members.listen()
    yield leader
    for writer in leader.writers:
        writer.close()


async def test_a_member_s_lines_bear_its_own_node_whatever_it_claims():
    async with leading() as leader:
        link, sent = await leader.join(node=2)
        link.send(Printed(("héllo",), node=1))
        assert await wait_until(lambda: leader.heard, 20)
        assert leader.heard == [Printed(("héllo",), node=2)]
        assert leader.members.blocker() == "waiting for node 1 to join"
        assert SECRET not in b"".join(sent)


async def test_neither_side_believes_one_with_another_secret():
    async with leading() as leader:
        link, _ = await leader.join(b"another secret altogether")
        with pytest.raises(LinkBroken, match="its secret is not ours"):
            await link.receive()
        assert await leader.says("its secret is not ours")
        assert leader.members.absent == (1, 2)


@pytest.mark.parametrize(
    ("hello", "why"),
    [
        ({"size": 2}, "this group has 3 nodes, not 2"),
        ({"leader": "other:9848"}, "not of other:9848"),
        ({"protocol": 2}, "the versions differ"),
        ({"node": 2}, "node 2 has joined already"),
    ],
)
async def test_one_that_does_not_fit_is_told_why(hello, why):
    async with leading() as leader:
        await leader.join(node=2)
        assert await leader.says("node 2 has joined")
        refusal, _ = await (await leader.join(**hello))[0].receive()
        assert isinstance(refusal, Refusal)
        assert why in refusal.reason
        assert leader.members.absent == (1,)


async def test_a_recorded_conversation_opens_no_second_one_and_no_message_counts_twice():
    async with leading() as leader:
        link, sent = await leader.join()
        link.send(Printed(("once",)))
        leader.writers[0].write(sent[-1])
        assert await leader.says("a message was altered")
        (await leader.dial())[1].write(b"".join(sent))
        assert await leader.says("its secret is not ours")
        assert (len(leader.heard), leader.members.absent) == (1, (1, 2))


async def test_a_stray_client_is_turned_away():
    async with leading() as leader:
        (await leader.dial())[1].write(b"GET /metrics HTTP/1.1\r\nHost: leader\r\n\r\n")
        assert await leader.says("127.0.0.1 is turned away")


async def test_a_call_ends_with_the_connection():
    async with leading() as leader:
        link, _ = await leader.join()
        assert await leader.says("node 1 has joined")
        call = asyncio.create_task(leader.members.present[1].call(Inspect(1), Machine))
        assert (await link.receive())[0] == Inspect(1)
        leader.writers[0].close()
        assert await call is None
        assert leader.members.blocker() == "no contact with the supervisor of nodes 1, 2"


async def test_a_node_that_joins_during_a_sample_is_unseen_rather_than_empty():
    async with leading() as leader:

        async def processes():
            await leader.join()
            assert await leader.says("node 1 has joined")
            return ProcessesSampled(())

        probes = GroupProbes(SimpleNamespace(processes=processes), None, leader.members)
        assert (await probes.processes(1)).unseen_nodes == (1, 2)


@pytest.fixture
def secret(tmp_path):
    (tmp_path / "secret").write_bytes(b"\xef\xbb\xbf" + SECRET + b"\r\n")
    return tmp_path / "secret"


@pytest.mark.parametrize(
    ("flags", "options", "expected"),
    [
        ("-n 2 --master-addr head", {}, (2, 0, "head", 9848)),
        ("-n 4 -r 3 --headless --master-addr fd00::1", {}, (4, 3, "fd00::1", 9848)),
        ("-n 2 --master-addr head", {"leader": "[::1]:99"}, (2, 0, "::1", 99)),
        ("-dp 4 -dpl 2 --headless", {"size": 2, "node": 1, "leader": "a.b:1"}, (2, 1, "a.b", 1)),
    ],
)
def test_a_node_s_place_comes_from_vllm_s_flags_or_ours(secret, flags, options, expected):
    membership = GroupOptions(secret, **options).membership(command(f"vllm serve m {flags}"))
    assert membership == Membership(*expected, SECRET)


@pytest.mark.parametrize(
    ("flags", "options", "error"),
    [
        ("", {}, "needs --nnodes"),
        ("-n 1", {}, "from 2 to 256 nodes"),
        ("-n 2", {}, "needs --leader"),
        ("-n 2", {"size": 3}, "--nnodes is 3 for the supervisor and 2 for vLLM"),
        ("-n 2 -r 2", {}, "from 0 to 1"),
        ("-n 2 --headless", {}, "needs --node-rank"),
        ("-dp 2 -dpe -n 2 -r 1", {}, "the other nodes need --headless"),
        ("-n 2 -r 0 --headless", {}, "the one with the API server"),
        ("-n 2", {"leader": "http://head"}, "HOST or HOST:PORT"),
        ("-n 2", {"leader": "head:0"}, "HOST or HOST:PORT"),
    ],
)
def test_a_mistake_in_a_group_s_options_is_named(secret, flags, options, error):
    with pytest.raises(UsageError, match=error):
        GroupOptions(secret, **options).membership(command(f"vllm serve m {flags}"))


def test_a_short_secret_is_refused(secret):
    secret.write_text("hunter2")
    with pytest.raises(UsageError, match="at least 16 characters"):
        GroupOptions(secret, 2, 0, "head").membership(None)
