"""The core with a server that an earlier supervisor has left, and with a stop under traffic."""

import json
import math
import signal
from dataclasses import replace

import pytest

from tests.timeline import API, ENGINE, WORKER, World, command
from tests.unit.test_containers import prefixed
from vllm_supervisor.model import actions as do
from vllm_supervisor.model import observations as seen
from vllm_supervisor.offline.replay import replay

UP = (prefixed("Starting to load model m"), "INFO:     Application startup complete.")
OOM = prefixed("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2 GiB", "ERROR")
TOKENS = prefixed(
    "Engine 000: Avg prompt throughput: 9.0 tokens/s, Avg generation throughput: 50.0 tokens/s",
    name="APIServer",
    pid=API,
)
OLD = command("vllm serve model -tp 2 --max-num-seqs 4").launch


class Adopted(World):
    def __init__(self, *missed, launch=None, is_up=True, is_kept=False, exactly=None, **options):
        super().__init__(**options)
        given = launch or self.target.launch
        self.feed(
            seen.Discovered(
                given, given, is_outdated=bool(launch), is_kept=is_kept, exactly=exactly
            )
        )
        self.run(0.5)
        if is_up:
            self.server.up_at, self.server.engines[0].metrics = 0, seen.EngineMetrics(500)
            self.feed(seen.EarlierOutput((*UP, *missed), missed=len(missed)))

    def _result(self, action, age):
        as_start = do.StartServer(action.launch) if isinstance(action, do.AttachServer) else action
        return super()._result(as_start, age)


def test_a_server_that_has_died_unsupervised_is_diagnosed_from_what_was_missed():
    world = Adopted(OOM)
    world.server.exit(1)
    [incident] = world.incidents
    assert (incident.cause, incident.stage) == ("gpu-oom", "serving")
    assert (
        replay(world.recordings[0].recording, world.target.policy).incident.cause == incident.cause
    )


def test_an_error_that_was_missed_names_the_hang_that_followed():
    world = Adopted(OOM, TOKENS)
    world.server.stall()
    assert world.verdict()[0].cause == "gpu-oom"


def test_an_error_that_the_server_has_outlived_names_nothing():
    world = Adopted(OOM, TOKENS, TOKENS)
    world.server.freeze(WORKER + 1)
    assert world.verdict()[0].cause == "silent-rank"


def test_missed_lines_are_no_reason_to_doubt_a_server_that_answers():
    shm = prefixed("No available shared memory broadcast block found in 60 seconds.", pid=ENGINE)
    world = Adopted(OOM, shm, shm, shm).serving().run(120)
    assert (world.incidents, world.states) == ([], ["starting", "warming", "serving"])


def test_a_client_s_text_among_missed_lines_is_neither_a_cause_nor_recorded():
    line = "(APIServer pid=100) ERROR 01-01 00:00:00 [serving.py:1] private: CUDA out of memory."
    world = Adopted(line)
    world.server.exit(1)
    assert world.incidents[0].cause != "gpu-oom"
    assert "private" not in json.dumps(world.recordings[0].recording.entries, default=vars)


def test_a_hang_after_adoption_is_found_as_quickly():
    def seconds_to_verdict(world):
        world.serving().run(60).server.hang(1)
        incident, seconds = world.verdict()
        assert incident.ranks == (1,)
        return seconds

    assert seconds_to_verdict(Adopted()) == pytest.approx(seconds_to_verdict(World()), abs=2)


def served_history():
    return World().serving().target.history


def test_a_busy_server_without_metrics_keeps_the_deadlines_of_one_that_serves():
    flags = "-tp 2 --disable-log-stats"
    world = Adopted(flags=flags, history=World(flags).serving().target.history)
    world.server.engines[0].requests = 9
    assert not world.run(300).incidents


def test_after_an_upgrade_a_server_that_was_ready_is_so_as_soon_as_it_responds():
    world = Adopted(was_ready=True, history=served_history())
    world.server.engines[0].requests = 9
    assert world.run(1.5).status.ready


@pytest.mark.parametrize("was_ready", [True, False])
@pytest.mark.parametrize("has_served", [True, False])
@pytest.mark.parametrize("seconds", [0, 1, 10])
def test_a_hang_soon_after_an_adoption_replays_the_same(was_ready, has_served, seconds):
    world = Adopted(was_ready=was_ready, history=served_history() if has_served else None)
    world.server.engines[0].requests = 1
    world.run(seconds).server.hang(1)
    incident, _ = world.verdict()
    recording = world.run(1).recordings[0].recording
    replayed = replay(recording, world.target.policy)
    assert (replayed.suspect_at, replayed.incident.at) == (recording.set_up.suspect_at, incident.at)


def test_sigterm_just_after_an_adoption_drains_too():
    world = Adopted(history=served_history())
    world.server.engines[0].requests = 9
    world.feed(seen.StopRequested(signal.SIGTERM))
    assert world.until(lambda: world.count(do.StopServer)) == 8


def test_deaths_after_hours_without_a_supervisor_blame_no_request():
    history = None
    for _ in range(2):
        first = World(history=history).serving()
        history = replace(first.target.history, first_token_at=first.now - 7200)
        second = Adopted(OOM, history=history)
        second.server.exit(1)
        history = second.target.history
    assert (len(history.crashes), second.status.warnings) == (2, ())


def test_a_start_that_has_printed_more_than_is_kept_can_still_hang():
    world = Adopted(is_up=False)
    world.server.up_at = math.inf
    world.feed(seen.EarlierOutput(UP[:1], has_gap=True))
    assert world.verdict()[0].cause == "startup-stall"


def test_a_secret_that_only_the_adopted_server_has_is_masked():
    world = Adopted(exactly=command("vllm serve model", {"HF_TOKEN": "rotated-since"}).launch)
    world.server.say("RuntimeError: the store refused rotated-since", level="ERROR")
    world.server.exit(1)
    assert "the store refused ***" in world.incidents[0].reason


def test_a_changed_command_replaces_the_server_after_its_requests():
    world = Adopted(launch=OLD)
    world.server.engines[0].requests = 3
    assert "the command has changed; draining" in world.run(60).status.reason
    world.server.engines[0].requests = 0
    world.serving()
    assert world.launches == [OLD, command("vllm serve model -tp 2").launch]
    assert not world.incidents


def test_one_that_is_still_loading_is_replaced_at_once():
    world = Adopted(launch=OLD, is_up=False)
    assert world.until(lambda: world.count(do.StopServer)) < 3


def test_after_an_upgrade_a_changed_command_waits_for_the_next_restart():
    world = Adopted(launch=OLD, is_kept=True).serving().run(600)
    assert world.launches == [OLD]
    world.server.exit(1)
    assert world.serving().launches[1] == command("vllm serve model -tp 2").launch


def stopped_under_traffic(number=signal.SIGTERM):
    world = World().serving()
    world.server.engines[0].requests = 2
    world.run(5).feed(seen.StopRequested(number))
    return world


def test_sigterm_lets_requests_finish_first():
    world = stopped_under_traffic().run(4)
    assert (world.status.ready, world.count(do.StopServer)) == (False, 0)
    world.server.engines[0].requests = 0
    assert world.until(lambda: world.count(do.StopServer)) <= 3
    assert (world.run(10).finished, world.incidents) == ("stopped", [])


def test_requests_that_outlast_the_grace_are_cut_off():
    world = stopped_under_traffic()
    assert world.until(lambda: world.count(do.StopServer)) == 8
    assert world.run(10).stops == [do.StopServer(signal.SIGTERM, 3)]


def test_ctrl_c_and_a_second_signal_do_not_wait():
    assert stopped_under_traffic(signal.SIGINT).count(do.StopServer) == 1
    world = stopped_under_traffic()
    world.feed(seen.StopRequested(signal.SIGTERM))
    assert world.run(1).stops == [do.StopServer(signal.SIGKILL, 0)]


def test_a_server_that_ends_during_the_drain_is_no_incident():
    world = stopped_under_traffic()
    world.server.exit(0)
    assert (world.run(10).finished, world.incidents) == ("stopped", [])
