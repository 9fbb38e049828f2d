"""The operator, Docker's restart policy and the engine itself act on the container too."""

import os
import signal
import socket
import time
from pathlib import Path

import psutil
import pytest

from tests.e2e.real_docker.containers import RECURRING_HANG, SERVE, Server, attached, names, starts
from tests.harness import in_background
from vllm_supervisor.simulator.faults import Fault

IMPATIENT = """
probes: {timeout: 0.5s}
hangs: {frontend-stall: {when: {frontend_silent_for: 1s, unexplained_for: 1s}, without: null}}
"""


def top(server):
    return psutil.Process(server.inspect()["State"]["Pid"])


@pytest.mark.parametrize("policy", ["no", "always"])
def test_what_the_operator_does_is_respected(tmp_path, engine, policy):
    server = Server(engine, f"--restart={policy}")
    with attached(tmp_path, engine) as daemon:
        for verb in ("stop", "kill"):
            daemon.wait_until("serving")
            server.docker(verb)
            daemon.wait_until("stopped")
            assert not daemon.ready()
            server.docker("start")
        daemon.wait_until("serving")
        server.docker("restart")
        daemon.wait_for(lambda: len(daemon.events("attach")) == 4)
        daemon.wait_until("serving", restarts=0)
        server.docker("stop")
        assert not daemon.incidents()
    with attached(tmp_path, engine) as later:
        later.wait_until("stopped")
    assert not server.is_running()


def test_a_pause_and_a_slow_stop_are_no_hangs(tmp_path, engine):
    server = Server(engine, "--stop-signal=SIGWINCH")  # ignored, so the stop takes all its time
    with attached(tmp_path, engine, policy=IMPATIENT) as daemon:
        daemon.wait_until("serving")
        server.docker("pause")
        since = daemon.wait_until("held", reason="the container is paused")["since"]
        daemon.wait_for(lambda: time.time() > since + 3)  # well past the deadline
        assert not daemon.ready()
        server.docker("unpause")

        ranks = daemon.wait_for_ranks(2)
        stopping = in_background(server.docker, "stop", "--time=600")
        daemon.wait_until("held", reason="the container has been told to stop")
        ranks[1].suspend()
        for _ in range(300):  # more events than the engine keeps
            with socket.socket(socket.AF_UNIX) as connection:
                connection.connect(str(engine.socket))
                connection.sendall(b"POST /containers/vllm/kill?signal=CHLD HTTP/1.0\r\n\r\n")
                assert b" 204 " in connection.recv(64)
        since = time.time()
        daemon.wait_for(lambda: time.time() > since + 2)
        assert daemon.status()["state"] == "held"
        top(server).kill()
        stopping.result()
        daemon.wait_until("stopped")
        assert not daemon.incidents()


@pytest.mark.parametrize("policy", ["no", "always"])
def test_a_crash_gets_one_restart_whoever_makes_it(tmp_path, engine, policy):
    server = Server(engine, f"--restart={policy}")
    with attached(tmp_path, engine) as daemon:
        daemon.wait_until("serving")
        top(server).kill()
        assert daemon.wait_for_incident(1, "recovered")["reason"].endswith("ended by SIGKILL")
        assert daemon.status()["restarts"] == 1
    assert starts(engine, since=server.inspect()["Created"]) == 2


def test_a_crash_loop_is_seen_named_and_ended(tmp_path, engine):
    fault = Fault("raise", "load", message="the weights are upside down")
    server = Server(engine, "--restart=always", faults=[fault])
    with attached(tmp_path, engine) as daemon:
        daemon.wait_until("failed")
        daemon.wait_for(lambda: server.inspect()["State"]["Status"] == "exited")
        incidents = daemon.incidents()
        assert [each["action"] for each in incidents] == ["restart", "restart", "give-up"]
        assert all("upside down" in each["reason"] for each in incidents)
        assert daemon.process.poll() is None

        server.docker("rm")
        Server(engine)
        daemon.wait_until("serving", restarts_left=8)


def test_a_crash_in_the_supervisor_s_absence_is_made_good(tmp_path, engine):
    server = Server(engine)
    with attached(tmp_path, engine) as daemon:
        daemon.wait_until("serving")
    top(server).kill()
    server.docker("wait")
    with attached(tmp_path, engine) as daemon:
        assert daemon.wait_for_incident(1, "recovered")["cause"] == "server-killed"


def test_the_container_s_own_oom_kill_is_named(tmp_path, engine):
    server = Server(engine)
    with attached(tmp_path, engine) as daemon:
        ranks = daemon.wait_for_ranks(2)
        Path(f"/proc/{ranks[1].pid}/oom_score_adj").write_text("1000")
        server.docker("update", "--memory=200m", "--memory-swap=200m")
        engine.docker("exec", "vllm", "python3", "-c", "b'x' * 2**28", check=False)
        assert daemon.wait_for_incident(1)["cause"] == "host-oom"


def test_a_new_container_is_a_new_launch(tmp_path, engine):
    server = Server(engine, faults=[RECURRING_HANG])
    with attached(tmp_path, engine) as daemon:
        daemon.wait_until("serving", remedies=["no-p2p"])
        server.docker("rm", "--force")
        life = Server(engine, command=[*SERVE, "--enforce-eager"]).life()
        daemon.wait_until("serving", remedies=[], restarts_left=8)
        assert server.life() == life
        assert len(names(engine)) == 2  # the user's first is still parked
        assert "stays parked" in daemon.logged("recreate")[-1]["reason"]


@pytest.mark.parametrize(
    ("policy", "ending"),
    [("no", signal.SIGTERM), ("always", signal.SIGTERM), ("no", signal.SIGKILL)],
)
def test_a_restart_of_the_engine_is_made_good(tmp_path, engine, policy, ending):
    server = Server(engine, f"--restart={policy}")
    with attached(tmp_path, engine) as daemon:
        daemon.wait_until("serving")
        os.kill(engine.pid, ending)
        daemon.wait_for(lambda: not engine.pid)
        daemon.wait_for(lambda: "cannot reach the Docker Engine" in daemon.status()["reason"])
        engine.start()
        assert daemon.wait_for_incident(1, "recovered")["cause"] == "docker-restarted"
        assert (server.answers(), starts(engine)) == (True, 1)
        daemon.wait_for_ranks(2)[0].suspend()
        assert daemon.wait_for_incident(2, "recovered")["cause"] == "silent-rank"


def test_with_live_restore_the_server_stays_ready_and_a_hang_waits_for_the_engine(tmp_path, engine):
    engine.stop()
    engine.start(live_restore=True)
    server = Server(engine, "--network=host")
    life = server.life()
    with attached(tmp_path, engine) as daemon:
        ranks = daemon.wait_for_ranks(2)
        engine.stop()
        daemon.logged("docker")
        assert daemon.ready()
        engine.start(live_restore=True)
        daemon.wait_until("serving", reason="it answers")
        assert server.life() == life

        engine.stop()
        ranks[1].suspend()
        assert "cannot reach the Docker Engine" in daemon.wait_until("suspect")["reason"]
        engine.start(live_restore=True)
        assert daemon.wait_for_incident(1, "recovered")["ranks"] == [1]
