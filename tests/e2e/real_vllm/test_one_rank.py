"""Engines with no rank to compare, under the default policy. Their own pace sets the deadline."""

import json
import time

import pytest

from tests.e2e.real_vllm.server import MODEL, RealVllm
from tests.harness import cli, in_background
from vllm_supervisor.simulator.faults import Fault

IN_ENGINE = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}  # where a GPU's only rank runs
FRAMES = {"spin": "launch_kernel at faults.py:", "sleep": "_strike at faults.py:"}
VARIANT = pytest.mark.variant
TINY_MOE = {
    "architectures": ["MixtralForCausalLM"],
    "model_type": "mixtral",
    "vocab_size": 50257,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
}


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
def test_one_of_two_engines_that_share_experts(tmp_path, report):
    token, model = tmp_path / "now", tmp_path / "model"
    model.mkdir()
    (model / "config.json").write_text(json.dumps(TINY_MOE))
    flags = ["-dp", "2", "--api-server-count", "1", "--load-format", "dummy"]
    flags += ["--tokenizer", MODEL, "--served-model-name", MODEL]
    flags += ["--worker-extension-cls", "cpu_experts.Extension"]
    fault = Fault("spin", "step", rank=1, token=str(token))
    with RealVllm(tmp_path, *flags, model=str(model), faults=[fault]) as server:
        server.wait_for_ranks(2)
        for engine in "01":  # random weights get no check of answers, which would show the pace
            server.complete(prompt=list(range(200)), headers={"X-data-parallel-rank": engine})
        hung_at = hang(server, token, headers={"X-data-parallel-rank": "1"})
        incident = server.wait_for_incident(1)
        report(f"verdict ({incident['reason']})", incident["at"] - hung_at)
        assert (incident["rule"], incident["ranks"]) == ("rank-behind", [1])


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
