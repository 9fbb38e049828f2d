"""From a real fault in real processes to a server that answers again."""

import json
import signal
import socket

import psutil
import pytest
import trustme

from tests.harness import alive, cli, request, shm_files_of
from tests.integration.simulated import Simulated, python, script


def kill_all(ranks):
    """The resource tracker too, so that nothing but us can clean /dev/shm."""
    server = ranks[0].parent().parent()
    for process in [server, *server.children(recursive=True)]:
        process.kill()


@pytest.mark.parametrize(
    ("strike", "cause", "blamed"),
    [
        (lambda ranks: ranks[1].send_signal(signal.SIGSTOP), "silent-rank", [1]),
        (lambda ranks: ranks[0].parent().send_signal(signal.SIGSTOP), "engine-stall", []),
        (lambda ranks: ranks[1].kill(), "worker-died", [1]),
        (lambda ranks: ranks[0].parent().parent().kill(), "server-killed", []),
        (kill_all, "server-killed", []),
    ],
    ids=["frozen rank", "frozen engine", "killed rank", "killed API server", "all killed"],
)
def test_it_recovers_and_leaves_nothing_behind(tmp_path, strike, cause, blamed):
    with Simulated(tmp_path, "-tp", "2") as daemon:
        ranks = daemon.wait_for_ranks(2)
        processes, files = daemon.tree(), shm_files_of(ranks)
        assert files
        strike(ranks)
        incident = daemon.wait_for_incident(1, "recovered")
        assert (incident["cause"], incident["ranks"], incident["action"]) == (
            cause,
            blamed,
            "restart",
        )
        assert daemon.answers()
        assert not alive(processes)
        assert not [path for path in files if path.exists()]


def test_a_pause_is_a_hold(tmp_path):
    with Simulated(tmp_path, env={"VLLM_SERVER_DEV_MODE": "1"}) as daemon:
        daemon.wait_until("serving")
        request(daemon.port, "/pause", {})
        daemon.wait_until("held")
        assert not daemon.ready()
        request(daemon.port, "/resume", {})
        assert daemon.wait_until("serving")["restarts"] == 0


def test_tls_on_a_unix_socket_that_a_killed_server_leaves_behind(tmp_path):
    pem = tmp_path / "server.pem"
    trustme.CA().issue_cert("llm.example").private_key_and_cert_chain_pem.write_to_path(pem)
    flags = ("--ssl-certfile", pem, "--uds", tmp_path / "s", "--runner", "pooling")
    with Simulated(tmp_path, *flags) as daemon:
        daemon.wait_for_ranks(1)[0].parent().kill()
        daemon.wait_for_incident(1, "recovered")
        assert daemon.status()["probes"]["canary"]["working"]


def test_secrets_are_used_and_appear_in_nothing_that_we_write(tmp_path):
    key, token = "sk-4f9a1b77", "hf_" + "x" * 30
    with Simulated(tmp_path, "--api-key", key, env={"HF_TOKEN": token}) as daemon:
        engine = daemon.wait_for_ranks(1)[0]
        assert daemon.status()["probes"]["canary"]["working"]
        engine.parent().kill()
        incident = daemon.wait_for_incident(1, "recovered")
        assert [p["status"] for p in incident["processes"] if p["role"] == "frontend"] == ["ended"]
        assert any(
            "'api_key': '***'" in line for p in incident["processes"] for line in p["last_lines"]
        )
        with socket.create_connection(("127.0.0.1", daemon.listen)) as careless:
            careless.sendall(f"GET / HTTP/1.1\r\nAuthorization: Bearer {key}\r\r\n\r\n".encode())
            careless.recv(100)
        daemon.logged("library")
        ours = [
            daemon.stderr.read_text(),
            str(daemon.status()),
            request(daemon.listen, "/metrics")[1],
        ]
    ours.append((daemon.state_dir / "state.db").read_bytes().decode("latin-1"))
    assert not [text for text in ours if key in text or token in text]
    assert key in daemon.stdout.read_text()  # the server's own output is not ours to change


def test_a_mistyped_flag_gets_one_launch_and_exit_3(tmp_path):
    with Simulated(tmp_path, "--enforce-eagre") as daemon:
        assert daemon.exit_code() == 3
    assert len(daemon.events("launch")) == 1
    status = json.loads(cli("status", "--json", "--state-dir", daemon.state_dir).stdout)["targets"][
        0
    ]
    assert (status["state"], status["last_cause"]) == ("failed", "bad-arguments")
    assert "Correct the flag that the message names." in daemon.ask("status")


def test_a_shared_ray_cluster_s_worker_is_read_and_never_signalled(tmp_path):
    titled = "import setproctitle as s, time; s.setproctitle('ray::RayWorkerProc'); time.sleep(600)"
    worker, stranger = psutil.Popen(python(titled)), psutil.Popen(["sleep", "600"])
    lines = ["INFO worker.py:1 -- Connecting to existing Ray cluster at address: a:1"]
    for rank, process in enumerate((stranger, worker)):
        lines.append(f"(RayWorkerProc pid={process.pid}) world_size=2 rank={rank}")
    server = python(f"import time; print(*{lines}, sep='\\n'); time.sleep(600)")
    try:
        with script(tmp_path, [*server, "serve", "m", "-tp", "2"]) as daemon:
            daemon.wait_for(
                lambda: [r["state"] for r in daemon.status().get("ranks", ())] == ["unseen", "ok"]
            )
            worker.suspend()
            assert daemon.wait_for_incident(1)["ranks"] == [1]
            daemon.logged("launch", 2)
            assert daemon.stop() == 0
        assert worker.status() == psutil.STATUS_STOPPED  # a stop of ours begins with SIGCONT
        assert alive([worker, stranger]) == [worker, stranger]
    finally:
        for process in (worker, stranger):
            process.kill()
            process.wait()
