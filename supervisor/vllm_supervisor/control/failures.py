"""From a diagnosis to a stopped server and a plan for the next launch."""

from dataclasses import replace
from random import Random
from signal import SIGTERM

from vllm_supervisor.control import holding, lifecycle, observing
from vllm_supervisor.control.incidents import (
    add_evidence,
    close_incident,
    notify_of_verdict,
    open_incident,
)
from vllm_supervisor.control.target import Actions, Target, Task
from vllm_supervisor.detect.state import ServerState
from vllm_supervisor.model.actions import Announce, GatherEvidence, StopServer
from vllm_supervisor.model.diagnosis import CoreCause, Diagnosis
from vllm_supervisor.model.incident import Outcome, Response
from vllm_supervisor.model.launch import name_pid
from vllm_supervisor.model.observations import Blocker, EvidenceGathered
from vllm_supervisor.model.states import Role, Stage, State, duration
from vllm_supervisor.recover.decide import Decision, Retry, decide, pause_before


def hung(target: Target, server: ServerState, diagnosis: Diagnosis, now: float) -> Actions:
    yield from _fail(target, diagnosis, now)
    if not target.observing:
        target.task = Task.GATHERING
    yield _gather(server)


def ended(target: Target, server: ServerState, diagnosis: Diagnosis, now: float) -> Actions:
    if target.unacted:  # it has had its verdict
        yield from observing.after_end(target, now)
    elif target.history.hold and (target.attached or not target.observing):
        yield from holding.postpone(target, diagnosis, now)
    else:
        yield from _fail(target, diagnosis, now)
        target.task, target.postponed = Task.GATHERING, None
        yield _gather(server)


def never_started(target: Target, diagnosis: Diagnosis, now: float) -> Actions:
    yield from _fail(target, diagnosis, now)
    yield from notify_of_verdict(target)
    if target.observing:
        yield from observing.after_end(target, now)
    elif target.attached and target.state is State.FAILED:
        yield from _stop_failed(target)
    else:
        yield from lifecycle.after_stop(target, now)


def _gather(server: ServerState) -> GatherEvidence:
    return GatherEvidence(tuple(m.pid for m in server.live_members() if m.role is not Role.HELPER))


def evidence_gathered(
    target: Target, server: ServerState, evidence: EvidenceGathered, now: float
) -> Actions:
    if not target.is_repeat:
        yield from add_evidence(target, server, evidence)
    yield from notify_of_verdict(target)
    if target.observing:
        yield from observing.after_end(target, now)
    else:
        target.stop_is_due = True
        yield from stop_unless_held(target)


def stop_unless_held(target: Target) -> Actions:
    asked = target.stop_signal or target.reset_wanted or target.restart_wanted is not None
    if target.stop_is_due and (asked or not target.history.hold):
        yield from _stop_failed(target)


def _stop_failed(target: Target) -> Actions:
    target.task, target.suspension, target.stop_is_due = Task.STOPPING, None, False
    rests = target.attached and (
        target.state is State.FAILED or Blocker.BREAKER in target.deferrals
    )
    leave_as = target.remedied.launch if rests else None
    yield StopServer(SIGTERM, target.policy.stop.failed_grace, leave_as)


def _fail(target: Target, diagnosis: Diagnosis, now: float) -> Actions:
    diagnosis = _since_the_doubt(target, diagnosis, now)
    decision = decide(diagnosis, target.history, target.command, target.policy, now)
    respond = observing.note_failure if target.observing else _carry_out
    yield from respond(target, diagnosis, decision, now)


def _since_the_doubt(target: Target, diagnosis: Diagnosis, now: float) -> Diagnosis:
    """Deadlines start again after a hold, but the outage does not."""
    since, server = target.since or now, target.server
    if target.state is not State.SUSPECT or since > target.resumed_at or not server:
        return diagnosis
    served_for = max(since - (server.first_token_at or since), 0)
    return replace(diagnosis, down_for=max(diagnosis.down_for, now - since), served_for=served_for)


def survived(target: Target, survivors: tuple[int, ...], now: float) -> Actions:
    reason = f"{', '.join(map(name_pid, survivors))} is still there after SIGKILL"
    stage = target.server.stage if target.server else Stage.STARTING
    diagnosis = Diagnosis(CoreCause.UNKILLABLE.value, reason, stage)
    advice = target.policy.causes[diagnosis.cause].advice
    history = replace(target.history, last_cause=diagnosis.cause)
    why = "a second server must not start beside it"
    decision = Decision(Response.GIVE_UP, why, history, (advice,) if advice else (), Retry.OUTSIDE)
    yield from _carry_out(target, diagnosis, decision, now)
    yield from notify_of_verdict(target)


def _carry_out(target: Target, diagnosis: Diagnosis, decision: Decision, now: float) -> Actions:
    gives_up = decision.response is Response.GIVE_UP
    # Attempts can go on for days, and must not bury the other incidents or flood the hooks.
    still_trying = gives_up and decision.retry is not Retry.NEVER and bool(target.given_up)
    target.is_repeat = still_trying and any(
        (earlier.cause, earlier.remedies) == (diagnosis.cause, decision.history.remedy_names)
        for earlier in target.given_up
    )
    if target.is_repeat:
        yield from close_incident(target, Outcome.FAILED_AGAIN, now)
    else:
        yield from open_incident(target, diagnosis, decision, now)
    target.history, target.retry, target.relaunch_asked = decision.history, decision.retry, False
    chance = Random(f"{target.name} {now}").random()  # seeded, so that a replay agrees
    target.pause = pause_before(target.retry, target.history, target.policy.recovery, now, chance)
    plan, summary = decision.reason, f"{diagnosis.cause}: {decision.reason}"
    if not gives_up:
        remedies = list(target.history.remedy_names)
        details = {"remedies": remedies, "backoff_seconds": round(target.pause or 0, 1)}
        yield Announce(decision.response, plan, "warning", details)
        yield from target.enter(State.RECOVERING, summary, now)
        return
    target.history = replace(target.history, gave_up=summary)
    plan += "" if target.pause is None else f"; trying again in {duration(target.pause)}"
    if still_trying:
        yield Announce(
            "retry", f"{diagnosis.reason}; {plan}", "warning", {"cause": diagnosis.cause}
        )
    else:
        yield Announce(decision.response, plan, "error", {"advice": list(decision.advice)})
    yield from target.enter(State.FAILED, summary, now)
