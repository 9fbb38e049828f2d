"""What is counted of a target in one run of the supervisor."""

from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass, field
from enum import StrEnum

_REQUEST_BOUNDS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
_OUTAGE_BOUNDS = (5, 10, 15, 30, 60, 90, 120, 180, 300, 600, 1200, 3600)


class RestartReason(StrEnum):
    FAILURE = "failure"
    OPERATOR = "operator"


class HookResult(StrEnum):
    OK = "ok"
    FAILED = "failed"
    TIMED_OUT = "timed-out"
    DROPPED = "dropped"


@dataclass
class Durations:
    """A histogram."""

    bounds: tuple[float, ...]
    counts: Counter[int] = field(default_factory=Counter)  # by the place of the least bound
    seconds: float = 0

    def add(self, seconds: float) -> None:
        self.counts[bisect_left(self.bounds, seconds)] += 1
        self.seconds += seconds


@dataclass
class Tally:
    incidents: Counter[str] = field(default_factory=Counter)
    restarts: Counter[str] = field(default_factory=Counter)
    canaries: Counter[str] = field(default_factory=Counter)
    controls: Counter[str] = field(default_factory=Counter)
    hook_runs: Counter[tuple[str, HookResult]] = field(default_factory=Counter)
    shm_warnings: int = 0
    canary: Durations = field(default_factory=lambda: Durations(_REQUEST_BOUNDS))
    to_detect: Durations = field(default_factory=lambda: Durations(_OUTAGE_BOUNDS))
    to_recover: Durations = field(default_factory=lambda: Durations(_OUTAGE_BOUNDS))
