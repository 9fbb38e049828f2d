"""When people are told of an outage: once as it begins, once when it is over, and seldom between.

A server that crashes again soon after it came back has not left its outage. What has been told is
kept in the history, so that the next supervisor repeats no message and sends the closing one.
"""

from dataclasses import replace

from vllm_supervisor.control.phases import Verdict
from vllm_supervisor.control.target import Actions, Target
from vllm_supervisor.model.actions import MessageKind, Notify
from vllm_supervisor.model.history import NotifiedOutage
from vllm_supervisor.model.states import State
from vllm_supervisor.policy.schema import Notifications


def note_failure(target: Target, verdict: Verdict, now: float) -> Actions:
    """Call it once the incident has its evidence."""
    last, rules = target.history.notified, target.policy.notifications
    served = 0 if not last or last.serving_since is None else now - last.serving_since
    cause = verdict.diagnosis.cause
    is_final = verdict.restart.pause is None
    if last is None or last.is_over:
        # After a short respite, the next must be longer before it counts as the end.
        respite = served if served < rules.remind_every else 0
        began_at = target.outage[-1].outage_began_at or now
        outage = NotifiedOutage(began_at, now, cause, longest_service=respite, is_final=is_final)
        yield from _send(target, "opening", outage, now)
        return
    outage = replace(
        last,
        cause=cause,
        failures=last.failures + 1,
        serving_since=None,
        longest_service=max(last.longest_service, served),
        is_final=is_final,
    )
    if is_final and not last.is_final:  # we may exit now, and then no reminder would say so
        yield from _send(target, "final", outage, now)
    else:
        target.history = replace(target.history, notified=outage)
        yield from _remind(target, outage, now)


def follow_up(target: Target, now: float) -> Actions:
    """On each tick: close the outage, or remind people of it, if that is due."""
    outage, state = target.history.notified, target.published.state
    if outage is None or outage.is_over:
        return
    if target.outage:
        yield from _remind(target, outage, now)
    elif outage.serving_since is None:
        if state is State.SERVING:
            outage = replace(outage, serving_since=now, is_final=False)
            target.history = replace(target.history, notified=outage)
    elif now - outage.serving_since >= _steady_for(outage, target.policy.notifications):
        yield from close_if_well(target, "closing", now)


def close_if_well(target: Target, kind: MessageKind, now: float) -> Actions:
    """A supervisor that is `stopping` cannot wait for steady service."""
    outage = target.history.notified
    is_well = target.published.state in (State.SERVING, State.HELD) and not target.outage
    if outage and not outage.is_over and outage.serving_since is not None and is_well:
        yield from _send(target, kind, replace(outage, is_over=True), now)


def _steady_for(outage: NotifiedOutage, rules: Notifications) -> float:
    """A slow crash loop must outlast the times for which it has served before."""
    return max(rules.steady_for, min(2 * outage.longest_service, rules.remind_every))


def _remind(target: Target, outage: NotifiedOutage, now: float) -> Actions:
    """Whoever has put a hold on the target is looking at it already."""
    is_due = now - outage.notified_at >= target.policy.notifications.remind_every
    if is_due and not target.history.hold:
        yield from _send(target, "reminder", outage, now)


def _send(target: Target, kind: MessageKind, outage: NotifiedOutage, now: float) -> Actions:
    outage = replace(outage, notified_at=now)
    target.history = replace(target.history, notified=outage)
    incident = target.outage[-1] if target.outage else target.recovered_from
    yield Notify(kind, outage, incident, target.history.remedy_names)
