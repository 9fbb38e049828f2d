"""Hooks under the real daemon."""

import json
import signal
import sys

import psutil

from tests.harness import alive
from tests.integration.simulated import QUICK, Simulated, python, script

APPEND = "import sys; open(sys.argv[1], 'a').write(sys.stdin.read())"
EVERY = ["verdict", "before-relaunch", "recovery", "give-up"]


def with_hooks(policy=QUICK, **hooks):
    return f"{policy}hooks: {json.dumps(hooks)}\n"


def recorder(path, events=EVERY):
    return {"events": events, "command": [sys.executable, "-c", APPEND, str(path)]}


def given(path):
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def results(daemon):
    return {(event["hook"], event["on"]): event for event in daemon.events("hook") if "on" in event}


def test_hooks_get_the_incident_and_no_failing_one_keeps_the_server_from_recovering(tmp_path):
    seen = tmp_path / "$(seen); *.json"
    secret = "https://chat.invalid/T0/s3cret"
    policy = with_hooks(
        notes=recorder(seen),
        stuck={"events": "verdict", "command": ["sleep", "3600"], "timeout": "1h"},
        slow={
            "events": "before-relaunch",
            "command": ["sh", "-c", "sleep 3601 & wait"],
            "timeout": "1s",
        },
        noisy={
            "events": EVERY,
            "command": [
                "sh",
                "-c",
                "yes | head -c 9000000; echo no route to $URL or ${URL#*invalid} >&2; exit 7",
            ],
            "env": {"URL": secret},
        },
        missing={"events": EVERY, "command": "/no/such/hook"},
    )
    with Simulated(tmp_path, "-tp", "2", policy=policy) as daemon:
        daemon.wait_for_ranks(2)[1].send_signal(signal.SIGSTOP)
        daemon.wait_for_incident(1, "recovered")
        daemon.wait_for(
            lambda: {("notes", "recovery"), ("noisy", "recovery")} <= results(daemon).keys()
        )
        by_event = {each.pop("event"): each for each in given(seen)}
        assert by_event.keys() == {"verdict", "before-relaunch", "recovery"}
        assert (by_event["verdict"]["id"], by_event["verdict"]["outcome"]) == (1, "pending")
        assert by_event["recovery"] == json.loads(daemon.ask("incidents", "1", "--json"))

        assert (
            results(daemon)["noisy", "verdict"]["reason"] == "exit code 7: no route to *** or /***"
        )
        assert daemon.metric("hook_runs_total", hook="slow", result="timed-out") == 1
        assert daemon.metric("hook_runs_total", hook="missing", result="failed") == 3
        assert daemon.logged("hook")[0]["hook"] == "missing"  # at the start
        sleepers = [each for each in alive(daemon.tree()) if each.name() == "sleep"]
        assert [each.cmdline() for each in sleepers] == [["sleep", "3600"]]
        assert daemon.stop() == 0
        daemon.wait_for(lambda: not alive(sleepers))


def test_the_supervisor_reports_giving_up_before_it_exits(tmp_path):
    seen = tmp_path / "seen.json"
    hook = recorder(seen)
    gate = tmp_path / "gate"
    hook["command"][2] = (
        f"import os, time\nwhile not os.path.exists({str(gate)!r}): time.sleep(0.05)\n{APPEND}"
    )
    refuses = python("exit('vllm: error: unrecognized arguments: -x')")
    with script(tmp_path, refuses, policy=with_hooks(QUICK, notes=hook)) as daemon:
        daemon.wait_until("failed")
        daemon.wait_for(lambda: daemon.metric("state_duration_seconds") > 1)
        assert daemon.status()["state"] == "failed"
        gate.touch()
        assert daemon.exit_code() == 3
    assert [(each["event"], each["id"]) for each in given(seen)] == [("verdict", 1), ("give-up", 1)]


def test_what_a_hook_starts_outlives_it_and_the_next_restart(tmp_path):
    chatty = "while echo still here; do sleep 0.1; done"
    starter = ["sh", "-c", f"({chatty}) & echo $! >>{tmp_path}/pids"]
    policy = with_hooks(ray={"events": "before-relaunch", "command": starter})
    with Simulated(tmp_path, policy=policy) as daemon:
        for restarts in (0, 1):
            daemon.wait_until("serving", restarts=restarts)
            daemon.ask("restart", "--drain", "0s")
        daemon.wait_until("serving", restarts=2)
        started = [psutil.Process(int(pid)) for pid in (tmp_path / "pids").read_text().split()]
        assert len(alive(started)) == daemon.metric("hook_runs_total", result="ok") == 2
