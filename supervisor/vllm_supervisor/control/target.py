"""The whole state of one supervised server."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

from vllm_supervisor.control.recorder import Recorder
from vllm_supervisor.detect.rules import Match
from vllm_supervisor.detect.state import ServerState
from vllm_supervisor.model.actions import Action, Announce
from vllm_supervisor.model.diagnosis import Diagnosis
from vllm_supervisor.model.history import Applied, History
from vllm_supervisor.model.incident import Incident, Response
from vllm_supervisor.model.launch import IMAGE, Launch
from vllm_supervisor.model.observations import Blocker
from vllm_supervisor.model.states import Stage, State
from vllm_supervisor.model.status import Counters, Next, ProbeStatus
from vllm_supervisor.policy.schema import Policy
from vllm_supervisor.recover.decide import Retry
from vllm_supervisor.recover.history import patience
from vllm_supervisor.recover.ladder import with_remedies
from vllm_supervisor.vllm.command import Command, parse_version
from vllm_supervisor.vllm.secrets import shell_words, without_secrets
from vllm_supervisor.vllm.settings import shutdown_seconds

Actions = Iterator[Action]


class Task(Enum):
    """What the supervisor is busy with. A server can exist only from LAUNCHING to STOPPING.

    NEW -> LAUNCHING -> WATCHING -> GATHERING -> STOPPING -> WAITING -> LAUNCHING ...
    """

    NEW = auto()
    LAUNCHING = auto()
    WATCHING = auto()
    GATHERING = auto()
    STOPPING = auto()
    WAITING = auto()
    DONE = auto()


@dataclass
class Schedule:
    """The periodic probes of one launch, by the type of their action."""

    sent_at: dict[type, float] = field(default_factory=dict)
    in_flight: set[type] = field(default_factory=set)


@dataclass(frozen=True)
class Drain:
    why: str
    since: float
    until: float
    before_reset: History | None = None  # for its remedies, should a reset be called off


@dataclass
class Target:
    name: str
    policy: Policy
    launch: Launch  # as the user gave it
    history: History = field(default_factory=History)
    stays_alive: bool = False  # with a launch that cannot work: wait unready, rather than finish
    has_url: bool = False  # the user said where to find the server
    attached: bool = False  # the server outlives us, and others start and stop it too
    observing: bool = False  # decide and record, but never act
    nodes: int = 1  # in our group, of which we are the leader
    next_launch: Launch | None = None  # the user's, once this server has ended

    task: Task = Task.NEW
    generation: int = 0
    state: State = State.STARTING
    reason: str = "not launched yet"
    since: float | None = None
    reason_since: float | None = None
    ticked_at: float | None = None
    counters: Counters = field(default_factory=Counters)

    server: ServerState | None = None
    recorder: Recorder | None = None  # from a launch to its verdict
    log_probe: ProbeStatus | None = None  # outlasts a launch, as the file does
    schedule: Schedule = field(default_factory=Schedule)
    pid: int | None = None  # on the host, while a server runs; 0 if it is not known
    running: Launch | None = None  # the present one, or the last
    is_doubted: bool = False  # at the last tick, in whatever state
    is_hung: bool = False  # and only a deferral keeps the verdict back
    coming_hang: Match | None = None  # where the doubt is heading
    forecast: Next | None = None  # and what we would do about it
    unacted: str | None = None  # the verdict on an observed server, until it has come back
    has_served: bool = False  # in this launch
    is_remembered: bool = False  # this launch, as one that served
    companion_causes: set[tuple[str, str]] = field(default_factory=set)  # (log, cause), announced

    outage: list[Incident] = field(default_factory=list)  # those since the server last served
    lapsed: Incident | None = None  # the last of an outage that the operator has taken over
    retry: Retry = Retry.BACKOFF  # as decided at the last failure
    is_repeat: bool = False  # that failure is on record already, from an earlier attempt
    pause: float | None = None  # between the stop and the next launch; None if there is none
    launch_at: float | None = None
    awaited_hooks: tuple[str, ...] = ()  # that run before the next launch
    is_prepared: bool = False  # they have run

    stop_signal: int | None = None  # the operator's
    reset_wanted: bool = False
    restart_wanted: float | None = None  # the seconds for which it may drain
    relaunch_asked: bool = False  # by the operator, so it needs no budget and waits for no turn
    drain: Drain | None = None
    postponed: Diagnosis | None = None  # of a server that has ended during a hold
    stop_is_due: bool = False  # a hold has come between a verdict and its stop
    resumed_at: float = 0  # when the last hold ended
    suspension: str | None = None  # why an operator's doing keeps the server from answering
    deferrals: dict[Blocker, str] = field(default_factory=dict)  # reasons not to act

    @property
    def is_deferred(self) -> bool:
        """Neither a verdict nor a relaunch for now."""
        if self.relaunch_asked:
            return self.obstacle is not None
        return bool(self.deferrals or self.history.hold)

    @property
    def obstacle(self) -> str | None:
        """What keeps us from launching, even if the operator asks."""
        return self.deferrals.get(Blocker.RUNTIME) or self.deferrals.get(Blocker.GROUP)

    @property
    def is_finishing(self) -> bool:
        """It has failed for good, and the supervisor is about to exit."""
        return self.state is State.FAILED and self.retry is Retry.NEVER and not self.stays_alive

    @property
    def given_up(self) -> list[Incident]:
        """The incidents of this outage that call for help."""
        return [i for i in self.outage if i.action is Response.GIVE_UP and not i.observed]

    @property
    def has_request_to_call_off(self) -> bool:
        draining = self.task is Task.WATCHING and self.drain is not None
        return draining or self.reset_wanted or self.restart_wanted is not None

    @property
    def command(self) -> Command:
        return Command(self.launch, self.policy.command_line, parse_version(self.history.version))

    @property
    def grace(self) -> float:
        """The seconds that the server gets to end in good order."""
        return self.policy.stop.grace + shutdown_seconds(self.command)

    @property
    def as_given(self) -> bool:
        return self.running == self.launch

    @property
    def image(self) -> str | None:
        return self.running.container.get(IMAGE) if self.running else None

    @property
    def remedied(self) -> Command:
        return with_remedies(self.command, self.history.remedies)

    def patience(self, now: float) -> dict[Stage, float]:
        """How long an unexplained stall may last at least, by its past and by its flags."""
        stages = patience(self.history, self.policy.patience, now)
        if least := self.server and self.server.least_patience:
            stages |= {s: max(least, stages.get(s, 0)) for s in (Stage.WARMING, Stage.SERVING)}
        return stages

    def shown(self, remedies: Sequence[Applied]) -> str:
        """The launch with these remedies, as a shell command without secrets."""
        variables = [name for applied in remedies for name in applied.change.env]
        command = with_remedies(self.command, remedies)
        return shell_words(without_secrets(command, variables, self.policy))

    def enter(self, state: State, reason: str, now: float) -> Actions:
        changed = state is not self.state or self.since is None
        if reason != self.reason:
            self.reason_since = now
        self.state, self.reason = state, reason
        if changed:
            self.since = now
            worrying = state in (State.SUSPECT, State.RECOVERING, State.FAILED)
            yield Announce("state", reason, "warning" if worrying else "info", {"state": state})
