"""A mistake gets one line and exit 2, before anything is launched."""

import socket
import sqlite3
import subprocess
import sys
from contextlib import closing
from importlib.metadata import version
from pathlib import Path

import pytest

from tests.harness import SUPERVISOR, cli, free_port
from tests.integration.simulated import python, script


def refusal(folder, *options, command=None):
    command = ["touch", folder / "launched"] if command is None else command
    defaults = ["--state-dir", folder / "state", "--listen", "127.0.0.1:0"]
    result = cli("run", *defaults, *options, "--", *command, cwd=folder)
    assert (result.returncode, result.stdout) == (2, "")
    assert not (folder / "launched").exists()
    (line,) = result.stderr.splitlines()
    return line


@pytest.mark.parametrize(
    ("options", "command", "reason"),
    [
        ([], [], "give a command to run"),
        ([], ["vlm", "serve"], "vlm: command not found"),
        ([], ["KEY=secret", "vllm"], ": KEY=... is not a command; put `env` before it"),
        ([], ["vllm serve --api-key secret" + " x" * 200], ": 'vllm ...' is one word"),
        ([], ["true", "serve", "--config", "no.yaml"], "--config file no.yaml: No such file"),
        (["--policy", "patiant"], None, "did you mean 'patient'?"),
        (["--listen", "9000"], None, "--listen takes HOST:PORT"),
        (["--url", "localhost:8000"], None, "--url takes an address"),
        (["--url", "http://127.0.0.1:1"], [], "add --observe"),
        (["--observe", "--log", "vllm.log"], None, "--log goes with --observe and a --url alone"),
        (["--name", "a/b"], None, "--name takes"),
        (
            ["--state-dir", "/proc/1/state"],
            None,
            "cannot write to the state directory /proc/1/state",
        ),
    ],
)
def test_bad_usage(tmp_path, options, command, reason):
    assert reason in refusal(tmp_path, *options, command=command)


def test_a_taken_listen_port(tmp_path):
    with socket.create_server(("127.0.0.1", free_port())) as holder:
        address = f"127.0.0.1:{holder.getsockname()[1]}"
        assert refusal(tmp_path, "--listen", address).endswith(f"{address}: Address already in use")


def test_a_bad_policy(tmp_path):
    (tmp_path / "p.yaml").write_text("version: 1\nhang: {}\nprobes: {interval: 2}\n")
    expected = "p.yaml:2: hang: unknown key; did you mean 'hangs'?"
    assert f"{expected} (and 1 more" in refusal(tmp_path, "--policy", "p.yaml")
    result = cli("check", "default", "p.yaml", cwd=tmp_path)
    assert (result.returncode, result.stdout) == (2, "default: ok\n")
    assert result.stderr.splitlines()[0] == expected
    assert result.stderr.splitlines()[1].startswith(
        "p.yaml:3: probes.interval: '2' is not a duration"
    )


def test_a_state_directory_in_use_even_one_with_a_long_path(tmp_path):
    folder = tmp_path / ("long" * 40)
    folder.mkdir()
    with script(folder, python("import time; time.sleep(600)")) as daemon:
        daemon.wait_until("starting")
        assert "another supervisor is using it" in refusal(folder)
        assert cli("status", "--state-dir", daemon.state_dir).stdout.startswith("vllm: starting")
        assert (daemon.state_dir / "control.sock").stat().st_mode & 0o077 == 0
        assert "no incident 1" in cli("incidents", 1, "--state-dir", daemon.state_dir).stderr


def test_state_from_a_newer_supervisor_is_left_alone(tmp_path):
    (tmp_path / "state").mkdir()
    with closing(sqlite3.connect(tmp_path / "state" / "state.db")) as connection:
        connection.execute("PRAGMA user_version = 99")
    assert "has format 99" in refusal(tmp_path)


@pytest.mark.parametrize("command", ["status", "incidents"])
def test_asking_where_no_supervisor_has_run(tmp_path, command):
    result = cli(command, "--state-dir", tmp_path / "nowhere")
    assert result.returncode == 2
    assert "no supervisor has used" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["hold", "--for", "30"], "--for: '30' is not a duration"),
        (["hold", "--for", "0s"], "more than zero"),
        (["hold", "--for", "8d"], "--for takes up to 7d"),
        (["resume", "vllm", "--all"], "not both"),
        (["restart"], "no supervisor is running"),
    ],
)
def test_a_control_that_cannot_be_given(tmp_path, arguments, reason):
    result = cli(*arguments, "--state-dir", tmp_path)
    assert (result.returncode, reason in result.stderr) == (2, True)


def test_output_to_a_full_disk_is_an_error_in_words():
    with Path("/dev/full").open("w") as full:
        result = subprocess.run([*SUPERVISOR, "--version"], stdout=full, stderr=subprocess.PIPE)
    said = b"vllm-supervisor: cannot write the output: No space left on device\n"
    assert (result.returncode, result.stderr) == (2, said)


def test_the_version_is_the_package_s():
    assert cli("--version").stdout == f"vllm-supervisor {version('vllm-supervisor')}\n"


def test_listening_on_the_server_s_own_port(tmp_path):
    port = free_port()
    command = ["true", "serve", "m", "--port", port]
    assert "is the server's" in refusal(tmp_path, "--listen", f"127.0.0.1:{port}", command=command)


def test_the_command_line_starts_without_what_only_the_daemon_needs():
    code = "import sys, vllm_supervisor.cli; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "vllm_supervisor.cli.controls" in loaded
    assert not loaded & {"aiohttp", "re2", "yaml", "vllm_supervisor.model.observations"}
