"""Servers that span nodes: a real daemon on each node, and the simulator under them."""

import json
import signal
from contextlib import suppress
from threading import Event

import psutil
import pytest

from tests.e2e.scenarios.groups import SECRET, Group, in_contact, out_of_contact, servers
from tests.harness import alive, cli, in_background, steady
from tests.integration.simulated import QUICK
from vllm_supervisor.simulator.faults import Fault


def blame(incident):
    return incident["cause"], incident["ranks"]


def evidence(incident, rank):
    return next(process for process in incident["processes"] if process["rank"] == rank)


def test_a_late_node_is_waited_for_and_its_frozen_rank_is_named(tmp_path):
    with Group(tmp_path, size=3, ranks=6) as group:
        early, leader = group.start(1), group.start(0)
        leader.wait_for(lambda: leader.status() and in_contact(leader, 1))
        early.wait_for(lambda: "node 2" in early.status()["reason"])
        assert "waiting for node 2" in leader.ask("status")
        refused = cli("restart", "--state-dir", leader.state_dir)
        assert (refused.returncode, "node 2" in refused.stderr) == (2, True)
        assert (servers(leader, early), leader.ready()) == ([], False)

        late = group.start(2)
        ranks = leader.wait_for_ranks(6)
        assert [rank["node"] for rank in leader.status()["ranks"]] == [0, 0, 1, 1, 2, 2]
        assert set(ranks[4:]) < set(servers(late))
        assert (group.answers(), leader.incidents()) == (True, [])

        old = servers(leader, early, late)
        ranks[5].send_signal(signal.SIGSTOP)
        incident = leader.wait_for_incident(1, "recovered")
        assert blame(incident) == ("silent-rank", [5])
        assert f"pid {ranks[5].pid} on node 2" in incident["reason"]
        frozen = evidence(incident, 5)
        assert (frozen["node"], frozen["pid"], frozen["status"]) == (2, ranks[5].pid, "stopped")
        assert (group.answers(), alive(old)) == (True, [])
        replayed = leader.ask("replay", 1, "--json", "--policy", leader.folder / "policy.yaml")
        assert json.loads(replayed)["same"]


def test_the_wait_for_a_node_is_logged_and_timed(tmp_path):
    with Group(tmp_path) as group:
        leader = group.start(0)
        leader.wait_for(lambda: "waiting for node 1" in leader.status().get("reason", ""))
        assert leader.metric("state_duration_seconds") > 0
        leader.wait_for(lambda: any("waiting for node 1" in e["reason"] for e in leader.events()))


def test_a_spinning_remote_rank_is_named_and_the_remedy_reaches_both_nodes(tmp_path):
    cure = "NCCL_P2P_DISABLE=1"
    with Group(tmp_path, faults=[Fault("spin", "first-request", 1, unless=cure)]) as group:
        leader, member = group.start_all()
        incident = leader.wait_for_incident(2, "recovered")
        assert [(*blame(each), each["action"]) for each in leader.incidents()] == [
            ("silent-rank", [1], "restart"),
            ("silent-rank", [1], "fallback"),
        ]
        assert "launch_kernel" in evidence(incident, 1)["stack"][0]
        assert group.answers()
        for daemon in (leader, member):
            status = daemon.wait_until("serving", remedies=["no-p2p"])
            assert psutil.Process(status["pid"]).environ()["NCCL_P2P_DISABLE"] == "1"


def test_a_remote_rank_that_hangs_before_its_first_line_is_named(tmp_path):
    policy = QUICK.replace("hangs:", "hangs:\n  nccl-init-hang: {when: {unexplained_for: 3s}}")
    with Group(tmp_path, faults=[Fault("sleep", "init", 1)], policy=policy) as group:
        leader, member = group.start_all()
        member.wait_for(lambda: len(servers(member)) == 2)
        leader.wait_for(lambda: "waiting" in [rank["state"] for rank in leader.status()["ranks"]])
        leader.wait_for(lambda: len(leader.status()["ranks"]) == 2, seconds=5)
        assert blame(leader.wait_for_incident(1)) == ("silent-rank", [1])


def test_a_remedy_that_is_a_flag_is_added_to_each_nodes_own_command(tmp_path):
    policy = f"{QUICK}causes: {{silent-rank: {{ladder_while: {{warming: [enforce-eager]}}}}}}"
    fault = Fault("sleep", "first-request", 1, unless="--enforce-eager")
    with Group(tmp_path, faults=[fault], policy=policy) as group:
        daemons = group.start_all()
        daemons[0].wait_for_incident(2, "recovered")
        for node, daemon in enumerate(daemons):
            top = psutil.Process(daemon.wait_until("serving")["pid"])
            assert top.cmdline() == [*group.command(node), "--enforce-eager"]


def test_no_node_starts_again_until_the_slowest_has_stopped(tmp_path):
    with Group(tmp_path, policy=QUICK.replace("failed_grace: 0.2s", "failed_grace: 2s")) as group:
        daemons = leader, _ = group.start_all()
        for number, slow in enumerate(reversed(daemons), 1):
            leader.wait_for_ranks(2)
            old = set(servers(*daemons))
            for process in servers(slow):  # deaf to SIGTERM, so they last for the whole grace
                process.send_signal(signal.SIGSTOP)
            leader.wait_for(lambda: set(servers(*daemons)) - old)  # noqa: B023
            assert not alive(old)
            leader.wait_for_incident(number, "recovered")
        assert group.answers()


def test_a_member_out_of_contact_kills_nothing_and_the_hang_is_found_on_its_return(tmp_path):
    with Group(tmp_path) as group:
        leader, member = group.start_all()
        ranks, old = leader.wait_for_ranks(2), servers(leader, member)
        with out_of_contact(member):
            leader.wait_for(lambda: not in_contact(leader, 1))
            assert (group.answers(), leader.ready()) == (True, True)
            refused = cli("restart", "--state-dir", leader.state_dir)
            assert (refused.returncode, "node 1" in refused.stderr) == (2, True)

            ranks[0].send_signal(signal.SIGSTOP)  # which the leader sees for itself
            leader.wait_for(lambda: leader.metric("rank_silence_seconds", rank="0") > 3)
            assert (alive(old), leader.incidents(), leader.ready()) == (old, [], False)
        assert blame(leader.wait_for_incident(1, "recovered")) == ("silent-rank", [0])
        assert (group.answers(), alive(old)) == (True, [])


def test_a_leader_out_of_contact_kills_nothing_and_finds_a_later_hang(tmp_path):
    with Group(tmp_path) as group:
        leader, member = group.start_all()
        ranks, old = leader.wait_for_ranks(2), servers(leader, member)
        assert in_contact(member, 0)
        with out_of_contact(leader):
            member.wait_for(lambda: not in_contact(member, 0))
            assert (group.answers(), alive(old)) == (True, old)
        member.wait_for(lambda: in_contact(member, 0) and in_contact(leader, 1))
        canaries = leader.metric("canaries_total", reply="answered")
        leader.wait_for(lambda: leader.metric("canaries_total", reply="answered") > canaries + 2)
        assert (alive(old), leader.incidents()) == (old, [])

        ranks[1].send_signal(signal.SIGSTOP)
        assert blame(leader.wait_for_incident(1, "recovered")) == ("silent-rank", [1])
        assert (group.answers(), alive(old)) == (True, [])


def test_a_killed_remote_worker_is_blamed_and_not_the_rank_that_lost_it(tmp_path):
    with Group(tmp_path) as group:
        leader, member = group.start_all()
        ranks, old = leader.wait_for_ranks(2), servers(leader, member)
        ranks[1].kill()
        assert blame(leader.wait_for_incident(1, "recovered")) == ("worker-died", [1])
        assert (group.answers(), alive(old), len(leader.incidents())) == (True, [], 1)


def lose_power(daemon):
    for process in [daemon.process, *daemon.tree()]:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def test_no_node_s_server_ends_with_its_supervisor(tmp_path):
    with Group(tmp_path) as group:
        leader, member = both = group.start_all()
        leader.wait_for_ranks(2)
        processes = servers(*both)
        with steady(group.answers):
            for daemon in (member, leader):
                daemon.stop(signal.SIGKILL)
                daemon.run()
                daemon.logged("attach")
                leader.wait_for(lambda: leader.ready() and in_contact(leader, 1))
        assert (alive(processes), leader.incidents()) == (processes, [])
        psutil.Process(leader.wait_for_ranks(2)[1].pid).send_signal(signal.SIGSTOP)
        assert blame(leader.wait_for_incident(1, "recovered")) == ("silent-rank", [1])
        assert not alive(processes)


def test_a_member_that_comes_back_without_its_server_is_a_lost_node(tmp_path):
    rare_canaries = QUICK.replace("canary_after: 0.3s", "canary_after: 1h")  # so node 0 stays up
    with Group(tmp_path, policy=rare_canaries) as group:
        leader, member = group.start_all()
        leader.wait_for_ranks(2)
        ours = servers(leader)
        lose_power(member)
        leader.wait_for(lambda: not in_contact(leader, 1))
        assert (alive(ours), leader.incidents()) == (ours, [])

        group.start(1)
        incident = leader.wait_for_incident(1, "recovered")
        assert (incident["cause"], "node 1" in incident["reason"]) == ("node-lost", True)
        assert (group.answers(), alive(ours)) == (True, [])


def test_a_leader_that_falls_with_a_lost_node_is_not_launched_without_it(tmp_path):
    with Group(tmp_path) as group:
        leader, member = group.start_all()
        leader.wait_for_ranks(2)
        ours = servers(leader)
        lose_power(member)  # rank 0 raises at the next canary, and node 0 exits
        assert blame(leader.wait_for_incident(1)) == ("node-lost", [])
        leader.wait_for(lambda: not alive(ours) and leader.metric("state_duration_seconds") > 2)
        assert (servers(leader), "node 1" in leader.status()["reason"]) == ([], True)

        group.start(1)
        leader.wait_for_incident(1, "recovered")
        assert (group.answers(), len(leader.events("launch"))) == (True, 2)


def test_a_leader_that_comes_back_without_its_server_replaces_the_members_too(tmp_path):
    with Group(tmp_path) as group:
        leader, member = group.start_all()
        leader.wait_for_ranks(2)
        theirs = servers(member)
        lose_power(leader)
        member.wait_for(lambda: not in_contact(member, 0))
        assert alive(theirs) == theirs

        group.start(0).wait_for_ranks(2)
        assert (group.answers(), alive(theirs)) == (True, [])


def test_strangers_are_refused_with_the_reason_and_disturb_nothing(tmp_path):
    with Group(tmp_path, ranks=4) as group:
        leader, member = group.start_all()
        leader.wait_for_ranks(4)
        old = servers(leader, member)
        strangers = {
            "secret": group.start(1, name="wrong-secret", secret=SECRET[::-1]),
            "2 nodes, not 4": group.start(1, name="wrong-size", size=4),
            "already": group.start(1, name="same-rank"),
        }
        for why, stranger in strangers.items():
            stranger.wait_for(lambda: why in stranger.status().get("reason", ""))  # noqa: B023
            assert (servers(stranger), stranger.ready()) == ([], False)
        assert (group.answers(), alive(old), leader.incidents()) == (True, old, [])
        assert (in_contact(leader, 1), in_contact(member, 0)) == (True, True)
    written = [path.read_bytes() for path in tmp_path.glob("*/**/*.*") if path.is_file()]
    assert not [content for content in written if SECRET.encode() in content]


@pytest.mark.parametrize(("secret", "why"), [(None, "spans nodes"), ("fifteen letters", "16")])
def test_a_node_is_not_run_without_a_good_secret(tmp_path, secret, why):
    group = Group(tmp_path)
    options = ["--state-dir", tmp_path / "state"]
    if secret:
        (tmp_path / "secret").write_text(secret)
        options += ["--group-secret", tmp_path / "secret", "--leader", group.address]
    done = cli("run", *options, "--", *group.command(0))
    assert (done.returncode, done.stdout) == (2, "")
    assert why in done.stderr.replace(str(tmp_path), "")


def test_giving_up_stops_every_node(tmp_path):
    policy = QUICK.replace("recovery: {", "recovery: {budget: {restarts: 1}, ")
    with Group(tmp_path, policy=policy) as group:
        leader, member = group.start_all()
        leader.wait_for_ranks(2)[1].send_signal(signal.SIGSTOP)
        leader.wait_for_incident(1, "recovered")
        ranks, old = leader.wait_for_ranks(2), servers(leader, member)
        ranks[1].send_signal(signal.SIGSTOP)
        leader.wait_until("failed", pid=None)
        assert (alive(old), servers(member)) == ([], [])


def test_the_operator_restarts_all_nodes_from_the_leader_and_none_from_a_member(tmp_path):
    with Group(tmp_path) as group:
        leader, member = group.start_all()
        leader.wait_for_ranks(2)
        old = servers(leader, member)
        member.wait_until("serving")
        for control in ("restart", "hold", "reset"):
            refused = cli(control, "--state-dir", member.state_dir)
            assert (refused.returncode, "node 0" in refused.stderr) == (2, True)
        leader.ask("hold")
        member.wait_until("held")
        leader.ask("resume")
        assert alive(old) == old

        leader.ask("restart")
        leader.wait_until("serving", restarts=1)
        assert (group.answers(), alive(old), leader.incidents()) == (True, [], [])

        new = servers(leader, member)
        assert leader.stop() == 0
        assert not alive(new)


def test_restarted_sidecars_adopt_their_nodes_and_still_find_a_hang(tmp_path):
    with Group(tmp_path) as group:
        launchers = [group.start_launcher(node) for node in (0, 1)]
        sidecars = [group.start_sidecar(node) for node in (0, 1)]
        ranks, enough = sidecars[0].wait_for_ranks(2), Event()
        old = [process for launcher in launchers for process in launcher.children(recursive=True)]

        def client():
            while not enough.is_set():
                assert group.answers()

        requests = in_background(client)
        for nodes in ([1], [0], [0, 1]):
            for node in nodes:
                sidecars[node].stop(signal.SIGKILL)
            for node in nodes:
                sidecars[node] = group.start_sidecar(node)
            leader, member = sidecars
            member.wait_until("serving")
            leader.wait_for(lambda: leader.status() and in_contact(leader, 1))  # noqa: B023
            assert leader.wait_for_ranks(2) == ranks
            assert (alive(old), leader.incidents()) == (old, [])
        enough.set()
        requests.result(leader.patience)

        ranks[1].send_signal(signal.SIGSTOP)
        assert blame(leader.wait_for_incident(1, "recovered")) == ("silent-rank", [1])
        assert (group.answers(), alive(old), alive(launchers)) == (True, [], launchers)


@pytest.mark.parametrize("node", [0, 1])
def test_a_container_that_is_stopped_and_comes_back_costs_one_launch(tmp_path, node):
    with Group(tmp_path) as group:
        launchers = [group.start_launcher(each) for each in (0, 1)]
        leader, _ = (group.start_sidecar(each) for each in (0, 1))
        ranks = leader.wait_for_ranks(2)
        launchers[node].terminate()  # as the kubelet does
        launchers[node].wait(leader.patience)
        leader.wait_for(lambda: not alive(ranks) and "launcher" in leader.status()["reason"])
        assert len(leader.events("launch")) == 1

        group.start_launcher(node)
        leader.wait_until("serving")
        assert (group.answers(), len(leader.events("launch"))) == (True, 2)
