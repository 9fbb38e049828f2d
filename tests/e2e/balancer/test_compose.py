"""deploy/haproxy/compose.yaml on a private engine, with Debian's HAProxy and the simulator."""

import json
import shutil

import pytest

from tests.e2e.balancer.haproxy import BALANCER, CONFIG, Balancer, problems, traffic
from tests.e2e.lab import caches
from tests.e2e.lab.engine import Engine, wait_for
from tests.e2e.real_docker.test_deploy import build
from tests.harness import request
from vllm_supervisor.simulator.faults import Fault, encode

pytestmark = pytest.mark.variant
PORT, STATS, SUPERVISOR = 8000, 8404, 9847  # free, as the network is the engine's own
IMAGE = "FROM lab-base:1\nCOPY root /opt/haproxy\nENV PATH=/opt/haproxy/bin:$PATH\n"
OVERRIDE = """
services:
  vllm-a: {{deploy: !reset null, mem_limit: 512m, environment: {faults}}}
  vllm-b: {{deploy: !reset null, mem_limit: 512m}}
  supervisor: {{deploy: !reset null, mem_limit: 512m}}
  haproxy: {{mem_limit: 512m}}
"""
SHIPPED = ("--file", CONFIG.with_name("compose.yaml"))


@pytest.fixture
def engine():
    """For one test only, as it takes this process into a network of its own."""
    with Engine() as running:
        yield running


def test_no_request_fails_while_containers_are_replaced_and_change_their_addresses(
    engine, tmp_path
):
    services = json.loads(engine.compose(*SHIPPED, "config", "--format", "json"))["services"]
    hosts = {port["host_ip"] for each in services.values() for port in each.get("ports", ())}
    reserved = [services[f"vllm-{name}"]["deploy"]["resources"]["reservations"] for name in "ab"]
    assert hosts == {"127.0.0.1"}
    assert [each["devices"][0]["device_ids"] for each in reserved] == [["0"], ["1"]]

    build(engine, "Dockerfile", "lab-base:1", "vllm-supervisor")
    shutil.copytree(BALANCER / "root", tmp_path / "image/root", symlinks=True)
    (tmp_path / "image/Dockerfile").write_text(IMAGE)
    engine.docker("build", "--tag", "lab-haproxy:1", tmp_path / "image")
    faults = encode(Fault("freeze", "step", rank=0, token="/tmp/freeze"))
    (tmp_path / "override.yaml").write_text(OVERRIDE.format(faults=json.dumps(faults)))
    env = {
        "DOCKER_SOCKET": engine.socket,
        "VLLM_IMAGE": "lab-sim:1",
        "HAPROXY_IMAGE": "lab-haproxy:1",
        "MODEL": "model",
        "VLLM_API_KEY": "",
    }

    def compose(*arguments):
        return engine.compose(*SHIPPED, "--file", tmp_path / "override.yaml", *arguments, env=env)

    def address(container):
        (network,) = engine.inspect(container)["NetworkSettings"]["Networks"].values()
        return network["IPAddress"]

    def take_the_free_address():
        network = ("--network", "vllm-failover_default")
        engine.docker("run", "--detach", "--memory=32m", *network, "lab-base:1", "sleep", "1h")

    def wait_until_both_serve():
        proxy.wait_until("supervisors", "ab")
        wait_for(lambda: request(SUPERVISOR, "/ready")[0] == 200, 120, lambda: compose("logs"))
        proxy.wait_until("ready", "ab")
        before = engine.logs("vllm-a").count("POST")
        wait_for(lambda: engine.logs("vllm-a").count("POST") > before + 20, explain=proxy.log)

    compose("up", "--detach")
    proxy = Balancer(PORT, STATS, lambda: compose("logs", "haproxy"))
    wait_for(lambda: request(SUPERVISOR, "/ready")[0] == 200, 120, lambda: compose("logs"))
    proxy.wait_until("ready", "ab")
    with traffic(PORT, {"max_tokens": 8}) as outcomes:
        # The second hang gets a remedy, and that takes a new container.
        original = engine.inspect("vllm-a")["Id"]
        assert caches.in_container(engine, "vllm-a", "write") == caches.ALL
        for _ in range(2):
            engine.docker("exec", "vllm-a", "touch", "/tmp/freeze")
            proxy.wait_until("ready", "b")
            wait_until_both_serve()
        assert engine.inspect("vllm-a")["Id"] != original

        # Docker tends to give the same address again, so another container takes it.
        for service, name in ("vllm-a", "vllm-a"), ("supervisor", "vllm-failover-supervisor-1"):
            old = address(name)
            compose("stop", service)
            take_the_free_address()
            proxy.wait_until(*(("ready", "b") if service == "vllm-a" else ("supervisors", "")))
            compose("start", service)
            assert address(name) != old
            wait_until_both_serve()
    assert problems(outcomes) == []

    compose("down")
    compose("up", "--detach")
    assert caches.in_container(engine, "vllm-a", "find") == caches.ALL
    assert caches.in_container(engine, "vllm-b", "find") == set()
