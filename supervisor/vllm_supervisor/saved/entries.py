"""A saved log as clean lines, each with its place in the file, its time and its origin."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from vllm_supervisor.model.errors import UsageError
from vllm_supervisor.saved import records
from vllm_supervisor.saved.damage import repaired
from vllm_supervisor.saved.decoding import decode
from vllm_supervisor.saved.splitting import numbered_lines
from vllm_supervisor.saved.times import Timeline, undated
from vllm_supervisor.saved.unwrapping import Unwrapper
from vllm_supervisor.vllm.lines import LineSplitter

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
    if "{" in text and (record := records.json_record(text)):
        prefixes, fields = record
        time = records.time_of(fields)
        if len(text) <= LONGEST or "message" not in fields:
            return ((text, time),)
        parts = records.line_by_line(fields, LONGEST - len(prefixes))
        return ((prefixes + part, time) for part in parts)
    text = repaired(text)
    if header := records.HEADER.match(text):
        return ((text, header[1]),)
    if "%" not in text and "it [" not in text:  # no progress bar
        return ((text, None),)
    lines = records.unglued(text)
    return ((line, (header := records.HEADER.match(line)) and header[1]) for line in lines)
