"""The real vLLM in a container, its environment mounted from this machine. Default deadlines."""

import json
import os
import signal
import subprocess
from pathlib import Path

import psutil

from tests.e2e.lab.engine import CACHE, wait_for
from tests.e2e.real_vllm.server import ENV, MODEL, SMALL
from tests.harness import Daemon, alive, cli, free_port, request

VENV = Path(os.environ.get("VLLM_VENV") or CACHE / "vllm-cpu")
DOWNLOAD = f"""
import sys
from huggingface_hub import snapshot_download
print(sys.base_prefix)
print(snapshot_download({MODEL!r}, allow_patterns=["model.safetensors", "*.txt", "*.json"],
                        ignore_patterns=["*/*"]))
"""


def start_vllm(engine, port):
    assert (VENV / "bin/vllm").exists(), f"run tests/e2e/real_vllm/install {VENV}"
    with engine.outside():
        printed = subprocess.check_output([VENV / "bin/python", "-c", DOWNLOAD], text=True)
    python, snapshot = map(Path, printed.splitlines())
    hub = snapshot.parents[2]
    # The image has Debian's Python already.
    mounts = [VENV, hub] if python == Path("/usr") else [VENV, hub, python]
    env = ENV | {"PYTHONPATH": "", "HF_HUB_CACHE": hub, "HF_HUB_OFFLINE": 1}

    options = ["--name", "vllm", "--memory", "8g", "--shm-size", "1g"]
    options += [f"--publish=127.0.0.1:{port}:8000"]
    options += [f"--volume={path}:{path}:ro" for path in mounts]
    options += [f"--env={name}={value}" for name, value in env.items()]
    command = [VENV / "bin/vllm", "serve", MODEL, "-tp", "2", "--max-model-len", "512"]
    engine.docker("run", "--detach", *options, "lab-base:1", *command, *SMALL)


def completes(port):
    body = {"model": MODEL, "prompt": "Hello", "max_tokens": 2, "ignore_eos": True}
    status, text = request(port, "/v1/completions", body, timeout=600)
    return status == 200 and json.loads(text)["usage"]["completion_tokens"] == 2


def test_attaching_to_a_serving_vllm_and_curing_a_frozen_rank(engine, tmp_path):
    def state():
        return engine.inspect("vllm")["State"]

    def log():
        return engine.logs("vllm")[-12000:]

    def serves():
        assert psutil.pid_exists(first["Pid"]), log()
        return completes(port)

    port = free_port()
    start_vllm(engine, port)
    first = state()
    wait_for(serves, 600, log)

    options = ["--container", "vllm"]
    with Daemon(tmp_path, [], options=options, env=engine.env, patience=600) as supervisor:
        ranks = supervisor.wait_for_ranks(2)
        status = supervisor.status()
        assert status["vllm_version"].startswith("0.32.0")
        assert status["probes"]["stacks"]["working"]
        assert set(ranks) <= set(psutil.Process(first["Pid"]).children(recursive=True))
        assert [rank.cmdline()[0] for rank in ranks] == ["VLLM::Worker_TP0", "VLLM::Worker_TP1"]
        assert state()["StartedAt"] == first["StartedAt"]

        ranks[1].send_signal(signal.SIGSTOP)
        supervisor.wait_until("serving", restarts=1)

        listed = cli("incidents", "--json", "--state-dir", supervisor.state_dir)
        [incident] = json.loads(listed.stdout)
        assert (incident["cause"], incident["ranks"]) == ("silent-rank", [1])
        frozen = next(process for process in incident["processes"] if process["rank"] == 1)
        assert any("worker_busy_loop" in frame for frame in frozen["stack"])
        assert completes(port)
        assert not alive(ranks)
