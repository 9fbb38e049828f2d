"""A rank that waits for its GPU must not seem to work, and one that compiles must."""

import asyncio
from collections import Counter
from statistics import mean

import pytest

from tests.e2e.real_gpu.workers import PATIENCE, POLICY, watch, worker
from vllm_supervisor.detect.stacks import Activity, position_of
from vllm_supervisor.probes.plugin.asking import Plugins
from vllm_supervisor.probes.plugin.folder import place

WAYS = {
    "cuda.synchronize": Activity.DEVICE_WAIT,
    "accelerator.synchronize": Activity.DEVICE_WAIT,
    "cuda.Stream": Activity.DEVICE_WAIT,
    "cuda.Event": Activity.DEVICE_WAIT,
    # These have no Python frame, so only their caller's name can show the wait.
    "torch.Event": Activity.ELSEWHERE,
    "blocking-torch.Event": Activity.ELSEWHERE,
    "item": Activity.ELSEWHERE,
    "tolist": Activity.ELSEWHERE,
    "cpu": Activity.ELSEWHERE,
    # A launch blocks once the queue is full.
    "launch": Activity.ELSEWHERE,
    "compiled-launch": Activity.ELSEWHERE,
}


@pytest.mark.parametrize("way", WAYS)
async def test_a_wait_has_one_stack_for_py_spy_and_our_plugin_and_shows_no_work(way, tmp_path):
    assert place(tmp_path, {})
    with worker("wait", way, env={"PYTHONPATH": str(tmp_path)}) as process:
        if way == "compiled-launch":
            await until_compile_workers_have_started(process.pid)
        _, *looks = await watch(process.pid, 4)  # the first covers the way into the wait
        from_plugin = await ask(Plugins(tmp_path), process.pid)
    print(way, looks[0].position, f"{mean(look.cores for look in looks):.2f} cores")
    (position,) = {look.position for look in looks}
    assert position
    assert position.activity is WAYS[way]
    assert not [sign for look in looks for sign in look.signs]
    assert (from_plugin.activity, from_plugin.frame) == (position.activity, position.frame)


async def test_a_kernel_of_a_minute_never_shows_work_and_ends_well_though_it_is_watched(tmp_path):
    assert place(tmp_path, {})
    plugins, looks = Plugins(tmp_path), []
    with worker("wait", "cuda.synchronize", env={"PYTHONPATH": str(tmp_path)}) as process:
        await watch(process.pid, 1)
        for _ in range(20):
            looks += await watch(process.pid, 1, may_pause=True)
            assert (await ask(plugins, process.pid)).activity is Activity.DEVICE_WAIT
        assert process.wait(PATIENCE) == 0
    assert len({look.position for look in looks}) == 1
    assert not [sign for look in looks for sign in look.signs]


async def until_compile_workers_have_started(pid):
    """A first compile starts them and does not wait. Their imports are work, but must end."""
    async with asyncio.timeout(45):  # while the kernel still runs
        while signs := (await watch(pid, 1))[0].signs:
            print(signs)


async def ask(plugins, pid):
    async with asyncio.timeout(POLICY.probes.timeout):
        threads = await plugins.ask(pid, plugins.socket_of(pid), may_signal=True)
    return position_of(threads, POLICY.frames)


async def test_a_compile_shows_as_work(tmp_path):
    caches = dict.fromkeys(("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"), str(tmp_path))
    with worker("compile_for_ever", env=caches) as process:
        looks = await watch(process.pid, 10, may_pause=True)
    print(Counter(look.position and look.position.place for look in looks))
    by_stack = [bool(look.position) and look.position.activity is Activity.WORK for look in looks]
    assert sum(by_stack) > len(looks) / 2
    assert any(look.signs for look in looks)
