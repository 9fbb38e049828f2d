"""`--observe`, under the real daemon."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress

import psutil

from tests.harness import Daemon, alive, cli, free_port
from tests.integration.simulated import QUICK, Simulated
from vllm_supervisor.simulator.faults import Fault, encode

OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB"


def observer(folder, port, *options, host="127.0.0.1", policy=QUICK):
    (folder := folder / "observer").mkdir()
    options = ["--observe", "--url", f"http://{host}:{port}", *options]
    return Daemon(folder, (), options=options, policy=policy)


@contextmanager
def somebody_elses(port, log, *faults, host="127.0.0.1"):
    argv = [sys.executable, "-m", "vllm_supervisor.simulator", "serve", "model", "-tp", "2"]
    argv += ["--host", host, "--port", str(port)]
    env = os.environ | encode(*faults) | {"PYTHONUNBUFFERED": "1"}
    with log.open("ab") as output:
        server = subprocess.Popen(argv, env=env, stdout=output, stderr=output, process_group=0)
    try:
        yield server
    finally:
        for process in psutil.process_iter():
            with suppress(psutil.NoSuchProcess, ProcessLookupError):
                is_ours = os.getpgid(process.pid) == server.pid  # unreaped, so the id is its own
                if is_ours and "resource_tracker" not in " ".join(process.cmdline()):
                    process.kill()  # the tracker then clears /dev/shm, and ends
        server.wait()


def test_its_own_child_is_judged_and_never_signalled(tmp_path):
    with Simulated(tmp_path, "-tp", "2", options=["--observe"]) as daemon:
        ranks = daemon.wait_for_ranks(2)
        ranks[1].send_signal(signal.SIGSTOP)
        incident = daemon.wait_for_incident(1)
        assert (incident["cause"], incident["ranks"], incident["observed"]) == (
            "silent-rank",
            [1],
            True,
        )
        daemon.wait_for(lambda: daemon.metric("outage_duration_seconds", cause="silent-rank") > 3)
        assert (alive(ranks), ranks[1].status()) == (ranks, "stopped")
        assert "restart (not taken)" in daemon.ask("incidents")
        refused = cli("restart", "--state-dir", daemon.state_dir)
        assert (refused.returncode, "only observed" in refused.stderr) == (2, True)
        assert "silent-rank" in daemon.ask("replay", "1")

        ranks[1].send_signal(signal.SIGCONT)
        daemon.wait_for_incident(1, "cleared")
        assert daemon.wait_until("serving")["restarts"] == 0


def test_beside_another_supervisor_by_url_alone(tmp_path):
    with Simulated(tmp_path, "-tp", "2") as acting, observer(tmp_path, acting.port) as observing:
        ranks = acting.wait_for_ranks(2)
        assert observing.wait_for_ranks(2) == ranks
        acting.ask("hold")  # so that the observer has its verdict first
        ranks[0].send_signal(signal.SIGSTOP)
        assert observing.wait_for_incident(1)["ranks"] == [0]
        acting.ask("restart")
        acting.ask("resume")
        observing.wait_for_incident(1, "recovered")
        assert observing.wait_for_ranks(2) == acting.wait_for_ranks(2) != ranks
        assert (observing.stop(), acting.answers(), len(observing.incidents())) == (0, True, 1)


def test_a_log_names_the_cause_through_rotation_where_no_process_is_seen(tmp_path):
    port, log, token = free_port(), tmp_path / "vllm.log", tmp_path / "token"
    host = "127.0.0.2"  # to the observer, another machine
    policy = QUICK.replace(
        "hangs:", "hangs:\n  rank-raised: {when: {rank_raised_for: 1s, unexplained_for: 1s}}"
    )
    with observer(tmp_path, port, "--log", log, host=host, policy=policy) as daemon:
        assert "nothing listens" in daemon.wait_until("stopped")["reason"]
        with somebody_elses(
            port, log, Fault("raise", "step", token=str(token), message=OOM), host=host
        ):
            status = daemon.wait_until("serving")
            assert status["probes"]["processes"]["working"] is False
            daemon.wait_for(
                lambda: [rank["state"] for rank in daemon.status()["ranks"]] == ["unseen"] * 2
            )
            os.truncate(log, 0)  # as logrotate's copytruncate
            token.touch()
            incident = daemon.wait_for_incident(1)
            assert (incident["cause"], incident["ranks"]) == ("gpu-oom", [1])

        log.rename(log.with_suffix(".1"))
        with somebody_elses(port, log, Fault("sleep", "load"), host=host):
            daemon.wait_until("starting", phase="load")  # which only the new file can show
        with somebody_elses(port, log, host=host):
            assert "a new start" in daemon.wait_for_incident(2, "recovered")["reason"]
        assert "no longer listens" in daemon.wait_for_incident(3)["reason"]


def test_a_stop_that_the_log_shows_was_meant_is_no_incident(tmp_path):
    port, log = free_port(), tmp_path / "vllm.log"
    with observer(tmp_path, port, "--log", log) as daemon, somebody_elses(port, log) as server:
        daemon.wait_for_ranks(2)
        server.terminate()
        assert "asked to stop" in daemon.wait_until("stopped")["reason"]
        assert not daemon.incidents()


def test_a_wrong_url_is_named_and_is_no_hang(tmp_path):
    port = free_port()
    (config := tmp_path / "config.yaml").write_text(
        "version: 1\nobserve: true\ntargets:\n"
        f"  scheme: {{url: 'https://127.0.0.2:{port}', log: nowhere.log}}\n"
        f"  path: {{url: 'http://127.0.0.2:{port}/wrong'}}\n"
        f"  name: {{url: 'http://{'x' * 64}.invalid'}}\n"
    )
    with (
        somebody_elses(port, tmp_path / "log", host="127.0.0.2"),
        Daemon(tmp_path, (), options=["--config", config], policy=QUICK) as daemon,
    ):
        daemon.wait_until("warming", "path")
        daemon.wait_for(lambda: "is this vLLM's address?" in daemon.ask("status", "path"))
        daemon.wait_for(lambda: "no HTTP endpoint is in reach" in daemon.status("scheme")["reason"])
        assert "ssl" in daemon.status("scheme")["probes"]["metrics"]["problem"].lower()
        assert daemon.metric("probe_available", target="scheme", probe="log") == 0
        assert daemon.status("name")["reason"].startswith("cannot reach")
        assert not daemon.incidents()


def test_an_observer_that_comes_late_still_names_a_failed_start(tmp_path):
    port, log = free_port(), tmp_path / "vllm.log"
    with somebody_elses(port, log, Fault("raise", "load", message=OOM)) as server:
        os.waitid(os.P_PID, server.pid, os.WEXITED | os.WNOWAIT)
    with observer(tmp_path, port, "--log", log) as daemon:
        assert daemon.wait_for_incident(1)["cause"] == "gpu-oom"
        assert "gpu-oom" in daemon.wait_until("stopped")["reason"]
