"""A remedy is a loan: in time a launch goes without it, and gets it back if the failure returns.

Nothing here restarts a server. It only says what the next launch is to have.
"""

from collections.abc import Sequence
from dataclasses import replace

from vllm_supervisor.model.diagnosis import Diagnosis
from vllm_supervisor.model.history import Applied, Case, Failure, History, Repayment
from vllm_supervisor.model.states import Stage
from vllm_supervisor.policy.schema import Policy

_MOST_DOUBLINGS = 12  # of a day, eleven years


def term(case: Case | None, policy: Policy) -> float:
    """Return the seconds for which a remedy against this failure is lent."""
    return policy.recovery.loan * 2.0 ** min(case.relapses if case else 0, _MOST_DOUBLINGS)


def lend(history: History, case: Case, added: Sequence[Applied], until: float) -> History:
    """Add remedies. All that are against one failure are one cure, and so fall due together."""
    remedies = (
        replace(applied, due_at=until) if applied.against == case.failure else applied
        for applied in (*history.remedies, *added)
    )
    return replace(history.with_case(case), remedies=tuple(remedies))


def next_due(history: History) -> float | None:
    """Return the time from which a launch would go without some remedy."""
    if not _is_settled(history):
        return None
    return min((a.due_at for a in history.remedies if a.due_at is not None), default=None)


def repay(history: History, policy: Policy, now: float) -> History:
    """Return the history of a launch that begins now."""
    due = (a.against for a in history.remedies if a.due_at is not None and a.due_at <= now)
    for failure in dict.fromkeys(due) if _is_settled(history) else ():
        cure = [applied for applied in history.remedies if applied.against == failure]
        history = _go_without(history, _next_to_drop(cure), policy, now)
    return history


def repay_all(history: History, policy: Policy, now: float) -> History:
    """Return the history of a server that somebody else has started as the user gave it."""
    for failure in dict.fromkeys(applied.against for applied in history.remedies):
        cure = [applied for applied in history.remedies if applied.against == failure]
        history = _go_without(history, cure, policy, now)
    return history


def relapse(diagnosis: Diagnosis, history: History, policy: Policy, now: float) -> History | None:
    """If going without remedies has brought this failure on, put them back for twice as long."""
    is_outside = policy.treatment(diagnosis.cause, diagnosis.signature).outside
    if is_outside and history.failing_for(now) < policy.recovery.outside.remedy_after:
        return None  # it may pass by itself
    cases = [case for case in history.cases if _has_relapsed(case, diagnosis, policy, now)]
    for case in cases:
        assert case.repayment
        is_one_of_several = any(applied.against == case.failure for applied in history.remedies)
        back = [
            replace(applied, is_needed=applied.is_needed or is_one_of_several)
            for applied in case.repayment.remedies
        ]
        worse = replace(case, repayment=None, relapses=case.relapses + 1, last_at=now)
        history = lend(history, worse, back, now + term(worse, policy))
    return history if cases else None


def after_serving_without(history: History) -> History:
    for case in history.cases:
        if case.repayment and not case.repayment.has_served:
            served = replace(case.repayment, has_served=True)
            history = history.with_case(replace(case, repayment=served))
    return history


def _is_settled(history: History) -> bool:
    """One change at a time, and none during an outage, or we could not tell what did what."""
    return not history.failed_starts and all(applied.ran_as_far for applied in history.remedies)


def _next_to_drop(cure: Sequence[Applied]) -> list[Applied]:
    """Of several remedies, drop one, the strongest first. Once each is needed, try without any."""
    names = [applied.remedy for applied in cure if not applied.is_needed]
    return [applied for applied in cure if not names or applied.remedy == names[-1]]


def _go_without(history: History, dropped: list[Applied], policy: Policy, now: float) -> History:
    failure = dropped[0].against
    case = history.case_for(failure) or Case(failure, 0, last_at=None)
    kept = tuple(applied for applied in history.remedies if applied not in dropped)
    case = replace(case, repayment=Repayment(tuple(dropped), now))
    return lend(replace(history, remedies=kept), case, (), now + term(case, policy))


def _has_relapsed(case: Case, diagnosis: Diagnosis, policy: Policy, now: float) -> bool:
    if not (repayment := case.repayment):
        return False
    if case.failure == Failure(diagnosis.cause, diagnosis.stage):
        # Much later it is a new failure, unless it is one that comes with a start.
        is_soon = now - repayment.at <= max(term(case, policy), policy.recovery.recurrence)
        return is_soon or not repayment.has_served
    # A fault can show in another way. Our own trial must never be what keeps a server down.
    is_outside = policy.treatment(diagnosis.cause, diagnosis.signature).outside
    has_failed_to_serve = diagnosis.progress > 0 and diagnosis.stage is not Stage.SERVING
    return has_failed_to_serve and not repayment.has_served and not is_outside
