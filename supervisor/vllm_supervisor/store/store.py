"""The daemon's use of the database. A slow or full disk must not hold up supervision.

So a thread does the writing, and a write that the disk refuses is kept and retried.
"""

import asyncio
import json
import sqlite3
import threading
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

from pydantic import TypeAdapter

from vllm_supervisor.model.history import ControlRecord, History, ResourceRecord
from vllm_supervisor.model.incident import Incident, Outcome, Recording
from vllm_supervisor.model.states import UsageError
from vllm_supervisor.policy.schema import Retention
from vllm_supervisor.store import database, recordings
from vllm_supervisor.store.recordings import Scrub

_RETRY = 2  # seconds
_MOST_WAITING = 1000  # writes per table; beyond this the oldest are dropped
_FLUSH_SECONDS = 30
_OUR_MISTAKES = (sqlite3.SQLITE_ERROR, sqlite3.SQLITE_CONSTRAINT, sqlite3.SQLITE_TOOBIG)

Write = Callable[[sqlite3.Connection], object]
Callback = Callable[[sqlite3.Connection | None], None]


@dataclass(frozen=True, eq=False)
class _Job:
    write: Write
    is_retried: bool


class Writer:
    def __init__(
        self,
        connect: Callable[[Exception | None], sqlite3.Connection],
        warn: Callable[[str | None], None],
    ) -> None:
        """`connect` gets the error that ended the last connection. `warn` gets None on recovery."""
        self._connect, self._warn = connect, warn
        self._connection: sqlite3.Connection | None = None
        self._waiting: dict[str, dict[Hashable, _Job]] = {}
        self._callbacks: list[Callback] = []
        self._lock, self._wakeup = threading.Lock(), threading.Event()
        self._is_closing = False
        self._round_began: float | None = None
        self.problem: Exception | None = None  # of the last round
        self._thread = threading.Thread(target=self._run, daemon=True)

    @property
    def busy_for(self) -> float:
        """The seconds that the present round has taken."""
        return 0 if (began := self._round_began) is None else time.monotonic() - began

    def start(self) -> None:
        """Try the waiting writes once, then start the thread."""
        self._round()
        self._thread.start()

    def put(self, table: str, key: Hashable, write: Write, *, is_retried: bool = True) -> None:
        """Queue a write, in order within its table. It replaces a waiting one with the same key."""
        with self._lock:
            jobs = self._waiting.setdefault(table, {})
            jobs[key] = _Job(write, is_retried)
            if len(jobs) > _MOST_WAITING:
                del jobs[next(iter(jobs))]
        self._wakeup.set()

    def then(self, callback: Callback) -> None:
        """Call back once all earlier writes were tried, with no connection if one failed."""
        with self._lock:
            self._callbacks.append(callback)
        self._wakeup.set()

    def close(self) -> None:
        self._is_closing = True
        self._wakeup.set()
        self._thread.join(_FLUSH_SECONDS)

    def _run(self) -> None:
        is_last = False
        while not is_last:
            self._wakeup.wait(_RETRY if self.problem else None)
            self._wakeup.clear()
            is_last, self._round_began = self._is_closing, time.monotonic()
            self._round()
            self._round_began = None
        self._disconnect()

    def _round(self) -> None:
        with self._lock:
            callbacks, self._callbacks = self._callbacks, []
            tables = {table: dict(jobs) for table, jobs in self._waiting.items()}
        try:
            connection = self._connection = self._connection or self._connect(self.problem)
            problems = [self._write(connection, table, jobs) for table, jobs in tables.items()]
            problem = next(filter(None, problems), None)
        except (sqlite3.Error, OSError, UsageError) as error:
            problem = error
        if problem:
            self._disconnect()  # SQLite stays read-only once it has been, and keeps a lost file
        if bool(problem) != bool(self.problem):
            self._warn(str(problem) if problem else None)
        self.problem = problem
        for callback in callbacks:
            with suppress(sqlite3.Error):
                callback(self._connection)

    def _write(
        self, connection: sqlite3.Connection, table: str, jobs: dict[Hashable, _Job]
    ) -> Exception | None:
        """Run a table's writes up to the first that must be retried, and return its error."""
        for key, job in jobs.items():
            try:
                with connection:
                    job.write(connection)
            except Exception as error:  # the writer must outlive any one write
                if job.is_retried and not _is_our_mistake(error):
                    return error
                self._warn(f"{error}, and one of the {table} is lost")
            with self._lock:
                if self._waiting[table].get(key) is job:
                    del self._waiting[table][key]
        return None

    def _disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            with suppress(sqlite3.Error):
                connection.close()


def _is_our_mistake(error: Exception) -> bool:
    """Whether a retry would fail too. A missing table is retried, as the file was emptied."""
    code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_ERROR) & 255
    return code in _OUR_MISTAKES and not str(error).startswith("no such table")


_DISK_TIMEOUT = 5  # seconds that a caller waits for the disk
_WAITING_RECORDINGS = 4
_THIS_INCIDENT = "target = ? AND at = ? AND cause = ?"
_PRUNE_INCIDENTS = """
    DELETE FROM incidents WHERE id IN (
        SELECT id FROM (
            SELECT id, row_number() OVER newest AS place, sum(length(document)) OVER newest AS bytes
            FROM incidents WINDOW newest AS (ORDER BY id DESC)
        ) WHERE place > ? OR (place > 1 AND bytes > ?)
    )
"""
# Recordings get the room that the incidents leave.
_PRUNE_RECORDINGS = """
    DELETE FROM recordings WHERE incident NOT IN (SELECT id FROM incidents) OR incident IN (
        SELECT incident FROM (
            SELECT incident, sum(length(data)) OVER (ORDER BY incident DESC) AS bytes
            FROM recordings
        ) WHERE bytes > ? - (SELECT total(length(document)) FROM incidents)
    )
"""
# Pending incidents are marked interrupted, as the supervisor that would have closed them is gone.
_INTERRUPT = """
    UPDATE incidents SET document = json_set(document, '$.outcome', ?)
    WHERE json_extract(document, '$.outcome') = ?
"""
_PRUNE_CONTROLS = "DELETE FROM controls WHERE id <= (SELECT max(id) FROM controls) - ?"

T = TypeVar("T")
Statement = tuple[str, tuple[object, ...]]


class Store:
    """Reads everything at the start, and writes in the background. Raises UsageError."""

    def __init__(self, path: Path, retention: Retention, warn: Callable[[str], None]) -> None:
        self._path, self._warn = path, warn
        self._kept = retention.incidents
        self._pruning: list[Statement] = [
            (_PRUNE_INCIDENTS, (retention.incidents, retention.bytes)),
            (_PRUNE_RECORDINGS, (retention.bytes,)),
        ]
        self.histories: dict[str, History] = {}
        self.resources: dict[str, ResourceRecord] = {}
        self._damage: str | None = None  # what is wrong with a file that is still to be set aside
        self._is_new = False
        self._unmasked: list[int] | None = []  # ids of incidents; None if the file is masked
        self._read()
        self._encoder = ThreadPoolExecutor(1)  # encoding is slow, and must delay no relaunch
        self._encodings: dict[tuple[str, int], Future[None]] = {}
        self._recorded: Counter[str] = Counter()
        self._writer = Writer(self._connect, self._report)
        self._put("incidents", None, (_INTERRUPT, (Outcome.INTERRUPTED, Outcome.PENDING)))
        self._writer.start()

    @property
    def is_behind(self) -> bool:
        """Whether the disk refuses our writes, or hangs."""
        return self._writer.problem is not None or self._writer.busy_for > 2 * _DISK_TIMEOUT

    def mask_earlier_records(self, scrub: Scrub) -> None:
        """Mask secrets that an earlier release may have stored. This is done once per file."""
        if self._unmasked is None:
            return
        for target, history in list(self.histories.items()):
            self.save_history(target, recordings.masked_history(history, scrub))

        def mask_next(connection: sqlite3.Connection) -> None:
            """Mask one incident at a time, so that no other write waits long."""
            with suppress(sqlite3.Error):  # it needs room, and the next start tries again
                if not self._unmasked:
                    recordings.finish_masking(connection)
                    return
                with connection:
                    recordings.mask_incident(connection, self._unmasked.pop(), scrub)
                self._writer.put("earlier records", None, mask_next, is_retried=False)

        self._writer.put("earlier records", None, mask_next, is_retried=False)

    def save_history(self, target: str, history: History) -> None:
        self.histories[target] = history  # a container may go and come back
        self._replace("histories", target)

    def save_resources(self, target: str, record: ResourceRecord) -> None:
        self.resources[target] = record
        self._replace("footprints", target)

    def save_again(self) -> None:
        """Write what we have in memory, for a file that has been lost."""
        for table, documents in self._tables.items():
            for target in list(documents):
                self._replace(table, target)

    def save_incident(self, incident: Incident) -> None:
        row = json.dumps(asdict(incident)), *_key(incident)
        # Not an upsert, which would use up an id each time.
        statements = [(f"UPDATE incidents SET document = ? WHERE {_THIS_INCIDENT}", row)]
        if is_open := incident.outage_seconds is None:  # a closed one may have been pruned already
            insert = "INSERT INTO incidents (document, target, at, cause) SELECT ?, ?, ?, ?"
            statements.append((f"{insert} WHERE changes() = 0", row))
        self._put("incidents", (_key(incident), is_open), *statements, *self._pruning)

    def save_recording(self, incident: Incident, recording: Recording, scrub: Scrub) -> None:
        """Queue a recording. As they are large, few wait per target, and none is retried."""
        self._recorded[incident.target] += 1
        slot = incident.target, self._recorded[incident.target] % _WAITING_RECORDINGS

        def save() -> None:
            replace = f"REPLACE INTO recordings SELECT id, ? FROM incidents WHERE {_THIS_INCIDENT}"
            try:
                row = recordings.encode(recording, scrub), *_key(incident)
            except Exception as error:
                self._warn(f"a recording is lost: {error}")
                return
            write = partial(_execute, [(replace, row), *self._pruning])
            self._writer.put("recordings", slot, write, is_retried=False)

        if earlier := self._encodings.get(slot):
            earlier.cancel()
        self._encodings[slot] = self._encoder.submit(save)

    def save_control(self, record: ControlRecord) -> None:
        insert = "INSERT INTO controls (document) VALUES (?)", (json.dumps(asdict(record)),)
        self._put("controls", object(), insert, (_PRUNE_CONTROLS, (self._kept,)))

    async def number_of(self, incident: Incident) -> int | None:
        query = f"SELECT max(id) FROM incidents WHERE {_THIS_INCIDENT}"
        return await self._after_writes(lambda c: c.execute(query, _key(incident)).fetchone()[0])

    async def settle(self) -> None:
        """Wait until what was saved is on the disk, but not for long."""
        await self._after_writes(lambda _: None)

    def close(self) -> None:
        self._encoder.shutdown()
        self._writer.close()

    async def _after_writes(self, ask: Callable[[sqlite3.Connection], T]) -> T | None:
        answer: Future[T | None] = Future()
        answer.set_running_or_notify_cancel()
        self._writer.then(
            lambda connection: answer.set_result(ask(connection) if connection else None)
        )
        with suppress(TimeoutError):
            return await asyncio.wait_for(asyncio.wrap_future(answer), _DISK_TIMEOUT)
        return None

    def _put(self, table: str, key: Hashable, *statements: Statement) -> None:
        self._writer.put(table, key, partial(_execute, statements))

    def _replace(self, table: str, target: str) -> None:
        def write(connection: sqlite3.Connection) -> None:
            row = target, json.dumps(asdict(self._tables[table][target]))
            connection.execute(f"REPLACE INTO {table} VALUES (?, ?)", row)

        self._writer.put(table, target, write)

    @property
    def _tables(self) -> dict[str, Mapping[str, History | ResourceRecord]]:
        return {"histories": self.histories, "footprints": self.resources}

    def _read(self) -> None:
        """Load as much as can be read, even from a damaged file."""
        try:
            with database.open_for_loading(self._path) as connection:
                if connection:
                    self.resources = self._load(connection, "footprints", ResourceRecord)
                    self.histories = self._load(connection, "histories", History)
                    database.check(connection)
                    self._unmasked = recordings.incidents_to_mask(connection)
        except (sqlite3.Error, OSError, ValueError) as error:
            if isinstance(error, PermissionError | IsADirectoryError):
                raise UsageError(f"cannot write to {self._path}: {error.strerror}") from None
            if getattr(error, "sqlite_errorcode", 0) & 255 == sqlite3.SQLITE_BUSY:
                raise UsageError(f"another program keeps {self._path} locked") from None
            if database.is_damage(error):
                self._damage = str(error)
            elif self._path.exists():
                self._warn(f"cannot read {self._path}: {error}; starting afresh")

    def _load(self, connection: sqlite3.Connection, table: str, kind: type[T]) -> dict[str, T]:
        adapter, loaded = TypeAdapter(kind), {}
        for target, text in connection.execute(f"SELECT target, document FROM {table}"):
            try:
                loaded[target] = adapter.validate_python(json.loads(text))
            except (ValueError, TypeError, RecursionError):
                self._damage = f"one of the {table} cannot be read"
        return loaded

    def _connect(self, last_problem: Exception | None) -> sqlite3.Connection:
        if last_problem and database.is_damage(last_problem):
            self._damage = str(last_problem)
        if self._damage is not None:
            aside = database.set_aside(self._path)
            problem, self._damage = self._damage.partition("\n")[0], None
            self._warn(f"{self._path} is corrupt ({problem}); kept as {aside.name}")
        self._is_new |= not self._path.exists()
        connection = database.open_for_writing(self._path)
        if self._is_new:  # fill it with what we have in memory
            self._is_new = False
            self.save_again()
        return connection

    def _report(self, problem: str | None) -> None:
        if problem:
            self._warn(f"cannot write to {self._path}: {problem}; supervision goes on")
        else:
            self._warn(f"{self._path} can be written again, and is up to date")


def _key(incident: Incident) -> tuple[str, float, str]:
    return incident.target, incident.at, incident.cause


def _execute(statements: Iterable[Statement], connection: sqlite3.Connection) -> None:
    for statement in statements:
        connection.execute(*statement)
