"""Where a restart's time went, with lines as vLLM prints them on a GPU."""

from dataclasses import asdict

import pytest

from tests.timeline import WORKER, World
from vllm_supervisor.report.summary import restart_rows

FOLDER = "/root/.cache/vllm/torch_compile_cache/0123456789"
COLD = "Cache the graph of compile range (1, 8192) for later use"
WARM = f"Directly load AOT compilation from path {FOLDER}/rank_0_0/model"


def starts_with(*cache_lines):
    script = {
        4: ["Initializing a V1 LLM engine (v0.32.0) with config: model='model'"],
        6: ["Starting to load model model..."],
        14: ["Dynamo bytecode transform time: 3.10 s", *cache_lines],
        26: ["Capturing CUDA graphs (decode, FULL): 0%"],
    }

    def plant(server):
        for second, lines in script.items():
            due = iter([lines])
            server.every(second, lambda due=due: [server.say(line) for line in next(due, ())])

    return plant


def restarted(*cache_lines):
    world = World(on_launch=starts_with(COLD)).serving()
    world.on_launch = starts_with(*cache_lines)
    world.server.freeze(WORKER)
    world.verdict()
    return world.serving()


def test_the_steps_add_up_to_the_time_from_the_verdict():
    incident = restarted(WARM).incidents[0]
    steps = incident.restart_seconds
    expected = {
        "stop": 4,
        "wait": 1,
        "launch": 4,
        "engine": 2,
        "load": 8,
        "compile": 12,
        "graphs": 5,
    }
    assert list(steps) == [*expected, "first-request"]
    assert {step: steps[step] for step in expected} == pytest.approx(expected, abs=1.5)
    assert sum(steps.values()) == pytest.approx(incident.ended_at - incident.at, abs=0.5)
    (row,) = restart_rows(asdict(incident))
    assert "load 8 s, compile 12 s" in row[1]
    assert row[1].endswith("; warm compile cache")


@pytest.mark.parametrize(
    ("lines", "cache"),
    [
        ([], None),
        (
            ["Directly load the compiled graph(s) for dynamic shape from the cache, took 6 s"],
            "warm",
        ),
        ([COLD], "lost"),
        (["Cache the graph for dynamic shape for later use"], "lost"),
        (["Cache the graph of shape None for later use"], "lost"),
        ([WARM, f"[eagle_head] saved AOT compiled function to {FOLDER}"], "lost"),
        (
            [f"[backbone] Compiling model again due to a load failure from {FOLDER}", COLD],
            "unusable",
        ),
        (["vLLM's torch.compile cache is disabled."], "off"),
    ],
)
def test_a_cache_that_this_launch_has_filled_should_be_warm(lines, cache):
    incident = restarted(*lines).incidents[0]
    assert incident.compile_cache == cache
    assert ("cold cache" in dict(restart_rows(asdict(incident)))) == (cache not in (None, "warm"))


def test_a_fallback_must_compile_once_and_only_once():
    world = restarted(WARM)
    world.on_launch = starts_with(COLD)
    world.server.hang(1)
    world.verdict()
    world.serving().server.exit(1)
    _, fallback, crash = world.run(1).serving().incidents
    assert fallback.remedies == crash.remedies != ()
    assert (fallback.compile_cache, crash.compile_cache) == ("cold", "lost")


def test_a_launch_that_has_never_served_has_lost_nothing():
    world = World(on_launch=lambda server: server.exit(1))
    world.verdict()
    world.on_launch = starts_with(COLD)
    assert world.serving().incidents[-1].compile_cache == "cold"


def test_a_server_that_comes_back_by_itself_had_no_restart():
    world = World(observing=True).serving()
    world.server.freeze(WORKER)
    world.verdict()
    world.run(5).server.cure()
    assert world.serving().incidents[0].restart_seconds is None
