"""The driver with a stand-in runtime: an error in one action does not wedge the target."""

import asyncio
import signal
from unittest.mock import AsyncMock, MagicMock

import pytest

from tests.timeline import command, policy
from vllm_supervisor.control.target import Target
from vllm_supervisor.daemon.driver import Driver, Tools
from vllm_supervisor.model import observations as seen
from vllm_supervisor.model.states import Ending
from vllm_supervisor.runtimes import base
from vllm_supervisor.system.waiting import wait_until


class Runtime(base.Runtime):
    def __init__(self):
        self.start = AsyncMock(return_value=seen.Launched(100))
        self.stop = AsyncMock(return_value=seen.ServerStopped())
        self.processes = AsyncMock(return_value=seen.ProcessesSampled(()))
        self.host = AsyncMock(return_value=seen.Host())
        self.read_config = AsyncMock(return_value={})


@pytest.mark.parametrize("broken", ["save_incident", "host", "stop"])
async def test_it_relaunches_and_then_stops_although_one_call_raises(broken, tmp_path):
    runtime, store, log = Runtime(), MagicMock(settle=AsyncMock()), MagicMock()
    call = getattr(store if broken == "save_incident" else runtime, broken)
    call.side_effect = [RuntimeError("once"), *[call.return_value] * 20]
    stacks = MagicMock(sample=AsyncMock(return_value=seen.StacksSampled({})))
    gpus = MagicMock(sample=AsyncMock(return_value=seen.GpusSampled(())))
    tools = Tools(
        stacks, gpus, store, MagicMock(), MagicMock(), log, asyncio.get_running_loop().time
    )
    target = Target("t", policy(), command(f"vllm serve m --uds {tmp_path}/s").launch)
    driver = Driver(target, runtime, tools, None, ())
    running = asyncio.create_task(driver.run(lambda: None))

    assert await wait_until(lambda: runtime.processes.called, 20)
    driver.feed(seen.Exited(1))
    assert await wait_until(lambda: runtime.start.call_count == 2, 20)
    driver.feed(seen.StopRequested(signal.SIGTERM))

    assert await asyncio.wait_for(running, 20) is Ending.REQUESTED
    assert log.bind().exception.call_count == 1
