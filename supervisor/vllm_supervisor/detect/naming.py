"""Name the cause of a failure: the earliest fatal error, else rank evidence, else the rule's."""

import signal
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace

from vllm_supervisor.detect.citing import MAX_QUOTES
from vllm_supervisor.detect.engine import LIKE_SAMPLES, Credit, Engine, Error
from vllm_supervisor.detect.errors import errors_of
from vllm_supervisor.detect.facts import gone_members, stopped_members
from vllm_supervisor.detect.judge import Match
from vllm_supervisor.detect.leads import (
    Lead,
    fatal_error,
    first_exception,
    own_exceptions,
    raised_rank,
)
from vllm_supervisor.detect.roster import Member
from vllm_supervisor.detect.view import View
from vllm_supervisor.model.diagnosis import CoreCause, Diagnosis
from vllm_supervisor.model.states import Role, Stage
from vllm_supervisor.model.words import duration

_AFTER_OOM_KILL = 30  # seconds within which a failure is put down to it
_SHELL_S_SIGNALS = 128  # a shell exits with this plus the signal that ended its command


def diagnose_hang(view: View, hang: Match, now: float) -> Diagnosis:
    errors = errors_of(view.engines.values())
    certain = any(error.raised or error.final for error in errors) or bool(view.gone)
    return replace(diagnose_stall(view, hang, now, _lead_in_stall(view, hang)), certain=certain)


def describe_doubt(view: View, doubt: Match) -> str:
    lead = _lead_in_stall(view, doubt)
    return (lead and lead.description) or describe(view, doubt)


def _lead_in_stall(view: View, match: Match) -> Lead | None:
    engine = match.facts.engine
    # An engine may only be waiting for another that stalled with it.
    engines = [engine, *(other for other in view.engines.values() if other is not engine)]
    errors = errors_of(engines)
    return (
        fatal_error(view, errors)
        or _death(view, engines)
        or _frozen_process(view, engine, match.cause)
        or raised_rank(view, errors)
        or _rank_apart(engines)
    )


def diagnose_stall(view: View, hang: Match, now: float, lead: Lead | None = None) -> Diagnosis:
    """By the rule alone, unless there is a lead."""
    warnings = [replace(q, text=view.clean(q.text)) for q in hang.facts.shm_warnings[:MAX_QUOTES]]
    lead = lead or _outside_wait(view, hang, now) or Lead(hang.cause, "", quotes=tuple(warnings))
    diagnosis = _diagnosis(view, lead, describe(view, hang), now, hang.facts.state)
    return replace(diagnosis, rule=hang.name, down_for=max(hang.facts.seconds.values(), default=0))


def _outside_wait(view: View, hang: Match, now: float) -> Lead | None:
    """No flag of ours cures what the server was waiting for."""
    if not (cause := view.policy.causes[hang.cause].while_waiting):
        return None
    stall, probes = hang.facts.engine.stall, view.policy.probes
    lately = now - probes.stacks_after - 2 * probes.interval - probes.timeout
    if stall.is_outside and (stall.explained_at or 0) >= lately:
        return Lead(cause, stall.explanation or "")
    return Lead(cause, "") if hang.facts.may_wait_for and not view.frontend_silent else None


def diagnose_exit(view: View, code: int, now: float, node: int = 0) -> Diagnosis:
    """Any exit that was not asked for is a failure: vLLM exits with 0 when its engine dies."""
    engines = list(view.engines.values())
    errors = errors_of(engines)
    lead = fatal_error(view, errors) or _death(view, engines)
    if lead is None and code < 0 and not any(error.raised for error in errors):
        lead = Lead(CoreCause.SERVER_KILLED, "")
    lead = _unless_for_want_of_a_node(view, lead or first_exception(view, errors))
    symptom = _describe_exit(code) + (f" on node {node}" if node else "")
    return _diagnosis(view, lead, symptom, now, view.stage, _signal_in(code))


def diagnose_lost_node(view: View, node: int, now: float) -> Diagnosis:
    """What the other nodes print on losing it says nothing of why it went."""
    lead = Lead(CoreCause.NODE_LOST, f"node {node} no longer runs its part of the server")
    return replace(_diagnosis(view, lead, "", now, view.stage), progress=0)


def diagnose_vanishing(view: View, symptom: str, stall: Match | None, now: float) -> Diagnosis:
    """As an exit, of which we did not see the code. In a stall, somebody has ended a hang."""
    if stall:
        hang = diagnose_hang(view, stall, now)
        return replace(hang, reason=f"{hang.reason}, and then {symptom}")
    engines = list(view.engines.values())
    errors = errors_of(engines)
    lead = fatal_error(view, errors) or _death(view, engines) or first_exception(view, errors)
    return _diagnosis(view, lead, symptom, now, view.stage)


def diagnose_docker_restart(view: View, now: float) -> Diagnosis:
    """Whatever the server printed as it went says nothing of the cause."""
    lead = Lead(CoreCause.DOCKER_RESTARTED, "the container ended while the Docker Engine was away")
    return replace(_diagnosis(view, lead, "", now, view.stage), progress=0)


def diagnose_errors(view: View, now: float, least: Credit, after: int = 0) -> Diagnosis:
    """From the lines alone, for a saved log."""
    errors = [e for e in errors_of(view.engines.values(), least) if e.final or e.order > after]
    lead = fatal_error(view, errors) or first_exception(view, errors)
    return _diagnosis(view, lead, "", now, view.stage)


def describe(view: View, match: Match) -> str:
    """Why a rule matches, in the words of its facts."""
    facts = match.facts
    names = list(match.rule.when.limits)
    if "unanswered_for" in facts.seconds and facts.state is not Stage.STARTING:
        names = list(dict.fromkeys(["unanswered_for", *names]))
    parts = [
        f"{name.removesuffix('_for').replace('_', ' ')} for {duration(facts.seconds[name])}"
        for name in names
    ]
    if match.rule.when.shm_warnings:
        parts.append(f"{len(facts.shm_warnings)} shared-memory warnings")
    if "canary_failing_for" in names and facts.engine.failing:
        parts.append(facts.engine.failing.detail)
    elif facts.may_wait_for and {"unanswered_for", "unexplained_for"}.issuperset(names):
        parts.append(f"it may be waiting for {facts.may_wait_for}")
    if facts.state is Stage.STARTING:
        return f"start-up{f' ({facts.phase})' if facts.phase else ''}: {', '.join(parts)}"
    return (f"engine {facts.engine.index}: " if len(view.engines) > 1 else "") + ", ".join(parts)


def _diagnosis(
    view: View, lead: Lead, symptom: str, now: float, stage: Stage, ended_by: int | None = None
) -> Diagnosis:
    cause, reason = str(lead.cause), lead.description or symptom
    if lead.description and symptom:
        reason += f" ({symptom})"
    instead = view.policy.causes[cause].after_oom_kill
    if instead and _follows_from_oom_kill(view, lead, ended_by, now):
        cause, reason = instead, f"{reason}, and the kernel's OOM killer has just struck"
    first_token_at = view.first_token_at
    trusted = errors_of(view.engines.values(), Credit.TRUSTED)
    return Diagnosis(
        cause=cause,
        reason=reason,
        stage=stage,
        progress=view.progress_at(stage),
        served_for=0 if first_token_at is None else now - first_token_at,
        down_for=now - min([now, *view.gone.values(), *(e.at for e in trusted if e.alarming)]),
        ranks=lead.ranks,
        quotes=lead.quotes,
        signature=lead.signature if cause == lead.cause else None,
        has_outside_peers=view.topology.has_outside_peers,
        numbers={**view.settings, **lead.numbers},
    )


def _follows_from_oom_kill(view: View, lead: Lead, ended_by: int | None, now: float) -> bool:
    """The count is a whole control group's, so it explains only what has no reason of its own."""
    if view.oom_kill_at is None or now - view.oom_kill_at > _AFTER_OOM_KILL:
        return False
    if signature := view.policy.signatures.get(lead.signature or ""):
        return view.policy.is_second_hand(signature) or not signature.is_specific
    if ended_by not in (None, signal.SIGKILL) and not view.gone:
        return False
    errors = errors_of(view.engines.values())
    exceptions = own_exceptions(errors)
    if ended_by == signal.SIGKILL:  # some versions kill themselves after a fatal exception
        failed = {error.source for error in errors if error.raised or error.final}
        exceptions = [error for error in exceptions if error.source in failed]
    return not exceptions or _went_without_a_word(view, errors, view.oom_kill_at)


def _went_without_a_word(view: View, errors: Sequence[Error], killed_at: float) -> bool:
    """Whether the first to go went at the kill, and only those that outlived them complain."""
    first_at = min(view.gone.values(), default=None)
    if first_at is None or abs(first_at - killed_at) > view.policy.probes.interval:
        return False
    first = {member.source for member, at in view.gone.items() if at == first_at}
    return first.isdisjoint(error.source for error in errors)


def _signal_in(code: int) -> int | None:
    if code < 0:
        return -code
    return code - _SHELL_S_SIGNALS if 0 < code - _SHELL_S_SIGNALS < signal.NSIG else None


def _unless_for_want_of_a_node(view: View, lead: Lead) -> Lead:
    """A lost connection is not the cause, if the node at its other end has gone silent."""
    signature = view.policy.signatures.get(lead.signature or "")
    only_follows = signature.echo if signature else lead.cause == CoreCause.UNKNOWN
    silent = [node for node in view.unseen_nodes if node]
    if not silent or not only_follows:
        return lead
    return Lead(CoreCause.NODE_LOST, f"node {silent[0]} is out of contact", quotes=lead.quotes)


def _describe_exit(code: int) -> str:
    if code >= 0:
        return f"the server exited with code {code}"
    with suppress(ValueError):
        return f"the server was ended by {signal.Signals(-code).name}"
    return f"the server was ended by signal {-code}"


def _ranks(members: Iterable[Member]) -> tuple[int, ...]:
    return tuple(sorted({member.rank for member in members if member.rank is not None}))


def _death(view: View, engines: Sequence[Engine]) -> Lead | None:
    """Only the first to go: the others follow it down. One that said why is quoted."""
    errors = errors_of(engines)
    for role, cause in ((Role.ENGINE, CoreCause.ENGINE_DIED), (Role.WORKER, CoreCause.WORKER_DIED)):
        gone = {m: at for e in engines for m, at in gone_members(view, e, role).items()}
        first = [member for member, at in gone.items() if at == min(view.gone.values())]
        if first and any(error.raised for error in errors):
            return first_exception(view, errors)
        if first:
            return Lead(cause, f"{first[0].label} has ended", _ranks(first))
    return None


def _frozen_process(view: View, engine: Engine, cause: str) -> Lead | None:
    for role in (Role.WORKER, Role.ENGINE, Role.FRONTEND):
        if stopped := list(stopped_members(view, engine, role)):
            who = ", ".join(f"{member.label} ({view.pid_in_words(member)})" for member in stopped)
            named = CoreCause.SILENT_RANK if role is Role.WORKER else cause
            return Lead(named, f"{who} {'are' if stopped[1:] else 'is'} stopped", _ranks(stopped))
    return None


def _rank_apart(engines: Sequence[Engine]) -> Lead | None:
    for stall in (engine.stall for engine in engines):
        if stall.apart and len(stall.apart_at) >= LIKE_SAMPLES:
            return Lead(CoreCause.SILENT_RANK, stall.apart.description, stall.apart.ranks)
    return None
