"""The verdict on one start in a saved log, and what to try."""

from dataclasses import replace

from vllm_supervisor.detect.engine import Credit, Error
from vllm_supervisor.detect.errors import errors_of
from vllm_supervisor.detect.facts import facts_of
from vllm_supervisor.detect.judge import first_match
from vllm_supervisor.detect.naming import diagnose_errors, diagnose_hang, diagnose_stall
from vllm_supervisor.model.diagnosis import Diagnosis
from vllm_supervisor.model.launch import Change
from vllm_supervisor.model.report import StartReport, Suggestion, Verdict
from vllm_supervisor.model.states import Stage
from vllm_supervisor.recover.decide import restart_helps
from vllm_supervisor.recover.ladder import open_rungs
from vllm_supervisor.review.start import Start
from vllm_supervisor.vllm.showing import change_words


def conclude(start: Start) -> StartReport:
    view = start.view
    verdict, diagnosis = _verdict(start)
    stage_known = start.saw_start_up or view.up_at is not None
    report = StartReport(
        verdict,
        _without_a_cause(start),
        stage=view.stage if stage_known else None,
        timeline=start.timeline.phases(),
        vllm_version=view.version,
        origin=start.origin and view.clean(start.origin),
        first_line=start.first_line,
        last_line=start.last_line,
    )
    return _with_cause(report, diagnosis, start) if diagnosis else report


def _verdict(start: Start) -> tuple[Verdict, Diagnosis | None]:
    view, now = start.view, start.timeline.now
    errors = errors_of(view.engines.values(), Credit.HEARSAY)
    failed = any(_proves_failure(start, error) for error in errors)
    if hang := start.stalls.hang:
        cause = view.policy.hangs[hang.name].cause or hang.name
        diagnosis = diagnose_hang(view, hang, cause, now)
        signature = view.policy.signatures.get(diagnosis.signature or "")
        if signature and not signature.echo:
            return Verdict.FAILED, _failure(start)
        if signature:  # it only shows how somebody ended the hung server
            diagnosis = diagnose_stall(view, hang, cause, now)
        return Verdict.HUNG, diagnosis
    if failed:
        return Verdict.FAILED, _failure(start)
    if guess := _guess(start):
        return Verdict.INCONCLUSIVE, guess
    return (Verdict.INCONCLUSIVE if view.up_at is None else Verdict.HEALTHY), None


def _proves_failure(start: Start, error: Error) -> bool:
    """An error from a server that went on is no failure."""
    line = error.quote.line
    if error.quote.log and start.view.up_at is not None:
        return False
    if error.final:
        return error.credit is Credit.TRUSTED or line > start.latest.sound_response
    if error.alarming and line > start.latest.tokens:
        return error.credit is Credit.TRUSTED or line > start.latest.response
    return start.view.up_at is None and line > start.latest.ordinary and not error.signature


def _failure(start: Start) -> Diagnosis:
    """What the API server passes on of the engine's error counts where nothing else is known."""
    diagnosis = diagnose_errors(start.view, start.timeline.now, Credit.PLAUSIBLE)
    believed = errors_of(start.view.engines.values())
    if diagnosis.signature or any(not error.final for error in believed):
        return diagnosis
    return diagnose_errors(
        start.view, start.timeline.now, Credit.HEARSAY, after=start.latest.sound_response
    )


def _guess(start: Start) -> Diagnosis | None:
    view = start.view
    facts = [facts_of(view, engine, start.timeline.now) for engine in view.engines.values()]
    if view.up_at is None and not start.saw_start_up:  # an excerpt; most of a life is serving
        facts = [replace(each, state=Stage.SERVING) for each in facts]
    if (match := first_match(view.policy.guesses, facts, {})) is None:
        return None
    cause = view.policy.guesses[match.name].cause or match.name
    diagnosis = diagnose_stall(view, match, cause, start.timeline.now)
    if match.rule.when.limits or match.rule.when.shm_warnings:
        return replace(diagnosis, reason=f"{diagnosis.reason}, and there the log ends")
    return replace(diagnosis, reason=_without_a_cause(start))


def _without_a_cause(start: Start) -> str:
    view, stopped = start.view, start.asked_to_stop
    if view.up_at is not None:
        did = "served" if start.latest.tokens else "came up"
        return f"the server {did}, and {'was asked to stop' if stopped else 'nothing failed'}"
    if not start.saw_start_up:
        return "these lines show neither a failure nor a server at work"
    where = f" ({view.phase})" if view.phase else ""
    return f"{'it was asked to stop' if stopped else 'the log ends'} during start-up{where}"


def _with_cause(report: StartReport, diagnosis: Diagnosis, start: Start) -> StartReport:
    view, policy = start.view, start.view.policy
    cause = policy.treatment(diagnosis.cause, diagnosis.signature)
    rungs = open_rungs(cause.ladder_at(diagnosis.stage), diagnosis.numbers, start.command, policy)
    shown = start.stalls.witnesses if view.up_at is not None else [start.phase_line]
    witnesses = tuple(replace(quote, text=view.clean(quote.text)) for quote in shown if quote)
    return replace(
        report,
        reason=diagnosis.reason,
        cause=diagnosis.cause,
        summary=cause.summary,
        ranks=diagnosis.ranks,
        evidence=diagnosis.quotes or witnesses,
        remedies=tuple(_suggestion(name, change, start) for name, change in rungs),
        advice=cause.advice,
        restart_helps=restart_helps(cause, diagnosis.stage) if report.stage else None,
    )


def _suggestion(name: str, change: Change, start: Start) -> Suggestion:
    remedy = start.view.policy.remedies[name]
    wholes = [flag.partition(".")[0] for flag in change.flags if "." in flag]
    # vLLM lets a dotted key replace the flag's whole value.
    notes = [f"Put the key into your own {flag}." for flag in wholes if start.command.uses(flag)]
    summary = " ".join([remedy.summary, *notes])
    return Suggestion(name, summary, change_words(change), remedy.needs_allow)
