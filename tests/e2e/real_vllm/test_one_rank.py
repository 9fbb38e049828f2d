"""Engines with no rank to compare, under the default policy. Their own pace sets the deadline."""

import json
import time

import pytest

from tests.e2e.real_vllm.server import RealVllm
from tests.harness import cli, in_background
from vllm_supervisor.simulator.faults import Fault

IN_ENGINE = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}  # where a GPU's only rank runs
FRAMES = {"spin": "launch_kernel at faults.py:", "sleep": "_strike at faults.py:"}
VARIANT = pytest.mark.variant


def hang(server, token, **request):
    """Return when the hang began, in a client's request."""
    token.touch()
    in_background(lambda: server.complete(100, **request))
    server.wait_for(lambda: not token.exists())
    return time.time()


@pytest.mark.parametrize(
    ("kind", "env"),
    [
        pytest.param("spin", IN_ENGINE, id="spins in the engine"),
        pytest.param("sleep", IN_ENGINE, id="sleeps in the engine", marks=VARIANT),
        pytest.param("spin", {}, id="spins in a worker", marks=VARIANT),
        pytest.param("sleep", {}, id="sleeps in a worker", marks=VARIANT),
    ],
)
def test_the_only_rank(tmp_path, report, kind, env):
    token = tmp_path / "now"
    with RealVllm(tmp_path, faults=[Fault(kind, "step", 0, token=str(token))], env=env) as server:
        server.wait_for_ranks(1)
        server.wait_for(lambda: server.metric("canaries_total", reply="answered") >= 2)
        hung_at = hang(server, token)
        assert server.wait_until("suspect")["ranks"][0]["state"] == "stalled"
        incident = server.wait_for_incident(1)
        report(f"verdict ({incident['reason']})", incident["at"] - hung_at)
        assert (incident["rule"], incident["cause"]) == ("overdue-step", "engine-stall")
        assert FRAMES[kind] in server.ask("incidents", 1).partition("\n")[0]
        replayed = cli("replay", 1, "--json", "--state-dir", server.state_dir)
        assert json.loads(replayed.stdout)["same"]


@VARIANT
def test_one_engine_of_two(tmp_path, report):
    token = tmp_path / "now"
    fault = Fault("spin", "step", rank=1, token=str(token))
    with RealVllm(tmp_path, "-dp", "2", "--api-server-count", "1", faults=[fault]) as server:
        server.wait_for_ranks(2)
        server.wait_for(lambda: server.metric("canaries_total", reply="answered") >= 4)
        hung_at = hang(server, token, headers={"X-data-parallel-rank": "1"})
        server.wait_until("suspect")
        assert server.complete(headers={"X-data-parallel-rank": "0"}) == 2
        incident = server.wait_for_incident(1, "recovered")
        report(f"verdict ({incident['reason']})", incident["at"] - hung_at)
        assert (incident["rule"], incident["ranks"]) == ("overdue-step", [1])
        assert server.complete(headers={"X-data-parallel-rank": "1"}) == 2


@VARIANT
@pytest.mark.parametrize("env", [IN_ENGINE, {}], ids=["in the engine", "in a worker"])
def test_steps_of_55_s_are_left_alone(tmp_path, report, env):
    fault = Fault("slow", "first-request", rank=0, seconds=55)
    with RealVllm(tmp_path, faults=[fault], env=env) as server:
        server.wait_until("serving")
        began = time.monotonic()
        assert server.complete(6, timeout=900) == 6
        report("six tokens", time.monotonic() - began)
        assert not server.incidents()
