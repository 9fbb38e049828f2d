"""The record of one failure, from its verdict to its outcome.

These classes are stored as JSON. A new field needs a default; any other change needs a migration.
"""

from dataclasses import dataclass
from enum import StrEnum

from vllm_supervisor.model.diagnosis import Quote
from vllm_supervisor.model.observations import Gpu, Host, Machine
from vllm_supervisor.model.states import Role, Stage


class Response(StrEnum):
    RESTART = "restart"
    FALLBACK = "fallback"
    GIVE_UP = "give-up"


class Outcome(StrEnum):
    PENDING = "pending"
    RECOVERED = "recovered"
    FAILED_AGAIN = "failed-again"
    GAVE_UP = "gave-up"
    INTERRUPTED = "interrupted"
    CLEARED = "cleared"  # only observed, and the same server came back


@dataclass(frozen=True)
class ProcessEvidence:
    pid: int
    role: Role
    rank: int | None
    status: str
    stack: tuple[str, ...] = ()
    last_lines: tuple[str, ...] = ()
    position: str | None = None  # equal for like stacks
    node: int = 0


@dataclass(frozen=True)
class Incident:
    target: str
    at: float
    cause: str
    summary: str
    reason: str
    stage: Stage
    action: Response
    action_reason: str
    outcome: Outcome = Outcome.PENDING
    ended_at: float | None = None
    rule: str | None = None
    ranks: tuple[int, ...] = ()
    remedies: tuple[str, ...] = ()  # in effect for the next launch
    advice: tuple[str, ...] = ()
    evidence: tuple[Quote, ...] = ()
    processes: tuple[ProcessEvidence, ...] = ()
    gpus: tuple[Gpu, ...] = ()
    host: Host | None = None
    other_nodes: tuple[Machine, ...] = ()
    vllm_version: str | None = None
    launch_before: str | None = None  # a shell command, without secrets
    launch_after: str | None = None  # None if there is to be none
    outage_began_at: float | None = None  # carried over from incidents that it follows on from
    outage_seconds: float | None = None  # once the server serves again
    observed: bool = False  # the action was not taken
