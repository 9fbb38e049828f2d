"""Read a saved log as clean lines, oldest first, each with its number, its time and its origin."""

import re
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import TYPE_CHECKING

from vllm_supervisor.logfiles.cleaning import Cleaner, Entry
from vllm_supervisor.logfiles.decoding import (
    Block,
    decode,
    look_ahead,
    numbered_lines,
    split_lines,
    with_pretty_json_joined,
)
from vllm_supervisor.logfiles.direction import Direction, mostly_back
from vllm_supervisor.logfiles.exports import UNKNOWN_SHAPE, read_export
from vllm_supervisor.logfiles.fields import Record
from vllm_supervisor.logfiles.text import RECORD_START, json_object
from vllm_supervisor.logfiles.unwrapping import Unwrapper
from vllm_supervisor.logfiles.wrapping import Rejoiner
from vllm_supervisor.model.states import LOGGER_NAME, UsageError

if TYPE_CHECKING:
    from vllm_supervisor.logfiles.sorting import Sorter

_LOOK_AHEAD = 1 << 19  # characters in which a log must show that its newest line is first
_ENOUGH_STEPS = 16  # back in time, to refuse a log whose beginning did not show them
_SAMPLE = 1000  # lines in which to look for records that were not unwrapped
_FIELD_START = re.compile(r"""(?:[,;:\[]\s*+["']|^\s*+"|[,;])$""")


class SavedLog:
    """The entries of one file. Iterating raises UsageError if it is empty or cannot be read."""

    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._sorter: Sorter | None = None
        self._rejoiner = Rejoiner()
        self._entries = chain.from_iterable(self._batches(chunks))

    def __iter__(self) -> Iterator[Entry]:
        return self._entries

    def __next__(self) -> Entry:
        return next(self._entries)

    @property
    def damage(self) -> str | None:
        """What is missing from the lines, once all have been read."""
        return self._rejoiner.cut

    def line_in_file(self, number: int) -> int:
        """Return an entry's line in the unpacked file, as `sed -n Np` counts."""
        return self._sorter.line_in_file(number) if self._sorter else number

    def _batches(self, chunks: Iterable[bytes]) -> Iterator[list[Entry]]:
        head, pieces = look_ahead(decode(chunks))
        records = read_export(head, pieces)
        batches = filter(None, self._of_export(records) if records else self._of_lines(pieces))
        sample = _Sample()
        for batch in batches:
            yield batch
            if not sample.add(batch):
                break
        if not sample.size:
            raise UsageError(UNKNOWN_SHAPE if records else "it is empty")
        if sample.is_unknown_export:
            raise UsageError(UNKNOWN_SHAPE)
        yield from batches

    def _of_export(self, records: Iterator[Record]) -> Iterator[list[Entry]]:
        cleaner = Cleaner()
        yield from map(cleaner.exported, self._new_sorter().sort_records(records))
        yield cleaner.finish()

    def _of_lines(self, pieces: Iterator[str]) -> Iterator[list[Entry]]:
        cleaner = Cleaner()
        blocks = with_pretty_json_joined(self._rejoiner.rejoin(split_lines(pieces)))
        is_newest_first, blocks = _begins_newest_first(blocks)
        if is_newest_first:
            blocks = _in_blocks(self._new_sorter().sort_lines(numbered_lines(blocks)))
        yield from map(cleaner.quickly, blocks)
        yield cleaner.finish()
        forward, back = cleaner.timeline.steps_forward, cleaner.timeline.steps_back
        if back >= _ENOUGH_STEPS and mostly_back(forward, back):
            raise UsageError(
                "most of it has the newest line first, but not its beginning; save it oldest "
                "first, or reverse that part with `tac`"
            )

    def _new_sorter(self) -> "Sorter":
        from vllm_supervisor.logfiles.sorting import Sorter  # a log in order needs no database

        self._sorter = Sorter()
        return self._sorter


def read_entries(chunks: Iterable[bytes]) -> SavedLog:
    """Read a log in bounded memory."""
    return SavedLog(chunks)


def _begins_newest_first(blocks: Iterator[Block]) -> tuple[bool, Iterator[Block]]:
    """Read until the direction is clear. Return it, and the blocks from the beginning."""
    direction, unwrapper = Direction(), Unwrapper()
    held: deque[tuple[int, str]] = deque()  # one string takes less memory than its lines
    size = 0
    for block in blocks:
        held.append((block.number, "\n".join(block.lines)))
        size += len(held[-1][1]) + 1
        for number, text in enumerate(block.lines, block.number):
            for line in unwrapper.feed(number, text):
                direction.read(line)
        if size > _LOOK_AHEAD or direction.is_oldest_first:
            break
    released = (held.popleft() for _ in range(len(held)))
    again = (Block(number, text.split("\n")) for number, text in released)
    return direction.is_newest_first, chain(again, blocks)


def _in_blocks(lines: Iterator[tuple[int, str]]) -> Iterator[Block]:
    while some := list(islice(lines, 16)):
        yield Block(some[0][0], [text for _, text in some])


class _Sample:
    """Looks at the first entries for signs that they are still inside JSON or CSV."""

    def __init__(self) -> None:
        self.size = 0
        self._records = self._in_fields = self._without_message = 0

    def add(self, entries: list[Entry]) -> bool:
        """Return whether it needs more."""
        for entry in entries:
            text = entry.text
            fields = json_object(text)
            is_known = "message" in fields or fields.get("logger") == LOGGER_NAME
            self._without_message += bool(fields) and not is_known
            if record := RECORD_START.search(text):
                is_in_field = _FIELD_START.search(text, 0, record.start())
                self._in_fields += bool(is_in_field)
                self._records += not is_in_field
            elif is_known:
                self._records += 1
        self.size += len(entries)
        return self.size < _SAMPLE

    @property
    def is_unknown_export(self) -> bool:
        # A sidecar may print JSON for long before the server starts, so that needs the whole log.
        is_all_json = self._without_message == self.size < _SAMPLE
        return self._in_fields > self._records or is_all_json
