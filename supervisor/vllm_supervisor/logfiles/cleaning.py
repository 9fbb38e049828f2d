"""Turn the lines of a log into entries, with a shortcut for those that need no clean-up."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from vllm_supervisor.logfiles.decoding import Block
from vllm_supervisor.logfiles.text import (
    HEADER,
    damaged_lines,
    json_object,
    repaired,
    split_after_bars,
    split_json_record,
    without_colours,
)
from vllm_supervisor.logfiles.times import Stamp, Timeline, undated
from vllm_supervisor.logfiles.unwrapping import MAY_NEED_UNWRAPPING, SavedLine, Unwrapper
from vllm_supervisor.vllm.lines import PROCESS, TIME, LineSplitter

LONGEST = LineSplitter.LONGEST  # characters kept of a line
_MAX_HEADS = 256
_LONGEST_HEAD = 200
_PROCESSES = re.compile(rf"(?:{PROCESS}){{0,8}}+")
_ASCTIME = re.compile(TIME)
# A line's head ends this far after its first colon, which takes in the ":MM:SS " of a header.
_AFTER_COLON = 7
# Whatever follows these heads, the line has no time and no envelope, and is not JSON.
_UNTIMED_HEAD = re.compile(rf"{_PROCESSES.pattern}[A-Za-z]\w*+:")


class Entry(NamedTuple):
    number: int  # in reading order; `SavedLog.line_in_file` gives the line of the file
    text: str  # what the program printed; never empty
    at: float | None  # seconds; only differences within one origin mean anything
    origin: str | None  # the Compose service, pod/container or journal identifier


class Cleaner:
    """Makes the entries of one log."""

    def __init__(self) -> None:
        self.timeline = Timeline()
        self._unwrapper = Unwrapper()
        self._heads: dict[str, tuple[float | None, Stamp | None]] = {}
        self._revision = 0  # of the timeline, when the heads were cached
        self._unplaced: Stamp | None = None  # the last, if it came from the cache

    def carefully(self, number: int, raw: str) -> list[Entry]:
        """Put one line through every clean-up."""
        return self._entries(self._unwrapper.feed(number, raw))

    def exported(self, line: SavedLine) -> list[Entry]:
        return self._entries(self._unwrapper.feed_exported(line))

    def finish(self) -> list[Entry]:
        return self._entries(self._unwrapper.finish())

    def quickly(self, block: Block) -> list[Entry]:
        """Return what `carefully` would for each line.

        The block is searched for damage as a whole, and each distinct header is parsed once.
        """
        text = "\n".join(block.lines)
        plain = without_colours(text.replace("\r\n", "\n") if "\r" in text else text)
        lines = block.lines.copy() if plain == text else plain.split("\n")
        for index in damaged_lines(plain):
            lines[index] = ""  # which no shortcut takes
        entries: list[Entry] = []
        heads, new = self._heads, tuple.__new__  # Entry() itself takes twice as long
        is_free = not self._unwrapper.may_continue(block.number)
        for number, line in enumerate(lines, block.number):
            head = line[: line.find(":") + _AFTER_COLON]
            if is_free and (known := heads.get(head) or self._parse(head, line)):
                at, stamp = known
                if stamp:
                    self._unplaced = stamp
                entries.append(new(Entry, (number, line[:LONGEST].rstrip(), at, None)))
                continue
            if line:
                entries += self._entries(self._unwrapper.feed_visible(number, line), intact=line)
            else:
                entries += self.carefully(number, block.lines[number - block.number])
            # After one envelope, the next line most likely has one too.
            is_free = not self._unwrapper.may_continue(number)
        return entries

    def _parse(self, head: str, line: str) -> tuple[float | None, Stamp | None] | None:
        """Return the time of an undamaged line, or None if it needs more care."""
        if MAY_NEED_UNWRAPPING.match(line):
            return None
        known: tuple[float | None, Stamp | None] = None, None
        if header := HEADER.match(line):
            stamp = undated(header["time"])
            if stamp.seconds is None:
                return None
            known = self.timeline.place(stamp, None), stamp
            is_settled = head[header.end() :] == " "
        elif not line[:LONGEST].strip() or "{" in line:
            return None
        else:
            is_settled = bool(_UNTIMED_HEAD.match(head))
        self._forget_stale_heads()
        if is_settled and len(head) < _LONGEST_HEAD:
            self._heads[head] = known
        return known

    def _forget_stale_heads(self) -> None:
        if self._revision != self.timeline.revision or len(self._heads) >= _MAX_HEADS:
            self._revision = self.timeline.revision
            self._heads.clear()

    def _entries(self, lines: Iterable[SavedLine], intact: str = "") -> list[Entry]:
        """Make entries. A line that is the end of the text `intact` needs no repair."""
        if self._unplaced:  # if the clock changes now, time goes on from there
            self.timeline.place(self._unplaced, None)
            self._unplaced = None
        entries = []
        for number, printed, envelope_stamp, origin in lines:
            for text, time in _timed_lines(printed, intact.endswith(printed)):
                if text := text[:LONGEST].rstrip():
                    stamp = envelope_stamp or (undated(time) if time else None)
                    at = self.timeline.place(stamp, origin) if stamp else None
                    entries.append(Entry(number, text, at, origin))
        self._forget_stale_heads()
        return entries


def _timed_lines(text: str, is_intact: bool) -> Iterable[tuple[str, str | None]]:
    """Return the clean lines in `text`, each with the time that vLLM wrote in it."""
    prefixes = match[0] if "{" in text and (match := _PROCESSES.match(text)) else ""
    if "{" in text and (fields := json_object(text.removeprefix(prefixes))):
        asctime = _ASCTIME.match(str(fields.get("asctime")))  # by the same clock as a header's time
        time = asctime["time"] if asctime else None
        if len(text) <= LONGEST or "message" not in fields:
            return ((text, time),)
        parts = split_json_record(fields, LONGEST - len(prefixes))
        return ((prefixes + part, time) for part in parts)
    text = text if is_intact else repaired(text)
    if header := HEADER.match(text):
        return ((text, header["time"]),)
    if "%" not in text and "it [" not in text:  # no progress bar
        return ((text, None),)
    lines = split_after_bars(text)
    return ((line, (header := HEADER.match(line)) and header["time"]) for line in lines)
