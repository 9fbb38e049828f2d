"""A client's request kills the server, and the client tries again."""

import json
from dataclasses import asdict

import pytest

from tests.step_dumps import crash, new, running
from tests.timeline import World
from vllm_supervisor.model import observations as seen
from vllm_supervisor.report.http import public_status


def warning(world):
    return next((each.summary for each in world.status.warnings), "")


def crashes(*steps, after=120):
    world = World()
    for requests in steps:
        crash(world.serving().run(after).server, *requests)
        assert len(world.incidents[-1].requests) == len(requests)
    return world


def test_a_client_that_kills_it_20_times_and_stops_leaves_it_serving_as_given():
    world = World()
    for number in range(20):
        crash(world.serving().run(3).server, new(f"cmpl-{number}", 77, temperature=0.5))
        assert bool(warning(world)) == (number > 0)
    assert any(incident.remedies for incident in world.incidents)
    assert world.serving().run(60).status.remedies == ()
    assert world.launches[-1] == world.launches[0]
    assert [each.event for each in world.announced].count("warning") == 1
    assert warning(world)
    assert not warning(world.run(3600))


def test_the_second_crash_says_what_to_block_and_keeps_ids_to_the_incident():
    world = crashes(
        [new("bystander", 12), new("secret-id", 77, temperature=0.5, seed=1), running("old")],
        [new("secret-id", 77, temperature=0.5, seed=2), new("other", 300)],
    )
    assert "a prompt of 77 tokens (temperature=0.5, max_tokens=16). Block" in warning(world)
    assert world.incidents[1].advice[0] == warning(world)
    assert warning(world.serving())
    public = public_status(world.status, world.target)
    assert [each.id for each in public.warnings] == ["deadly-request"]
    assert "77" not in public.warnings[0].summary
    assert "secret-id" not in json.dumps([asdict(world.status), asdict(world.target.history)])


def test_an_unusual_setting_is_a_shape_too():
    world = crashes([new("a", 10, prompt_logprobs=1)], [new("b", 20, prompt_logprobs=5)])
    assert "a request that sets prompt_logprobs" in warning(world)


def test_an_error_that_surfaces_a_step_late_still_shows_the_length():
    assert "77 tokens" in warning(crashes([new("a", 77)], [running("b", 77)]))


def test_crashes_just_after_readiness_are_enough_without_a_list():
    assert "as when a client retries" in warning(crashes([], [], after=3))


@pytest.mark.parametrize(
    "steps",
    [
        [[new("a", 10, temperature=0.5)], [new("b", 20, temperature=0.5)]],
        [[running("a", 50), running("b", 60)], [running("c", 50), running("d", 70)]],
        [[new(f"r{n}", 100 + n) for n in range(12)]] * 2,
        [[new("a", 77)], [], [new("b", 77)]],
    ],
    ids=["everyday-setting", "decoding", "crowd", "not-in-a-row"],
)
def test_what_busy_servers_share_by_chance_raises_no_warning(steps):
    assert not warning(crashes(*steps))


def test_a_server_that_somebody_kills_twice_raises_no_warning():
    world = World()
    for _ in range(2):
        world.serving().server.exit(-9)
    assert (len(world.incidents), warning(world)) == (2, "")


def test_reset_clears_the_warning():
    world = crashes([new("a")], [new("b")]).serving()
    world.feed(seen.ResetRequested())
    assert not warning(world.run(2))
