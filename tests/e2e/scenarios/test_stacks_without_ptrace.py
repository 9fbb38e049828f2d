"""Where py-spy may read nothing, stacks come from our plugin, or from vLLM's own dumps."""

import json
import os

import pytest

from tests.integration.simulated import QUICK, Simulated
from tests.integration.test_vllm_dumps import SAMPLE
from vllm_supervisor.simulator.faults import Fault


@pytest.fixture
def env(tmp_path):
    (tmp_path / "py-spy").write_text("#!/bin/sh\necho 'Permission Denied' >&2; exit 1")
    (tmp_path / "py-spy").chmod(0o755)
    return {"PATH": f"{tmp_path}:{os.environ['PATH']}", "TMPDIR": str(tmp_path)}


def test_a_spinning_rank_is_named_and_the_launch_is_still_the_user_s(tmp_path, env):
    token = tmp_path / "spin"
    faults, env = [Fault("spin", "step", 1, token=str(token))], env | {"PYTHONPATH": "/theirs"}
    with Simulated(tmp_path, "-tp", "2", faults=faults, env=env) as server:
        theirs, ours = server.wait_for_ranks(2)[0].environ()["PYTHONPATH"].split(":")
        assert theirs == "/theirs"
        token.touch()
        incident = server.wait_for_incident(1, "recovered")
    assert (incident["cause"], incident["ranks"]) == ("silent-rank", [1])
    assert "launch_kernel" in incident["reason"]
    assert ours not in json.dumps([incident, server.events()])


@pytest.mark.parametrize("choice", [{"SUPERVISOR_PLUGIN": "0"}, {"VLLM_PLUGINS": "theirs"}])
def test_the_user_can_keep_the_plugin_out(tmp_path, env, choice):
    with Simulated(tmp_path, "-tp", "2", env=env | choice) as server:
        assert server.wait_for_ranks(2)[0].environ().items() >= choice.items()
        assert "has not loaded our plugin" in server.status()["probes"]["stacks"]["problem"]


def test_an_incident_shows_the_dump_that_vllm_wrote_in_this_stall_and_no_older_one(tmp_path, env):
    flags = "-tp", "2", "--watchdog-config", json.dumps({"dump_dir": str(tmp_path)})
    policy = QUICK.replace("rank_stopped_for: 0.5s", "rank_stopped_for: 3s")
    with Simulated(tmp_path, *flags, env=env | {"SUPERVISOR_PLUGIN": "0"}, policy=policy) as server:
        ranks = server.wait_for_ranks(2)
        old, new = (tmp_path / f"VLLM_STACK_DUMP_for_worker_0_{rank.pid}.log" for rank in ranks)
        old.write_text(SAMPLE)
        answered = server.metric("canaries_total", reply="answered")
        server.wait_for(lambda: server.metric("canaries_total", reply="answered") > answered + 1)
        ranks[1].suspend()
        server.wait_until("suspect")
        new.write_text(SAMPLE)
        incident = server.wait_for_incident(1, "recovered")
    stacks = {process["rank"]: process["stack"] for process in incident["processes"]}
    assert not stacks[0]
    assert "launch_kernel" in stacks[1][0]
