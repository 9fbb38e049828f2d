"""Which messages an outage gives, and when, under the default policy."""

from dataclasses import replace
from itertools import pairwise

import pytest

from tests.timeline import WORKER, Attached, World
from vllm_supervisor.model import actions as do
from vllm_supervisor.model import observations as seen

BAD_FLAG = "vllm: error: unrecognized arguments: --nope"
MINUTE = 60


def sent(world):
    return [action for action in world.actions if isinstance(action, do.Notify)]


def kinds(world):
    return [message.kind for message in sent(world)]


def crash(world, after=0):
    world.serving().run(after)
    world.server.exit(1)
    return world.run(1)


def reject_its_flags(server):
    server.world.feed(seen.Printed((BAD_FLAG,)))
    server.exit(2)


def test_a_healthy_server_and_a_restart_on_request_give_none():
    world = World().serving()
    world.feed(seen.RestartRequested(0))
    assert not sent(world.run(20).serving().run(10 * MINUTE))
    assert len(world.launches) == 2


def test_a_hang_opens_with_its_evidence_and_closes_after_steady_service():
    world = World().serving()
    world.server.hang(1)
    incident, _ = world.verdict()
    (opening,) = sent(world.run(1))
    assert (opening.incident.at, opening.outage.cause) == (incident.at, "silent-rank")
    assert opening.incident.processes
    back_at = world.serving().now
    assert world.until(lambda: len(sent(world)) == 2) == pytest.approx(2 * MINUTE, abs=2)
    closing = sent(world.run(60 * MINUTE))[-1]
    assert kinds(world) == ["opening", "closing"]
    assert closing.outage.serving_since == pytest.approx(back_at, abs=1)
    assert closing.incident == world.incidents[0]


@pytest.mark.parametrize("serves_for", [0, 20, 100])
def test_nine_crashes_in_a_row_are_one_outage(serves_for):
    """The ninth spends the budget."""
    world = World()
    for _ in range(9):
        crash(world, after=serves_for)
    assert world.incidents[-1].action == "give-up"
    world.until(lambda: "closing" in kinds(world))
    assert kinds(world) == ["opening", "closing"]
    assert sent(world)[-1].outage.failures == 9


def test_a_slow_crash_loop_is_noticed_at_its_second_crash():
    world = World()
    for _ in range(6):
        crash(world, after=8 * MINUTE)
    world.serving().run(40 * MINUTE)
    assert kinds(world) == ["opening", "closing", "opening", "reminder", "closing"]


def test_failures_far_apart_are_outages_of_their_own():
    world = crash(crash(World()), after=35 * MINUTE).serving().run(3 * MINUTE)
    assert kinds(world) == ["opening", "closing"] * 2


def test_a_server_that_never_comes_up_gets_a_reminder_each_half_hour():
    world = World(on_launch=lambda server: server.exit(1)).run(125 * MINUTE)
    assert kinds(world) == ["opening", *["reminder"] * 4]
    times = [message.outage.notified_at for message in sent(world)]
    assert all(30 * MINUTE <= b - a < 31 * MINUTE for a, b in pairwise(times))
    assert sent(world)[-1].incident.action == "give-up"
    assert sent(world)[-1].outage.failures >= len(world.launches) - 1 > 20


def test_the_end_of_all_attempts_is_told_at_once():
    world = World(on_launch=lambda server: server.exit(1))
    world.verdict()
    world.on_launch = reject_its_flags
    world.given_up()
    assert (kinds(world), world.finished) == (["opening", "final"], "gave up")


def test_later_supervisors_repeat_nothing_and_close_the_outage_of_a_corrected_launch():
    first = World("--nope", on_launch=reject_its_flags).given_up()
    again = World("--nope", on_launch=reject_its_flags, history=first.target.history).given_up()
    corrected = World(history=again.target.history).serving().run(3 * MINUTE)
    assert [kinds(first), kinds(again), kinds(corrected)] == [["opening"], [], ["closing"]]
    assert sent(corrected)[0].outage.began_at == sent(first)[0].outage.began_at


def test_a_clock_that_was_set_back_does_not_silence_the_next_supervisor():
    history = crash(World()).target.history
    ahead = replace(history.notified, notified_at=history.notified.notified_at + 86400)
    world = World(on_launch=lambda s: s.exit(1), history=replace(history, notified=ahead))
    assert kinds(world.run(32 * MINUTE)) == ["reminder"]


def test_the_next_supervisor_sends_a_closing_message_that_nobody_heard():
    history = crash(World()).serving().run(3 * MINUTE).target.history
    unheard = replace(history, notified=history.notified.unheard())
    later = [World(history=each).serving().run(3 * MINUTE) for each in (history, unheard)]
    assert list(map(kinds, later)) == [[], ["closing"]]


def test_a_stop_closes_the_outage_only_if_the_server_serves():
    down, back = crash(World()), crash(World()).serving().run(5)
    for world in (down, back):
        world.feed(seen.StopRequested(15))
    assert [kinds(down), kinds(back)] == [["opening"], ["opening", "stopping"]]


def test_it_does_not_close_while_the_server_is_in_doubt():
    world = crash(World()).serving().run(MINUTE + 25)
    world.server.stall()
    world.verdict()
    assert kinds(world.serving()) == ["opening"]


@pytest.mark.parametrize(
    "takeover", [seen.HoldRequested(3 * 3600, None, None), seen.StoppedExternally("stopped")]
)
def test_an_operator_who_has_taken_over_is_not_reminded(takeover):
    world = crash(Attached())
    world.until(lambda: world.server is None)
    world.feed(takeover)
    assert kinds(world.run(70 * MINUTE)) == ["opening"]


def test_an_observer_tells_of_a_hang_and_of_its_end():
    world = World(observing=True).serving()
    world.server.freeze(WORKER)
    world.verdict()
    world.run(10).server.cure()
    assert kinds(world.serving().run(3 * MINUTE)) == ["opening", "closing"]
    assert sent(world)[0].incident.observed
