"""The verdict on one start in a saved log, and what to try."""

from dataclasses import replace

from vllm_supervisor.detect.engine import Credit, Error
from vllm_supervisor.detect.errors import errors_of
from vllm_supervisor.detect.facts import facts_of
from vllm_supervisor.detect.judge import first_match
from vllm_supervisor.detect.leads import own_exceptions
from vllm_supervisor.detect.naming import diagnose_errors, diagnose_hang, diagnose_stall
from vllm_supervisor.model.diagnosis import Diagnosis
from vllm_supervisor.model.launch import Change
from vllm_supervisor.model.report import StartReport, Suggestion, Verdict
from vllm_supervisor.model.states import Stage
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
    if hang := start.stalls.hang:
        failure = diagnose_errors(view, now, Credit.PLAUSIBLE)
        signature = view.policy.signatures.get(failure.signature or "")
        errors = errors_of(view.engines.values(), Credit.TRUSTED)
        crashed = any(error.final for error in errors) and own_exceptions(errors)
        if (signature and not signature.echo) or crashed:
            return Verdict.FAILED, failure
        # An echo only shows how somebody ended the hung server.
        name = diagnose_stall if signature else diagnose_hang
        return Verdict.HUNG, name(view, hang, now)
    if not all(
        _went_on(start, error) for error in errors_of(view.engines.values(), Credit.HEARSAY)
    ):
        return Verdict.FAILED, _failure(start)
    if guess := _guess(start):
        return Verdict.INCONCLUSIVE, guess
    return (Verdict.INCONCLUSIVE if view.up_at is None else Verdict.HEALTHY), None


def _went_on(start: Start, error: Error) -> bool:
    """Whether the server got over an error that tokens, ten seconds on, have not cleared."""
    view, latest, line = start.view, start.latest, error.quote.line
    if error.credit is Credit.HEARSAY:  # a dead engine shows in each request's error
        return not error.final or line < max(latest.refusal, latest.tokens)
    if error.final or error.raised:
        return False
    trusted = error.credit is Credit.TRUSTED
    if view.up_at is None:
        return not error.signature and not error.uncaught and line < latest.ordinary
    if error.quote.log or not (error.signature or (trusted and error.uncaught)):
        return True
    owed = any(engine.busy_since is not None for engine in view.engines.values())
    # One success proves little: a streaming request gets it before its first token.
    served = line < max(latest.tokens, latest.successes[0]) and not owed
    return served or (not trusted and line < latest.refusal)


def _failure(start: Start) -> Diagnosis:
    """What the API server passes on of the engine's error counts where nothing else is known."""
    view, now = start.view, start.timeline.now
    diagnosis = diagnose_errors(view, now, Credit.PLAUSIBLE)
    if diagnosis.signature or own_exceptions(errors_of(view.engines.values())):
        return diagnosis
    return diagnose_errors(view, now, Credit.HEARSAY, after=start.latest.refusal)


def _guess(start: Start) -> Diagnosis | None:
    view = start.view
    facts = [facts_of(view, engine, start.timeline.now) for engine in view.engines.values()]
    if view.up_at is None and not start.saw_start_up:  # an excerpt; most of a life is serving
        facts = [replace(each, state=Stage.SERVING) for each in facts]
    if (match := first_match(view.policy.guesses, facts, {})) is None:
        return None
    diagnosis = diagnose_stall(view, match, start.timeline.now)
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
        restart_helps=cause.restart_helps(diagnosis.stage) if report.stage else None,
    )


def _suggestion(name: str, change: Change, start: Start) -> Suggestion:
    remedy = start.view.policy.remedies[name]
    wholes = [flag.partition(".")[0] for flag in change.flags if "." in flag]
    # vLLM lets a dotted key replace the flag's whole value.
    notes = [f"Put the key into your own {flag}." for flag in wholes if start.command.uses(flag)]
    summary = " ".join([remedy.summary, *notes])
    return Suggestion(name, summary, change_words(change, start.view.policy), remedy.needs_allow)
