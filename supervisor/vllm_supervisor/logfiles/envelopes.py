"""What Docker, Kubernetes, the journal and their like put around a program's line.

Undoes what terminals, forums and word processors do to a line.

Just enough of vLLM's own format to tell where one of its records starts, and when.
"""

import html
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from vllm_supervisor.logfiles.times import Stamp, dated, syslog
from vllm_supervisor.vllm.lines import LEVEL, PROCESS, TIME

_ESCAPE = re.compile(
    r"\x1b(?:\[[0-?]*+[ -/]*+[@-~]|\][^\x07\x1b\r]*+(?:\x07|\x1b\\)|\([B0]|[78=>M])"
)
_PASTED_ESCAPE = re.compile(
    r"(?:\^\[|\\\\?(?:x1[bB]|033|u001[bB]|e)|#033|␛|�|←|<0x1b>|ESC)\[[0-9;?]{0,32}+[mAKJGhl]"
    r"|\[\d[0-9;]{0,32}+m(?!\])"  # "[5m]" is a duration
)
_PASTED_ESCAPE_HINT = re.compile(r"\[[0-9;?]{0,32}+(?:[mAKJG]|(?<=\d)[hl])")
_ODD_SPACE = re.compile("[\xa0\u2007\u202f]")
_ZERO_WIDTH = re.compile("[\u200b-\u200f\u2060]")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_CURLY_SINGLE = re.compile("[\u2018\u2019]")
_CURLY_DOUBLE = re.compile("[\u201c-\u201e]")
_ENTITY = re.compile(r"&(?:quot|apos|lt|gt|amp|#39|#34|#x27);")
_MARKDOWN_ESCAPE = re.compile(r"(?<!\\)\\([_*\[\]<>])")
_MARKDOWN_HINT = re.compile(r"(?<!\\)\\_|:\d\d \\\[")  # a regular expression has neither
_FENCE = re.compile(r"(?:```+|~~~(?=[a-z]))[\w-]*")  # a row of "~" may underline a traceback


def without_invisibles(text: str) -> str:
    """What would hide an envelope: escape sequences and unusual spaces."""
    if "\x1b" in text:
        text = _ESCAPE.sub("", text)
    if _PASTED_ESCAPE_HINT.search(text):
        text = _PASTED_ESCAPE.sub("", text)
    if not text.isascii():
        text = _ZERO_WIDTH.sub("", _ODD_SPACE.sub(" ", text))
    return text.replace("&nbsp;", " ") if "&" in text else text


def repaired(text: str) -> str:
    """As it was printed. Not for valid JSON, whose strings a straightened quote would end."""
    if not text.isprintable():
        text = _CONTROL.sub("", text)
    if not text.isascii():
        text = _CURLY_DOUBLE.sub('"', _CURLY_SINGLE.sub("'", text))
    if "&" in text:
        text = _ENTITY.sub(lambda entity: html.unescape(entity[0]), text)
    if "\\" in text and _MARKDOWN_HINT.search(text):
        text = _MARKDOWN_ESCAPE.sub(r"\1", text)
    if "`" in text or "~" in text:
        text = "" if _FENCE.fullmatch(text.strip()) else text.removeprefix("```")
    return text.removesuffix("^M").removesuffix("#015")  # a "\r", after `cat -v` or rsyslog


RECORD_START = re.compile(rf"{PROCESS}|{LEVEL}(?: {TIME} |: )")
HEADER = re.compile(rf"(?:{PROCESS}){{0,8}}+{LEVEL} {TIME}")
_PROCESSES = re.compile(rf"(?:{PROCESS}){{0,8}}+")
_ASCTIME = re.compile(TIME)
_BAR = re.compile(  # with no quote before it: a quoted bar is somebody's prompt
    rf"(?:{PROCESS}){{0,8}}+(?!{LEVEL}[ :])[^'\"|]{{0,200}}?\d(?:% ?\||% Completed|it \[)"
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
    return match["time"] if match else None


def line_by_line(fields: dict[str, Any], longest: int) -> Iterator[str]:
    """A long record as one for each of its lines: cut short, it would no longer be JSON."""
    keys = ("asctime", "levelname", "process", "processName")
    kept = {key: fields[key] for key in keys if len(str(fields.get(key, " " * 80))) < 80}
    for line in f"{fields['message']}\n{fields.get('exc_info') or ''}".rstrip("\n").split("\n"):
        while len(record := json.dumps({**kept, "message": line})) > longest and line:
            line = line[: len(line) // 2]
        yield record


_MOST_REMEMBERED = 1024
_LONGEST_ORIGIN = 320

_DATE = r"\d{4}-\d\d-\d\d"
_CLOCK = r"\d\d:\d\d:\d\d(?:\.\d{1,9})?"
_NAME = r"[A-Za-z0-9][\w.-]{0,252}+"
_SPACE = r"(?: |$)"

_ISO = re.compile(rf"({_DATE}T\d\d:\d\d:\d\d([.,]\d{{1,9}})?(Z|[+-]\d\d:?\d\d)?){_SPACE}")
_CRI = re.compile(rf"(stdout|stderr) ([FP]){_SPACE}")
_SYSLOG = re.compile(rf"([^\W\d]{{3,5}}\.?) {{1,2}}(\d\d?) ({_CLOCK}) ")
_FULL = re.compile(rf"[^\W\d]{{2,3}} ({_DATE} {_CLOCK}) ([\w+-]{{1,6}}) ")
_UNIX = re.compile(r"(\d{10}\.\d{6}) ")
_UPTIME = re.compile(r"(?:<\d>)?\[ {0,8}(\d{1,10}\.\d{6})(?: [ <\d.*>]{1,24})?\] ")
_DMESG_DATE = re.compile(rf"\[\w{{3}} (\w{{3}}) {{1,2}}(\d\d?) ({_CLOCK}) \d{{4}}\] ")
_TAG = re.compile(rf"(?:{_NAME} )?([\w(/][\w.@/()\\:-]{{0,252}}?)(\[\d{{1,10}}\])?:{_SPACE}")
_KUBECTL = re.compile(rf"\[pod/({_NAME}/{_NAME})\]{_SPACE}")
_STERN = re.compile(rf"([a-z][a-z0-9-]{{0,252}}-(?:[a-z0-9]{{5}}|\d+)) ([a-z0-9-]{{1,63}}){_SPACE}")
_COMPOSE = re.compile(rf"({_NAME})(@{_NAME})? ++\|{_SPACE}")
_COMPOSE_EXIT = re.compile(rf"({_NAME}) exited with code \d")
_REPLICA = re.compile(r"[-_]\d+$")
_TABLE_CELL = re.compile(r" *+(?:\S++ ++){1,2}\|")
_SENTENCE = re.compile(r" *+(?:\S++ ++){2}\S")
_DESKTOP = re.compile(rf"({_DATE} {_CLOCK})(?: \|)?{_SPACE}")
_DETAILS = re.compile(r"(?:[\w.%/-]{1,128}=[^\s,]{0,256},?){0,32}+ ")
_SRUN = re.compile(rf" {{0,4}}\d{{1,5}}:{_SPACE}")
_DOCKER_FIELDS = {"log", "stream", "time", "attrs"}

# How every envelope begins, give or take a margin: one look rules them all out for most lines.
MAY_BE_WRAPPED = re.compile(
    r"[ \t]*+(?:[\d\[<{\x1e>&]|[a-z0-9]++-"
    r"|(?!INFO |DEBUG |WARNING |ERROR )[\w.@-]++ ++(?:[|\d]|exited))"
)


class Opened(NamedTuple):
    """The contents of one envelope, and what was written on it."""

    text: str
    stamp: Stamp | None = None
    origin: str | None = None
    stream: str | None = None  # only where a line can be spread over several records
    is_partial: bool = False
    indent: int = 0  # of the further lines of the same message


class Envelopes:
    """Opens one envelope at a time.

    Some prefixes look like ordinary text. Those count once a record of vLLM's has followed them.
    """

    def __init__(self) -> None:
        self._proven: set[str] = set()

    def open(self, text: str) -> Opened | None:
        if not MAY_BE_WRAPPED.match(text):
            return None
        first = text[0]
        if first in ("{", "\x1e"):
            return _json(text.removeprefix("\x1e"))
        if first in ("[", "<"):
            return _kubectl(text) or _dmesg(text)
        if first == " ":
            return self._srun(text)
        if first.isdigit():
            opened = self._iso(text) or _unix(text) or self._desktop(text) or self._srun(text)
            return opened or self._compose(text)
        return self._compose(text) or _syslog(text) or self._stern(text)

    def _is_proven(self, prefix: str, rest: str, *, anyway: bool = False) -> bool:
        if prefix in self._proven:
            return True
        if not (anyway or RECORD_START.match(rest) or _ISO.match(rest)):
            return False
        if len(self._proven) >= _MOST_REMEMBERED:
            self._proven.clear()
        self._proven.add(prefix)
        return True

    def _iso(self, text: str) -> Opened | None:
        if not (match := _ISO.match(text)):
            return None
        stamp, fraction, rest = dated(match[1]), match[2] or "", text[match.end() :]
        if cri := _CRI.match(rest):
            return Opened(rest[cri.end() :], stamp, stream=cri[1], is_partial=cri[2] == "P")
        if fraction.startswith(","):  # dmesg --time-format iso
            return Opened(rest, stamp, "kernel")
        if len(fraction) in (0, 7) and match[3] != "Z" and (tagged := _tagged(text, match, stamp)):
            return tagged  # container tools write nanoseconds or "Z"; the journal does neither
        details = _DETAILS.match(rest)
        if details and self._is_proven(f"details {details[0]}", rest[details.end() :]):
            rest = rest[details.end() :]
        return Opened(rest, stamp)

    def _compose(self, text: str) -> Opened | None:
        if not (match := _COMPOSE.match(text)):
            exited = _COMPOSE_EXIT.match(text)
            return Opened(text, origin=exited[1]) if exited else None
        name, node, rest = match[1], match[2], text[match.end() :]
        if node:  # Swarm's SERVICE.SLOT.TASK@NODE; each restart is a new task
            return Opened(rest, origin=name.rsplit(".", 1)[0])
        is_likely = (
            name not in self._proven
            and bool(
                _REPLICA.search(name) or ((name.islower() or "-" in name) and _SENTENCE.match(rest))
            )
            and not _TABLE_CELL.match(rest)
        )
        return Opened(rest, origin=name) if self._is_proven(name, rest, anyway=is_likely) else None

    def _stern(self, text: str) -> Opened | None:
        if not (match := _STERN.match(text)):
            return None
        origin, rest = f"{match[1]}/{match[2]}", text[match.end() :]
        return Opened(rest, origin=origin) if self._is_proven(origin, rest) else None

    def _desktop(self, text: str) -> Opened | None:
        match = _DESKTOP.match(text)
        if match and self._is_proven("Docker Desktop", rest := text[match.end() :]):
            return Opened(rest, dated(match[1]))
        return None

    def _srun(self, text: str) -> Opened | None:
        match = _SRUN.match(text)
        if match and self._is_proven("srun --label", rest := text[match.end() :]):
            return Opened(rest)
        return None


def _kubectl(text: str) -> Opened | None:
    match = _KUBECTL.match(text)
    return Opened(text[match.end() :], origin=match[1]) if match else None


def _tagged(text: str, time: re.Match[str], stamp: Stamp | None) -> Opened | None:
    """The `HOST IDENTIFIER[PID]: ` that follows the time in the journal and in syslog."""
    if not (tag := _TAG.match(text, time.end())):
        return None
    has_host = tag.start(1) > tag.start()
    if not (has_host or tag[2] or tag[1] == "kernel"):
        return None
    origin = "systemd" if tag[1] == "init.scope" else tag[1]  # as `-o with-unit` calls it
    return Opened(text[tag.end() :], stamp, origin, indent=tag.end())


def _syslog(text: str) -> Opened | None:
    if match := _SYSLOG.match(text):
        return _tagged(text, match, syslog(*match.groups()))
    match = _FULL.match(text)
    return _tagged(text, match, dated(match[1], zone=match[2])) if match else None


def _unix(text: str) -> Opened | None:
    match = _UNIX.match(text)
    return _tagged(text, match, Stamp("UTC", float(match[1]))) if match else None


def _dmesg(text: str) -> Opened | None:
    """Also the journal's short-monotonic, which starts the same way."""
    if match := _DMESG_DATE.match(text):
        return Opened(text[match.end() :], syslog(*match.groups()), "kernel")
    if not (match := _UPTIME.match(text)):
        return None
    stamp = Stamp("uptime", float(match[1]))
    tagged = _tagged(text, match, stamp)
    if tagged and text[: tagged.indent].rstrip().endswith(("]:", " kernel:")):
        return tagged
    return Opened(text[match.end() :], stamp, "kernel")


def _json(text: str) -> Opened | None:
    fields = json_object(text) or json_object(repaired(text)) or {}
    if isinstance(fields.get("log"), str):
        return _container_record(fields)
    return _journal_record(fields) if "MESSAGE" in fields else None


def _container_record(fields: dict[str, Any]) -> Opened:
    """Docker's json-file, or fluent-bit's, which drops the newline of a whole line."""
    text, time = fields["log"], _first_text(fields, "time", "@timestamp", "date")
    stamp = dated(time) if time else _since_epoch(fields.get("date"), per_second=1)
    origin = (_first_text(fields, "container_name") or "").lstrip("/") or None
    if isinstance(pod := fields.get("kubernetes"), dict):
        names = (_first_text(pod, "pod_name"), _first_text(pod, "container_name"))
        origin = "/".join(filter(None, names)) or origin
    stream = _first_text(fields, "stream")
    is_partial = _first_text(fields, "_p", "logtag") == "P" or (
        fields.keys() <= _DOCKER_FIELDS and stream is not None and not text.endswith("\n")
    )
    return Opened(text.removesuffix("\n"), stamp, origin, stream or "", is_partial)


def _journal_record(fields: dict[str, Any]) -> Opened:
    message = fields["MESSAGE"] or ""  # null if it is long and `--all` was not given
    if isinstance(message, list):  # bytes, if any of them is not printable
        try:
            message = bytes(message).decode(errors="replace")
        except (TypeError, ValueError):
            message = "\n".join(part for part in message if isinstance(part, str))
    return Opened(
        str(message),
        _since_epoch(fields.get("__REALTIME_TIMESTAMP"), per_second=1_000_000),
        _first_text(fields, "CONTAINER_NAME", "SYSLOG_IDENTIFIER", "_COMM", "_SYSTEMD_UNIT"),
        stream="",
        is_partial=fields.get("CONTAINER_PARTIAL_MESSAGE") == "true",
    )


def _first_text(fields: dict[str, Any], *keys: str) -> str | None:
    for key in keys:
        if isinstance(value := fields.get(key), str) and value:
            return repaired(value[:_LONGEST_ORIGIN])
    return None


def _since_epoch(value: object, per_second: int) -> Stamp | None:
    if not re.fullmatch(r"\d{1,18}(?:\.\d+)?", digits := str(value)):
        return None
    return Stamp("UTC", float(digits) / per_second)
