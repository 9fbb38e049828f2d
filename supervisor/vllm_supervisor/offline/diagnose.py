"""Give the verdict on one start in a saved log, and suggest what to try."""

from dataclasses import replace

from vllm_supervisor.detect.diagnosis import diagnose_errors, diagnose_hang, diagnose_stall
from vllm_supervisor.detect.engine import ErrorLine, Trust
from vllm_supervisor.detect.errors import errors_of
from vllm_supervisor.detect.first_error import own_exceptions
from vllm_supervisor.detect.rules import facts_of, first_match
from vllm_supervisor.model.diagnosis import Diagnosis, StartReport, Suggestion, Verdict
from vllm_supervisor.model.launch import Change
from vllm_supervisor.model.states import Stage
from vllm_supervisor.offline.launch import Start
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
