"""What is kept of a target across launches and runs: its history, and what it holds on the host.

The latter lets a new supervisor finish or clean up what a dead one left behind. These classes are
stored as JSON. A new field needs a default; any other change needs a migration or a new format.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any

from vllm_supervisor.model.launch import Change
from vllm_supervisor.model.states import Stage

LONGEST_HOLD = 7 * 86400  # seconds; a hold that is forgotten must end by itself
LONGEST_NOTE = 200


class Control(StrEnum):
    """A command that an operator can give to a running supervisor."""

    HOLD = "hold"
    RESUME = "resume"
    RESTART = "restart"
    RESET = "reset"


@dataclass(frozen=True)
class Hold:
    """An operator's request that the supervisor take no automatic action for a while."""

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


@dataclass(frozen=True)
class Failure:
    """A kind of failure. One cause at another stage is another kind, with its own ladder."""

    cause: str
    stage: Stage


@dataclass(frozen=True)
class Applied:
    """A remedy in effect. It keeps its own change, so an edited policy cannot alter it.

    Secrets are the exception: they are not stored, and are read from the policy again.
    """

    remedy: str
    change: Change
    against: Failure
    probation: float  # seconds of serving that prove it
    ran_as_far: bool = False  # a launch with it got as far as the failure did
    setbacks: int = 0  # launches with it that failed sooner
    helped: bool = False  # with it, the failure gave way to another of the same cause
    proven: bool = False
    needs_load: bool = False  # clients were there at the failure, so only they can prove it
    due_at: float | None = None  # the first launch after this goes without it
    is_needed: bool = False  # as one of several: the failure came back when it alone was dropped


@dataclass(frozen=True)
class Repayment:
    """Remedies that a launch has gone without. They are put back if their failure returns."""

    remedies: tuple[Applied, ...]
    at: float
    has_served: bool = False  # a launch without them


@dataclass(frozen=True)
class Case:
    """What has been tried against one kind of failure."""

    failure: Failure
    progress: int  # how far the launch had come
    last_at: float | None
    served_for: float = 0
    tried: tuple[str, ...] = ()
    harmful: tuple[str, ...] = ()  # remedies with which the server failed sooner
    combined: bool = False  # all the remedies have been tried together
    signature: str | None = None  # the signature that last showed this failure
    numbers: Mapping[str, float] = field(default_factory=dict)  # seen with no remedy against it
    computed: Mapping[str, Change] = field(default_factory=dict)  # each computed remedy's last try
    had_clients: bool = False
    repayment: Repayment | None = None
    relapses: int = 0  # each doubles the time until the next repayment


@dataclass(frozen=True)
class RequestShape:
    """A request without its id and its text."""

    prompt_tokens: int
    sampling: Mapping[str, bool | int | float]


@dataclass(frozen=True)
class Crash:
    """A failure of a server that took requests."""

    at: float
    after: float  # seconds since its first token
    requests: tuple[RequestShape, ...] = ()  # that had just begun


@dataclass(frozen=True)
class ClearedStall:
    """An unexplained stall that ended by itself."""

    seconds: float
    at: float


@dataclass(frozen=True)
class Served:
    """A launch that gave tokens."""

    launch_id: str
    version: str | None
    command: str  # with its remedies, without secrets
    since: float
    image: str | None = None  # the id of its container's image


@dataclass(frozen=True)
class Answer:
    """What the model made of one of our prompts: either tokens or a vector."""

    text: str = ""
    tokens: tuple[str, ...] = ()
    logprobs: tuple[Mapping[str, float], ...] = ()  # the likeliest tokens at each position
    vector: tuple[float, ...] = ()  # a part of an embedding, or a score
    is_finite: bool = True


@dataclass(frozen=True)
class Baseline:
    """The right answers of one model to one check."""

    key: str  # digests of the requests and of the model's name
    model: str | None  # a digest of its files
    answers: Mapping[str, Answer]  # by prompt


@dataclass(frozen=True)
class NotifiedOutage:
    """An outage as people are told of it. It lasts until the server has served steadily."""

    began_at: float
    notified_at: float  # when the last message was sent
    cause: str  # of its latest failure
    failures: int = 1
    serving_since: float | None = None  # None while the server is down
    longest_service: float = 0  # seconds between two failures
    is_final: bool = False  # people have been told that there will be no further attempt
    is_over: bool = False

    def unheard(self) -> "NotifiedOutage":
        """Return it as if its last message were still due."""
        return replace(self, notified_at=0, is_over=False)


@dataclass(frozen=True)
class History:
    launch_id: str = ""  # a digest of the user's launch; most fields below hold for that one only
    restarts: int = 0
    last_cause: str | None = None
    gave_up: str | None = None  # the reason, until the next launch
    recent_restarts: tuple[float, ...] = ()
    failed_starts: int = 0  # launches in a row that never served
    remedies: tuple[Applied, ...] = ()
    cases: tuple[Case, ...] = ()
    cleared_stalls: Mapping[Stage, ClearedStall] = field(default_factory=dict)
    version: str | None = None  # of vLLM
    shared_ray: bool = False  # its workers are those of a cluster that it did not start
    served: tuple[Served, ...] = ()  # the last two different launches, the older first
    hold: Hold | None = None
    failing_since: float | None = None  # since when launches in a row have failed with `last_cause`
    canary: str | None = None  # a digest of the canary request that this launch has answered
    baseline: Baseline | None = None
    failed_checks: int = 0  # starts in a row that failed during a check of answers
    launched_at: float | None = None  # the present server, or the last
    first_token_at: float | None = None  # of that server
    definition: str | None = None  # Compose's digest of the container's service
    crashes: tuple[Crash, ...] = ()  # the latest few
    notified: NotifiedOutage | None = None  # the present one, or the last; of any launch

    @property
    def remedy_names(self) -> tuple[str, ...]:
        """The remedies in effect, each named once, though a computed one may be applied twice."""
        return tuple(dict.fromkeys(applied.remedy for applied in self.remedies))

    def without_secrets(self, redact: Callable[[str], str]) -> "History":
        """Return a copy that is safe to store. `recover/stored.py` puts the secrets back."""

        def masked(remedies: tuple[Applied, ...]) -> tuple[Applied, ...]:
            return tuple(replace(a, change=a.change.without_secrets(redact)) for a in remedies)

        def safe(case: Case) -> Case:
            computed = {name: c.without_secrets(redact) for name, c in case.computed.items()}
            paid = case.repayment and replace(
                case.repayment, remedies=masked(case.repayment.remedies)
            )
            return replace(case, computed=computed, repayment=paid)

        return replace(self, remedies=masked(self.remedies), cases=tuple(map(safe, self.cases)))

    def failing_for(self, now: float) -> float:
        return now - (self.failing_since or now)

    def case_for(self, failure: Failure) -> Case | None:
        return next((case for case in self.cases if case.failure == failure), None)

    def with_case(self, case: Case) -> "History":
        others = (other for other in self.cases if other.failure != case.failure)
        return replace(self, cases=(*others, case))


Document = dict[str, Any]  # as the Docker Engine gives and takes them


@dataclass(frozen=True)
class Swap:
    """The replacement of one container by another, while it is in progress."""

    outgoing: str  # the old container's id
    incoming: str  # the new container's temporary name
    made_for: str  # as in `Ownership`
    body: Document | None = field(repr=False)  # to create it; None to bring back the original
    arrival: str = ""  # the new container's id, once it is ready


@dataclass(frozen=True)
class Ownership:
    """What the supervisor has done to a user's container. It is written before each change."""

    name: str
    target: str
    engine: str  # the Docker Engine's address
    current: str = ""  # the id of the container that bears the name
    made_for: str = ""  # a digest of the launch that it carries; empty for the user's own
    original: Document | None = field(default=None, repr=False)  # kept if it may have to be rebuilt
    latest: Document | None = field(default=None, repr=False)  # `current`, if it removes itself
    run: str = ""  # the container's last run that we have watched
    stopping: str = ""  # the last run whose end was asked for
    owes_start: bool = False  # the supervisor has yet to start it again
    swap: Swap | None = None


@dataclass(frozen=True)
class ResourceRecord:
    """The processes and shared memory that a server has on the host."""

    boot_id: str = ""
    owner: tuple[int, int] | None = None  # the supervisor's pid and start time
    session: int | None = None  # its id is the pid of the launched process
    marker: str = ""  # NAME=VALUE in the environment of this launch alone
    processes: Mapping[int, int] = field(default_factory=dict)  # pid -> start time in ticks
    shm_files: Mapping[str, int] = field(default_factory=dict)  # name -> inode
    older_shm_files: tuple[int, ...] | None = None  # the inodes of those that predate the launch
    launcher: tuple[int, int] | None = None  # the pid and start time of this launch's own
    is_for_sidecar: bool = False  # another container has it, so it is never cleared as a leftover
