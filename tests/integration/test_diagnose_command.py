"""`diagnose` and `replay` as commands: their input, exit codes and messages."""

import gzip
import json
import os
import pty
import re
import sqlite3
import subprocess
from contextlib import closing, suppress

import pytest
from typer.testing import CliRunner

from tests.harness import SUPERVISOR
from tests.saved_logs import UP, says
from tests.timeline import World, policy
from vllm_supervisor.cli import app
from vllm_supervisor.model.states import UsageError
from vllm_supervisor.store.store import Store

FAILED = says("ValueError: No available memory for the cache blocks.", "ERROR")


def invoke(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


@pytest.mark.parametrize(
    ("text", "verdict", "code"),
    [(FAILED, "failed", 1), (UP, "healthy", 0), (says("hello"), "inconclusive", 0)],
)
def test_the_exit_code_follows_the_verdict(tmp_path, text, verdict, code):
    (log := tmp_path / "log.gz").write_bytes(gzip.compress(text.encode("utf-16")))
    result = invoke("diagnose", log, "--json")
    report = json.loads(result.stdout)
    assert (report["verdict"], result.exit_code) == (verdict, code)
    assert report.keys() >= {"cause", "ranks", "evidence", "remedies", "timeline", "starts"}


@pytest.mark.parametrize(
    ("content", "problem"),
    [(b"", "empty"), (b"%PDF-1.7", "binary"), (bytes(range(256)) * 9, "not a vLLM log"), (b"Dear diary\n", "not a vLLM log"), (None, "No such file")],
    ids=["empty", "binary", "noise", "unrelated", "missing"],
)  # fmt: skip
def test_a_file_that_is_no_log_gets_a_message(tmp_path, content, problem):
    if content is not None:
        (tmp_path / "log").write_bytes(content)
    result = invoke("diagnose", tmp_path / "log", "--json")
    assert isinstance(result.exception, UsageError)
    assert problem in str(result.exception)
    assert json.loads(result.stdout)["verdict"] == "inconclusive"


def test_a_big_pipe_shows_progress_on_a_terminal_and_keeps_it_out_of_the_result():
    ours, theirs = pty.openpty()
    log = (says("x" * 4000) + "\n") * 1200 + FAILED
    env = os.environ | {"TERM": "xterm"}
    argv = [*SUPERVISOR, "diagnose", "-", "--json"]
    result = subprocess.run(
        argv, input=log.encode(), stdout=subprocess.PIPE, stderr=theirs, env=env
    )
    os.close(theirs)
    shown = b""
    with suppress(OSError):
        while chunk := os.read(ours, 4096):
            shown += chunk
    os.close(ours)
    assert b"reading" in shown
    assert json.loads(result.stdout)["evidence"][0]["line"] == 1201


def stored_incidents(folder, retention):
    world = World(on_launch=lambda server: server.launch.env or server.hang(1)).serving()
    rules = policy(f"retention: {retention}")
    with closing(Store(folder / "state.db", rules.retention, pytest.fail)) as store:
        for saved in world.recordings:
            store.save_incident(saved.incident)
            store.save_recording(saved.incident, saved.recording, saved.scrub)


def test_replay_shows_both_decisions(tmp_path):
    stored_incidents(tmp_path, "{bytes: 1MiB}")
    assert "the same decision" in invoke("replay", 2, "--state-dir", tmp_path).stdout
    other = invoke("replay", 2, "--state-dir", tmp_path, "--policy", "no-fallback").stdout
    assert ["action", "fallback", "restart"] in [line.split() for line in other.splitlines()]
    patient = invoke("replay", 2, "--state-dir", tmp_path, "--policy", "patient").stdout
    assert "would be warming" in patient
    assert "from 1 to 2" in str(invoke("replay", 2**70, "--state-dir", tmp_path).exception)


def test_old_recordings_make_way_first_and_the_newest_incident_stays(tmp_path):
    def problems(name, size):
        (folder := tmp_path / name).mkdir()
        stored_incidents(folder, f"{{bytes: {size}B}}")
        results = [invoke("replay", number, "--state-dir", folder) for number in (1, 2)]
        return [re.search("no (recording|incident)|None", str(r.exception))[0] for r in results]

    assert problems("roomy", 10**6) == ["None", "None"]
    with closing(sqlite3.connect(tmp_path / "roomy" / "state.db")) as database:
        texts = database.execute("SELECT document FROM incidents UNION SELECT data FROM recordings")
        used = sum(len(text) for (text,) in texts)
    assert problems("tight", used - 100) == ["no recording", "None"]
    assert problems("tiny", 1) == ["no incident", "no recording"]
