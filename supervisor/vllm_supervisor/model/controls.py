"""What an operator can ask of a running supervisor, and the record of having asked.

These classes are stored as JSON. A new field needs a default; any other change needs a migration.
"""

from dataclasses import dataclass
from enum import StrEnum

LONGEST_HOLD = 7 * 86400  # seconds; a hold that is forgotten must end by itself
LONGEST_NOTE = 200


class Control(StrEnum):
    HOLD = "hold"
    RESUME = "resume"
    RESTART = "restart"
    RESET = "reset"


@dataclass(frozen=True)
class Hold:
    since: float
    until: float
    by: str | None = None
    note: str | None = None


@dataclass(frozen=True)
class ControlRecord:
    target: str
    at: float
    control: Control
    plan: str  # what the operator was told
    by: str | None = None
    note: str | None = None
