"""What is stored comes back whole."""

import sqlite3
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest

from tests.timeline import World
from vllm_supervisor.model.history import ControlRecord, History
from vllm_supervisor.model.states import UsageError
from vllm_supervisor.policy.schema import Retention
from vllm_supervisor.report.incident import incident_text
from vllm_supervisor.store.database import read_controls, read_histories, read_incidents
from vllm_supervisor.store.store import Store

FORMAT_1 = Path(__file__).with_name("state-format-1.sql")


def opened(path, warnings=None, incidents="1000", size="256MiB"):
    retention = Retention(incidents=incidents, bytes=size)
    return closing(Store(path, retention, ([] if warnings is None else warnings).append))


def eventful():
    world = World(on_launch=lambda server: server.launch.env or server.hang(1))
    return world.serving()


def test_a_history_and_its_incidents_come_back(tmp_path):
    world, path = eventful(), tmp_path / "state.db"
    with opened(path) as store:
        store.save_history("a", world.target.history)
        for incident in world.incidents:
            store.save_incident(replace(incident, outcome="pending", outage_seconds=None))
        store.save_incident(world.incidents[0])
    with opened(path) as store:
        assert store.histories == {"a": world.target.history}
    outcomes = [(incident["id"], incident["outcome"]) for incident in read_incidents(path)]
    assert outcomes == [(1, "failed-again"), (2, "interrupted")]


def test_the_oldest_incidents_make_way_and_ids_are_not_reused(tmp_path):
    incident = replace(eventful().incidents[0], outage_seconds=None)
    with opened(tmp_path / "state.db", incidents=2) as store:
        for at in range(5):
            store.save_incident(replace(incident, at=at))
        store.save_incident(
            replace(incident, at=0, outage_seconds=60)
        )  # late news of one that left
    assert [incident["id"] for incident in read_incidents(tmp_path / "state.db")] == [4, 5]


def test_the_oldest_controls_make_way(tmp_path):
    with opened(tmp_path / "state.db", incidents=2) as store:
        for at in range(5):
            store.save_control(ControlRecord("a", at, "hold", "held"))
    assert [control["at"] for control in read_controls(tmp_path / "state.db")] == [3, 4]


def test_a_corrupt_file_is_set_aside(tmp_path):
    (tmp_path / "state.db").write_bytes(b"not a database" * 100)
    with opened(tmp_path / "state.db", warnings := []) as store:
        assert store.histories == {}
    (aside,) = tmp_path.glob("state.db.corrupt-*")
    assert aside.read_bytes() == b"not a database" * 100
    assert aside.name in warnings[0]


def test_one_bad_row_costs_no_other(tmp_path):
    path = tmp_path / "state.db"
    with opened(path) as store:
        for target in ("bad", "good"):
            store.save_history(target, History(restarts=7))
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute("UPDATE histories SET document = '{' WHERE target = 'bad'")
    with opened(path) as store:
        assert store.histories == {"good": History(restarts=7)}
    assert read_histories(path)["good"]["restarts"] == 7
    assert list(tmp_path.glob("state.db.corrupt-*"))


async def test_a_file_that_is_emptied_in_use_is_made_again(tmp_path):
    path = tmp_path / "state.db"
    with opened(path) as store:
        store.save_history("earlier", History(restarts=1))
        await store.settle()
        path.write_bytes(b"")
        store.save_history("later", History(restarts=2))
        for _ in ("fails", "sets it aside", "writes all"):
            await store.settle()
        assert not store.is_behind
    assert read_histories(path).keys() == {"earlier", "later"}


def test_a_locked_file_is_not_taken_for_an_empty_one(tmp_path, monkeypatch):
    path = tmp_path / "state.db"
    with opened(path), closing(sqlite3.connect(path)) as other:
        other.execute("BEGIN EXCLUSIVE")
        monkeypatch.setattr(sqlite3, "connect", partial(sqlite3.connect, timeout=0))
        with pytest.raises(UsageError, match="locked"):
            opened(path)


def test_format_1_opens_whole(tmp_path):
    with closing(sqlite3.connect(tmp_path / "state.db")) as connection:
        connection.executescript(FORMAT_1.read_text())
    assert read_controls(tmp_path / "state.db") == []
    with opened(tmp_path / "state.db", warnings := []) as store:
        (remedy,) = store.histories["vllm"].remedies
        assert (remedy.remedy, remedy.change.env) == ("no-p2p", {"NCCL_P2P_DISABLE": "1"})
        assert store.resources["vllm"].processes
    assert not warnings
    assert "silent-rank, rank 1" in incident_text(read_incidents(tmp_path / "state.db")[1])
