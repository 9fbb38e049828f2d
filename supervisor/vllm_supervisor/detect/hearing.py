"""What a line means, and whether a client may have written it."""

import re
from collections.abc import Mapping
from enum import Enum, auto
from typing import NamedTuple

from vllm_supervisor.detect.view import Aside, View
from vllm_supervisor.vllm.lines import Line, LineSplitter, parse_line

_QUOTED = re.compile(r"""(?<![A-Za-z])(['"`])(?:\\.|(?!\1).)*+(\1)?""")


class Meaning(NamedTuple):
    kind: str  # a key of the policy's `logs`, or "phase" or "signature"
    name: str
    groups: Mapping[str, str]


class Voice(Enum):
    SERVER = auto()
    CLIENT = auto()  # a request, or the rest of one
    ECHO = auto()  # the error of one request, which may quote it


class Heard(NamedTuple):
    line: Line
    meanings: tuple[Meaning, ...]
    voice: Voice

    def find(self, kind: str) -> Meaning | None:
        return next((meaning for meaning in self.meanings if meaning.kind == kind), None)


def hear(view: View, raw: str) -> list[Heard]:
    """One for each line of a record. Of the view, only its place in a record changes."""
    return [_hear(view, line) for line in parse_line(raw, view.logging_prefix)]


def ends_in_quotes(text: str) -> bool:
    return any(quoted[2] is None for quoted in _QUOTED.finditer(text))


def _hear(view: View, line: Line) -> Heard:
    hits = view.policy.line_meanings.search(line.text)
    meanings = tuple(Meaning(kind, name, groups) for (kind, name), groups in hits)
    kinds = {meaning.kind for meaning in meanings}
    if "ignore" in kinds:
        # vLLM escapes a prompt's line breaks, but what carries its log may undo that.
        whole = len(line.text) < LineSplitter.LONGEST // 4
        view.aside = Aside(line, False, runs_on=whole and ends_in_quotes(line.text))
        return Heard(line, meanings, Voice.CLIENT)
    if "request_error" in kinds:
        view.aside = Aside(line, True, runs_on=True)
    elif view.aside and not view.aside.continues_in(line):
        view.aside = None
    if view.aside:
        return Heard(line, meanings, Voice.ECHO if view.aside.is_error else Voice.CLIENT)
    return Heard(line, meanings, Voice.SERVER)
