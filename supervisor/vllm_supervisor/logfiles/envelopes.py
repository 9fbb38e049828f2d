"""Take a log line out of its envelope.

An envelope is the prefix or JSON object that Docker, Kubernetes, the journal or a log store puts
around a line.
"""

import re
from typing import Any, NamedTuple

from vllm_supervisor.logfiles.fields import (
    LABELS,
    LONGEST_ORIGIN,
    flattened,
    labels_in,
    origin_of,
    record_of,
)
from vllm_supervisor.logfiles.text import RECORD_START, json_object, repaired
from vllm_supervisor.logfiles.times import Stamp, dated, exported, since_epoch, syslog

_MAX_PREFIXES = 1024
_MAX_PADDINGS = 64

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
_GRAFANA = re.compile(rf"(?:(\d{{13}})\t)?({_DATE}[T ]{_CLOCK}(?:Z|[+-]\d\d:?\d\d)?)(?:\t|$)")
_GRAFANA_EPOCH = re.compile(r"(\d{13})\t")
_LOKI_LABELS = re.compile(rf"({LABELS})( ++|$)")
_AWS_TIME = re.compile(r"(?::\d\d|000)\+00:00 $")  # `aws logs tail` has milliseconds, in UTC
_AWS_STREAM = re.compile(rf"(\w[\w./#$@\[\]-]{{0,511}}+)(?! *\|){_SPACE}")
_AWS_MESSAGE = re.compile(rf'{RECORD_START.pattern}|\{{"|Traceback \(')
_AWS_STREAM_NAME = re.compile(r"[\w-]+/[\w-]+/[0-9a-f]{32}|i-[0-9a-f]{17}|[0-9a-f]{64}|.*\.log")
_DOCKER_FIELDS = {"log", "stream", "time", "attrs"}
_CLOUDWATCH_FIELDS = {"ingestionTime", "logStreamName"}

# Every envelope begins like this, after any margin. For most lines, one match rules them all out.
MAY_BE_WRAPPED = re.compile(
    r"[ \t]*+(?:[\d\[<{\x1e>&]|[a-z0-9]++-"
    r"|(?!INFO |DEBUG |WARNING |ERROR )[\w.@-]++ ++(?:[|\d]|exited))"
)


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
        self._padding: dict[str, int] = {}  # the spaces that logcli puts after each set of labels

    def open(self, text: str) -> Unwrapped | None:
        if not MAY_BE_WRAPPED.match(text):
            return None
        first = text[0]
        if first in ("{", "\x1e"):
            return self._json(text.removeprefix("\x1e"))
        if first in ("[", "<"):
            pod = _KUBECTL.match(text)
            return Unwrapped(text[pod.end() :], origin=pod[1]) if pod else _dmesg(text)
        if first == " ":
            return self._srun(text)
        if first.isdigit():
            if "\t" in text and (opened := _grafana(text)):
                return opened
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
        if labels := _LOKI_LABELS.match(rest):
            return self._logcli(labels, stamp)
        # Container tools write nanoseconds or "Z". The journal and `aws logs tail` do neither.
        if len(fraction) in (0, 7) and match[3] != "Z":
            if _AWS_TIME.search(match[0]) and (event := self._aws_event(rest, stamp)):
                return event
            # Where records follow the time directly, "Loading weights: " is no host and tag.
            is_bare = self._is_confirmed("time alone", rest)
            tagged = _tagged(text, match, stamp)
            if tagged and (not is_bare or _is_surely_tagged(text, tagged)):
                return tagged
        details = _DETAILS.match(rest)
        if details and self._is_confirmed(f"details {details[0]}", rest[details.end() :]):
            rest = rest[details.end() :]
        return Unwrapped(rest, stamp)

    def _logcli(self, labels: re.Match[str], stamp: Stamp) -> Unwrapped:
        """Tell the padding from the line's own indent, by the least that these labels have had."""
        padding, rest = len(labels[2]), labels.string[labels.end() :]
        if rest and not RECORD_START.match(rest):
            indent = 2 if rest.startswith('File "') and padding > 2 else 0
            padding = min(self._padding.get(labels[1], padding), padding - indent)
        if len(self._padding) >= _MAX_PADDINGS:
            self._padding.clear()
        if rest:
            self._padding[labels[1]] = padding
        return Unwrapped(labels[2][padding:] + rest, stamp, origin_of(labels_in(labels[1])))

    def _aws_event(self, text: str, stamp: Stamp) -> Unwrapped | None:
        if not (match := _AWS_STREAM.match(text)):
            return None
        name, rest = match[1], text[match.end() :]
        is_likely = _AWS_MESSAGE.match(rest) or _AWS_STREAM_NAME.fullmatch(name)
        if self._is_confirmed(f"stream {name}", rest, bool(is_likely)):
            return Unwrapped(rest, stamp, origin_of({"logstream": name}))
        return None

    def _json(self, text: str) -> Unwrapped | None:
        fields = json_object(text) or json_object(repaired(text))
        if isinstance(fields.get("log"), str):
            return _container_record(fields)
        if "MESSAGE" in fields:
            return _journal_record(fields)
        if "levelname" in fields or not (record := record_of(flattened(fields))):
            return None
        # A server that logs in JSON has a "message" too, but with no header in it.
        is_export = "message" not in fields or not _CLOUDWATCH_FIELDS.isdisjoint(fields)
        if not self._is_confirmed(f"keys {hash(tuple(fields))}", record.text, is_export):
            return None
        return Unwrapped(record.text, exported(record.time), record.origin, stream="")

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


def _is_surely_tagged(text: str, tagged: Unwrapped) -> bool:
    return text[: tagged.indent].rstrip().endswith(("]:", " kernel:"))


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
    if tagged and _is_surely_tagged(text, tagged):
        return tagged
    return Unwrapped(text[match.end() :], stamp, "kernel")


def _grafana(text: str) -> Unwrapped | None:
    if match := _GRAFANA.match(text):
        stamp = since_epoch(match[1], per_second=1000) or dated(match[2])
        return Unwrapped(text[match.end() :], stamp)
    match = _GRAFANA_EPOCH.match(text)
    return Unwrapped(text[match.end() :], since_epoch(match[1], per_second=1000)) if match else None


def _container_record(fields: dict[str, Any]) -> Unwrapped:
    """Parse Docker's json-file format, or fluent-bit's, which drops a whole line's newline."""
    text, time = fields["log"], _first_text(fields, "time", "@timestamp", "date")
    stamp = dated(time) if time else since_epoch(fields.get("date"), per_second=1)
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
        since_epoch(fields.get("__REALTIME_TIMESTAMP"), per_second=1_000_000),
        _first_text(fields, "CONTAINER_NAME", "SYSLOG_IDENTIFIER", "_COMM", "_SYSTEMD_UNIT"),
        stream="",
        is_partial=fields.get("CONTAINER_PARTIAL_MESSAGE") == "true",
    )


def _first_text(fields: dict[str, Any], *keys: str) -> str | None:
    for key in keys:
        if isinstance(value := fields.get(key), str) and value:
            return repaired(value[:LONGEST_ORIGIN])
    return None
