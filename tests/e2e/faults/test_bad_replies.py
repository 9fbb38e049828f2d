"""Endless, huge and garbled replies are cut off, and are no reason to kill."""

import math
import os
import signal
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.e2e.faults.replies import REPLIES, SLOW
from tests.e2e.faults.rig import MIB, MOST_MEMORY, TIGHT, Supervised, peak_memory
from tests.timeline import policy
from vllm_supervisor.model.actions import SendCanary
from vllm_supervisor.model.observations import Reach, Reply
from vllm_supervisor.probes.canary import CanarySender
from vllm_supervisor.probes.http import Client, Scraper

ROOM = 80 * MIB  # what an idle daemon leaves of its bound
PATIENT, HASTY = policy("probes: {timeout: 30s}"), policy("probes: {timeout: 0.3s}")


@pytest.fixture
async def client(server):
    client = Client(None, server.start().url, None, connect_seconds=30)
    yield client
    await client.close()


@contextmanager
def bounded():
    """The limit on CPU time only keeps a parser that runs away from hanging the test."""
    signal.signal(signal.SIGPROF, lambda *_: pytest.fail("the reply keeps the event loop busy"))
    signal.setitimer(signal.ITIMER_PROF, 20)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = peak_memory(os.getpid())
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    grown = peak_memory(os.getpid()) - before
    assert grown < ROOM


def rules_for(reply):
    return HASTY if reply in SLOW else PATIENT


@pytest.mark.parametrize("reply", REPLIES)
async def test_from_metrics(server, client, reply):
    server.garble("/metrics", reply)
    with bounded():
        scraped = await Scraper(client, rules_for(reply)).scrape()
    assert reply in SLOW or scraped.reach is not Reach.SILENT  # cut off by its size, not by time
    assert scraped.engines or 0 < len(scraped.problem) < 1000
    assert all(math.isfinite(engine.tokens) for engine in scraped.engines.values())


@pytest.mark.parametrize("reply", REPLIES)
async def test_from_version_it_does_not_cost_the_metrics(server, client, reply):
    server.garble("/version", reply)
    scraper = Scraper(client, rules_for(reply))
    with bounded():
        for _ in range(10):
            if (scraped := await scraper.scrape()).engines:
                break
    assert (list(scraped.engines), scraped.version) == ([0], None)


@pytest.mark.parametrize("reply", REPLIES)
@pytest.mark.parametrize("route", ["/v1/models", "/v1/completions"])
async def test_to_the_canary_it_is_no_answer(server, client, route, reply):
    server.garble(route, reply)
    rules = rules_for(reply)
    with bounded():
        result = await CanarySender(client, rules).send(SendCanary(0, None, rules.probes.timeout))
    assert result.reply in (Reply.UNANSWERED, Reply.UNAVAILABLE)
    assert reply in SLOW or result.detail != "timed out"
    assert 0 < len(result.detail) < 1000


@pytest.mark.parametrize("route", ["/metrics", "/v1/completions"])
def test_the_daemon_believes_the_other_witness(server, route):
    """The canary's tokens show in the metrics, even if its reply is garbled."""

    def sent(reply):
        return (server / "replied").read_text().split().count(reply)

    (server / "replied").touch()
    with Supervised(server, TIGHT) as daemon:
        daemon.wait_until("serving")
        # Together for longer than the deadlines.
        for reply in ("dripping-body", "not-http", "endless-body", "gzip-bomb", "wide-json"):
            server.garble(route, reply)
            daemon.wait_for(lambda reply=reply: sent(reply) >= 3 or daemon.events("verdict"))
            daemon.has_had(verdicts=0)
        (server / "replies").unlink()
        daemon.cures_a_hang()
        assert daemon.peak_memory() < MOST_MEMORY
