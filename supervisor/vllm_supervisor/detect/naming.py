"""Name the cause of a failure: the earliest fatal error, else rank evidence, else the rule's."""

import signal
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from vllm_supervisor.detect.engine import LIKE_SAMPLES, Engine, Error
from vllm_supervisor.detect.facts import gone_members, stopped_members
from vllm_supervisor.detect.judge import Match
from vllm_supervisor.detect.roster import Member, whole_number
from vllm_supervisor.detect.view import View
from vllm_supervisor.model.diagnosis import CoreCause, Diagnosis, Quote
from vllm_supervisor.model.states import Role, Stage
from vllm_supervisor.model.words import duration, name_ranks
from vllm_supervisor.vllm.lines import Source

MAX_QUOTES = 8


@dataclass(frozen=True)
class _Lead:
    cause: str
    description: str
    ranks: tuple[int, ...] = ()
    quotes: tuple[Quote, ...] = ()


def diagnose_hang(view: View, hang: Match, now: float) -> Diagnosis:
    engine = hang.facts.engine
    # An engine may only be waiting for another that stalled with it.
    engines = [engine, *(other for other in view.engines.values() if other is not engine)]
    own_cause = view.policy.hangs[hang.name].cause or hang.name
    lead = (
        _fatal_error(view, engines)
        or _lost_process(view, engines)
        or _frozen_process(view, engine, own_cause)
        or _rank_evidence(view, engines)
        or _Lead(own_cause, "", quotes=hang.facts.shm_warnings[:MAX_QUOTES])
    )
    return _diagnosis(view, lead, describe(view, hang), now, hang.facts.state, hang.name)


def diagnose_exit(view: View, code: int, now: float) -> Diagnosis:
    """Any exit that was not asked for is a failure: vLLM exits with 0 when its engine dies."""
    engines = list(view.engines.values())
    exceptions = tuple(error.quote for error in _errors(engines))[:1]
    raised = _raised(view, engines)
    lead = _fatal_error(view, engines) or (None if raised else _lost_process(view, engines))
    if lead is None and code < 0 and not raised:
        lead = _Lead(CoreCause.SERVER_KILLED, "")
    if lead is None:
        ranks, quotes = (raised.ranks, raised.quotes) if raised else ((), exceptions)
        lead = _Lead(CoreCause.UNKNOWN, quotes[-1].text if quotes else "", ranks, quotes)
    return _diagnosis(view, lead, _describe_exit(code), now, view.stage, None)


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
    if facts.state is Stage.STARTING:
        return f"start-up{f' ({facts.phase})' if facts.phase else ''}: {', '.join(parts)}"
    return (f"engine {facts.engine.index}: " if len(view.engines) > 1 else "") + ", ".join(parts)


def _diagnosis(
    view: View, lead: _Lead, symptom: str, now: float, stage: Stage, rule: str | None
) -> Diagnosis:
    first_token_at = view.first_token_at
    return Diagnosis(
        cause=str(lead.cause),
        reason=f"{lead.description} ({symptom})" if lead.description else symptom,
        stage=stage,
        progress=view.progress_at(stage),
        served_for=0 if first_token_at is None else now - first_token_at,
        ranks=lead.ranks,
        quotes=lead.quotes,
        rule=rule,
    )


def _describe_exit(code: int) -> str:
    if code >= 0:
        return f"the server exited with code {code}"
    with suppress(ValueError):
        return f"the server was ended by {signal.Signals(-code).name}"
    return f"the server was ended by signal {-code}"


def _errors(engines: Iterable[Engine]) -> list[Error]:
    every = {id(error): error for engine in engines for error in engine.errors}
    return sorted(every.values(), key=lambda error: error.quote.line)


def _fatal_error(view: View, engines: Sequence[Engine]) -> _Lead | None:
    errors = _errors(engines)
    first = next((error for error in errors if error.cause), None)
    if first is None or first.cause is None:
        return None
    raised = _raised(view, engines)
    onlooker = first.source is not None and not _ranks_in(view, [first])
    if onlooker and raised and raised.quotes[0].line < first.quote.line:
        return None  # an engine's timeout is only the echo of a rank's earlier exception
    alike = [error for error in errors if error.cause == first.cause]
    quotes = tuple(dict.fromkeys(error.quote for error in alike))[:MAX_QUOTES]
    return _Lead(first.cause, first.quote.text, _ranks_in(view, alike), quotes)


def _ranks_in(view: View, errors: Iterable[Error]) -> tuple[int, ...]:
    """The ranks that the messages name, or else those that printed them."""
    ranks = set()
    for error in errors:
        pid, rank = whole_number(error.about.get("pid")), whole_number(error.about.get("rank"))
        source = error.source if pid is None else Source(pid)
        member = view.members.get(source) if source else None
        if rank is not None:
            size = view.topology.ranks_per_engine
            in_engine = member and member.engine and rank < size
            ranks.add(rank + (member.engine or 0) * size if member and in_engine else rank)
        elif member and member.is_rank and member.rank is not None:
            ranks.add(member.rank)
    return tuple(sorted(ranks))


def _ranks(members: Iterable[Member]) -> tuple[int, ...]:
    return tuple(sorted({member.rank for member in members if member.rank is not None}))


def _lost_process(view: View, engines: Sequence[Engine]) -> _Lead | None:
    """Only the first to go: the others follow it down."""
    for role, cause in ((Role.ENGINE, CoreCause.ENGINE_DIED), (Role.WORKER, CoreCause.WORKER_DIED)):
        gone = {m: at for e in engines for m, at in gone_members(view, e, role).items()}
        first = [member for member, at in gone.items() if at == min(view.gone.values())]
        if first:
            return _Lead(cause, f"{first[0].label} has ended", _ranks(first))
    return None


def _frozen_process(view: View, engine: Engine, cause: str) -> _Lead | None:
    for role in (Role.WORKER, Role.ENGINE, Role.FRONTEND):
        if stopped := list(stopped_members(view, engine, role)):
            who = ", ".join(f"{member.label} (pid {member.pid})" for member in stopped)
            named = CoreCause.SILENT_RANK if role is Role.WORKER else cause
            return _Lead(named, f"{who} {'are' if stopped[1:] else 'is'} stopped", _ranks(stopped))
    return None


def _raised(view: View, engines: Sequence[Engine]) -> _Lead | None:
    errors = _errors(engines)
    raised = [error for error in errors if error.raised]
    if not raised:
        return None
    ranks = _ranks_in(view, raised)
    then = [
        e for e in errors if e.source == raised[0].source and e.quote.line >= raised[0].quote.line
    ]
    quotes = (raised[0].quote, *[error.quote for error in then if not error.raised][:1])
    who = name_ranks(ranks) if ranks else "a worker"
    return _Lead(CoreCause.SILENT_RANK, f"{who} raised: {quotes[-1].text}", ranks, quotes)


def _rank_evidence(view: View, engines: Sequence[Engine]) -> _Lead | None:
    if raised := _raised(view, engines):
        return raised
    for stall in (engine.stall for engine in engines):
        if stall.apart and len(stall.apart_at) >= LIKE_SAMPLES:
            return _Lead(CoreCause.SILENT_RANK, stall.apart.description, stall.apart.ranks)
    return None
