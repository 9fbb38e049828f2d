"""Name the cause of a failure.

The earliest fatal error decides. Failing that, what happened to the ranks does, and then the rule.
"""

import signal
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from vllm_supervisor.detect.circumstances import cause_after_oom_kill, in_its_circumstances
from vllm_supervisor.detect.dumps import requests_of_failed_step
from vllm_supervisor.detect.engine import EngineState, ErrorLine, Trust
from vllm_supervisor.detect.errors import errors_of
from vllm_supervisor.detect.first_error import (
    MAX_QUOTES,
    SuspectedCause,
    fatal_error,
    first_exception,
    raised_in,
    raised_rank,
    reported_exceptions,
)
from vllm_supervisor.detect.rules import NO_OUTAGE, Match, gone_members, stopped_members
from vllm_supervisor.detect.stacks import Activity, in_host_code, ranks_of
from vllm_supervisor.detect.state import ServerState
from vllm_supervisor.model.diagnosis import CoreCause, Diagnosis
from vllm_supervisor.model.states import Probe, Role, Stage, duration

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
    """Diagnose a stall as `suspect`, or else as an outside wait or by what the stacks show."""
    suspect = suspect or _outside_wait(server, hang, now) or _stuck_process(server, hang)
    diagnosis = _diagnosis(server, suspect, describe(server, hang), now, hang.facts.state)
    lengths = (seconds for name, seconds in hang.facts.seconds.items() if name not in NO_OUTAGE)
    return replace(diagnosis, rule=hang.name, down_for=max(lengths, default=0))


def diagnose_exit(server: ServerState, code: int, now: float, node: int = 0) -> Diagnosis:
    """Diagnose an unrequested exit. Even 0 is a failure, as vLLM gives it when an engine dies."""
    engines = list(server.engines.values())
    errors = errors_of(engines)
    suspect = fatal_error(server, errors)
    if suspect is None and not (code == 1 and _api_server_raised(server, errors)):
        suspect = _death(server, engines)
    if suspect is None and code < 0 and not any(error.raised for error in errors):
        suspect = SuspectedCause(CoreCause.SERVER_KILLED, "")
    suspect = _blame_silent_node(server, suspect or first_exception(server, errors))
    symptom = _describe_exit(code) + (f" on node {node}" if node else "")
    # One that has come up and ended while nobody watched has probably served.
    stage = Stage.SERVING if server.was_up and server.up_at is None else server.stage
    return _diagnosis(server, suspect, symptom, now, stage, _signal_in(code))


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
    if (suspect := _suspect_in_stall(server, doubt)) and suspect.description:
        return suspect.description
    place, symptom = _where_it_stands(server, doubt).description, describe(server, doubt)
    return f"{place} ({symptom})" if place else symptom


def describe(server: ServerState, match: Match) -> str:
    """Say why a rule matches, by listing its facts and how long each has been true."""
    facts = match.facts
    names = list(match.rule.when.limits)
    details = [server.clean(facts.details[name]) for name in names if name in facts.details]
    is_stall = not details or "same_step_for" in names
    if "unanswered_for" in facts.seconds and facts.state is not Stage.STARTING and is_stall:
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
    engine, engines = match.facts.engine, _engines_from(server, match)
    errors = errors_of(engines)
    return (
        fatal_error(server, errors)
        or _death(server, engines)
        or _frozen_process(server, engine, match.cause)
        or _failed_rank(server, errors)
        or _rank_apart(server, engines, is_sure=True)
    )


def _failed_rank(server: ServerState, errors: Sequence[ErrorLine]) -> SuspectedCause | None:
    """Blame a rank that raised and left the others waiting, by its exception if that is known."""
    if not (raised := raised_rank(server, errors)):
        return None
    exception = first_exception(server, errors)
    return raised if exception.cause == CoreCause.UNKNOWN else exception


def _engines_from(server: ServerState, match: Match) -> list[EngineState]:
    """Return the engine that matched, and then the others, as it may only be waiting for one."""
    engine = match.facts.engine
    return [engine, *(other for other in server.engines.values() if other is not engine)]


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
    suspect = in_its_circumstances(server, suspect, ended_by, now)
    cause, reason = str(suspect.cause), suspect.description or symptom
    if suspect.description and symptom:
        reason += f" ({symptom})"
    if instead := cause_after_oom_kill(server, suspect, ended_by, now):
        cause, reason = instead, f"{reason}, and the kernel's OOM killer has just struck"
    first_token_at = server.first_token_at
    trusted = errors_of(server.engines.values(), Trust.TRUSTED)
    requests, unlisted_requests = requests_of_failed_step(server)
    return Diagnosis(
        cause=cause,
        reason=reason,
        stage=stage,
        progress=server.progress_at(stage),
        served_for=0 if first_token_at is None else now - first_token_at,
        down_for=now - min([now, *server.gone.values(), *(e.at for e in trusted if e.alarming)]),
        ranks=suspect.ranks,
        quotes=suspect.quotes,
        frame=suspect.frame,
        raised_in=raised_in(server, suspect),
        signature=suspect.signature if cause == suspect.cause else None,
        has_outside_peers=server.topology.has_outside_peers,
        numbers={**server.settings, **suspect.numbers},
        flags=server.command.flags if server.command else (),
        requests=requests,
        unlisted_requests=unlisted_requests,
    )


def _signal_in(code: int) -> int | None:
    if code < 0:
        return -code
    return code - _SHELL_SIGNAL_BASE if 0 < code - _SHELL_SIGNAL_BASE < signal.NSIG else None


def _api_server_raised(server: ServerState, errors: Sequence[ErrorLine]) -> bool:
    """Whether a start ended in an exception that blames no other process.

    An API server that fails to start stops its engine first, whose end is then no cause.
    """
    blames_another = any(error.final or error.raised for error in errors)
    return server.up_at is None and not blames_another and any(e.uncaught for e in errors)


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


def _death(server: ServerState, engines: Sequence[EngineState]) -> SuspectedCause | None:
    """Blame the first engine or worker to end, as the others follow it. Prefer its exception."""
    errors = errors_of(engines)
    for role, cause in ((Role.ENGINE, CoreCause.ENGINE_DIED), (Role.WORKER, CoreCause.WORKER_DIED)):
        gone = {m: at for e in engines for m, at in gone_members(server, e, role).items()}
        first = [member for member, at in gone.items() if at == min(server.gone.values())]
        if first and (any(e.raised for e in errors) or reported_exceptions(server, errors)):
            return first_exception(server, errors)
        if first:
            return SuspectedCause(cause, f"{first[0].label} has ended", ranks_of(first))
    return None


def _frozen_process(server: ServerState, engine: EngineState, cause: str) -> SuspectedCause | None:
    for role in (Role.WORKER, Role.ENGINE, Role.FRONTEND):
        if stopped := list(stopped_members(server, engine, role)):
            who = ", ".join(f"{member.label} ({server.pid_in_words(member)})" for member in stopped)
            named = CoreCause.SILENT_RANK if role is Role.WORKER else cause
            verb = "are" if stopped[1:] else "is"
            return SuspectedCause(named, f"{who} {verb} stopped", ranks_of(stopped))
    return None


def _rank_apart(
    server: ServerState, engines: Sequence[EngineState], *, is_sure: bool
) -> SuspectedCause | None:
    for apart in (engine.stall.confirmed_apart for engine in engines):
        if apart and apart.is_sure == is_sure:
            description, frame = server.clean(apart.description), server.clean(apart.frame)
            return SuspectedCause(CoreCause.SILENT_RANK, description, apart.ranks, frame=frame)
    return None


def _stuck_process(server: ServerState, hang: Match) -> SuspectedCause:
    """Name a hang in which no rank is surely at fault. The evidence decides, and not the rule."""
    behind = _rank_apart(server, _engines_from(server, hang), is_sure=False)
    if behind and not server.frontend_silent:
        return behind
    instead = server.policy.causes[hang.cause].with_requests
    is_live = Probe.PROCESSES in server.probes  # a saved log only suggests that requests wait
    has_requests = is_live and "unanswered_for" in hang.facts.seconds
    cause = instead if instead and has_requests else hang.cause
    warnings = (replace(q, text=server.clean(q.text)) for q in hang.facts.shm_warnings[:MAX_QUOTES])
    return replace(_where_it_stands(server, hang), cause=cause, quotes=tuple(warnings))


def _where_it_stands(server: ServerState, match: Match) -> SuspectedCause:
    """Describe the stack that says most. Blame its rank only if the engine has no other."""
    stalls = (engine.stall for engine in _engines_from(server, match))
    positions = {member: p for stall in stalls for member, p in stall.last_position.items()}
    on_host = in_host_code(positions)
    # An API server always looks busy, and one that waits for another says less than that one.
    busy = sorted(
        (
            member
            for member, position in positions.items()
            if position.activity is not Activity.IDLE
        ),
        key=lambda m: (m.role is Role.FRONTEND, m not in on_host, not m.is_rank),
    )
    if not busy:
        return SuspectedCause(match.cause, "")
    member, position = busy[0], positions[busy[0]]
    for_device = position.activity is Activity.DEVICE_WAIT or position.awaits_device
    verb = "waits for the device in" if for_device else "is in"
    may_wait_for_another = position.activity is Activity.COLLECTIVE or _has_peers(server)
    return SuspectedCause(
        match.cause,
        server.clean(f"{member.label} {verb} {position.frame}"),
        ranks_of([] if may_wait_for_another else [member]),
        frame=server.clean(position.frame),
    )


def _has_peers(server: ServerState) -> bool:
    """Whether a rank could be waiting for another, of its own engine or of one that has stalled."""
    stalled = [engine for engine in server.engines.values() if engine.stall.is_in_step]
    topology = server.topology
    is_alone = topology.sizes_known and topology.ranks_per_engine == 1
    return not is_alone or topology.has_outside_peers or len(stalled) > 1
