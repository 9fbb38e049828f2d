"""A /metrics with many engines, adapters or API servers runs to tens of megabytes."""

import asyncio
import tracemalloc
from contextlib import asynccontextmanager

import pytest
from aiohttp import web

from tests.harness import free_port
from tests.timeline import policy
from vllm_supervisor.model.observations import EngineMetrics, Reach
from vllm_supervisor.probes.http import Client, Scraper

BUCKET = b'vllm:e2e_request_latency_seconds_bucket{engine="0",le="0.3",model_name="m"} 1.0\n'
MEBIBYTE = BUCKET * (2**20 // len(BUCKET) + 1)
TOKENS = b'vllm:generation_tokens_total{engine="0"} 12345.0\n'
RUNNING = b'vllm:num_requests_running{engine="0"} 3.0'


@asynccontextmanager
async def scraper_of(pieces, *, ends=True, patience="60s"):
    async def handle(request):
        if request.path != "/metrics":
            return web.Response(status=404)
        await (response := web.StreamResponse()).prepare(request)
        for piece in pieces:
            await response.write(piece)
            await asyncio.sleep(0)  # so that each piece arrives alone
        if not ends:
            await asyncio.Event().wait()
        return response

    runner = web.ServerRunner(web.Server(handle, handler_cancellation=True))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", port := free_port()).start()
    client = Client(None, f"http://127.0.0.1:{port}", None, connect_seconds=30)
    try:
        yield Scraper(client, policy(f"probes: {{timeout: {patience}}}"))
    finally:
        await client.close()
        await runner.cleanup()


async def test_the_series_are_read_from_a_large_body_in_little_memory():
    async with scraper_of([TOKENS, *[MEBIBYTE] * 40, RUNNING]) as scraper:
        tracemalloc.start()
        try:
            scraped = await scraper.scrape()
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert (scraped.engines, scraped.problem) == (
        {0: EngineMetrics(12345, requests=3, running=3)},
        None,
    )
    assert peak < 10 * 2**20


@pytest.mark.parametrize("size", [1, 7, 4096])
async def test_it_makes_no_difference_where_the_body_is_cut(size):
    body = TOKENS + b"# " + b"x" * 3000 + TOKENS + RUNNING
    async with scraper_of([body[at : at + size] for at in range(0, len(body), size)]) as scraper:
        assert (await scraper.scrape()).engines == {0: EngineMetrics(12345, requests=3, running=3)}


async def test_past_the_limit_the_size_is_blamed_and_no_part_is_believed():
    async with scraper_of([TOKENS, *[MEBIBYTE] * 257]) as scraper:
        scraped = await scraper.scrape()
    assert (scraped.reach, scraped.engines) == (Reach.ANSWERED, {})
    assert scraped.problem == "/metrics is larger than 256 MiB, the most that is read"


async def test_a_server_that_sends_much_and_runs_out_of_time_is_not_silent():
    async with scraper_of([TOKENS, *[MEBIBYTE] * 17], ends=False, patience="3s") as scraper:
        scraped = await scraper.scrape()
    assert (scraped.reach, scraped.engines) == (Reach.ANSWERED, {})
    assert "too large to read within probes.timeout" in scraped.problem
