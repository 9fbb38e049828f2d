"""Servers that hang before they have served."""

import json
import socket
import time
from datetime import datetime

import pytest

from tests.e2e.real_vllm.server import RealVllm
from tests.harness import alive, cli, free_port
from vllm_supervisor.simulator.faults import Fault


def test_the_default_policy_cures_a_first_request_that_hangs_at_every_start(tmp_path, report):
    fault = Fault("spin", "first-request", rank=1, unless="NCCL_P2P_DISABLE=1")
    with RealVllm(tmp_path, "-tp", "2", faults=[fault]) as server:
        server.wait_until("serving")
        assert server.complete() == 2
        status = json.loads(cli("status", "--json", "--state-dir", server.state_dir).stdout)
        assert status["targets"][0]["remedies"] == ["no-p2p"]
        assert status["targets"][0]["restarts"] == 2
        assert server.metric("remedy_active", remedy="no-p2p") == 1
        server.wait_for_incident(2, "recovered")
        incidents = server.incidents()
        assert [(i["ranks"], i["action"]) for i in incidents] == [
            ([1], "restart"),
            ([1], "fallback"),
        ]
        warming = next(event for event in server.events("state") if event["state"] == "warming")
        asked_at = datetime.fromisoformat(warming["timestamp"]).timestamp()
        report("verdict", incidents[0]["at"] - asked_at)


@pytest.mark.variant
def test_a_rank_hangs_during_start_up(tmp_path, report):
    token = tmp_path / "once"
    token.touch()
    fault = Fault("sleep", "init", rank=1, token=str(token))
    with RealVllm(tmp_path, "-tp", "2", faults=[fault]) as server:
        server.wait_for(lambda: not token.exists())
        hung_at, processes = time.time(), server.tree()
        incident = server.wait_for_incident(1, "recovered")
        report("verdict", incident["at"] - hung_at)
        assert (incident["cause"], incident["ranks"]) == ("silent-rank", [1])
        assert incident["rule"] == "silent-rank-at-start"
        assert server.complete() == 2
        assert not alive(processes)


@pytest.mark.variant
def test_five_ranks_for_twelve_heads_end_as_four(tmp_path):
    with RealVllm(tmp_path, "-tp", "5") as server:
        assert len(server.wait_for_ranks(4)) == 4
        assert server.complete() == 2
        (incident,) = server.incidents()
        assert (incident["cause"], incident["action"]) == ("tp-shape-mismatch", "fallback")
        assert incident["launch_after"].endswith("--tensor-parallel-size 4")
        replayed = cli("replay", 1, "--json", "--state-dir", server.state_dir)
        assert json.loads(replayed.stdout)["same"]


def test_a_mistyped_flag_gets_one_launch(tmp_path):
    with RealVllm(tmp_path, "--enforce-eagre") as server:
        assert server.exit_code() == 3
    assert [incident["cause"] for incident in server.incidents()] == ["bad-arguments"]
    assert json.loads(cli("diagnose", server.stderr, "--json").stdout)["cause"] == "bad-arguments"


@pytest.mark.variant
def test_a_port_that_is_held_for_a_minute_is_outlasted(tmp_path, report):
    holder = socket.create_server(("127.0.0.1", port := free_port()))
    with holder, RealVllm(tmp_path, port=port) as server:
        free_at = time.time() + 60
        server.wait_for(lambda: time.time() > free_at)  # here the passing of time is the condition
        holder.close()
        assert server.wait_until("serving")["remedies"] == []
        assert server.complete() == 2
        launches = server.events("launch")
        assert {event["reason"] for event in launches} == {"as given"}
        assert len(server.events("give-up")) == 1
        launched_at = datetime.fromisoformat(launches[-1]["timestamp"]).timestamp()
        report("from the free port to the launch", launched_at - free_at)


@pytest.mark.variant
def test_a_hub_that_does_not_answer_is_a_cause_outside_the_launch(tmp_path):
    env = {"HF_ENDPOINT": f"http://127.0.0.1:{free_port()}", "HF_HOME": str(tmp_path / "empty")}
    with RealVllm(tmp_path, env=env) as server:
        incident = server.wait_for_incident(1)
    assert incident["cause"] == "model-access"
    assert "outside the launch" in incident["action_reason"]
