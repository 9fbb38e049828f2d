"""The blocks of a report, and how they are printed in a terminal or as Markdown.

Headings, labels and captions hold only our own words and numbers. Everything else may hold any text
at all, so the code that prints it must make it harmless. In Markdown such text is set as code.
Escaping would not do, because GitHub looks for @mentions and #references after it has removed the
backslashes.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from textwrap import TextWrapper

from vllm_supervisor.report.text import columns, printable

_TOO_MANY_BACKTICKS = re.compile("`{64,}")  # parsers limit how long a delimiter can be


@dataclass(frozen=True)
class Title:
    text: str
    summary: str


@dataclass(frozen=True)
class Heading:
    words: str


@dataclass(frozen=True)
class Fields:
    rows: Sequence[tuple[str, str]]  # label, text


@dataclass(frozen=True)
class Listing:
    lines: Sequence[str]
    caption: str = ""


Block = Title | Heading | Fields | Listing


def filled_fields(*rows: tuple[str, str | None]) -> Fields:
    """Return the rows that have a text."""
    return Fields([(label, text) for label, text in rows if text])


def section(heading: str, *blocks: Fields | Listing) -> list[Block]:
    """Return a heading with its blocks, or nothing if all the blocks are empty."""
    filled = [b for b in blocks if (b.rows if isinstance(b, Fields) else b.lines)]
    return [Heading(heading), *filled] if filled else []


def as_text(blocks: Iterable[Block], width: int | None = None) -> str:
    return "\n".join(printable(line) for block in blocks for line in _lines(block, width))


def as_markdown(blocks: Iterable[Block]) -> str:
    return "\n\n".join(map(_markdown, blocks))


def _lines(block: Block, width: int | None) -> list[str]:
    match block:
        case Title(text, summary):
            return [text, summary, ""]
        case Heading(words):
            return ["", words]
        case Fields(rows) if width:
            indent = " " * (max(len(label) for label, _ in rows) + 4)
            wrapper = TextWrapper(width, subsequent_indent=indent, break_on_hyphens=False)
            return [part for line in columns(rows, indent="  ") for part in wrapper.wrap(line)]
        case Fields(rows):
            return columns(rows, indent="  ")
        case Listing(lines, ""):
            return [f"  {line}" for line in lines]
        case Listing(lines, caption):
            return [f"  {caption}", *(f"    {line}" for line in lines)]


def _markdown(block: Block) -> str:
    match block:
        case Title(text, summary):
            return f"## {_span(text)}\n\n{_span(summary)}"
        case Heading(words):
            return f"### {words}"
        case Fields(rows):
            return "\n".join(f"- **{label}:** {_span(text)}" for label, text in rows)
        case Listing(lines, caption):
            code = "\n".join(map(_one_line, lines))
            fence = _delimiter(code, at_least=3)
            return (f"**{caption}**\n\n" if caption else "") + f"{fence}text\n{code}\n{fence}"


def _span(text: str) -> str:
    code = _one_line(text) or " "
    delimiter, space = _delimiter(code, at_least=1), " " if "`" in code else ""
    return f"{delimiter}{space}{code}{space}{delimiter}"


def _one_line(text: str) -> str:
    return _TOO_MANY_BACKTICKS.sub(lambda run: r"\x60" * len(run[0]), printable(text))


def _delimiter(code: str, at_least: int) -> str:
    return "`" * max([at_least, *(len(run) + 1 for run in re.findall("`+", code))])
