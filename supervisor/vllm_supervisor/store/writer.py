"""Writes to the database, from a thread. What a bad disk refuses is kept, and tried again."""

import sqlite3
import threading
import time
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass

from vllm_supervisor.model.states import UsageError

_RETRY = 2  # seconds
_MOST_WAITING = 1000  # of each table; then the oldest go
_FLUSH_SECONDS = 30
_OUR_MISTAKES = (sqlite3.SQLITE_ERROR, sqlite3.SQLITE_CONSTRAINT, sqlite3.SQLITE_TOOBIG)

Write = Callable[[sqlite3.Connection], object]
Sequel = Callable[[sqlite3.Connection | None], None]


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
        """`connect` learns what ended the last connection. `warn` gets None once all is well."""
        self._connect, self._warn = connect, warn
        self._connection: sqlite3.Connection | None = None
        self._waiting: dict[str, dict[Hashable, _Job]] = {}
        self._sequels: list[Sequel] = []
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
        """What is waiting has been tried when this returns."""
        self._round()
        self._thread.start()

    def put(self, table: str, key: Hashable, write: Write, *, is_retried: bool = True) -> None:
        """In order within a table. It takes the place of a waiting write with the same key."""
        with self._lock:
            jobs = self._waiting.setdefault(table, {})
            jobs[key] = _Job(write, is_retried)
            if len(jobs) > _MOST_WAITING:
                del jobs[next(iter(jobs))]
        self._wakeup.set()

    def then(self, sequel: Sequel) -> None:
        """Once the writes before this call have been tried; without a connection if one failed."""
        with self._lock:
            self._sequels.append(sequel)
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
            sequels, self._sequels = self._sequels, []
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
        for sequel in sequels:
            with suppress(sqlite3.Error):
                sequel(self._connection)

    def _write(
        self, connection: sqlite3.Connection, table: str, jobs: dict[Hashable, _Job]
    ) -> Exception | None:
        """As far as the first that has to be tried again."""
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
    """So that another try would fail too. A missing table means that the file was emptied."""
    code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_ERROR) & 255
    return code in _OUR_MISTAKES and not str(error).startswith("no such table")
