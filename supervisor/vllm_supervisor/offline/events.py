"""Read the supervisor's own lines in a saved log, in either of the forms that it writes."""

import re
from dataclasses import dataclass
from typing import Any

from vllm_supervisor.logfiles.text import json_object
from vllm_supervisor.model.states import LOGGER_NAME, State

READABLE_MARK = " supervisor "  # after the time
_READABLE = re.compile(r"\d\d:\d\d:\d\d supervisor ([a-z-]+) *(.*?)(?:  \[([a-z_]+=.*)\])?")
_ID = re.compile(r"\w[\w.-]{0,63}")
_RANK = re.compile(r"\d{1,6}")


@dataclass(frozen=True)
class Event:
    line: int
    name: str  # for a change of state, the new state
    reason: str
    target: str | None = None  # the readable form shows it only in a fleet
    cause: str | None = None
    rule: str | None = None
    ranks: tuple[int, ...] = ()

    @property
    def is_launch(self) -> bool:
        return self.name == "launch"

    @property
    def is_verdict(self) -> bool:
        """A failure that only repeats itself after a call for help is logged as `retry`."""
        return self.name in ("verdict", "retry") and self.cause is not None

    @property
    def state_is_known(self) -> bool:
        return self.name in (State.SERVING, State.SUSPECT)


def parse_event(line: int, text: str) -> Event | None:
    """Return the event on a line. It must be the whole line, as vLLM's may quote a client."""
    fields: dict[str, Any]
    if LOGGER_NAME in text and (fields := json_object(text)).get("logger") == LOGGER_NAME:
        name = fields.get("state" if fields.get("event") == "state" else "event")
    elif READABLE_MARK in text and (readable := _READABLE.fullmatch(text)):
        details = (detail.partition("=") for detail in (readable[3] or "").split())
        name, fields = readable[1], {key: value for key, _, value in details}
        fields["reason"] = readable[2]
    else:
        return None

    def id_in(key: str) -> str | None:
        value = fields.get(key)
        return value if isinstance(value, str) and _ID.fullmatch(value) else None

    ranks = tuple(map(int, _RANK.findall(str(fields.get("ranks", "")))))
    reason = str(fields.get("reason", ""))
    return Event(line, str(name), reason, id_in("target"), id_in("cause"), id_in("rule"), ranks)
