"""What is known about one launch of a server. `update.py` writes it and `rules.py` reads it."""

import re
from collections import Counter, deque
from dataclasses import dataclass, field

from vllm_supervisor.detect.answers import KnownAnswers
from vllm_supervisor.detect.engine import EngineState, ErrorLine
from vllm_supervisor.detect.processes import Clues, ServerProcess, identify
from vllm_supervisor.detect.steps import BATCH_LIMIT
from vllm_supervisor.detect.traffic import Traffic
from vllm_supervisor.model.diagnosis import Quote
from vllm_supervisor.model.launch import MAX_NODES, Topology, local_pid, name_pid
from vllm_supervisor.model.observations import ProcessSample, Reach
from vllm_supervisor.model.states import Probe, Role, Stage
from vllm_supervisor.model.status import ProbeStatus
from vllm_supervisor.policy.schema import Policy
from vllm_supervisor.vllm.command import Command
from vllm_supervisor.vllm.lines import Line, LineSplitter, Source, ends_in_quotes
from vllm_supervisor.vllm.metrics import MAX_ENGINES
from vllm_supervisor.vllm.secrets import Redactor
from vllm_supervisor.vllm.settings import has_flag

_LONGEST_RECORD = 5  # seconds within which all the lines of one log record arrive
_NEVER_CUT = LineSplitter.LONGEST - 512  # bytes of text that are never cut, whatever the header
_NEW_TRACEBACK = re.compile(r"Traceback \(most recent call last\)|\[rank\d+\]:")
_CHAINS = ("exception occurred:", "following exception:")
_LONGEST_DUMP = 2**17  # characters
_FIRST_STEP = "launch"  # Python's imports, which come before the first line of any phase
LONGEST_QUOTE = 600
LAST_LINES = 15  # of a process, as evidence
KEPT_LINES = 60  # of a process, which is enough for twenty frames of a traceback


@dataclass(slots=True)
class ClientText:
    """A log record that may contain a client's text, and may go on over several lines."""

    opener: Line  # the record's first line, or any line with the same header
    text: str  # the text of the first line
    at: float
    is_error: bool
    _awaits_traceback: bool = True

    def takes(self, line: Line, text: str, at: float) -> bool:
        """Return whether a later line continues this record. Only the header of `line` is read."""
        opener = self.opener
        if at - self.at > _LONGEST_RECORD or line.source not in (None, opener.source):
            return False
        if line.level is not None:
            return bool(line.place) and (line.place, line.source) == (opener.place, opener.source)
        if self.is_error and opener.place is None:  # such a traceback has no header on its lines
            awaited, self._awaits_traceback = self._awaits_traceback, text.endswith(_CHAINS)
            return awaited or not _NEW_TRACEBACK.match(text)
        # vLLM escapes the line breaks in a prompt, but a log collector may restore them.
        return ends_in_quotes(self.text) and len(self.text.encode(errors="replace")) < _NEVER_CUT


@dataclass(slots=True)
class StepDump:
    """An engine's log record of a failed step. The tensors of an image make it span lines."""

    at: float
    place: str | None
    engines: tuple[int, ...]  # those that may have printed it
    lines: list[str] = field(default_factory=list, repr=False)
    size: int = 0
    is_cut: bool = False

    def takes(self, line: Line, at: float) -> bool:
        """Return whether a later line of the same process continues this record."""
        return line.place == self.place and at - self.at <= _LONGEST_RECORD

    def add(self, text: str) -> None:
        if not self.is_cut:  # after a gap, a client's string could not be told from the rest
            self.lines.append(text[:_LONGEST_DUMP])
            self.size += len(self.lines[-1]) + 1
            is_long = len(text.encode(errors="replace")) >= _NEVER_CUT
            self.is_cut = is_long or self.size >= _LONGEST_DUMP


@dataclass
class ServerState:
    """Everything that the output and the probes have shown about one launch."""

    policy: Policy
    topology: Topology
    redact: Redactor
    launched_at: float
    has_http: bool = True
    has_url: bool = False
    address_is_guess: bool = False
    logging_prefix: str = ""
    nodes_in_sight: int = MAX_NODES
    own_topology: Topology | None = None  # that of the user's launch, without remedies

    engines: dict[int, EngineState] = field(init=False)
    version: str | None = None
    command: Command | None = None  # as far as it is known
    script: Command | None = None  # a wrapper script or an earlier environment, for its secrets
    least_patience: float = 0  # seconds of stall to allow, as its flags make it slow
    has_unbounded_steps: bool = False  # its flags allow steps that its pace says nothing of
    engine_limit: int = MAX_ENGINES  # engines from this index on were removed, but keep metrics
    paused: bool = False  # vLLM is asleep, paused or waiting on purpose
    awaited: tuple[str, float] | None = None  # what an engine has said it waits for, and when
    pause_confirmed_at: float = 0
    probes: dict[Probe, ProbeStatus] = field(default_factory=dict)

    # From the output.
    startup_step: str | None = None  # shown as `phase`, one of the policy's `phases`
    startup_step_since: float = 0
    step_seconds: dict[str, float] = field(default_factory=dict)  # of the steps that are over
    cache_uses: set[str] = field(default_factory=set)  # `cache_hit` and the like, of `logs`
    furthest_phase: int = 0
    phase_count: int = 0  # how often the furthest phase has changed
    listening_at: float | None = None  # when it said, or was seen, to be listening
    was_up: bool = False  # by its earlier output, it was listening before we attached to it
    logged_port: int | None = None
    settings: dict[str, float] = field(default_factory=dict)  # by flag
    switches: set[str] = field(default_factory=set)  # the flags that the log shows to be on
    joined_ray: bool | None = None  # False if it has started a Ray cluster of its own
    line_count: int = 0
    shm_warning_count: int = 0
    companion_line_counts: Counter[str] = field(default_factory=Counter)
    client_text: ClientText | None = None
    fatal_record: ClientText | None = None  # in which the API server says that it is lost
    circumstance: ErrorLine | None = None  # the latest line that would explain a bare death
    contexts: set[str] = field(default_factory=set)  # rules whose `after` this phase has shown
    crash_frame: Quote | None = None  # the top one of the latest stack that a crash printed
    awaits_crash_frame: bool = False
    dumps: dict[Source | None, StepDump] = field(default_factory=dict)
    last_lines: dict[Source | None, deque[str]] = field(default_factory=dict)
    printed_at: dict[Source | None, float] = field(default_factory=dict)
    line_shapes: set[int] = field(default_factory=set)
    bars: dict[str, str] = field(default_factory=dict)
    names: dict[Source, str] = field(default_factory=dict)
    renamings: int = 0

    # From HTTP.
    up_at: float | None = None
    responded_at: float = 0
    scraped_at: float = 0
    broke_off_at: float = 0  # when a connection failed or counters fell: signs of a restart
    reach: Reach = Reach.REFUSED
    traffic: Traffic = field(default_factory=Traffic)
    known: KnownAnswers = field(default_factory=KnownAnswers)

    # From the processes.
    top: int | None = None  # the pid that was launched; an orphan never takes its place
    clues: dict[Source, Clues] = field(default_factory=dict)
    members: dict[Source, ServerProcess] = field(default_factory=dict)
    processes: dict[int, ProcessSample] = field(default_factory=dict)
    processes_at: float | None = None
    has_own_workers: bool = False  # a worker was seen whose parent is part of this launch
    unseen_nodes: tuple[int, ...] = ()  # out of contact; their last sample is kept
    host_pids: dict[int, int] = field(default_factory=dict)  # by pid inside the container
    rank_work: dict[int, tuple[float, str]] = field(default_factory=dict)  # latest, by rank
    peak_memory: dict[int, int] = field(default_factory=dict)
    stopped_since: dict[int, float] = field(default_factory=dict)
    gone: dict[ServerProcess, float] = field(default_factory=dict)
    oom_kills: tuple[int, int] | None = None  # the kernel's count at first, and now
    oom_kill_at: float | None = None
    stack_read_at: dict[int, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.engines = {
            index: EngineState(index, self.launched_at) for index in self.topology.engines
        }

    @property
    def stage(self) -> Stage:
        if self.up_at is None:
            return Stage.STARTING
        return Stage.WARMING if self.first_token_at is None else Stage.SERVING

    @property
    def first_token_at(self) -> float | None:
        times = (engine.first_token_at for engine in self.engines.values())
        return min((at for at in times if at is not None), default=None)

    @property
    def unreachable(self) -> bool:
        """Whether the server has no HTTP, or not at the address we ask. Neither is a failure."""
        if self.listening_at is None or self.up_at is not None:
            return not self.has_http
        had_time = self.scraped_at - self.listening_at >= self.policy.probes.interval
        return not self.has_http or (had_time and self.reach is Reach.REFUSED)

    @property
    def refuses_connections(self) -> bool:
        """As of the last scrape, if there has been one."""
        return self.scraped_at > 0 and self.reach is Reach.REFUSED

    @property
    def frontend_silent(self) -> bool:
        return self.up_at is not None and self.reach is not Reach.ANSWERED

    @property
    def is_furthest_phase(self) -> bool:
        return self.startup_step not in list(self.policy.phases)[: max(self.furthest_phase - 1, 0)]

    def begin_step(self, at: float, step: str | None) -> None:
        """Move on in start-up. A step that comes again, as with several engines, is added up."""
        last = self.startup_step or _FIRST_STEP
        seconds = at - (self.startup_step_since if self.startup_step else self.launched_at)
        self.step_seconds[last] = self.step_seconds.get(last, 0) + seconds
        self.startup_step, self.startup_step_since = step, at

    def progress_at(self, stage: Stage) -> int:
        """Return how far the launch has come, as a number to compare with other launches."""
        if stage is Stage.STARTING:
            return 1 + self.furthest_phase
        return len(self.policy.phases) + 1 + list(Stage).index(stage)

    def pending_since(self, engine: EngineState) -> float | None:
        """Return since when the engine has had work without progress, or None if it has no work.

        Nothing is expected while vLLM sleeps, or while a start may be waiting for other nodes.
        """
        if self.paused or (self.topology.nodes > self.nodes_in_sight and self.up_at is None):
            return None
        since = engine.advanced_at if self.up_at is None else engine.pending_since
        if since is not None and not self.unreachable:
            return since
        # Without HTTP, a dead process counts as a stall, unless the server progressed afterwards.
        advanced_at = max(each.advanced_at for each in self.engines.values())
        lost = min(self.lost_since(advanced_at).values(), default=None)
        return None if lost is None else max(lost, advanced_at)

    def lost_since(self, at: float) -> dict[ServerProcess, float]:
        """Return the processes that ended since `at`, with slack as progress is seen late."""
        slack = 2 * self.policy.probes.interval
        return {member: gone_at for member, gone_at in self.gone.items() if gone_at >= at - slack}

    def is_live(self, member: ServerProcess) -> bool:
        return member.source.host is None and member.pid in self.processes

    def shown_pid(self, member: ServerProcess) -> int:
        """Return the pid that an operator can signal on the process's node, if it is known."""
        return local_pid(self._outer_pid(member))

    def pid_in_words(self, member: ServerProcess) -> str:
        return name_pid(self._outer_pid(member))

    def _outer_pid(self, member: ServerProcess) -> int:
        return member.pid if member.source.host else self.host_pids.get(member.pid, member.pid)

    def live_members(self) -> list[ServerProcess]:
        return [member for member in self.members.values() if self.is_live(member)]

    @property
    def shared_ray(self) -> bool | None:
        """Whether the workers belong to a Ray cluster that outlives the server.

        A script may start Ray and then vLLM, and then the workers' parent is part of the launch.
        """
        if not self.joined_ray:
            return self.joined_ray
        workers = (m for m in self.members.values() if m.role is Role.WORKER)
        return not self.has_own_workers or any(worker.source.host for worker in workers)

    def outside_workers(self) -> tuple[int, ...]:
        """Return the pids of the workers that a shared Ray cluster runs on this machine."""
        if not self.shared_ray or self.top not in self.processes:
            return ()
        workers = (m for m in self.members.values() if m.role is Role.WORKER and m not in self.gone)
        return tuple(worker.pid for worker in workers if worker.source.host is None)

    def engines_of(self, member: ServerProcess | None) -> list[EngineState]:
        """Return the engine that a process belongs to, or all engines if that is not known."""
        if member and member.engine in self.engines:
            return [self.engines[member.engine]]
        return list(self.engines.values())

    def engines_explained_by(self, member: ServerProcess | None) -> list[EngineState]:
        """Return the engines whose stall this process's activity can explain.

        Only an engine's own processes count, because an API server is busy even during a hang.
        """
        if self.up_at is None:
            return list(self.engines.values())
        if member and member.engine is None and not self.frontend_silent:
            separate = any(other.role is Role.ENGINE for other in self.members.values())
            return [] if separate else list(self.engines.values())
        return self.engines_of(member)

    def processes_of(self, engine: EngineState) -> list[ServerProcess]:
        """Return the live processes whose stacks show what an engine is doing."""
        return [
            member
            for member in self.live_members()
            if member.role is not Role.HELPER
            and (
                member.engine == engine.index
                or any(each is engine for each in self.engines_explained_by(member))
            )
        ]

    def learn(self, source: Source, clues: Clues) -> bool:
        """Store a process's clues. Return True if they are new, so it must be identified again."""
        if clues == self.clues.get(source, Clues()):
            return False
        self.clues[source] = clues
        return True

    def identify_processes(self) -> None:
        grammar = self.policy.processes
        self.members = identify(self.top, self.processes, self.clues, self.topology, grammar)
        workers = (m for m in self.live_members() if m.role is Role.WORKER)
        self.has_own_workers |= any(self.processes[m.pid].parent in self.processes for m in workers)

    def restart_clocks(self, at: float) -> None:
        self.responded_at = self.pause_confirmed_at = at
        for engine in self.engines.values():
            engine.restart_clocks(at)
            engine.failing = None
            engine.pace.excuse(at)

    def expect_new_weights(self, at: float) -> None:
        self.known.expect_new_weights((engine.answers for engine in self.engines.values()), at)

    def use_flags(self, command: Command) -> None:
        """Adopt a command: the launch's own at first, then vLLM's if it runs behind a script."""
        self.command = command
        slow = (each for each in self.policy.patience.flags.values() if has_flag(command, each))
        self.least_patience = max((each.least for each in slow), default=0)
        unbounded = self.policy.steps.unbounded.values()
        self.has_unbounded_steps = any(has_flag(command, each) for each in unbounded)

    def longest_step(self, engine: EngineState) -> float | None:
        """Return the seconds that a healthy step of the engine can take, if its pace shows that."""
        if self.has_unbounded_steps or engine.metrics is None:
            return None
        given = self.command.number(BATCH_LIMIT) if self.command else None
        settings = {BATCH_LIMIT: given or 0} | self.settings
        return engine.step_times.longest(engine.metrics, settings, self.policy.steps)

    def rescale(self, engines: int) -> None:
        """Drop the highest engines, which elastic expert parallelism has removed."""
        if self.topology.is_elastic and engines > min(self.engines):
            self.engine_limit = engines
            self.engines = {index: e for index, e in self.engines.items() if index < engines}

    def set_paused(self, at: float, paused: bool) -> None:
        self.awaited = self.awaited if paused else None
        if paused != self.paused:
            self.paused = paused
            self.expect_new_weights(at)  # trainers pause a server to update its weights
            self.restart_clocks(at)

    def note_oom_kills(self, at: float, count: int | None) -> None:
        if count is not None:
            first, last = self.oom_kills or (count, count)
            self.oom_kills = first, count
            if count > last:
                self.oom_kill_at = at

    def recent_lines(self, source: Source | None) -> list[str]:
        return list(self.last_lines.get(source, ()))[-LAST_LINES:]

    def author(self, line: Line) -> ServerProcess | None:
        return self.members.get(line.source) if line.source else None

    def role_behind(self, line: Line) -> Role | None:
        """Return the role of the code that printed a line.

        The source file decides first: old versions run the engine inside an unnamed API server.
        """
        if line.place and self.policy.processes.is_frontend_file(line.place):
            return Role.FRONTEND
        author = self.author(line)
        return author.role if author else None

    def is_in_fatal_record(self, line: Line, at: float) -> bool:
        """Whether a line belongs to the record in which a serving API server says it is lost."""
        record = self.fatal_record
        return bool(record and line.place and record.takes(line, line.text, at))

    def without_prompt(self, text: str) -> str:
        heads = (pattern.before(text) for pattern in self.policy.logs.private.values())
        head = min((head for head in heads if head is not None), key=len, default=None)
        return text if head is None else f"{head}[removed]"

    def scrub(self, text: str) -> str:
        """Remove secrets and prompts from text that came from outside."""
        return self.redact(self.without_prompt(text))

    def clean(self, text: str) -> str:
        """Scrub text, and shorten it enough to quote."""
        text = self.scrub(text).rstrip()
        return text if len(text) <= LONGEST_QUOTE else text[: LONGEST_QUOTE - 3] + "..."
