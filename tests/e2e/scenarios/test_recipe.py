"""The worked example in docs/policy.md, step by step."""

import os
import re
import shlex
from pathlib import Path

import pytest

from tests.harness import cli
from tests.integration.simulated import Simulated
from vllm_supervisor.simulator.faults import Fault

PAGE = (Path(__file__).parents[3] / "docs" / "policy.md").read_text()
RECIPE = re.search(r"^## Add a failure of your own\n(.*?)^## ", PAGE, re.DOTALL | re.MULTILINE)[1]
(POLICY,) = re.findall(r"```yaml\n(.*?)```", RECIPE, re.DOTALL)
SESSION = "".join(re.findall(r"```console\n(.*?)```", RECIPE, re.DOTALL))
ASSERTS = Fault(
    "raise", "warm-up", 0, unless="FUSED_GATE=0", message="fused_gate: assertion 7 failed"
)
SPINS = Fault("spin", "first-request", 0, unless="FUSED_GATE=0")


def test_the_commands_print_what_the_page_shows(tmp_path):
    (crashing := tmp_path / "crashing").mkdir()
    with Simulated(
        crashing, faults=[ASSERTS], policy="{version: 1, recovery: {budget: {restarts: 0}}}"
    ) as daemon:
        daemon.logged("give-up")
    daemon.stdout.rename(tmp_path / "crash.log")
    sooner = "{version: 1, hangs: {stuck-first-request: {when: {unexplained_for: 12s}}}}"
    with Simulated(tmp_path, faults=[SPINS], policy=sooner) as daemon:
        assert daemon.wait_for_incident(1)["action"] == "restart"
    (tmp_path / "gate.yaml").write_text(POLICY)

    steps = re.findall(r"^\$ vllm-supervisor (.*)\n((?:[^$].*\n)*)", SESSION, re.MULTILINE)
    assert len(steps) == 3
    for command, shown in steps:
        env = os.environ | {"STATE_DIRECTORY": str(daemon.state_dir)}
        printed = cli(*shlex.split(command), cwd=tmp_path, env=env).stdout
        assert re.match(".*".join(map(re.escape, shown.split("..."))), printed, re.DOTALL), printed


@pytest.mark.parametrize(("fault", "rule"), [(ASSERTS, None), (SPINS, "gate-spins")])
def test_either_failure_brings_the_remedy(tmp_path, fault, rule):
    with Simulated(tmp_path, faults=[fault], policy=POLICY) as daemon:
        assert daemon.wait_until("serving")["remedies"] == ["plain-gate"]
        assert [(i["cause"], i["rule"]) for i in daemon.incidents()] == [("fused-gate", rule)]
