"""The record of one failure, and the recording of observations from which it can be replayed.

These classes are stored as JSON. A new field needs a default. Any other change needs a migration
for an incident, or a new format for a recording.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum

from vllm_supervisor.model.diagnosis import Quote, StepRequest
from vllm_supervisor.model.history import History
from vllm_supervisor.model.launch import Launch
from vllm_supervisor.model.observations import Event, Gpu, Host, Machine
from vllm_supervisor.model.states import Role, Stage, State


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
    CLEARED = "cleared"  # no action was taken, and the same server came back


class CompileCache(StrEnum):
    """What a start found in vLLM's cache of compiled graphs."""

    WARM = "warm"
    COLD = "cold"  # as it must be for a launch that is new
    LOST = "lost"  # cold, though the same launch has filled it before
    UNUSABLE = "unusable"  # it was there, but vLLM could not load it
    OFF = "off"


@dataclass(frozen=True)
class ProcessEvidence:
    pid: int
    role: Role
    rank: int | None
    status: str
    stack: tuple[str, ...] = ()
    last_lines: tuple[str, ...] = ()
    position: str | None = None  # equal for stacks that are at the same point
    node: int = 0


@dataclass(frozen=True)
class Incident:
    """One failure, from its verdict to its outcome."""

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
    frame: str | None = None  # where it was stuck
    raised_in: str | None = None  # the innermost frame of its exception
    remedies: tuple[str, ...] = ()  # in effect for the next launch
    advice: tuple[str, ...] = ()
    evidence: tuple[Quote, ...] = ()
    processes: tuple[ProcessEvidence, ...] = ()
    gpus: tuple[Gpu, ...] = ()
    host: Host | None = None
    other_nodes: tuple[Machine, ...] = ()
    vllm_version: str | None = None
    launch_before: str | None = None  # a shell command, without secrets
    launch_after: str | None = None  # None if there is no next launch
    outage_began_at: float | None = None  # carried over from incidents that it follows on from
    outage_seconds: float | None = None  # once the server serves again
    # From the verdict until it served, by step and in order. Only an outage's last incident has it.
    restart_seconds: Mapping[str, float] | None = None
    compile_cache: CompileCache | None = None  # of that restart, if its log tells
    observed: bool = False  # the action was not taken
    requests: tuple[StepRequest, ...] = ()  # of the step that failed, new ones first
    unlisted_requests: int = 0  # at least so many more were in that step


@dataclass(frozen=True)
class Checkpoint:
    """The state at which a recording begins, or goes on after a part that was left out."""

    history: History
    line_count: int = 0
    held: bool = False
    calm: bool = True  # nothing was amiss, so no evidence lies in what was left out
    weight_updates: float = 0
    token_seconds: Mapping[int, float] = field(default_factory=dict)  # by engine, if it is known
    was_ready: bool = False  # under the version that this supervisor has taken over from


@dataclass(frozen=True)
class Unkept:
    """Stands for lines of output that were dropped because they may have held clients' text."""

    count: int


@dataclass(frozen=True)
class CanarySent:
    """Recorded because its time depends on more than a recording keeps."""

    engine: int
    wait_began_at: float  # earlier than the canary, if a client was waiting already


Entry = tuple[float, Checkpoint | Unkept | CanarySent | Event]


@dataclass(frozen=True)
class SetUp:
    """How the target was set up."""

    target: str
    launch: Launch  # the user's, without secrets
    probes: dict[str, float]  # the timing that produced these observations
    has_url: bool = False
    stays_alive: bool = False
    nodes: int = 1
    suspect_at: float | None = None  # when the recorded policy began to doubt the server
    has_canaries: bool = False  # as `CanarySent` entries; format 1 has none


@dataclass(frozen=True)
class Recording:
    """What the supervisor saw of one launch up to a verdict, which is enough to judge it again."""

    set_up: SetUp
    entries: tuple[Entry, ...] = field(repr=False)


@dataclass(frozen=True)
class Replayed:
    """The result of judging a recording again."""

    incident: Incident | None  # None if the recording ended first
    suspect_at: float | None
    state: State  # at the end, with its reason
    reason: str
    whole: bool  # no cut in the recording can have hidden evidence
