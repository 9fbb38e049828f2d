"""The address that a launch's probes go to, and the connections that they use."""

import asyncio
import os
from types import SimpleNamespace

import pytest
from aiohttp import web

from tests.harness import free_port
from tests.integration.test_probes import server  # noqa: F401
from tests.timeline import command, policy
from vllm_supervisor.daemon.connection import Connection
from vllm_supervisor.model.observations import (
    ProcessesSampled,
    ProcessSample,
    Reach,
    Reply,
    ScrapeSkipped,
)
from vllm_supervisor.model.states import Role
from vllm_supervisor.system.waiting import wait_until


async def test_an_address_that_has_answered_is_kept(server):  # noqa: F811
    async def stuck():
        return ProcessesSampled((), "a read of /proc hangs")

    port = int(server.client.url.rpartition(":")[2])
    view = SimpleNamespace(logged_port=port, listening_at=None, up_at=None, live_members=list)
    target = SimpleNamespace(policy=policy(), server=view)
    runtime = SimpleNamespace(processes=stuck, reach=lambda found: found, guess=lambda _: None)
    connection = Connection(target, command("./start.sh"), runtime, print, None, None)
    assert (await connection.scrape()).reach is Reach.REFUSED
    await connection.search([ProcessSample(os.getpid(), 1, 0, "this test, which listens there")])
    assert [(await connection.scrape()).reach for _ in range(2)] == [Reach.ANSWERED] * 2
    await connection.close()


@pytest.fixture
async def watched():
    """This process as an idle API server. `scrapes` has the server's end of each scrape."""
    port, scrapes = free_port(), []

    async def answer(request):
        if request.path == "/metrics":
            scrapes.append(request.transport)
        return web.Response()

    runner = web.ServerRunner(http := web.Server(answer))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", port).start()
    launch = command(f"vllm serve m --port {port}")
    members = [SimpleNamespace(pid=os.getpid(), role=Role.FRONTEND, node=0)]
    engine = SimpleNamespace(requests=0, canary_reply=Reply.ANSWERED)
    view = SimpleNamespace(logged_port=None, up_at=0, command=launch, host_pids={})
    view.engines, view.live_members = {0: engine}, lambda: members
    target = SimpleNamespace(policy=policy(), server=view, launch=launch.launch)
    runtime = SimpleNamespace(reach=lambda found: found)
    connection = Connection(target, launch, runtime, print, None, None)
    await connection.scrape()  # the first also asks for the version

    async def holds(count):
        assert await wait_until(lambda: len(http.connections) == count, 30)

    await holds(1)
    yield SimpleNamespace(
        scrape=connection.scrape,
        scrapes=scrapes,
        port=port,
        engine=engine,
        members=members,
        holds=holds,
    )
    await connection.close()
    await runner.cleanup()


async def test_an_idle_server_is_scraped_on_one_connection_which_is_no_client(watched):
    assert [(await watched.scrape()).connections for _ in range(4)] == [()] * 4
    assert len(set(watched.scrapes)) == 1


async def test_an_optional_scrape_is_left_out_until_a_client_connects(watched):
    assert await watched.scrape(is_optional=True) == ScrapeSkipped()
    assert len(watched.scrapes) == 1
    _, client = await asyncio.open_connection("127.0.0.1", watched.port)
    await watched.holds(2)
    assert len((await watched.scrape(is_optional=True)).connections) == 1
    client.close()


async def test_a_kept_connection_that_the_server_closes_is_no_failure(watched):
    watched.scrapes[-1].abort()  # we have not noticed that when the next scrape begins
    assert (await watched.scrape()).reach is Reach.ANSWERED


async def test_a_client_is_seen_at_the_next_scrape_and_ends_the_sharing(watched):
    for _ in range(4):
        await watched.scrape()
    _, client = await asyncio.open_connection("127.0.0.1", watched.port)
    await watched.holds(2)
    assert (await watched.scrape()).connections == (client.get_extra_info("sockname")[1],)
    await watched.scrape()
    assert len(set(watched.scrapes[-3:])) == 3
    client.close()


@pytest.mark.parametrize("reason", ["requests", Reply.UNANSWERED, Reply.FAILED, "two API servers"])
async def test_a_fresh_connection_is_used_where_it_shows_more(watched, reason):
    if reason == "requests":
        watched.engine.requests = 1
    elif isinstance(reason, Reply):
        watched.engine.canary_reply = reason
    else:
        watched.members *= 2
    await watched.scrape()
    await watched.scrape()
    assert len(set(watched.scrapes)) == 3
