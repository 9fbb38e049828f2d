"""What a line means, and whether a client may have written it."""

from collections.abc import Mapping, Sequence
from enum import Enum, auto
from typing import NamedTuple

from vllm_supervisor.detect.aside import Aside
from vllm_supervisor.detect.view import View
from vllm_supervisor.model.nodes import on_node
from vllm_supervisor.vllm.lines import Line, parse_line

MAX_SOURCES = 1024

# What a line matches: the kind (a key of `logs`, "phase" or "signature") and id, and named groups.
Meaning = tuple[tuple[str, str], Mapping[str, str]]


class Voice(Enum):
    SERVER = auto()
    CLIENT = auto()  # a request, or the rest of one
    SIDE_ERROR = auto()  # that of one request, which may quote it, or of a background task


class Heard(NamedTuple):
    line: Line
    meanings: Sequence[Meaning]
    kinds: Mapping[str, str]  # an id that matched, for each kind
    voice: Voice


def hear(view: View, at: float, raw: str, node: int = 0) -> list[Heard]:
    """One for each line of a record. Of the view, only its place in a record changes."""
    lines = parse_line(raw, view.logging_prefix)
    return [_hear(view, at, _from_node(node, line) if node else line) for line in lines]


def _from_node(node: int, line: Line) -> Line:
    source = line.source and line.source._replace(pid=on_node(node, line.source.pid))
    return line._replace(source=source, node=node)


def _hear(view: View, at: float, line: Line) -> Heard:
    if len(view.last_lines) >= MAX_SOURCES and line.source not in view.last_lines:
        line = line._replace(source=None, name=None)
    meanings = view.policy.line_meanings.search(line.text)
    kinds = {kind: name for (kind, name), _ in meanings}
    if "ignore" in kinds or "request_error" in kinds or "background_error" in kinds:
        view.aside = Aside(line, line.text, at, is_error="ignore" not in kinds)
    elif view.aside and not view.aside.takes(line, line.text, at):
        view.aside = None
    if "private" in kinds and "ignore" not in kinds and (view.up_at is not None or not line.level):
        line = line._replace(text=view.without_prompt(line.text))
        meanings = view.policy.line_meanings.search(line.text)
        kinds = {kind: name for (kind, name), _ in meanings}
    if view.aside is None:
        return Heard(line, meanings, kinds, Voice.SERVER)
    return Heard(line, meanings, kinds, Voice.SIDE_ERROR if view.aside.is_error else Voice.CLIENT)
