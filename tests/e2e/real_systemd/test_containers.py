"""The daemon's unit beside a docker.service.

That engine runs inside the machine: its pids must be those that the supervisor sees.
"""

import shlex

import pytest

from tests.e2e.lab.engine import TOOLS
from tests.e2e.real_systemd.host import Host, commands_under
from vllm_supervisor.simulator.faults import VARIABLE, Fault, encode

DOCKER_SERVICE = """
[Service]
Type=notify
Environment=PATH=/opt/docker/usr/bin:/opt/docker/usr/sbin:/usr/bin:/usr/sbin
ExecStart=/opt/docker/usr/sbin/dockerd --live-restore --storage-driver=vfs --bridge=none \\
    --iptables=false --ip-forward=false --log-level=warn --exec-opt native.cgroupdriver=cgroupfs
Delegate=yes
KillMode=process
"""
DOCKER = "/opt/docker/usr/bin/docker"
# An image of links alone; /usr is mounted into it.
IMAGE = f"cd /; tar -c bin lib* | {DOCKER} import - server"


@pytest.fixture
def host(engine, image):
    # The inner engine sets up a loopback, and needs pivot_root, which Docker's filter lacks.
    rights = ["--cap-add", "NET_ADMIN", "--security-opt", "seccomp=unconfined"]
    with Host(engine, image, *rights, "--volume", f"{TOOLS}:/opt/docker:ro") as host:
        host.write("/etc/systemd/system/docker.service", DOCKER_SERVICE)
        assert host.succeeds("systemctl start docker"), host.journal()
        host.sh(IMAGE)
        yield host


def test_it_outlives_docker_and_names_a_container_s_spinning_rank(host, daemon):
    faults = encode(Fault("spin", "step", token="/dev/shm/strike"))[VARIABLE]
    host.sh(
        f"{DOCKER} run --detach --name chat --label vllm-supervisor.enable=true --user 4242"
        f" --network host --volume /usr:/usr:ro --env {VARIABLE}={shlex.quote(faults)}"
        " --env PYTHONUNBUFFERED=1 server /usr/local/bin/vllm serve model -tp 2"
    )
    host.sh(commands_under("Run the daemon"))
    host.sh("echo 'policy: policy.yaml' >>/etc/vllm-supervisor/config.yaml")
    assert daemon.systemctl("reload")
    daemon.wait_for_text("chat: serving")
    supervisor = daemon["MainPID"]

    host.sh("systemctl restart docker")
    target = daemon.wait_for_ranks()
    assert target["probes"]["stacks"]["working"]
    assert not daemon.incidents()

    host.sh(f"{DOCKER} exec chat touch /dev/shm/strike")
    verdict = daemon.wait_for_event("verdict")
    assert verdict["ranks"] == [1]
    assert "launch_kernel" in verdict["reason"]
    daemon.wait_for_event("recovered")
    assert daemon.has(ActiveState="active", MainPID=supervisor)

    state = f"{DOCKER} inspect --format '{{{{.State.Status}}}} {{{{.State.Pid}}}}' chat"
    before = host.sh(state)
    assert before.startswith("running")
    assert daemon.systemctl("stop")
    assert host.sh(state) == before
