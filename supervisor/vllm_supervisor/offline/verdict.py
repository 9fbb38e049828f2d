"""Judge one start of a server from what its saved log has shown, and suggest what to try."""

import math
from dataclasses import replace

from vllm_supervisor.detect.diagnosis import diagnose_errors, diagnose_hang, diagnose_stall
from vllm_supervisor.detect.engine import ErrorLine, Trust
from vllm_supervisor.detect.errors import errors_of
from vllm_supervisor.detect.first_error import own_exceptions
from vllm_supervisor.detect.rules import facts_of, first_match
from vllm_supervisor.model.diagnosis import (
    CoreCause,
    Diagnosis,
    Quote,
    StartReport,
    Suggestion,
    Verdict,
)
from vllm_supervisor.model.launch import Change
from vllm_supervisor.model.states import Stage, State
from vllm_supervisor.offline.events import Event
from vllm_supervisor.offline.launch import Start
from vllm_supervisor.policy.failures import Cause, Restart
from vllm_supervisor.recover.ladder import applicable_remedies
from vllm_supervisor.vllm.secrets import change_words

Finding = tuple[Verdict, Diagnosis | None]

# A rule on one of these facts finds a server that is broken, and not one that stands still.
_FACTS_OF_FAILURE = ("gone_for", "raised_for", "error_for", "failing_for", "wrong_output_for")


def conclude(start: Start) -> StartReport:
    server = start.server
    verdict, diagnosis = _from_the_server(start)
    reason = _reason_without_cause(start)
    if event := start.verdict_event:
        verdict, diagnosis = _from_the_supervisor(start, event, verdict, diagnosis)
    elif (state := start.state_event) and not verdict.is_failure:
        # Its probes saw more than the log shows.
        if state.name == State.SUSPECT:
            verdict = Verdict.INCONCLUSIVE
            reason = f"the log ends while the supervisor has doubts: {server.clean(state.reason)}"
        elif server.up_at is None:
            verdict, diagnosis = Verdict.HEALTHY, None
            reason = "the server served, and nothing failed"
    stage_known = start.saw_start_up or server.up_at is not None
    report = StartReport(
        verdict,
        reason,
        stage=server.stage if stage_known else None,
        timeline=start.timeline.phases(),
        vllm_version=server.version,
        origin=start.origin and server.clean(start.origin),
        first_line=start.first_line,
        last_line=start.last_line,
    )
    # The supervisor's probes see tokens that the log does not, and statistics come only every 10 s.
    if start.state_event or (verdict is Verdict.FAILED and all(start.latest.successes)):
        report = replace(report, stage=Stage.SERVING)
        diagnosis = diagnosis and replace(diagnosis, stage=Stage.SERVING)
    return _with_cause(report, diagnosis, start) if diagnosis else report


def _from_the_server(start: Start) -> Finding:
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
    if not all(_recovered_from(start, error) for error in errors) and not _script_ended(start):
        return Verdict.FAILED, _failure(start)
    if failing := _failing_requests(start):
        return failing
    if guess := _guess(start):
        return Verdict.INCONCLUSIVE, guess
    is_healthy = server.up_at is not None and not _ended_unasked(start)
    return (Verdict.HEALTHY if is_healthy else Verdict.INCONCLUSIVE), None


def _from_the_supervisor(
    start: Start, event: Event, verdict: Verdict, own: Diagnosis | None
) -> Finding:
    """Take the supervisor's verdict, with what the server's lines add if they agree."""
    server, cause = start.server, event.cause or CoreCause.UNKNOWN
    reason = server.clean(event.reason)
    agreed = own if own and own.cause == cause else Diagnosis(cause, reason, server.stage)
    quotes = (*agreed.quotes, Quote(event.line, reason))
    rule = server.policy.hangs.get(event.rule or "")
    is_broken = any(name.endswith(_FACTS_OF_FAILURE) for name in (rule.when.limits if rule else ()))
    has_failed = not event.rule or is_broken or verdict is Verdict.FAILED
    diagnosis = replace(agreed, reason=reason, ranks=event.ranks, quotes=quotes)
    return (Verdict.FAILED if has_failed else Verdict.HUNG), diagnosis


def _recovered_from(start: Start, error: ErrorLine) -> bool:
    """Tell whether the server got over an error that later tokens (10 s on) have not cleared."""
    server, latest, line = start.server, start.latest, error.quote.line
    if error.trust is Trust.UNTRUSTED:  # a dead engine shows in each request's error
        return not error.final or line < max(latest.refusal, latest.tokens)
    if error.final or error.raised or error.lasting:
        return False
    trusted = error.trust is Trust.TRUSTED
    if server.up_at is None:
        return not error.signature and not error.uncaught and line < latest.ordinary
    if error.quote.log or not (error.signature or (trusted and error.uncaught)):
        return True
    signature = server.policy.signatures.get(error.signature or "")
    if trusted and signature and signature.cause == CoreCause.WORKER_DIED and not signature.echo:
        return False  # statistics trail a death
    owed = any(engine.busy_since is not None for engine in server.engines.values())
    # One success proves little: a streaming request gets it before its first token.
    served = line < max(latest.tokens, latest.successes[0]) and not owed
    return served or (not trusted and line < latest.refusal)


def _ended_unasked(start: Start) -> bool:
    latest = start.latest
    return not start.asked_to_stop and latest.ending > max(latest.tokens, latest.successes[1])


def _script_ended(start: Start) -> bool:
    """Whether the only error is the one that vLLM logs when a script that used it exits."""
    server = start.server
    errors = errors_of(server.engines.values(), Trust.UNTRUSTED)
    lines = {(error.order, error.source) for error in errors}
    causes = {server.policy.signatures[e.signature].cause for e in errors if e.signature}
    is_alone = len(lines) == 1 and errors[0].source is None and not errors[0].uncaught
    return start.is_script and is_alone and causes == {CoreCause.ENGINE_DIED}


def _failure(start: Start) -> Diagnosis:
    """Diagnose a failure, using errors that the API server relays only if nothing else is known."""
    server, now = start.server, start.timeline.now
    diagnosis = diagnose_errors(server, now, Trust.PLAUSIBLE)
    if diagnosis.signature or own_exceptions(errors_of(server.engines.values())):
        return diagnosis
    return diagnose_errors(server, now, Trust.UNTRUSTED, after=start.latest.refusal)


def _failing_requests(start: Start) -> Finding | None:
    """Judge the replies with status 500 that the log ends with.

    Any client can provoke some, so the server has surely failed only if nothing else was answered.
    """
    server, latest, failed = start.server, start.latest, start.failed_responses
    if not (limits := server.policy.failed_responses) or not failed.first:
        return None
    served_at = max(latest.tokens, latest.successes[1])
    may_have_served = served_at or not start.saw_start_up
    errors = [e for e in errors_of(server.engines.values(), Trust.UNTRUSTED) if e.order > served_at]
    signatures = server.policy.signatures
    known = next((e for e in errors if e.signature and signatures[e.signature].per_request), None)
    if failed.count < (limits.after_service if may_have_served and not known else limits.in_a_row):
        return None
    shown = [failed.first, *(e.quote for e in ([known] if known else own_exceptions(errors)[-1:]))]
    quotes = sorted((replace(q, text=server.clean(q.text)) for q in shown), key=lambda q: q.line)
    diagnosis = Diagnosis(
        signatures[known.signature].cause if known and known.signature else limits.cause,
        f"the last {failed.count} requests got status 500, and no token followed",
        server.stage,
        quotes=tuple(quotes),
        signature=known.signature if known else None,
    )
    is_sure = not may_have_served and (known or not failed.others)
    return (Verdict.FAILED if is_sure else Verdict.INCONCLUSIVE), diagnosis


def _guess(start: Start) -> Diagnosis | None:
    server = start.server
    facts = [facts_of(server, engine, start.timeline.now) for engine in server.engines.values()]
    # Silence is a stall only in a start-up, or with requests. An excerpt shows neither.
    if server.up_at is None and not start.saw_start_up:
        facts = [replace(each, state=Stage.SERVING, seconds={}) for each in facts]
    elif start.is_script:
        facts = [replace(each, seconds={}) for each in facts]
    if (match := first_match(server.policy.guesses, facts, {})) is None:
        return None
    stalled_for = match.facts.seconds.get("unexplained_for", math.inf)
    if not match.rule.when.shm_warnings and stalled_for < start.stalls.usual(start.timeline.now):
        return None
    diagnosis = diagnose_stall(server, match, start.timeline.now)
    if match.rule.when.limits or match.rule.when.shm_warnings:
        return replace(diagnosis, reason=f"{diagnosis.reason}, and there the log ends")
    return replace(diagnosis, reason=_reason_without_cause(start))


def _reason_without_cause(start: Start) -> str:
    server, stopped = start.server, start.asked_to_stop
    if server.up_at is not None:
        did = "served" if start.latest.tokens else "came up"
        if _ended_unasked(start):
            return f"the server {did}, and then its workers left with no request to stop in the log"
        return f"the server {did}, and {'was asked to stop' if stopped else 'nothing failed'}"
    if not start.saw_start_up:
        return "these lines show neither a failure nor a server at work"
    if start.is_script:
        return "the engine became ready, and no HTTP server came up, as in a script"
    where = f" ({server.startup_step})" if server.startup_step else ""
    return f"{'it was asked to stop' if stopped else 'the log ends'} during start-up{where}"


def _with_cause(report: StartReport, diagnosis: Diagnosis, start: Start) -> StartReport:
    server, policy, command = start.server, start.server.policy, start.command
    shown = start.stalls.evidence if server.up_at is not None else [start.phase_line]
    evidence = tuple(replace(quote, text=server.clean(quote.text)) for quote in shown if quote)
    report = replace(
        report,
        reason=diagnosis.reason,
        cause=diagnosis.cause,
        ranks=diagnosis.ranks,
        evidence=diagnosis.quotes or evidence,
        requests=diagnosis.requests,
        unlisted_requests=diagnosis.unlisted_requests,
    )
    if diagnosis.cause not in policy.causes:  # the supervisor ran with another policy
        return report
    cause = policy.treatment(diagnosis.cause, diagnosis.signature)
    rungs = applicable_remedies(
        cause.ladder_at(diagnosis.stage), diagnosis.numbers, command, policy
    )
    return replace(
        report,
        summary=cause.summary,
        remedies=tuple(_suggestion(name, change, start) for name, change in rungs),
        advice=" ".join(cause.advice_for(command.flags)) or None,
        restart_helps=_restart_helps(cause, diagnosis, knows_stage=report.stage is not None),
    )


def _restart_helps(cause: Cause, diagnosis: Diagnosis, *, knows_stage: bool) -> bool | None:
    depends_on_stage = cause.restart is Restart.WHILE_SERVING
    if not knows_stage and (depends_on_stage or diagnosis.cause == CoreCause.UNKNOWN):
        return None
    return cause.restart_helps(diagnosis.stage)


def _suggestion(name: str, change: Change, start: Start) -> Suggestion:
    remedy = start.server.policy.remedies[name]
    wholes = [flag.partition(".")[0] for flag in change.flags if "." in flag]
    # vLLM lets a dotted key replace the flag's whole value.
    notes = [f"Put the key into your own {flag}." for flag in wholes if start.command.uses(flag)]
    summary = " ".join([remedy.summary, *notes])
    return Suggestion(name, summary, change_words(change, start.server.policy), remedy.needs_allow)
