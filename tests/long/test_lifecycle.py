"""The state machine: no wait is endless, and a verdict can still be taken back."""

import signal

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from tests.timeline import LAUNCH, WORKER, Attached, World
from tools import lifecycle_diagram
from vllm_supervisor.control.phases import Collecting, GaveUp
from vllm_supervisor.model import actions as do
from vllm_supervisor.model import observations as seen

TERM = seen.StopRequested(signal.SIGTERM)
RULES = """
recovery: {budget: {restarts: 3, window: 5m}, retry_after: 20s}
hooks: {ray: {events: before-relaunch, command: ray}}
"""


def after_a_verdict(world):
    """Before its evidence has arrived."""
    world.serving().server.freeze(WORKER + 1)
    world.lose(do.GatherEvidence)
    world.verdict()
    assert isinstance(world.target.phase, Collecting)
    return world


def held_after_a_verdict(world):
    after_a_verdict(world).feed(seen.HoldRequested(600))
    world.feed(seen.EvidenceGathered())
    return world.run(1)


def test_the_manual_s_diagram_is_current():
    assert lifecycle_diagram.PAGE.read_text() == lifecycle_diagram.page(), "run `make docs`"


def test_a_server_that_is_cured_during_a_hold_after_its_verdict_is_ready_and_not_killed():
    world = World().serving()
    budget = world.status.restarts_left
    held_after_a_verdict(world).server.cure()
    assert world.until(lambda: world.status.ready) < 60
    world.run(700)
    assert (world.stops, world.status.state, world.status.restarts_left) == ([], "serving", budget)
    assert [incident.outcome for incident in world.incidents] == ["cleared"]


def test_one_that_is_not_cured_is_replaced_after_the_hold():
    world = held_after_a_verdict(World())
    assert not world.run(595).stops
    world.run(60).serving()
    assert (len(world.stops), [i.outcome for i in world.incidents]) == (1, ["recovered"])


def test_one_that_is_cured_just_before_the_resume_gets_to_show_it():
    world = held_after_a_verdict(World()).run(100)
    world.server.cure()
    world.feed(seen.ResumeRequested())
    assert (world.run(60).stops, world.status.state) == ([], "serving")


def test_a_canary_whose_answer_was_dropped_with_the_verdict_is_sent_again():
    world = after_a_verdict(World("-tp 2 --disable-log-stats"))
    world.server.cure()
    world.run(2).feed(seen.HoldRequested(120))
    world.feed(seen.EvidenceGathered())
    assert (world.run(400).stops, world.status.state) == ([], "serving")


def test_an_exit_while_evidence_is_gathered_is_not_forgotten():
    world = after_a_verdict(Attached())
    for event in (seen.HoldRequested(600), seen.Exited(1), seen.EvidenceGathered()):
        world.feed(event)
    assert world.find(LAUNCH).count(do.AttachServer) == 2


@pytest.mark.parametrize(
    "event", [seen.Suspended("it is paused"), seen.Blocked(seen.Blocker.BREAKER, "many fail")]
)
def test_a_verdict_that_outlasts_a_hold_still_waits_for_other_things(event):
    world = after_a_verdict(Attached())
    for each in (seen.HoldRequested(60), event, seen.EvidenceGathered()):
        world.feed(each)
    assert not world.run(400).stops


def test_a_signal_right_after_such_a_resume_ends_an_attached_supervisor():
    world = held_after_a_verdict(Attached())
    world.feed(seen.ResumeRequested())
    world.feed(TERM)
    assert world.run(60).finished == "stopped"


def test_a_second_signal_during_a_launch_kills_at_once():
    world = World()
    for event in (seen.Tick(), TERM, TERM):
        world.feed(event)
    assert (world.run(2).stops, world.finished) == ([do.StopServer(signal.SIGKILL, 0)], "stopped")


def test_a_reset_that_a_hold_calls_off_leaves_the_budget_as_it_was():
    world = World().serving()
    while not world.status.remedies:
        world.server.hang(1)
        world.verdict()
        world.serving()
    world.server.engines[0].requests = 3
    before = world.run(4).status
    world.feed(seen.ResetRequested())
    assert world.run(2).status.restarts_left > before.restarts_left
    world.feed(seen.HoldRequested(60))
    after = world.run(2).status
    assert (after.restarts_left, after.remedies) == (before.restarts_left, before.remedies)


@pytest.mark.parametrize(
    "kind", [do.GatherEvidence, do.StopServer, do.PrepareRelaunch, do.StartServer]
)
def test_a_step_of_a_recovery_that_is_never_answered_ends_at_its_deadline(kind):
    world = World(rules=RULES).serving()
    world.lose(kind)
    world.server.freeze(WORKER + 1)
    world.verdict()
    world.serving()
    assert [event.event for event in world.announced].count("deadline") == 1


def test_a_server_that_no_stop_answers_for_is_given_up_on_and_not_doubled():
    world = World(stays_alive=True).serving()
    world.lose(do.StopServer, times=2)
    world.server.freeze(WORKER + 1)
    world.given_up()
    assert (world.incidents[-1].cause, len(world.launches)) == ("unkillable-process", 1)


def test_no_deadline_runs_while_the_runtime_is_out_of_reach():
    world = after_a_verdict(Attached())
    world.feed(seen.Blocked(seen.Blocker.RUNTIME, "the Docker Engine is away"))
    assert isinstance(world.run(400).target.phase, Collecting)
    world.feed(seen.Blocked(seen.Blocker.RUNTIME, None))
    world.serving()


TURNS = {
    "freeze": lambda world: world.server and world.server.freeze(WORKER + 1),
    "spin": lambda world: world.server and world.server.hang(0),
    "exit": lambda world: world.server and world.server.exit(1),
    "restart": lambda world: world.feed(seen.RestartRequested()),
    "reset": lambda world: world.feed(seen.ResetRequested()),
    "hold": lambda world: world.feed(seen.HoldRequested(20)),
}
KINDS = [kind for kind in do.Action.__args__ if kind is not do.RestoreOriginal]
AWAITED = [do.StartServer, do.StopServer, do.GatherEvidence, do.PrepareRelaunch, do.Finish]


@given(
    turns=st.lists(
        st.tuples(st.sampled_from([0, 2, 12, 45]), st.sampled_from(list(TURNS))),
        min_size=1,
        max_size=4,
    ),
    kind=st.sampled_from(AWAITED) | st.sampled_from(KINDS),
    skip=st.integers(0, 2),
    raises=st.booleans(),
    attached=st.booleans(),
    stops_early=st.booleans(),
)
@settings(max_examples=80, phases=[Phase.generate])
def test_whichever_action_is_lost_or_raises_it_serves_or_gives_up_and_a_signal_ends_it(
    turns, kind, skip, raises, attached, stops_early
):
    world = Attached(rules=RULES) if attached else World(rules=RULES, stays_alive=True)
    world.lose(kind, skip=skip, raises=raises)
    world.run(40)
    for seconds, turn in turns:
        TURNS[turn](world)
        world.run(seconds)

    def is_settled():
        works = world.server and not world.server.engines[0].stalled
        serves = world.status.state == "serving" and works
        return serves or isinstance(world.target.phase, GaveUp)

    if not stops_early:
        world.until(is_settled, limit=1500)
    world.feed(TERM)
    world.until(lambda: world.finished, limit=1000)
    assert attached or world.server is None or world.server.survived
