"""What the supervisor shows and counts. The status classes' fields are the keys of its JSON."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum

from vllm_supervisor.model.diagnosis import Verdict
from vllm_supervisor.model.history import Hold
from vllm_supervisor.model.states import Probe, RankState, State

DEADLY_REQUEST = "deadly-request"  # the warning that comes from the history, and not from a rule

_REQUEST_BOUNDS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
_OUTAGE_BOUNDS = (5, 10, 15, 30, 60, 90, 120, 180, 300, 600, 1200, 3600)


@dataclass(frozen=True)
class ProbeStatus:
    working: bool | None = None  # None until it has been tried
    problem: str | None = None


@dataclass(frozen=True)
class RankStatus:
    rank: int
    pid: int
    engine: int
    status: str  # the process state, as the kernel gives it
    state: RankState
    detail: str | None
    silent_since: float
    node: int = 0


@dataclass(frozen=True)
class NodeStatus:
    """Another node of the group: on the leader each member, and on a member the leader."""

    node: int
    in_contact: bool
    address: str | None = None


@dataclass(frozen=True)
class EngineStatus:
    engine: int
    advanced_at: float
    requests: int | None  # running and waiting


@dataclass(frozen=True)
class Outage:
    """An outage, named after its first incident even if relaunches fail in other ways."""

    cause: str
    verdict: Verdict
    reason: str
    since: float


@dataclass(frozen=True)
class TargetWarning:
    """Something that is wrong with a server, and is no reason to restart it."""

    id: str
    summary: str
    since: float


@dataclass(frozen=True)
class Loan:
    """A remedy in effect."""

    remedy: str
    until: float | None  # the first launch after this goes without it


@dataclass(frozen=True)
class Next:
    """What the supervisor will do if nothing changes."""

    step: str
    at: float | None = None


@dataclass(frozen=True)
class TargetStatus:
    name: str
    state: State
    reason: str
    restarts: int
    remedies: tuple[str, ...]
    last_cause: str | None
    ready: bool = False
    observing: bool = False
    since: float | None = None
    busy_since: float | None = None  # since when it has done the work that `reason` names
    next: Next | None = None
    outage: Outage | None = None
    warnings: tuple[TargetWarning, ...] = ()
    advice: tuple[str, ...] = ()
    hold: Hold | None = None
    starting_since: float | None = None  # until this launch has served
    phase: str | None = None
    phase_since: float | None = None
    pid: int | None = None
    vllm_version: str | None = None
    restarts_left: int | None = None
    incidents: Mapping[str, int] = field(default_factory=dict)  # by cause, in this run
    canaries: Mapping[str, int] = field(default_factory=dict)  # by reply, in this run
    on_probation: tuple[str, ...] = ()
    loans: tuple[Loan, ...] = ()
    engines: tuple[EngineStatus, ...] = ()
    ranks: tuple[RankStatus, ...] = ()
    node: int = 0  # this supervisor's own; the leader is 0
    nodes: tuple[NodeStatus, ...] = ()
    probes: Mapping[Probe, ProbeStatus] = field(default_factory=dict)


@dataclass(frozen=True)
class Status:
    targets: tuple[TargetStatus, ...]
    now: float  # on the supervisor's clock, like every time above
    running: bool = True
    reload_problem: str | None = None
    version: str | None = None  # of the supervisor that runs
    started_at: float | None = None  # when it began, or took over in an upgrade


class RestartReason(StrEnum):
    FAILURE = "failure"
    OPERATOR = "operator"
    MAINTENANCE = "maintenance"


class HookResult(StrEnum):
    OK = "ok"
    FAILED = "failed"
    TIMED_OUT = "timed-out"
    DROPPED = "dropped"


@dataclass
class Durations:
    """A histogram."""

    bounds: tuple[float, ...]
    counts: Counter[int] = field(default_factory=Counter)  # by the index of the bucket
    seconds: float = 0

    def add(self, seconds: float) -> None:
        self.counts[bisect_left(self.bounds, seconds)] += 1
        self.seconds += seconds


@dataclass
class Counters:
    """What is counted of a target in one run of the supervisor."""

    incidents: Counter[str] = field(default_factory=Counter)
    restarts: Counter[str] = field(default_factory=Counter)
    canaries: Counter[str] = field(default_factory=Counter)
    controls: Counter[str] = field(default_factory=Counter)
    hook_runs: Counter[tuple[str, HookResult]] = field(default_factory=Counter)
    shm_warnings: int = 0
    client_requests: float = 0
    client_tokens: float = 0
    canary: Durations = field(default_factory=lambda: Durations(_REQUEST_BOUNDS))
    to_detect: Durations = field(default_factory=lambda: Durations(_OUTAGE_BOUNDS))
    to_recover: Durations = field(default_factory=lambda: Durations(_OUTAGE_BOUNDS))
