"""Decide what follows a failure (restart, fall back or give up), and when the next launch comes.

Giving up calls for help. The attempts go on, unless the fault is in the launch itself.
"""

from dataclasses import dataclass, replace
from enum import Enum, auto

from vllm_supervisor.model.diagnosis import Diagnosis
from vllm_supervisor.model.history import Applied, History
from vllm_supervisor.model.incident import Response
from vllm_supervisor.model.states import Stage, duration
from vllm_supervisor.policy.failures import Cause, Restart
from vllm_supervisor.policy.schema import Budget, Policy, Recovery
from vllm_supervisor.recover.deadly import deadly_request
from vllm_supervisor.recover.history import (
    has_served,
    last_image,
    learn,
    rollback_advice,
)
from vllm_supervisor.recover.ladder import next_remedies
from vllm_supervisor.recover.loans import lend, term
from vllm_supervisor.vllm.command import Command
from vllm_supervisor.vllm.secrets import change_words


class Retry(Enum):
    """When the next launch comes."""

    BACKOFF = auto()
    OUTSIDE = auto()  # soon, as the cause is outside the launch and can pass at any moment
    SLOW = auto()  # after `recovery.retry_after`
    NEVER = auto()


@dataclass(frozen=True)
class Decision:
    response: Response
    reason: str
    history: History
    advice: tuple[str, ...]
    retry: Retry


def decide(
    diagnosis: Diagnosis, history: History, command: Command, policy: Policy, now: float
) -> Decision:
    """Choose the response to a failure. The history in the result has the next launch's remedies.

    `command` is the user's own, without remedies.
    """
    lesson = learn(diagnosis, history, policy, now)
    history, case, recovery = lesson.history, lesson.case, policy.recovery
    cause, budget = policy.treatment(case.failure.cause, case.signature), recovery.budget
    plain_helps = cause.restart_helps(case.failure.stage)
    image = last_image(history, command.launch, policy, now)
    step = next_remedies(
        case, diagnosis, history.remedies, command, policy, image, history.shared_ray
    )
    wants_remedy = lesson.wants_remedy(policy)
    advice = (
        _deadly(history, policy, now),
        *step.advice,
        rollback_advice(history, policy, now),
        *policy.treatment(diagnosis.cause, diagnosis.signature).advice_for(diagnosis.flags),
        *cause.advice_for(diagnosis.flags),
    )
    outside = cause.outside or _points_to_a_peer(diagnosis, policy)
    usual = Retry.OUTSIDE if outside else Retry.BACKOFF

    def decision(response: Response, reason: str, retry: Retry = usual) -> Decision:
        reason = f"{lesson.note}; {reason}" if lesson.note else reason
        distinct = tuple(dict.fromkeys(filter(None, advice)))
        return Decision(response, reason, history, distinct, retry)

    if lesson.is_relapse:  # our own trial has failed, so no budget may keep the server down
        return decision(Response.FALLBACK, "relaunching", Retry.BACKOFF)

    hopeless = not step.added and _launch_is_at_fault(cause, history, budget.window, now)
    if wants_remedy and hopeless and (diagnosis.certain or lesson.is_repeat):
        return decision(Response.GIVE_UP, "no relaunch can help", Retry.NEVER)

    trying = None
    may_pass = outside and history.failing_for(now) < recovery.outside.remedy_after
    if wants_remedy and step.added and not may_pass:
        history = lend(history, step.case, step.added, now + term(case, policy))
        trying = "trying " + " with ".join(_label(applied, policy) for applied in step.added)
    if spends_budget(usual, history) and not restarts_left(history, budget, now):
        spent = f"the budget of {budget.restarts} restarts in {duration(budget.window)} is spent"
        reason = "; ".join(filter(None, [spent, trying]))
        return decision(Response.GIVE_UP, reason, usual if outside else Retry.SLOW)
    if trying:
        why = "it has happened before" if plain_helps else "a plain restart is unlikely to help"
        return decision(Response.FALLBACK, trying if lesson.note else f"{why}; {trying}")

    never_serves = history.failed_starts >= budget.failed_starts
    failed = f"{history.failed_starts} launches in a row never served"
    if outside and never_serves:
        return decision(Response.GIVE_UP, f"{failed}, for a cause outside the launch")
    if outside:
        return decision(Response.RESTART, "the cause is outside the launch, and may pass")
    untested = any(not applied.ran_as_far for applied in history.remedies)
    if never_serves and not step.added and not untested:
        return decision(Response.GIVE_UP, f"{failed}, and no remedy is left", Retry.SLOW)
    if wants_remedy and hopeless:
        return decision(Response.RESTART, "the server did not fail by itself, so restarting once")
    if wants_remedy:
        return decision(Response.RESTART, "no remedy is left, so restarting")
    return decision(Response.RESTART, "a first failure of its kind gets a plain restart")


def pause_before(
    retry: Retry, history: History, recovery: Recovery, now: float, chance: float
) -> float | None:
    """Return the seconds until the next launch, or None if there is to be none.

    `chance` is a random number from 0 to 1, which keeps a fleet from restarting all at once.
    """
    rule, recent = recovery.backoff, len(_in_window(history, recovery.budget, now))
    match retry:
        case Retry.NEVER:
            return None
        case Retry.SLOW:
            return recovery.retry_after
        case Retry.OUTSIDE:
            earlier = max(history.failed_starts - 1, recent)
            longest = min(recovery.outside.retry_after, rule.longest)
        case Retry.BACKOFF:
            earlier, longest = recent, rule.longest
    pause = min(rule.first * rule.factor ** min(earlier, 100), longest)
    return pause * (1 + rule.jitter * (2 * chance - 1))


def restarts_left(history: History, budget: Budget, now: float) -> int:
    return max(0, budget.restarts - len(_in_window(history, budget, now)))


def spends_budget(retry: Retry, history: History) -> bool:
    """Return whether a restart counts against the budget.

    Repeated attempts during one outside outage do not, or the next crash would find none left.
    """
    return retry is Retry.BACKOFF or (retry is Retry.OUTSIDE and not history.failed_starts)


def spend_restart(history: History, budget: Budget, now: float) -> History:
    return replace(history, recent_restarts=(*_in_window(history, budget, now), now))


def _in_window(history: History, budget: Budget, now: float) -> tuple[float, ...]:
    return tuple(at for at in history.recent_restarts if now - at < budget.window)


def _deadly(history: History, policy: Policy, now: float) -> str | None:
    """Return the warning as advice, if this very failure adds to it."""
    is_crash = history.crashes and history.crashes[-1].at == now
    return deadly_request(history, policy.deadly_request, now) if is_crash else None


def _points_to_a_peer(diagnosis: Diagnosis, policy: Policy) -> bool:
    """Whether it is a timeout or lost connection, on a node whose peers restart independently."""
    signature = policy.signatures.get(diagnosis.signature or "")
    return diagnosis.has_outside_peers and bool(signature and policy.is_second_hand(signature))


def _launch_is_at_fault(cause: Cause, history: History, window: float, now: float) -> bool:
    """Whether a relaunch is useless. A launch that has served before can usually serve again."""
    if cause.restart is not Restart.IF_IT_SERVED:
        return cause.restart in (Restart.ONCE, Restart.NEVER)
    ends = (case.last_at for case in history.cases if case.failure.stage is Stage.SERVING)
    if any(at is not None and now - at < window for at in ends):
        return False
    # An upgraded vLLM rejects a flag before it tells its version, so the past proves nothing then.
    return cause.flags_at_fault or not has_served(history)


def _label(applied: Applied, policy: Policy) -> str:
    if policy.remedies[applied.remedy].compute or applied.change.container:
        return f"{applied.remedy} ({change_words(applied.change, policy)})"
    return applied.remedy
