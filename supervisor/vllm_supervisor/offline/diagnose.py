"""Split a saved log into the starts of each server, and choose the one to report in full."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from operator import attrgetter

from vllm_supervisor.detect.engine import Trust
from vllm_supervisor.detect.errors import (
    ClassifiedLine,
    Origin,
    classify,
    errors_of,
    note_companion_line,
)
from vllm_supervisor.detect.state import ServerState
from vllm_supervisor.logfiles.cleaning import Entry
from vllm_supervisor.model.diagnosis import CoreCause, LogReport, StartReport, Verdict
from vllm_supervisor.model.states import Stage
from vllm_supervisor.offline.events import Event, parse_event
from vllm_supervisor.offline.launch import Start, blank_states
from vllm_supervisor.offline.verdict import conclude
from vllm_supervisor.policy.schema import Policy
from vllm_supervisor.vllm.lines import Line

_OVERHEAD = 1000  # bytes for a process, an engine or an error, apart from its text
_WIDEST = 4  # bytes for a character

MAX_STARTS = 200  # the latest are listed
MAX_ORIGINS = 256
MAX_SIZE = 32 << 20  # bytes, of all open starts
_SYSTEM_ORIGINS = {"systemd", "kernel"}  # their lines are about whichever server is running
_LONGEST_STOP = 120  # seconds, after which a line is no longer part of a stop
_BEGINNINGS = {"start", "engine_start", "listening"}
_PASTE = 10  # lines, at most, of an error that somebody has pasted
_SEVERITY = [Verdict.INCONCLUSIVE, Verdict.HEALTHY, Verdict.HUNG, Verdict.FAILED]


def _size_of(server: ServerState) -> int:
    """Estimate the bytes that a start holds. Each part has a limit, but the limits multiply."""
    engines = server.engines.values()
    errors = errors_of(engines, Trust.UNTRUSTED)
    quotes = [error.quote for error in errors]
    for engine in engines:
        quotes += (quote for _, quote in chain(*engine.stall.shm_warnings.values()))
    texts = chain(*server.last_lines.values(), server.bars.values(), (q.text for q in quotes))
    texts = chain(texts, *(d.lines for d in server.dumps.values()), *(e.frames for e in errors))
    objects = len(server.last_lines) + len(engines) + len(quotes) + len(server.line_shapes) // 16
    return _OVERHEAD * objects + sum(map(str.__sizeof__, texts))


class LogReader:
    """Reads a saved log entry by entry, and reports on every start in it."""

    def __init__(self, policy: Policy) -> None:
        self._blank_state = blank_states(policy)
        self._open: dict[str | None, Start] = {}  # by origin
        self._origin: str | None = None
        self._server: Start | None = None  # the server that printed last
        self._closed: deque[StartReport] = deque(maxlen=MAX_STARTS)
        self._closed_count = 0
        self._unmeasured = 0  # bytes that the latest lines may have added
        self._condemned: StartReport | None = None  # the latest closed start with a verdict event
        self._has_events = False
        self._first_entries: list[Entry] = []

    def read(self, entries: Iterable[Entry]) -> None:
        rest = iter(entries)
        entry, skimmed = next(rest, None), 0
        while entry:
            self._unmeasured += _OVERHEAD + entry.text.__sizeof__() + _WIDEST * skimmed
            if self._unmeasured > MAX_SIZE // 2:
                self._trim()
            start = self._read_in_full(entry)
            entry, skimmed = start.skim(rest, MAX_SIZE // 16) if start else (next(rest, None), 0)
        self._unmeasured += _WIDEST * skimmed

    def report(self) -> LogReport | None:
        """Return the report, or None if nothing in the log comes from vLLM."""
        starts = [s for s in self._open.values() if s.is_server]
        lasts = [conclude(s) for s in starts or self._open.values() if s.is_vllm]
        if not lasts and not self._closed:
            pasted = self._pasted_error()
            return LogReport(pasted, (pasted,)) if pasted else None
        lasts = lasts or [self._closed.pop()]
        listed = sorted([*self._closed, *lasts], key=lambda report: report.first_line)
        worst = max(lasts, key=_severity)
        if self._condemned and self._condemned is not worst and not worst.verdict.is_failure:
            # Whoever asks about a supervisor's log wants to know why it had to act.
            since = f"{self._condemned.reason}; in the last start {worst.reason}"
            worst = replace(self._condemned, reason=since)
            listed = [worst if each is self._condemned else each for each in listed]
        return LogReport(worst, tuple(listed), max(self._closed_count - MAX_STARTS, 0))

    def _pasted_error(self) -> StartReport | None:
        """Judge a few lines with no sign of vLLM as its exception, whose type may be left out."""
        if not 0 < len(self._first_entries) <= _PASTE:
            return None
        for report in map(conclude, self._open.values()):
            is_known = report.cause != CoreCause.UNKNOWN or len(self._first_entries) == 1
            if report.verdict is Verdict.FAILED and is_known:
                return report
        last = self._first_entries[-1]
        start = Start(self._blank_state(), last.origin, last.number)
        for classified in classify(start.server, 0, last.text):
            meanings = [(("exception", "pasted"), {}), *classified.meanings]
            kinds = {**classified.kinds, "exception": "pasted"}
            start.read(last.number, ClassifiedLine(classified.line, meanings, kinds, Origin.SERVER))
        report = conclude(start)
        return None if report.cause in (None, CoreCause.UNKNOWN) else report

    def _read_in_full(self, entry: Entry) -> Start | None:
        """Read an entry without any shortcut. Return its start, if that is a server's."""
        if entry.origin in _SYSTEM_ORIGINS and self._server:
            self._read_system_line(self._server, entry)
            return None
        event = parse_event(entry.number, entry.text)
        if event and not self._may_be_a_client_s(entry):
            self._read_event(event, entry.origin)
            return None
        if entry.origin is not None:
            self._origin = entry.origin
        start = self._open.get(self._origin) or self._begin(self._origin, entry.number)
        start.timeline.move_to(entry.at)
        for classified in classify(start.server, start.timeline.now, entry.text):
            if _begins_new_start(start, classified):
                start = self._begin(self._origin, entry.number)
                start.timeline.move_to(entry.at)
            start.read(entry.number, classified)
            start.shortcut.learn(entry.text, classified)
        if len(self._first_entries) <= _PASTE:
            self._first_entries.append(entry)
        if start.is_server:
            self._server = start
            return start
        if self._server and start.origin and not self._server.asked_to_stop:
            _note_companion(self._server, start.origin, entry)
        return None

    def _may_be_a_client_s(self, entry: Entry) -> bool:
        """Whether the line goes on with a prompt, or with a traceback that has no headers.

        Real events follow such tracebacks too, so in the supervisor's own log they are believed.
        """
        start = self._open.get(entry.origin)
        if not start or not (record := start.server.client_text):
            return False
        start.timeline.move_to(entry.at)
        if not record.is_error:
            return record.takes(Line(entry.text), entry.text, start.timeline.now)
        is_bare = not record.opener.source and not record.opener.place
        return is_bare and not self._has_events and start.timeline.now - record.at <= 1

    def _read_event(self, event: Event, origin: str | None) -> None:
        """Give one of the supervisor's own lines to the start that it is about.

        A lone server's lines have the supervisor's origin. In a fleet they have the target's name.
        """
        self._has_events = True
        beside = self._open.get(origin)
        if event.target and (event.target in self._open or not (beside and beside.is_server)):
            origin = event.target
        start = self._open.get(origin)
        if event.is_launch and start and start.is_server:
            self._close(origin)
        elif event.is_verdict or event.state_is_known:
            (start or self._begin(origin, event.line)).note_event(event)

    def _read_system_line(self, start: Start, entry: Entry) -> None:
        """Read a line of systemd or the kernel, unless it may be about another service."""
        names = ["vllm", "python", "nvrm", *filter(None, [start.origin])]
        if len(self._open) == 1 or any(name.lower() in entry.text.lower() for name in names):
            for classified in classify(start.server, start.timeline.now, entry.text):
                start.read(entry.number, classified)

    def _trim(self) -> None:
        """Free memory: drop the last lines of the quietest programs, then close their starts."""
        self._unmeasured = 0
        starts = sorted(self._open.values(), key=lambda start: start.last_line)
        excess = sum(_size_of(start.server) for start in starts) - MAX_SIZE
        for start in starts:
            if excess > 0:
                excess -= _size_of(start.server)
                for lines in start.server.last_lines.values():
                    lines.clear()
                excess += _size_of(start.server)
        for start in starts[:-1]:
            if excess > 0:
                excess -= _size_of(start.server)
                self._close(start.origin)

    def _begin(self, origin: str | None, line: int) -> Start:
        self._close(origin)
        if len(self._open) >= MAX_ORIGINS:
            # A crowd of other programs must not push out the server.
            self._close(min(self._open.values(), key=attrgetter("is_server", "last_line")).origin)
        start = self._open[origin] = Start(self._blank_state(), origin, line)
        return start

    def _close(self, origin: str | None) -> None:
        if (start := self._open.pop(origin, None)) and start.is_server:
            self._closed.append(report := conclude(start))
            self._closed_count += 1
            if start.verdict_event:
                self._condemned = report


def _note_companion(start: Start, origin: str, entry: Entry) -> None:
    """Record a companion program's line under its line number in this file.

    The server's state orders errors by the sum of its logs' line counts. Here all lines come from
    one file, so the counts are set to add up to the line number.
    """
    server = start.server
    server.line_count, server.companion_line_counts[origin] = 0, entry.number - 1
    note_companion_line(server, start.timeline.now, origin, entry.text)
    server.companion_line_counts.clear()


def _severity(report: StartReport) -> tuple[bool, int, bool, int]:
    """Rank the reports. Of servers that failed together, the first to say why ranks highest."""
    explained = report.cause not in (None, CoreCause.UNKNOWN)
    first = -report.evidence[0].line if report.evidence else report.last_line
    in_doubt = report.verdict is Verdict.INCONCLUSIVE and report.stage in (
        Stage.WARMING,
        Stage.SERVING,
    )
    return report.cause is not None or in_doubt, _SEVERITY.index(report.verdict), explained, first


def _begins_new_start(start: Start, classified: ClassifiedLine) -> bool:
    server, kinds = start.server, classified.kinds
    if (start.timeline.since_stop or 0) > _LONGEST_STOP:
        return True
    if classified.origin is Origin.CLIENT or kinds.keys().isdisjoint(_BEGINNINGS):
        return False
    ended = start.is_over or server.up_at is not None
    if "start" in kinds:
        erred = any(engine.errors for engine in server.engines.values())
        past_launch = server.startup_step not in (None, next(iter(server.policy.phases), None))
        return ended or erred or past_launch or kinds["start"] in start.openings
    if "engine_start" in kinds:  # one for each engine of a start
        is_known = classified.line.name in start.engines_started
        again = is_known and (ended or server.topology.data == 1)
        return again or server.up_at is not None or (ended and not start.engines_started)
    return start.is_over or start.stalls.hang is not None  # each API server says that it listens


class LiveLog:
    """Tells apart the starts of a server in a log that is still being written."""

    def __init__(self, policy: Policy) -> None:
        self.policy = policy  # for the next start
        self.start = Start(blank_states(policy)(), None, 1)

    def read(self, at: float, lines: Sequence[str]) -> Iterator[tuple[Start, list[str]]]:
        """Yield the lines, grouped by the start that they belong to."""
        own: list[str] = []
        self.start.timeline.move_to(at)
        for line in lines:
            for classified in classify(self.start.server, self.start.timeline.now, line):
                if _begins_new_start(self.start, classified):
                    if own:
                        yield self.start, own
                    self.start, own = Start(blank_states(self.policy)(), None, 1), []
                    self.start.timeline.move_to(at)
                self.start.read(self.start.last_line + 1, classified)
            own.append(line)
        if own:
            yield self.start, own
