"""A rank that waits for its GPU must not seem to work, and one that compiles must."""

from collections import Counter
from statistics import mean

import pytest

from tests.e2e.real_gpu.workers import watch, worker
from vllm_supervisor.detect.stacks import Activity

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
async def test_a_wait_has_one_stack_that_is_read_without_a_pause_and_shows_no_work(way):
    with worker("wait", way) as process:
        _, *looks = await watch(process.pid, 5)  # the first covers the way into the wait
    print(way, looks[0].position, f"{mean(look.cores for look in looks):.2f} cores")
    (position,) = {look.position for look in looks}
    assert position
    assert position.activity is WAYS[way]
    assert not [sign for look in looks for sign in look.signs]


async def test_a_compile_shows_as_work(tmp_path):
    caches = dict.fromkeys(("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"), str(tmp_path))
    with worker("compile_for_ever", env=caches) as process:
        looks = await watch(process.pid, 10, may_pause=True)
    print(Counter(look.position and look.position.place for look in looks))
    by_stack = [bool(look.position) and look.position.activity is Activity.WORK for look in looks]
    assert sum(by_stack) > len(looks) / 2
    assert any(look.signs for look in looks)
