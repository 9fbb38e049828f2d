"""A first request that hangs, and one that only compiles."""

import json

from tests.harness import cli, free_port, request
from tests.integration.simulated import Simulated
from vllm_supervisor.simulator.faults import Fault


def test_a_fallback_shows_everywhere_and_outlives_the_supervisor(tmp_path):
    options = {"faults": [Fault("spin", "first-request", 1, unless="NCCL_P2P_DISABLE=1")]}
    options["port"] = free_port()
    with Simulated(tmp_path, "-tp", "2", **options) as daemon:
        daemon.wait_until("warming")
        assert not daemon.ready()
        assert request(daemon.listen, "/healthz")[0] == 200
        daemon.wait_for_incident(2, "recovered")
        assert request(daemon.listen, "/ready/vllm")[0] == 200
        assert request(daemon.listen, "/ready/other")[0] == 404
        assert request(daemon.listen, "/api/v1/status", {})[0] == 405
        assert daemon.metric("remedy_active", remedy="no-p2p") == 1
        assert daemon.metric("remedy_active", remedy="enforce-eager") == 0
        assert daemon.metric("incidents_total", cause="silent-rank") == 2
        assert daemon.metric("restarts_total") == 2
        assert daemon.metric("state", state="serving") == 1
        assert all(event["reason"] for event in daemon.events())

        where = ("--state-dir", daemon.state_dir)
        (status,) = json.loads(cli("status", "--json", *where).stdout)["targets"]
        wanted = {"name": "vllm", "state": "serving", "restarts": 2, "last_cause": "silent-rank"}
        assert status.items() >= (wanted | {"remedies": ["no-p2p"]}).items()
        assert [rank["rank"] for rank in status["ranks"]] == [0, 1]
        listed = json.loads(cli("incidents", "--json", *where).stdout)
        assert [(i["id"], i["target"], i["ranks"], i["action"]) for i in listed] == [
            (1, "vllm", [1], "restart"),
            (2, "vllm", [1], "fallback"),
        ]
        assert "launch_kernel (" in cli("incidents", 2, "--full", *where).stdout

    assert "stopped: no supervisor is running" in cli("status", *where).stdout
    with Simulated(tmp_path, "-tp", "2", **options) as daemon:
        assert daemon.wait_until("serving")["remedies"] == ["no-p2p"]
        assert len(daemon.incidents()) == 2


def test_a_busy_compiler_child_explains_a_first_request(tmp_path):
    with Simulated(
        tmp_path, "-tp", "2", faults=[Fault("compile", "first-request", 1, 6)]
    ) as daemon:
        daemon.wait_until("warming", reason="ninja is busy under rank 1")
        daemon.wait_until("serving")
        assert not daemon.incidents()
