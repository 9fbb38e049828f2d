"""The longest silences in the logs of healthy servers on GPUs. None may end in a kill.

Their lengths are from public logs. What the processes show meanwhile follows from vLLM's source.
"""

from dataclasses import replace
from itertools import count, product

import pytest

from tests.timeline import (
    API,
    COLLECTIVE,
    DEVICE_WAIT,
    IDLE,
    SHM_WARNING,
    WORKER,
    World,
    stack,
)

GIB = 2**30
RANKS = (WORKER, WORKER + 1)
SIGHT = ["stacks", "no stacks", "no processes"]


def both_at(server, *frames):
    server.stacks |= dict.fromkeys(RANKS, stack(*frames))


def shard(server):
    """The last shard has been unmapped, and this one is in the page cache already."""
    for size in (6 * GIB, GIB):
        for pid in RANKS:
            server.processes[pid] = replace(server.processes[pid], resident_bytes=size)
        server.world.run(4)
    both_at(server, "vllm/model_loader/weight_utils.py:default_weight_loader")
    for pid in RANKS:
        server.keep_using(pid, resident_bytes=5 * GIB // 357, cpu_seconds=1)


def download(counter):
    def plant(server):
        server.stacks[WORKER] = stack(
            "/lib/threading.py:wait", "_snapshot_download.py:snapshot_download"
        )
        server.stacks[WORKER + 1] = stack("/lib/filelock/_api.py:acquire")
        server.keep_using(WORKER, **{counter: 20 * 2**20})

    return plant


def kernel_build(server):
    server.stacks[WORKER] = stack(
        "/lib/subprocess.py:wait", "/lib/flashinfer/jit/cpp_ext.py:run_ninja"
    )
    server.stacks[WORKER + 1] = stack("/lib/filelock/_api.py:acquire")
    server.compile(0)


def deep_gemm(server):
    server.hang(0, stack("vllm/utils/deep_gemm.py:fp8_gemm_nt"), peers_at=COLLECTIVE)
    server.add(900, WORKER, "/usr/local/cuda/bin/nvcc kernel.cu")
    server.keep_using(900, cpu_seconds=1)


def in_process(*frames):
    return lambda server: both_at(server, *frames)


def imports(server):
    """From a network file system, which gives a small file each second."""
    modules = count()
    server.keep_using(API, read_bytes=20_000)
    server.every(5, lambda: server.stacks.update({API: stack(f"m{next(modules)}.py:<module>")}))


STARTS = {
    "a shard on unified memory": (357, "Loading safetensors checkpoint shards:   0%", shard),
    "a download": (699, "Starting to load model", download("written_bytes")),
    "a download to tmpfs or FUSE": (699, "Starting to load model", download("output_bytes")),
    "all weights": (1228, "Starting to load model", download("written_bytes")),
    "the warm-up run, in FlashInfer": (270, "torch.compile took 30 s in total", kernel_build),
    "the warm-up run, in DeepGEMM": (270, "torch.compile took 30 s in total", deep_gemm),
    "the warm-up run, in Triton": (
        270,
        "torch.compile took 30 s in total",
        in_process("/lib/triton/compiler/compiler.py:compile"),
    ),
    "compiling": (
        395,
        "Dynamo bytecode transform time: 9 s",
        in_process("/lib/torch/_inductor/compile_fx.py:compile_fx"),
    ),
    "loading the compile cache": (
        395,
        "Using cache directory: /c/torch_compile_cache/a for vLLM's torch.compile",
        in_process("/lib/torch/_inductor/standalone_compile.py:load"),
    ),
    "loading an ahead-of-time artifact": (
        395,
        "Model loading took 30 GiB",
        in_process("/lib/torch/_dynamo/aot_compile.py:deserialize"),
    ),
    "FlashInfer's warm-up": (401, "Warming up FlashInfer attention.", kernel_build),
    "FlashInfer's downloads": (
        401,
        "Warming up FlashInfer attention.",
        in_process("/lib/flashinfer/jit/cubin_loader.py:download_file"),
    ),
    "launching on a cluster": (472, "vLLM API server version 0.19.0", imports),
}


def look(server, sight):
    server.ptrace, server.hidden = sight == "stacks", sight == "no processes"


# Where no process can be seen, silences differ only in their last line and their length.
LONGEST_AFTER = {STARTS[name][1]: name for name in sorted(STARTS, key=lambda name: STARTS[name][0])}


@pytest.mark.parametrize(
    ("silence", "sight"),
    [*product(STARTS, SIGHT[:2]), *product(LONGEST_AFTER.values(), SIGHT[2:])],
)
def test_a_silent_start(silence, sight):
    seconds, last_line, plant = STARTS[silence]
    world = World(on_launch=lambda server: look(server, sight)).run(2)
    server = world.server
    server.up_at = float("inf")
    server.say(last_line, WORKER)
    plant(server)
    server.every(60, lambda: server.say(SHM_WARNING))
    world.run(seconds).server.cure()
    server.up_at = world.now + 10
    assert not world.serving().incidents


def serving(sight, flags="-tp 2"):
    world = World(flags, on_launch=lambda server: look(server, sight)).serving()
    world.server.engines[0].requests = 1
    return world.run(10)


def one_step(world, seconds):
    server = world.server
    server.hang(0, DEVICE_WAIT, peers_at=IDLE)
    for _ in range(seconds // 60):
        world.run(60).server.say(SHM_WARNING)
    world.run(seconds % 60).server.cure()
    world.run(0.5)


@pytest.mark.parametrize("sight", SIGHT)
@pytest.mark.parametrize("after_an_abort", [False, True])
def test_a_prefill_of_400_000_tokens(sight, after_an_abort):
    world = serving(sight)
    engine = world.server.engines[0]
    engine.prefilling = True
    if after_an_abort:
        world.run(100)
        engine.metrics = replace(engine.metrics, cache_usage=0)
    assert not world.run(120 * 3).incidents
    assert "suspect" not in world.states


@pytest.mark.parametrize("sight", SIGHT)
def test_steps_that_grow_to_116_seconds(sight):
    world = serving(sight)
    for seconds in (15, 30, 60, 90, 116, 116, 116):
        one_step(world, seconds)
    assert not world.incidents


@pytest.mark.parametrize(
    ("flags", "sight"),
    [
        *product(["--cpu-offload-gb 40"], SIGHT),
        # The other flags only have to be recognised as an offload.
        ("--kv-offloading-size 500", "stacks"),
        ("""--kv-transfer-config '{"kv_connector": "OffloadingConnector"}'""", "stacks"),
        ("--kv-transfer-config.kv_connector OffloadingConnector", "stacks"),
    ],
)
def test_a_cpu_offload_whose_every_step_takes_116_seconds(flags, sight):
    world = serving(sight, f"-tp 2 {flags}")
    for _ in range(3):
        one_step(world, 116)
    assert not world.incidents


def test_an_offload_of_nothing_lengthens_no_deadline():
    world = serving("stacks", "-tp 2 --cpu-offload-gb 0")
    world.server.stall()
    assert world.verdict()[1] <= 120
