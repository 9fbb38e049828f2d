"""Parse a line of vLLM's output: who printed it, at which level, and what it says."""

import json
import re
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

# The grammar of a record's header. Saved logs are read with the same three patterns.
LEVEL = "(?:DEBUG|INFO|WARNING|ERROR|CRITICAL)"
TIME = r"(?:\d{4}-)?(?P<time>\d\d-\d\d \d\d:\d\d:\d\d(?:[.,]\d+)?)"
PROCESS = r"\((?:([^()]{1,80}?) )?pid=(\d{1,10})(?:, ip=([^()\s]{1,64}))?\) ?"  # name, pid, host
JSON_RECORD = "record "  # how the place of a JSON record begins, as its file is not known

_ESCAPE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_PREFIX = re.compile(PROCESS, re.A)
# The header is either vLLM's or uvicorn's.
_HEADER = re.compile(rf"({LEVEL})(?: {TIME} \[?(?P<place>[^\s\]]+)\] ?|: +)", re.A)
_RECORD = rf"(?:{PROCESS})*+{LEVEL}(?: {TIME} |:  )"
# Other text may stand before a record: a line number, a log tool's tag or a stray byte.
_STRAY = re.compile(rf"""[^'"]{{0,60}}?(?={_RECORD})|\W{{1,60}}?(?={PROCESS})""")
_DAY_AND_HOUR = re.compile(r"-\d\d \d\d:")
_FOLDED_BY_RAY = re.compile(r" ?\[repeated \d+x across cluster\].*")
# Text in which every quotation is closed. A mark after a letter is an apostrophe.
_CLOSED = re.compile(
    r"""(?:[^'"`]++|(?<=[A-Za-z])['"`]|"""
    + "|".join(rf"{mark}(?:[^{mark}\\]++|\\.)*+{mark}" for mark in "'\"`")
    + ")*+"
)


class Source(NamedTuple):
    """A process that prints. Names change during start-up, so the pid is what identifies it."""

    pid: int
    host: str | None = None  # only Ray's workers on other nodes have one


class Line(NamedTuple):
    text: str
    level: str | None = None
    source: Source | None = None
    name: str | None = None
    place: str | None = None  # in vLLM's source; the lines of one record share it
    node: int = 0
    continues: bool = False  # it is a later line of a JSON record


def parse_line(raw: str, logging_prefix: str = "") -> list[Line]:
    """Parse a line. A JSON record that holds a traceback gives several lines."""
    head, text = head_splitter(logging_prefix)(raw)
    level, source, name, place = _parse_head(head, logging_prefix)
    if not level and text.startswith("{") and (lines := _parse_record(text, source, name)):
        return lines
    return [Line(text, level, source, name, place)]


@lru_cache(256)
def head_splitter(logging_prefix: str) -> Callable[[str], tuple[str, str]]:
    """Return a function that splits a line into its head (prefixes and header) and its text.

    Many lines share a head, so it is parsed separately and cached.
    """
    own = f"(?:{re.escape(logging_prefix)})?+" if logging_prefix else ""
    whole = f"(?:{PROCESS})*+{own}(?:{_HEADER.pattern})?"
    match_head = re.compile(whole, re.ASCII).match

    initials = "(DIWEC" + logging_prefix[:1]  # of a process's prefix, and of the levels

    @lru_cache(256)
    def is_whole_head(text: str) -> bool:
        found = match_head(text)
        return bool(found and found[0] == text and found["place"])

    def split(text: str) -> tuple[str, str]:
        if "\x1b" in text:
            text = _ESCAPE.sub("", text)
        if logging_prefix:
            text = text.removeprefix(logging_prefix)
        if text[:1] not in "({":
            has_date = "-" in text and _DAY_AND_HOUR.search(text)
            if (has_date or "pid=" in text or ":  " in text) and (stray := _STRAY.match(text)):
                text = text[stray.end() :]
        if "[repeated " in text:
            text = _FOLDED_BY_RAY.sub("", text)
        if text[:1] not in initials:
            return "", text
        end = text.find("] ") + 2
        if end == 1 or not is_whole_head(text[:end]):  # which is quicker than the pattern
            end = found.end() if (found := match_head(text)) else 0
        return text[:end], text[end:]

    return split


@lru_cache(256)
def _parse_head(
    head: str, logging_prefix: str
) -> tuple[str | None, Source | None, str | None, str | None]:
    source = name = None
    end = 0
    while prefix := _PREFIX.match(head, end):  # forks and Ray stack them; the last one printed it
        pid = int(prefix[2])
        host = prefix[3] or (source.host if source and source.pid == pid else None)
        source, name, end = Source(pid, host), prefix[1], prefix.end()
    header = _HEADER.match(head[end:].removeprefix(logging_prefix))
    return (header[1], source, name, header["place"]) if header else (None, source, name, None)


def _parse_record(text: str, source: Source | None, name: str | None) -> list[Line]:
    try:
        record = json.loads(text)
    except (ValueError, RecursionError):
        return []
    if not isinstance(record.get("message"), str):
        return []
    if source is None and isinstance(record.get("process"), int):
        source = Source(record["process"])
    if name is None and isinstance(record.get("processName"), str):
        name = record["processName"]
    level = str(record["levelname"]) if "levelname" in record else None
    whole = f"{record['message']}\n{record.get('exc_info') or ''}"
    place = f"{JSON_RECORD}{hash(text)}"
    parts = enumerate(whole.rstrip("\n").split("\n"))
    return [Line(part, level, source, name, place, continues=n > 0) for n, part in parts]


def needs_cleaning(text: str) -> bool:
    """Whether it has a colour code or a note of Ray's, both of which hold a "["."""
    return "\x1b" in text or "[repeated " in text


def may_quote(text: str) -> bool:
    return "'" in text or '"' in text or "`" in text


def ends_in_quotes(text: str) -> bool:
    return _CLOSED.fullmatch(text) is None


class LineSplitter:
    """Cuts a byte stream into lines. A progress bar's carriage return also ends one."""

    LONGEST = 8192  # bytes kept of a line

    def __init__(self) -> None:
        self._partial = b""

    def feed(self, chunk: bytes) -> tuple[str, ...]:
        """Return the lines that `chunk` completes. An empty chunk marks the end of the stream."""
        *lines, rest = (self._partial + (chunk or b"\n")).replace(b"\r", b"\n").split(b"\n")
        longest = self.LONGEST
        self._partial = rest[:longest]
        return tuple([line[:longest].decode("utf-8", "replace") for line in lines if line])
