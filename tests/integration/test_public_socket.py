"""The HTTP port as an upgrade pauses it. Whatever is unanswered by then is lost at the `exec`."""

import asyncio
import socket
from contextlib import suppress

import pytest
from aiohttp import web

from tests.harness import free_port
from vllm_supervisor.daemon.sockets import PublicSocket, listen_on_tcp
from vllm_supervisor.report.http import application
from vllm_supervisor.system.waiting import wait_until

REQUEST = b"GET /healthz HTTP/1.1\r\nHost: supervisor\r\n\r\n"


@pytest.fixture
async def public():
    with listen_on_tcp(f"127.0.0.1:{free_port()}") as listener:
        public = PublicSocket(listener)
        public.runner = web.AppRunner(application(look=None, metrics_text=None))
        await public.runner.setup()
        await public.serve()
        yield public
        await public.runner.cleanup()


def connect(public):
    client = socket.create_connection(public.listener.getsockname())
    client.setblocking(False)
    return client


def received(client):
    with suppress(BlockingIOError):
        return client.recv(4096)
    return b""


@pytest.mark.parametrize("turns", range(6))
async def test_a_request_at_the_moment_of_a_pause_is_answered_or_waits_in_the_queue(public, turns):
    with connect(public) as client:
        client.send(REQUEST)
        for _ in range(turns):  # accepting a connection takes the event loop several
            await asyncio.sleep(0)
        await public.pause()
        if not (reply := received(client)):
            assert not public.runner.server.connections
            await public.serve()
            async with asyncio.timeout(10):
                reply = await asyncio.get_running_loop().sock_recv(client, 4096)
    assert reply.startswith(b"HTTP/1.1 200")


async def test_a_pause_waits_for_a_client_that_is_slow_to_ask(public):
    with connect(public) as client:
        assert await wait_until(lambda: public.runner.server.connections, 10)
        asyncio.get_running_loop().call_later(0.3, client.send, REQUEST)
        await public.pause()
        reply = received(client)
    assert reply.startswith(b"HTTP/1.1 200")
    assert b"Connection: close" in reply
