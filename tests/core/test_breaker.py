"""Many targets in virtual time, with the breaker over them as the daemon has it."""

from tests.timeline import API, TICK, WORKER, World, policy
from vllm_supervisor.control.breaker import Breaker
from vllm_supervisor.model.observations import Deferred


class Fleet:
    def __init__(self, size):
        self.worlds = [World(stays_alive=True).serving() for _ in range(size)]
        for number, world in enumerate(self.worlds):
            world.target.name = f"t{number}"
        self.breaker, self.most_starting = Breaker(), 0

    def run(self, seconds):
        for _ in range(int(seconds / TICK)):
            for world in self.worlds:
                world.run(TICK)
            targets = [world.target for world in self.worlds]
            waiting = self.breaker.waiting(targets, policy().breaker, self.worlds[0].now)
            for world in self.worlds:
                if (waits := world.target.name in waiting) != bool(world.target.deferral):
                    world.feed(Deferred("breaker", "it waits" if waits else None))
            starting = sum(target.state == "starting" for target in targets)
            self.most_starting = max(self.most_starting, starting)
        return self

    @property
    def launches(self):
        return [len(world.launches) for world in self.worlds]

    @property
    def all_ready(self):
        return all(world.status.ready for world in self.worlds)


def test_when_all_seem_hung_one_is_restarted_and_those_that_recover_were_never_touched():
    fleet = Fleet(6)
    for world in fleet.worlds:
        world.server.freeze(API)
    fleet.run(30)
    assert fleet.launches == [2, 1, 1, 1, 1, 1]
    assert fleet.worlds[1].status.state == "suspect"
    assert fleet.worlds[1].status.reason.endswith("; it waits")
    for world in fleet.worlds[1:]:
        world.server.cure()
    assert fleet.run(60).all_ready
    assert fleet.launches == [2, 1, 1, 1, 1, 1]
    assert not fleet.breaker.is_open


def test_when_all_crash_they_come_back_in_growing_turns():
    fleet = Fleet(16)
    for world in fleet.worlds:
        world.server.exit(1)
    relaunched = [sum(fleet.run(seconds).launches) - 16 for seconds in (20, 30, 30)]
    assert relaunched == [1, 3, 7]
    assert fleet.run(90).all_ready


def test_a_hopeless_target_does_not_keep_the_others_waiting():
    fleet = Fleet(4)
    fleet.worlds[0].on_launch = lambda server: server.exit(1)
    for world in fleet.worlds:
        world.server.exit(1)
    fleet.run(150)
    assert [world.status.state for world in fleet.worlds] == ["failed", *["serving"] * 3]


def test_a_turn_that_never_ends_is_passed_on():
    def never_up(server):
        server.up_at = float("inf")
        server.compile(0)

    fleet = Fleet(3)
    fleet.worlds[0].on_launch = never_up
    for world in fleet.worlds:
        world.server.exit(1)
    assert fleet.run(590).launches == [2, 1, 1]
    assert fleet.run(90).launches == [2, 2, 2]


def test_a_few_failures_among_many_are_restarted_at_once():
    fleet = Fleet(8)
    for world in fleet.worlds[:3]:
        world.server.freeze(WORKER)
    assert fleet.run(60).all_ready
    assert fleet.most_starting == 3
