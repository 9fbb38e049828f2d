"""The NVML probe against a real driver. Nothing else may use the GPUs meanwhile."""

import asyncio
import os
import subprocess
import time

import psutil
import pytest

from tests.e2e.real_gpu.workers import PATIENCE, POLICY, worker
from vllm_supervisor.probes.host import GpuReader, wait_for_gpu_memory

MIB = 2**20


async def read():
    sample = await GpuReader().sample(PATIENCE)
    assert sample.gpus, sample.problem
    return sample.gpus


async def used():
    return sum(gpu.used_bytes for gpu in await read())


async def until(condition):
    async with asyncio.timeout(PATIENCE):
        while not any(map(condition, await read())):  # noqa: ASYNC110 - NVML has no events for it
            await asyncio.sleep(0.1)


def nvidia_smi(field):
    argv = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader,nounits"]
    return subprocess.check_output(argv, text=True).splitlines()


async def test_names_and_memory_are_those_that_nvidia_smi_shows():
    gpus = await read()
    print(gpus, "driver", nvidia_smi("driver_version"))
    assert [gpu.name for gpu in gpus] == nvidia_smi("name")
    for field, ours in (("total", "total_bytes"), ("used", "used_bytes")):
        theirs = list(map(int, nvidia_smi(f"memory.{field}")))
        assert [getattr(gpu, ours) / MIB for gpu in gpus] == pytest.approx(theirs, abs=8)


async def test_a_process_that_holds_memory_is_listed():
    """In a container, this needs the host's process namespace."""
    before = await used()
    with worker("hold", 1024 * MIB) as process:
        assert await used() >= before + 1024 * MIB
        await until(lambda gpu: process.pid in gpu.pids and gpu.utilization == 0)


async def test_a_kernel_that_does_nothing_shows_as_full_use():
    with worker("wait", "cuda.synchronize"):
        await until(lambda gpu: gpu.utilization == 100)


@pytest.mark.parametrize("pid_is_known", [True, False], ids=["on-the-host", "in-a-container"])
async def test_the_wait_after_a_kill_ends_with_the_memory_free(pid_is_known):
    before, most = await used(), min(gpu.total_bytes for gpu in await read()) * 8 // 10
    with worker("hold", most) as process:
        began = time.monotonic()
        process.kill()
        process.wait()  # as the runtimes do
        ended = time.monotonic()
        pids = {process.pid if pid_is_known else -1}
        await wait_for_gpu_memory(GpuReader(), pids, POLICY.stop.release_timeout)
        waited = time.monotonic() - ended
        assert await used() == pytest.approx(before, abs=64 * MIB)
    print(f"{most >> 30} GiB: the process ended in {ended - began:.1f} s, the wait {waited:.1f} s")
    assert waited < POLICY.stop.release_timeout


async def test_readings_leave_no_device_open_and_no_memory_behind():
    """An open device would block an operator's reset of the GPU."""
    ourselves = psutil.Process()
    await read()
    before = ourselves.memory_info().rss
    for _ in range(100):
        await read()
    folder = f"/proc/{ourselves.pid}/fd"
    with os.scandir(folder) as entries:
        files = [os.readlink(entry) for entry in entries]  # noqa: PTH115
    assert not [name for name in files if name.startswith("/dev/nvidia")]
    assert ourselves.memory_info().rss - before < 2 * MIB
