"""Read the server's output in batches, with a shortcut for floods.

Nearly every line of a flood is a client's, or means nothing. The first such line with each head
takes the whole path, and those after it only repeat what that did. The outcome is the same.
"""

from collections import deque
from collections.abc import Sequence

from vllm_supervisor.detect.aside import Aside
from vllm_supervisor.detect.hearing import Heard, Voice, hear
from vllm_supervisor.detect.output import may_quote_a_client, note_novelty, take_line
from vllm_supervisor.detect.view import View
from vllm_supervisor.vllm.lines import Line, Source, head_splitter

_MEANINGLESS = {"harmless"}


def read_lines(view: View, at: float, lines: Sequence[str], node: int = 0) -> tuple[str, ...]:
    """Returns them as they may be kept. An empty one stands for one that was not fit to keep."""
    split, kinds_in = head_splitter(view.logging_prefix), view.policy.line_kinds
    precedents = _Precedents(view, at, node)
    clients, meaningless = precedents.clients, precedents.meaningless
    is_up, kept = view.up_at is not None, []
    for raw in lines:
        head, text = split(raw)
        # A JSON record has its head inside.
        if (head in meaningless or head in clients) and text and text[0] != "{":
            kinds = kinds_in(text)
            if "ignore" in kinds and head in clients:
                view.line_count += 1
                view.aside = Aside(clients[head], text, at, False)
                kept.append("")
                continue
            if kinds <= _MEANINGLESS and head in meaningless and (is_up or not view.aside):
                like, last_lines = meaningless[head]
                view.line_count += 1
                if view.aside and not view.aside.takes(like, text, at):
                    view.aside = None
                if view.aside or last_lines is None:
                    kept.append("")
                    continue
                if not is_up:
                    note_novelty(view, at, like, text)
                last_lines.append(text)
                view.printed_at[like.source] = at
                kept.append(raw)
                continue
        kept.append(raw if precedents.read_in_full(raw, head, text) else "")
    return tuple(kept)


class _Precedents:
    """By head: an earlier line of this batch, and for a meaningless one where such are kept."""

    def __init__(self, view: View, at: float, node: int) -> None:
        self._view, self._at, self._node = view, at, node
        self.clients: dict[str, Line] = {}
        self.meaningless: dict[str, tuple[Line, deque[str] | None]] = {}

    def read_in_full(self, raw: str, head: str, text: str) -> bool:
        view = self._view
        if not raw:
            return take_line(view, self._at, [])
        first, *_ = record = hear(view, self._at, raw, self._node)
        line, before = first.line, self._who_is_who(first.line.source)
        is_fit = take_line(view, self._at, record)
        if self._who_is_who(line.source) != before:
            self.clients.clear()
            self.meaningless.clear()
        elif line.text == text and not text.startswith("{"):
            self._learn(head, first)
        return is_fit

    def _learn(self, head: str, heard: Heard) -> None:
        view, line = self._view, heard.line
        if "ignore" in heard.kinds:
            self.clients[head] = line
        elif heard.voice is not Voice.CLIENT and heard.kinds.keys() <= _MEANINGLESS:
            is_fit = not may_quote_a_client(view, heard)
            self.meaningless[head] = line, view.last_lines[line.source] if is_fit else None

    def _who_is_who(self, source: Source | None) -> object:
        view = self._view
        return view.members, len(view.last_lines), source and view.names.get(source)
