"""Rejoin the lines that a console has wrapped, and notice those that it has cut off.

A row is a line of the file. In a wrapped or cut log, different messages end in the same column and
nothing goes beyond it. In a clean log, only repeats of one message do.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, pairwise

from vllm_supervisor.logfiles.decoding import Block
from vllm_supervisor.logfiles.text import HEADER, RECORD_START, without_colours
from vllm_supervisor.vllm.lines import LEVEL, PROCESS, TIME

_WIDTHS = range(60, 401)
_ENOUGH = 3  # different messages, which do not end in one column by chance
_PLENTY = 10  # different messages, which do not end near one column by chance
_MAX_ROWS = 4096  # of one line
_MAX_STRIPPED = 16  # spaces at the end of a row, where the next row surely continues it
_HANGING = " " * 16  # the journal indents the further lines of a message by more than this

_ENVELOPE = re.compile(
    r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d|\w{3} [ \d]\d \d\d:\d\d:\d\d |\w{3} \d{4}-\d\d-\d\d "
    r'|\d{10}(?:\d{3}\s|\.\d{6} )|\[ *\d+\.\d{6}\] |\[pod/|[A-Za-z][\w.@-]*+ ++\|(?: |$)|\{"\w+":'
)
# How lines begin that vLLM, Python and their libraries print.
_OWN_START = re.compile(
    rf"{RECORD_START.pattern}|\[rank\d+\]:|\[[IWEF]\d{{3,4}} |[IWEF]\d{{4}} \d\d:|\[Gloo\]"
    r'|Traceback \(most| {0,2}File "|[\w.]*[a-z](?:Error|Exception|Warning): |During handling of'
    r"|The above exception|terminate called|  what\(\):|frame #\d|[\w.-]+:\d+:\d+ \[\d+\] "
    r"|/[\w./-]+\.py:\d+: |(?:Loading|Capturing) [\w (),-]+: +\d+%|\r"
    r"|Killed$|Segmentation fault|Aborted\b"
)
_EXCEPTION = re.compile(r"[\w.]*(?:Error|Exception|Warning): ")
_ONLY_A_HEAD = re.compile(
    rf"(?:{PROCESS})*+(?:\[rank\d+\]:|{LEVEL}(?::| {TIME} \[\S+\]))?(?: +File)? *"
)
_FRAGMENT = re.compile(r" ?[a-z][a-z_-]*+(?:[ ,)'\"]|\. |\.?$)|[,.)\]}'\":;]")
_PROSE = re.compile(r"[a-z\d]\w*[.,]? (?:\w+[.,]? ){3}")
_WHOLE_FRAME = re.compile(r'", line \d+, +in +\S+$')
_CUT_HEADER = re.compile(rf"{LEVEL}(?: [\d :-]*)?$")
_SOURCE_FILE = re.compile(r"\[\w+\.py:\d+\]")
_CUT_MARK = re.compile(r"(?:>|….{0,40}|\.\.\..{0,40})$")
_SURE_CUT_MARK = re.compile(r"(?:^|>)[^<>]*[^-=>]>$|….{1,40}$")
_WITH_DIGITS = re.compile(r"\w*\d\w*")
_FIRST_WORD = re.compile(r"\s*\S* ?")
_UNSURE = (
    "its lines seem to be wrapped at about {} columns, and may not have been joined rightly; "
    "save it straight to a file"
)

Measure = Callable[[str], int]


def _characters(row: str) -> int:
    return len(row.rpartition("\r")[2])


def _bytes_wide(row: str) -> int:
    """Measure as `fold` does. It may split a character, whose bytes are then invalid."""
    return len(row.rpartition("\r")[2].replace("\ufffd", "?").encode().expandtabs())


def _cells_wide(row: str) -> int:
    """Measure as a terminal does."""
    shown = without_colours(row.rpartition("\r")[2]).expandtabs()
    if shown.isascii():
        return len(shown)
    from unicodedata import east_asian_width

    return len(shown) + sum(east_asian_width(character) in "WF" for character in shown)


@dataclass(frozen=True)
class _Console:
    width: int
    measure: Measure
    has_envelopes: bool  # then a row without one continues a line, whatever it looks like
    keeps_spaces: bool  # at the end of a row, and adds none
    wraps_words: bool = False

    def starts_line(self, row: str) -> bool:
        row = without_colours(row)
        if self.has_envelopes:
            return bool(_ENVELOPE.match(row))
        return bool(_OWN_START.match(row) or HEADER.search(row))

    def gap(self, row: str, following: str) -> str | None:
        """Return the spaces that were lost between two rows, or None if they are two lines."""
        room = self.width - self.measure(row)
        if room < 0 or not following:
            return None
        is_head = bool(row and _ONLY_A_HEAD.fullmatch(without_colours(row)))
        is_in_a_name = (
            room == 0 and (row[-1:].isalpha() or row[-1:] in "._") and _EXCEPTION.match(following)
        )
        goes_on = is_in_a_name or (is_head and not RECORD_START.match(following))
        if self.starts_line(following) and not goes_on:
            return None
        if self.wraps_words:
            return self._gap_between_words(row, following, room)
        if self.keeps_spaces:
            return "" if room == 0 or (room == 1 and row.endswith("\ufffd")) else None
        is_sure = is_head or (self.has_envelopes and not following.startswith(_HANGING))
        return " " * room if room <= (_MAX_STRIPPED if is_sure else 1) else None

    def _gap_between_words(self, row: str, following: str, room: int) -> str | None:
        if room == 0 and " " not in row:  # a word that is longer than a row
            return ""
        word = match[0] if (match := _FIRST_WORD.match(following)) else ""
        if self.keeps_spaces:
            return "" if row.endswith(" ") and self.measure(word) > room else None
        is_indented = following.startswith(_HANGING if self.has_envelopes else "  ")
        return " " if self.measure(word) + 1 > room and not is_indented else None


class Rejoiner:
    """Watches the blocks of one log until they show a console's width, and then joins rows."""

    def __init__(self) -> None:
        self.cut: str | None = None  # a message, if some of the text turns out to be lost
        self._longest = 0
        self._cuts: dict[int, int] = {}  # by width, the first line that seems cut off

    def rejoin(self, blocks: Iterator[Block]) -> Iterator[Block]:
        for block in blocks:
            may_be_full = (
                self._longest <= _WIDTHS[-1] and max(map(len, block.lines)) >= self._longest
            )
            if may_be_full and (console := self._examine(block)):
                yield from _joined(block, blocks, console)
                return
            yield block
        if number := self._cuts.get(self._longest):
            self.cut = (
                f"its lines are cut off at {self._longest} columns (see line {number}), which "
                "can hide a hang or a cause; save it straight to a file, as with "
                "`journalctl --all --no-pager -u UNIT > FILE`"
            )

    def _examine(self, block: Block) -> _Console | None:
        rows = [row.removesuffix("\r") for row in block.lines]
        is_longest = len(rows[0]) > max(map(len, rows[1:]), default=0)
        if block.number == 1 and is_longest and not _is_logged(rows[0]):
            rows[0] = ""  # a title, which was not on the console
        if (longest := max(map(_characters, rows))) > _WIDTHS[-1]:
            self._longest = longest
            return None
        # A wrong measure makes some rows seem too long, so the right one gives the least width.
        widths = {max(map(each, rows)): each for each in (_characters, _cells_wide, _bytes_wide)}
        least = min(widths)
        if least < self._longest:
            return None
        self._longest = least
        if least not in _WIDTHS:
            return None
        full = {
            number: without_colours(row)
            for number, row in enumerate(rows, block.number)
            if widths[least](row) == least and not row.endswith("  ") and _is_logged(row)
        }
        if not (is_marked := _are_marked_as_cut(list(full.values()))):
            # Colours and tabs can make all full rows seem too short instead.
            is_uneven = any("\x1b" in row or "\t" in row for row in rows)
            for width in sorted(widths) if is_uneven else [least]:
                if console := _find_console(rows, width, widths[width]):
                    # If few rows show the width, they may all have lost a space at their ends.
                    is_exact = console.keeps_spaces or console.wraps_words
                    at_edge = (row for row in rows if console.measure(row.rstrip(" ")) == width)
                    if not is_exact and _shapes(at_edge) < _ENOUGH:
                        self.cut = _UNSURE.format(width)
                    return console
        if not is_marked and _has_a_paragraph(rows, least):
            self.cut = _UNSURE.format(least)
            return _Console(least, widths[least], _has_envelopes(rows), False, wraps_words=True)
        if is_marked or _are_unfinished(list(full.values())):
            self._cuts.setdefault(least, min(full))
        return None


def _has_a_paragraph(rows: list[str], width: int) -> bool:
    """Whether one message seems to fill two rows and go on, which shows no exact width."""
    rows = [row.rstrip(" ") for row in rows]
    width = min(width, max(map(len, rows)))
    return any(
        HEADER.search(first)
        and min(len(first), len(second)) > width - _MAX_STRIPPED
        and not (_is_logged(second) or _is_logged(third) or _begin_alike(second, third))
        and _PROSE.match(second)
        and third
        for first, second, third in zip(rows, rows[1:], rows[2:], strict=False)
    )


def _is_logged(row: str) -> bool:
    row = without_colours(row)
    return bool(_ENVELOPE.match(row) or _OWN_START.match(row))


def _shapes(rows: Iterable[str]) -> int:
    """Count the different messages, whatever their numbers."""
    return len({_WITH_DIGITS.sub("0", row)[-40:] for row in rows})


def _find_console(rows: list[str], width: int, measure: Measure) -> _Console | None:
    full = [row for row in rows if measure(row) == width]
    if any(row.endswith("  ") for row in full) and len(full) > 0.9 * sum(map(bool, rows)):
        rows = [row.rstrip(" ") for row in rows]  # they are padded
        full = [row for row in rows if measure(row) == width]
    keeps_spaces = any(row.endswith(" ") for row in full)
    by_columns = _Console(width, measure, _has_envelopes(rows), keeps_spaces)
    pairs = [(a, b) for a, b in pairwise(rows) if _may_continue(a, b, by_columns)]
    at_edge = [(a, b) for a, b in pairs if measure(a) == width]

    by_words = replace(by_columns, wraps_words=True, keeps_spaces=False)
    pairs = [(a, b) for a, b in pairs if not _WHOLE_FRAME.search(a)]
    fitted = [(a, b) for a, b in pairs if by_words.gap(a, b) is not None]
    spaced = [a for a, _ in fitted if a.endswith(" ")]
    by_words = replace(by_words, keeps_spaces=2 * len(spaced) > len(fitted))
    ragged = _shapes(a for a, _ in fitted if measure(a) < width - 1)
    split_words = _shapes(a for a, b in at_edge if " " in a and " " not in (a[-1], b[0]))
    is_exact = by_words.keeps_spaces or (len(fitted) == len(pairs) and ragged > 1)
    if 2 * ragged > split_words and _are_broken(fitted, is_exact):
        return by_words
    if 2 * _shapes(a for a, _ in at_edge) > _shapes(full) and _are_broken(at_edge, is_exact=True):
        return by_columns
    return None


def _may_continue(row: str, following: str, console: _Console) -> bool:
    if not (row and following) or following.startswith(_HANGING):
        return False
    return not console.starts_line(following) and not _begin_alike(row, following)


def _has_envelopes(rows: list[str]) -> bool:
    """Whether every line has one. A record can begin a row by chance, but hardly two in a row."""
    plain = list(map(without_colours, rows))
    if any(RECORD_START.match(a) and RECORD_START.match(b) for a, b in pairwise(plain)):
        return False
    enveloped = sum(bool(_ENVELOPE.match(row)) for row in plain)
    return 2 * enveloped > sum(bool(_OWN_START.match(row)) for row in plain)


def _are_broken(pairs: list[tuple[str, str]], is_exact: bool) -> bool:
    """Weigh rows that seem to go on in the next. An exact fit is less likely to be chance."""
    if not any(_is_logged(a) or RECORD_START.search(a) for a, _ in pairs):
        return False  # a table or a banner
    if _shapes(a for a, _ in pairs) >= (_ENOUGH if is_exact else _PLENTY):
        return True
    broken = [a for a, b in pairs if _looks_broken(a, b)]
    if 3 * len(broken) < len(pairs):
        return False
    in_sentence = any(RECORD_START.search(row) and row[-1] not in ".!?:" for row in broken)
    return is_exact or in_sentence or _shapes(broken) >= _ENOUGH


def _begin_alike(row: str, following: str) -> bool:
    """Whether both begin with the same unknown prefix, as the rows of a table do."""
    first, second = (_WITH_DIGITS.sub("0", text[:24])[:8] for text in (row, following))
    return first == second


def _looks_broken(row: str, following: str) -> bool:
    """Whether the text itself suggests that the second row continues the first."""
    if _WHOLE_FRAME.search(row) or following.lstrip().startswith('File "'):
        return False
    if _FRAGMENT.match(following) or _WHOLE_FRAME.search(f"{row} {following}"):
        return True
    if HEADER.search(row) and not following[0].isupper():  # its brackets may close rows later
        return _unclosed(row) > 0
    return _unclosed(row) > max(_unclosed(row + following), 0)


def _unclosed(text: str) -> int:
    return sum(map(text.count, "([{")) - sum(map(text.count, ")]}")) + text.count('"') % 2


def _are_marked_as_cut(full: list[str]) -> bool:
    marked = [row for row in full if _CUT_MARK.search(row) and not row.endswith("<module>")]
    is_sure = _shapes(marked) > 1 or any(map(_SURE_CUT_MARK.search, marked))
    return is_sure and 2 * _shapes(marked) > _shapes(full)


def _are_unfinished(full: list[str]) -> bool:
    places = {place[0] for row in full if (place := _SOURCE_FILE.search(row))}
    unfinished = (row for row in full if _unclosed(row) > 0 or _CUT_HEADER.search(row))
    return len(places) >= _ENOUGH or _shapes(unfinished) > 1


def _joined(first: Block, others: Iterator[Block], console: _Console) -> Iterator[Block]:
    """Put each line in the place of its first row, and leave its other rows empty."""
    number, last = first.number, ""
    parts: list[str] = []
    for block in chain([first], others):
        start, lines = number, []
        for row in block.lines:
            row = row.removesuffix("\r")
            row = row if console.keeps_spaces else row.rstrip(" ")
            gap = console.gap(last, row) if 0 < len(parts) < _MAX_ROWS else None
            if gap is None and parts:
                lines += ["".join(parts), *[""] * (len(parts) - 1)]
                parts = []
            parts.append((gap or "") + row)
            last = row
        number += len(lines)
        if lines:
            yield Block(start, lines)
    yield Block(number, ["".join(parts)])
