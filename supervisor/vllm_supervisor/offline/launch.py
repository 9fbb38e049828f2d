"""Follow one start of a server in a saved log, where its own lines stand in for the probes."""

import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial

from vllm_supervisor.detect.dumps import note_dump
from vllm_supervisor.detect.engine import EngineState
from vllm_supervisor.detect.errors import ClassifiedLine, Origin, as_if_serving
from vllm_supervisor.detect.output import Shortcut, apply_line, note_name
from vllm_supervisor.detect.processes import whole_number
from vllm_supervisor.detect.state import ServerState
from vllm_supervisor.detect.update import observe
from vllm_supervisor.logfiles.cleaning import Entry
from vllm_supervisor.model.diagnosis import PhaseTiming, Quote
from vllm_supervisor.model.launch import Launch
from vllm_supervisor.model.observations import Reach, Scraped
from vllm_supervisor.model.states import Role
from vllm_supervisor.offline.events import READABLE_MARK, Event
from vllm_supervisor.offline.stalls import StallTracker
from vllm_supervisor.policy.schema import Policy
from vllm_supervisor.vllm.command import Command, parse_version
from vllm_supervisor.vllm.lines import Line
from vllm_supervisor.vllm.metrics import MAX_ENGINES
from vllm_supervisor.vllm.secrets import Redactor
from vllm_supervisor.vllm.settings import Flags, flags_in, launch_with, topology_of

_MAX_LATENESS = 300  # seconds; an older line is from another clock or another excerpt

_SURELY_UP = {"statistics", "response"}
_LIKELY_UP = {"ignore", "request_error", "hold"}  # a warm-up can print these too
_SIGNS_OF_A_SERVER = {"phase", "raised", "start", "statistics", "shm_warning"}
_SIGNS_OF_VLLM = {"signature", "listening"}
_VLLM_FRAME = re.compile(r"/vllm/.*\.(py|so)\b")
_VLLM_NAME = re.compile(r"\bvllm\.[a-z]+\.|EngineCore|Engine core|EngineDead|POST /v1/|/bin/vllm\b")


class PhaseClock:
    """Keeps the time of one start, and how long each of its phases took."""

    def __init__(self) -> None:
        self.now = 0.0  # seconds since the first line that shows a time
        self.stopped = False
        self.since_stop: float | None = None
        self.latest: float | None = None  # on the log's own scale
        self._phase: str | None = None
        self._began = 0.0
        self._lines: dict[str, int] = {}  # where each phase first began
        self._seconds: dict[str, float] = {}

    def move_to(self, time: float | None) -> None:
        """Advance the clock. A line that arrives late does not turn it back."""
        if time is None:
            return
        passed = 0 if self.latest is None else time - self.latest
        if -_MAX_LATENESS < passed < 0:
            return
        self.latest, passed = time, max(passed, 0)
        if not self.stopped:
            self.now += passed
        elif self.since_stop is None:  # the request itself often shows no time
            self.since_stop = 0
        else:
            self.since_stop += passed

    def enter(self, phase: str, line: int) -> None:
        """Begin a phase. If it comes again, as with several engines, its times are added up."""
        if phase != self._phase:
            self._add_elapsed()
            self._phase = phase
            self._lines.setdefault(phase, line)

    def phases(self) -> tuple[PhaseTiming, ...]:
        self._add_elapsed()
        timed = self.latest is not None
        return tuple(
            PhaseTiming(phase, line, round(self._seconds[phase], 3) if timed else None)
            for phase, line in self._lines.items()
        )

    def _add_elapsed(self) -> None:
        if self._phase:
            self._seconds[self._phase] = self._seconds.get(self._phase, 0) + self.now - self._began
        self._began = self.now


@dataclass
class LatestLines:
    """The numbers of the last lines of each kind that shows how the server is doing."""

    ordinary: int = 0  # an ordinary line of start-up
    tokens: int = 0
    refusal: int = 0
    ending: int = 0  # a process says that it leaves
    successes: tuple[int, int] = (0, 0)


@dataclass
class FailingStreak:
    """The replies with status 500 since the last token or success."""

    first: Quote | None = None
    count: int = 0
    others: int = 0  # replies of any other kind since the first


def blank_states(policy: Policy) -> Callable[[], ServerState]:
    """Return a factory for the state of a server of which nothing is known yet."""
    unknown = Command(Launch(("vllm",)), policy.command_line)
    return partial(
        ServerState, policy, topology_of(unknown), Redactor(unknown, policy), launched_at=0
    )


class Start:
    """One start of a server, built up from its log lines."""

    def __init__(self, server: ServerState, origin: str | None, first_line: int) -> None:
        self.server, self.origin = server, origin
        self.first_line = self.last_line = first_line
        self.timeline = PhaseClock()
        self.stalls = StallTracker(server)
        self.latest = LatestLines()
        self.failed_responses = FailingStreak()
        self.shortcut = Shortcut(server)
        self.verdict_event: Event | None = None  # the supervisor's, if the log is its own
        self.state_event: Event | None = None  # the last that says `serving` or `suspect`
        self.is_server = False  # it prints what only vLLM prints
        self.is_vllm = False  # it is a server, or may be an excerpt of a vLLM log
        self.engines_started: set[str | None] = set()  # by the name in the prefix
        self.openings: set[str] = set()  # the kinds of first line seen
        self.phase_line: Quote | None = None  # the last that showed where start-up is
        self._only_engine_was_stopped = False
        self._flags: Flags = {}
        self._topology_inputs: tuple[object, ...] = ()  # what the topology was last worked out from

    @property
    def command(self) -> Command:
        """The launch, as far as the log shows it."""
        server = self.server
        sizes = {
            flag: (f"{n:.0f}",) for flag, n in server.settings.items() if flag.endswith("-size")
        }
        launch = launch_with({**sizes, **dict.fromkeys(sorted(server.switches), ()), **self._flags})
        return Command(launch, server.policy.command_line, parse_version(server.version))

    @property
    def saw_start_up(self) -> bool:
        server = self.server
        return bool(server.furthest_phase or self.openings or server.listening_at is not None)

    @property
    def engine_is_ready(self) -> bool:
        return self.server.furthest_phase == len(self.server.policy.phases)

    @property
    def is_script(self) -> bool:
        """Whether the engine is ready, with no sign of an API server."""
        has_http = self.server.up_at is not None or "banner" in self.openings
        return self.engine_is_ready and not has_http

    @property
    def asked_to_stop(self) -> bool:
        return self.timeline.stopped

    @property
    def is_over(self) -> bool:
        errors = (error for engine in self.server.engines.values() for error in engine.errors)
        return self.asked_to_stop or any(error.final for error in errors)

    @property
    def _prints_no_statistics(self) -> bool:
        """Whether statistics are turned off, in which case the log never shows a token."""
        return "--disable-log-stats" in self._flags

    def read(self, number: int, classified: ClassifiedLine) -> None:
        server, kinds = self.server, classified.kinds
        self.last_line = max(self.last_line, number)
        if not self.is_server:
            self._recognise(classified)
        if "shutdown" in kinds and not self._is_from_engine(classified.line):
            self._only_engine_was_stopped = False
        if self.asked_to_stop and not self._is_own_failure(classified):
            return
        server.line_count = number
        if server.up_at is None:
            self._detect_serving(kinds)
        if "response" in kinds:
            self._note_response(number, classified.line.text, kinds)
        if classified.origin is Origin.CLIENT:
            note_dump(server, self.timeline.now, classified)
        else:
            self._take_in(number, classified)

    def skim(self, entries: Iterator[Entry], most: int) -> tuple[Entry | None, int]:
        """Read up to `most` characters by the shortcut.

        Return the first entry that is left, and the number of characters that were read.
        """
        timeline, server, take = self.timeline, self.server, self.shortcut.take
        if server.up_at is None or timeline.stopped:
            return next(entries, None), 0
        origins, size, now = (None, self.origin), 0, timeline.now
        latest = -math.inf if timeline.latest is None else timeline.latest
        too_late = latest - _MAX_LATENESS
        for entry in entries:
            number, raw, at, origin = entry
            if origin not in origins or size > most or (raw[0] != "(" and READABLE_MARK in raw):
                return entry, size
            if at is not None and not too_late < at <= latest:
                timeline.move_to(at)
                now, latest, too_late = timeline.now, at, at - _MAX_LATENESS
            if (kinds := take(now, raw)) is None:
                return entry, size
            server.line_count = self.last_line = number
            size += len(raw)
            if "response" in kinds:
                self._note_response(number, raw, kinds)
        return None, size

    def note_event(self, event: Event) -> None:
        self.is_server = self.is_vllm = True
        self.last_line = max(self.last_line, event.line)
        if event.is_verdict:
            self.verdict_event = event
        elif not self.verdict_event:
            self.state_event = event

    def _note_response(self, number: int, text: str, kinds: Collection[str]) -> None:
        failed = self.failed_responses
        if "success" in kinds:
            if self._prints_no_statistics:
                self.stalls.note_success(self.timeline.now, *self.latest.successes)
            self.latest.successes, failed.first = (self.latest.successes[1], number), None
        elif "server_error" not in kinds:
            failed.others += 1
        elif failed.first:
            failed.count += 1
        else:
            self.failed_responses = FailingStreak(
                Quote(number, self.shortcut.split(text)[1]), count=1
            )
        if "refusal" in kinds:
            self.latest.refusal = number

    def _is_own_failure(self, classified: ClassifiedLine) -> bool:
        """Tell whether a line after a request to stop still counts as a failure.

        Deaths and lost peers are part of a stop. Other errors may just have been saved late.
        """
        policy, line, kinds = self.server.policy, classified.line, classified.kinds
        if "failed" in kinds:
            return False
        if signature := policy.signatures.get(kinds.get("signature", "")):
            return not policy.is_second_hand(signature)
        # An API server that fails to start stops its engine first, and prints its traceback then.
        is_uncaught = line.level is None and not self._is_from_engine(line)
        return self._only_engine_was_stopped and is_uncaught and self.server.up_at is None

    def _is_from_engine(self, line: Line) -> bool:
        return self.server.role_behind(line) in (Role.ENGINE, Role.WORKER)

    def _recognise(self, classified: ClassifiedLine) -> None:
        line, kinds = classified.line, classified.kinds.keys()
        self.is_server = bool(line.place or line.name or kinds & _SIGNS_OF_A_SERVER)
        self.is_server |= bool(_VLLM_FRAME.search(line.text))
        if self.is_server or kinds & _SIGNS_OF_VLLM or _VLLM_NAME.search(line.text):
            self.is_vllm = True

    def _detect_serving(self, kinds: Mapping[str, str]) -> None:
        """Notice that the server is up, in a log that lacks uvicorn's line that says so."""
        if self.saw_start_up:
            if kinds.keys() & _SURELY_UP or (self.engine_is_ready and "shm_warning" in kinds):
                self._come_up(has_served=False)
        elif kinds.keys() & (_SURELY_UP | _LIKELY_UP):
            engines = self.server.engines.values()
            earlier = [
                (engine, list(engine.errors), engine.stall.shm_warnings) for engine in engines
            ]
            self._come_up(has_served=True)
            for engine, errors, warnings in earlier:  # it was serving when it printed them
                engine.errors = [as_if_serving(self.server, error) for error in errors]
                engine.stall.shm_warnings = warnings

    def _take_in(self, number: int, classified: ClassifiedLine) -> None:
        server, line, kinds = self.server, classified.line, classified.kinds
        from_server = classified.origin is Origin.SERVER or server.up_at is None
        for (kind, name), groups in classified.meanings if from_server else ():
            self._interpret(kind, name, groups, Quote(number, line.text))
        if from_server and "engine_start" in kinds and len(self.engines_started) <= MAX_ENGINES:
            self.engines_started.add(line.name)
        members = server.members
        note_name(server, line)  # first, so that an error finds its engine
        if "shutdown" in kinds:
            self._only_engine_was_stopped = self._is_from_engine(line)
        if server.members is not members:
            self._learn_topology()
        apply_line(server, self.timeline.now, classified)
        if "setting" in kinds:
            self._learn_topology()
        if server.up_at is None:
            self._follow_start_up(number, classified)
        elif from_server and ("tokens" in kinds or "shm_warning" in kinds):
            self.timeline.enter(server.stage.value, number)
            if "shm_warning" in kinds:
                engines = server.engines_of(server.author(line))
                self.stalls.judge(engines, self.timeline.now, has_metrics=False)

    def _follow_start_up(self, number: int, classified: ClassifiedLine) -> None:
        line, kinds = classified.line, classified.kinds
        if (line.level == "INFO" and line.place) or "phase" in kinds or "progress_bar" in kinds:
            self.latest.ordinary = number
        if "phase" in kinds and self.server.startup_step:
            self.phase_line = Quote(number, line.text)
            self.timeline.enter(self.server.startup_step, number)

    def _interpret(self, kind: str, name: str, groups: Mapping[str, str], quote: Quote) -> None:
        server, now = self.server, self.timeline.now
        match kind:
            case "start":
                self.openings.add(name)
            case "arguments":
                self._flags = flags_in(groups.get("pairs", ""))
                server.redact = Redactor(self.command, server.policy)
                self._learn_topology()
            case "listening" if server.up_at is None:
                self._come_up(has_served=False)
            case "tokens":
                self.latest.tokens, self.failed_responses.first = quote.line, None
                self.stalls.note_tokens(self._engine(whole_number(groups.get("engine"))), now)
            case "statistics":
                engine = self._engine(whole_number(groups.get("engine")))
                has_tokens = self.latest.tokens == quote.line
                self.stalls.note_statistics(engine, now, groups, None if has_tokens else quote)
            case "owed" if server.up_at is not None:
                for engine in server.engines.values():
                    if engine.busy_since is None:
                        engine.busy_since = now
            case "ending":
                self.latest.ending = quote.line
            case "shutdown" if not self.is_over:
                self.timeline.stopped = True

    def _come_up(self, *, has_served: bool) -> None:
        server, now = self.server, self.timeline.now
        observe(server, now, Scraped(Reach.ANSWERED))
        for engine in server.engines.values():
            engine.first_token_at = now if has_served or self._prints_no_statistics else None
        self.timeline.enter(server.stage.value, server.line_count)

    def _engine(self, index: int | None) -> EngineState:
        server, index = self.server, min(index or 0, MAX_ENGINES)
        if index not in server.engines:
            server.engines[index] = EngineState(
                index, self.timeline.now, first_token_at=server.first_token_at
            )
        return server.engines[index]

    def _learn_topology(self) -> None:
        server = self.server
        known = self._flags, len(server.settings), len(server.switches), server.version
        if known != self._topology_inputs:
            self._topology_inputs = known
            topology = replace(topology_of(self.command), all_local=False)
            if topology != server.topology:
                server.topology = topology
                server.identify_processes()
        for member in server.members.values():
            self._engine(member.engine)
