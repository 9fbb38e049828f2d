"""The SQLite file. Each row holds one JSON document; docs/operations.md describes the format."""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from vllm_supervisor.model.errors import UsageError

# Entry N takes the schema from version N to N + 1. Released entries never change.
MIGRATIONS = (
    """
    CREATE TABLE histories (target TEXT PRIMARY KEY, document TEXT NOT NULL);
    CREATE TABLE footprints (target TEXT PRIMARY KEY, document TEXT NOT NULL);
    CREATE TABLE incidents (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        target TEXT NOT NULL,
        at REAL NOT NULL,
        cause TEXT NOT NULL,
        document TEXT NOT NULL,
        UNIQUE (target, at, cause)
    );
    """,
    "CREATE TABLE recordings (incident INTEGER PRIMARY KEY, data BLOB NOT NULL);",
    "CREATE TABLE controls (id INTEGER PRIMARY KEY AUTOINCREMENT, document TEXT NOT NULL);",
)
SCHEMA_VERSION = len(MIGRATIONS)

Document = dict[str, Any]


def open_for_writing(path: Path) -> sqlite3.Connection:
    """Create or migrate. Raises sqlite3.Error."""
    connection = sqlite3.connect(path, check_same_thread=False)
    try:
        for version in range(_version(connection, path), SCHEMA_VERSION):
            script = f"BEGIN; {MIGRATIONS[version]} PRAGMA user_version = {version + 1}; COMMIT;"
            connection.executescript(script)
        if connection.execute("PRAGMA quick_check").fetchone() != ("ok",):
            raise sqlite3.DatabaseError("it fails its integrity check")
        connection.execute(f"PRAGMA user_version = {SCHEMA_VERSION}")  # fails now if read-only
    except BaseException:
        connection.close()
        raise
    return connection


def read_histories(path: Path) -> dict[str, Document]:
    with _reading(path) as connection:
        rows = connection.execute("SELECT target, document FROM histories ORDER BY target")
        return {target: json.loads(document) for target, document in rows}


def read_incidents(path: Path) -> list[Document]:
    """Oldest first."""
    with _reading(path) as connection:
        rows = connection.execute("SELECT id, document FROM incidents ORDER BY id")
        return [{"id": number, **json.loads(document)} for number, document in rows]


def read_incident(path: Path, number: int) -> Document:
    with _reading(path) as connection:
        first, last = connection.execute("SELECT min(id), max(id) FROM incidents").fetchone()
        query = "SELECT document FROM incidents WHERE id = ?"
        if first is not None and first <= number <= last:
            for (document,) in connection.execute(query, [number]):
                return {"id": number, **json.loads(document)}
    known = "none yet" if first is None else f"they run from {first} to {last}"
    raise UsageError(f"there is no incident {number}: {known}")


def read_controls(path: Path) -> list[Document]:
    """Oldest first."""
    with _reading(path) as connection:
        if _version(connection, path) < 3:
            return []
        rows = connection.execute("SELECT document FROM controls ORDER BY id")
        return [json.loads(document) for (document,) in rows]


def read_recording(path: Path, incident: int) -> bytes | None:
    with _reading(path) as connection:
        if _version(connection, path) < 2:
            return None
        row = connection.execute("SELECT data FROM recordings WHERE incident = ?", [incident])
        return next((bytes(data) for (data,) in row), None)


@contextmanager
def _reading(path: Path) -> Iterator[sqlite3.Connection]:
    try:
        if not path.exists():
            raise UsageError(f"no supervisor has used {path.parent}; see --state-dir")
        # Not mode=ro: only a writer can roll back what a killed supervisor left half done.
        with closing(sqlite3.connect(f"{path.resolve().as_uri()}?mode=rw", uri=True)) as connection:
            _version(connection, path)
            yield connection
    except (OSError, sqlite3.Error, ValueError) as error:
        raise UsageError(f"cannot read {path}: {error}") from None


def _version(connection: sqlite3.Connection, path: Path) -> int:
    version: int = connection.execute("PRAGMA user_version").fetchone()[0]
    if version > SCHEMA_VERSION:
        raise UsageError(
            f"{path} has format {version} and this supervisor reads up to {SCHEMA_VERSION}; "
            "upgrade it, or use another --state-dir"
        )
    return version
