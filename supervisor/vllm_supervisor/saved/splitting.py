"""From text to the file's numbered lines, none of them longer than memory should hold."""

from collections.abc import Iterable, Iterator
from itertools import chain

LONGEST = 1 << 18  # characters; JSON can spell one of Docker's 16 KiB records six times as long
_LOOK_AHEAD = 1 << 16  # characters without a newline that make "\r" the file's line ending


def numbered_lines(pieces: Iterator[str]) -> Iterator[tuple[int, str]]:
    """A very long line comes in several parts with one number, cut at carriage returns."""
    return _with_pretty_json_joined(_split(pieces))


def shed(unfinished: str) -> tuple[str, str]:
    """What to pass on now and what to keep of a line that is still growing."""
    if len(unfinished) <= LONGEST:
        return "", unfinished
    finished, _, rest = unfinished.rpartition("\r")
    return finished, rest[:LONGEST]


def _split(pieces: Iterator[str]) -> Iterator[tuple[int, str]]:
    head = ""
    while len(head) < _LOOK_AHEAD and (piece := next(pieces, None)) is not None:
        head += piece
    only_returns = "\n" not in head
    number, rest = 1, ""
    for piece in chain([head], pieces):
        if only_returns and "\n" in piece:  # it was a long progress bar after all
            only_returns, number = False, 1
        *lines, rest = (rest + piece).split("\r" if only_returns else "\n")
        yield from enumerate(lines, number)
        number += len(lines)
        finished, rest = shed(rest)
        if finished:
            yield number, finished
    yield number, rest


def _with_pretty_json_joined(lines: Iterable[tuple[int, str]]) -> Iterator[tuple[int, str]]:
    """`journalctl -o json-pretty` spreads each record over many lines."""
    held: list[tuple[int, str]] = []
    size = 0
    for line in lines:
        text = line[1]
        if held:
            if text.startswith("\t") and size < LONGEST:
                held.append(line)
                size += len(text)
                continue
            record = "".join(part.strip() for _, part in held)
            is_whole = text.rstrip() == "}" and '"__REALTIME_TIMESTAMP"' in record
            yield from [(held[0][0], record + "}")] if is_whole else held
            held, size = [], 0
            if is_whole:
                continue
        if text in ("{", "{\r"):
            held.append(line)
        else:
            yield line
    yield from held
