"""Name the cause of a failure.

The earliest fatal error decides. Failing that, what happened to the ranks does, and then the rule.
"""

import signal
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace

from vllm_supervisor.detect.engine import REPEATS_NEEDED, EngineState, ErrorLine, Trust
from vllm_supervisor.detect.errors import errors_of
from vllm_supervisor.detect.first_error import (
    MAX_QUOTES,
    SuspectedCause,
    fatal_error,
    first_exception,
    own_exceptions,
    raised_rank,
)
from vllm_supervisor.detect.processes import ServerProcess
from vllm_supervisor.detect.rules import NO_OUTAGE, Match, gone_members, stopped_members
from vllm_supervisor.detect.state import ServerState
from vllm_supervisor.model.diagnosis import CoreCause, Diagnosis
from vllm_supervisor.model.states import Role, Stage, duration

_AFTER_OOM_KILL = 30  # seconds within which a failure is blamed on the OOM killer
_SHELL_SIGNAL_BASE = 128  # a shell exits with this plus the signal that ended its command


def diagnose_hang(server: ServerState, hang: Match, now: float) -> Diagnosis:
    """Diagnose a hang from all the evidence: errors, processes and stacks."""
    errors = errors_of(server.engines.values())
    certain = any(error.raised or error.final for error in errors) or bool(server.gone)
    diagnosis = diagnose_stall(server, hang, now, _suspect_in_stall(server, hang))
    return replace(diagnosis, certain=certain)


def diagnose_stall(
    server: ServerState, hang: Match, now: float, suspect: SuspectedCause | None = None
) -> Diagnosis:
    """Diagnose a stall as `suspect`, or else as an outside wait or the rule's own cause."""
    warnings = [replace(q, text=server.clean(q.text)) for q in hang.facts.shm_warnings[:MAX_QUOTES]]
    suspect = (
        suspect
        or _outside_wait(server, hang, now)
        or SuspectedCause(hang.cause, "", quotes=tuple(warnings))
    )
    diagnosis = _diagnosis(server, suspect, describe(server, hang), now, hang.facts.state)
    lengths = (seconds for name, seconds in hang.facts.seconds.items() if name not in NO_OUTAGE)
    return replace(diagnosis, rule=hang.name, down_for=max(lengths, default=0))


def diagnose_exit(server: ServerState, code: int, now: float, node: int = 0) -> Diagnosis:
    """Diagnose an unrequested exit. Even 0 is a failure, as vLLM gives it when an engine dies."""
    engines = list(server.engines.values())
    errors = errors_of(engines)
    suspect = fatal_error(server, errors) or _death(server, engines)
    if suspect is None and code < 0 and not any(error.raised for error in errors):
        suspect = SuspectedCause(CoreCause.SERVER_KILLED, "")
    suspect = _blame_silent_node(server, suspect or first_exception(server, errors))
    symptom = _describe_exit(code) + (f" on node {node}" if node else "")
    return _diagnosis(server, suspect, symptom, now, server.stage, _signal_in(code))


def diagnose_vanishing(
    server: ServerState, symptom: str, stall: Match | None, now: float
) -> Diagnosis:
    """Diagnose an exit whose code is unknown. During a stall, assume that somebody ended a hang."""
    if stall:
        hang = diagnose_hang(server, stall, now)
        return replace(hang, reason=f"{hang.reason}, and then {symptom}")
    engines = list(server.engines.values())
    errors = errors_of(engines)
    suspect = (
        fatal_error(server, errors) or _death(server, engines) or first_exception(server, errors)
    )
    return _diagnosis(server, suspect, symptom, now, server.stage)


def diagnose_outside_end(server: ServerState, cause: str, reason: str, now: float) -> Diagnosis:
    """Diagnose the loss of a node or of Docker. The server's last errors only follow from that."""
    diagnosis = _diagnosis(server, SuspectedCause(cause, reason), "", now, server.stage)
    return replace(diagnosis, progress=0)


def diagnose_errors(server: ServerState, now: float, least: Trust, after: int = 0) -> Diagnosis:
    """Diagnose a saved log from its error lines alone."""
    errors = [e for e in errors_of(server.engines.values(), least) if e.final or e.order > after]
    suspect = fatal_error(server, errors) or first_exception(server, errors)
    return _diagnosis(server, suspect, "", now, server.stage)


def describe_doubt(server: ServerState, doubt: Match) -> str:
    """Say in one phrase why the server is in doubt."""
    suspect = _suspect_in_stall(server, doubt)
    return (suspect and suspect.description) or describe(server, doubt)


def describe(server: ServerState, match: Match) -> str:
    """Say why a rule matches, by listing its facts and how long each has been true."""
    facts = match.facts
    names = list(match.rule.when.limits)
    details = [server.clean(facts.details[name]) for name in names if name in facts.details]
    if "unanswered_for" in facts.seconds and facts.state is not Stage.STARTING and not details:
        names = list(dict.fromkeys(["unanswered_for", *names]))
    parts = [
        f"{name.removesuffix('_for').replace('_', ' ')} for {duration(facts.seconds[name])}"
        for name in names
    ]
    if match.rule.when.shm_warnings:
        parts.append(f"{len(facts.shm_warnings)} shared-memory warnings")
    if details:
        parts += details
    elif facts.may_wait_for and {"unanswered_for", "unexplained_for"}.issuperset(names):
        parts.append(f"it may be waiting for {facts.may_wait_for}")
    if facts.state is Stage.STARTING:
        return f"start-up{f' ({facts.phase})' if facts.phase else ''}: {', '.join(parts)}"
    return (f"engine {facts.engine.index}: " if len(server.engines) > 1 else "") + ", ".join(parts)


def _suspect_in_stall(server: ServerState, match: Match) -> SuspectedCause | None:
    engine = match.facts.engine
    # An engine may only be waiting for another that stalled with it.
    engines = [engine, *(other for other in server.engines.values() if other is not engine)]
    errors = errors_of(engines)
    return (
        fatal_error(server, errors)
        or _death(server, engines)
        or _frozen_process(server, engine, match.cause)
        or raised_rank(server, errors)
        or _rank_apart(engines)
    )


def _outside_wait(server: ServerState, hang: Match, now: float) -> SuspectedCause | None:
    """Blame what the server was waiting for, if anything, since no change of flags cures that."""
    if not (cause := server.policy.causes[hang.cause].while_waiting):
        return None
    stall, probes = hang.facts.engine.stall, server.policy.probes
    lately = now - probes.stacks_after - 2 * probes.interval - probes.timeout
    if stall.is_outside and (stall.explained_at or 0) >= lately:
        return SuspectedCause(cause, stall.explanation or "")
    may_be_waiting = hang.facts.may_wait_for and not server.frontend_silent
    return SuspectedCause(cause, "") if may_be_waiting else None


def _diagnosis(
    server: ServerState,
    suspect: SuspectedCause,
    symptom: str,
    now: float,
    stage: Stage,
    ended_by: int | None = None,
) -> Diagnosis:
    cause, reason = str(suspect.cause), suspect.description or symptom
    if suspect.description and symptom:
        reason += f" ({symptom})"
    instead = server.policy.causes[cause].after_oom_kill
    if instead and _follows_from_oom_kill(server, suspect, ended_by, now):
        cause, reason = instead, f"{reason}, and the kernel's OOM killer has just struck"
    first_token_at = server.first_token_at
    trusted = errors_of(server.engines.values(), Trust.TRUSTED)
    return Diagnosis(
        cause=cause,
        reason=reason,
        stage=stage,
        progress=server.progress_at(stage),
        served_for=0 if first_token_at is None else now - first_token_at,
        down_for=now - min([now, *server.gone.values(), *(e.at for e in trusted if e.alarming)]),
        ranks=suspect.ranks,
        quotes=suspect.quotes,
        signature=suspect.signature if cause == suspect.cause else None,
        has_outside_peers=server.topology.has_outside_peers,
        numbers={**server.settings, **suspect.numbers},
    )


def _follows_from_oom_kill(
    server: ServerState, suspect: SuspectedCause, ended_by: int | None, now: float
) -> bool:
    """Return whether the kernel's OOM killer is the likely cause.

    Its count covers a whole control group, so it explains only a failure with no cause of its own.
    """
    if server.oom_kill_at is None or now - server.oom_kill_at > _AFTER_OOM_KILL:
        return False
    if signature := server.policy.signatures.get(suspect.signature or ""):
        return server.policy.is_second_hand(signature) or not signature.is_specific
    if ended_by not in (None, signal.SIGKILL) and not server.gone:
        return False
    errors = errors_of(server.engines.values())
    exceptions = own_exceptions(errors)
    if ended_by == signal.SIGKILL:  # some versions kill themselves after a fatal exception
        failed = {error.source for error in errors if error.raised or error.final}
        exceptions = [error for error in exceptions if error.source in failed]
    return not exceptions or _died_silently(server, errors, server.oom_kill_at)


def _died_silently(server: ServerState, errors: Sequence[ErrorLine], killed_at: float) -> bool:
    """Whether the first processes to end did so at the OOM kill, and printed no error."""
    first_at = min(server.gone.values(), default=None)
    if first_at is None or abs(first_at - killed_at) > server.policy.probes.interval:
        return False
    first = {member.source for member, at in server.gone.items() if at == first_at}
    return first.isdisjoint(error.source for error in errors)


def _signal_in(code: int) -> int | None:
    if code < 0:
        return -code
    return code - _SHELL_SIGNAL_BASE if 0 < code - _SHELL_SIGNAL_BASE < signal.NSIG else None


def _blame_silent_node(server: ServerState, suspect: SuspectedCause) -> SuspectedCause:
    """Blame a node that is out of contact, if the error is only a lost connection or unknown."""
    signature = server.policy.signatures.get(suspect.signature or "")
    only_follows = signature.echo if signature else suspect.cause == CoreCause.UNKNOWN
    silent = [node for node in server.unseen_nodes if node]
    if not silent or not only_follows:
        return suspect
    reason = f"node {silent[0]} is out of contact"
    return SuspectedCause(CoreCause.NODE_LOST, reason, quotes=suspect.quotes)


def _describe_exit(code: int) -> str:
    if code >= 0:
        return f"the server exited with code {code}"
    with suppress(ValueError):
        return f"the server was ended by {signal.Signals(-code).name}"
    return f"the server was ended by signal {-code}"


def _ranks(members: Iterable[ServerProcess]) -> tuple[int, ...]:
    return tuple(sorted({member.rank for member in members if member.rank is not None}))


def _death(server: ServerState, engines: Sequence[EngineState]) -> SuspectedCause | None:
    """Blame the first engine or worker to end, as the others follow it. Prefer a raised error."""
    errors = errors_of(engines)
    for role, cause in ((Role.ENGINE, CoreCause.ENGINE_DIED), (Role.WORKER, CoreCause.WORKER_DIED)):
        gone = {m: at for e in engines for m, at in gone_members(server, e, role).items()}
        first = [member for member, at in gone.items() if at == min(server.gone.values())]
        if first and any(error.raised for error in errors):
            return first_exception(server, errors)
        if first:
            return SuspectedCause(cause, f"{first[0].label} has ended", _ranks(first))
    return None


def _frozen_process(server: ServerState, engine: EngineState, cause: str) -> SuspectedCause | None:
    for role in (Role.WORKER, Role.ENGINE, Role.FRONTEND):
        if stopped := list(stopped_members(server, engine, role)):
            who = ", ".join(f"{member.label} ({server.pid_in_words(member)})" for member in stopped)
            named = CoreCause.SILENT_RANK if role is Role.WORKER else cause
            verb = "are" if stopped[1:] else "is"
            return SuspectedCause(named, f"{who} {verb} stopped", _ranks(stopped))
    return None


def _rank_apart(engines: Sequence[EngineState]) -> SuspectedCause | None:
    for stall in (engine.stall for engine in engines):
        if stall.apart and len(stall.apart_at) >= REPEATS_NEEDED:
            return SuspectedCause(CoreCause.SILENT_RANK, stall.apart.description, stall.apart.ranks)
    return None
