"""Starting, reloading, stopping and failing."""

import time

import pytest

from tests.e2e.lab import caches
from tests.e2e.real_systemd.host import CONFIG, POLICY, WRAPPED_PATH, Template, commands_under
from tests.integration.simulated import QUICK

EXTENSION = 30  # seconds that the supervisor asks for at a time


def test_the_units_verify(host):
    """Without a word: a misspelt key is only a warning."""
    units = "vllm-supervisor.service vllm@chat.service"
    units += " vllm-supervisor-keeper.service vllm-keeper@chat.service"
    assert host.sh(f"cd /; systemd-analyze verify --recursive-errors=no {units} 2>&1") == ""


def test_the_examples_run_side_by_side(host, template, daemon):
    assert not template.systemctl("start")
    assert template.has(ActiveState="inactive")
    assert template.keeper.has(ActiveState="inactive")
    assert "Assertion failed" in host.journal()  # its file is missing

    host.sh(commands_under("Run a server"))
    assert template.targets()["chat"]["state"] == "serving"  # as soon as the start returns
    template.wait_for_text("chat: serving")
    host.sh(commands_under("Run the daemon"))
    assert daemon.has(ActiveState="active", UnitFileState="enabled")  # with no Docker to ask
    assert daemon["StatusText"]

    second = Template(host, "second")
    second.configure("--port 8001 --compilation-config '{\"mode\": 3}'")
    second.start()
    pid = second.targets()["second"]["pid"]
    words = host.sh(f"cat /proc/{pid}/cmdline").rstrip("\0").split("\0")
    assert words[-2:] == ["--compilation-config", '{"mode": 3}']

    assert second.systemctl("stop")
    assert template.targets()["chat"]["state"] == "serving"
    assert host.shm_files()  # those of the first, which has the same user


def test_a_reload_keeps_the_server_and_a_stop_leaves_nothing_but_the_caches(host, unit):
    host.sh("install -m 644 tests/e2e/lab/caches.py /opt/")
    host.wrap_vllm("python3 /opt/caches.py find self >~/found; python3 /opt/caches.py write self")
    unit.configure(PATH=WRAPPED_PATH)
    unit.start()
    unit.wait_for_text("chat: serving")
    before = unit.targets()["chat"]
    assert before["restarts_left"] == 8

    host.write(POLICY, QUICK.replace("recovery: {", "recovery: {budget: {restarts: 5}, "))
    assert unit.systemctl("reload")
    assert unit.wait_for_event("reload")["level"] == "info"
    host.wait_for(lambda: unit.targets()["chat"]["restarts_left"] == 5)

    host.write(POLICY, "version: 1\nno-such-key: 1\n")
    assert not unit.systemctl("reload")
    assert unit.wait_for_event("reload", 2)["level"] == "error"
    unit.wait_for_text("reload")
    after = unit.targets()["chat"]
    assert (after["state"], after["pid"], after["restarts_left"]) == ("serving", before["pid"], 5)
    assert unit.has(ActiveState="active", NRestarts="0")

    assert host.shm_files()
    assert unit.systemctl("stop")
    assert unit.has(ActiveState="inactive", Result="success")
    host.wait_for(lambda: unit.keeper.has(ActiveState="inactive"))
    assert not host.pids_of(unit.user)
    assert not host.shm_files()
    assert "what is left of" not in host.journal()  # the supervisor has left nothing to do
    assert unit.events("state")[-1]["state"] == "stopped"
    assert not unit.incidents()

    found = f"cat /var/cache/{unit.user}/found"
    assert not host.sh(found)
    host.write(POLICY, QUICK)
    assert unit.systemctl("start --no-block")
    assert set(host.wait_for(lambda: host.sh(found)).split()) == caches.ALL


def test_the_daemon_takes_new_targets_and_outlives_a_hopeless_one(host, daemon):
    daemon.configure()
    daemon.start()
    supervisor, server = daemon["MainPID"], daemon.wait_until("serving")["pid"]

    hopeless = {"command": ["false", "serve", "model", "--port", "8002"]}
    daemon.configure(others={"new": daemon.command("--port 8001"), "hopeless": hopeless})
    assert daemon.systemctl("reload")
    daemon.wait_until("serving", "new")
    daemon.wait_until("failed", "hopeless")
    daemon.wait_for_text("1 failed")

    host.write(CONFIG, "targets: [")
    assert not daemon.systemctl("reload")
    assert daemon.wait_for_event("reload", 2)["level"] == "error"
    assert daemon.targets().keys() == {"chat", "new", "hopeless"}
    assert daemon.wait_until("serving")["pid"] == server
    assert daemon.has(ActiveState="active", MainPID=supervisor)


def test_a_start_outlasts_the_timeouts(host, template):
    timeout = 15  # must leave Python the time to start
    template.shorten(TimeoutStartSec=timeout, WatchdogSec=5)
    host.wrap_vllm("read _ </srv/loaded")
    host.sh("mkfifo -m 644 /srv/loaded")
    template.configure(PATH=WRAPPED_PATH)
    assert template.systemctl("start --no-block")
    template.wait_for_text("chat: starting")

    # Here the passing of time is the condition: one extension must not be enough.
    loaded_at = time.monotonic() + max(timeout, EXTENSION) + 2
    host.wait_for(lambda: time.monotonic() > loaded_at)
    assert template.has(ActiveState="activating", NRestarts="0")

    host.sh("timeout 60 sh -c 'echo >/srv/loaded'")
    host.wait_for(lambda: template.has(ActiveState="active", NRestarts="0"))
    assert len(template.events("launch")) == 1


def test_a_misspelt_flag_does_not_loop(host, template):
    template.configure("--no-such-flag")
    assert not template.systemctl("start")
    # A unit that is to be started again is "activating" instead.
    assert template.has(ActiveState="failed", ExecMainStatus="3", NRestarts="0")
    last_words = template["StatusText"]
    assert template.incidents()  # as root, which must not lock the unit's user out

    template.configure()
    template.start()
    assert not template.events("store")
    assert "chat: failed" in last_words


def test_a_refusal_is_tried_again_for_as_long_as_it_lasts(host, unit):
    unit.shorten(RestartSec=0)
    unit.configure()
    host.sh(f"mv {POLICY} /srv/late.yaml")  # as if its mount were late
    assert not unit.systemctl("start")
    host.wait_for(lambda: int(unit["NRestarts"]) > 10)  # twice systemd's usual limit
    host.sh(f"mv /srv/late.yaml {POLICY}")
    host.wait_for(lambda: unit.has(ActiveState="active"))
    unit.wait_until("serving")


@pytest.mark.parametrize("seconds", [0, pytest.param(60, marks=pytest.mark.variant)])
def test_a_port_that_is_held_is_outlasted_with_the_default_policy(host, unit, seconds):
    host.sh("systemd-run --unit holder python3 -m http.server --bind 127.0.0.1 8000")
    host.wait_for(lambda: host.succeeds("grep -q ':1F40 0*:0000 0A' /proc/net/tcp"))
    host.write(POLICY, "version: 1\n")
    unit.configure()
    free_at = time.monotonic() + seconds
    assert unit.systemctl("start --no-block")
    unit.wait_for_event("retry")
    host.wait_for(lambda: time.monotonic() > free_at)
    host.sh("systemctl stop holder")
    assert unit.wait_until("serving")["remedies"] == []
    host.wait_for(lambda: unit.has(ActiveState="active", NRestarts="0"))
    assert len(unit.events("give-up")) == 1
