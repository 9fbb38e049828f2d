"""A stored incident, as `incidents --json` gives it to programs."""

from collections.abc import Mapping
from dataclasses import MISSING, fields
from typing import Any

from vllm_supervisor.model.diagnosis import Quote
from vllm_supervisor.model.incident import Incident, ProcessEvidence
from vllm_supervisor.model.observations import Gpu, Host

Record = Mapping[str, Any]


def completed(stored: Record) -> Record:
    """With the default of every key that the version which wrote it did not have."""
    incident = _with_defaults(Incident, stored)
    for key, kind in (("evidence", Quote), ("processes", ProcessEvidence), ("gpus", Gpu)):
        incident[key] = [_with_defaults(kind, part) for part in incident[key]]
    if incident["host"] is not None:
        incident["host"] = _with_defaults(Host, incident["host"])
    return incident


def _with_defaults(kind: type, stored: Record) -> dict[str, Any]:
    absent = (f for f in fields(kind) if f.name not in stored and f.default is not MISSING)
    return {**stored, **{field.name: field.default for field in absent}}
