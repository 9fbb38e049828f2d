"""The hardening is in force, and leaves the server and the supervisor what they need."""

import json

from tests.e2e.real_systemd.host import WRAPPED_PATH, Template
from vllm_supervisor.simulator.faults import Fault, encode

DAC_READ_SEARCH, SYS_PTRACE = 1 << 2, 1 << 19
# Stand-ins, with the groups and modes that drivers give them.
DEVICES = {
    "/dev/nvidia0": "root:video 660",
    "/dev/kfd": "root:render 660",
    "/dev/dri/renderD128": "root:render 660",
    "/dev/infiniband/uverbs0": "root:root 666",
}
NEEDED = {
    "devices": True,
    "executable memory": "ok",
    "build in HOME": "ok",
    "build in /tmp": "ok",
    "write /dev/shm": "ok",
    "list interfaces": "ok",
    "set affinity": "ok",
}
REFUSED = {
    "write /srv/open": "EROFS",
    "list /home": "EACCES",
    "the host's /tmp": "ENOENT",
    "packet socket": "EAFNOSUPPORT",
}


def test_what_a_server_may_do(host, unit):
    for path, rights in DEVICES.items():
        owner, mode = rights.split()
        host.sh(f"mkdir -p $(dirname {path}); mknod -m {mode} {path} c 1 3; chown {owner} {path}")
    host.sh("mkdir -m 777 /srv/open; touch /tmp/of-the-host")
    host.sh("install -m 644 tests/e2e/real_systemd/sandbox_report.py /opt/")
    report = f"python3 /opt/sandbox_report.py {' '.join(DEVICES)}"
    host.wrap_vllm(f'{report} >"$HOME/report"')
    unit.configure(PATH=WRAPPED_PATH)
    unit.start()
    server = host.process(unit.wait_until("serving")["pid"])

    assert json.loads(host.sh(f"cat /var/cache/{unit.user}/report")) == NEEDED | REFUSED
    outside = json.loads(host.sh(f"runuser -u {unit.user} -- {report}"))
    assert not outside.items() & REFUSED.items()

    assert "0" not in server["Uid"].split()
    assert server["NoNewPrivs"] == "1"
    assert int(server["Seccomp_filters"]) > int(host.process(1)["Seccomp_filters"])
    assert not any(int(server[kind], 16) for kind in ("CapPrm", "CapInh", "CapAmb"))
    granted = 0 if isinstance(unit, Template) else SYS_PTRACE | DAC_READ_SEARCH
    supervisor = host.process(unit["MainPID"])
    assert int(supervisor["CapAmb"], 16) == int(supervisor["CapBnd"], 16) == granted

    # As systemd understood them, since a container may be unable to apply these.
    assert unit.has(DevicePolicy="auto", LimitMEMLOCKSoft="infinity", OOMPolicy="continue")
    assert not unit.show("DeviceAllow").get("DeviceAllow")


def test_a_drop_in_gives_a_capability_to_the_supervisor_alone(host, template):
    template.configure()
    grant = "[Service]\nAmbientCapabilities=CAP_SYS_PTRACE\nCapabilityBoundingSet=CAP_SYS_PTRACE\n"
    host.write("/etc/systemd/system/vllm@.service.d/ptrace.conf", grant)
    host.sh("systemctl daemon-reload")
    template.start()
    server = host.process(template.wait_until("serving")["pid"])
    assert int(host.process(template["MainPID"])["CapEff"], 16) == SYS_PTRACE
    assert not int(server["CapPrm"], 16)


def test_a_spinning_rank_is_named_and_cured(host, unit):
    """Without py-spy, as under Yama. The cure is a flag, which is edited behind setpriv."""
    host.sh("rm /opt/vllm-supervisor/bin/py-spy; rm -f /usr/local/bin/py-spy")
    fault = Fault("spin", "first-request", unless="--disable-custom-all-reduce")
    unit.configure(**encode(fault))
    unit.start()
    target = unit.wait_for_ranks()
    assert target["probes"]["stacks"]["working"]
    assert target["remedies"]
    verdict = unit.events("verdict")[0]
    assert verdict["ranks"] == [1]
    assert "launch_kernel" in verdict["reason"]
    assert unit.has(ActiveState="active", NRestarts="0")
