"""A server that spans nodes, as its leader's core sees it."""

from dataclasses import replace

import pytest

from tests.timeline import API, COLLECTIVE, KERNEL, WORKER, Attached, World, command, policy
from vllm_supervisor.control import requests
from vllm_supervisor.model import actions as do
from vllm_supervisor.model import observations as seen
from vllm_supervisor.model.launch import node_of, on_node
from vllm_supervisor.offline.replay import replay
from vllm_supervisor.store.recordings import decode, encode

FLAGS = "-tp 2 --nnodes 2"
# The two nodes have given out the same pids.
TOP, RANK_1 = on_node(1, API), on_node(1, WORKER)
LOST_PEER = "RuntimeError: [gloo/transport/tcp/pair.cc:553] Connection closed by peer [::1]:9637"


class Group(World):
    def __init__(self, on_launch=None, **options):
        def spread(server):
            del server.processes[WORKER + 1]
            server.add(TOP, on_node(1, 1), "vllm serve")
            server.add(RANK_1, TOP, "VLLM::Worker_TP1")
            if on_launch:
                on_launch(server)

        super().__init__(FLAGS, nodes=2, on_launch=spread, **options)
        self.in_contact = True

    def contact(self, is_there):
        self.in_contact = is_there
        self.feed(seen.Blocked(seen.Blocker.GROUP, None if is_there else "no contact"))
        return self

    def says(self, text, node, name="Worker_TP1", pid=WORKER):
        self.feed(seen.Printed((f"({name} pid={pid}) ERROR 01-01 00:00:00 [a.py:1] {text}",), node))

    def _result(self, action, age):
        result = super()._result(action, age)
        if isinstance(result, seen.ProcessesSampled) and not self.in_contact:
            own = tuple(p for p in result.processes if not node_of(p.pid))
            return seen.ProcessesSampled(own, "no answer", unseen_nodes=(1,))
        return result


def spin(server):
    server.stall()
    server.stacks = {WORKER: COLLECTIVE, RANK_1: KERNEL}


def test_a_rank_is_shown_with_its_node_and_its_pid_there():
    ranks = Group().serving().status.ranks
    assert [(r.rank, r.node, r.pid, r.state) for r in ranks] == [
        (0, 0, WORKER, "ok"),
        (1, 1, WORKER, "ok"),
    ]


@pytest.mark.parametrize(
    ("fault", "cause", "deadline"),
    [
        (lambda server: server.freeze(RANK_1), "silent-rank", 15),
        (spin, "silent-rank", 30),
        (lambda server: (server.stall(), server.processes.pop(RANK_1)), "worker-died", 15),
    ],
)
def test_a_rank_on_another_node_is_named_as_soon_as_one_of_our_own(fault, cause, deadline):
    world = Group().serving()
    fault(world.server)
    incident, seconds = world.verdict()
    assert (incident.cause, incident.ranks) == (cause, (1,))
    assert seconds <= deadline
    evidence = world.run(1).incidents[0].processes
    assert [(p.node, p.pid) for p in evidence if p.rank == 1] == [(1, WORKER)]


def test_a_line_belongs_to_the_node_that_printed_it_and_replays_so():
    world = Group().serving()
    world.server.stall()
    world.says("WorkerProc hit an exception.", node=1)
    incident, _ = world.verdict()
    assert incident.ranks == (1,)
    saved = world.recordings[0]
    again = replay(decode(encode(saved.recording, saved.scrub)), policy()).incident
    assert (again.at, again.cause, again.ranks) == (incident.at, incident.cause, (1,))


def test_a_compile_on_another_node_explains_the_stall():
    world = Group().serving()
    spin(world.server)
    world.server.add(on_node(1, 900), RANK_1, "/usr/bin/ninja -v")
    world.server.keep_using(on_node(1, 900), cpu_seconds=1)
    assert world.run(600).incidents == []


def test_nothing_is_launched_or_judged_until_all_have_joined():
    world = Group().contact(False).run(3 * 3600)
    assert (world.launches, world.incidents, world.status.state) == ([], [], "starting")
    assert requests.refusal(world.target, seen.RestartRequested()) == "no contact"
    assert world.contact(True).serving().incidents == []


def test_lost_contact_alone_changes_nothing():
    world = Group().serving().contact(False).run(3600)
    assert (world.status.ready, world.stops) == (True, [])
    assert [rank.state for rank in world.status.ranks] == ["ok", "unseen"]
    assert world.contact(True).run(60).incidents == []


def test_a_hang_during_lost_contact_fails_readiness_and_is_judged_afterwards():
    world = Group().serving().contact(False)
    world.server.freeze(RANK_1)
    assert (world.run(3600).status.state, world.stops) == ("suspect", [])
    world.in_contact = True
    incident, _ = world.run(4).contact(True).verdict()
    assert "rank 1 (pid 300 on node 1) is stopped" in incident.reason


def test_an_exit_for_want_of_a_node_is_put_down_to_that_and_waits_for_it():
    world = Group().serving().contact(False)
    world.says(LOST_PEER, node=0, name="Worker_TP0")
    world.feed(seen.Exited(0, unseen_nodes=(1,)))
    assert [i.cause for i in world.run(600).incidents] == ["node-lost"]
    assert (len(world.launches), len(world.stops)) == (1, 1)
    assert world.contact(True).serving().status.remedies == ()


def test_our_own_error_keeps_its_name_whoever_is_out_of_contact():
    world = Group().serving().contact(False)
    world.says("torch.OutOfMemoryError: CUDA out of memory.", node=0, name="Worker_TP0")
    world.feed(seen.Exited(0, unseen_nodes=(1,)))
    assert world.incidents[0].cause == "gpu-oom"


def test_the_end_of_another_node_is_named_by_its_own_words():
    world = Group().serving()
    world.says(LOST_PEER, node=0, name="Worker_TP0")
    world.says("Worker proc VllmWorker-1 died unexpectedly", node=1, name="MainProcess", pid=API)
    world.feed(seen.NodeEnded(1, 0))
    (incident,) = world.incidents
    assert (incident.cause, incident.ranks) == ("worker-died", (1,))
    assert incident.reason.endswith("(the server exited with code 0 on node 1)")


def test_a_node_that_is_taken_away_costs_no_remedy_its_place():
    world = Group(on_launch=lambda server: len(server.world.launches) < 3 and server.stall())
    (remedy,) = world.serving().status.remedies
    for _ in range(3):
        world.says(LOST_PEER, node=0, name="Worker_TP0")
        world.feed(seen.NodeEnded(1, None))
        assert world.incidents[-1].cause == "node-lost"
        assert world.run(5).serving().status.remedies == (remedy,)


def test_a_remedy_that_a_node_cannot_apply_gives_way_to_the_next():
    class Scripted(Group):
        def _result(self, action, age):
            if isinstance(action, do.StartServer) and "NCCL_P2P_DISABLE" in action.launch.env:
                return seen.LaunchFailed("launch-failed", "it is inside a script", "no-p2p")
            return super()._result(action, age)

    def hang(server):
        if "--no-async-scheduling" not in server.launch.argv:
            server.stall()

    world = Scripted(on_launch=hang).serving()
    assert (world.status.remedies, len(world.launches)) == (("no-async-scheduling",), 3)


def test_a_stall_that_an_unseen_node_may_explain_lengthens_no_deadline():
    world = Group().serving().contact(False)
    world.server.stall()
    world.run(300).server.cure()
    assert "serving" not in world.run(10).contact(True).run(10).target.history.cleared_stalls


def test_a_member_s_end_is_no_failure_while_the_leader_is_being_stopped_too():
    world = Group().serving()
    world.feed(seen.Suspended("told to stop"))
    world.feed(seen.NodeEnded(1, None))
    assert (world.run(30).incidents, world.stops) == ([], [])


def test_an_observer_of_one_node_does_not_take_the_wait_for_the_others_for_a_hang():
    def never_up(server):
        server.up_at = float("inf")

    assert World(FLAGS, on_launch=never_up, observing=True).run(3 * 3600).incidents == []
    assert Group(on_launch=never_up).verdict()[0].cause == "startup-stall"


def test_one_node_of_many_is_left_untouched_by_a_supervisor_without_a_group():
    world = Attached(command(f"vllm serve model {FLAGS}").launch).run(3600)
    assert (world.status.state, world.launches) == ("failed", [])
    assert "spans nodes" in world.status.reason


class Sidecar(World):
    def __init__(self, **options):
        super().__init__(attached=True, stays_alive=True, **options)
        self.given = self.target.launch
        self.offer()

    def offer(self, **env):
        self.feed(seen.Discovered(replace(self.given, env=env), None))
        return self


def test_a_restarted_container_is_started_again_with_its_remedies():
    world = Sidecar(on_launch=lambda server: len(server.world.launches) < 3 and server.stall())
    remedied = world.serving().launches[-1]
    world.server = None
    world.feed(seen.StoppedExternally("told to stop"))
    assert world.run(60).offer().serving().launches[-2:] == [remedied, remedied]


def test_a_restarted_container_does_not_make_a_failed_server_load_again():
    def bad_flag(server):
        server.world.feed(seen.Printed(("vllm: error: unrecognized arguments: --x",)))
        server.exit(2)

    world = Sidecar(on_launch=bad_flag).run(60)
    assert world.status.state == "failed"
    assert len(world.offer(SERVICE_HOST="new").run(7200).launches) == 1


def test_a_relaunch_has_the_key_that_the_restarted_container_has():
    world = Sidecar().serving()
    world.feed(seen.Blocked(seen.Blocker.RUNTIME, "no launcher"))
    world.server.exit(-9)
    assert len(world.run(600).offer(VLLM_API_KEY="new").launches) == 1
    world.feed(seen.Blocked(seen.Blocker.RUNTIME, None))
    assert world.serving().launches[-1].env == {"VLLM_API_KEY": "new"}


def test_an_operator_s_restart_stops_before_it_starts():
    world = Sidecar().serving()
    world.feed(seen.RestartRequested(0))
    orders = [
        a for a in world.run(1).serving().actions if isinstance(a, do.StartServer | do.StopServer)
    ]
    assert list(map(type, orders)) == [do.StartServer, do.StopServer, do.StartServer]
