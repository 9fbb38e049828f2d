"""The state directory's SQLite file: how to open it and read it.

docs/operations.md describes its JSON rows.
"""

import json
import os
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from vllm_supervisor.model.states import UsageError
from vllm_supervisor.store.directory import DISK_TROUBLE, make_private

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
_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)  # or no such table

Document = dict[str, Any]


@contextmanager
def open_for_loading(path: Path) -> Iterator[sqlite3.Connection | None]:
    """Open the file, even on a full or read-only disk. Yields None if the file is new."""
    try:
        _create(path)  # SQLite's own error would not give the reason
    except OSError as error:
        if error.errno not in DISK_TROUBLE or not path.exists():
            raise
    with closing(sqlite3.connect(path)) as connection:
        yield connection if _version(connection, path) else None


def check(connection: sqlite3.Connection) -> None:
    """Raise ValueError if the database is corrupt."""
    if connection.execute("PRAGMA quick_check").fetchone() != ("ok",):
        raise ValueError("it fails its integrity check")
    if connection.execute("SELECT 1 FROM incidents WHERE NOT json_valid(document)").fetchone():
        raise ValueError("an incident is not JSON")


def is_damage(error: Exception) -> bool:
    """Whether the error means a corrupt file, rather than passing trouble with the disk."""
    code = getattr(error, "sqlite_errorcode", 0) & 255
    return isinstance(error, ValueError) or code in _DAMAGE


def set_aside(path: Path) -> Path:
    """Rename a corrupt file and its journal, which would otherwise be played into the next file."""
    aside = path.with_name(f"{path.name}.corrupt-{time.time_ns()}")
    for suffix in ("-journal", ""):
        with suppress(FileNotFoundError):
            Path(f"{path}{suffix}").rename(f"{aside}{suffix}")
    return aside


def open_for_writing(path: Path) -> sqlite3.Connection:
    """Open the file, creating or migrating it as needed. Raises OSError and sqlite3.Error."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)  # the disk may have been full
    _create(path)
    connection = sqlite3.connect(path, check_same_thread=False)
    try:
        connection.execute("PRAGMA secure_delete = ON")  # what is masked later must not linger
        for version in range(_version(connection, path), SCHEMA_VERSION):
            script = f"BEGIN; {MIGRATIONS[version]} PRAGMA user_version = {version + 1}; COMMIT;"
            connection.executescript(script)
        connection.execute(f"PRAGMA user_version = {SCHEMA_VERSION}")  # fails now if read-only
    except BaseException:
        connection.close()
        raise
    return connection


def read_histories(path: Path) -> dict[str, Document]:
    with _reading(path) as connection:
        rows = connection.execute("SELECT target, document FROM histories ORDER BY target")
        return {target: json.loads(document) for target, document in rows}


def read_resources(path: Path) -> dict[str, Document]:
    with _reading(path) as connection:
        rows = connection.execute("SELECT target, document FROM footprints")
        return {target: json.loads(document) for target, document in rows}


def read_incidents(path: Path) -> list[Document]:
    """Return all incidents, oldest first."""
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
    """Return the record of operators' commands, oldest first."""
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


def _create(path: Path) -> None:
    """Create the file privately, as SQLite would let all read it. The journal inherits the mode."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    make_private(descriptor)
    os.close(descriptor)


@contextmanager
def _reading(path: Path) -> Iterator[sqlite3.Connection]:
    try:
        if not path.exists():
            raise UsageError(f"no supervisor has used {path.parent}; see --state-dir")
        # Not mode=ro: only a writer can roll back what a killed supervisor left half done.
        with closing(sqlite3.connect(f"{path.resolve().as_uri()}?mode=rw", uri=True)) as connection:
            _version(connection, path)
            yield connection
    except (OSError, sqlite3.Error, ValueError, TypeError, RecursionError) as error:
        raise UsageError(f"cannot read {path}: {error}") from None


def _version(connection: sqlite3.Connection, path: Path) -> int:
    version: int = connection.execute("PRAGMA user_version").fetchone()[0]
    if version > SCHEMA_VERSION:
        raise UsageError(
            f"{path} has format {version} and this supervisor reads up to {SCHEMA_VERSION}; "
            "upgrade it, or use another --state-dir"
        )
    return version
