"""Many targets in virtual time, with the breaker over them as the daemon has it."""

from tests.timeline import API, TICK, WORKER, World, command, policy
from vllm_supervisor.control.breaker import Breaker
from vllm_supervisor.control.launches import Reloaded
from vllm_supervisor.model.observations import Blocked, Blocker


class Fleet:
    def __init__(self, size, *, serving=True, rules="default"):
        self.worlds = [World(rules=rules, stays_alive=True) for _ in range(size)]
        for number, world in enumerate(self.worlds):
            world.target.name = f"t{number}"
            if serving:
                world.serving()
        self.breaker, self.most_starting = Breaker(), 0

    def run(self, seconds):
        for _ in range(int(seconds / TICK)):
            for world in self.worlds:
                world.run(TICK)
            targets = [world.target for world in self.worlds]
            waiting = self.breaker.blocked_targets(targets, policy().breaker, self.worlds[0].now)
            for world in self.worlds:
                if (waits := world.target.name in waiting) != bool(world.target.blockers):
                    world.feed(Blocked(Blocker.BREAKER, "it waits" if waits else None))
            starting = sum(target.published.state == "starting" for target in targets)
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


def test_start_ups_that_stall_together_are_not_all_killed():
    fleet = Fleet(4, serving=False)
    for world in fleet.worlds:
        world.run(1).server.up_at = float("inf")
    assert fleet.run(200).launches == [2, 1, 1, 1]
    assert [len(world.incidents) for world in fleet.worlds] == [1, 0, 0, 0]


def test_a_dead_server_does_not_wait_for_those_that_are_only_suspect():
    fleet = Fleet(3)
    for world in fleet.worlds[:2]:
        world.server.stall()
    fleet.run(30).worlds[2].server.exit(1)
    assert fleet.run(10).launches == [1, 1, 2]


def test_targets_that_were_given_up_on_neither_hide_a_storm_nor_end_it():
    def hopeless(server):
        server.say("CUDA driver version is insufficient for CUDA runtime version", WORKER, "ERROR")
        server.exit(1)

    fleet = Fleet(7, rules="causes: {cuda-driver-mismatch: {restart: never}}")
    for world in fleet.worlds[:4]:
        hopeless(world.server)
    fleet.run(600).worlds[4].on_launch = hopeless
    for world in fleet.worlds[4:]:
        world.server.freeze(WORKER)
    assert fleet.run(30).launches[4:] == [2, 2, 1]
    assert fleet.worlds[4].status.state == "failed"


def test_a_changed_command_waits_its_turn_too():
    fleet = Fleet(4)
    for world in fleet.worlds:
        world.feed(Reloaded(policy(), command("vllm serve other").launch))
        world.server.exit(1)
    assert fleet.run(20).launches == [2, 1, 1, 1]
    assert fleet.worlds[0].launches[-1].argv[-1] == "other"
