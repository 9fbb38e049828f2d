"""Read the records of a JSON document one at a time, as the whole may not fit into memory."""

import json
import re
from collections.abc import Iterator
from typing import Any

from vllm_supervisor.logfiles.fields import (
    LARGEST_RECORD,
    MESSAGES,
    Record,
    field_name,
    flattened,
    origin_of,
    record_of,
)
from vllm_supervisor.logfiles.times import nanoseconds
from vllm_supervisor.model.states import UsageError

_MAX_FIELDS = 1000
_MAX_DEPTH = 8
_LONGEST_PROMPT = 400  # characters after the document
_LISTS = {"data", "result", "values", "events", "logEvents", "results", "entries"}
_MESSAGE_KEYS = {name.partition(".")[0] for name in MESSAGES}
_SPACE = re.compile(r"\s*")
_DECODER = json.JSONDecoder()


class JsonExport:
    """Steps through the lists that hold records, and leaves every value in them to `json`."""

    def __init__(self, pieces: Iterator[str], number: int) -> None:
        self._pieces, self._number = pieces, number
        self._text, self._position = "", 0
        self._source = number, ""  # the line and the text of the latest value

    def records(self) -> Iterator[Record]:
        while self._peek() in ("[", "{"):  # several pages may follow each other
            yield from self._list(0) if self._peek() == "[" else self._object(0)
        self._read_more()
        if len(self._text) - self._position > _LONGEST_PROMPT:
            raise self._broken()

    def _list(self, depth: int, origin: str | None = None) -> Iterator[Record]:
        for _ in self._members("]"):
            if self._peek() == "{":
                yield from self._object(depth + 1)
            elif record := _row(self._value(), origin):
                yield _located(record, *self._source)

    def _object(self, depth: int) -> Iterator[Record]:
        fields: dict[str, Any] = {}
        source = self._number, ""
        for _ in self._members("}"):
            key = str(self._value())
            self._expect(":")
            opening = self._peek()
            if key not in _LISTS or opening not in ("[", "{") or depth > _MAX_DEPTH:
                value = self._value()
                if field_name(key) in _MESSAGE_KEYS:
                    source = self._source
                if len(fields) < _MAX_FIELDS:
                    fields[key] = value
            elif opening == "[":  # Loki gives a stream's labels before its values
                yield from self._list(depth + 1, origin_of(flattened(fields)))
            else:
                yield from self._object(depth + 1)
        if record := record_of(flattened(fields)):
            yield _located(record, *source)

    def _members(self, closing: str) -> Iterator[None]:
        """Pass the brackets and commas, and pause before each member."""
        self._position += 1
        if self._peek() != closing:
            yield
            while self._peek() == ",":
                self._position += 1
                yield
        self._expect(closing)

    def _value(self) -> Any:
        self._peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._position)
            except (ValueError, RecursionError):
                if not self._read_more():
                    raise self._broken() from None
                continue
            # A number may go on in the next piece, also after a "." or an "e-".
            if end + 2 < len(self._text) or not self._read_more():
                self._source = self._number, self._text[self._position : end]
                self._move_to(end)
                return value

    def _expect(self, character: str) -> None:
        if self._peek() != character:
            raise self._broken()
        self._position += 1

    def _peek(self) -> str:
        """Skip white space, and return the next character, or nothing at the end."""
        while True:
            if space := _SPACE.match(self._text, self._position):
                self._move_to(space.end())
            if self._position < len(self._text) or not self._read_more():
                return self._text[self._position : self._position + 1]

    def _move_to(self, position: int) -> None:
        self._number += self._text.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        if len(self._text) - self._position > LARGEST_RECORD:
            return False
        if (piece := next(self._pieces, None)) is None:
            return False
        self._text, self._position = self._text[self._position :] + piece, 0
        return True

    def _broken(self) -> UsageError:
        return UsageError(
            f"it is a JSON export that cannot be read from line {self._number} on, as it is cut "
            "short, wrapped or of an unknown shape; save it straight to a file, or extract its "
            "messages with `jq -r`"
        )


def _located(record: Record, number: int, source: str) -> Record:
    """Find the message's line within the value that holds it, which begins at line `number`."""
    position = source.find(json.dumps(record.text[:16])[:-1])
    return record._replace(number=number + source.count("\n", 0, max(position, 0)))


def _row(row: object, origin: str | None) -> Record | None:
    """Parse a record that is not an object."""
    match row:
        case str():  # --query 'events[].message'
            return Record(row)
        case [str() | int() as time, str() as text, *_]:  # Loki
            return Record(text, nanoseconds(str(time)), origin)
        case [{"field": _}, *_]:  # aws logs get-query-results
            cells = (cell for cell in row if isinstance(cell, dict))
            fields = {str(cell.get("field")): cell.get("value") for cell in cells}
            return record_of(flattened(fields))
    return None
