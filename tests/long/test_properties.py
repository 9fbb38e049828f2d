"""What must hold whatever the server does."""

import signal
from itertools import groupby, pairwise

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.timeline import (
    API,
    COLLECTIVE,
    ENGINE,
    IDLE,
    KERNEL,
    SHM_WARNING,
    WORKER,
    Attached,
    World,
    command,
    policy,
)
from vllm_supervisor.control.machine import step
from vllm_supervisor.control.requests import refusal
from vllm_supervisor.model import actions as do
from vllm_supervisor.model import observations as seen
from vllm_supervisor.model.diagnosis import Diagnosis
from vllm_supervisor.model.history import History
from vllm_supervisor.model.observations import StopRequested
from vllm_supervisor.model.states import Stage
from vllm_supervisor.recover.decide import decide
from vllm_supervisor.recover.history import after_serving
from vllm_supervisor.recover.ladder import with_remedies

RULES = "recovery: {budget: {restarts: 3, window: 5m}, retry_after: 20s}"
FATAL = "RPC call to execute_model timed out."
MISHAPS = {
    "nothing": lambda world: None,
    "freeze a rank": lambda world: world.server.freeze(WORKER + 1),
    "freeze the API server": lambda world: world.server.freeze(API),
    "spin": lambda world: world.server.hang(0),
    "cure": lambda world: world.server.cure(),
    "exit": lambda world: world.server.exit(0),
    "fatal error": lambda world: (world.server.say(FATAL, level="ERROR"), world.server.stall()),
    "pause or resume": lambda world: setattr(world.server, "paused", not world.server.paused),
    "stick or unstick": lambda world: setattr(
        world, "survivors", () if world.survivors else (API,)
    ),
}
timelines = st.lists(
    st.tuples(st.sampled_from([0, 0.5, 2, 5, 20, 45]), st.sampled_from(list(MISHAPS))),
    min_size=10,
    max_size=40,
)


def play(timeline):
    world = World(rules=RULES, stays_alive=True)
    for seconds, mishap in timeline:
        if world.run(seconds).server:
            MISHAPS[mishap](world)
    return world


@given(timelines)
@settings(max_examples=35)
def test_never_two_servers_no_quick_restart_over_budget_and_a_stop_always_ends_it(timeline):
    world = play(timeline)  # which itself refuses a launch beside a running server
    quick = [
        incident.at
        for incident, following in pairwise(world.incidents)
        if incident.action != "give-up" and following.cause != "unkillable-process"
    ]
    assert all(later - earlier >= 300 for earlier, later in zip(quick, quick[3:], strict=False))
    launches = len(world.launches)
    world.feed(StopRequested(signal.SIGTERM))
    world.until(lambda: world.finished, limit=30)
    assert world.server is None or world.server.survived
    assert len(world.launches) <= launches + 1  # one may have been under way
    assert all(incident.outcome != "pending" for incident in world.incidents)


@given(timelines)
@settings(max_examples=15)
def test_the_same_observations_give_the_same_actions(timeline):
    world, again = play(timeline), World(rules=RULES, stays_alive=True).target
    assert [action for each in world.observations for action in step(again, each)] == world.actions


ORDERS = [
    seen.HoldRequested(40),
    seen.ResumeRequested(),
    seen.RestartRequested(),
    seen.RestartRequested(0),
    seen.ResetRequested(),
]
HARMLESS = [name for name in MISHAPS if name not in ("stick or unstick", "pause or resume")]
with_orders = st.lists(
    st.tuples(st.sampled_from([0, 0.5, 2, 5, 20, 45]), st.sampled_from([*HARMLESS, *ORDERS])),
    min_size=5,
    max_size=20,
)
WITH_HOOK = f"{RULES}\nhooks: {{ray: {{events: before-relaunch, command: ray}}}}"


def play_with_orders(world, timeline):
    for seconds, turn in timeline:
        world.run(seconds)
        if turn in ORDERS and not refusal(world.target, turn):
            world.feed(turn)
        elif turn in HARMLESS and world.server:
            MISHAPS[turn](world)
    return world


@given(with_orders, st.booleans(), st.sampled_from([RULES, WITH_HOOK]))
@settings(max_examples=30)
def test_no_mix_of_controls_and_failures_leaves_a_server_down(timeline, attached, rules):
    world = Attached(rules=rules) if attached else World(rules=rules, stays_alive=True)
    play_with_orders(world, timeline).run(100)
    if world.status.state == "failed":
        world.feed(seen.ResetRequested())
    world.until(lambda: world.status.state == "serving", limit=1200)


@given(with_orders)
@settings(max_examples=15)
def test_an_observer_never_acts(timeline):
    world = play_with_orders(Attached(rules=WITH_HOOK, observing=True), timeline).run(200)
    assert not world.count(do.StartServer | do.StopServer | do.RestoreOriginal | do.PrepareRelaunch)


HAIR_TRIGGER = """
hangs:
  engine-stall: {when: {unexplained_for: 0.1s}}
  rank-stopped: {when: {rank_stopped_for: 0.1s}}
  shm-timeout: {when: {shm_warnings: 1}}
  fatal-error: {when: {error_for: 0.1s, unexplained_for: null}}
"""
ALARMS = [
    lambda server: server.freeze(WORKER),
    lambda server: server.freeze(ENGINE),
    lambda server: server.processes.pop(WORKER + 1, None),
    lambda server: server.stacks.update({WORKER: COLLECTIVE, WORKER + 1: KERNEL}),
    lambda server: server.stacks.update({WORKER: IDLE, WORKER + 1: COLLECTIVE}),
    lambda server: server.say(SHM_WARNING),
    lambda server: server.say(FATAL, level="ERROR"),
    lambda server: server.say("WorkerProc hit an exception.", WORKER, "ERROR"),
    lambda server: setattr(server, "turns_away", "503"),
    lambda server: setattr(server, "ptrace", False),
]


@given(
    st.sampled_from(["default", HAIR_TRIGGER]),
    st.lists(st.tuples(st.sampled_from([0, 0.5, 3, 30]), st.sampled_from(ALARMS)), max_size=25),
)
@settings(max_examples=35)
def test_no_kill_and_no_doubt_while_tokens_advance_whatever_the_policy(rules, timeline):
    world = World(rules=rules, on_launch=lambda server: setattr(server.engines[0], "requests", 5))
    world.serving()
    for seconds, alarm in timeline:
        alarm(world.server)
        world.server.engines[0].stalled = False
        world.run(seconds)
    assert not world.run(20).incidents
    assert "suspect" not in world.states


OPPOSED = """
recovery: {budget: {failed_starts: 999}}
causes:
  too-big: {summary: x, restart: last, ladder: [shrink, enforce-eager]}
  too-small: {summary: x, restart: last, ladder: [grow]}
remedies:
  shrink: {summary: x, flags: {--max-num-seqs: 4}}
  grow: {summary: x, flags: {--max-num-seqs: 64}}
"""
failures = st.tuples(
    st.sampled_from(["silent-rank", "engine-stall", "too-big", "too-small", "bad-arguments"]),
    st.sampled_from(list(Stage)),
    st.sampled_from([0, 60, 10_000]),
)


@given(st.lists(failures, min_size=1, max_size=4), st.randoms(use_true_random=False))
@settings(max_examples=25)
def test_remedies_never_oscillate(kinds, random):
    """However long failures go on, each remedy gets two turns a kind, and then the launch rests."""
    rules, base, history = policy(OPPOSED), command("vllm serve m -tp 2"), History()
    turns, launches = [], []
    for now in range(80):
        cause, stage, served = random.choice(kinds)
        if stage is Stage.SERVING:
            history = after_serving(history, served, served)
        diagnosis = Diagnosis(cause, "", stage, 1 + list(Stage).index(stage), served)
        decision = decide(diagnosis, history, base, rules, now)
        if decision.response == "fallback":
            new = [a for a in decision.history.remedies if not a.ran_as_far and not a.setbacks]
            turns += [(applied.remedy, applied.against) for applied in new]
        history = decision.history
        assert not {"shrink", "grow"} <= {applied.remedy for applied in history.remedies}
        launches.append(with_remedies(base, history.remedies).launch)
    assert all(turns.count(turn) <= 2 for turn in turns)
    assert len(list(groupby(launches))) <= 1 + 2 * len(turns)
