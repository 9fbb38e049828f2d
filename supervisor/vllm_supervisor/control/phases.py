"""The lifecycle of a target: its phases, the edges between them, and how long each may last.

A target is always in exactly one phase, and each phase carries the data that only it needs.
`machine.py` makes the moves. The state that operators see is worked out from the phase, in
`status.py`. The manual's diagram is drawn from `EDGES`.
"""

from dataclasses import dataclass, field

from vllm_supervisor.control.recorder import Recorder
from vllm_supervisor.detect.rules import Judgement, Match
from vllm_supervisor.detect.state import ServerState
from vllm_supervisor.model.actions import RestoreOriginal, StopServer
from vllm_supervisor.model.diagnosis import Diagnosis
from vllm_supervisor.model.history import History
from vllm_supervisor.model.launch import Launch
from vllm_supervisor.model.states import Ending, HookEvent, State
from vllm_supervisor.model.status import Next, TargetWarning
from vllm_supervisor.policy.schema import Policy
from vllm_supervisor.recover.decide import Retry
from vllm_supervisor.vllm.settings import shutdown_seconds

_LONGEST_LAUNCH = 600  # seconds to start a process or a container; loading the model comes after
_SLACK = 60  # seconds, so that an action's own timeouts always come before its deadline


@dataclass(frozen=True)
class Restart:
    """A request to launch again. Every relaunch begins as one of these."""

    reason: str
    retry: Retry | None = None  # the pace after a failure; None if nothing has failed
    pause: float | None = 0  # seconds from the stop to the launch; None if there is to be none
    gave_up: bool = False  # we have called for help
    is_maintenance: bool = False

    @property
    def is_requested(self) -> bool:
        """By the operator, directly or by way of the command or the policy."""
        return self.retry is None


@dataclass(frozen=True)
class Verdict:
    """A failure, and what has been decided about it."""

    at: float
    diagnosis: Diagnosis
    restart: Restart
    history_before: History  # to go back to, if the server recovers before it is stopped
    hook_events: tuple[HookEvent, ...]  # none if it only repeats an incident of this outage


@dataclass
class Instance:
    """One launch of the server. The next launch starts with a new one, so nothing is reset."""

    launch: Launch  # as it runs, with its remedies
    server: ServerState  # all that the probes have shown
    recorder: Recorder | None  # until its first verdict
    follows: Restart | None  # the request that led to it
    health: tuple[State, str]  # at the last tick, with the reason
    pid: int | None = None  # on the host; 0 if it runs and the pid is unknown
    suspension: str | None = None  # somebody has paused its container, or is stopping it
    judgement: Judgement = field(default_factory=Judgement)
    stalled: set[int] = field(default_factory=set)  # the engines, by index
    coming_hang: Match | None = None  # the rule that the present doubt is heading for
    forecast: Next | None = None  # and what we would do then
    forecast_made_at: float = 0
    warnings: dict[str, TargetWarning] = field(default_factory=dict)  # by id
    quiet_until: float = 0  # ticks before this have nothing to do, unless something else comes
    is_outdated: bool = False  # it was adopted with an earlier command, and is to be replaced
    cured_history: History | None = None  # with the remedies that its new container lacks
    was_serving: bool = False  # the history shows that it gave tokens before we adopted it
    has_served: bool = False
    is_in_history: bool = False  # as a launch that has served
    probes_sent_at: dict[type, float] = field(default_factory=dict)  # by the type of their action
    # When an unanswered probe counts as lost: by the type of its action, or by a canary's engine.
    probes_due_by: dict[type | int, float] = field(default_factory=dict)
    companion_causes: set[tuple[str, str]] = field(default_factory=set)  # (log, cause), announced


@dataclass(frozen=True)
class Pending:
    """Nothing has been launched or found yet."""

    refusal: str | None = None  # why the server that was found cannot be supervised


@dataclass(frozen=True)
class Launching:
    """The runtime is starting a server, or attaching to one that runs."""

    instance: Instance


@dataclass(frozen=True)
class Running:
    """The server exists, from its first second on, and is probed and judged."""

    instance: Instance
    verdict: Verdict | None = None  # that a hold or `--observe` keeps us from carrying out


@dataclass(frozen=True)
class Draining:
    """A restart or a stop is due that no failure has caused, and requests may finish first."""

    instance: Instance
    restart: Restart
    since: float
    until: float
    history_before: History | None = None  # to go back to, if this is a reset and is called off


@dataclass(frozen=True)
class Exited:
    """The server has ended during a hold, and what is left of it stays for the operator."""

    instance: Instance
    failure: Diagnosis | Verdict  # the latter if the hold began after the verdict


@dataclass(frozen=True)
class Collecting:
    """There is a verdict, and evidence is gathered before the server is stopped."""

    instance: Instance
    verdict: Verdict
    has_exited: bool


@dataclass(frozen=True)
class StoppedByOthers:
    """Somebody else has stopped the server, and it is not for us to start it."""

    reason: str


@dataclass(frozen=True)
class Stopping:
    """The runtime is ending the server's processes, or putting the user's container back."""

    instance: Instance | None
    order: StopServer | RestoreOriginal
    then: Restart | StoppedByOthers | None  # None if the supervisor is to exit
    is_last_try: bool = False


@dataclass(frozen=True)
class Backoff:
    """No server runs, and a relaunch is planned."""

    restart: Restart
    until: float


@dataclass(frozen=True)
class RunningHooks:
    """The user's `before-relaunch` hooks run."""

    restart: Restart
    hooks: tuple[str, ...]  # none once they have run


@dataclass(frozen=True)
class GaveUp:
    """No server runs, and we have called for help."""

    restart: Restart
    retry_at: float | None  # None if the fault is in the launch itself


@dataclass(frozen=True)
class Done:
    """Supervision is over."""

    ending: Ending


Phase = (
    Pending
    | Launching
    | Running
    | Draining
    | Exited
    | Collecting
    | Stopping
    | Backoff
    | RunningHooks
    | GaveUp
    | StoppedByOthers
    | Done
)
Watched = Running | Draining  # the server is probed and judged
Busy = Launching | Collecting | Stopping  # an action on the server is under way

# What ends each phase, and where that leads.
EDGES: dict[type[Phase], dict[type[Phase], str]] = {
    Pending: {
        Launching: "the first tick, or a server is found",
        Backoff: "a stopped container is found during a hold",
    },
    Launching: {
        Running: "it has started",
        Backoff: "it cannot be started",
        GaveUp: "it cannot be started, too often or under `--observe`",
        Stopping: "the deadline, a second stop signal, or we give up on an attached server",
    },
    Running: {
        Collecting: "it exits, or it hangs and is not only observed",
        Exited: "it exits during a hold",
        Draining: "restart, reset, SIGTERM, a changed command, or the maintenance window",
        Stopping: "a stop or a restart with nothing to drain, or it still hangs after a hold",
        Launching: "a container's restart with nothing to drain",
        GaveUp: "a server that we launched under `--observe` ends after its verdict",
    },
    Draining: {
        Stopping: "it is idle or stalled, the time is up, or a second stop signal",
        Launching: "a container is idle or stalled, or the time is up",
        Running: "a hold calls it off, or the runtime is away",
        Collecting: "it exits",
        Exited: "it exits during a hold",
    },
    Exited: {
        Collecting: "the hold ends",
        Stopping: "restart, reset, a stop signal, or the hold ends after a verdict",
        Launching: "we or others restart its container",
    },
    Collecting: {
        Stopping: "the evidence is in, or the deadline",
        Running: "a hold has begun",
        Exited: "a hold has begun, and it has exited",
        GaveUp: "a server that we launched under `--observe` has ended",
    },
    Stopping: {
        Backoff: "it has stopped",
        GaveUp: "it has stopped and we give up, or it cannot be killed",
    },
    Backoff: {
        RunningHooks: "the pause is over, and there are hooks",
        Launching: "the pause is over, or somebody else starts it",
    },
    RunningHooks: {Launching: "they have run, or the deadline"},
    GaveUp: {
        RunningHooks: "the next attempt is due, and there are hooks",
        Launching: "the next attempt is due, or somebody else starts it",
        Backoff: "restart or reset",
    },
    StoppedByOthers: {Launching: "somebody starts it", Stopping: "reset, to put the original back"},
    Done: {},
}

# These come from outside, and so are allowed after any phase but Done.
EDGES_FROM_ANY: dict[type[Phase], str] = {
    StoppedByOthers: "somebody else stops the server, or it ends while we only observe it",
    Pending: "a server is found that spans more nodes than we supervise",
    Done: "we are told to stop, the launch cannot work, or an observed command has ended",
}


def is_edge(old: Phase, new: Phase) -> bool:
    """A phase may also follow itself, with new data."""
    allowed = {type(old), *EDGES[type(old)], *EDGES_FROM_ANY}
    return type(new) in allowed and not isinstance(old, Done)


def time_limit(phase: Phase, policy: Policy) -> float | None:
    """The seconds for which a phase may wait for the answer to its action.

    The other phases wait for no action. They end at a time that they carry, with the hold, or by
    the policy's hang rules.
    """
    if isinstance(phase, Watched):
        return None
    stop = policy.stop
    to_kill = stop.kill_timeout + 2 * stop.release_timeout  # the port, and GPU memory
    match phase:
        case Launching(instance):  # a container's predecessor is stopped as part of the launch
            return _LONGEST_LAUNCH + stop.grace + to_kill + _shutdown(instance)
        case Collecting():
            return stop.evidence_timeout + _SLACK
        case Stopping(order=StopServer(grace=grace)):  # a group's leader, then its members
            return grace + 2 * to_kill + _SLACK
        case Stopping():
            return _LONGEST_LAUNCH
        case RunningHooks(hooks=hooks) if hooks:
            return sum(policy.hooks[h].timeout for h in hooks if h in policy.hooks) + _SLACK
    return None


def _shutdown(instance: Instance) -> float:
    return shutdown_seconds(instance.server.command) if instance.server.command else 0
