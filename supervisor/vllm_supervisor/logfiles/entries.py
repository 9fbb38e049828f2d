"""A saved log as clean lines, each with its place in the file, its time and its origin.

Takes lines out of their nested envelopes, and puts together those that came in parts.
"""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from vllm_supervisor.logfiles.decoding import decode, numbered_lines, split_overlong
from vllm_supervisor.logfiles.envelopes import (
    HEADER,
    MAY_BE_WRAPPED,
    RECORD_START,
    Envelopes,
    json_record,
    line_by_line,
    repaired,
    time_of,
    unglued,
    without_invisibles,
)
from vllm_supervisor.logfiles.times import Stamp, Timeline, undated
from vllm_supervisor.model.states import UsageError
from vllm_supervisor.vllm.lines import LineSplitter

_DEEPEST = 6  # envelopes
_MOST_UNFINISHED = 64  # streams
_MOST_HELD = 1 << 21  # characters of them all
_QUOTATION = re.compile(r"(?: {0,3}(?:>|&gt;){1,2}(?: |$)){1,8}")
_NEEDS_A_LOOK = re.compile(rf"{MAY_BE_WRAPPED.pattern}|[ \t]++(?:{RECORD_START.pattern})")
_BREAK = re.compile(r"[\r\n]+")


class Printed(NamedTuple):
    number: int
    text: str
    stamp: Stamp | None = None  # the outermost envelope's, which every line has
    origin: str | None = None  # the innermost envelope's, which is the most specific


class Unwrapper:
    def __init__(self) -> None:
        self._envelopes = Envelopes()
        self._unfinished: dict[tuple[str | None, str], Printed] = {}
        self._margin = ""  # of an indented paste
        self._last = Printed(0, "")  # the latest envelope, for the text that continues it
        self._last_indent = 0

    def unwrap(self, lines: Iterable[tuple[int, str]]) -> Iterator[Printed]:
        for number, raw in lines:
            text = without_invisibles(raw.rstrip("\r"))
            if not text:
                continue
            if number == self._last.number:
                yield from self._contents(self._last._replace(text=text), _DEEPEST)
            elif self._margin or self._last_indent or "\r" in text or _NEEDS_A_LOOK.match(text):
                yield from self._contents(self._placed(number, text), _DEEPEST)
            else:
                yield Printed(number, text)
        while self._unfinished:
            yield from self._give_up_on_oldest()

    def _placed(self, number: int, text: str) -> Printed:
        """Without a forum's margin; within the last envelope if indented to hang under it."""
        if quotation := _QUOTATION.match(text):
            text = text[quotation.end() :]
        bare = text.lstrip(" \t")
        indent = len(text) - len(bare)
        if self._last_indent and indent >= (hanging := len(self._margin) + self._last_indent):
            return self._last._replace(number=number, text=text[hanging:])
        self._last_indent = 0
        if (indent or self._margin) and _starts_a_line(bare):
            self._margin = text[:indent]
        return Printed(number, text.removeprefix(self._margin))

    def _contents(self, line: Printed, depth: int) -> Iterator[Printed]:
        opened = self._envelopes.open(line.text) if depth else None
        if opened:
            stamp, origin = line.stamp or opened.stamp, opened.origin or line.origin
            self._last = line = Printed(line.number, opened.text, stamp, origin)
            self._last_indent = opened.indent or self._last_indent
            if opened.stream is None:
                yield from self._contents(line, depth - 1)
            else:
                yield from self._joined(line, opened.stream, opened.is_partial, depth - 1)
        elif "\r" in line.text or "\n" in line.text:
            for part in filter(None, _BREAK.split(line.text)):
                yield from self._contents(Printed(line.number, part, *line[2:]), depth)
        else:
            yield line

    def _joined(self, part: Printed, stream: str, more: bool, depth: int) -> Iterator[Printed]:
        key = part.origin, f"{depth} {stream}"
        first = self._unfinished.pop(key, None)
        line = first._replace(text=first.text + part.text) if first else part
        finished = line.text
        if more:
            finished, rest = split_overlong(line.text)
            self._unfinished[key] = (part if finished else line)._replace(text=rest)
        if finished:
            text = without_invisibles(finished)
            yield from self._contents(Printed(line.number, text, *line[2:]), depth)
        while more and self._holds_too_much():
            yield from self._give_up_on_oldest()

    def _holds_too_much(self) -> bool:
        lines = self._unfinished.values()
        return len(lines) > _MOST_UNFINISHED or sum(len(line.text) for line in lines) > _MOST_HELD

    def _give_up_on_oldest(self) -> Iterator[Printed]:
        line = self._unfinished.pop(next(iter(self._unfinished)))
        return self._contents(line._replace(text=without_invisibles(line.text)), 0)


def _starts_a_line(text: str) -> bool:
    """Whether no program would have indented this. Source code can look like `flags | more`."""
    for _ in range(_DEEPEST):
        if RECORD_START.match(text):
            return True
        if not (opened := Envelopes().open(text)):
            break
        if opened.stamp:
            return True
        text = opened.text
    return False


LONGEST = LineSplitter.LONGEST  # characters kept of a line


class Entry(NamedTuple):
    number: int  # the line of the unpacked file, as `sed -n Np` counts
    text: str  # what the program printed; never empty
    at: float | None  # seconds; only differences within one origin mean anything
    origin: str | None  # the Compose service, pod/container or journal identifier


def read_entries(chunks: Iterable[bytes]) -> Iterator[Entry]:
    """Streams in bounded memory. Raises UsageError if the input is empty or is not text."""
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
    """The clean lines in `text`, each with the time that vLLM wrote in it."""
    if "{" in text and (record := json_record(text)):
        prefixes, fields = record
        time = time_of(fields)
        if len(text) <= LONGEST or "message" not in fields:
            return ((text, time),)
        parts = line_by_line(fields, LONGEST - len(prefixes))
        return ((prefixes + part, time) for part in parts)
    text = repaired(text)
    if header := HEADER.match(text):
        return ((text, header["time"]),)
    if "%" not in text and "it [" not in text:  # no progress bar
        return ((text, None),)
    lines = unglued(text)
    return ((line, (header := HEADER.match(line)) and header["time"]) for line in lines)
