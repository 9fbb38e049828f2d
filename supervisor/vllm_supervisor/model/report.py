"""What `diagnose` finds in a saved log. The field names are the keys of its JSON."""

from dataclasses import dataclass
from enum import StrEnum

from vllm_supervisor.model.diagnosis import Quote
from vllm_supervisor.model.states import Stage


class Verdict(StrEnum):
    HEALTHY = "healthy"
    HUNG = "hung"
    FAILED = "failed"
    INCONCLUSIVE = "inconclusive"


@dataclass(frozen=True)
class Suggestion:
    id: str
    summary: str
    change: str  # variables and flags, to paste
    needs_allow: bool


@dataclass(frozen=True)
class Phase:
    phase: str
    line: int  # where it began
    seconds: float | None  # None if the log shows no times


@dataclass(frozen=True)
class StartReport:
    verdict: Verdict
    reason: str
    cause: str | None = None  # only probable, if the verdict is inconclusive
    summary: str | None = None
    ranks: tuple[int, ...] = ()
    evidence: tuple[Quote, ...] = ()
    remedies: tuple[Suggestion, ...] = ()
    advice: str | None = None
    restart_helps: bool | None = None
    stage: Stage | None = None  # None if the log does not show it
    timeline: tuple[Phase, ...] = ()
    vllm_version: str | None = None
    origin: str | None = None  # the service, pod or unit
    first_line: int = 0
    last_line: int = 0


@dataclass(frozen=True)
class LogReport:
    last: StartReport  # of several servers, the last start of the one that fared worst
    starts: tuple[StartReport, ...] = ()
    unlisted: int = 0  # earlier starts
