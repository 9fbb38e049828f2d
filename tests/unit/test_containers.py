"""The core with a server that is not its child."""

import json
from dataclasses import replace

import pytest

from tests.timeline import API, LAUNCH, SETTINGS, WORKER, Attached
from vllm_supervisor.model import actions as do
from vllm_supervisor.model import observations as seen
from vllm_supervisor.store.recordings import encode

NO_ROOM = "RuntimeError: Insufficient space in /dev/shm"


def crashing(message, unless=lambda launch: False):
    def plant(server):
        if not unless(server.launch):
            server.say(message, WORKER, "ERROR")
            server.exit(1)

    return plant


def prefixed(text, level="INFO", name="Worker_TP1", pid=WORKER + 1):
    return f"({name} pid={pid}) {level} 01-01 00:00:00 [file.py:1] {text}"


def test_a_past_log_gives_the_phase_and_none_of_its_old_errors_or_prompts():
    world = Attached()
    start = [prefixed("Starting to load model m"), prefixed("CUDA out of memory.", "ERROR")]
    later = ["INFO:     Application startup complete.", prefixed("a client's private words")]
    world.feed(seen.EarlierOutput((*start, *later)))
    assert world.status.phase == "load"
    world.server.up_at = 0
    world.serving().server.freeze(WORKER)
    assert world.verdict()[0].cause == "silent-rank"
    recorded = json.dumps(world.recordings[0].recording.entries, default=vars)
    assert "private words" not in recorded
    assert "sesame" not in recorded
    assert encode(world.recordings[0].recording, str)


@pytest.mark.parametrize(
    "past",
    [
        seen.EarlierOutput(('INFO:     10.0.0.1:1 - "GET /metrics HTTP/1.1" 200 OK',)),
        seen.EarlierOutput((), came_up=True),
    ],
    ids=["rotated", "unreadable"],
)
def test_a_server_out_of_reach_is_left_alone_even_if_its_start_is_not_in_the_log(past):
    world = Attached()
    world.server.reach = seen.Reach.REFUSED
    world.feed(past)
    assert not world.run(1200).incidents


def test_no_deadline_runs_while_the_container_is_paused():
    world = Attached().serving()
    world.feed(seen.Suspended("paused"))
    world.server.freeze(API)
    assert world.run(3600).status.state == "held"
    world.server.cure()
    world.feed(seen.Suspended(None))
    assert world.run(60).status.ready
    assert not world.incidents


def test_a_restart_by_docker_takes_the_place_of_ours():
    world = Attached(rules="recovery: {backoff: {first: 1m}}").serving()
    world.server.exit(1)
    world.run(10).find(LAUNCH).serving().run(120)
    assert (world.status.restarts, len(world.launches)) == (1, 2)
    assert world.incidents[0].outcome == "recovered"


def test_a_remedy_that_never_reached_the_container_is_not_blamed():
    first = Attached(on_launch=crashing(NO_ROOM))
    assert first.status.remedies == ("larger-shm",)
    second = Attached(history=first.target.history)
    assert second.status.remedies == ()
    crashing(NO_ROOM)(second.server)
    assert second.status.remedies == ("larger-shm",)


@pytest.mark.parametrize(
    ("settings", "rules", "expected"),
    [
        (SETTINGS, "default", ["larger-shm", "no-nccl-shm"]),
        (SETTINGS, "allow: [host-ipc]", ["larger-shm", "host-ipc", "no-nccl-shm"]),
        (SETTINGS | {"shm_size": str(2**36)}, "default", ["no-nccl-shm"]),
        ({"image": "sha256:new", "ipc": "host"}, "allow: [host-ipc]", ["no-nccl-shm"]),
    ],
)
def test_the_ladder_for_dev_shm_skips_what_would_change_nothing(settings, rules, expected):
    world = Attached(replace(LAUNCH, container=settings), rules=rules, on_launch=crashing(NO_ROOM))
    world.until(lambda: world.status.state == "failed")
    assert [i.remedies[0] for i in world.incidents if len(i.remedies) == 1] == expected
    assert world.run(10).stops[-1].leave_as == world.target.launch


@pytest.mark.parametrize(("served_for", "image"), [(60, "sha256:old"), (25 * 3600, "sha256:new")])
def test_only_an_image_that_is_still_new_is_rolled_back(served_for, image):
    old = replace(LAUNCH, container=SETTINGS | {"image": "sha256:old"})
    world = Attached(old, rules="allow: [roll-back-image]").serving()
    world.feed(seen.StoppedExternally("removed"))
    world.find(LAUNCH, is_new=True).serving()
    world.now += served_for
    world.on_launch = crashing("KeyError: 'x'", unless=lambda launch: launch == old)
    world.on_launch(world.server)
    world.until(lambda: world.status.state in ("serving", "failed"))
    assert world.launches[-1].container["image"] == image


def test_a_stop_leaves_the_server_but_sees_a_restart_through():
    calm = Attached().serving()
    calm.feed(seen.StopRequested(15))
    assert (calm.run(1).finished, calm.count(do.StopServer)) == ("stopped", 0)

    troubled = Attached(rules="recovery: {backoff: {first: 1m}}").serving()
    troubled.server.exit(1)
    troubled.feed(seen.StopRequested(15))
    assert (troubled.run(10).finished, len(troubled.launches)) == ("stopped", 2)


def test_reset_restarts_only_a_server_that_has_remedies():
    world = Attached().serving()
    world.feed(seen.ResetRequested())
    assert len(world.run(60).launches) == 1

    crashing(NO_ROOM)(world.server)
    assert world.serving().status.remedies == ("larger-shm",)
    world.feed(seen.ResetRequested())
    status = world.run(1).serving().status
    assert (status.remedies, status.restarts, status.restarts_left) == ((), 2, 8)
    assert world.launches[-1] == LAUNCH


def test_reset_does_not_start_what_the_operator_has_stopped():
    world = Attached().serving()
    world.feed(seen.StoppedExternally("stopped"))
    world.server = None
    world.feed(seen.ResetRequested())
    world.run(1).feed(seen.ServerStopped())
    assert (world.count(do.RestoreOriginal), world.count(do.StartServer)) == (1, 0)
    assert world.run(3600).status.state == "stopped"
