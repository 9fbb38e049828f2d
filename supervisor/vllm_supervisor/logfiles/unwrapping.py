"""Take the lines of a log out of their nested envelopes."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from vllm_supervisor.logfiles.decoding import split_overlong
from vllm_supervisor.logfiles.envelopes import MAY_BE_WRAPPED, Envelopes
from vllm_supervisor.logfiles.text import RECORD_START, without_invisibles
from vllm_supervisor.logfiles.times import Stamp

_MAX_DEPTH = 6  # envelopes around one line
_MAX_UNFINISHED = 64  # streams with an unfinished line
_MAX_UNFINISHED_SIZE = 1 << 21  # characters in all unfinished lines
_QUOTATION = re.compile(r"(?: {0,3}(?:>|&gt;){1,2}(?: |$)){1,8}")
MAY_NEED_UNWRAPPING = re.compile(rf"{MAY_BE_WRAPPED.pattern}|[ \t]++(?:{RECORD_START.pattern})")
_BREAK = re.compile(r"[\r\n]+")


class SavedLine(NamedTuple):
    number: int
    text: str
    stamp: Stamp | None = None  # the outermost envelope's, which every line has
    origin: str | None = None  # the innermost envelope's, which is the most specific


class Unwrapper:
    """Takes lines out of their nested envelopes, and joins those that came in parts."""

    def __init__(self) -> None:
        self._envelopes = Envelopes()
        self._unfinished: dict[tuple[str | None, str], SavedLine] = {}
        self._margin = ""  # of an indented paste
        self._last = SavedLine(0, "")  # the latest envelope, for the text that continues it
        self._last_indent = 0

    def feed(self, number: int, raw: str) -> Iterable[SavedLine]:
        """Return the lines that one line of the file completes."""
        return self.feed_visible(number, without_invisibles(raw.rstrip("\r")))

    def feed_visible(self, number: int, text: str) -> Iterable[SavedLine]:
        """Like `feed`, for a line that is known to have no escape sequences or unusual spaces."""
        if not text:
            return ()
        if number == self._last.number:
            return self._contents(self._last._replace(text=text), _MAX_DEPTH)
        if self._margin or self._last_indent or "\r" in text or MAY_NEED_UNWRAPPING.match(text):
            return self._contents(self._without_margin(number, text), _MAX_DEPTH)
        return (SavedLine(number, text),)

    def feed_exported(self, line: SavedLine) -> Iterable[SavedLine]:
        """Like `feed`, for a line that an export has given a time and an origin already."""
        return self._contents(line._replace(text=without_invisibles(line.text)), _MAX_DEPTH)

    def finish(self) -> Iterator[SavedLine]:
        while self._unfinished:
            yield from self._flush_oldest()

    def may_continue(self, number: int) -> bool:
        """Whether earlier lines affect how this one is read, even if it has no envelope."""
        return bool(self._margin or self._last_indent) or number == self._last.number

    def _without_margin(self, number: int, text: str) -> SavedLine:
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
        return SavedLine(number, text.removeprefix(self._margin))

    def _contents(self, line: SavedLine, depth: int) -> Iterator[SavedLine]:
        opened = self._envelopes.open(line.text) if depth else None
        if opened:
            stamp, origin = line.stamp or opened.stamp, opened.origin or line.origin
            self._last = line = SavedLine(line.number, opened.text, stamp, origin)
            self._last_indent = opened.indent or self._last_indent
            if opened.stream is None:
                yield from self._contents(line, depth - 1)
            else:
                yield from self._joined(line, opened.stream, opened.is_partial, depth - 1)
        elif "\r" in line.text or "\n" in line.text:
            for part in filter(None, _BREAK.split(line.text)):
                yield from self._contents(SavedLine(line.number, part, *line[2:]), depth)
        else:
            yield line

    def _joined(self, part: SavedLine, stream: str, more: bool, depth: int) -> Iterator[SavedLine]:
        key = part.origin, f"{depth} {stream}"
        first = self._unfinished.pop(key, None)
        line = first._replace(text=first.text + part.text) if first else part
        finished = line.text
        if more:
            finished, rest = split_overlong(line.text)
            self._unfinished[key] = (part if finished else line)._replace(text=rest)
        if finished:
            text = without_invisibles(finished)
            yield from self._contents(SavedLine(line.number, text, *line[2:]), depth)
        while more and self._holds_too_much():
            yield from self._flush_oldest()

    def _holds_too_much(self) -> bool:
        size = sum(len(line.text) for line in self._unfinished.values())
        return len(self._unfinished) > _MAX_UNFINISHED or size > _MAX_UNFINISHED_SIZE

    def _flush_oldest(self) -> Iterator[SavedLine]:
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
