"""What the supervisor shows. The field names are the keys of `status --json`."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from vllm_supervisor.model.controls import Hold
from vllm_supervisor.model.report import Verdict
from vllm_supervisor.model.states import Probe, RankState, State


@dataclass(frozen=True)
class ProbeStatus:
    working: bool | None = None  # None until it has been tried
    problem: str | None = None


@dataclass(frozen=True)
class RankStatus:
    rank: int
    pid: int
    engine: int
    status: str  # the kernel's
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
    """By its first incident, so that it keeps one name while relaunches fail in other ways."""

    cause: str
    verdict: Verdict
    reason: str
    since: float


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
    busy_since: float | None = None  # with the work that the reason names
    next: Next | None = None
    outage: Outage | None = None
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
