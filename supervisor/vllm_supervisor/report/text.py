"""Helpers for terminal text: colours, escaping, times and columns."""

import os
import time
from collections.abc import Iterator, Mapping, Sequence
from enum import IntEnum
from itertools import groupby
from typing import Any, TextIO

Record = Mapping[str, Any]  # a JSON object, as programs get it from --json


class Colour(IntEnum):
    RED = 31
    GREEN = 32
    YELLOW = 33
    CYAN = 36


def wants_colour(stream: TextIO | None) -> bool:
    unwanted = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
    return stream is not None and stream.isatty() and not unwanted


def coloured(text: str, colour: Colour | None) -> str:
    return f"\x1b[1;{colour}m{text}\x1b[0m" if colour else text


def printable(text: str) -> str:
    """Escape control characters, so that text from a log cannot control the terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def timestamp(at: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(at))


def rank_ranges(ranks: Sequence[int]) -> str:
    return ("rank " if len(ranks) == 1 else "ranks ") + ", ".join(rank_runs(ranks))


def rank_runs(ranks: Sequence[int]) -> Iterator[str]:
    """Yield ranks with long runs shortened, such as 0, 1 and 3-63."""
    for _, pairs in groupby(enumerate(sorted(ranks)), lambda pair: pair[1] - pair[0]):
        run = [str(rank) for _, rank in pairs]
        yield from [f"{run[0]}-{run[-1]}"] if len(run) > 3 else run


def columns(rows: Sequence[Sequence[object]], indent: str = "") -> list[str]:
    """Align the cells of the rows. A column that is empty in every row takes no room."""
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    padded = (filter(None, map(str.ljust, row, widths)) for row in cells)
    return [indent + "  ".join(row).rstrip() for row in padded]
