"""Loans and the maintenance window, under the real daemon and the real clock."""

import json
import sys
import time

import pytest

from tests.harness import Daemon, free_port
from tests.integration.simulated import QUICK, Simulated
from vllm_supervisor.simulator.faults import Fault, encode

HANG = Fault("spin", "first-request", 1, unless="NCCL_P2P_DISABLE=1")
SHORT_LOAN = QUICK.replace("recovery: {", "recovery: {loan: 2s, ")


def test_a_restart_goes_without_a_remedy_that_is_due_and_a_relapse_brings_it_back(tmp_path):
    with Simulated(tmp_path, "-tp", "2", faults=[HANG], policy=SHORT_LOAN) as daemon:
        [loan] = daemon.wait_until("serving", remedies=["no-p2p"])["loans"]
        daemon.wait_for(lambda: time.time() > loan["until"])
        assert "no-p2p, until the next launch" in daemon.ask("status")
        daemon.ask("restart", "--drain", "0s")
        relapse = daemon.wait_for_incident(3, "recovered")
        assert (relapse["action"], relapse["remedies"]) == ("fallback", ["no-p2p"])
        assert "NCCL_P2P_DISABLE" not in relapse["launch_before"]
        assert daemon.status()["loans"][0]["until"] == pytest.approx(relapse["at"] + 4, abs=0.01)


@pytest.mark.variant  # it waits for a whole minute of the clock
def test_targets_take_turns_in_the_window_and_one_tries_its_own_flags(tmp_path):
    opens_at = (time.time() + 40) // 60 * 60 + 60
    window = f"start: '{time.strftime('%H:%M', time.gmtime(opens_at))}', length: 1m"
    policy = f"{SHORT_LOAN}maintenance: {{{window}, restart_every: 1m}}"
    command = [sys.executable, "-m", "vllm_supervisor.simulator", "serve", "m", "-tp", "2"]
    targets = {
        name: {"command": [*command, "--port", str(free_port())], "env": encode(*faults)}
        for name, faults in {"cured": [HANG], "plain": []}.items()
    }
    (tmp_path / "c.yaml").write_text(json.dumps({"version": 1, "targets": targets}))
    options = ["--config", tmp_path / "c.yaml"]
    with Daemon(tmp_path, (), options=options, policy=policy, patience=180) as daemon:
        coming = daemon.wait_until("serving", "cured", remedies=["no-p2p"])["next"]
        assert (coming["step"], coming["at"] >= opens_at) == ("restart for maintenance", True)
        daemon.wait_until("serving", "plain", restarts=1)
        daemon.wait_until("serving", "cured", restarts=4, remedies=["no-p2p"])
        assert len(daemon.logged("remedies-repaid")) == 1
        assert daemon.metric("restarts_total", target="plain", reason="maintenance") == 1
    states = daemon.events("state")
    began = next(i for i, each in enumerate(states) if "maintenance" in each["reason"])
    first = states[began]["target"]
    back = next(i for i in range(began, len(states)) if states[i]["state"] == "serving")
    assert {each["target"] for each in states[began : back + 1]} == {first}
