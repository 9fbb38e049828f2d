"""The diagnosis of a failure, and the report that `diagnose` makes of a saved log.

The field names of the report are the keys of its JSON.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum

from vllm_supervisor.model.states import Stage


class CoreCause(StrEnum):
    """Causes that the code names by itself, without a rule. Every policy defines them."""

    SILENT_RANK = "silent-rank"
    WORKER_DIED = "worker-died"
    ENGINE_DIED = "engine-died"
    SERVER_KILLED = "server-killed"
    LAUNCH_FAILED = "launch-failed"
    RECREATE_FAILED = "recreate-failed"
    DOCKER_RESTARTED = "docker-restarted"
    NODE_LOST = "node-lost"
    PORT_IN_USE = "port-in-use"
    UNKILLABLE = "unkillable-process"
    UNKNOWN = "unknown"


@dataclass(frozen=True)
class Quote:
    """A line of the server's output, numbered from the start of its launch."""

    line: int
    text: str
    rank: int | None = None  # the rank that printed it
    log: str | None = None  # a companion's log, if the line is from one


@dataclass(frozen=True)
class StepRequest:
    """A request that was in the step in which the engine failed."""

    id: str  # a client can choose it (X-Request-Id, request_id)
    is_new: bool  # this was its first step
    prompt_tokens: int | None = None  # vLLM logs it for a new request only
    computed_tokens: int | None = None  # before this step
    # Where it differs from vLLM's defaults, and max_tokens. Text or a structure shows as True.
    sampling: Mapping[str, bool | int | float] = field(default_factory=dict)


@dataclass(frozen=True)
class Diagnosis:
    """The cause of one failure, with its evidence."""

    cause: str
    reason: str
    stage: Stage
    progress: int = 0  # grows with each start-up phase and stage; 0 if nothing was started
    served_for: float = 0  # seconds since the first token
    down_for: float = 0  # seconds for which clients have had no answer
    ranks: tuple[int, ...] = ()
    quotes: tuple[Quote, ...] = ()
    frame: str | None = None  # where it is stuck
    raised_in: str | None = None  # the innermost frame of its exception
    rule: str | None = None  # the hang rule that fired; None when the server ended by itself
    certain: bool = True  # False if we ended the server on a stall and a message alone
    signature: str | None = None  # the signature, or rule for exceptions, that named the cause
    flags: tuple[str, ...] = ()  # that vLLM had, even if a script gave them
    refused: str | None = None  # a remedy that one of the nodes cannot apply
    has_outside_peers: bool = False  # it steps together with ranks under other supervisors
    numbers: Mapping[str, float] = field(default_factory=dict)  # for remedies to compute with
    requests: tuple[StepRequest, ...] = ()  # of the step that failed, new ones first
    unlisted_requests: int = 0  # at least so many more were in that step
    had_clients: bool = False  # or may have had: their traffic may be what broke it


class Verdict(StrEnum):
    HEALTHY = "healthy"
    HUNG = "hung"
    FAILED = "failed"
    INCONCLUSIVE = "inconclusive"

    @property
    def is_failure(self) -> bool:
        return self in (Verdict.HUNG, Verdict.FAILED)


@dataclass(frozen=True)
class Suggestion:
    """A remedy that the user could apply by hand."""

    id: str
    summary: str
    change: str  # variables and flags, to paste
    needs_allow: bool


@dataclass(frozen=True)
class PhaseTiming:
    phase: str
    line: int  # where it began
    seconds: float | None  # None if the log shows no times


@dataclass(frozen=True)
class StartReport:
    """What a saved log shows of one start of a server."""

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
    timeline: tuple[PhaseTiming, ...] = ()
    vllm_version: str | None = None
    origin: str | None = None  # the service, pod or unit
    first_line: int = 0
    last_line: int = 0
    requests: tuple[StepRequest, ...] = ()
    unlisted_requests: int = 0


@dataclass(frozen=True)
class LogReport:
    last: StartReport  # with several servers, the last start of the one that fared worst
    starts: tuple[StartReport, ...] = ()
    unlisted: int = 0  # the number of earlier starts that are left out
