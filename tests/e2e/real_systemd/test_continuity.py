"""A server outlives its supervisor, but never a stop.

The two units end a server in the same way, so each kind of stop is tried on one of them.
"""

import pytest

from tests.e2e.real_systemd.host import CLIENT, POLICY, WRAPPED_PATH
from tests.harness import in_background
from tests.integration.simulated import QUICK
from vllm_supervisor.simulator.faults import Fault, encode

# What no supervisor knows of, as with a hook that starts Ray.
STRAY = "echo $$ >/sys/fs/cgroup{}/cgroup.procs; exec setpriv --reuid {} sleep infinity"
NEVER_STARTS = "[Service]\nType=oneshot\nExecStart=sleep infinity\n"


def serve(host, unit, **env):
    """Return the pid of a server that has a file in its /tmp and one in /dev/shm."""
    host.write(POLICY, QUICK.replace(" grace: 2s", " grace: 30s"))  # over with the last request
    host.wrap_vllm("touch /tmp/of-the-server /dev/shm/of-the-server")
    unit.configure(PATH=WRAPPED_PATH, **env)
    unit.start()
    return unit.wait_for_ranks()["pid"]


def add_a_stray(host, unit):
    stray = STRAY.format(unit["ControlGroup"], unit.user)
    pid = int(host.sh(f"sh -c '{stray}' >/dev/null 2>&1 & echo $!"))
    host.wait_for(lambda: pid in host.pids_of(unit.user))


def kill_the_supervisor(host, unit):
    """It stays away, given a long RestartSec."""
    host.sh(f"kill -KILL {unit['MainPID']}")
    host.wait_for(lambda: unit.has(SubState="auto-restart"))


def assert_nothing_is_left(host, unit):
    host.wait_for(lambda: unit.keeper.has(ActiveState="inactive", Result="success"))
    assert not host.pids_of(unit.user)
    assert not host.shm_files()
    assert not host.sh("find /tmp -name of-the-server")


@pytest.mark.parametrize(
    "unit", ["template", pytest.param("daemon", marks=pytest.mark.variant)], indirect=True
)
def test_a_server_outlives_a_kill_a_freeze_and_upgrades(host, unit):
    unit.shorten(WatchdogSec=5, RestartSec=0)
    host.sh("rm /opt/vllm-supervisor/bin/py-spy; rm -f /usr/local/bin/py-spy")  # for the plugin
    server = serve(host, unit, **encode(Fault("spin", "step", token="/dev/shm/strike")))
    files = host.shm_files()
    host.sh("systemctl daemon-reload")  # systemd must remember what the two units share

    def wait_for_adoption(number, **properties):
        unit.wait_for_event("attach", number)
        host.wait_for(lambda: unit.has(ActiveState="active", **properties))
        assert unit.wait_until("serving")["pid"] == server

    with host.steady_requests():
        host.sh(f"kill -KILL {unit['MainPID']}")
        wait_for_adoption(1, NRestarts="1")

        supervisor = unit["MainPID"]
        for number, user in enumerate(["root", unit.user], 2):
            host.sh(f"runuser -u {user} -- vllm-supervisor upgrade --state-dir {unit.state_dir}")
            wait_for_adoption(number, NRestarts="1", MainPID=supervisor)
        fed = unit["WatchdogTimestampMonotonic"]
        host.wait_for(lambda: unit["WatchdogTimestampMonotonic"] != fed)
        assert unit.has(NRestarts="1", MainPID=supervisor)

        host.sh(f"kill -STOP {supervisor}")
        wait_for_adoption(4, NRestarts="2")
        assert "Failed with result 'watchdog'" in host.sh(f"journalctl --unit {unit.name}")

    assert len(unit.events("launch")) == 1
    assert not unit.incidents()
    assert host.shm_files() == files
    for pid in (server, unit["MainPID"]):
        assert host.succeeds(f"nsenter --mount --target {pid} test -e /tmp/of-the-server")

    host.sh(f"install -o {unit.user} /dev/null /dev/shm/strike")
    in_background(host.sh, f"{CLIENT} during true", check=False)  # sooner than the next canary
    verdict = unit.wait_for_event("verdict")
    assert verdict["ranks"] == [1]
    assert "launch_kernel" in verdict["reason"]
    assert unit.systemctl("stop")
    assert_nothing_is_left(host, unit)


@pytest.mark.parametrize("unit", ["daemon"], indirect=True)
def test_a_restart_and_a_stop_drain_even_if_the_supervisor_is_frozen(host, unit):
    serve(host, unit)
    add_a_stray(host, unit)
    old = host.pids_of(unit.user)
    host.request_during(f"systemctl restart {unit.name}")
    assert not host.pids_of(unit.user) & old
    unit.wait_for_event("launch", 2)
    unit.wait_until("serving")

    host.request_during(f"kill -STOP {unit['MainPID']}; systemctl stop {unit.name}")
    assert not host.sh("pgrep --full 'vllm serve mode[l]'", check=False)  # by the time it returns
    assert_nothing_is_left(host, unit)


@pytest.mark.parametrize("unit", ["template"], indirect=True)
def test_a_restart_ends_the_server_of_a_supervisor_that_does_not_obey(host, unit):
    unit.shorten(KillSignal="SIGCONT", TimeoutStopSec=3)  # as if it were deadlocked
    unit.shorten_grace(0)
    serve(host, unit)
    old = host.pids_of(unit.user)
    assert unit.systemctl("restart")
    assert not host.pids_of(unit.user) & old
    unit.wait_for_event("launch", 2)
    assert not unit.events("attach")


@pytest.mark.parametrize("unit", ["template"], indirect=True)
def test_a_stop_before_the_next_supervisor_drains(host, unit):
    unit.shorten(RestartSec=600)
    unit.shorten_grace(4)
    serve(host, unit)
    add_a_stray(host, unit)
    kill_the_supervisor(host, unit)
    host.request_during(f"systemctl stop {unit.name}")
    assert unit.keeper.systemctl("stop")  # waits for it
    assert not host.pids_of(unit.user)
    assert_nothing_is_left(host, unit)


@pytest.mark.parametrize("unit", ["daemon"], indirect=True)
def test_a_stop_drains_while_no_supervisor_can_start(host, unit):
    unit.shorten(RestartSec=0)
    unit.shorten_grace(4)
    serve(host, unit)
    # Nor may a service that is slow to start hold up the restarts, or the stop would go unnoticed.
    for name in ("docker", "nvidia-persistenced"):
        host.write(f"/etc/systemd/system/{name}.service", NEVER_STARTS)
    host.sh("systemctl daemon-reload; systemctl start --no-block docker nvidia-persistenced")
    with host.steady_requests():
        host.write(POLICY, "version: 1\nno-such-key: 1\n")
        host.sh(f"kill -KILL {unit['MainPID']}")
        host.wait_for(lambda: int(unit["NRestarts"]) > 2)
    assert unit.targets()["chat"]["state"] == "unsupervised"
    host.request_during(f"systemctl stop {unit.name}")
    assert_nothing_is_left(host, unit)


def test_an_exit_with_3_leaves_nothing(host, template):
    host.sh("mkfifo -m 644 /srv/go")
    host.wrap_vllm("touch /tmp/of-the-server /dev/shm/of-the-server; read _ </srv/go")
    template.configure("--no-such-flag", PATH=WRAPPED_PATH)
    assert template.systemctl("start --no-block")
    host.wait_for(host.shm_files)
    add_a_stray(host, template)
    host.sh("timeout 60 sh -c 'echo >/srv/go'")
    host.wait_for(lambda: template.has(ActiveState="failed", ExecMainStatus="3"))
    assert_nothing_is_left(host, template)


def test_a_shutdown_drains_a_server_without_a_supervisor(host, template):
    template.shorten(RestartSec=600)
    template.shorten_grace(4)
    # Before systemd's last kill, which would hide a server that the units have left.
    template.keeper.shorten(ExecStopPost="+sh -c 'ps -e -o user= >/srv/users'")
    serve(host, template)
    kill_the_supervisor(host, template)
    host.shut_down_during_a_request()
    assert set(host.sh("cat /srv/users").split()) & {"root", "vllm"} == {"root"}
