"""One supervised server: how it is configured, its present phase, and what outlasts a launch."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from vllm_supervisor.control.phases import (
    Backoff,
    Collecting,
    Done,
    Draining,
    Exited,
    GaveUp,
    Instance,
    Launching,
    Pending,
    Phase,
    Restart,
    Running,
    RunningHooks,
    Stopping,
    Verdict,
    Watched,
)
from vllm_supervisor.detect.state import ServerState
from vllm_supervisor.model.actions import Action, Announce
from vllm_supervisor.model.history import Applied, History
from vllm_supervisor.model.incident import Incident, Response
from vllm_supervisor.model.launch import Launch
from vllm_supervisor.model.observations import Blocker
from vllm_supervisor.model.states import State
from vllm_supervisor.model.status import Counters, ProbeStatus, TargetWarning
from vllm_supervisor.policy.schema import Policy
from vllm_supervisor.recover.ladder import with_remedies
from vllm_supervisor.vllm.command import Command, parse_version
from vllm_supervisor.vllm.secrets import shell_words, without_secrets
from vllm_supervisor.vllm.settings import shutdown_seconds

Actions = Iterator[Action]
_WithInstance = Launching | Running | Draining | Exited | Collecting | Stopping


@dataclass
class Published:
    """The state that operators were last shown."""

    state: State = State.STARTING
    reason: str = "not launched yet"
    since: float | None = None
    reason_since: float | None = None

    def update(self, state: State, reason: str, now: float) -> Iterator[Announce]:
        changed = state is not self.state or self.since is None
        if reason != self.reason:
            self.reason_since = now
        self.state, self.reason = state, reason
        if changed:
            self.since = now
            worrying = state in (State.SUSPECT, State.RECOVERING, State.FAILED)
            yield Announce("state", reason, "warning" if worrying else "info", {"state": state})


@dataclass
class Requests:
    """What the operator has asked for. Each waits here until the phase allows it."""

    stop_signal: int | None = None
    reset: bool = False
    restart: float | None = None  # the seconds for which the server may drain

    @property
    def wants_relaunch(self) -> bool:
        return self.reset or self.restart is not None


@dataclass
class Target:
    name: str
    policy: Policy
    launch: Launch  # as the user gave it
    history: History = field(default_factory=History)
    stays_alive: bool = False  # with a launch that cannot work: wait unready, rather than finish
    has_url: bool = False  # the user said where to find the server
    attached: bool = False  # we leave the server running, and others start and stop it too
    observing: bool = False  # decide and record, but never act
    nodes: int = 1  # in our group, of which we are the leader
    sends_canaries: bool = True  # a replay takes them from its recording instead
    was_ready: bool = False  # at an upgrade, the version that we took over from reported it ready
    next_launch: Launch | None = None  # the user's new one, for when this server has ended

    phase: Phase = field(default_factory=Pending)  # only `machine._move` assigns it
    waiting_since: float = 0  # the phase's time limit counts from here
    ticked_at: float | None = None
    generation: int = 0  # of launches, so that a late result of an earlier one can be dropped
    latest: Instance | None = None  # the present launch, or else the last
    published: Published = field(default_factory=Published)
    requests: Requests = field(default_factory=Requests)
    blockers: dict[Blocker, str] = field(default_factory=dict)  # with their reasons
    resumed_at: float = 0  # when the last hold ended
    stopped_at: float = 0  # when the server of the last incident had gone

    outage: list[Incident] = field(default_factory=list)  # those since the server last served
    taken_over: Incident | None = None  # the last of an outage that the operator has taken over
    recovered_from: Incident | None = None  # the last of the outage that has ended most recently
    warnings: dict[str, TargetWarning] = field(default_factory=dict)  # that outlast a launch
    has_maintenance_turn: bool = True  # in a fleet, one target has it at a time
    counters: Counters = field(default_factory=Counters)
    log_probe: ProbeStatus | None = None  # it outlasts a launch, as the file does

    # What the phase holds.

    @property
    def instance(self) -> Instance | None:
        """None while no server can exist."""
        return self.phase.instance if isinstance(self.phase, _WithInstance) else None

    @property
    def server(self) -> ServerState | None:
        """What is known of the present launch, or else of the last."""
        return self.latest.server if self.latest else None

    @property
    def restart(self) -> Restart | None:
        """The relaunch that is planned or under way."""
        match self.phase:
            case Draining(restart=plan) | Backoff(plan) | RunningHooks(plan) | GaveUp(plan):
                return plan
            case Collecting(verdict=verdict) | Exited(failure=Verdict() as verdict):
                return verdict.restart
            case Stopping(then=Restart() as restart):
                return restart
            case Launching(instance):
                return instance.follows
        return None

    @property
    def restarts_on_request(self) -> bool:
        return self.restart is not None and self.restart.is_requested

    @property
    def suspension(self) -> str | None:
        return self.phase.instance.suspension if isinstance(self.phase, Watched) else None

    # What keeps us from acting:
    #
    #   a hold                     verdicts, and stops and relaunches that nobody asked for
    #   the breaker                verdicts, and relaunches that nobody asked for
    #   a runtime or node is away  verdicts, all relaunches, and deadlines
    #   a suspension               probes, verdicts and restarts
    #   observing                  stops, relaunches and hooks

    @property
    def is_blocked(self) -> bool:
        """There is to be neither a verdict nor a relaunch for now."""
        if self.restarts_on_request:
            return self.unreachable is not None
        return bool(self.blockers or self.history.hold)

    @property
    def unreachable(self) -> str | None:
        """What is out of reach, so that not even the operator can have a launch."""
        return self.blockers.get(Blocker.RUNTIME) or self.blockers.get(Blocker.GROUP)

    @property
    def is_ending_its_server(self) -> bool:
        """We have been told to stop, and the server is our own command, which ends with us."""
        return self.requests.stop_signal is not None and not self.attached

    @property
    def expects_stop(self) -> bool | None:
        """Whether the present server is as good as stopped. None where the phase does not say."""
        if self.attached and self.observing:
            return None
        is_over = isinstance(self.phase, GaveUp | Done) and not self.attached
        if self.is_ending_its_server or is_over or isinstance(self.phase, Collecting | Stopping):
            return True
        return False if isinstance(self.phase, Running) else None

    # The launch.

    @property
    def command(self) -> Command:
        return Command(self.launch, self.policy.command_line, parse_version(self.history.version))

    @property
    def remedied(self) -> Command:
        return with_remedies(self.command, self.history.remedies)

    @property
    def grace(self) -> float:
        """The seconds that the server gets to end in good order."""
        return self.policy.stop.grace + shutdown_seconds(self.command)

    @property
    def calls_for_help(self) -> list[Incident]:
        """The incidents of this outage on which we gave up."""
        return [i for i in self.outage if i.action is Response.GIVE_UP and not i.observed]

    def shown(self, remedies: Sequence[Applied]) -> str:
        """The launch with these remedies, as a shell command without secrets."""
        variables = [name for applied in remedies for name in applied.change.env]
        command = with_remedies(self.command, remedies)
        return shell_words(without_secrets(command, variables, self.policy))
