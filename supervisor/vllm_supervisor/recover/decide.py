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


@dataclass(frozen=True)
class _Lesson:
    history: History  # less the remedies that have failed
    case: Case  # to work on: this failure's, or that for which a harmful remedy was meant
    is_repeat: bool
    note: str | None = None


def decide(
    diagnosis: Diagnosis, history: History, command: Command, policy: Policy, now: float
) -> Decision:
    """`command` is the user's own. The returned history holds the next launch's remedies."""
    history = _after_failure(history, diagnosis)
    lesson = _blame_remedies(diagnosis, history, policy) or _learn(diagnosis, history, policy, now)
    history, case, budget = lesson.history, lesson.case, policy.recovery.budget
    cause = policy.treatment(case.failure.cause, case.signature)
    plain_helps = restart_helps(cause, case.failure.stage)
    step = climb(case, diagnosis.numbers, history.remedies, command, policy)
    climbing = lesson.is_repeat or not plain_helps
    own_advice = policy.treatment(diagnosis.cause, diagnosis.signature).advice
    advice = (*step.advice, way_back(history, policy, now), own_advice, cause.advice)

    def decision(response: Response, reason: str, permanent: bool = False) -> Decision:
        reason = f"{lesson.note}; {reason}" if lesson.note else reason
        said_once = tuple(dict.fromkeys(filter(None, advice)))
        return Decision(response, reason, history, said_once, permanent)

    hopeless = not step.added and not _restarts_after_ladder(cause, history, budget.window, now)
    if climbing and hopeless and (diagnosis.certain or lesson.is_repeat):
        return decision(Response.GIVE_UP, "no relaunch can help", permanent=True)
    if not restarts_left(history, budget, now):
        spent = f"the budget of {budget.restarts} restarts in {duration(budget.window)} is spent"
        return decision(Response.GIVE_UP, spent)
    if climbing and step.added:
        history = replace(with_case(history, step.case), remedies=history.remedies + step.added)
        why = "it has happened before" if plain_helps else "a plain restart is unlikely to help"
        trying = "trying " + " with ".join(_label(applied, policy) for applied in step.added)
        return decision(Response.FALLBACK, trying if lesson.note else f"{why}; {trying}")
    untested = any(not applied.ran_as_far for applied in history.remedies)
    if history.failed_starts >= budget.failed_starts and not step.added and not untested:
        failed = f"{history.failed_starts} launches in a row never served, and no remedy is left"
        return decision(Response.GIVE_UP, failed)
    if climbing and hopeless:
        return decision(Response.RESTART, "the server did not fail by itself, so restarting once")
    if climbing:
        return decision(Response.RESTART, "no remedy is left, so restarting")
    return decision(Response.RESTART, "a first failure of its kind gets a plain restart")


def _after_failure(history: History, diagnosis: Diagnosis) -> History:
    return replace(
        history,
        remedies=tuple(_after_launch(applied, diagnosis, history) for applied in history.remedies),
        failed_starts=0 if diagnosis.stage is Stage.SERVING else history.failed_starts + 1,
        last_cause=diagnosis.cause,
    )


def _blame_remedies(diagnosis: Diagnosis, history: History, policy: Policy) -> _Lesson | None:
    """If remedies for another failure brought this one about, take them back for good."""
    failure = Failure(diagnosis.cause, diagnosis.stage)
    harmful = _harmful([a for a in history.remedies if a.against != failure], diagnosis, policy)
    for applied in harmful:
        if case := case_for(history, applied.against):
            history = with_case(history, replace(case, harmful=(*case.harmful, applied.remedy)))
    if not harmful or not (case := case_for(history, harmful[-1].against)):
        return None
    note = f"taking back {_names(harmful)}, with which the server failed sooner"
    return _Lesson(_without(history, harmful), case, not harmful[-1].proven, note)


def _learn(diagnosis: Diagnosis, history: History, policy: Policy, now: float) -> _Lesson:
    """Take back what did not help against this failure."""
    failure = Failure(diagnosis.cause, diagnosis.stage)
    case = case_for(history, failure) or Case(failure, diagnosis.progress, last_at=None)
    on_trial = [a for a in history.remedies if a.against == failure and not (a.proven or a.helped)]
    useless = [] if _has_moved_on(case, diagnosis, policy) else on_trial
    kept = (a for a in history.remedies if a not in useless)
    remedies = tuple(replace(a, helped=True) if a in on_trial else a for a in kept)
    recent = case.last_at is not None and now - case.last_at <= policy.recovery.recurrence
    if case.last_at is not None and not recent and not on_trial:  # it may work this time
        case = Case(failure, diagnosis.progress, last_at=None)
    if on_trial and not useless:  # what did nothing for the first fault may cure the second
        in_effect = {applied.remedy for applied in remedies}
        case = replace(case, tried=tuple(name for name in case.tried if name in in_effect))
        case = replace(case, computed={n: c for n, c in case.computed.items() if n in in_effect})
    case = replace(
        case,
        progress=diagnosis.progress,
        last_at=now,
        served_for=diagnosis.served_for,
        signature=diagnosis.signature,
        # The next rung builds on the launch without the useless remedies, so its numbers hold.
        numbers=case.numbers if useless else diagnosis.numbers,
    )
    history = replace(with_case(history, case), remedies=remedies)
    note = f"taking back {_names(useless)}, which did not help" if useless else None
    return _Lesson(history, case, recent or bool(on_trial), note)


def _has_moved_on(case: Case, diagnosis: Diagnosis, policy: Policy) -> bool:
    """One cause can cover two faults: the launch now gets further, or needs another ladder."""
    stage, cause = diagnosis.stage, diagnosis.cause
    before, after = (policy.treatment(cause, s) for s in (case.signature, diagnosis.signature))
    return diagnosis.progress > case.progress or before.ladder_at(stage) != after.ladder_at(stage)


def restart_helps(cause: Cause, stage: Stage) -> bool:
    while_serving = cause.restart is Restart.WHILE_SERVING and stage is Stage.SERVING
    return cause.restart in (Restart.FIRST, Restart.ONCE) or while_serving


def _restarts_after_ladder(cause: Cause, history: History, window: float, now: float) -> bool:
    """A launch that was serving just now can serve again, whatever its relaunch has run into."""
    if cause.restart not in (Restart.WHILE_SERVING, Restart.IF_IT_SERVED):
        return cause.restart in (Restart.FIRST, Restart.LAST)
    ends = (case.last_at for case in history.cases if case.failure.stage is Stage.SERVING)
    return any(at is not None and now - at < window for at in ends)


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
