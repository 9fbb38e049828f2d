"""Controls and observing, with a container."""

import json
import signal
import time

from tests.e2e.lab.engine import TOOLS
from tests.e2e.real_docker.containers import Server, attached, starts
from tests.harness import cli


def test_an_observer_sees_what_a_supervisor_does_and_changes_nothing_itself(tmp_path, engine):
    server, began = Server(engine), f"{time.time():.6f}"
    (trial := tmp_path / "observer").mkdir()
    with attached(trial, engine, "--observe") as observer:
        observer.wait_for_ranks(2)[1].send_signal(signal.SIGSTOP)
        assert observer.wait_for_incident(1)["ranks"] == [1]
        observer.wait_for(lambda: observer.metric("outage_duration_seconds") > 3)
        window = ["--since", began, "--until", f"{time.time():.6f}"]
        assert engine.docker("events", *window, "--filter", "container=vllm").strip() == ""
        assert not (observer.state_dir / "containers").exists()

        with attached(tmp_path, engine) as daemon:
            daemon.wait_for_incident(1, "recovered")
            observer.wait_for_incident(1, "recovered")
        assert (server.answers(), len(observer.incidents())) == (True, 1)


def test_a_hold_outlives_the_supervisor_and_restart_runs_its_hook_in_between(tmp_path, engine):
    server, states = Server(engine), tmp_path / "states"
    inspect = f"{TOOLS}/usr/bin/docker --host {engine.url} inspect vllm >{states}"
    hook = {"events": "before-relaunch", "command": ["sh", "-c", inspect]}
    policy = f"hooks: {json.dumps({'look': hook})}\n"
    with attached(tmp_path, engine, policy=policy) as daemon:
        ranks, life = daemon.wait_for_ranks(2), server.life()
        daemon.ask("hold")
    ranks[0].send_signal(signal.SIGSTOP)
    with attached(tmp_path, engine, policy=policy) as daemon:
        daemon.wait_for(lambda: daemon.status()["ranks"])
        daemon.wait_for(lambda: daemon.metric("rank_silence_seconds", rank="0") > 3)
        assert (daemon.status()["state"], server.life()) == ("held", life)

        daemon.ask("restart")
        daemon.wait_until("held", ready=True, restarts=1)
        assert not json.loads(states.read_text())[0]["State"]["Running"]
        assert (
            starts(engine, since=daemon.events("start")[0]["timestamp"]),
            daemon.incidents(),
        ) == (1, [])

        server.docker("stop")
        daemon.wait_until("stopped")
        refused = cli("restart", "--state-dir", daemon.state_dir)
        assert (refused.returncode, "the container is stopped" in refused.stderr) == (2, True)
