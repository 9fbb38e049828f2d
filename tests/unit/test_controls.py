"""What an operator can ask for: hold, resume, restart and reset."""

import pytest

from tests.timeline import LAUNCH, WORKER, Attached, World
from vllm_supervisor.control.phases import Draining
from vllm_supervisor.control.requests import plan, refusal
from vllm_supervisor.model import actions as do
from vllm_supervisor.model import observations as seen
from vllm_supervisor.offline.replay import replay

HOLD = seen.HoldRequested(600, "root", "with a debugger")


def held(world=None):
    world = world or World().serving()
    world.feed(HOLD)
    return world


def test_a_held_server_is_ready_while_it_answers_and_is_never_touched():
    world = held().run(60)
    assert (world.status.state, world.status.ready) == ("held", True)
    world.server.freeze(WORKER + 1)
    status = world.run(500).status
    assert (status.state, status.ready) == ("held", False)
    assert status.reason == "suspect: rank 1 (pid 301) is stopped"
    assert (world.incidents, world.count(do.StopServer)) == ([], 0)


def test_a_hold_runs_out_and_the_hang_is_then_dealt_with():
    world = held()
    world.server.freeze(WORKER + 1)
    incident, seconds = world.verdict()
    assert (incident.cause, 600 < seconds < 610) == ("silent-rank", True)
    assert world.serving().status.state == "serving"


def test_a_rank_that_is_let_go_just_before_resume_costs_neither_the_server_nor_later_speed():
    world = held()
    world.server.freeze(WORKER + 1)
    world.run(300.5).server.cure()
    world.feed(seen.ResumeRequested())
    world.feed(seen.Tick())
    assert not world.run(120).incidents
    assert "serving" not in world.target.history.cleared_stalls


def test_a_start_that_was_stopped_in_a_hold_gets_its_whole_deadline_afterwards():
    world = held(World(on_launch=lambda server: setattr(server, "up_at", 1450)).run(5))
    world.run(400).feed(seen.ResumeRequested())
    assert not world.serving().incidents


def test_a_server_that_still_hangs_after_a_hold_is_never_ready_and_its_outage_counts_whole():
    world = held()
    world.server.stall()
    world.run(300).feed(seen.ResumeRequested())
    incident, seconds = world.verdict()
    assert (world.states[-3:], 100 < seconds < 120) == (["serving", "suspect", "recovering"], True)
    assert world.states.count("serving") == 1
    assert incident.at - incident.outage_began_at > 380


def test_a_hold_between_the_verdict_and_the_stop_keeps_the_server_for_the_operator():
    world = World().serving()
    world.feed(seen.Exited(1))
    assert not held(world).run(500).count(do.StopServer)
    assert len(world.serving().launches) == 2


def test_a_container_that_is_down_and_held_waits_for_the_operator_under_a_new_supervisor():
    history = held(Attached().serving()).target.history
    world = World(history=history, attached=True, stays_alive=True)
    world.feed(seen.Discovered(LAUNCH, None))
    assert not world.run(100).launches
    assert refusal(world.target, seen.RestartRequested()) is None
    assert restart(world).serving().launches == [LAUNCH]


def test_a_server_that_ends_in_a_hold_is_left_as_it_is_and_its_recording_replays():
    world = held()
    world.server.exit(1)
    status = world.run(500).status
    assert (status.state, status.ready, status.pid) == ("held", False, None)
    assert (world.count(do.StopServer), len(world.launches)) == (0, 1)
    world.feed(seen.ResumeRequested())
    (incident,) = world.serving().incidents
    assert ("exited with code 1" in incident.reason, incident.outage_seconds > 500) == (True, True)
    replayed = replay(world.recordings[0].recording, world.target.policy).incident
    assert (replayed.at, replayed.reason) == (incident.at, incident.reason)


def test_a_hold_keeps_a_relaunch_back():
    world = World().serving()
    world.server.exit(1)
    assert len(held(world).run(500).launches) == 1
    assert len(world.serving().launches) == 2


def test_a_hold_outlives_the_supervisor_and_a_changed_launch():
    world = World("-tp 4", history=held().target.history).serving()
    world.server.freeze(WORKER)
    assert (world.run(400).status.hold.note, world.incidents) == ("with a debugger", [])


def test_a_container_that_docker_brings_back_in_a_hold_is_only_followed():
    world = held(Attached().serving())
    world.server.exit(1)
    world.run(5).feed(seen.Discovered(LAUNCH, None))
    assert world.find(LAUNCH).serving().status.state == "held"
    assert (world.count(do.StartServer), world.count(do.StopServer)) == (0, 0)


def busy(**options):
    world = World(**options).serving()
    world.server.engines[0].requests = 3
    return world.run(4)


def restart(world, drain=None):
    world.feed(seen.RestartRequested(drain))
    world.feed(seen.Tick())
    return world


def until_stop(world):
    return world.until(lambda: world.count(do.StopServer))


def test_restart_turns_unready_at_once_and_stops_only_when_the_last_request_is_done():
    world = restart(busy())
    assert (world.status.state, world.status.ready) == ("recovering", False)
    assert "3 requests left" in world.run(100).status.reason
    assert not world.count(do.StopServer)
    world.server.engines[0].requests = 0
    assert until_stop(world) < 4
    status = world.serving().status
    assert (status.restarts, status.restarts_left, world.incidents) == (1, 8, [])
    assert world.target.counters.restarts == {"operator": 1}


@pytest.mark.parametrize(
    ("make", "drain", "least", "most"),
    [
        (lambda: World().serving(), None, 10, 13),  # for balancers to notice
        (busy, None, 120, 121),
        (busy, 30, 30, 31),
        (busy, 0, 0, 0),
        (lambda: World("--disable-log-stats").serving(), None, 120, 121),  # unknown is not idle
        (lambda: World().run(5), None, 0, 0),  # it was never ready
    ],
)
def test_how_long_a_restart_drains(make, drain, least, most):
    assert least <= until_stop(restart(make(), drain)) <= most


def test_requests_that_hang_are_not_waited_for():
    world = restart(busy())
    world.server.freeze(WORKER)
    assert until_stop(world) < 10


def test_a_hold_calls_off_a_restart_that_is_still_draining():
    world = restart(busy()).run(5)
    assert "called off" in plan(world.target, HOLD)
    assert held(world).run(700).status.state == "serving"
    assert not world.count(do.StopServer)


@pytest.mark.parametrize("order", [seen.RestartRequested(), seen.ResetRequested()])
@pytest.mark.parametrize("make", [World, Attached])
def test_the_operators_own_restart_goes_ahead_in_a_hold_which_then_goes_on(make, order):
    world = held(make().serving())
    world.server.exit(1)
    world.feed(order)
    assert world.run(1).serving().status.state == "held"
    assert (len(world.launches), world.incidents) == (2, [])


def test_restart_keeps_the_remedies_and_reset_drains_before_it_drops_them():
    world = World(on_launch=lambda server: server.launch.env or server.hang(1)).serving()
    assert restart(world).serving().status.remedies == ("no-p2p",)
    world.on_launch = lambda server: None
    world.stops.clear()
    world.feed(seen.ResetRequested())
    assert (world.run(9).status.ready, type(world.target.phase)) == (False, Draining)
    assert (world.serving().status.remedies, world.launches[-1].env) == ((), {})


def test_a_reset_that_is_called_off_leaves_the_remedies_on_record():
    world = World(on_launch=lambda server: server.launch.env or server.hang(1)).serving()
    world.feed(seen.ResetRequested())
    assert held(world.run(3)).serving().status.remedies == ("no-p2p",)


def test_no_restart_takes_a_server_out_of_service_while_docker_is_away():
    world = restart(Attached().serving())
    world.feed(seen.Blocked(seen.Blocker.RUNTIME, "no engine"))
    assert (world.run(60).status.ready, len(world.launches)) == (True, 1)
    assert refusal(world.target, seen.RestartRequested()) == "no engine"


def test_restart_gives_a_failed_target_another_attempt_and_its_outage_lasts_until_it_serves():
    world = World(rules="recovery: {budget: {restarts: 0}}", stays_alive=True).serving()
    world.server.exit(1)
    assert world.run(60).status.state == "failed"
    assert restart(world).run(5).status.outage
    assert world.serving().status.outage is None


def test_what_cannot_be_done_is_refused_with_the_reason():
    stopped = Attached().serving()
    stopped.feed(seen.StoppedExternally("the container is stopped"))
    assert refusal(stopped.target, seen.RestartRequested()) == "the container is stopped"
    observed = World(observing=True).serving().target
    assert "only observed" in refusal(observed, seen.ResetRequested())
    assert refusal(observed, HOLD) is None
    stopped.feed(seen.StopRequested(15))
    assert refusal(stopped.target, HOLD) == "the supervisor is stopping"
