"""Observing: the same verdicts, and no action."""

import pytest

from tests.timeline import LAUNCH, WORKER, Attached, World
from vllm_supervisor.model import actions as do
from vllm_supervisor.model import observations as seen

HOOKS = "hooks: {all: {events: [verdict, before-relaunch, recovery, give-up], command: x}}"
FAULTS = {
    "frozen": lambda server: server.freeze(WORKER + 1),
    "spinning": lambda server: server.hang(0),
    "stalled": lambda server: server.stall(),
    "ended": lambda server: server.exit(0),
}


def acts(world):
    return world.count(do.StopServer | do.RestoreOriginal | do.RunHooks | do.PrepareRelaunch)


@pytest.mark.parametrize("fault", FAULTS)
def test_it_decides_what_it_would_have_done_and_when_and_does_nothing(fault):
    worlds = acting, observing = [Attached(rules=HOOKS, observing=it) for it in (False, True)]
    for world in worlds:
        FAULTS[fault](world.serving().server)
        world.run(1200)
    (observed,), real = observing.incidents, acting.incidents[0]
    for key in ("at", "cause", "ranks", "action", "processes"):
        assert getattr(observed, key) == getattr(real, key)
    assert (observed.observed, real.observed) == (True, False)
    assert (acts(observing), observing.count(do.StartServer)) == (0, 0)
    status = observing.status
    assert (status.ready, status.restarts, status.outage.cause) == (False, 0, real.cause)
    assert status.reason.endswith("would restart")


def test_a_server_that_comes_back_by_itself_shows_that_a_restart_was_needless():
    world = World(observing=True).serving()
    for _ in range(2):
        world.server.freeze(WORKER)
        world.verdict()
        world.run(30).server.cure()
        world.serving()
    decided = [(each.action, each.remedies, each.outcome) for each in world.incidents]
    assert decided == [("restart", (), "cleared"), ("fallback", ("piecewise-graphs",), "cleared")]
    assert (world.status.remedies, world.status.outage) == ((), None)


@pytest.mark.parametrize(
    "end", [seen.Vanished("gone"), seen.Exited(-9), seen.StoppedExternally("stopped")]
)
def test_somebody_elses_restart_of_a_hung_server_is_its_recovery_and_no_second_incident(end):
    world = Attached(observing=True).serving()
    world.server.freeze(WORKER)
    world.verdict()
    world.run(5).feed(end)
    world.feed(seen.Discovered(LAUNCH, None))
    assert world.run(60).status.state == "stopped"
    world.find(LAUNCH, is_new=True).serving()
    assert [incident.outcome for incident in world.incidents] == ["recovered"]
    assert not world.count(do.StartServer)


def test_a_restart_behind_a_proxy_is_no_comeback():
    world = Attached(observing=True).serving().run(60)
    world.server.stall()
    world.verdict()
    world.run(5).server.engines[0].metrics = seen.EngineMetrics()
    world.server.cure()
    assert world.serving().incidents[0].outcome == "recovered"


def test_when_its_own_child_ends_the_observer_ends_too_even_in_a_hold():
    world = World(observing=True).serving()
    world.feed(seen.HoldRequested(600))
    world.server.exit(1)
    assert (world.run(5).finished, len(world.incidents), acts(world)) == ("ended", 1, 0)


def test_a_start_that_hangs_and_then_goes_on_is_cleared():
    world = World(observing=True, on_launch=lambda server: setattr(server, "up_at", 1400))
    assert world.verdict()[0].cause == "startup-stall"
    assert world.serving().incidents[0].outcome == "cleared"


def test_a_server_that_is_killed_while_in_doubt_stays_unready_and_its_stall_is_named():
    world = Attached(observing=True).serving()
    world.server.stall()
    world.until(lambda: world.status.state == "suspect")
    world.server.reach = seen.Reach.REFUSED
    assert world.run(5).states[-1] == "suspect"
    world.feed(seen.Vanished("it no longer listens"))
    (incident,) = world.incidents
    assert (incident.cause, "and then it no longer listens" in incident.reason) == (
        "engine-stall",
        True,
    )


def test_after_its_verdict_it_reads_stacks_seldom_until_the_server_comes_back():
    world = World(observing=True).serving()
    world.server.hang(0)
    world.verdict()
    at_the_verdict = world.count(do.SampleStacks)
    assert world.run(300).count(do.SampleStacks) - at_the_verdict == 5
    world.server.cure()
    world.serving().server.hang(0)
    in_the_next_hang = world.count(do.SampleStacks)
    assert world.run(60).count(do.SampleStacks) - in_the_next_hang > 10
