"""The recipes of docs/config.md: the shipped hooks, with the policies as the page gives them."""

import os
import re
import shutil
import socket
import subprocess
from pathlib import Path

import pytest

from tests.harness import in_background
from tests.integration.simulated import QUICK, Simulated
from vllm_supervisor.simulator.faults import Fault

PROJECT = Path(__file__).parents[3]
HOOKS = PROJECT / "deploy" / "hooks"
PAGE = (PROJECT / "docs" / "config.md").read_text()
STALE_DEVICES = "device >= 0 && device < num_gpus INTERNAL ASSERT FAILED"

RAY = """#!/bin/sh
case "$*" in *--haed*) exit 2 ;; *--help) exit 0 ;; esac
echo "$*" >>"$0.calls"
"""


def policy_under(heading, folder):
    """With the page's paths led into the repository and the test's folder."""
    snippet = re.search(rf"^### {heading}\n.*?```yaml\nversion: 1\n(.*?)```", PAGE, re.S | re.M)[1]
    assert "/proc" not in snippet.replace("/proc/sys/vm/drop_caches", "")
    places = {
        "/etc/vllm-supervisor/hooks": HOOKS,
        "/proc/sys/vm": folder,
    }
    return QUICK + re.sub("|".join(places), lambda found: str(places[found[0]]), snippet)


def run(program, *arguments, **env):
    options = {"capture_output": True, "text": True, "timeout": 120, "env": os.environ | env}
    return subprocess.run([HOOKS / program, *arguments], input="", **options)


def once(folder, message):
    (token := folder / "token").touch()
    return Fault("raise", "warm-up", 0, token=str(token), message=message)


def succeeded(daemon, hook):
    return daemon.metric("hook_runs_total", hook=hook, result="ok")


@pytest.fixture
def ray(tmp_path):
    (program := tmp_path / "ray").write_text(RAY)
    program.chmod(0o755)
    program.with_suffix(".calls").touch()
    return program


@pytest.fixture
def _quick_sync(tmp_path, monkeypatch):
    """The real one takes as long as the rest of the machine makes it."""
    (tmp_path / "sync").symlink_to(shutil.which("true"))
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")


def test_ray_is_restarted_and_the_server_then_serves(tmp_path, ray):
    env = {"RAY": str(ray)}  # never a real one, which would end the machine's other Rays
    fault, policy = once(tmp_path, STALE_DEVICES), policy_under("Restart Ray", tmp_path)
    with Simulated(tmp_path, faults=[fault], policy=policy, env=env) as daemon:
        daemon.wait_until("serving", last_cause="cuda-device-mismatch")
        assert succeeded(daemon, "ray") == 1
    calls = ray.with_suffix(".calls").read_text().splitlines()
    assert calls == ["stop --force", "start --head --disable-usage-stats"]


@pytest.mark.parametrize("arguments", [[], ["--haed"], ["--head", "--block"]])
def test_a_mistake_leaves_ray_running(ray, arguments):
    assert run("restart-ray.sh", *arguments, RAY=str(ray)).returncode == 1
    assert ray.with_suffix(".calls").read_text() == ""


@pytest.mark.usefixtures("_quick_sync")
def test_caches_are_dropped_before_the_relaunch(tmp_path):
    (kernel_file := tmp_path / "drop_caches").touch()
    policy = policy_under("Drop page caches on Jetson", tmp_path)
    fault = once(tmp_path, "an error that passes")
    with Simulated(tmp_path, faults=[fault], policy=policy) as daemon:
        daemon.wait_until("serving", restarts=1)
        assert succeeded(daemon, "drop-caches") == 1
    assert kernel_file.read_text() == "3\n"


def test_a_wrong_path_is_no_success(tmp_path):
    done = run("drop_caches.py", tmp_path / "drop_caches")
    assert done.returncode == 1
    assert "No such file" in done.stderr


@pytest.mark.parametrize("works", [True, False])
@pytest.mark.usefixtures("_quick_sync")
def test_the_socket_passes_on_what_came_of_it(tmp_path, monkeypatch, works):
    """The test stands in for systemd, which gives the connection to the program as its output."""
    monkeypatch.chdir(tmp_path)  # the path of a socket must be short
    if works:
        Path("drop_caches").touch()
    with socket.create_server("sock", family=socket.AF_UNIX) as listener:
        listener.settimeout(120)
        asking = in_background(run, "drop_caches.py", "sock")
        with listener.accept()[0] as connection:
            argv = [HOOKS / "drop_caches.py", "drop_caches"]
            subprocess.run(argv, stdout=connection, stderr=connection, timeout=120)
    done = asking.result()
    assert (done.returncode == 0, "No such file" in done.stderr) == (works, not works)
