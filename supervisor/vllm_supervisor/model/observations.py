"""Everything that the core can learn. It knows nothing else, not even the time.

Recordings store these by tag and field name. A new field needs a default; any other change needs
a new recording format.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Generic, TypeVar

from vllm_supervisor.model.diagnosis import CoreCause
from vllm_supervisor.model.history import Answer
from vllm_supervisor.model.launch import Launch, name_pid


@dataclass(frozen=True)
class Tick:
    """Time has passed. Deadlines are judged on ticks only."""


@dataclass(frozen=True)
class Launched:
    pid: int  # like every pid that the core sees, as the server itself knows it; 0 if unknown
    host_pid: int | None = None  # if it is in a container


@dataclass(frozen=True)
class Discovered:
    """A server runs without us, or we owe it a start. A container's is repeated until taken up."""

    launch: Launch  # the user's
    running: Launch | None  # None if it is for us to start
    is_new: bool = False  # the user has made it since we last looked
    is_outdated: bool = False  # `launch` is an earlier supervisor's command, and ours differs
    is_kept: bool = False  # even so, it is to run until its next restart
    exactly: Launch | None = None  # with its own variables, if `running` has ours in their place
    definition: str | None = None  # Compose's digest of the container's service


@dataclass(frozen=True)
class StoppedExternally:
    """No server runs, and it is not for us to start one."""

    reason: str
    answers_start: bool = False  # it is the reply to our StartServer


@dataclass(frozen=True)
class Suspended:
    """An operator has paused the server, or is stopping it. None when that is over."""

    reason: str | None


class Blocker(StrEnum):
    RUNTIME = "runtime"  # Docker, or the launcher, is out of reach
    GROUP = "group"  # another node is
    BREAKER = "breaker"


@dataclass(frozen=True)
class Blocked:
    """Neither a verdict nor a relaunch for now. None lifts what `by` has imposed."""

    by: Blocker
    reason: str | None


@dataclass(frozen=True)
class LaunchFailed:
    """No process was started."""

    cause: str
    reason: str
    remedy: str | None = None  # that another node cannot apply

    @classmethod
    def beside(cls, survivors: tuple[int, ...]) -> "LaunchFailed":
        reason = f"{name_pid(survivors[0])} of the last server is still there after SIGKILL"
        return cls(CoreCause.UNKILLABLE.value, reason)


@dataclass(frozen=True)
class Printed:
    """Whole lines of the server's output."""

    lines: tuple[str, ...]
    node: int = 0


@dataclass(frozen=True)
class EarlierOutput:
    """What the server printed before we attached to it."""

    lines: tuple[str, ...]
    came_up: bool = False  # to be assumed where the log is too long, or cannot be read
    missed: int = 0  # the number of lines at the end that no supervisor has read
    has_gap: bool = False  # some lines between the start and the end were not kept


@dataclass(frozen=True)
class FlagsFound:
    """How the script that we were given has really started vLLM."""

    launch: Launch


@dataclass(frozen=True)
class CompanionPrinted:
    """Whole lines that were added to the log of a program which works with the server."""

    log: str
    lines: tuple[str, ...]


@dataclass(frozen=True)
class Exited:
    """The launched process ended. A negative code is the signal that ended it."""

    code: int
    oom_kills: int | None = None  # as in ProcessesSampled
    with_docker: bool = False  # the Docker Engine stopped, and took it along
    unseen_nodes: tuple[int, ...] = ()  # out of contact at that moment


@dataclass(frozen=True)
class NodeEnded:
    """Another node no longer runs its part of the server."""

    node: int
    code: int | None  # as in Exited; None if it was taken away, or nobody saw it end
    oom_kills: int | None = None


@dataclass(frozen=True)
class Vanished:
    """The server is lost, with no exit code, and nothing shows that it was meant."""

    reason: str


@dataclass(frozen=True)
class LogChecked:
    """What keeps the server's log file from being read, or None."""

    problem: str | None


@dataclass(frozen=True)
class HooksRan:
    """Those that come before a relaunch, with whatever result."""


@dataclass(frozen=True)
class ServerStopped:
    """Stopping is over. Survivors outlived SIGKILL."""

    survivors: tuple[int, ...] = ()


@dataclass(frozen=True)
class StopFailed:
    """Our own code has raised an exception, so the server may still run."""


@dataclass(frozen=True)
class ConfigChanged:
    """vLLM's --config file has been edited, so the next launch is a new one."""

    config: Mapping[str, object] = field(repr=False)


@dataclass(frozen=True)
class StopRequested:
    """The operator wants supervision to end, and with it the server of our own command."""

    signal: int


@dataclass(frozen=True)
class ResetRequested:
    """The operator wants the user's own launch back, and a full budget."""


@dataclass(frozen=True)
class RestartRequested:
    drain: float | None = None  # seconds at most; None for the policy's


@dataclass(frozen=True)
class HoldRequested:
    seconds: float
    by: str | None = None
    note: str | None = None


@dataclass(frozen=True)
class ResumeRequested:
    """The operator ends a hold."""


@dataclass(frozen=True)
class ProcessSample:
    """One live process. The counters include its children that have ended."""

    pid: int
    parent: int
    started: float  # seconds after boot
    command: str  # or the title that the process gave itself
    status: str = "sleeping"
    cpu_seconds: float = 0
    read_bytes: int = 0
    written_bytes: int = 0
    resident_bytes: int = 0
    host_pid: int | None = None  # if it is in a container
    output_bytes: int = 0  # written anywhere, the log included

    @property
    def stopped(self) -> bool:
        return self.status == "stopped"


@dataclass(frozen=True)
class ProcessesSampled:
    processes: tuple[ProcessSample, ...]
    problem: str | None = None
    oom_kills: int | None = None  # the kernel's running count, for the server's control group
    listening: bool = False  # its port has been seen open, in a network that we may not reach
    unseen_nodes: tuple[int, ...] = ()  # whose processes are left out, and may well be there


@dataclass(frozen=True)
class Frame:
    file: str
    function: str
    line: int


Stack = tuple[Frame, ...]  # innermost frame first
Threads = tuple[Stack, ...]  # of one process, the main thread first


@dataclass(frozen=True)
class StacksSampled:
    """The stacks that could be read, by pid, and why any other could not."""

    stacks: Mapping[int, Threads]
    problems: Mapping[int, str] = field(default_factory=dict)


@dataclass(frozen=True)
class EngineMetrics:
    tokens: float = 0
    cache_usage: float = 0
    requests: float = 0  # running and waiting
    asleep: bool = False
    running: float | None = None
    deferred: float = 0  # waiting for something other than room, such as a transfer
    cache_tokens: float = 0  # the cache's size; 0 if it is not known
    block_tokens: float = 0  # the size of the blocks in which requests take it
    # Counters, like `tokens`.
    finished: float = 0  # requests that ran to their end
    steps: float = 0
    step_tokens: float = 0
    latencies: float = 0  # between two tokens of a request, or of whole requests that make none
    latency_seconds: float = 0
    prefill_seconds: float = 0  # of the finished requests
    prefill_tokens: float = 0  # that were computed in that time, and not found in a cache
    preemptions: float = 0
    drafted: float = 0  # tokens, by speculative decoding
    accepted: float = 0


@dataclass(frozen=True)
class Replies:
    """The API server's counts of its replies."""

    succeeded: float = 0
    failed: float = 0  # by the server's fault; a bad request counts as neither
    weight_updates: float = 0
    errors: float = 0  # requests that failed in an engine; a stream has had its 200 by then


class Reach(StrEnum):
    ANSWERED = "answered"  # with any status
    SILENT = "silent"
    REFUSED = "refused"


@dataclass(frozen=True)
class Scraped:
    """One request for /metrics. An engine that is not listed is unknown, not idle."""

    reach: Reach
    engines: Mapping[int, EngineMetrics] = field(default_factory=dict)
    problem: str | None = None
    version: str | None = None
    replies: Replies | None = None
    connections: tuple[int, ...] | None = None  # by the clients' ports; None if out of sight


@dataclass(frozen=True)
class ScrapeSkipped:
    """No client is connected, so an optional scrape was left out."""


OVERLOADED = (429, 503)  # the statuses with which a server says that its queue is full


class Reply(StrEnum):
    ANSWERED = "answered"
    UNANSWERED = "unanswered"  # timed out or cut off: the work is still owed
    FAILED = "failed"  # an error, to a request that this launch has answered before
    UNAVAILABLE = "unavailable"  # turned away, which says nothing about the engine
    HELD = "held"  # the server is paused or asleep


@dataclass(frozen=True)
class CanaryReturned:
    engine: int
    reply: Reply
    detail: str = ""
    status: int | None = None  # of an HTTP error
    canary: str | None = None  # the digest of the one that was answered, and of the model
    has_worked: bool = False  # this launch has answered it before
    requests: int = 0  # that the engine ran for it, so that they are not taken for clients'
    tokens: int | None = None  # likewise; None if the server has not said
    refusals: int = 0  # requests that were turned away
    check: str | None = None  # the id of the policy's check that fits this model
    check_digest: str | None = None  # as it was sent
    answers: Mapping[str, Answer] = field(default_factory=dict)  # by prompt
    unchecked: str | None = None  # why the prompts that were asked for have no answers
    model: str | None = None  # a digest of the model's files, if they can be seen


@dataclass(frozen=True)
class PauseChecked:
    """Whether the server says that it is paused or asleep; None if it does not say."""

    held: bool | None
    silent: bool = False  # it has the routes, and they hang


@dataclass(frozen=True)
class Gpu:
    index: int
    name: str
    used_bytes: int | None
    total_bytes: int | None
    utilization: int | None  # percent
    pids: tuple[int, ...] = ()


@dataclass(frozen=True)
class GpusSampled:
    gpus: tuple[Gpu, ...]
    problem: str | None = None


@dataclass(frozen=True)
class KernelMessage:
    seconds_ago: float
    text: str


@dataclass(frozen=True)
class Host:
    """What the machine says of itself. None stands for what could not be read."""

    shm_total_bytes: int | None = None
    shm_used_bytes: int | None = None
    memory_limit_bytes: int | None = None  # the control group's, or else the machine's
    memory_used_bytes: int | None = None
    oom_kills: int | None = None  # as in ProcessesSampled; in an incident, since the launch
    xid_errors: tuple[KernelMessage, ...] | None = None  # the GPU driver's, oldest first
    oom_messages: tuple[KernelMessage, ...] | None = None


@dataclass(frozen=True)
class Machine:
    """That of another node."""

    node: int
    gpus: tuple[Gpu, ...]
    host: Host


@dataclass(frozen=True)
class EvidenceGathered:
    """A last look before the server is stopped."""

    stacks: Mapping[int, Threads] = field(default_factory=dict)
    gpus: tuple[Gpu, ...] = ()
    processes: tuple[ProcessSample, ...] | None = None  # None if they could not be read
    host: Host | None = None
    other_nodes: tuple[Machine, ...] = ()


Finding = (
    Printed
    | EarlierOutput
    | FlagsFound
    | CompanionPrinted
    | ProcessesSampled
    | StacksSampled
    | Scraped
    | ScrapeSkipped
    | CanaryReturned
    | PauseChecked
    | GpusSampled
)
Request = HoldRequested | ResumeRequested | RestartRequested | ResetRequested
Event = (
    Finding
    | Request
    | Tick
    | Launched
    | LaunchFailed
    | Exited
    | NodeEnded
    | Vanished
    | LogChecked
    | HooksRan
    | EvidenceGathered
    | ServerStopped
    | StopFailed
    | ConfigChanged
    | StopRequested
    | Discovered
    | StoppedExternally
    | Suspended
    | Blocked
)
_Seen = TypeVar("_Seen", covariant=True)  # an Event, or a reload, which needs the policy's types


@dataclass(frozen=True)
class Observation(Generic[_Seen]):
    at: float  # seconds on a clock that never jumps
    generation: int  # the launch that it concerns; a late result of an earlier one is dropped
    event: _Seen
