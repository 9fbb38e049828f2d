"""Remedies are proved by load and paid back, at launches that happen anyway or in a window."""

import json
from dataclasses import asdict, replace
from datetime import UTC, datetime

import pytest
from pydantic import TypeAdapter

from tests.timeline import LAUNCH, WORKER, Attached, World, policy
from tests.unit.test_containers import NO_ROOM, crashing
from tests.unit.test_recovery import freeze_and_recover, hangs_at_first_request, p2p_is_off
from vllm_supervisor.control.planned import whose_turn
from vllm_supervisor.model import observations as seen
from vllm_supervisor.model.history import History
from vllm_supervisor.model.states import UsageError

HOUR, DAY = 3600, 86400
NIGHTLY = 'maintenance: {start: "03:00", length: 1h}'
BUSY_GPU = (
    "ValueError: Free memory on device (10.0/79.0 GiB) on startup is less than desired GPU memory"
    " utilization (0.9, 71.1 GiB). Decrease GPU memory utilization or reduce GPU memory used by"
    " other processes."
)


def skip(world, seconds):
    """Time in which nothing happens."""
    world.now += seconds
    return world.run(5)


def restarted(world):
    world.feed(seen.RestartRequested(0))
    launches = len(world.launches)
    world.until(lambda: len(world.launches) > launches)
    return world.serving()


def cured(**options):
    world = World(on_launch=hangs_at_first_request(unless=p2p_is_off), **options).serving()
    assert world.status.remedies == ("no-p2p",)
    return world


def days_left(world):
    return [round((loan.until - world.now) / DAY) for loan in world.status.loans]


def with_clients(world, seconds):
    world.serving().server.engines[0].requests = 4
    return world.run(seconds)


def test_our_own_probes_do_not_prove_a_remedy_for_a_failure_under_load():
    world = World()
    for _ in range(2):
        with_clients(world, 60).server.freeze(WORKER + 1)
        world.verdict()
    assert world.serving().run(1800).status.on_probation == ("piecewise-graphs",)
    assert with_clients(world, 560).status.on_probation
    assert not world.run(80).status.on_probation


def test_the_same_failure_takes_back_a_proven_remedy():
    world = World()
    freeze_and_recover(world)
    freeze_and_recover(world)
    assert not world.serving().run(700).status.on_probation
    incident = freeze_and_recover(world)
    assert incident.remedies == ("enforce-eager",)
    assert incident.action_reason.startswith("taking back piecewise-graphs")


def test_after_days_of_service_the_same_failure_is_a_first_one_again():
    world = World()
    freeze_and_recover(world)
    freeze_and_recover(world)
    incident = freeze_and_recover(skip(world.serving().run(700), 3 * DAY))
    assert (incident.action, incident.remedies) == ("restart", ())


def test_a_healthy_server_keeps_its_remedy_until_a_launch_after_a_day():
    world = cured()
    assert restarted(skip(world, DAY - HOUR)).status.remedies == ("no-p2p",)
    launches = len(world.launches)
    assert len(skip(world, 30 * DAY).run(600).launches) == launches

    world.on_launch = lambda server: None
    assert restarted(world).status.remedies == ()
    assert world.launches[-1] == world.launches[0]


def test_the_incident_of_another_failure_says_that_the_relaunch_went_without():
    world = skip(cured(), DAY)
    world.on_launch = lambda server: None
    world.server.exit(1)
    world.serving()
    assert world.launches[-1] == world.launches[0]
    assert world.incidents[-1].remedies == ()
    assert "P2P" not in world.incidents[-1].launch_after


def test_each_relapse_brings_the_cure_back_at_once_for_twice_as_long():
    world = cured()
    for days in (1, 2, 4):
        assert days_left(world) == [days]
        incidents = len(world.incidents)
        restarted(skip(world, days * DAY))
        [relapse] = world.incidents[incidents:]
        assert (relapse.action, relapse.remedies) == ("fallback", ("no-p2p",))


def test_a_trial_that_fails_in_another_way_gets_the_cure_back_and_is_no_reason_to_give_up():
    world = skip(cured(), DAY)
    world.on_launch = crashing("vllm: error: unrecognized arguments: --x", unless=p2p_is_off)
    assert restarted(world).status.remedies == ("no-p2p",)
    assert world.incidents[-1].action == "fallback"


def test_an_outside_cause_is_a_relapse_only_if_it_lasts():
    def is_smaller(launch):
        return "--gpu-memory-utilization" in launch.argv

    world = skip(World(on_launch=crashing(BUSY_GPU, unless=is_smaller)).serving(), DAY)
    remedies, free_at = world.status.remedies, world.now + 30
    world.on_launch = crashing(BUSY_GPU, unless=lambda _: world.now > free_at)
    assert remedies
    assert restarted(world).status.remedies == ()

    world = skip(World(on_launch=crashing(BUSY_GPU, unless=is_smaller)).serving(), DAY)
    assert (restarted(world).status.remedies, days_left(world)) == (remedies, [2])


def test_after_a_combined_rung_remedies_are_dropped_one_by_one_down_to_the_smallest_cure():
    def needs_two(launch):
        return p2p_is_off(launch) and "--enforce-eager" in launch.argv

    world = World(on_launch=hangs_at_first_request(unless=needs_two)).serving()
    assert world.status.remedies == ("no-p2p", "no-async-scheduling", "enforce-eager")
    tried = []
    for _ in range(4):
        launches = len(world.launches)
        restarted(skip(world, days_left(world)[0] * DAY))
        launch = world.launches[launches]
        flags = ("--no-async-scheduling", "--enforce-eager")
        tried.append((p2p_is_off(launch), *(flag in launch.argv for flag in flags)))
    assert tried == [(True, True, False), (True, False, True), (False, False, True), (False,) * 3]
    assert set(world.status.remedies) == {"no-p2p", "enforce-eager"}


def test_a_repayment_is_stored_and_a_later_run_knows_the_cure():
    first = skip(cured(), DAY)
    first.on_launch = lambda server: None
    stored = json.dumps(asdict(restarted(first).target.history))
    second = cured(history=TypeAdapter(History).validate_json(stored))
    assert [incident.action for incident in second.incidents] == ["fallback"]


# A container that the user makes again.


def cured_container():
    def has_room(launch):
        return launch.container != LAUNCH.container

    world = Attached(on_launch=crashing(NO_ROOM, unless=has_room)).serving()
    world.on_launch = lambda server: None
    world.feed(seen.StoppedExternally("removed"))
    return world


def test_a_container_that_is_made_again_gets_its_cure_before_it_has_loaded():
    world = cured_container()
    incidents = len(world.incidents)
    status = world.find(LAUNCH, is_new=True).serving().status
    assert (status.remedies, len(world.incidents)) == (("larger-shm",), incidents)
    assert world.launches[-1].container != LAUNCH.container


def test_one_that_already_serves_is_left_alone_until_the_failure_returns():
    world = cured_container()
    world.on_launch = lambda server: setattr(server, "up_at", 0)
    assert world.find(LAUNCH, is_new=True).serving().run(60).status.remedies == ()
    assert world.launches[-1] == LAUNCH


def test_one_with_another_image_begins_without_remedies():
    other = replace(LAUNCH, container={**LAUNCH.container, "image": "sha256:newer"})
    world = cured_container().find(other, is_new=True).serving()
    assert (world.status.remedies, world.launches[-1]) == ((), other)


# The maintenance window. A timeline begins at 00:16 on a Thursday.


def until_window(world, day, hour=3):
    return skip(world, day * DAY + hour * HOUR - 60 - world.now)


def test_a_loan_that_is_due_is_tried_in_the_window_after_a_drain():
    world = cured(rules=NIGHTLY)
    world.on_launch, launches = (lambda server: None), len(world.launches)
    assert len(until_window(world, 0).run(HOUR + 120).launches) == launches  # not due yet

    coming = until_window(world, 1).status.next
    assert coming.step == "restart for maintenance"
    assert DAY + 3 * HOUR <= coming.at <= DAY + 3.5 * HOUR
    skip(world, coming.at - world.now - 10).server.engines[0].requests = 2
    assert "draining" in world.run(60).status.reason
    assert (world.status.ready, len(world.launches)) == (False, launches)
    world.server.engines[0].requests = 0
    assert world.serving().launches[launches:] == [world.launches[0]]
    assert (world.target.counters.restarts["maintenance"], world.status.next) == (1, None)


def test_a_relapse_in_the_window_is_not_tried_again_there():
    world = cured(rules=f"{NIGHTLY}\nrecovery: {{loan: 1m}}")
    launches = len(world.launches)
    until_window(world, 0).run(HOUR + 120)
    assert (len(world.launches), world.status.remedies) == (launches + 2, ("no-p2p",))


@pytest.mark.parametrize(("every", "days"), [("1d", [1, 2, 3, 4]), ("2d", [2, 4])])
def test_a_scheduled_restart_comes_once_in_its_window(every, days):
    world = World(rules=f'maintenance: {{start: "00:10", length: 10m, restart_every: {every}}}')
    for day in range(1, 5):
        skip(world.serving(), day * DAY + 540 - world.now).run(720)
    assert [at // DAY for at in world.launched_at[1:]] == days
    assert all(600 <= at % DAY <= 1200 for at in world.launched_at[1:])


@pytest.mark.parametrize("obstacle", ["hold", "observing"])
def test_the_window_restarts_nothing_that_is_held_or_observed(obstacle):
    rules = 'maintenance: {start: "03:00", length: 10m, restart_every: 1h}'
    world = until_window(World(rules=rules, observing=obstacle == "observing").serving(), 0)
    if obstacle == "hold":
        world.feed(seen.HoldRequested(700))
    assert len(world.run(900).launches) == 1


def test_in_a_fleet_the_next_target_waits_until_the_last_serves_again():
    rules = 'maintenance: {start: "03:00", length: 1h, restart_every: 1h}'
    worlds = [World(rules=rules, has_maintenance_turn=False).serving() for _ in range(2)]
    first, second = targets = [skip(world, 3.6 * HOUR - world.now).target for world in worlds]
    first.name, second.name = "first", "second"
    assert whose_turn(targets, worlds[0].now) == "first"
    first.has_maintenance_turn = True
    assert worlds[0].run(30).status.state != "serving"
    assert whose_turn(targets, worlds[0].now) == "first"
    assert whose_turn(targets, worlds[0].now + DAY) == "first"
    assert whose_turn(targets, worlds[0].serving().now) == "second"
    first.has_maintenance_turn = False
    worlds[0].server.exit(1)
    assert whose_turn(targets, worlds[0].now) is None


def test_a_window_keeps_its_local_time_and_may_cross_midnight():
    text = 'maintenance: {days: [Saturday], start: "23:30", length: 2h, timezone: Europe/Berlin}'
    sunday = datetime(2026, 3, 21, 23, 45, tzinfo=UTC).timestamp()  # 00:45 there
    openings = policy(text).maintenance.openings(sunday)
    found = [f"{datetime.fromtimestamp(next(openings), UTC):%m-%d %H:%M}" for _ in range(3)]
    assert found == ["03-21 22:30", "03-28 22:30", "04-04 21:30"]


@pytest.mark.parametrize(
    ("window", "problem"),
    [
        ("{start: 3am}", "a time of day"),
        ("{start: 24:00}", "a time of day"),
        ("{length: 1h}", "start"),
        ("{start: 3:00, days: []}", "at least one day"),
        ("{start: 3:00, days: mon-fri}", "a day, such as mon"),
        ("{start: 3:00, length: 25h}", "at most 24h"),
        ("{start: 3:00, timezone: Mars/Base}", "no time zone"),
        ("{start: 3:00, timezone: ../x}", "no time zone"),
    ],
)
def test_a_mistake_in_the_window_is_named(window, problem):
    with pytest.raises(UsageError, match=problem):
        policy(f"maintenance: {window}")
