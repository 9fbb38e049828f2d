"""After a failure: restart, fall back or give up."""

from dataclasses import dataclass, replace

from vllm_supervisor.model.diagnosis import Diagnosis
from vllm_supervisor.model.history import Applied, Case, Failure, History
from vllm_supervisor.model.incident import Response
from vllm_supervisor.model.states import Stage
from vllm_supervisor.model.words import duration
from vllm_supervisor.policy.failures import Cause, Restart
from vllm_supervisor.policy.schema import Policy
from vllm_supervisor.recover.budget import restarts_left
from vllm_supervisor.recover.ladder import climb
from vllm_supervisor.recover.memory import case_for, way_back, with_case
from vllm_supervisor.vllm.command import Command
from vllm_supervisor.vllm.showing import change_words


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
    cause, budget = policy.treatment(case.failure.cause, case.signature), policy.recovery.budget
    plain_helps = restart_helps(cause, case.failure.stage)
    step = climb(case, diagnosis.numbers, history.remedies, command, policy)
    climbing = must_climb or not plain_helps
    advice = tuple(filter(None, (*step.advice, way_back(history, policy, now), cause.advice)))

    def decision(response: Response, reason: str, permanent: bool = False) -> Decision:
        return Decision(response, "; ".join([*notes, reason]), history, advice, permanent)

    if climbing and not step.added and not _restarts_after_ladder(cause, case.failure.stage):
        return decision(Response.GIVE_UP, "no relaunch can help", permanent=True)
    if not restarts_left(history, budget, now):
        spent = f"the budget of {budget.restarts} restarts in {duration(budget.window)} is spent"
        return decision(Response.GIVE_UP, spent)
    if climbing and step.added:
        history = replace(with_case(history, step.case), remedies=history.remedies + step.added)
        why = "it has happened before" if plain_helps else "a plain restart is unlikely to help"
        names = " with ".join(_label(applied, policy) for applied in step.added)
        return decision(Response.FALLBACK, f"trying {names}" if notes else f"{why}; trying {names}")
    untested = any(not applied.ran_as_far for applied in history.remedies)
    if history.failed_starts >= budget.failed_starts and not step.added and not untested:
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
    remedies = tuple(_after_launch(applied, diagnosis, history) for applied in history.remedies)
    history = replace(
        history, remedies=remedies, failed_starts=failed_starts, last_cause=diagnosis.cause
    )

    harmful = _harmful([a for a in remedies if a.against != failure], diagnosis, policy)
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
    if case.last_at is not None and not recent and not useless:  # what failed long ago may work now
        case = Case(failure, diagnosis.progress, last_at=None)
    case = replace(
        case,
        progress=diagnosis.progress,
        last_at=now,
        served_for=diagnosis.served_for,
        signature=diagnosis.signature,
        # The next rung builds on the launch without these remedies, so its numbers hold.
        numbers={**diagnosis.numbers, **(case.numbers if useless else {})},
    )
    notes = [f"taking back {_names(useless)}, which did not help"] if useless else []
    return _without(with_case(history, case), useless), case, recent or bool(useless), notes


def restart_helps(cause: Cause, stage: Stage) -> bool:
    while_serving = cause.restart is Restart.WHILE_SERVING and stage is Stage.SERVING
    return cause.restart in (Restart.FIRST, Restart.ONCE) or while_serving


def _restarts_after_ladder(cause: Cause, stage: Stage) -> bool:
    if cause.restart in (Restart.WHILE_SERVING, Restart.IF_IT_SERVED):
        return stage is Stage.SERVING
    return cause.restart in (Restart.FIRST, Restart.LAST)


def _after_launch(applied: Applied, diagnosis: Diagnosis, history: History) -> Applied:
    case = case_for(history, applied.against)
    if applied.ran_as_far or not diagnosis.progress:  # 0: nothing was started
        return applied
    if case and diagnosis.progress < case.progress:
        return replace(applied, setbacks=applied.setbacks + 1)
    return replace(applied, ran_as_far=True)


def _harmful(remedies: list[Applied], diagnosis: Diagnosis, policy: Policy) -> list[Applied]:
    cause = policy.treatment(diagnosis.cause, diagnosis.signature)
    if cause.flags_at_fault:  # even a proven remedy's: vLLM may have been upgraded since
        quoted = " ".join(quote.text for quote in diagnosis.quotes).replace("_", "-")
        names = [[flag[2:].partition(".")[0] for flag in a.change.flags] for a in remedies]
        pairs = zip(remedies, names, strict=True)
        if named := [a for a, flags in pairs if any(flag in quoted for flag in flags)]:
            return named
    # One early failure may be bad luck, if it is of a kind that passes.
    enough = 2 if restart_helps(cause, diagnosis.stage) else 1
    return [a for a in remedies if diagnosis.progress and not a.ran_as_far and a.setbacks >= enough]


def _without(history: History, remedies: list[Applied]) -> History:
    return replace(history, remedies=tuple(a for a in history.remedies if a not in remedies))


def _label(applied: Applied, policy: Policy) -> str:
    computed = policy.remedies[applied.remedy].compute
    return f"{applied.remedy} ({change_words(applied.change)})" if computed else applied.remedy


def _names(remedies: list[Applied]) -> str:
    return " and ".join(applied.remedy for applied in remedies)
