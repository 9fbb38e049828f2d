"""The operator's commands, against the real daemon."""

import json
import os
import pty
import signal
import stat
import subprocess
from contextlib import suppress
from threading import Event

import psutil

from tests.harness import SUPERVISOR, alive, cli, in_background, request
from tests.integration.simulated import QUICK, Simulated


def test_a_hold_keeps_hands_off_a_frozen_rank_until_resume_and_both_are_recorded(tmp_path):
    with Simulated(tmp_path, "-tp", "2") as daemon:
        ranks = daemon.wait_for_ranks(2)
        assert stat.S_IMODE((daemon.state_dir / "control.sock").stat().st_mode) == 0o600
        assert "held for 90 min" in daemon.ask("hold", "--for", "1h30m", "--note", "gdb")
        assert (daemon.status()["state"], daemon.ready()) == ("held", True)

        ranks[1].send_signal(signal.SIGSTOP)
        daemon.wait_for(lambda: daemon.metric("rank_silence_seconds", rank="1") > 3)
        assert (daemon.status()["state"], daemon.ready()) == ("held", False)
        assert (alive(ranks), daemon.incidents()) == (ranks, [])
        shown = daemon.ask("status")
        assert f"rank 1 (pid {ranks[1].pid}) is stopped; the hold ends in " in shown
        assert "not ready: gdb" in shown

        daemon.ask("resume")
        assert daemon.wait_for_incident(1, "recovered")["ranks"] == [1]
        assert daemon.metric("controls_total", control="hold") == 1
    recorded = json.loads(daemon.ask("incidents", "--controls", "--json"))
    assert [(each["control"], each["note"]) for each in recorded] == [
        ("hold", "gdb"),
        ("resume", None),
    ]
    assert [event["control"] for event in daemon.events("control")] == ["hold", "resume"]
    refused = cli("hold", "--state-dir", daemon.state_dir)
    assert (refused.returncode, "no supervisor is running" in refused.stderr) == (2, True)


def test_restart_lets_requests_finish_first(tmp_path):
    with Simulated(tmp_path, "-tp", "2") as daemon:
        ranks, enough = daemon.wait_for_ranks(2), Event()

        def client(tokens):
            while not enough.is_set():
                assert request(daemon.port, "/v1/completions", {"max_tokens": tokens})[0] == 200

        # Their requests never end in the same step, so the server is never idle.
        clients = [in_background(client, tokens) for tokens in (211, 307, 401, 503, 601, 701)]
        daemon.wait_for(lambda: daemon.status()["engines"][0]["requests"] > 1)
        assert "unready now" in daemon.ask("restart")
        assert not daemon.ready()
        daemon.wait_for(lambda: daemon.metric("state_duration_seconds") > 2)
        assert ("draining" in daemon.status()["reason"], alive(ranks)) == (True, ranks)

        enough.set()
        assert [each.result() for each in clients] == [None] * 6
        status = daemon.wait_until("serving", restarts=1)
        assert (alive(ranks), status["restarts_left"], daemon.incidents()) == ([], 8, [])


def test_a_bad_reload_shows_in_status_and_metrics_until_a_good_one(tmp_path):
    with Simulated(tmp_path) as daemon:
        server = psutil.Process(daemon.wait_until("serving")["pid"])
        for text, is_good in ((f"{QUICK}hangs: {{}}\n", 0), (QUICK, 1)):
            (tmp_path / "policy.yaml").write_text(text)
            daemon.process.send_signal(signal.SIGHUP)
            daemon.wait_for(lambda: daemon.metric("last_reload_successful") == is_good)  # noqa: B023
            assert ("policy.yaml:11: hangs: repeats" in daemon.ask("status")) != is_good
        assert daemon.metric("reloads_total", result="failure") == 1
        assert (alive([server]), daemon.ready()) == ([server], True)


def on_a_terminal(*arguments, until, **env):
    ours, theirs = pty.openpty()
    env = os.environ | {"TERM": "xterm", "NO_COLOR": ""} | env
    with subprocess.Popen([*SUPERVISOR, *arguments], stdout=theirs, env=env) as process:
        os.close(theirs)
        shown = ""
        try:
            while not until(shown):
                shown += os.read(ours, 4096).decode()
        finally:
            process.send_signal(signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                process.wait(60)
            process.kill()
    os.close(ours)
    return shown, process.returncode


def test_watch_redraws_in_colour_unless_told_not_to_and_targets_complete(tmp_path):
    with Simulated(tmp_path) as daemon:
        daemon.wait_until("serving")
        watch = "status", "--watch", "--state-dir", daemon.state_dir
        for no_colour in ("", "1"):
            shown, code = on_a_terminal(
                *watch, until=lambda shown: shown.count("RANK") >= 2, NO_COLOR=no_colour
            )
            assert (code, "32m" in shown) == (0, not no_colour)
        words = f"vllm-supervisor hold --state-dir {daemon.state_dir} v"
        asking = {
            "_VLLM_SUPERVISOR_COMPLETE": "complete_bash",
            "COMP_WORDS": words,
            "COMP_CWORD": "4",
        }
        assert cli(env=os.environ | asking).stdout.split() == ["vllm"]
