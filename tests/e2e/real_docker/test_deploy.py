"""The files in deploy/, as shipped, with the simulator in place of vLLM's image."""

import json
import os
import re
import signal
import subprocess
from pathlib import Path

import pytest

from tests.e2e.lab import caches
from tests.e2e.lab.engine import PROJECT, wait_for
from tests.harness import request
from tests.integration.simulated import QUICK, answers
from vllm_supervisor.simulator.faults import Fault, encode

pytestmark = pytest.mark.xdist_group("deploy")  # so that one engine builds the images
DEPLOY = PROJECT / "deploy"
SERVER, SUPERVISOR = 8000, 9847  # free, as the network is the engine's own

OVERRIDE = """
services:
  vllm:
    deploy: !reset null
    mem_limit: 512m
    environment: {environment}
    user: "{user}"
  supervisor:
    deploy: !reset null
    mem_limit: 512m
    healthcheck: {{interval: 1s, retries: 60}}
    volumes:
      - {folder}/supervisor.yaml:/etc/vllm-supervisor/supervisor.yaml:ro
      - {folder}/policy.yaml:/etc/vllm-supervisor/policy.yaml:ro
"""


def build(engine, dockerfile, base, tag):
    options = ["--network", "none", "--build-arg", f"BASE_IMAGE={base}", "--tag", tag]
    engine.docker("build", "--file", DEPLOY / dockerfile, *options, PROJECT)
    return tag


def volumes_in_manual(heading):
    section = (PROJECT / "docs/docker.md").read_text().split(f"# {heading}\n")[1]
    return [f"--volume={each}" for each in re.findall(r"-v (\S+)", section.split("```")[1])]


class Supervised:
    """A supervisor in a container, seen through its published port and `docker exec`."""

    def __init__(self, engine, container):
        self.engine, self.container = engine, container

    def cli(self, *arguments):
        return self.engine.docker("exec", self.container, "vllm-supervisor", *arguments)

    def log(self):
        return self.engine.logs(self.container)[-12000:]

    def wait_until(self, **fields):
        def reached():
            targets = json.loads(request(SUPERVISOR, "/api/v1/status")[1])["targets"]
            return targets and targets[0].items() >= fields.items() and targets[0]

        return wait_for(reached, 120, self.log)

    def wait_for_ranks(self):
        def ready():
            status = self.wait_until(state="serving")
            tried = status["probes"]["stacks"]["working"] is not None
            return tried and len(status["ranks"]) == 2 and [r["pid"] for r in status["ranks"]]

        return wait_for(ready, explain=self.log)

    def incidents(self):
        return json.loads(self.cli("incidents", "--json"))


class Sidecar(Supervised):
    def __init__(self, engine, folder):
        super().__init__(engine, "vllm-supervisor-1")
        self.folder = folder

    def up(self, *faults, user=0):
        self.configure(*faults, user=user)
        self.compose("up", "--detach", "--wait")

    def configure(self, *faults, user=0):
        config = (DEPLOY / "supervisor.yaml").read_text()
        config += "policy: /etc/vllm-supervisor/policy.yaml\n"
        (self.folder / "supervisor.yaml").write_text(config)
        (self.folder / "policy.yaml").write_text(QUICK)
        (self.folder / "override.yaml").write_text(
            OVERRIDE.format(environment=json.dumps(encode(*faults)), user=user, folder=self.folder)
        )

    def compose(self, *arguments, **options):
        env = {
            "DOCKER_SOCKET": self.engine.socket,
            "VLLM_IMAGE": "lab-sim:1",
            "MODEL": "model",
            "TENSOR_PARALLEL_SIZE": 2,
            "VLLM_API_KEY": "",
        }
        files = ["--file", DEPLOY / "compose.yaml", "--file", self.folder / "override.yaml"]
        return self.engine.compose(*files, *arguments, env=env, **options)

    def server(self):
        found = self.engine.inspect("vllm")
        return found["Id"], found["State"]["StartedAt"]


@pytest.fixture(scope="module")
def image(engine):
    return build(engine, "Dockerfile", "lab-base:1", "vllm-supervisor")


@pytest.fixture
def sidecar(engine, image, tmp_path):
    running = Sidecar(engine, tmp_path)
    yield running
    assert '"internal-error"' not in engine.logs(running.container)


def test_the_image_has_the_command_and_its_policies(engine, image):
    log = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB\n"
    argv = ["run", "--rm", "--interactive", "--network", "none", image, "diagnose", "--json", "-"]
    assert "oom" in json.loads(engine.docker(*argv, input=log, check=False))["cause"]


@pytest.mark.parametrize("user", [0, 2000])
def test_the_sidecar_names_a_frozen_rank_and_restarts_the_container(sidecar, user):
    sidecar.up(user=user)
    ranks = sidecar.wait_for_ranks()
    assert sidecar.wait_until()["probes"]["stacks"]["working"]
    container, started_at = sidecar.server()

    os.kill(ranks[1], signal.SIGSTOP)
    sidecar.wait_until(state="serving", restarts=1)

    [incident] = sidecar.incidents()
    assert (incident["cause"], incident["ranks"]) == ("silent-rank", [1])
    frozen = next(process for process in incident["processes"] if process["rank"] == 1)
    assert (frozen["pid"], frozen["status"]) == (ranks[1], "stopped")
    assert any("worker_main" in frame for frame in frozen["stack"])
    assert sidecar.server()[0] == container
    assert sidecar.server()[1] > started_at
    assert answers(SERVER)
    restarts = 'vllm_supervisor_restarts_total{reason="failure",target="vllm"} 1'
    assert restarts in request(SUPERVISOR, "/metrics")[1]


def test_a_cure_outlives_up_an_upgrade_and_down_which_leaves_no_container(engine, sidecar):
    # An earlier container fills the caches, so that the fallback's replacement must find them.
    sidecar.configure()
    script = Path(caches.__file__).read_text()
    argv = ["run", "--rm", "-T", "--entrypoint", "python3", "vllm", "-", "write", "self"]
    assert set(sidecar.compose(*argv, input=script).split()) == caches.ALL

    sidecar.up(Fault("spin", "first-request", unless="NCCL_P2P_DISABLE=1"))
    sidecar.wait_until(state="serving", remedies=["no-p2p"])
    assert "NCCL_P2P_DISABLE=1" in engine.inspect("vllm")["Config"]["Env"]
    assert [incident["action"] for incident in sidecar.incidents()] == ["restart", "fallback"]
    assert caches.in_container(engine, "vllm", "find") == caches.ALL
    cured = sidecar.server()

    sidecar.compose("up", "--detach", "--wait")
    assert sidecar.server() == cured

    sidecar.compose("up", "--detach", "--wait", "--force-recreate", "--no-deps", "supervisor")
    sidecar.wait_until(state="serving", remedies=["no-p2p"])
    assert sidecar.server() == cured
    assert answers(SERVER)

    sidecar.compose("down")
    assert not engine.docker("ps", "--all", "--format", "{{.Names}}")
    assert not engine.docker("network", "ls", "--quiet", "--filter", "type=custom")
    volumes = engine.docker("volume", "ls", "--quiet").split()
    assert "vllm_state" in volumes
    assert all(name.startswith("vllm_") for name in volumes)

    sidecar.compose("up", "--detach")
    sidecar.wait_until(state="serving", remedies=["no-p2p"])
    assert "NCCL_P2P_DISABLE=1" in engine.inspect("vllm")["Config"]["Env"]
    assert answers(SERVER)
    assert caches.in_container(engine, "vllm", "find") == caches.ALL
    # If the server has loaded before the supervisor starts, it must first fail once more.
    assert [incident["action"] for incident in sidecar.incidents()[2:]] in ([], ["fallback"])


def test_reset_brings_the_original_back_after_an_upgrade(engine, sidecar):
    sidecar.up(Fault("spin", "first-request", unless="NCCL_P2P_DISABLE=1"))
    sidecar.wait_until(state="serving", remedies=["no-p2p"])
    sidecar.compose("up", "--detach", "--wait", "--force-recreate", "--no-deps", "supervisor")
    sidecar.wait_until(state="serving")

    sidecar.compose("exec", "-T", "supervisor", "vllm-supervisor", "reset", "vllm")

    def original_runs():
        found = json.loads(engine.docker("container", "inspect", "vllm", check=False))
        running = found and found[0]["State"]["Running"]
        return running and "NCCL_P2P_DISABLE=1" not in found[0]["Config"]["Env"] and found[0]

    original = wait_for(original_runs, explain=sidecar.log)
    assert original["Config"]["Cmd"] == ["model", "--host=0.0.0.0", "--tensor-parallel-size=2"]


def test_upgrading_the_sidecar_leaves_the_server_serving(engine, sidecar):
    sidecar.up()
    ranks = sidecar.wait_for_ranks()
    server, old = sidecar.server(), engine.inspect(sidecar.container)["Id"]

    sidecar.compose("stop", "supervisor")
    assert engine.inspect(old)["State"]["ExitCode"] == 0
    assert answers(SERVER)
    sidecar.compose("up", "--detach", "--wait", "--force-recreate", "--no-deps", "supervisor")

    assert engine.inspect(sidecar.container)["Id"] != old
    assert sidecar.wait_for_ranks() == ranks
    assert sidecar.server() == server
    assert answers(SERVER)
    status = sidecar.compose("exec", "-T", "supervisor", "vllm-supervisor", "status", "--json")
    assert json.loads(status)["targets"][0]["restarts"] == 0


def test_as_the_entrypoint_of_vllms_image(engine):
    image = build(engine, "entrypoint.Dockerfile", "lab-sim:1", "vllm-supervised")
    ports = [f"--publish=127.0.0.1:{port}:{port}" for port in (SERVER, SUPERVISOR)]
    volumes = volumes_in_manual("The entrypoint of vLLM's image")
    options = ["--name", "vllm", "--memory", "512m", *ports, *volumes]
    run = ["run", "--detach", *options, image, "model", "--host", "0.0.0.0", "-tp", "2"]
    engine.docker(*run)
    supervisor = Supervised(engine, "vllm")
    ranks = supervisor.wait_for_ranks()
    assert answers(SERVER)
    assert "vllm-supervisor\0run" in engine.docker("exec", "vllm", "cat", "/proc/1/cmdline")
    seen_by_vllm = "import importlib.util; print(importlib.util.find_spec('aiohttp'))"
    assert engine.docker("exec", "vllm", "python3", "-c", seen_by_vllm) == "None"

    assert "has taken over" in supervisor.cli("upgrade")
    assert supervisor.wait_for_ranks() == ranks

    engine.docker("exec", "vllm", "kill", "-STOP", ranks[1])
    supervisor.wait_until(state="serving", restarts=1)
    [incident] = supervisor.incidents()
    assert (incident["cause"], incident["ranks"]) == ("silent-rank", [1])
    assert answers(SERVER)

    def server():
        return supervisor.wait_until(state="serving")["pid"]

    assert caches.in_container(engine, "vllm", "write", server()) == caches.ALL
    engine.docker("stop", "--time", "60", "vllm")
    assert engine.inspect("vllm")["State"]["ExitCode"] == 0

    engine.docker("rm", "vllm")
    engine.docker(*run)
    assert caches.in_container(engine, "vllm", "find", server()) == caches.ALL

    def variables(*options):
        return engine.docker("run", "--rm", *options, "--entrypoint", "with-caches", image, "env")

    assert "TRITON_HOME=/mine" in variables(*volumes, "--env", "TRITON_HOME=/mine")
    assert "TRITON_HOME" not in variables(*volumes, "--user", "2000")


def test_the_manuals_volumes_keep_the_caches_of_a_container_of_ones_own(engine):
    run = ["run", "--rm", "--interactive", *volumes_in_manual("Caches"), "lab-base:1"]
    script = Path(caches.__file__).read_text()
    for verb in ("write", "find"):
        found = engine.docker(*run, "python3", "-", verb, "self", input=script)
        assert set(found.split()) == caches.ALL


def test_an_up_with_a_changed_definition_is_a_new_launch(engine, sidecar):
    sidecar.up(Fault("spin", "first-request", unless="NCCL_P2P_DISABLE=1"))
    sidecar.wait_until(state="serving", remedies=["no-p2p"])
    sidecar.up()
    theirs = sidecar.server()
    sidecar.wait_until(state="serving", remedies=[], restarts_left=8)
    assert sidecar.server() == theirs
    assert "NCCL_P2P_DISABLE=1" not in engine.inspect("vllm")["Config"]["Env"]


def test_the_monitoring_profile_mounts_what_exists(engine):
    def services(*options):
        argv = ["--file", DEPLOY / "compose.yaml", *options, "config", "--format", "json"]
        return json.loads(engine.compose(*argv))["services"]

    assert services().keys() == {"vllm", "supervisor"}
    added = {k: v for k, v in services("--profile", "monitoring").items() if "profiles" in v}
    assert added.keys() == {"prometheus", "alertmanager", "grafana"}
    mounts = [m for service in added.values() for m in service["volumes"] if m["type"] == "bind"]
    assert all(mount["read_only"] and any(Path(mount["source"]).iterdir()) for mount in mounts)


def test_grafana_does_not_start_without_a_password(engine, tmp_path):
    stand_in = tmp_path / "run.sh"
    stand_in.write_text('#!/bin/sh\necho "started with $GF_SECURITY_ADMIN_PASSWORD"\n')
    stand_in.chmod(0o755)

    def output(password):
        argv = ["--file", DEPLOY / "compose.yaml", "run", "--rm", "-T"]
        argv += ["--volume", f"{stand_in}:/run.sh", "grafana"]
        env = {"GRAFANA_IMAGE": "lab-base:1", "GRAFANA_PASSWORD": password}
        pipes = {"stdin": subprocess.DEVNULL, "stderr": subprocess.STDOUT}
        return engine.compose(*argv, env=env, check=False, **pipes)

    refusal = output("")
    assert "set GRAFANA_PASSWORD" in refusal
    assert "started with" not in refusal
    assert "started with a $ecret" in output("a $ecret")
