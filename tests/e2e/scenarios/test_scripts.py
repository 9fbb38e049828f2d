"""A script that keeps vLLM's flags to itself, and no --url."""

import gzip
import shlex
import signal
import socket
import sys

import pytest

from tests.harness import Daemon, as_script, cli, free_port
from tests.integration.simulated import QUICK, python
from vllm_supervisor.store.database import read_recording

KEY = "sk-hidden-9d2e41"
SIMULATOR = [sys.executable, "-m", "vllm_supervisor.simulator", "serve", "model"]


def answered(daemon):
    daemon.wait_until("serving", reason="it answers")
    return daemon.status()["canaries"].keys() == {"answered"}


def test_the_address_the_key_and_the_sizes_come_from_the_running_vllm(tmp_path):
    command = [*SIMULATOR, "--port", free_port(), "--api-key", KEY, "-tp", "2", "-dp", "2"]
    with Daemon(tmp_path, [as_script(tmp_path, command)], policy=QUICK) as daemon:
        assert answered(daemon)
        daemon.wait_for_ranks(4)[3].send_signal(signal.SIGSTOP)
        assert daemon.wait_for_incident(1, "recovered")["ranks"] == [3]
    replayed = cli(
        "replay", 1, "--state-dir", daemon.state_dir, "--policy", tmp_path / "policy.yaml"
    )
    assert "rank 3" in replayed.stdout
    recording = gzip.decompress(read_recording(daemon.state_dir / "state.db", 1)).decode()
    assert "FlagsFound" in recording
    assert KEY not in recording + str(daemon.events()) + str(daemon.incidents())


@pytest.mark.parametrize("with_url", [False, True])
def test_a_key_that_the_script_exports(tmp_path, with_url):
    script = as_script(
        tmp_path, [*SIMULATOR, "--port", port := free_port()], f"export VLLM_API_KEY={KEY}"
    )
    options = ["--url", f"http://127.0.0.1:{port}"] * with_url
    with Daemon(tmp_path, [script], policy=QUICK, options=options) as daemon:
        assert answered(daemon)


def test_another_server_that_the_script_starts_first_is_not_taken_for_vllm(tmp_path):
    asked, port = tmp_path / "asked", free_port()
    listens = (
        f"import socket; socket.create_server(('127.0.0.1', {port})).accept(); open('{asked}', 'w')"
    )
    exporter = shlex.join([*python(listens), "serve", "--port", str(port)])
    script = as_script(tmp_path, [*SIMULATOR, "--port", free_port()], f"{exporter} &")
    with Daemon(tmp_path, [script], policy=QUICK) as daemon:
        assert answered(daemon)
    assert not asked.exists()


def test_a_socket_in_the_directory_that_the_script_moves_to(tmp_path):
    script = as_script(tmp_path, [*SIMULATOR, "--uds", "vllm.sock"], f"cd {tmp_path}")
    with Daemon(tmp_path, [script], policy=QUICK) as daemon:
        assert answered(daemon)


def test_a_program_with_vllm_inside_it_is_found_at_the_port_that_it_logs(tmp_path):
    (tmp_path / "main.py").write_text(
        "import sys\nfrom vllm_supervisor.simulator.__main__ import main\n"
        f"if __name__ == '__main__':\n    sys.argv += ['serve', 'm', '--port', '{free_port()}']\n    main()"
    )
    with Daemon(tmp_path, [sys.executable, tmp_path / "main.py"], policy=QUICK) as daemon:
        assert answered(daemon)


@pytest.mark.parametrize("shows_it", ["in its flags", "in its log"])
def test_a_port_that_another_process_holds_is_never_probed(tmp_path, shows_it):
    with socket.create_server(("127.0.0.1", port := free_port())) as stranger:
        said = [
            f"Starting vLLM server on http://0.0.0.0:{port}",
            "INFO:     Application startup complete.",
        ]
        command = python(f"import time; print(*{said}, sep=chr(10)); time.sleep(600)")
        command += ["vllm", "serve", "model", "--port", port] * (shows_it == "in its flags")
        with Daemon(tmp_path, [as_script(tmp_path, command)], policy=QUICK) as daemon:
            daemon.wait_for(lambda: "--url" in daemon.status().get("reason", ""))
            assert not daemon.ready()
        stranger.setblocking(False)
        with pytest.raises(BlockingIOError):
            stranger.accept()
