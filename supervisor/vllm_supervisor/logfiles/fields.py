"""Find the message, the time and the origin among the fields of an exported record.

Loki, Grafana, CloudWatch and Google Cloud each use the same names in all of their formats.
"""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from vllm_supervisor.logfiles.text import json_object, repaired
from vllm_supervisor.logfiles.times import nanoseconds
from vllm_supervisor.model.states import LOGGER_NAME

LARGEST_RECORD = 1 << 21  # characters
LONGEST_ORIGIN = 320
_LABEL = r'([\w.]++)="((?:[^"\\]|\\.)*+)"'
LABELS = r'\{(?:[\w.]++="(?:[^"\\]|\\.)*+"(?:, ?)?)*+\}'  # as Loki prints them
_MAX_DEPTH = 4

# Names are in lower case, without "@", and with dots between levels. The best one comes first.
MESSAGES = (
    "textpayload",
    "jsonpayload.message",
    "jsonpayload.log",
    "jsonpayload.msg",
    "line",
    "message",
    "message.log",  # Logs Insights parses a message that is JSON
    "message.message",
    "log",
    "body",
)
_TIMES = ("tsns", "timestamp", "time", "date", "ts")
# Labels count at any level.
_PODS = ("pod", "pod_name", "k8s_pod_name", "kubernetes_pod_name")
_CONTAINERS = ("container", "container_name", "k8s_container_name", "kubernetes_container_name")
_STREAMS = ("logstreamname", "logstream")
_PROGRAMS = ("compose_service", "syslog_identifier", "unit", "filename", "app", "service_name")
_HOSTS = ("host", "hostname", "instance", "instance_id", "instanceid")
# What differs among the files or streams of one program.
_PART_OF_OUTPUT = re.compile(r"[-_./]?std(?:out|err)\b|/\d+\.log.*|(?<=\.log)[.-]\d+$")
_OWN_FIELDS = ("asctime", "levelname", "process", "processName", "exc_info")  # of a JSON record
_EVENT_FIELDS = ("logger", "target", "event", "state", "reason", "cause", "rule", "ranks")


class Record(NamedTuple):
    text: str  # it may have several lines
    time: int | None = None  # nanoseconds since the epoch
    origin: str | None = None
    number: int = 0  # the line of the file where the text begins
    is_spread: bool = False  # each further line of the text is on a further line of the file


def field_name(key: str) -> str:
    return key.strip().lower().removeprefix("@")


def flattened(fields: Mapping[str, Any], prefix: str = "") -> dict[str, str]:
    """Give nested fields the dotted names that they have as columns of a table."""
    flat = {}
    for key, value in fields.items():
        name = prefix + field_name(key)
        if isinstance(value, str | int | float) or name == "jsonpayload.ranks":
            flat[name] = str(value)
        elif isinstance(value, dict) and name.count(".") < _MAX_DEPTH:
            flat |= flattened(value, f"{name}.")
    return flat


def record_of(fields: Mapping[str, str], number: int = 0) -> Record | None:
    """Return the record, or None if no field is known to hold a message."""
    if event := _own_event(fields):
        fields = {**fields, "textpayload": event}
    present = [name for name in MESSAGES if name in fields]
    if not present:
        return None
    name = next((name for name in present if fields[name]), present[0])  # a table has all columns
    times = (nanoseconds(fields[name]) for name in _TIMES if name in fields)
    time = next((time for time in times if time is not None), None)
    return Record(_message(fields, name), time, origin_of(fields), number)


def _own_event(fields: Mapping[str, str]) -> str | None:
    """Put one of the supervisor's events together again, if Google Cloud has parsed it."""
    if fields.get("jsonpayload.logger") != LOGGER_NAME:
        return None
    return json.dumps({key: fields.get(f"jsonpayload.{key}") or None for key in _EVENT_FIELDS})


def _message(fields: Mapping[str, str], name: str) -> str:
    """Return the text. If the store has parsed a JSON record of vLLM's, put it together again."""
    prefix = name.removesuffix("message")
    if not fields.get(f"{prefix}levelname"):
        return fields[name].rstrip("\r\n")
    record: dict[str, object] = {key: fields.get(prefix + key.lower()) for key in _OWN_FIELDS}
    pid = re.fullmatch(r"(\d{1,10})(?:\.0)?", str(record["process"]))
    return json.dumps(record | {"process": pid and int(pid[1]), "message": fields[name]})


def labels_in(text: str) -> dict[str, str]:
    """Parse a set of labels, in JSON or in Loki's notation."""
    return flattened(json_object(text) or dict(re.findall(_LABEL, text)))


def origin_of(fields: Mapping[str, str]) -> str | None:
    """Name the program that printed a record, in the same way for its stdout and its stderr."""
    labels = {name.rpartition(".")[2]: value for name, value in fields.items() if value}
    if "labels" in labels:  # Grafana's tables have them in one column
        labels |= labels_in(labels["labels"])

    def first(names: tuple[str, ...]) -> str | None:
        return next((labels[name] for name in names if labels.get(name)), None)

    pod, container = first(_PODS), first(_CONTAINERS) or fields.get("jsonpayload.container.name")
    program = container or (None if pod else first(_STREAMS + _PROGRAMS))
    if program in ("systemd", "kernel"):
        return program
    program = program and _PART_OF_OUTPUT.sub("", program[:LONGEST_ORIGIN]).lstrip("/")
    origin = "/".join(filter(None, (pod or first(_HOSTS), program)))
    return repaired(origin[:LONGEST_ORIGIN]) or None
