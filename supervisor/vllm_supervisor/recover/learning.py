"""What a failure says of the remedies in effect: which to take back, and which to keep."""

from dataclasses import dataclass, replace

from vllm_supervisor.model.diagnosis import CoreCause, Diagnosis
from vllm_supervisor.model.history import Applied, Case, Failure, History
from vllm_supervisor.model.states import Stage
from vllm_supervisor.policy.schema import Policy
from vllm_supervisor.recover.memory import case_for, with_case


@dataclass(frozen=True)
class Lesson:
    history: History  # less the remedies that have failed
    case: Case  # to work on: this failure's, or that for which a harmful remedy was meant
    is_repeat: bool
    note: str | None = None


def learn(diagnosis: Diagnosis, history: History, policy: Policy, now: float) -> Lesson:
    history = _after_failure(history, diagnosis, policy, now)
    blamed = _blame_remedies(diagnosis, history, policy)
    return blamed or _judge_remedies(diagnosis, history, policy, now)


def _after_failure(history: History, diagnosis: Diagnosis, policy: Policy, now: float) -> History:
    goes_on = history.failed_starts and history.last_cause == diagnosis.cause
    return replace(
        history,
        remedies=tuple(
            _after_launch(each, diagnosis, history) if _may_cause(each, diagnosis, policy) else each
            for each in history.remedies
        ),
        failing_since=(history.failing_since or now) if goes_on else now,
        failed_starts=0 if diagnosis.stage is Stage.SERVING else history.failed_starts + 1,
        last_cause=diagnosis.cause,
    )


def _blame_remedies(diagnosis: Diagnosis, history: History, policy: Policy) -> Lesson | None:
    """If remedies for another failure brought this one about, take them back for good."""
    failure = Failure(diagnosis.cause, diagnosis.stage)
    harmful = _harmful([a for a in history.remedies if a.against != failure], diagnosis, policy)
    for applied in harmful:
        if case := case_for(history, applied.against):
            history = with_case(history, replace(case, harmful=(*case.harmful, applied.remedy)))
    if not harmful or not (case := case_for(history, harmful[-1].against)):
        return None
    note = f"taking back {_names(harmful)}, with which the server failed sooner"
    return Lesson(_without(history, harmful), case, not harmful[-1].proven, note)


def _judge_remedies(diagnosis: Diagnosis, history: History, policy: Policy, now: float) -> Lesson:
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
    return Lesson(history, case, recent or bool(on_trial), note)


def _has_moved_on(case: Case, diagnosis: Diagnosis, policy: Policy) -> bool:
    """One cause can cover two faults: the launch now gets further, or needs another ladder."""
    stage, cause = diagnosis.stage, diagnosis.cause
    before, after = (policy.treatment(cause, s) for s in (case.signature, diagnosis.signature))
    return diagnosis.progress > case.progress or before.ladder_at(stage) != after.ladder_at(stage)


def _may_cause(applied: Applied, diagnosis: Diagnosis, policy: Policy) -> bool:
    """No remedy takes the hub down. But one can ask for GPU memory that others hold."""
    cause = policy.treatment(diagnosis.cause, diagnosis.signature)
    cures = (policy.remedies[name] for name in cause.ladder_at(diagnosis.stage))
    relevant = {setting for remedy in cures for setting in remedy.settings}
    return not cause.outside or not relevant.isdisjoint(applied.change.settings())


def _after_launch(applied: Applied, diagnosis: Diagnosis, history: History) -> Applied:
    case = case_for(history, applied.against)
    if applied.ran_as_far or not diagnosis.progress:  # 0: nothing was started
        return applied
    if case and diagnosis.progress < case.progress:
        return replace(applied, setbacks=applied.setbacks + 1)
    return replace(applied, ran_as_far=True)


def _harmful(remedies: list[Applied], diagnosis: Diagnosis, policy: Policy) -> list[Applied]:
    if diagnosis.refused:
        return [applied for applied in remedies if applied.remedy == diagnosis.refused]
    if diagnosis.cause == CoreCause.RECREATE_FAILED:
        return [a for a in remedies if not a.ran_as_far] or remedies
    cause = policy.treatment(diagnosis.cause, diagnosis.signature)
    if cause.flags_at_fault:  # even a proven remedy's: vLLM may have been upgraded since
        quoted = " ".join(quote.text for quote in diagnosis.quotes).replace("_", "-")
        names = [[flag[2:].partition(".")[0] for flag in a.change.flags] for a in remedies]
        pairs = zip(remedies, names, strict=True)
        if named := [a for a, flags in pairs if any(flag in quoted for flag in flags)]:
            return named
    # One early failure may be bad luck, if it is of a kind that passes.
    enough = 2 if cause.restart_helps(diagnosis.stage) else 1
    suspects = (a for a in remedies if _may_cause(a, diagnosis, policy))
    return [a for a in suspects if diagnosis.progress and not a.ran_as_far and a.setbacks >= enough]


def _without(history: History, remedies: list[Applied]) -> History:
    return replace(history, remedies=tuple(a for a in history.remedies if a not in remedies))


def _names(remedies: list[Applied]) -> str:
    return " and ".join(applied.remedy for applied in remedies)
