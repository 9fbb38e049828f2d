"""Read a saved log as clean lines, each with its line number, its time and its origin."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from vllm_supervisor.logfiles.decoding import decode, numbered_lines, split_overlong
from vllm_supervisor.logfiles.envelopes import MAY_BE_WRAPPED, Envelopes
from vllm_supervisor.logfiles.text import (
    HEADER,
    RECORD_START,
    json_object,
    repaired,
    split_after_bars,
    split_json_record,
    without_invisibles,
)
from vllm_supervisor.logfiles.times import Stamp, Timeline, undated
from vllm_supervisor.model.states import UsageError
from vllm_supervisor.vllm.lines import PROCESS, TIME, LineSplitter

LONGEST = LineSplitter.LONGEST  # characters kept of a line
_MAX_DEPTH = 6  # envelopes around one line
_MAX_UNFINISHED = 64  # streams with an unfinished line
_MAX_UNFINISHED_SIZE = 1 << 21  # characters in all unfinished lines
_QUOTATION = re.compile(r"(?: {0,3}(?:>|&gt;){1,2}(?: |$)){1,8}")
_MAY_NEED_UNWRAPPING = re.compile(rf"{MAY_BE_WRAPPED.pattern}|[ \t]++(?:{RECORD_START.pattern})")
_PROCESSES = re.compile(rf"(?:{PROCESS}){{0,8}}+")
_ASCTIME = re.compile(TIME)
_BREAK = re.compile(r"[\r\n]+")


class _Line(NamedTuple):
    number: int
    text: str
    stamp: Stamp | None = None  # the outermost envelope's, which every line has
    origin: str | None = None  # the innermost envelope's, which is the most specific


class Unwrapper:
    """Takes lines out of their nested envelopes, and joins those that came in parts."""

    def __init__(self) -> None:
        self._envelopes = Envelopes()
        self._unfinished: dict[tuple[str | None, str], _Line] = {}
        self._margin = ""  # of an indented paste
        self._last = _Line(0, "")  # the latest envelope, for the text that continues it
        self._last_indent = 0

    def unwrap(self, lines: Iterable[tuple[int, str]]) -> Iterator[_Line]:
        for number, raw in lines:
            text = without_invisibles(raw.rstrip("\r"))
            if not text:
                continue
            is_indented = self._margin or self._last_indent
            if number == self._last.number:
                yield from self._contents(self._last._replace(text=text), _MAX_DEPTH)
            elif is_indented or "\r" in text or _MAY_NEED_UNWRAPPING.match(text):
                yield from self._contents(self._without_margin(number, text), _MAX_DEPTH)
            else:
                yield _Line(number, text)
        while self._unfinished:
            yield from self._flush_oldest()

    def _without_margin(self, number: int, text: str) -> _Line:
        """Remove a forum's quoting and indentation.

        A line that is indented to hang under the last envelope continues that envelope's message.
        """
        if quotation := _QUOTATION.match(text):
            text = text[quotation.end() :]
        bare = text.lstrip(" \t")
        indent = len(text) - len(bare)
        if self._last_indent and indent >= (hanging := len(self._margin) + self._last_indent):
            return self._last._replace(number=number, text=text[hanging:])
        self._last_indent = 0
        if (indent or self._margin) and _starts_a_line(bare):
            self._margin = text[:indent]
        return _Line(number, text.removeprefix(self._margin))

    def _contents(self, line: _Line, depth: int) -> Iterator[_Line]:
        opened = self._envelopes.open(line.text) if depth else None
        if opened:
            stamp, origin = line.stamp or opened.stamp, opened.origin or line.origin
            self._last = line = _Line(line.number, opened.text, stamp, origin)
            self._last_indent = opened.indent or self._last_indent
            if opened.stream is None:
                yield from self._contents(line, depth - 1)
            else:
                yield from self._joined(line, opened.stream, opened.is_partial, depth - 1)
        elif "\r" in line.text or "\n" in line.text:
            for part in filter(None, _BREAK.split(line.text)):
                yield from self._contents(_Line(line.number, part, *line[2:]), depth)
        else:
            yield line

    def _joined(self, part: _Line, stream: str, more: bool, depth: int) -> Iterator[_Line]:
        key = part.origin, f"{depth} {stream}"
        first = self._unfinished.pop(key, None)
        line = first._replace(text=first.text + part.text) if first else part
        finished = line.text
        if more:
            finished, rest = split_overlong(line.text)
            self._unfinished[key] = (part if finished else line)._replace(text=rest)
        if finished:
            text = without_invisibles(finished)
            yield from self._contents(_Line(line.number, text, *line[2:]), depth)
        while more and self._holds_too_much():
            yield from self._flush_oldest()

    def _holds_too_much(self) -> bool:
        size = sum(len(line.text) for line in self._unfinished.values())
        return len(self._unfinished) > _MAX_UNFINISHED or size > _MAX_UNFINISHED_SIZE

    def _flush_oldest(self) -> Iterator[_Line]:
        line = self._unfinished.pop(next(iter(self._unfinished)))
        return self._contents(line._replace(text=without_invisibles(line.text)), 0)


def _starts_a_line(text: str) -> bool:
    """Tell whether no program would have indented this text, so that its indent is a margin.

    An envelope without a time is not enough, as source code can look like `flags | more`.
    """
    for _ in range(_MAX_DEPTH):
        if RECORD_START.match(text):
            return True
        if not (opened := Envelopes().open(text)):
            break
        if opened.stamp:
            return True
        text = opened.text
    return False


class Entry(NamedTuple):
    number: int  # the line of the unpacked file, as `sed -n Np` counts
    text: str  # what the program printed; never empty
    at: float | None  # seconds; only differences within one origin mean anything
    origin: str | None  # the Compose service, pod/container or journal identifier


def read_entries(chunks: Iterable[bytes]) -> Iterator[Entry]:
    """Yield the lines in bounded memory. Raise UsageError if the input is empty or unreadable."""
    timeline = Timeline()
    is_empty = True
    lines = numbered_lines(decode(chunks))
    for number, printed, envelope_stamp, origin in Unwrapper().unwrap(lines):
        for text, time in _timed_lines(printed):
            if text := text[:LONGEST].rstrip():
                stamp = envelope_stamp or (undated(time) if time else None)
                is_empty = False
                yield Entry(number, text, timeline.place(stamp, origin) if stamp else None, origin)
    if is_empty:
        raise UsageError("it is empty")


def _timed_lines(text: str) -> Iterable[tuple[str, str | None]]:
    """Return the clean lines in `text`, each with the time that vLLM wrote in it."""
    prefixes = match[0] if "{" in text and (match := _PROCESSES.match(text)) else ""
    if "{" in text and (fields := json_object(text.removeprefix(prefixes))):
        asctime = _ASCTIME.match(str(fields.get("asctime")))  # by the same clock as a header's time
        time = asctime["time"] if asctime else None
        if len(text) <= LONGEST or "message" not in fields:
            return ((text, time),)
        parts = split_json_record(fields, LONGEST - len(prefixes))
        return ((prefixes + part, time) for part in parts)
    text = repaired(text)
    if header := HEADER.match(text):
        return ((text, header["time"]),)
    if "%" not in text and "it [" not in text:  # no progress bar
        return ((text, None),)
    lines = split_after_bars(text)
    return ((line, (header := HEADER.match(line)) and header["time"]) for line in lines)
