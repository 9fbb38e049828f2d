"""Servers that answer, but wrongly or with errors."""

from dataclasses import replace

import pytest

from tests.answering import AnsweringWorld as World
from tests.timeline import policy
from vllm_supervisor.control.launches import Reloaded
from vllm_supervisor.detect.answers import fault_in, sure_answers
from vllm_supervisor.model import observations as seen
from vllm_supervisor.model.actions import SendCanary
from vllm_supervisor.model.history import Answer
from vllm_supervisor.offline.replay import replay
from vllm_supervisor.store.recordings import decode, encode

POOLING = "--runner pooling"


def busy(flags="", seconds=30, **options):
    world = World(flags, **options).serving()
    world.server.clients(4)
    return world.run(seconds)


def problem(world):
    return world.status.probes["answers"].problem


@pytest.mark.parametrize("clients", [0, 4])
@pytest.mark.parametrize("how", ["nan", "garbage"])
@pytest.mark.parametrize("flags", ["", POOLING, "--disable-log-stats"])
def test_wrong_answers_are_found_and_a_restart_cures_them(flags, how, clients):
    world = World(flags).serving()
    world.server.clients(clients)
    world.server.spoil(how)  # just after a check, which is the worst moment
    incident, seconds = world.verdict()
    assert (incident.cause, incident.action) == ("wrong-output", "restart")
    assert "6 of 6 prompts" in incident.reason
    assert seconds <= (32 if clients else 42)
    assert world.states[-2:] == ["suspect", "recovering"]
    assert [each.outcome for each in world.serving().run(60).incidents] == ["recovered"]


def test_one_engine_of_two_is_named():
    world = busy("-dp 2")
    world.server.spoiled[1] = "garbage"
    incident, seconds = world.verdict()
    assert (incident.cause, incident.reason[:9], seconds <= 32) == (
        "wrong-output",
        "engine 1:",
        True,
    )


@pytest.mark.parametrize("flags", ["", POOLING])
@pytest.mark.parametrize("files", ["files", None])
def test_a_server_that_comes_back_broken_is_never_ready_and_climbs_the_ladder(flags, files):
    def on_launch(server):
        server.files = files
        if len(server.world.launches) > 1 and "--enforce-eager" not in server.launch.argv:
            server.spoil("garbage")

    world = busy(flags, on_launch=on_launch)
    world.server.spoil("garbage")
    world.verdict()
    world.serving()
    assert [each.remedies for each in world.incidents] == [
        (),
        ("piecewise-graphs",),
        ("enforce-eager",),
    ]
    assert world.states.count("serving") == 2


def test_a_server_that_comes_back_broken_from_a_crash_is_caught_by_the_stored_answers():
    history = busy().target.history
    world = World("", history=history, on_launch=lambda server: server.spoil("garbage"))
    assert world.verdict()[0].cause == "wrong-output"
    assert "serving" not in world.states


def test_nan_needs_no_baseline():
    world = World("", on_launch=lambda server: server.spoil("nan"))
    assert "NaN" in world.verdict()[0].reason
    assert "serving" not in world.states


@pytest.mark.parametrize("files", ["other files", None])
@pytest.mark.parametrize("flags", ["", POOLING])
def test_a_model_that_may_have_changed_on_disk_is_not_held_to_the_old_answers(flags, files):
    def on_launch(server):
        server.files = files
        server.spoil("garbage")

    history = busy(flags).target.history
    assert World(flags, history=history, on_launch=on_launch).serving().run(90).was_left_alone()


def test_a_model_without_sure_answers_is_never_killed_for_them_and_status_says_so():
    world = busy(seconds=120, on_launch=lambda server: server.spoil("garbage"))
    assert world.was_left_alone()
    assert "only NaN" in problem(world)
    world.server.spoil("nan")
    assert world.verdict()[0].cause == "wrong-output"


def test_a_server_that_refuses_the_check_is_not_asked_again_and_again():
    world = busy(seconds=120, on_launch=lambda server: setattr(server, "refuses_checks", True))
    assert world.was_left_alone()
    assert "400" in problem(world)
    assert sum(isinstance(a, SendCanary) and bool(a.prompts) for a in world.actions) == 2


def test_two_wrong_prompts_cost_no_readiness():
    world = busy()
    world.server.spoils_only = ("letters", "fox")
    world.server.spoil("nan")
    assert world.run(300).was_left_alone()


def sleep(world):
    world.server.paused = True
    world.run(40).server.paused = False


@pytest.mark.parametrize("how", ["nan", "garbage"])
@pytest.mark.parametrize("update", [sleep, lambda world: world.server.update_weights()])
def test_a_weight_update_starts_a_new_baseline_for_this_start_alone(update, how):
    world = busy(POOLING)
    update(world)
    world.server.spoil(how)
    assert world.run(200).status.ready == (how != "nan")
    world.server.spoil("garbage")  # the new weights, whose embeddings make sense but differ
    world.run(100).feed(seen.ResetRequested())
    assert (world.run(50).incidents, world.status.ready, problem(world)) == ([], True, None)
    assert next(a for a in reversed(world.actions) if isinstance(a, SendCanary)).cache_salt
    world.run(700).server.spoil(None)
    world.verdict()
    saved = world.recordings[-1]
    assert replay(saved.recording, policy()).incident.cause == "wrong-output"
    assert len(world.serving().incidents) == 1  # a start loads the old weights, which is right


def test_nonsense_after_waking_costs_readiness_at_once_and_a_restart_only_if_it_lasts():
    world = busy()
    sleep(world)
    world.server.spoil("garbage")
    assert (world.run(10).status.ready, "new weights" in world.status.reason) == (False, True)
    incident, seconds = world.verdict()
    assert (incident.cause, 880 <= seconds <= 920) == ("wrong-output", True)


@pytest.mark.parametrize("after", [0, 20, 40])
def test_a_reload_that_changes_the_prompts_measures_them_again(after):
    world = busy(POOLING, 30 + after)
    edited = """http: {checks: {embed: {prompts: {
        cat: {body: '{"input": "Dogs bark all night."}'},
        cat-again: {body: '{"input": "All night dogs bark loudly."}'}}}}}"""
    world.feed(Reloaded(policy(edited)))
    assert (world.run(200).was_left_alone(), problem(world)) == (True, None)


def test_a_check_that_gets_an_error_is_tried_again_and_is_a_warning_once_it_has_worked():
    world = World("", on_launch=lambda server: setattr(server, "refuses_checks", True)).serving()
    world.server.refuses_checks = False
    world.until(lambda: problem(world) is None, 700)
    world.server.refuses_checks = True
    assert (world.run(100).warnings, world.incidents) == (["no-canary"], [])


def test_wrong_answers_that_can_no_longer_be_checked_do_not_cost_readiness_for_ever():
    world = busy()
    world.server.spoil("garbage")
    world.until(lambda: not world.status.ready)
    world.server.fails_with = 401
    assert world.run(20).status.ready


def test_an_observer_does_not_go_on_asking_every_two_seconds():
    world = busy(observing=True)
    world.server.spoil("garbage")
    posts = world.run(100).server.posts = []
    world.run(60)
    assert (len(world.incidents), len(posts)) == (1, 18)


def test_a_reset_forgets_the_known_answers():
    world = busy(POOLING)
    world.server.spoil("garbage")
    world.feed(seen.ResetRequested())
    assert world.run(90).was_left_alone()
    assert problem(world) is None


def test_a_check_that_waits_in_a_queue_is_no_wrong_answer_and_still_gets_its_turn():
    world = busy()
    server = world.server
    server.queue_seconds, advance = 100, server.advance

    def with_a_queue():
        advance()
        server.engines[0].metrics = replace(server.engines[0].metrics, requests=50)

    server.advance = with_a_queue
    assert world.run(250).was_left_alone()
    server.spoil("garbage")
    assert world.verdict()[0].cause == "wrong-output"


@pytest.mark.parametrize("prompts", [6, 1], ids=["the first check", "a later one"])
def test_a_check_that_crashes_the_server_is_left_out_after_two_starts(prompts):
    def on_launch(server):
        usual = server._canary
        server._canary = lambda o, age: (
            seen.Exited(1) if len(o.prompts) == prompts else usual(o, age)
        )

    world = World("", on_launch=on_launch).run(290)
    assert (len(world.incidents), world.status.ready) == (2, True)
    assert "twice failed" in problem(world)


@pytest.mark.parametrize("seed", range(3))
def test_noise_of_one_nat_brings_no_doubt(seed):
    def on_launch(server):
        server.noise = 1
        server.random.seed(seed)

    world = busy(seconds=1800, on_launch=on_launch)
    assert world.was_left_alone()
    assert problem(world) is None
    world.server.spoil("garbage")
    assert world.verdict()[0].cause == "wrong-output"


def test_a_wrong_output_replays_the_same_after_a_long_life():
    world = busy(seconds=900)
    world.server.spoil("garbage")
    world.verdict()
    saved = world.recordings[-1]
    recording = decode(encode(saved.recording, saved.scrub))
    assert replay(recording, policy()).incident == saved.incident
    assert replay(recording, policy("hangs: {wrong-output: null}")).incident is None


def test_scores_are_judged_by_the_distance_between_relevant_and_irrelevant():
    check, rule = policy().http.checks["score"], policy().answers

    def scores(relevant, irrelevant):
        values = {"relevant": relevant, "irrelevant": irrelevant}
        return {name: Answer(vector=(values[p.group],)) for name, p in check.prompts.items()}

    def faults(answers):
        return sum(bool(fault_in(n, a, known, check, rule)) for n, a in answers.items())

    known = sure_answers(check, scores(0.99, 0.01), rule)
    assert [faults(scores(*pair)) for pair in [(0.9, 0.1), (0, 0), (0.1, 0.9)]] == [0, 3, 6]
    assert sure_answers(check, scores(0.51, 0.49), rule) == {}


# Errors.


@pytest.mark.parametrize("has_worked", [True, False])
def test_errors_for_nearly_all_clients_and_for_us_are_a_verdict(has_worked):
    fails = None if has_worked else 500
    world = busy("", 30 * has_worked, on_launch=lambda server: setattr(server, "fails_with", fails))
    world.server.fails_with = world.server.client_status = 500
    world.until(lambda: not world.status.ready, 20)
    world.server.clients(0)  # their balancer has moved them
    incident, seconds = world.verdict()
    assert (incident.cause, seconds <= 50) == ("requests-failing", True)


def test_clients_that_were_served_before_our_first_request_got_through_hide_no_errors():
    def crowd(server):
        server.clients(4)
        server.queue_seconds = 100

    world = busy(on_launch=crowd)
    assert world.status.ready
    assert not world.target.history.canary
    world.server.queue_seconds = 0
    world.server.fails_with = world.server.client_status = 500
    assert world.verdict()[0].cause == "requests-failing"


@pytest.mark.parametrize("status", [400, 500])
def test_the_bad_requests_of_the_only_client_are_no_verdict(status):
    world = busy()
    world.server.client_status = status
    assert world.run(200).was_left_alone()


def test_a_canary_that_has_never_fitted_does_not_make_a_verdict_of_a_client_s_errors():
    world = busy(on_launch=lambda server: setattr(server, "fails_with", 500))
    world.server.client_status = 500
    assert not world.run(200).incidents


@pytest.mark.parametrize("reply", [200, 0], ids=["replies", "long streams"])
def test_a_canary_that_fails_while_clients_are_served_is_only_a_warning(reply):
    world = busy()
    world.server.fails_with, world.server.client_status = 500, reply
    assert not world.run(200).incidents
    assert (world.warnings, world.states.count("serving")) == (["no-canary"], 1)
