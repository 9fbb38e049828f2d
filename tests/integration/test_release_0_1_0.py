"""What release 0.1.0 has stored still opens, and its group members still fit.

The files in release-0.1.0/ were written by that release's own code (commit 9891beb). Never edit
them or write them again: a test that fails here means that an upgrade would break.

- state.sql: its `Store` saved what its core decided in four stories in virtual time, with made-up
  controls, a footprint and facts about the machine. The last incident's recording goes on after
  the verdict with every kind of entry that its `encode` knew, each with all fields set.
- replays.jsonl: what its `replay --json` printed for each incident.
- last-good-policy.yaml.gz: what `--watch-policy` kept of a policy with a budget of 5 restarts.
- group-messages.jsonl: every kind of message, numbered by its line. group-link.json: the bytes
  that each side sent on a connection with fixed challenges.
- launcher-waiting.json: what its launcher wrote into the shared volume.
"""

import asyncio
import gzip
import json
import os
import secrets
import shutil
import sqlite3
import time
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import get_args
from unittest.mock import Mock

import pytest
from typer.testing import CliRunner

from tests.harness import Daemon, free_port
from vllm_supervisor.cli import app
from vllm_supervisor.group import protocol
from vllm_supervisor.model.states import State, UsageError
from vllm_supervisor.policy.loading import load_policy
from vllm_supervisor.runtimes.launcher.volume import Volume
from vllm_supervisor.store import recordings
from vllm_supervisor.store.store import Store

RELEASE = Path(__file__).with_name("release-0.1.0")
REPLAYS = [json.loads(line) for line in (RELEASE / "replays.jsonl").read_text().splitlines()]
MESSAGES = (RELEASE / "group-messages.jsonl").read_bytes().splitlines()
KINDS_OF_ENTRY = 31


def document(name):
    return json.loads((RELEASE / name).read_text())


def assert_kept(old, new, where="$"):
    """Fields may have been added. None may have gone, or changed its name or value."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key, value in old.items():
            assert key in new, f"{where}.{key} is lost"
            assert_kept(value, new[key], f"{where}.{key}")
    elif isinstance(old, list) and isinstance(new, list):
        assert len(new) == len(old), where
        for index, pair in enumerate(zip(old, new, strict=True)):
            assert_kept(*pair, f"{where}[{index}]")
    else:
        assert new == old, where


@pytest.fixture
def state(tmp_path):
    (folder := tmp_path / "state").mkdir()
    with closing(sqlite3.connect(folder / "state.db")) as connection:
        connection.executescript((RELEASE / "state.sql").read_text())
    return folder


def rows(state, query):
    with closing(sqlite3.connect(state / "state.db")) as connection:
        return connection.execute(query).fetchall()


def documents(state, table, key="id"):
    found = rows(state, f"SELECT {key}, document FROM {table} ORDER BY 1")
    return {name: json.loads(text) for name, text in found}


def printed(state, *arguments):
    result = CliRunner().invoke(app, [*map(str, arguments), "--state-dir", str(state)])
    assert result.exit_code == 0, result.output
    return result.stdout


def entries(data):
    """With those written out that only repeat the last of their kind."""
    header, *lines = map(json.loads, gzip.decompress(data).splitlines())
    last, whole = {}, []
    for at, kind, *fields in lines:
        last[kind] = fields or last[kind]
        whole.append([at, kind, *last[kind]])
    return header, whole


def test_histories_and_footprints_load_whole(state):
    histories, footprints = (documents(state, t, "target") for t in ("histories", "footprints"))
    assert (len(histories), len(footprints)) == (4, 1)
    warnings = []
    with closing(Store(state / "state.db", load_policy("default").retention, warnings.append)) as s:
        for stored, loaded in ((histories, s.histories), (footprints, s.resources)):
            assert_kept(stored, json.loads(json.dumps({k: asdict(v) for k, v in loaded.items()})))
    assert not warnings


def test_incidents_and_controls_are_shown_whole(state):
    incidents, controls = documents(state, "incidents"), documents(state, "controls")
    assert (len(incidents), len(controls)) == (5, 4)
    assert_kept([*incidents.values()], json.loads(printed(state, "incidents", "--json")))
    assert_kept(
        [*controls.values()], json.loads(printed(state, "incidents", "--controls", "--json"))
    )
    assert "a driver upgrade" in printed(state, "incidents", "--controls")
    for number, incident in incidents.items():
        assert incident["cause"] in printed(state, "incidents", number)
        assert incident["cause"] in printed(state, "incidents", number, "--markdown")


def test_every_kind_of_entry_in_a_recording_decodes_whole(state):
    kinds = set()
    for (data,) in rows(state, "SELECT data FROM recordings"):
        header, stored = entries(data)
        new_header, again = entries(recordings.encode(recordings.decode(data), str))
        assert_kept(header["set_up"], new_header["set_up"])
        assert_kept(stored, again)
        kinds |= {kind for _, kind, _ in stored}
    assert len(kinds) == KINDS_OF_ENTRY


def decision(result):
    """Without its wording, and without the next launch, which follows today's remedies."""
    keys = ("suspect_at", "at", "cause", "ranks", "rule", "action", "remedies")
    return {key: result["replayed"][key] for key in keys}


@pytest.mark.parametrize("then", REPLAYS, ids=lambda then: then["recorded"]["cause"])
def test_a_recording_replays_to_the_same_decision(state, then):
    now = json.loads(printed(state, "replay", then["incident"], "--json"))
    assert (decision(now), now["recorded"], now["whole"]) == (
        decision(then),
        then["recorded"],
        True,
    )


def test_the_last_good_policy_loads_and_decides_as_it_did(state):
    path = state / "last-good-policy.yaml"
    path.write_bytes(gzip.decompress((RELEASE / "last-good-policy.yaml.gz").read_bytes()))
    assert load_policy(str(path)).recovery.budget.restarts == 5
    assert json.loads(printed(state, "replay", 2, "--json", "--policy", path))["same"]


def test_a_run_keeps_the_remedies_and_the_records(state, tmp_path, monkeypatch):
    """This `vllm` only says how it was started, and nothing connects to the port in its flags."""
    (tmp_path / "vllm").write_text(
        '#!/bin/sh\necho "P2P off: $NCCL_P2P_DISABLE; $*"\nexec sleep 600'
    )
    (tmp_path / "vllm").chmod(0o755)
    for name in [*os.environ]:  # some variables are part of what identifies a launch
        if name != "PYTHONPATH":
            monkeypatch.delenv(name)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.defpath}")
    incidents = documents(state, "incidents")
    flags = "serve model -tp 2 --port 18590 --api-key not-a-real-key"
    options = ["--name", "vllm", "--url", f"http://127.0.0.1:{free_port()}"]
    with Daemon(tmp_path, ["vllm", *flags.split()], options=options) as daemon:
        said = daemon.wait_for(daemon.stdout.read_text)
        assert said == f"P2P off: 1; {flags} --disable-custom-all-reduce\n"
        status = daemon.wait_until("starting")
        assert (status["remedies"], status["restarts"]) == (["no-p2p"], 2)
        assert not daemon.events("store")
    (remedy,) = documents(state, "histories", "target")["vllm"]["remedies"]
    assert (remedy["remedy"], remedy["proven"]) == ("no-p2p", True)
    assert remedy["due_at"] == pytest.approx(time.time() + 86400, abs=600)
    assert_kept(incidents, documents(state, "incidents"))
    assert rows(state, "SELECT count(*) FROM recordings") == [(5,)]


def test_each_group_message_decodes_and_is_sent_with_all_that_the_release_needs():
    for line in MESSAGES:
        assert_kept(json.loads(line), json.loads(protocol.encode(*protocol.decode(line))), line)


def test_we_send_no_kind_of_message_and_no_state_that_the_release_does_not_know():
    messages = [json.loads(line) for line in MESSAGES]
    assert {protocol._TAGS[kind] for kind in get_args(protocol.Message)} == {m[0] for m in messages}
    known = {fields["state"] for kind, _, fields in messages if kind == "News"}
    assert set(State) - {State.UNSUPERVISED} == known
    assert messages[0][2]["protocol"] == protocol.PROTOCOL


@pytest.mark.parametrize(("we", "they"), [("leader", "member"), ("member", "leader")])
async def test_a_connection_is_opened_and_signed_as_it_was(we, they, monkeypatch):
    sent = {side: bytes.fromhex(text) for side, text in document("group-link.json").items()}
    words = {"member": protocol.decode(MESSAGES[0])[0], "leader": protocol.decode(MESSAGES[1])[0]}
    monkeypatch.setattr(secrets, "token_bytes", lambda size: we[0].encode() * size)
    reader, written = asyncio.StreamReader(), bytearray()
    reader.feed_data(sent[they])
    writer = Mock(write=written.extend, is_closing=lambda: False)
    link = await protocol.Link.over(reader, writer, b"not a real secret", leads=we == "leader")
    for _ in range(2):
        assert await link.receive() == (words[they], 0)
        link.send(words[we])
    assert written == sent[we]


async def test_its_launcher_is_known_by_its_file_and_named_as_the_obstacle(tmp_path):
    shutil.copy(RELEASE / "launcher-waiting.json", tmp_path / "launcher.json")
    with pytest.raises(UsageError, match="of another version"):
        await Volume(tmp_path).connect(1)
