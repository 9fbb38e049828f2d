"""Split a saved log into the starts of each server, judge each, and suggest what to try."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from operator import attrgetter

from vllm_supervisor.detect.diagnosis import diagnose_errors, diagnose_hang, diagnose_stall
from vllm_supervisor.detect.engine import ErrorLine, Trust
from vllm_supervisor.detect.errors import (
    ClassifiedLine,
    Origin,
    classify,
    errors_of,
    note_companion_line,
)
from vllm_supervisor.detect.first_error import own_exceptions
from vllm_supervisor.detect.rules import facts_of, first_match
from vllm_supervisor.detect.state import ServerState
from vllm_supervisor.logfiles.entries import Entry
from vllm_supervisor.model.diagnosis import (
    CoreCause,
    Diagnosis,
    LogReport,
    StartReport,
    Suggestion,
    Verdict,
)
from vllm_supervisor.model.launch import Change
from vllm_supervisor.model.states import Stage
from vllm_supervisor.offline.launch import Start, blank_states
from vllm_supervisor.policy.schema import Policy
from vllm_supervisor.recover.ladder import applicable_remedies
from vllm_supervisor.vllm.secrets import change_words


def conclude(start: Start) -> StartReport:
    server = start.server
    verdict, diagnosis = _verdict(start)
    stage_known = start.saw_start_up or server.up_at is not None
    report = StartReport(
        verdict,
        _reason_without_cause(start),
        stage=server.stage if stage_known else None,
        timeline=start.timeline.phases(),
        vllm_version=server.version,
        origin=start.origin and server.clean(start.origin),
        first_line=start.first_line,
        last_line=start.last_line,
    )
    return _with_cause(report, diagnosis, start) if diagnosis else report


def _verdict(start: Start) -> tuple[Verdict, Diagnosis | None]:
    server, now = start.server, start.timeline.now
    if hang := start.stalls.hang:
        failure = diagnose_errors(server, now, Trust.PLAUSIBLE)
        signature = server.policy.signatures.get(failure.signature or "")
        errors = errors_of(server.engines.values(), Trust.TRUSTED)
        crashed = any(error.final for error in errors) and own_exceptions(errors)
        if (signature and not signature.echo) or crashed:
            return Verdict.FAILED, failure
        # An echo only shows how somebody ended the hung server.
        name = diagnose_stall if signature else diagnose_hang
        return Verdict.HUNG, name(server, hang, now)
    errors = errors_of(server.engines.values(), Trust.UNTRUSTED)
    if not all(_recovered_from(start, error) for error in errors):
        return Verdict.FAILED, _failure(start)
    if guess := _guess(start):
        return Verdict.INCONCLUSIVE, guess
    return (Verdict.INCONCLUSIVE if server.up_at is None else Verdict.HEALTHY), None


def _recovered_from(start: Start, error: ErrorLine) -> bool:
    """Tell whether the server got over an error that later tokens (10 s on) have not cleared."""
    server, latest, line = start.server, start.latest, error.quote.line
    if error.trust is Trust.UNTRUSTED:  # a dead engine shows in each request's error
        return not error.final or line < max(latest.refusal, latest.tokens)
    if error.final or error.raised:
        return False
    trusted = error.trust is Trust.TRUSTED
    if server.up_at is None:
        return not error.signature and not error.uncaught and line < latest.ordinary
    if error.quote.log or not (error.signature or (trusted and error.uncaught)):
        return True
    owed = any(engine.busy_since is not None for engine in server.engines.values())
    # One success proves little: a streaming request gets it before its first token.
    served = line < max(latest.tokens, latest.successes[0]) and not owed
    return served or (not trusted and line < latest.refusal)


def _failure(start: Start) -> Diagnosis:
    """Diagnose a failure, using errors that the API server relays only if nothing else is known."""
    server, now = start.server, start.timeline.now
    diagnosis = diagnose_errors(server, now, Trust.PLAUSIBLE)
    if diagnosis.signature or own_exceptions(errors_of(server.engines.values())):
        return diagnosis
    return diagnose_errors(server, now, Trust.UNTRUSTED, after=start.latest.refusal)


def _guess(start: Start) -> Diagnosis | None:
    server = start.server
    facts = [facts_of(server, engine, start.timeline.now) for engine in server.engines.values()]
    if server.up_at is None and not start.saw_start_up:  # an excerpt; most of a life is serving
        facts = [replace(each, state=Stage.SERVING) for each in facts]
    if (match := first_match(server.policy.guesses, facts, {})) is None:
        return None
    diagnosis = diagnose_stall(server, match, start.timeline.now)
    if match.rule.when.limits or match.rule.when.shm_warnings:
        return replace(diagnosis, reason=f"{diagnosis.reason}, and there the log ends")
    return replace(diagnosis, reason=_reason_without_cause(start))


def _reason_without_cause(start: Start) -> str:
    server, stopped = start.server, start.asked_to_stop
    if server.up_at is not None:
        did = "served" if start.latest.tokens else "came up"
        return f"the server {did}, and {'was asked to stop' if stopped else 'nothing failed'}"
    if not start.saw_start_up:
        return "these lines show neither a failure nor a server at work"
    where = f" ({server.startup_step})" if server.startup_step else ""
    return f"{'it was asked to stop' if stopped else 'the log ends'} during start-up{where}"


def _with_cause(report: StartReport, diagnosis: Diagnosis, start: Start) -> StartReport:
    server, policy = start.server, start.server.policy
    cause = policy.treatment(diagnosis.cause, diagnosis.signature)
    rungs = applicable_remedies(
        cause.ladder_at(diagnosis.stage), diagnosis.numbers, start.command, policy
    )
    shown = start.stalls.evidence if server.up_at is not None else [start.phase_line]
    evidence = tuple(replace(quote, text=server.clean(quote.text)) for quote in shown if quote)
    return replace(
        report,
        reason=diagnosis.reason,
        cause=diagnosis.cause,
        summary=cause.summary,
        ranks=diagnosis.ranks,
        evidence=diagnosis.quotes or evidence,
        requests=diagnosis.requests,
        unlisted_requests=diagnosis.unlisted_requests,
        remedies=tuple(_suggestion(name, change, start) for name, change in rungs),
        advice=cause.advice,
        restart_helps=cause.restart_helps(diagnosis.stage) if report.stage else None,
    )


def _suggestion(name: str, change: Change, start: Start) -> Suggestion:
    remedy = start.server.policy.remedies[name]
    wholes = [flag.partition(".")[0] for flag in change.flags if "." in flag]
    # vLLM lets a dotted key replace the flag's whole value.
    notes = [f"Put the key into your own {flag}." for flag in wholes if start.command.uses(flag)]
    summary = " ".join([remedy.summary, *notes])
    return Suggestion(name, summary, change_words(change, start.server.policy), remedy.needs_allow)


_OVERHEAD = 1000  # bytes for a process, an engine or an error, apart from its text

MAX_STARTS = 200  # the latest are listed
MAX_ORIGINS = 256
MAX_SIZE = 32 << 20  # bytes, of all open starts
_SYSTEM_ORIGINS = {"systemd", "kernel"}  # their lines are about whichever server is running
_LONGEST_STOP = 120  # seconds, after which a line is no longer part of a stop
_BEGINNINGS = {"start", "engine_start", "listening"}
_SEVERITY = [Verdict.INCONCLUSIVE, Verdict.HEALTHY, Verdict.HUNG, Verdict.FAILED]


def _size_of(server: ServerState) -> int:
    """Estimate the bytes that a start holds. Each part has a limit, but the limits multiply."""
    engines = server.engines.values()
    quotes = [error.quote for error in errors_of(engines, Trust.UNTRUSTED)]
    for engine in engines:
        quotes += (quote for _, quote in chain(*engine.stall.shm_warnings.values()))
    texts = chain(*server.last_lines.values(), server.bars.values(), (q.text for q in quotes))
    texts = chain(texts, *(dump.lines for dump in server.dumps.values()))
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

    def read(self, entry: Entry) -> None:
        self._unmeasured += _OVERHEAD + entry.text.__sizeof__()
        if self._unmeasured > MAX_SIZE // 2:
            self._trim()
        if entry.origin in _SYSTEM_ORIGINS and self._server:
            self._read_system_line(self._server, entry)
            return
        if entry.origin is not None:
            self._origin = entry.origin
        start = self._open.get(self._origin) or self._begin(entry)
        start.timeline.move_to(entry.at)
        for classified in classify(start.server, start.timeline.now, entry.text):
            if _begins_new_start(start, classified):
                start = self._begin(entry)
                start.timeline.move_to(entry.at)
            start.read(entry.number, classified)
        if start.is_server:
            self._server = start
        elif self._server and start.origin and not self._server.asked_to_stop:
            _note_companion(self._server, start.origin, entry)

    def report(self) -> LogReport | None:
        """Return the report, or None if nothing in the log comes from vLLM."""
        starts = [s for s in self._open.values() if s.is_server]
        lasts = [conclude(s) for s in starts or self._open.values() if s.is_vllm]
        if not lasts and not self._closed:
            return None
        lasts = lasts or [self._closed.pop()]
        listed = sorted([*self._closed, *lasts], key=lambda report: report.first_line)
        unlisted = max(self._closed_count - MAX_STARTS, 0)
        return LogReport(max(lasts, key=_severity), tuple(listed), unlisted)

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

    def _begin(self, entry: Entry) -> Start:
        self._close(self._origin)
        if len(self._open) >= MAX_ORIGINS:
            # A crowd of other programs must not push out the server.
            self._close(min(self._open.values(), key=attrgetter("is_server", "last_line")).origin)
        start = self._open[self._origin] = Start(self._blank_state(), self._origin, entry.number)
        return start

    def _close(self, origin: str | None) -> None:
        if (start := self._open.pop(origin, None)) and start.is_server:
            self._closed.append(conclude(start))
            self._closed_count += 1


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
    return report.cause is not None, _SEVERITY.index(report.verdict), explained, first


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
