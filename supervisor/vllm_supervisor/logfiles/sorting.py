"""Put a log into the order in which it was printed, and remember where each line came from."""

import re
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from weakref import finalize

from vllm_supervisor.logfiles.direction import Direction
from vllm_supervisor.logfiles.fields import Record
from vllm_supervisor.logfiles.times import exported
from vllm_supervisor.logfiles.unwrapping import SavedLine, Unwrapper
from vllm_supervisor.model.states import UsageError
from vllm_supervisor.vllm.lines import LEVEL, PROCESS

# What logcli and Grafana say about the query. It would end up among the newest lines.
_PREAMBLE = re.compile(
    r"(?:[\d/]{10} [\d:]{8} )?(?:Common labels: |https?://\S+/loki/api/)"
    r"|Line limit: |Total bytes processed: "
)
_UVICORN = re.compile(rf"(?:{PROCESS})*+{LEVEL}: ")
_Row = tuple[int, int, int, bytes, bytes | None]


class Sorter:
    """Holds the lines of one log in a temporary database.

    SQLite keeps a few MB of it in memory. The rest goes to a file that only its owner can read and
    that is unlinked as soon as it is open, so a log's secrets do not outlive the process.
    """

    def __init__(self) -> None:
        self._database = sqlite3.connect("", check_same_thread=False)  # any thread may close it
        finalize(self, self._database.close)
        self._database.execute("CREATE TABLE lines (number, time, record, text, origin)")
        self._database.execute("CREATE TABLE places (number)")

    def sort_records(self, records: Iterable[Record]) -> Iterator[SavedLine]:
        """Sort by time, since an export may list one stream after the other."""
        direction = Direction()
        with _temporary_space():
            self._store(_rows_of_records(records, direction))
            ties = "DESC" if direction.reverses_ties else "ASC"
            rows = self._read(f"time, record {ties}, rowid")
            for number, (text, time, origin) in enumerate(rows, 1):
                yield SavedLine(number, text, exported(time or None), origin)

    def sort_lines(self, lines: Iterable[tuple[int, str]]) -> Iterator[tuple[int, str]]:
        """Reverse the lines, if the whole log bears out that its newest comes first."""
        direction = Direction()
        with _temporary_space():
            self._store(_rows_of_lines(lines, direction))
            if not direction.is_newest_first:
                order = "rowid"
            elif not direction.reverses_ties:
                order = "time DESC, rowid"
            else:
                order = "rowid DESC" if direction.reverses_untimed else "record DESC, rowid"
            yield from enumerate((text for text, _, _ in self._read(order)), 1)

    def line_in_file(self, number: int) -> int:
        row = self._database.execute("SELECT number FROM places WHERE rowid = ?", [number])
        return int((row.fetchone() or [number])[0])

    def _store(self, rows: Iterable[_Row]) -> None:
        self._database.executemany("INSERT INTO lines VALUES (?, ?, ?, ?, ?)", rows)

    def _read(self, order: str) -> Iterator[tuple[str, int, str | None]]:
        self._database.execute(f"INSERT INTO places SELECT number FROM lines ORDER BY {order}")
        rows = self._database.execute(f"SELECT text, time, origin FROM lines ORDER BY {order}")
        return ((text.decode(), time, origin and origin.decode()) for text, time, origin in rows)


@contextmanager
def _temporary_space() -> Iterator[None]:
    try:
        yield
    except sqlite3.Error as error:
        raise UsageError(
            f"it must be sorted in a temporary file, which failed ({error}); set TMPDIR to a "
            "folder with room for twice its size"
        ) from None


def _rows_of_records(records: Iterable[Record], direction: Direction) -> Iterator[_Row]:
    unwrapper = Unwrapper()
    time = 0
    for index, record in enumerate(records, 1):
        time = record.time or time
        stamp, origin = exported(time), record.origin and _stored(record.origin)
        for offset, text in enumerate(record.text.split("\n")):
            for line in unwrapper.feed_exported(SavedLine(index, text, stamp, record.origin)):
                direction.read(line)
            number = record.number + (offset if record.is_spread else 0)
            yield number, time, index, _stored(text), origin or None


def _rows_of_lines(lines: Iterable[tuple[int, str]], direction: Direction) -> Iterator[_Row]:
    """Number the records, and the runs of records that share a time."""
    unwrapper = Unwrapper()
    run = record = 0
    last = None
    for number, text in lines:
        if not text or _PREAMBLE.match(text):
            continue
        is_hanging = unwrapper.may_continue(number) and text.startswith(" " * 16)
        has_read = False
        for line in unwrapper.feed(number, text):
            has_read = True
            at = direction.read(line._replace(stamp=None) if is_hanging else line)
            if at is not None:
                run, record, last = run + (at != last), record + 1, at
        # An empty message, a part of one and a line of uvicorn's are records without a time.
        record += not has_read or bool(_UVICORN.match(text))
        yield number, run, record, _stored(text), None


def _stored(text: str) -> bytes:
    return text.encode(errors="ignore")  # JSON can hold half of a surrogate pair
