"""Nothing that is broken may be called ready."""

from dataclasses import replace

import pytest

from tests.timeline import LAUNCH, Attached, World
from vllm_supervisor.model.observations import CanaryReturned, EngineMetrics, Reply
from vllm_supervisor.offline.replay import replay


def fails_with(status):
    return lambda server: setattr(server, "fails_with", status)


@pytest.mark.parametrize("status", [200, 400, 500])
def test_a_canary_that_has_worked_and_now_fails_is_a_failure_although_it_makes_tokens(status):
    world = World().serving()
    fails_with(status)(world.server)
    assert world.until(lambda: not world.status.ready) <= 15
    assert f"answers {status}" in world.status.reason
    incident, seconds = world.verdict()
    assert (incident.cause, incident.action, seconds <= 60) == ("requests-failing", "restart", True)
    assert replay(world.recordings[0].recording, world.target.policy).incident.at == incident.at
    assert world.serving().incidents[0].outcome == "recovered"


def test_a_relaunch_that_fails_the_canary_is_never_ready_and_has_not_recovered():
    world = World().serving()
    world.on_launch = fails_with(500)
    world.server.exit(1)
    states = len(world.states)
    world.until(lambda: world.status.state == "failed")
    assert "serving" not in world.states[states:]
    assert [incident.outcome for incident in world.incidents[:2]] == ["failed-again"] * 2


def test_a_new_supervisor_knows_that_the_canary_worked_but_not_for_another_launch():
    history = World().serving().target.history
    same = World(history=history, on_launch=fails_with(400))
    assert same.verdict()[0].cause == "requests-failing"
    assert (
        not World("-tp 4", history=history, on_launch=fails_with(400)).serving().run(300).incidents
    )


def test_one_failed_canary_before_a_long_queue_is_forgiven():
    world = World().serving()
    world.server.engines[0].requests = 30
    world.feed(CanaryReturned(0, Reply.FAILED, "/v1/completions answers 500", 500))
    assert not world.run(600).incidents
    assert "suspect" not in world.states


@pytest.mark.parametrize(("reply", "status"), [(Reply.UNAVAILABLE, 503), (Reply.UNANSWERED, None)])
def test_a_full_queue_on_an_idle_server_and_a_cut_connection_are_failures(reply, status):
    def plant(server):
        def refuse(order, _):
            engine = server.engines[0]
            engine.metrics = replace(engine.metrics, tokens=engine.metrics.tokens + (not status))
            return CanaryReturned(0, reply, "refused", status, has_worked=bool(order.answered))

        server._canary = refuse

    world = World().serving()
    world.on_launch = plant
    world.server.exit(1)
    states = len(world.states)
    assert world.verdict()[0].cause == "requests-failing"
    assert "serving" not in world.states[states:]


def test_a_queue_that_is_really_full_is_no_failure():
    world = World().serving()
    world.server.engines[0].requests = 30
    world.run(4)
    for _ in range(20):
        world.run(5).feed(CanaryReturned(0, Reply.UNAVAILABLE, "503", 503, has_worked=True))
    assert (world.incidents, "suspect" in world.states) == ([], False)


def saw_tooth(world, period):
    engine, began = world.server.engines[0], world.now
    engine.stalled = True

    def step():
        usage = 0.6 + 0.39 * ((world.now - began) % period) / period
        engine.metrics = replace(engine.metrics, cache_usage=usage, requests=3, running=2)

    world.server.each_second.append(step)


@pytest.mark.parametrize("period", [3, 7.3, 23, 41.7])
def test_a_preempt_and_prefill_livelock_gets_a_verdict_within_five_minutes(period):
    world = World().serving()
    saw_tooth(world, period)
    incident, seconds = world.verdict()
    assert (incident.cause, seconds <= 300) == ("preemption-livelock", True)
    assert "suspect" in world.states


def test_clients_that_abort_long_prompts_look_alike_but_the_canary_gets_its_turn():
    world = World().serving()
    saw_tooth(world, 23)
    for _ in range(4):
        world.run(200)
        sent_at = world.target.server.engines[0].canary_sent_at
        assert world.now - sent_at > 60  # it has kept its place in the queue
        world.feed(CanaryReturned(0, Reply.ANSWERED))
        world._pending.clear()
        world.target.instance.probes_due_by.clear()
    assert not world.incidents


def hung_already(server, **gauges):
    server.up_at = 0
    server.stall()
    server.engines[0].metrics = EngineMetrics(tokens=5000, cache_usage=0.3, **gauges)


@pytest.mark.parametrize("observing", [True, False])
@pytest.mark.parametrize(("turns_away", "requests"), [(None, 0), ("401", 4)])
def test_a_server_that_is_found_hung_is_never_ready(observing, turns_away, requests):
    def plant(server):
        hung_already(server, requests=requests)
        server.turns_away = turns_away

    world = Attached(LAUNCH, observing=observing, on_launch=plant)
    assert world.verdict()[0].stage == "serving"
    assert "serving" not in world.states


def test_an_observer_without_a_canary_waits_to_see_a_token():
    world = Attached(observing=True, on_launch=lambda s: setattr(s, "turns_away", "401")).run(300)
    assert (world.status.state, world.incidents) == ("warming", [])
    world.server.engines[0].requests = 1
    assert world.until(lambda: world.status.ready) < 10
