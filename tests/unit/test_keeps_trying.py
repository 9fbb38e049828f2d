"""Wherever `Restart=always` would bring the server back, so does the supervisor."""

import signal
from itertools import pairwise, product

import pytest

from tests.timeline import Attached, World, policy
from tests.unit.test_recovery import KV_ERROR, dies_saying, hangs_at_first_request, p2p_is_off
from vllm_supervisor.control.launches import Reloaded
from vllm_supervisor.control.requests import refusal
from vllm_supervisor.model.actions import RunHooks
from vllm_supervisor.model.observations import RestartRequested, StopRequested
from vllm_supervisor.policy.failures import Restart

DISK_FULL = "OSError: [Errno 28] No space left on device"
MEMORY_HELD = (
    "ValueError: Free memory on device (30.1/79.1 GiB) on startup is less than desired GPU memory"
)
OUTSIDE = {
    "disk": DISK_FULL,
    "nfs": "OSError: [Errno 116] Stale file handle: '/models/m'",
    "dns": "socket.gaierror: [Errno -3] Temporary failure in name resolution",
    "no address yet": "OSError: [Errno 99] Cannot assign requested address",
    "late mount": "OSError: Repo id must be in the form 'repo_name' or 'namespace/repo_name'",
    "late template": "ValueError: The supplied chat template (/m/t.jinja) looks like a file path",
    "silent hub": "ValueError: Invalid repository ID or local directory specified: 'a/b'",
    "hub 503": "huggingface_hub.errors.HfHubHTTPError: 503 Server Error",
    "fabric manager": "RuntimeError: Error 802: system not yet initialized",
    "no driver yet": "RuntimeError: Found no NVIDIA driver on your system",
    "no device yet": "RuntimeError: Failed to infer device type",
    "no network yet": "RuntimeError: Unable to find address for: eth0",
    "port": "OSError: [Errno 98] Address already in use",
    "gpu memory": MEMORY_HELD,
    "peer": "DistNetworkError: The client socket has timed out after 600000ms",
    "ray": "ConnectionError: Could not find any running Ray instance",
}
LONG = 75 * 60  # seconds; well beyond the budget's window of an hour
HOOK = "hooks: {page: {command: 'true', events: [verdict, give-up, recovery]}}"
MODES = {"command": World, "pid 1": lambda **given: World(stays_alive=True, **given)}


def fails_for(world, seconds, text):
    until = world.now + seconds
    world.on_launch = lambda server: world.now >= until or dies_saying(text)(server)
    return world


def events(world, name):
    return [event for event in world.announced if event.event == name]


def hooks(world):
    return [action.event for action in world.actions if isinstance(action, RunHooks)]


def gaps(world):
    return [later - earlier for earlier, later in pairwise(world.launched_at)]


@pytest.mark.parametrize(
    ("cause", "mode"),
    [*product(OUTSIDE, ["command"]), *product(["disk", "gpu memory"], ["pid 1"])],
)
def test_a_cause_outside_the_launch_is_outlasted_with_the_flags_as_given(cause, mode):
    world = fails_for(MODES[mode](rules=HOOK), 110, OUTSIDE[cause]).serving()
    assert world.launches == [world.target.launch] * len(world.launches)
    assert max(gaps(world)) < 30  # which leaves vLLM half a minute for its imports
    assert "failed" in world.states
    assert len(events(world, "give-up")) == hooks(world).count("give-up") == 1
    assert hooks(world)[-1] == "recovery"


def test_a_disk_that_is_full_for_a_second_calls_nobody():
    world = fails_for(World(), 1, DISK_FULL).serving()
    assert (len(world.launches), events(world, "give-up")) == (2, [])


@pytest.mark.parametrize("text", [DISK_FULL, MEMORY_HELD])
def test_long_trying_fills_neither_the_incidents_nor_the_chat_nor_the_budget(text):
    world = fails_for(World(rules=HOOK), LONG, text).run(600)
    early = len(world.incidents)
    assert world.run(LONG - 660).status.advice
    world.serving()
    assert max(gaps(world)) < 30
    assert len(world.incidents) == early <= 5
    assert hooks(world).count("verdict") == len(world.incidents)
    assert (len(events(world, "give-up")), world.status.remedies) == (1, ())
    assert world.status.restarts_left == 8


def test_an_outside_cause_that_strikes_after_each_start_calls_for_help_too():
    world = World()
    for _ in range(10):
        dies_saying(DISK_FULL)(world.serving().server)
    assert [incident.action for incident in world.incidents[7:]] == ["restart", *["give-up"] * 2]
    assert max(gaps(world)) < 65


def test_each_outage_calls_for_help_once():
    world = World()
    for count in (1, 2):
        fails_for(world.serving(), 100, OUTSIDE["hub 503"]).server.exit(1)
        assert len(events(world.serving(), "give-up")) == count


def test_a_remedy_for_memory_that_stays_held_comes_after_two_minutes():
    def plant(server):
        return "--gpu-memory-utilization" in server.launch.argv or dies_saying(MEMORY_HELD)(server)

    world = World(on_launch=plant).serving()
    assert world.status.remedies == ("lower-utilization",)
    assert 120 <= world.launched_at[-1] - world.launched_at[0] < 180


def test_the_two_minutes_begin_anew_with_each_outage():
    world = fails_for(World(), 100, MEMORY_HELD).serving().run(60)
    fails_for(world, 100, MEMORY_HELD).server.exit(1)
    assert world.serving().status.remedies == ()


def test_a_remedy_is_not_blamed_for_the_hub():
    world = World(on_launch=hangs_at_first_request(unless=p2p_is_off))
    world.until(lambda: world.status.remedies)
    assert fails_for(world, 600, OUTSIDE["hub 503"]).serving().status.remedies == ("no-p2p",)


def test_a_remedy_that_asks_for_memory_which_is_not_free_is_taken_back():
    def plant(server):
        raised = "0.9" not in server.launch.argv
        if not raised:
            server.say("Available KV cache memory: 0.1 GiB")
        dies_saying(MEMORY_HELD if raised else KV_ERROR)(server)

    world = World("--gpu-memory-utilization 0.9", on_launch=plant)
    world.until(lambda: world.finished)
    assert "taking back raise-utilization" in world.incidents[-1].action_reason


@pytest.mark.parametrize("make", [*MODES.values(), Attached])
def test_an_unknown_cause_is_tried_every_five_minutes(make):
    world = fails_for(make(rules=HOOK), LONG, "KeyError: 'x'")
    if world.server:
        world.server.exit(1)
        world.run(1)
    world.until(lambda: world.status.state == "failed" and world.status.next.at)
    assert world.status.next.at - world.now == pytest.approx(300, abs=1)
    assert refusal(world.target, RestartRequested()) is None
    world.run(LONG - 600).serving()
    assert gaps(world)[3:] == pytest.approx([304] * len(gaps(world)[3:]), abs=3)
    assert len(events(world, "give-up")) == hooks(world).count("give-up") == 1


@pytest.mark.parametrize("restarts", [0, 8])
def test_a_spent_budget_slows_restarts_and_never_ends_them(restarts):
    world = World(rules=f"recovery: {{budget: {{restarts: {restarts}}}}}")
    for _ in range(restarts + 1):
        world.serving().server.exit(1)
    assert (world.status.state, len(events(world, "give-up"))) == ("failed", 1)
    count = len(world.launches)
    assert world.until(lambda: len(world.launches) > count) == pytest.approx(304, abs=3)
    assert world.serving().finished is None


def test_a_supervisor_that_stops_hands_a_failed_container_back_running():
    world = Attached(rules="recovery: {budget: {restarts: 0}}").serving()
    world.server.exit(1)
    world.given_up().feed(StopRequested(signal.SIGTERM))
    assert (world.run(5).finished, len(world.launches)) == ("stopped", 2)


def test_the_ladder_is_still_climbed_when_the_budget_is_spent():
    world = World(
        rules="recovery: {budget: {restarts: 0}}", on_launch=hangs_at_first_request(p2p_is_off)
    )
    assert world.serving().status.remedies == ("no-p2p",)
    assert min(gaps(world)) > 300


def test_a_budget_that_is_lowered_does_not_call_off_a_restart_that_was_promised():
    world = World().serving()
    world.server.exit(1)
    world.serving().server.exit(1)
    world.feed(Reloaded(policy("recovery: {budget: {restarts: 1}}"), None))
    assert world.until(lambda: len(world.launches) == 3) < 10


def test_a_misspelt_flag_ends_supervision_at_once():
    world = World(on_launch=dies_saying("vllm: error: unrecognized arguments: --prot 1"))
    world.until(lambda: world.finished)
    assert (world.finished, len(world.launches)) == ("gave up", 1)


def test_a_launch_that_has_served_is_not_at_fault_days_later():
    flags = "--gpu-memory-utilization 0.95"
    later = World(flags, history=World(flags).serving().target.history)
    later.now += 9 * 86400
    assert fails_for(later, 600, KV_ERROR).serving().finished is None


def test_only_these_causes_can_end_supervision():
    rules = policy()
    treated = [(name, cause) for name, cause in rules.causes.items()]
    treated += [(s.cause, rules.treatment(s.cause, name)) for name, s in rules.signatures.items()]
    final = (Restart.ONCE, Restart.IF_IT_SERVED, Restart.NEVER)
    assert {name for name, cause in treated if cause.restart in final} == {
        "bad-arguments",
        "kv-cache-too-small",
        "tp-shape-mismatch",
        "unsupported-gpu",
    }
    assert not [name for name, cause in treated if cause.outside and cause.restart in final]
