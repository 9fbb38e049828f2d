"""After a failure: restart, fall back or give up."""

from dataclasses import dataclass, replace

from vllm_supervisor.model.diagnosis import Diagnosis
from vllm_supervisor.model.history import Applied, Case, Failure, History
from vllm_supervisor.model.incident import Response
from vllm_supervisor.model.states import Stage
from vllm_supervisor.model.words import duration
from vllm_supervisor.policy.schema import Policy, Restart
from vllm_supervisor.recover.budget import restarts_left
from vllm_supervisor.recover.ladder import climb
from vllm_supervisor.recover.memory import case_for, with_case
from vllm_supervisor.vllm.command import Command


@dataclass(frozen=True)
class Decision:
    response: Response
    reason: str
    history: History
    advice: tuple[str, ...] = ()
    permanent: bool = False  # no later attempt can do better


def decide(
    diagnosis: Diagnosis, history: History, command: Command, policy: Policy, now: float
) -> Decision:
    """`command` is the user's own. The returned history holds the next launch's remedies."""
    history, case, must_climb, notes = _learn(diagnosis, history, policy, now)
    cause, budget = policy.causes[case.failure.cause], policy.recovery.budget
    restart_helps = cause.restart is Restart.FIRST or (
        cause.restart is Restart.WHILE_SERVING and case.failure.stage is Stage.SERVING
    )
    step = climb(case, history.remedies, command, policy)
    climbing = must_climb or not restart_helps
    advice = (*step.advice, *([cause.advice] if cause.advice else []))

    def decision(response: Response, reason: str, permanent: bool = False) -> Decision:
        return Decision(response, "; ".join([*notes, reason]), history, advice, permanent)

    if not step.added and not restart_helps and cause.restart is not Restart.LAST:
        return decision(Response.GIVE_UP, "no relaunch can help", permanent=True)
    if not restarts_left(history, budget, now):
        spent = f"the budget of {budget.restarts} restarts in {duration(budget.window)} is spent"
        return decision(Response.GIVE_UP, spent)
    if climbing and step.added:
        history = replace(with_case(history, step.case), remedies=history.remedies + step.added)
        why = "it has happened before" if restart_helps else "a plain restart is unlikely to help"
        names = " with ".join(applied.remedy for applied in step.added)
        return decision(Response.FALLBACK, f"trying {names}" if notes else f"{why}; trying {names}")
    if history.failed_starts >= budget.failed_starts and not step.added:
        failed = f"{history.failed_starts} launches in a row never served, and no remedy is left"
        return decision(Response.GIVE_UP, failed)
    if climbing:
        return decision(Response.RESTART, "no remedy is left, so restarting")
    return decision(Response.RESTART, "a first failure of its kind gets a plain restart")


def _learn(
    diagnosis: Diagnosis, history: History, policy: Policy, now: float
) -> tuple[History, Case, bool, list[str]]:
    """Take back what has failed. Returns the case to work on, and whether it is a repeat."""
    failure = Failure(diagnosis.cause, diagnosis.stage)
    failed_starts = 0 if diagnosis.stage is Stage.SERVING else history.failed_starts + 1
    remedies = tuple(
        replace(a, ran_as_far=True) if diagnosis.progress >= _progress(a, history) else a
        for a in history.remedies
    )
    history = replace(history, remedies=remedies, failed_starts=failed_starts)
    history = replace(history, last_cause=diagnosis.cause)

    harmful = [a for a in remedies if a.against != failure and _did_harm(a, diagnosis, policy)]
    if harmful:
        for applied in harmful:
            if case := case_for(history, applied.against):
                history = with_case(history, replace(case, harmful=(*case.harmful, applied.remedy)))
        if case := case_for(history, harmful[-1].against):
            note = f"taking back {_names(harmful)}, with which the server failed sooner"
            return _without(history, harmful), case, not harmful[-1].proven, [note]

    useless = [a for a in remedies if a.against == failure and not a.proven]
    case = case_for(history, failure) or Case(failure, diagnosis.progress, last_at=None)
    recent = case.last_at is not None and now - case.last_at <= policy.recovery.recurrence
    case = replace(case, progress=diagnosis.progress, last_at=now, served_for=diagnosis.served_for)
    notes = [f"taking back {_names(useless)}, which did not help"] if useless else []
    return _without(with_case(history, case), useless), case, recent or bool(useless), notes


def _progress(applied: Applied, history: History) -> int:
    case = case_for(history, applied.against)
    return case.progress if case else 0


def _did_harm(applied: Applied, diagnosis: Diagnosis, policy: Policy) -> bool:
    if policy.causes[diagnosis.cause].flags_at_fault and applied.change.flags:
        return True  # even a proven one: vLLM may have been upgraded since
    return diagnosis.progress > 0 and not applied.ran_as_far


def _without(history: History, remedies: list[Applied]) -> History:
    return replace(history, remedies=tuple(a for a in history.remedies if a not in remedies))


def _names(remedies: list[Applied]) -> str:
    return " and ".join(applied.remedy for applied in remedies)
