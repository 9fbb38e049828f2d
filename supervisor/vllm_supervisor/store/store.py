"""The daemon's use of the database. A slow or full disk must not hold up supervision."""

import json
import queue
import sqlite3
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import TypeVar

from pydantic import TypeAdapter

from vllm_supervisor.model.controls import ControlRecord
from vllm_supervisor.model.errors import UsageError
from vllm_supervisor.model.footprint import Footprint
from vllm_supervisor.model.history import History
from vllm_supervisor.model.incident import Incident, Outcome
from vllm_supervisor.model.recording import Recording
from vllm_supervisor.policy.schema import Retention
from vllm_supervisor.store.database import open_for_writing
from vllm_supervisor.store.recordings import Scrub, encode

_FLUSH_SECONDS = 30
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
_PRUNE_CONTROLS = "DELETE FROM controls WHERE id <= (SELECT max(id) FROM controls) - ?"

T = TypeVar("T")
Statement = tuple[str, tuple[object, ...]]


class Store:
    """Reads everything at the start; writes later, in order, from a thread."""

    def __init__(self, path: Path, retention: Retention, warn: Callable[[str], None]) -> None:
        self._path, self._warn = path, warn
        self._kept, self._size = min(retention.incidents, 2**62), retention.bytes
        try:
            self._open()
        except sqlite3.OperationalError as error:
            raise UsageError(f"cannot write to {path}: {error}") from None
        except (sqlite3.DatabaseError, ValueError) as error:
            self._set_aside(str(error).partition("\n")[0])
        self._writes: queue.SimpleQueue[Iterable[Statement] | None] = queue.SimpleQueue()
        self._writer = threading.Thread(target=self._write_all, daemon=True)
        self._writer.start()

    def save_history(self, target: str, history: History) -> None:
        self.histories[target] = history  # a container may go and come back
        row = target, json.dumps(asdict(history))
        self._writes.put([("REPLACE INTO histories VALUES (?, ?)", row)])

    def save_footprint(self, target: str, footprint: Footprint) -> None:
        row = target, json.dumps(asdict(footprint))
        self._writes.put([("REPLACE INTO footprints VALUES (?, ?)", row)])

    def save_incident(self, incident: Incident) -> None:
        row = json.dumps(asdict(incident)), incident.target, incident.at, incident.cause
        # Not an upsert, which would use up an id each time.
        statements = [(f"UPDATE incidents SET document = ? WHERE {_THIS_INCIDENT}", row)]
        if incident.outage_seconds is None:  # or else it is old, and may have made way
            insert = "INSERT INTO incidents (document, target, at, cause) SELECT ?, ?, ?, ?"
            statements.append((f"{insert} WHERE changes() = 0", row))
        self._writes.put([*statements, *self._pruning()])

    def save_recording(self, incident: Incident, recording: Recording, scrub: Scrub) -> None:
        def statements() -> Iterator[Statement]:  # lazy, so that the writer does the encoding
            row = encode(recording, scrub), incident.target, incident.at, incident.cause
            yield f"REPLACE INTO recordings SELECT id, ? FROM incidents WHERE {_THIS_INCIDENT}", row
            yield from self._pruning()

        self._writes.put(statements())

    def save_control(self, record: ControlRecord) -> None:
        insert = "INSERT INTO controls (document) VALUES (?)", (json.dumps(asdict(record)),)
        self._writes.put([insert, (_PRUNE_CONTROLS, (self._kept,))])

    def number_of(self, incident: Incident) -> Future[int | None]:
        """Its id, once the writes before this call are done."""
        number: Future[int | None] = Future()

        def look_up() -> Iterator[Statement]:  # lazy, so that the writer does it
            if number.set_running_or_notify_cancel():
                query = f"SELECT max(id) FROM incidents WHERE {_THIS_INCIDENT}"
                key = incident.target, incident.at, incident.cause
                number.set_result(self._connection.execute(query, key).fetchone()[0])
            yield from ()

        self._writes.put(look_up())
        return number

    def close(self) -> None:
        self._writes.put(None)
        self._writer.join(_FLUSH_SECONDS)

    def _pruning(self) -> list[Statement]:
        count, size = self._kept, self._size
        return [(_PRUNE_INCIDENTS, (count, size)), (_PRUNE_RECORDINGS, (size,))]

    def _open(self) -> None:
        self._connection = open_for_writing(self._path)
        try:
            self.histories = self._load("histories", History)
            self.footprints = self._load("footprints", Footprint)
            with self._connection:  # whoever was to settle these is gone
                self._connection.execute(
                    "UPDATE incidents SET document = json_set(document, '$.outcome', ?)"
                    " WHERE json_extract(document, '$.outcome') = ?",
                    (Outcome.INTERRUPTED.value, Outcome.PENDING.value),
                )
        except BaseException:
            self._connection.close()
            raise

    def _load(self, table: str, kind: type[T]) -> dict[str, T]:
        adapter = TypeAdapter(kind)
        rows = self._connection.execute(f"SELECT target, document FROM {table}")
        return {target: adapter.validate_python(json.loads(text)) for target, text in rows}

    def _set_aside(self, problem: str) -> None:
        aside = self._path.with_name(f"{self._path.name}.corrupt-{time.time_ns()}")
        try:
            self._path.rename(aside)
            self._open()
        except (OSError, sqlite3.Error) as error:
            raise UsageError(f"{self._path} is corrupt and cannot be replaced: {error}") from None
        self._warn(f"{self._path} is corrupt ({problem}); kept as {aside.name}, starting afresh")

    def _write_all(self) -> None:
        failing = False
        while statements := self._writes.get():
            try:
                with self._connection:
                    for statement in statements:
                        self._connection.execute(*statement)
                failing = False
            except Exception as error:  # the writer must outlive any one write
                if not failing:
                    self._warn(f"cannot write to {self._path}: {error}; supervision goes on")
                failing = True
        with suppress(sqlite3.Error):
            self._connection.close()
