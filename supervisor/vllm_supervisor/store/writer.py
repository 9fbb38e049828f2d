"""Write to the database from a thread. A write that a bad disk refuses is kept and retried."""

import sqlite3
import threading
import time
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass

from vllm_supervisor.model.states import UsageError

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
