"""Following a container's log over connections that break."""

import asyncio
import re

import psutil
import pytest

from tests.e2e.real_docker.containers import Server, attached
from tests.e2e.real_docker.relay import Relay
from vllm_supervisor.runtimes.docker import logs
from vllm_supervisor.runtimes.docker.client import DockerClient

# Bursts on both streams, now and then a line of several pieces, and a last one left open.
CHATTER = """
import os, time
n = 0
while not os.path.exists("/enough"):
    for n in range(n, n + 5):
        os.write(1 + n % 2, b"%d " % n + b"x" * (40_000 if n % 197 == 0 else 9) + b"\\n")
    n += 1
    time.sleep(0.01)
os.write(1, b"%d in all" % n)
"""


@pytest.mark.parametrize("options", [(), ("--tty",)], ids=["plain", "tty"])
async def test_200_reconnects_lose_no_line_repeat_none_and_leak_nothing(
    engine, monkeypatch, options
):
    monkeypatch.setattr(logs, "_RECONNECT", 0.005)
    engine.docker("run", "-d", "--name", "chatty", *options, "lab-sim:1", "python3", "-c", CHATTER)
    heard = []

    async def until(condition):
        async with asyncio.timeout(60):
            while not condition():  # noqa: ASYNC110 - the relay's threads have no event
                await asyncio.sleep(0.002)

    with Relay(engine) as relay:
        docker, descriptors = DockerClient(relay.url), psutil.Process().num_fds()
        container = await docker.named("chatty")
        log = logs.RunLog(docker, container, lambda event: heard.extend(event.lines), pytest.fail)
        for cuts in range(200):
            count = len(heard)
            await until(lambda cuts=cuts: sum("follow=1" in r for r in relay.requests) > cuts)
            if cuts % 2:  # in the midst of the stream, not only before it
                await until(lambda count=count: len(heard) > count)
            relay.cut("follow=1")
        engine.docker("exec", "chatty", "touch", "/enough", check=False)
        engine.docker("wait", "chatty")
        await log.finish(None)
        await until(lambda: not relay.open() and psutil.Process().num_fds() <= descriptors)

    total = int(next(line for line in heard if line.endswith(" in all")).split()[0])
    numbers = [int(line.split()[0]) for line in heard if re.fullmatch(r"\d+ x+", line)]
    assert sorted(numbers) == list(range(total))
    assert len(heard) == total + 1


def test_the_daemon_gets_over_broken_connections(tmp_path, engine):
    Server(engine)
    with Relay(engine) as relay, attached(tmp_path, engine, url=relay.url) as daemon:
        ranks = daemon.wait_for_ranks(2)
        for _ in range(10):
            daemon.wait_for(lambda: relay.open("follow=1") and relay.open("/events?filters"))
            relay.cut()
            daemon.wait_for(lambda: not relay.open("follow=1"))
        daemon.wait_for(lambda: len(relay.open()) == 2)
        ranks[1].suspend()
        assert daemon.wait_for_incident(1, "recovered")["ranks"] == [1]
