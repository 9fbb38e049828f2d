"""The parts of an incident's report, whichever way it is printed.

Headings, labels and captions are our own words and numbers. Everything else may hold any text at
all, and whoever prints it must keep it harmless.
"""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Title:
    text: str
    summary: str


@dataclass(frozen=True)
class Heading:
    words: str


@dataclass(frozen=True)
class Facts:
    rows: Sequence[tuple[str, str]]  # label, text


@dataclass(frozen=True)
class Listing:
    lines: Sequence[str]
    caption: str = ""


Block = Title | Heading | Facts | Listing


def facts(*rows: tuple[str, str | None]) -> Facts:
    """Those that there is something to say about."""
    return Facts([(label, text) for label, text in rows if text])


def section(heading: str, *blocks: Facts | Listing) -> list[Block]:
    """Nothing, not even the heading, if all the blocks are empty."""
    filled = [b for b in blocks if (b.rows if isinstance(b, Facts) else b.lines)]
    return [Heading(heading), *filled] if filled else []
