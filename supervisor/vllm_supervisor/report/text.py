"""Helpers for terminal text: colours, escaping, times and columns."""

import os
import time
from collections.abc import Mapping, Sequence
from enum import IntEnum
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


def columns(rows: Sequence[Sequence[object]], indent: str = "") -> list[str]:
    """Align the cells of the rows. A column that is empty in every row takes no room."""
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    padded = (filter(None, map(str.ljust, row, widths)) for row in cells)
    return [indent + "  ".join(row).rstrip() for row in padded]
