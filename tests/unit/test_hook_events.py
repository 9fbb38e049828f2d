"""When hooks are due, and what waits for them."""

import pytest

from tests.timeline import HOOK_SECONDS, LAUNCH, WORKER, Attached, World
from vllm_supervisor.model import actions as do
from vllm_supervisor.model import observations as seen

CHAT = "chat: {events: [verdict, recovery, give-up], command: chat}"
RAY = "ray: {events: before-relaunch, command: ray}"


def notices(world):
    return [(a.event, a.incident.outcome) for a in world.actions if isinstance(a, do.RunHooks)]


def outage(hooks):
    world = World(rules=f"hooks: {{{hooks}}}").serving()
    world.server.freeze(WORKER)
    world.verdict()
    return world.serving()


def test_notifications_take_no_time_and_the_verdict_comes_with_its_evidence():
    world = outage(CHAT)
    assert notices(world) == [("verdict", "pending"), ("recovery", "recovered")]
    verdict, recovery = (a.incident for a in world.actions if isinstance(a, do.RunHooks))
    assert verdict.processes
    assert recovery.outage_seconds
    assert world.launched_at == outage("").launched_at


def test_giving_up_follows_its_verdict():
    world = World(rules=f"hooks: {{{CHAT}}}\nrecovery: {{budget: {{restarts: 0}}}}").serving()
    world.server.exit(1)
    assert world.run(10).status.state == "failed"
    assert notices(world) == [("verdict", "gave-up"), ("give-up", "gave-up")]


def test_a_relaunch_waits_for_its_hooks_and_the_first_launch_has_none():
    world = outage(RAY)
    assert world.count(do.PrepareRelaunch) == 1
    assert 0 <= world.launched_at[1] - outage("").launched_at[1] - HOOK_SECONDS <= 1


@pytest.mark.parametrize(("cause", "runs"), [("silent-rank", 1), ("gpu-oom", 0)])
def test_a_hook_can_be_for_some_causes_only(cause, runs):
    world = outage(f"ray: {{events: [verdict, before-relaunch], command: ray, causes: {cause}}}")
    assert (world.count(do.RunHooks), world.count(do.PrepareRelaunch)) == (runs, runs)


def test_a_container_is_stopped_before_the_hook_of_an_operators_restart():
    world = Attached(rules=f"hooks: {{{RAY}}}").serving()
    world.feed(seen.RestartRequested(0))
    world.until(lambda: world.count(do.PrepareRelaunch))
    assert world.server is None
    assert world.status.next.step == "relaunch after its hooks (ray)"
    assert len(world.serving().launches) == 2


def test_a_container_that_the_operator_replaces_is_a_recovery_too():
    world = Attached(rules=f"hooks: {{{CHAT}}}\nrecovery: {{budget: {{restarts: 0}}}}").serving()
    world.server.exit(1)
    world.run(10).feed(seen.StoppedExternally("removed"))
    world.find(LAUNCH, is_new=True).serving().run(10)
    assert [event for event, _ in notices(world)] == ["verdict", "give-up", "recovery"]


def test_a_stop_does_not_wait_for_a_hook():
    world = World(rules=f"hooks: {{{RAY}}}").serving()
    world.server.exit(1)
    world.until(lambda: world.count(do.PrepareRelaunch))
    world.feed(seen.StopRequested(15))
    assert (world.finished, len(world.launches)) == ("stopped", 1)
