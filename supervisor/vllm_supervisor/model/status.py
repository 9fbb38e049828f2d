"""What the supervisor shows of a target. The field names are the keys of `status --json`."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from vllm_supervisor.model.states import Probe, State


@dataclass(frozen=True)
class ProbeStatus:
    working: bool | None = None  # None until it has been tried
    problem: str | None = None


@dataclass(frozen=True)
class RankStatus:
    rank: int
    pid: int
    engine: int
    status: str


@dataclass(frozen=True)
class TargetStatus:
    name: str
    state: State
    reason: str
    restarts: int
    remedies: tuple[str, ...]
    last_cause: str | None
    since: float | None = None
    phase: str | None = None
    pid: int | None = None
    vllm_version: str | None = None
    restarts_left: int | None = None
    incidents: Mapping[str, int] = field(default_factory=dict)  # by cause, in this run
    canaries: Mapping[str, int] = field(default_factory=dict)  # by reply, in this run
    on_probation: tuple[str, ...] = ()
    ranks: tuple[RankStatus, ...] = ()
    probes: Mapping[Probe, ProbeStatus] = field(default_factory=dict)

    @property
    def ready(self) -> bool:
        return self.state is State.SERVING
