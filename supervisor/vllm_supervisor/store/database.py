"""The state directory and its SQLite file: where they are, who may use them, and how to read them.

docs/operations.md describes the file's JSON rows.
"""

import errno
import fcntl
import json
import os
import re
import sqlite3
import stat
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vllm_supervisor.model.states import UsageError

# These errors can be temporary, and are no reason to leave a server down.
DISK_TROUBLE = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EIO)
_OUR_FILE = re.compile(
    r"state\.db(\.corrupt-\d+)?(-journal|-wal|-shm)?|last-good-policy\.(yaml|draft)|lock"
)
_EXPECTED_ENTRIES = ("control.sock", "containers", "lost+found")
_OTHERS = stat.S_IRWXG | stat.S_IRWXO


def make_private(file: Path | int) -> None:
    """Close a file to other users. Errors are ignored, as some volumes have no modes."""
    with suppress(OSError):
        found = os.stat(file)  # noqa: PTH116 - it takes a descriptor too
        if stat.S_ISREG(found.st_mode) and found.st_mode & _OTHERS:
            os.chmod(file, found.st_mode & stat.S_IRWXU)  # noqa: PTH101


@dataclass(frozen=True)
class StateDirectory:
    path: Path

    @classmethod
    def at(cls, path: Path | None) -> "StateDirectory":
        if path is None:
            home = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")  # noqa: PTH111 - never raises
            path = Path(home, "vllm-supervisor")
        return cls(path)

    @property
    def database(self) -> Path:
        return self.path / "state.db"

    @property
    def containers(self) -> Path:
        return self.path / "containers"

    @property
    def last_good_policy(self) -> Path:
        return self.path / "last-good-policy.yaml"

    @contextmanager
    def socket_address(self) -> Iterator[str]:
        """Yield the control socket's address, via a descriptor to stay within 107 bytes."""
        folder = os.open(self.path, os.O_PATH | os.O_DIRECTORY)
        try:
            yield f"/proc/self/fd/{folder}/control.sock"
        finally:
            os.close(folder)

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Create and lock the directory, and close its files to other users."""
        with ExitStack() as stack:
            try:
                self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
                self._refuse_foreign_files()
                # The directory's lock needs no write, but only a file's lock works over NFS.
                for name, flags in ((".", os.O_RDONLY), ("lock", os.O_WRONLY | os.O_CREAT)):
                    descriptor = os.open(self.path / name, flags, 0o600)
                    stack.callback(os.close, descriptor)
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise UsageError(
                    f"cannot lock the state directory {self.path}: "
                    "another supervisor is using it; see --state-dir"
                ) from None
            except OSError as error:
                if error.errno not in DISK_TROUBLE:
                    why = "not a directory" if error.errno == errno.EEXIST else error.strerror
                    raise UsageError(
                        f"cannot write to the state directory {self.path}: {why}"
                    ) from None
            with suppress(OSError):
                self._keep_others_out()
            yield

    def _refuse_foreign_files(self) -> None:
        """Refuse another user's files in a folder like /tmp, as they could read what we write."""
        folder = self.path.stat()
        if folder.st_mode & stat.S_ISVTX and folder.st_mode & stat.S_IWOTH:
            owners = (os.geteuid(), folder.st_uid)
            for path in self.path.iterdir():
                if _OUR_FILE.fullmatch(path.name) and path.lstat().st_uid not in owners:
                    raise UsageError(f"{path} belongs to another user; see --state-dir")

    def _keep_others_out(self) -> None:
        """Tighten modes at every start, as old releases and Kubernetes' fsGroup leave them open."""
        is_only_ours = True
        for path in self.path.iterdir():
            if not _OUR_FILE.fullmatch(path.name):
                is_only_ours &= path.name in _EXPECTED_ENTRIES
            elif not path.is_symlink():
                make_private(path)
        # Closing /tmp, a home or a group's volume would lock out its rightful users.
        folder, home = self.path.stat(), os.path.expanduser("~")  # noqa: PTH111 - never raises
        is_shared = folder.st_mode & (stat.S_ISVTX | stat.S_ISGID) or folder.st_uid != os.geteuid()
        if is_only_ours and not is_shared and self.path.resolve() != Path(home).resolve():
            self.path.chmod(folder.st_mode & stat.S_IRWXU)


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
