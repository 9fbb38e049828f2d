"""Remove what other programs have added to a log line, and read the time that they give it.

An envelope is the prefix or JSON object that Docker, Kubernetes or the journal puts around a line.
Terminals, forums and word processors also change the text itself.
"""

import html
import json
import re
from collections.abc import Iterator
from datetime import date, datetime
from functools import lru_cache
from typing import Any, NamedTuple

from vllm_supervisor.vllm.lines import LEVEL, PROCESS, TIME

_DAY = 86400
_LEAP_YEAR = 2000
_LEAP_DAY = 60  # of the year
_MAX_ORIGINS = 1024
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")


class Stamp(NamedTuple):
    """A reading of some clock. Only readings of the same clock can be compared."""

    clock: str
    seconds: float | None  # None if the date is impossible
    day_of_year: int | None = None  # if the year is not shown; `seconds` is then since midnight


def dated(text: str, zone: str = "local") -> Stamp:
    """Parse an ISO 8601 time. If it has no offset, each zone name counts as a separate clock."""
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        return Stamp(zone, None)
    if moment.tzinfo:
        return Stamp("UTC", moment.timestamp())
    return Stamp(zone, (moment - datetime(1970, 1, 1)).total_seconds())


@lru_cache(maxsize=64)
def undated(text: str, clock: str = "header") -> Stamp:
    """Parse a time without a year, such as `12-31 23:59:00`, with or without a fraction."""
    try:
        at = datetime.fromisoformat(f"{_LEAP_YEAR}-{text}")
    except ValueError:
        return Stamp(clock, None)
    seconds = at.hour * 3600 + at.minute * 60 + at.second + at.microsecond / 1e6
    return Stamp(clock, seconds, at.toordinal() - date(_LEAP_YEAR - 1, 12, 31).toordinal())


@lru_cache(maxsize=64)
def syslog(month: str, day: str, time: str) -> Stamp | None:
    """Parse a syslog time. A month in another language gives None, so vLLM's header is used."""
    if month.lower() not in _MONTHS:
        return None
    return undated(f"{_MONTHS.index(month.lower()) + 1:02}-{day:0>2} {time}", "syslog")


class _Calendar:
    """Counts days without knowing the year: each date is the one nearest to the last."""

    def __init__(self, day_of_year: int) -> None:
        self._day_of_year = self._days = day_of_year
        self._is_leap_year = day_of_year == _LEAP_DAY

    def days_at(self, day_of_year: int) -> int:
        if day_of_year != self._day_of_year:
            self._is_leap_year |= day_of_year == _LEAP_DAY
            step = (day_of_year - self._day_of_year + 183) % 366 - 183
            first, last = sorted((self._day_of_year, self._day_of_year + step))
            if not self._is_leap_year and any(first < _LEAP_DAY + n < last for n in (0, 366)):
                step -= 1 if step > 0 else -1
            if first < 1 or last > 366:
                self._is_leap_year = day_of_year == _LEAP_DAY
            self._day_of_year, self._days = day_of_year, self._days + step
        return self._days


class Timeline:
    """Keeps one time scale for each origin. If its clock changes, time goes on without a jump."""

    def __init__(self) -> None:
        self._calendars: dict[str, _Calendar] = {}
        self._latest: dict[str | None, tuple[str, float, float]] = {}  # clock, shift, time
        self._last_input: tuple[Stamp, str | None] | None = None
        self._last_result: float | None = None

    def place(self, stamp: Stamp, origin: str | None) -> float | None:
        if (stamp, origin) != self._last_input:  # a busy log has many lines a second
            self._last_input, self._last_result = (stamp, origin), self._place(stamp, origin)
        return self._last_result

    def _place(self, stamp: Stamp, origin: str | None) -> float | None:
        clock, seconds, day_of_year = stamp
        if seconds is None:
            return None
        if day_of_year is not None:
            if clock not in self._calendars:
                self._calendars[clock] = _Calendar(day_of_year)
            seconds += self._calendars[clock].days_at(day_of_year) * _DAY
        last_clock, shift, last = self._latest.pop(origin, (clock, 0.0, seconds))
        if clock != last_clock:
            shift = last - seconds
        self._latest[origin] = clock, shift, seconds + shift
        if len(self._latest) > _MAX_ORIGINS:
            del self._latest[next(iter(self._latest))]
        return seconds + shift


# What terminals, forums and word processors leave in a line.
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

# vLLM's own records and progress bars.
RECORD_START = re.compile(rf"{PROCESS}|{LEVEL}(?: {TIME} |: )")
HEADER = re.compile(rf"(?:{PROCESS}){{0,8}}+{LEVEL} {TIME}")
_BAR = re.compile(  # a bar after a quotation mark is part of somebody's prompt
    rf"(?:{PROCESS}){{0,8}}+(?!{LEVEL}[ :])[^'\"|]{{0,200}}?\d(?:% ?\||% Completed|it \[)"
)
_BAR_END = re.compile(rf"(?:it/s|s/it|B/s)[^\[\]]{{0,80}}+\] *|(?={RECORD_START.pattern})")

_MAX_PREFIXES = 1024
_LONGEST_ORIGIN = 320

# The parts of envelopes.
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

# Every envelope begins like this, after any margin. For most lines, one match rules them all out.
MAY_BE_WRAPPED = re.compile(
    r"[ \t]*+(?:[\d\[<{\x1e>&]|[a-z0-9]++-"
    r"|(?!INFO |DEBUG |WARNING |ERROR )[\w.@-]++ ++(?:[|\d]|exited))"
)


def without_invisibles(text: str) -> str:
    """Remove escape sequences and unusual spaces, which would hide an envelope."""
    if "\x1b" in text:
        text = _ESCAPE.sub("", text)
    if _PASTED_ESCAPE_HINT.search(text):
        text = _PASTED_ESCAPE.sub("", text)
    if not text.isascii():
        text = _ZERO_WIDTH.sub("", _ODD_SPACE.sub(" ", text))
    return text.replace("&nbsp;", " ") if "&" in text else text


def repaired(text: str) -> str:
    """Undo the changes of forums and word processors, such as curly quotes and entities.

    Do not use it on valid JSON, where a straightened quote would end a string.
    """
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


def split_after_bars(text: str) -> Iterator[str]:
    """Split off progress bars, which have no line ending and so run into the next line."""
    start = 0
    while (bar := _BAR.match(text, start)) and (end := _BAR_END.search(text, bar.end())):
        yield text[start : end.end()]
        start = end.end()
    yield text[start:]


def json_object(text: str) -> dict[str, Any]:
    """Return the fields of a JSON object, or none if the text is something else."""
    if not text.startswith("{"):
        return {}
    try:
        return dict(json.loads(text))
    except (ValueError, RecursionError):
        return {}


def split_json_record(fields: dict[str, Any], longest: int) -> Iterator[str]:
    """Yield one record for each line of a long one, which would not be JSON if cut short."""
    keys = ("asctime", "levelname", "process", "processName")
    kept = {key: fields[key] for key in keys if len(str(fields.get(key, " " * 80))) < 80}
    for line in f"{fields['message']}\n{fields.get('exc_info') or ''}".rstrip("\n").split("\n"):
        while len(record := json.dumps({**kept, "message": line})) > longest and line:
            line = line[: len(line) // 2]
        yield record


class Unwrapped(NamedTuple):
    """The contents of one envelope, and what was written on it."""

    text: str
    stamp: Stamp | None = None
    origin: str | None = None
    stream: str | None = None  # only where a line can be spread over several records
    is_partial: bool = False
    indent: int = 0  # of the further lines of the same message


class Envelopes:
    """Opens one envelope at a time.

    Some prefixes look like ordinary text. They count only after a vLLM record has followed them.
    """

    def __init__(self) -> None:
        self._confirmed: set[str] = set()

    def open(self, text: str) -> Unwrapped | None:
        if not MAY_BE_WRAPPED.match(text):
            return None
        first = text[0]
        if first in ("{", "\x1e"):
            return _json(text.removeprefix("\x1e"))
        if first in ("[", "<"):
            pod = _KUBECTL.match(text)
            return Unwrapped(text[pod.end() :], origin=pod[1]) if pod else _dmesg(text)
        if first == " ":
            return self._srun(text)
        if first.isdigit():
            opened = self._iso(text) or _syslog(text) or self._desktop(text) or self._srun(text)
            return opened or self._compose(text)
        return self._compose(text) or _syslog(text) or self._stern(text)

    def _is_confirmed(self, prefix: str, rest: str, anyway: bool = False) -> bool:
        if prefix in self._confirmed:
            return True
        if not (anyway or RECORD_START.match(rest) or _ISO.match(rest)):
            return False
        if len(self._confirmed) >= _MAX_PREFIXES:
            self._confirmed.clear()
        self._confirmed.add(prefix)
        return True

    def _iso(self, text: str) -> Unwrapped | None:
        if not (match := _ISO.match(text)):
            return None
        stamp, fraction, rest = dated(match[1]), match[2] or "", text[match.end() :]
        if cri := _CRI.match(rest):
            return Unwrapped(rest[cri.end() :], stamp, stream=cri[1], is_partial=cri[2] == "P")
        if fraction.startswith(","):  # dmesg --time-format iso
            return Unwrapped(rest, stamp, "kernel")
        if len(fraction) in (0, 7) and match[3] != "Z" and (tagged := _tagged(text, match, stamp)):
            return tagged  # container tools write nanoseconds or "Z"; the journal does neither
        details = _DETAILS.match(rest)
        if details and self._is_confirmed(f"details {details[0]}", rest[details.end() :]):
            rest = rest[details.end() :]
        return Unwrapped(rest, stamp)

    def _compose(self, text: str) -> Unwrapped | None:
        if not (match := _COMPOSE.match(text)):
            exited = _COMPOSE_EXIT.match(text)
            return Unwrapped(text, origin=exited[1]) if exited else None
        name, node, rest = match[1], match[2], text[match.end() :]
        if node:  # Swarm's SERVICE.SLOT.TASK@NODE; each restart is a new task
            return Unwrapped(rest, origin=name.rsplit(".", 1)[0])
        if name in self._confirmed or self._is_confirmed(name, rest, _is_service(name, rest)):
            return Unwrapped(rest, origin=name)
        return None

    def _stern(self, text: str) -> Unwrapped | None:
        if not (match := _STERN.match(text)):
            return None
        origin, rest = f"{match[1]}/{match[2]}", text[match.end() :]
        return Unwrapped(rest, origin=origin) if self._is_confirmed(origin, rest) else None

    def _desktop(self, text: str) -> Unwrapped | None:
        match = _DESKTOP.match(text)
        if match and self._is_confirmed("Docker Desktop", rest := text[match.end() :]):
            return Unwrapped(rest, dated(match[1]))
        return None

    def _srun(self, text: str) -> Unwrapped | None:
        match = _SRUN.match(text)
        if match and self._is_confirmed("srun --label", rest := text[match.end() :]):
            return Unwrapped(rest)
        return None


def _is_service(name: str, rest: str) -> bool:
    """Tell whether `name | rest` looks like a line from Compose, and not like a row of a table."""
    in_sentence = (name.islower() or "-" in name) and _SENTENCE.match(rest)
    return bool(_REPLICA.search(name) or in_sentence) and not _TABLE_CELL.match(rest)


def _tagged(text: str, time: re.Match[str], stamp: Stamp | None) -> Unwrapped | None:
    """Parse the `HOST IDENTIFIER[PID]: ` that follows the time in the journal and in syslog."""
    if not (tag := _TAG.match(text, time.end())):
        return None
    has_host = tag.start(1) > tag.start()
    if not (has_host or tag[2] or tag[1] == "kernel"):
        return None
    origin = "systemd" if tag[1] == "init.scope" else tag[1]  # as `-o with-unit` calls it
    return Unwrapped(text[tag.end() :], stamp, origin, indent=tag.end())


def _syslog(text: str) -> Unwrapped | None:
    """Parse a line of syslog, or of the journal's short, short-unix or short-full form."""
    if match := _SYSLOG.match(text):
        return _tagged(text, match, syslog(*match.groups()))
    if match := _UNIX.match(text):
        return _tagged(text, match, Stamp("UTC", float(match[1])))
    match = _FULL.match(text)
    return _tagged(text, match, dated(match[1], zone=match[2])) if match else None


def _dmesg(text: str) -> Unwrapped | None:
    """Parse a line of dmesg, or of the journal's short-monotonic form, which starts alike."""
    if match := _DMESG_DATE.match(text):
        return Unwrapped(text[match.end() :], syslog(*match.groups()), "kernel")
    if not (match := _UPTIME.match(text)):
        return None
    stamp = Stamp("uptime", float(match[1]))
    tagged = _tagged(text, match, stamp)
    if tagged and text[: tagged.indent].rstrip().endswith(("]:", " kernel:")):
        return tagged
    return Unwrapped(text[match.end() :], stamp, "kernel")


def _json(text: str) -> Unwrapped | None:
    fields = json_object(text) or json_object(repaired(text))
    if isinstance(fields.get("log"), str):
        return _container_record(fields)
    return _journal_record(fields) if "MESSAGE" in fields else None


def _container_record(fields: dict[str, Any]) -> Unwrapped:
    """Parse Docker's json-file format, or fluent-bit's, which drops a whole line's newline."""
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
    return Unwrapped(text.removesuffix("\n"), stamp, origin, stream or "", is_partial)


def _journal_record(fields: dict[str, Any]) -> Unwrapped:
    message = fields["MESSAGE"] or ""  # null if it is long and `--all` was not given
    if isinstance(message, list):  # bytes, if any of them is not printable
        try:
            message = bytes(message).decode(errors="replace")
        except (TypeError, ValueError):
            message = "\n".join(part for part in message if isinstance(part, str))
    return Unwrapped(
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
