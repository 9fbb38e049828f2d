"""A second supervisor of one server refuses, even with a state directory of its own."""

import subprocess
import sys

import pytest

from tests.e2e.faults.rig import Supervised
from tests.harness import cli


@pytest.fixture
def sidecar(tmp_path, server):
    """The options that attach to a launcher with the stand-in."""
    volume = tmp_path / "volume"
    assert cli("place-launcher", volume).returncode == 0
    with subprocess.Popen([sys.executable, volume / "launcher.py", *server.command]) as launcher:
        yield {"command": (), "options": ["--sidecar", volume]}
        launcher.terminate()


def assert_refused(server, folder, **how):
    launches = server.launches()
    with Supervised(server, folder=folder, **how) as second:
        assert second.exit_code() == 2
    assert "another supervisor" in second.stderr.read_text().splitlines()[-1]
    assert server.launches() == launches


def test_the_same_command(tmp_path, server):
    with Supervised(server) as first:
        first.wait_until("serving")
        assert_refused(server, tmp_path / "second")
        first.leaves_the_server_alone()
    with Supervised(server, folder=tmp_path / "second") as successor:
        successor.wait_until("serving")


def test_the_same_port_while_the_server_is_down_between_launches(tmp_path, server):
    with Supervised(server, "recovery: {backoff: {first: 1h, longest: 1h}}") as first:
        first.wait_until("serving")
        (server / "hang").touch()
        first.wait_for(lambda: not server.processes())
        another = [*server.command, "--host", "127.0.0.1"]
        assert_refused(server, tmp_path / "second", command=another, options=["--name", "other"])
        first.ask("restart")
        first.wait_until("serving", restarts=1)
        first.has_had(verdicts=1)


def test_the_same_sidecar_directory(tmp_path, server, sidecar):
    with Supervised(server, **sidecar) as first:
        first.wait_until("serving")
        assert_refused(server, tmp_path / "second", **sidecar)
        first.leaves_the_server_alone()
        first.cures_a_hang()


def test_an_observer_is_let_in_and_keeps_nobody_out(tmp_path, server):
    by_url = {"command": (), "options": ["--observe", "--url", server.url]}
    with Supervised(server, folder=tmp_path / "early", **by_url) as early:
        early.wait_for(early.status)
        with Supervised(server) as supervisor:
            supervisor.wait_until("serving")
            with Supervised(server, folder=tmp_path / "late", **by_url) as late:
                for daemon in (early, late, supervisor):
                    daemon.leaves_the_server_alone(canaries=1)
