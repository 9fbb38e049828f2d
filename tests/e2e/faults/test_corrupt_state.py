"""A corrupt state file is set aside, and supervision starts afresh."""

import shutil
import sqlite3
from contextlib import closing
from random import Random

import pytest

from tests.e2e.faults.rig import Supervised
from vllm_supervisor.store.database import open_for_writing

PAGE, HEADER = 4096, 100  # the header counts transactions
NOISE = Random(0).randbytes(3 * PAGE)


def garbage(path):
    path.write_bytes(NOISE)


def truncated(path):
    path.write_bytes(path.read_bytes()[: 2 * PAGE + 100])


def damaged_page(path):
    with path.open("r+b") as file:
        file.seek(PAGE)
        file.write(NOISE[:PAGE])


def stale_journal(path):
    """Of another database, as when a backup is put in the place of one whose writer was killed."""
    other = path.with_name("other.db")
    with closing(sqlite3.connect(other)) as connection:
        connection.executescript("CREATE TABLE t (page); PRAGMA cache_size = 1")
        connection.executemany("INSERT INTO t VALUES (zeroblob(4000))", [()] * 50)
        connection.commit()
        connection.execute("UPDATE t SET page = ?", [NOISE[:4000]])
        shutil.copy(f"{other}-journal", f"{path}-journal")


def row(table, *values):
    def insert(path):
        with closing(sqlite3.connect(path)) as connection, connection:
            connection.execute(
                f"INSERT INTO {table} VALUES ({','.join('?' * len(values))})", values
            )

    return insert


DAMAGE = {
    "garbage": garbage,
    "truncated": truncated,
    "damaged-page": damaged_page,
    "stale-journal": stale_journal,
    "history-not-json": row("histories", "vllm", '{"restarts": '),
    "history-too-deep": row("histories", "vllm", "[" * 100_000),
    "footprint-of-other-types": row("footprints", "vllm", '{"processes": "all"}'),
    "incident-not-json": row("incidents", 1, "vllm", 0, "unknown", '{"outcome": '),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_at_the_start(tmp_path, server, damage):
    path = tmp_path / "state" / "state.db"
    path.parent.mkdir()
    open_for_writing(path).close()
    damage(path)
    damaged = path.read_bytes()
    with Supervised(server) as daemon:
        daemon.cures_a_hang()
        daemon.wait_for_incident(1, "recovered")
    (aside,) = path.parent.glob("state.db.corrupt-*[0-9]")
    assert aside.name in daemon.logged("store")[0]["reason"]
    # SQLite plays a journal back before anyone can know that it is the wrong one.
    assert aside.read_bytes()[HEADER:] == damaged[HEADER:] or damage is stale_journal


def test_under_a_running_supervisor(server):
    with Supervised(server) as daemon:
        daemon.wait_until("serving")
        garbage(daemon.state_dir / "state.db")
        daemon.leaves_the_server_alone()
        daemon.cures_a_hang()
        daemon.logged("store")
        assert daemon.stop() == 0
    assert any(NOISE[-PAGE:] in path.read_bytes() for path in daemon.state_dir.glob("state.db*"))
