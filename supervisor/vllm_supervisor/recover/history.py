"""Update a target's `History`: what a failure says of the remedies, and what serving proves.

A history is immutable, so each function that changes one returns a new one.
"""

from dataclasses import dataclass, replace

from vllm_supervisor.model.diagnosis import CoreCause, Diagnosis
from vllm_supervisor.model.history import Applied, Case, ClearedStall, Failure, History, Served
from vllm_supervisor.model.launch import IMAGE, Launch
from vllm_supervisor.model.states import Stage, duration
from vllm_supervisor.policy.schema import Patience, Policy
from vllm_supervisor.recover.deadly import note_crash
from vllm_supervisor.recover.ladder import has_effect, permitted
from vllm_supervisor.recover.loans import relapse, term
from vllm_supervisor.vllm.command import Command


@dataclass(frozen=True)
class Lesson:
    """What `learn` concludes from a failure."""

    history: History  # without the remedies that have failed
    case: Case  # the case to work on: this failure's, or the one that a harmful remedy was for
    is_repeat: bool
    note: str | None = None
    is_relapse: bool = False  # the history has a known cure again, so no other is wanted

    def wants_remedy(self, policy: Policy) -> bool:
        """Whether a plain restart has been tried, or is unlikely to help."""
        failure = self.case.failure
        cause = policy.treatment(failure.cause, self.case.signature)
        return self.is_repeat or not cause.restart_helps(failure.stage)


def learn(diagnosis: Diagnosis, history: History, policy: Policy, now: float) -> Lesson:
    """Record a failure, and take back the remedies that caused it or did not help against it."""
    goes_on = history.failed_starts and history.last_cause == diagnosis.cause
    history = replace(
        note_crash(history, diagnosis, policy, now),
        failing_since=(history.failing_since or now) if goes_on else now,
        failed_starts=0 if diagnosis.stage is Stage.SERVING else history.failed_starts + 1,
        last_cause=diagnosis.cause,
    )
    if cured := relapse(diagnosis, history, policy, now):
        known = {applied.remedy for applied in history.remedies}
        back = [applied for applied in cured.remedies if applied.remedy not in known]
        case = cured.cases[-1]
        lent_for = duration(term(case, policy))
        note = f"it has failed without {_names(back)}, which is back for {lent_for}"
        return Lesson(cured, case, is_repeat=True, note=note, is_relapse=True)
    launched = (_after_launch(a, diagnosis, history, policy) for a in history.remedies)
    history = replace(history, remedies=tuple(launched))
    blamed = _blame_remedies(diagnosis, history, policy)
    return blamed or _judge_remedies(diagnosis, history, policy, now)


def adopt(history: History, launch_id: str, policy: Policy, now: float) -> History:
    """Return a stored history without what no longer holds for this launch, policy and clock."""
    if notified := history.notified:
        since = notified.serving_since and min(notified.serving_since, now)
        notified = replace(
            notified, notified_at=min(notified.notified_at, now), serving_since=since
        )
    if history.launch_id != launch_id:
        fresh = History(launch_id, history.restarts, history.last_cause)
        return replace(fresh, served=history.served, hold=history.hold, notified=notified)

    def usable(remedies: tuple[Applied, ...]) -> tuple[Applied, ...]:
        return tuple(
            replace(applied, due_at=applied.due_at or now + policy.recovery.loan)  # 0.1.0 has none
            for applied in remedies
            if permitted(applied.remedy, policy)
            and applied.against.cause in policy.causes
            and not applied.change.lacks_a_secret
        )

    def with_usable(case: Case) -> Case:
        if case.repayment and (left := usable(case.repayment.remedies)):
            return replace(case, repayment=replace(case.repayment, remedies=left))
        return replace(case, repayment=None)

    return replace(
        history,
        recent_restarts=tuple(min(at, now) for at in history.recent_restarts),
        cases=tuple(with_usable(c) for c in history.cases if c.failure.cause in policy.causes),
        remedies=usable(history.remedies),
        notified=notified,
    )


def reset_history(history: History) -> History:
    """Drop the remedies and known answers, and refill the budget. Keep the rest of its past."""
    return replace(start_afresh(history), remedies=(), cases=(), crashes=())


def start_afresh(history: History) -> History:
    """Drop the known answers and refill the budget, but keep what has cured the launch."""
    return replace(
        history, baseline=None, failed_checks=0, gave_up=None, recent_restarts=(), failed_starts=0
    )


def as_running(history: History, running: Command) -> History:
    """Drop the remedies that were chosen but never reached the server. They count as untried."""
    for applied in history.remedies:
        if has_effect(applied.change, running):
            history = _without(history, [applied])
            if case := history.case_for(applied.against):
                history = history.with_case(_keeping(case, set(case.tried) - {applied.remedy}))
    return history


def after_first_token(history: History, command: str, image: str | None, now: float) -> History:
    """Remember this launch as one that has served."""
    others = [s for s in history.served if not _is_present(s, history) or s.image != image]
    since = next((last.since for last in history.served[-1:] if last not in others), now)
    present = Served(history.launch_id, history.version, command, since, image)
    first_token_at = history.first_token_at or now
    return replace(history, served=(*others[-1:], present), first_token_at=first_token_at)


def after_serving(history: History, token_seconds: float, load_seconds: float) -> History:
    """Record for how long the launch has given tokens to anyone, and to clients.

    Only the load that broke the server proves a remedy.
    """
    remedies = []
    for applied in history.remedies:
        seconds = load_seconds if applied.needs_load else token_seconds
        proven = applied.proven or 0 < seconds >= applied.probation
        remedies.append(replace(applied, ran_as_far=True, proven=proven))
    return replace(history, remedies=tuple(remedies), failed_starts=0)


def after_cleared_stall(
    history: History, stage: Stage, seconds: float, rule: Patience, now: float
) -> History:
    """Remember a stall that ended by itself, if it is the longest of its stage."""
    if seconds < rule.shortest or seconds <= _remembered(history, rule, now).get(stage, 0):
        return history
    stalls = {**history.cleared_stalls, stage: ClearedStall(seconds, now)}
    return replace(history, cleared_stalls=stalls)


def patience(history: History, rule: Patience, now: float) -> dict[Stage, float]:
    """Return the least length of a hang at each stage, given stalls that ended by themselves."""
    remembered = _remembered(history, rule, now).items()
    return {stage: min(seconds * rule.factor, rule.longest) for stage, seconds in remembered}


def has_served(history: History) -> bool:
    """Return whether this launch has ever served with this version of vLLM."""
    return any(_is_present(served, history) for served in history.served)


def last_image(history: History, launch: Launch, policy: Policy, now: float) -> str | None:
    """Return the previous image that served, as long as the user's present image is new."""
    image = launch.container.get(IMAGE)
    ages = [now - served.since for served in history.served if served.image == image]
    if image is None or max(ages, default=0) > policy.recovery.recurrence:
        return None
    return next((s.image for s in reversed(history.served) if s.image not in (image, None)), None)


def rollback_advice(history: History, policy: Policy, now: float) -> str | None:
    """Advise going back to the previous launch that served, as long as the present one is new."""
    others = [served for served in history.served if not _is_present(served, history)]
    ages = [now - served.since for served in history.served if _is_present(served, history)]
    if not others or max(ages, default=0) > policy.recovery.recurrence:
        return None
    last = others[-1]
    version = f"vLLM {last.version}, " if last.version else ""
    began = f"from {duration(max(now - last.since, 0))} ago"
    config = ", with its --config file as it was" if " --config " in last.command else ""
    return f"Go back to the last launch that served ({version}{began}{config}): {last.command}"


def _keeping(case: Case, names: set[str]) -> Case:
    """Return the case with only these remedies counted as tried."""
    computed = {name: change for name, change in case.computed.items() if name in names}
    return replace(case, tried=tuple(n for n in case.tried if n in names), computed=computed)


def _is_present(served: Served, history: History) -> bool:
    return served.launch_id == history.launch_id and history.version in (served.version, None)


def _remembered(history: History, rule: Patience, now: float) -> dict[Stage, float]:
    stalls = history.cleared_stalls.items()
    return {stage: s.seconds for stage, s in stalls if now - s.at < rule.forget_after}


def _blame_remedies(diagnosis: Diagnosis, history: History, policy: Policy) -> Lesson | None:
    """If remedies for another failure brought this one about, take them back for good."""
    failure = Failure(diagnosis.cause, diagnosis.stage)
    harmful = _harmful([a for a in history.remedies if a.against != failure], diagnosis, policy)
    for applied in harmful:
        if case := history.case_for(applied.against):
            history = history.with_case(replace(case, harmful=(*case.harmful, applied.remedy)))
    if not harmful or not (case := history.case_for(harmful[-1].against)):
        return None
    note = f"taking back {_names(harmful)}, with which the server failed sooner"
    return Lesson(_without(history, harmful), case, not harmful[-1].proven, note)


def _judge_remedies(diagnosis: Diagnosis, history: History, policy: Policy, now: float) -> Lesson:
    """Take back what did not help against this failure."""
    failure = Failure(diagnosis.cause, diagnosis.stage)
    case = history.case_for(failure) or Case(failure, diagnosis.progress, last_at=None)
    on_trial = [a for a in history.remedies if a.against == failure and not a.helped]
    useless = [] if _has_moved_on(case, diagnosis, policy) else on_trial
    kept = (a for a in history.remedies if a not in useless)
    remedies = tuple(replace(a, helped=True) if a in on_trial else a for a in kept)
    recent = case.last_at is not None and now - case.last_at <= policy.recovery.recurrence
    # After long service it is a first failure again, and remedies that were tried may work now.
    cause = policy.treatment(failure.cause, diagnosis.signature)
    is_afresh = not recent and all(
        a.proven and cause.restart_helps(failure.stage) for a in on_trial
    )
    repayment = case.repayment if cause.outside else None  # it is a relapse only if it lasts
    if is_afresh:
        case = Case(
            failure,
            diagnosis.progress,
            last_at=None,
            relapses=case.relapses * bool(useless or repayment),
        )
    if on_trial and not useless:  # what did nothing for the first fault may cure the second
        case = _keeping(case, {applied.remedy for applied in remedies})
    case = replace(
        case,
        progress=diagnosis.progress,
        last_at=now,
        served_for=diagnosis.served_for,
        signature=diagnosis.signature,
        # The next remedy starts from the launch without the useless ones, so keep its numbers.
        numbers=case.numbers if useless else diagnosis.numbers,
        had_clients=case.had_clients or diagnosis.had_clients,
        repayment=repayment,
    )
    history = replace(history.with_case(case), remedies=remedies)
    note = f"taking back {_names(useless)}, which did not help" if useless else None
    return Lesson(history, case, not is_afresh, note)


def _has_moved_on(case: Case, diagnosis: Diagnosis, policy: Policy) -> bool:
    """Whether this is a new fault with the same cause: it came later, or has another ladder."""
    stage, cause = diagnosis.stage, diagnosis.cause
    before, after = (policy.treatment(cause, s) for s in (case.signature, diagnosis.signature))
    return diagnosis.progress > case.progress or before.ladder_at(stage) != after.ladder_at(stage)


def _may_cause(applied: Applied, diagnosis: Diagnosis, policy: Policy) -> bool:
    """Return whether a remedy could have caused this failure.

    An outside cause counts only if the remedy touches a setting that cures it. No remedy takes the
    model hub down, but one can ask for GPU memory that others hold.
    """
    cause = policy.treatment(diagnosis.cause, diagnosis.signature)
    cures = (policy.remedies[name] for name in cause.ladder_at(diagnosis.stage))
    relevant = {setting for remedy in cures for setting in remedy.settings}
    return not cause.outside or not relevant.isdisjoint(applied.change.settings())


def _after_launch(
    applied: Applied, diagnosis: Diagnosis, history: History, policy: Policy
) -> Applied:
    """Record whether the launch with this remedy got as far as the one without it."""
    was_started = diagnosis.progress != 0
    if applied.ran_as_far or not was_started or not _may_cause(applied, diagnosis, policy):
        return applied
    case = history.case_for(applied.against)
    if case and diagnosis.progress < case.progress:
        return replace(applied, setbacks=applied.setbacks + 1)
    return replace(applied, ran_as_far=True)


def _harmful(remedies: list[Applied], diagnosis: Diagnosis, policy: Policy) -> list[Applied]:
    """Return the remedies that are to blame for this failure."""
    if diagnosis.refused:
        return [applied for applied in remedies if applied.remedy == diagnosis.refused]
    if diagnosis.cause == CoreCause.RECREATE_FAILED:
        return [a for a in remedies if not a.ran_as_far] or remedies
    cause = policy.treatment(diagnosis.cause, diagnosis.signature)
    if cause.flags_at_fault:  # a proven remedy too, as vLLM may have been upgraded since
        quoted = " ".join(quote.text for quote in diagnosis.quotes).replace("_", "-")
        names = [[flag[2:].partition(".")[0] for flag in a.change.flags] for a in remedies]
        pairs = zip(remedies, names, strict=True)
        if named := [a for a, flags in pairs if any(flag in quoted for flag in flags)]:
            return named
    if overdone := [a for a in remedies if _is_overdone(a, diagnosis, policy)]:
        return overdone
    # One early failure may be bad luck, if it is of a kind that passes.
    enough = 2 if cause.restart_helps(diagnosis.stage) else 1
    suspects = (a for a in remedies if _may_cause(a, diagnosis, policy))
    return [a for a in suspects if diagnosis.progress and not a.ran_as_far and a.setbacks >= enough]


def _is_overdone(applied: Applied, diagnosis: Diagnosis, policy: Policy) -> bool:
    """Whether a start now lacks what a remedy gave up to get round an outside cause.

    A model may not fit in the memory that another process has left. Then it is better to wait.
    """
    against = policy.causes.get(applied.against.cause)
    if not (against and against.outside) or applied.proven or diagnosis.stage is Stage.SERVING:
        return False
    cures = (policy.remedies[name] for name in policy.causes[diagnosis.cause].ladder)
    return any(setting in applied.change.settings() for cure in cures for setting in cure.settings)


def _without(history: History, remedies: list[Applied]) -> History:
    return replace(history, remedies=tuple(a for a in history.remedies if a not in remedies))


def _names(remedies: list[Applied]) -> str:
    return " and ".join(dict.fromkeys(applied.remedy for applied in remedies))
