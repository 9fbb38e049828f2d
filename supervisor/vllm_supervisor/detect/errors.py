"""Classify log lines, and keep the errors that would explain a failure.

Clients can get their own text into the log, so each error is given a level of `Trust`.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from enum import Enum, auto
from typing import NamedTuple

from vllm_supervisor.detect.engine import EngineState, ErrorLine, Trust
from vllm_supervisor.detect.processes import whole_number
from vllm_supervisor.detect.state import ClientText, ServerState
from vllm_supervisor.model.diagnosis import Quote
from vllm_supervisor.model.launch import on_node
from vllm_supervisor.model.states import Role
from vllm_supervisor.policy.failures import Signature
from vllm_supervisor.vllm.lines import Line, Source, ends_in_quotes, may_quote, parse_line
from vllm_supervisor.vllm.tracebacks import frames_above

MAX_SOURCES = 1024

# A pattern that matched: its kind (a key of `logs`, "phase" or "signature"), its id, its groups.
Meaning = tuple[tuple[str, str], Mapping[str, str]]
_ERROR_KINDS = frozenset({"signature", "raised", "failed", "exception"})
_HARMLESS_LEVELS = {"DEBUG", "INFO", "WARNING"}
_IDLE_MEMORY = 60  # seconds
_REORDERING = 1  # seconds by which a process's two streams may be read out of order


class Origin(Enum):
    """Whose text a line may contain."""

    SERVER = auto()
    CLIENT = auto()  # a request, or the rest of one
    SIDE_ERROR = auto()  # the error of a background task, or of one request, which it may quote


class ClassifiedLine(NamedTuple):
    line: Line
    meanings: Sequence[Meaning]
    kinds: Mapping[str, str]  # an id that matched, for each kind
    origin: Origin


def classify(server: ServerState, at: float, raw: str, node: int = 0) -> list[ClassifiedLine]:
    """Parse and classify each line of a record. Of the state, only `client_text` changes."""
    lines = parse_line(raw, server.logging_prefix)
    return [_classify(server, at, _from_node(node, line) if node else line) for line in lines]


def note_errors(server: ServerState, at: float, classified: ClassifiedLine) -> None:
    """If a line is an error, add it to the errors of the engines that it concerns."""
    line = classified.line
    is_harmless = line.level in _HARMLESS_LEVELS and "failed" not in classified.kinds
    if is_harmless or _ERROR_KINDS.isdisjoint(classified.kinds) or "harmless" in classified.kinds:
        return
    ranks = (groups.get("rank") for (kind, _), groups in classified.meanings if kind == "rank")
    quote = Quote(server.line_count, line.text, whole_number(next(ranks, None)))
    for (kind, name), groups in classified.meanings:
        signature = server.policy.signatures[name] if kind == "signature" else None
        if kind not in _ERROR_KINDS or (signature and not _in_context(server, line, signature)):
            continue
        trust = _trust(server, at, classified, kind, signature)
        error = ErrorLine(
            at,
            quote,
            line.source,
            order=_order(server),
            trust=trust,
            signature=name if signature else None,
            raised=kind == "raised",
            final=kind == "failed",
            uncaught=line.level is None,
            about=groups,
            phase_count=server.phase_count,
            node=line.node,
        )
        if signature and signature.circumstantial:
            server.circumstance = error if trust > Trust.UNTRUSTED else server.circumstance
            continue
        engines = server.engines_of(server.author(line))
        if error.uncaught and trust > Trust.UNTRUSTED:  # a logger's line may quote a client
            error.lasting = signature.lasting if signature else _follows_lasting(engines, line)
        kept = [engine.note_error(error) for engine in engines]
        if kind == "exception" and trust > Trust.UNTRUSTED and any(kept):
            error.frames = frames_above(server.last_lines.get(line.source, ()))


def note_companion_line(server: ServerState, at: float, log: str, raw: str) -> bool:
    """Note a line of a companion's log, and return whether it shows a failure.

    Only signatures marked `companion` count, as most of another program's errors do vLLM no harm.
    """
    server.companion_line_counts[log] += 1
    errors = [
        ErrorLine(
            at,
            Quote(server.companion_line_counts[log], line.text, log=log),
            None,
            order=_order(server),
            trust=Trust.TRUSTED if server.up_at is None else Trust.PLAUSIBLE,
            signature=name,
            about=groups,
            phase_count=server.phase_count,
        )
        for line in parse_line(raw)
        for (kind, name), groups in server.policy.line_meanings.search(line.text)
        if kind == "signature" and server.policy.signatures[name].companion
    ]
    for error in errors:
        for engine in server.engines.values():
            engine.note_error(error)
    return bool(errors)


def errors_of(engines: Iterable[EngineState], least: Trust = Trust.PLAUSIBLE) -> list[ErrorLine]:
    """Return the engines' errors that have at least this trust, the earliest first."""
    every = {id(e): e for engine in engines for e in engine.errors if e.trust >= least}
    return sorted(every.values(), key=lambda error: error.order)


def as_if_serving(server: ServerState, error: ErrorLine) -> ErrorLine:
    """Return the error with no more trust than its process gets once clients can connect."""
    member = server.members.get(error.source) if error.source else None
    most = Trust.PLAUSIBLE if member is None else Trust.TRUSTED
    if member and member.role is Role.FRONTEND:
        most = Trust.PLAUSIBLE if error.final else Trust.UNTRUSTED
    return replace(error, trust=min(error.trust, most))


def forget_survived_errors(server: ServerState, at: float, source: Source | None) -> None:
    """Forget the errors that did no harm, now that `source` has entered a new start-up phase.

    Some are kept, because one rank can fail while another goes on alone until the next collective.
    """
    for engine in server.engines.values():
        failed = {error.source for error in engine.errors if error.raised or error.final}

        def survived(error: ErrorLine) -> bool:
            if not error.signature:
                return True
            went_on = source is not None and error.source == source and at - error.at > _REORDERING
            return went_on or server.phase_count - error.phase_count >= 2

        engine.errors = [e for e in engine.errors if e.source in failed or not survived(e)]


def forget_idle_errors(server: ServerState, now: float) -> None:
    """Forget old errors while no advance could clear them: vLLM is idle, asleep or unreachable."""
    for engine in server.engines.values():
        if engine.errors and server.pending_since(engine) is None:
            engine.errors = [
                e for e in engine.errors if e.raised or e.lasting or now - e.at < _IDLE_MEMORY
            ]


def _from_node(node: int, line: Line) -> Line:
    source = line.source and line.source._replace(pid=on_node(node, line.source.pid))
    return line._replace(source=source, node=node)


def _classify(server: ServerState, at: float, line: Line) -> ClassifiedLine:
    if len(server.last_lines) >= MAX_SOURCES and line.source not in server.last_lines:
        line = line._replace(source=None, name=None)
    if server.dumps and (dump := server.dumps.get(line.source)) and dump.takes(line, at):
        return ClassifiedLine(line, (), {}, Origin.CLIENT)  # even if others printed in between
    meanings = server.policy.line_meanings.search(line.text)
    kinds = {kind: name for (kind, name), _ in meanings}
    if "ignore" in kinds or "request_error" in kinds or "background_error" in kinds:
        server.client_text = ClientText(line, line.text, at, is_error="ignore" not in kinds)
    elif server.client_text and not server.client_text.takes(line, line.text, at):
        server.client_text = None
    may_hold_a_prompt = "private" in kinds and (server.up_at is not None or not line.level)
    if may_hold_a_prompt and "ignore" not in kinds:
        line = line._replace(text=server.without_prompt(line.text))
        meanings = server.policy.line_meanings.search(line.text)
        kinds = {kind: name for (kind, name), _ in meanings}
    if "exception" in kinds and "failed" not in kinds and server.is_in_fatal_record(line, at):
        # The API server handles clients' text, so only the exception's type is kept.
        line = line._replace(text=line.text.partition(":")[0])
        meanings = server.policy.line_meanings.search(line.text)
        kinds = {kind: name for (kind, name), _ in meanings}
    if server.client_text is None:
        return ClassifiedLine(line, meanings, kinds, Origin.SERVER)
    origin = Origin.SIDE_ERROR if server.client_text.is_error else Origin.CLIENT
    return ClassifiedLine(line, meanings, kinds, origin)


def _in_context(server: ServerState, line: Line, signature: Signature) -> bool:
    """Whether the process's recent lines match the signature's `after`, as a traceback may."""
    after = signature.after
    return after is None or any(map(after.matches, server.recent_lines(line.source)))


def _follows_lasting(engines: Iterable[EngineState], line: Line) -> bool:
    """Whether the process has lost a thread, whose exception then belongs to the evidence."""
    return any(e.lasting and e.source == line.source for each in engines for e in each.errors)


def _order(server: ServerState) -> int:
    return server.line_count + server.companion_line_counts.total()


def _trust(
    server: ServerState,
    at: float,
    classified: ClassifiedLine,
    kind: str,
    signature: Signature | None,
) -> Trust:
    line, kinds = classified.line, classified.kinds
    role = server.role_behind(line)
    computes = role in (Role.ENGINE, Role.WORKER)
    if classified.origin is Origin.SIDE_ERROR:
        return Trust.UNTRUSTED
    if server.up_at is None:  # no client yet, but a wrapper or a library may only be grumbling
        uncaught = "exception" in kinds and (line.level is None or bool(signature))
        fatal = uncaught or kind == "raised" or "failed" in kinds
        return Trust.TRUSTED if computes or fatal else Trust.PLAUSIBLE
    if signature and may_quote(line.text) and _is_quoted(signature, classified):
        return Trust.UNTRUSTED
    if role is Role.FRONTEND:  # it logs errors of requests; only uncaught ones are its own
        ended_it = line.level is None or server.is_in_fatal_record(line, at)
        names_a_death = bool(signature and signature.echo) and "failed" in kinds
        its_own = kind == "failed" or names_a_death or (kind == "exception" and ended_it)
        return Trust.PLAUSIBLE if its_own else Trust.UNTRUSTED
    return Trust.TRUSTED if computes else Trust.PLAUSIBLE


def _is_quoted(signature: Signature, classified: ClassifiedLine) -> bool:
    relayed = (groups.get("text") for (kind, _), groups in classified.meanings if kind == "relay")
    text = next(relayed, None) or classified.line.text
    heads = [head for pattern in signature.match if (head := pattern.before(text)) is not None]
    return bool(heads) and all(map(ends_in_quotes, heads))
