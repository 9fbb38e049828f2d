"""Real vLLM on a Ray cluster that was started separately. Run by `make test-ray`."""

import os
import secrets
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.e2e.real_vllm.server import ENV, RealVllm, vllm_command
from tests.harness import alive, free_port
from vllm_supervisor.simulator.faults import Fault


@pytest.fixture
def cluster(tmp_path):
    """The variables that lead a server to it, and its top process."""
    routes = Path("/proc/net/route").read_text().splitlines()[1:]
    assert not routes, "Ray listens on every address, so it must have a network of its own"
    venv, port = Path(vllm_command()).parents[1], free_port()
    (tmp_path / "token").write_text(secrets.token_hex(16))
    with tempfile.TemporaryDirectory() as short:  # for its sockets
        env = ENV | {
            "PYTHONPATH": f"{venv / 'ray'}:{Path(__file__).with_name('plugin')}:{ENV['PYTHONPATH']}",
            "HF_HUB_OFFLINE": "1",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN_PATH": str(tmp_path / "token"),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_TMPDIR": short,
        }
        start = (
            f"-m ray.scripts.scripts start --head --block --node-ip-address 127.0.0.1 --port {port}"
        )
        start += (
            " --num-cpus 0 --num-gpus 2 --object-store-memory 200000000 --include-dashboard false"
        )
        head = psutil.Popen(
            [venv / "bin/python", *start.split()], env=os.environ | env, stdout=subprocess.DEVNULL
        )
        try:
            yield env | {"RAY_ADDRESS": f"127.0.0.1:{port}"}, head
        finally:
            for process in (*head.children(recursive=True), head):
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            head.wait()


def test_a_spinning_worker_is_named_and_the_cluster_serves_the_relaunch(cluster, tmp_path, report):
    env, head = cluster
    flags = "-tp", "2", "--distributed-executor-backend", "ray"
    spin = Fault("spin", "step", 1, token=str(tmp_path / "spin"))
    with RealVllm(tmp_path, *flags, faults=[spin], env=env) as server:
        workers = server.wait_for_ranks(2)
        (raylet,) = {worker.parent() for worker in workers}
        assert raylet in head.children()
        server.wait_for(lambda: server.metric("canaries_total", reply="answered") >= 2)
        (tmp_path / "spin").touch()
        server.wait_for(lambda: not (tmp_path / "spin").exists())
        struck_at = time.time()

        incident = server.wait_for_incident(1, "recovered")
        report("verdict", incident["at"] - struck_at)
        report("serving again", incident["ended_at"] - struck_at)
        assert (incident["cause"], incident["ranks"]) == ("silent-rank", [1])
        (culprit,) = (process for process in incident["processes"] if process["rank"] == 1)
        assert culprit["pid"] == workers[1].pid
        assert culprit["stack"][0].startswith("launch_kernel")
        assert server.complete() == 2
        assert alive([*workers, raylet]) == [raylet]
