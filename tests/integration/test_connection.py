"""The search for a script's vLLM, when a look at its processes fails."""

import os
from types import SimpleNamespace

from tests.integration.test_probes import server  # noqa: F401
from tests.timeline import command, policy
from vllm_supervisor.daemon.connection import Connection
from vllm_supervisor.model.observations import ProcessesSampled, ProcessSample, Reach


async def test_an_address_that_has_answered_is_kept(server):  # noqa: F811
    async def stuck():
        return ProcessesSampled((), "a read of /proc hangs")

    port = int(server.client.url.rpartition(":")[2])
    view = SimpleNamespace(logged_port=port, listening_at=None, up_at=None)
    target = SimpleNamespace(policy=policy(), server=view)
    runtime = SimpleNamespace(processes=stuck, reach=lambda found: found, guess=lambda _: None)
    connection = Connection(target, command("./start.sh"), runtime, print, None, None)
    assert (await connection.scrape()).reach is Reach.REFUSED
    await connection.search([ProcessSample(os.getpid(), 1, 0, "this test, which listens there")])
    assert [(await connection.scrape()).reach for _ in range(2)] == [Reach.ANSWERED] * 2
    await connection.close()
