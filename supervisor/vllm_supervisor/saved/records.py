"""Just enough of vLLM's own format to tell where one of its records starts, and when."""

import json
import re
from collections.abc import Iterator
from typing import Any

_PROCESS = r"\((?:[^()]{1,80} )?pid=\d{1,10}(?:, ip=[^()\s]{1,64})?\) ?"
_LEVEL = r"(?:DEBUG|INFO|WARNING|ERROR|CRITICAL)"
_TIME = r"\d\d-\d\d \d\d:\d\d:\d\d(?:[.,]\d{1,9})?"

RECORD_START = re.compile(rf"{_PROCESS}|{_LEVEL}(?: {_TIME} |: )")
HEADER = re.compile(rf"(?:{_PROCESS}){{0,8}}+{_LEVEL} ({_TIME})")
_PROCESSES = re.compile(rf"(?:{_PROCESS}){{0,8}}+")
_ASCTIME = re.compile(rf"(?:\d{{4}}-)?({_TIME})")
_BAR = re.compile(  # with no quote before it: a quoted bar is somebody's prompt
    rf"(?:{_PROCESS}){{0,8}}+(?!{_LEVEL}[ :])[^'\"|]{{0,200}}?\d(?:% ?\||% Completed|it \[)"
)
_BAR_END = re.compile(rf"(?:it/s|s/it|B/s)[^\[\]]{{0,80}}+\] *|(?={RECORD_START.pattern})")


def unglued(text: str) -> Iterator[str]:
    """An unfinished progress bar has no line ending, so the next line is printed onto it."""
    start = 0
    while (bar := _BAR.match(text, start)) and (end := _BAR_END.search(text, bar.end())):
        yield text[start : end.end()]
        start = end.end()
    yield text[start:]


def json_object(text: str) -> dict[str, Any] | None:
    if not text.startswith("{"):
        return None
    try:
        return dict(json.loads(text))
    except (ValueError, RecursionError):
        return None


def json_record(text: str) -> tuple[str, dict[str, Any]] | None:
    """The process prefixes and the fields, if the line is a record in JSON."""
    prefixes = match[0] if (match := _PROCESSES.match(text)) else ""
    fields = json_object(text[len(prefixes) :])
    return (prefixes, fields) if fields else None


def time_of(fields: dict[str, Any]) -> str | None:
    """As a header would show it, since it comes from the same clock."""
    match = _ASCTIME.match(str(fields.get("asctime")))
    return match[1] if match else None


def line_by_line(fields: dict[str, Any], longest: int) -> Iterator[str]:
    """A long record as one for each of its lines: cut short, it would no longer be JSON."""
    keys = ("asctime", "levelname", "process", "processName")
    kept = {key: fields[key] for key in keys if len(str(fields.get(key, " " * 80))) < 80}
    for line in f"{fields['message']}\n{fields.get('exc_info') or ''}".rstrip("\n").split("\n"):
        while len(record := json.dumps({**kept, "message": line})) > longest and line:
            line = line[: len(line) // 2]
        yield record
