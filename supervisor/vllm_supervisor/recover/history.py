"""Update a target's `History`: what a failure says of the remedies, and what serving proves.

A history is immutable, so each function that changes one returns a new one.

A stored history lacks its secrets, and may have an earlier release's launch id. That id is a digest
of the launch as it was masked then. So the patterns and functions that compute it must not change,
even where they resemble those in `vllm/secrets.py`.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from vllm_supervisor.model.diagnosis import CoreCause, Diagnosis
from vllm_supervisor.model.history import Applied, Case, ClearedStall, Failure, History, Served
from vllm_supervisor.model.launch import IMAGE, MASK, Change, Launch
from vllm_supervisor.model.states import Stage, duration
from vllm_supervisor.policy.schema import Patience, Policy
from vllm_supervisor.policy.values import Pattern
from vllm_supervisor.recover.ladder import change_of, has_effect, permitted, with_remedies
from vllm_supervisor.vllm.command import Command, json_or_text
from vllm_supervisor.vllm.secrets import digest, launch_id, patterns_of, settings_of
from vllm_supervisor.vllm.settings import api_key_of


@dataclass(frozen=True)
class Lesson:
    """What `learn` concludes from a failure."""

    history: History  # without the remedies that have failed
    case: Case  # the case to work on: this failure's, or the one that a harmful remedy was for
    is_repeat: bool
    note: str | None = None

    def wants_remedy(self, policy: Policy) -> bool:
        """Whether a plain restart has been tried, or is unlikely to help."""
        failure = self.case.failure
        cause = policy.treatment(failure.cause, self.case.signature)
        return self.is_repeat or not cause.restart_helps(failure.stage)


def learn(diagnosis: Diagnosis, history: History, policy: Policy, now: float) -> Lesson:
    """Record a failure, and take back the remedies that caused it or did not help against it."""
    goes_on = history.failed_starts and history.last_cause == diagnosis.cause
    history = replace(
        history,
        remedies=tuple(_after_launch(a, diagnosis, history, policy) for a in history.remedies),
        failing_since=(history.failing_since or now) if goes_on else now,
        failed_starts=0 if diagnosis.stage is Stage.SERVING else history.failed_starts + 1,
        last_cause=diagnosis.cause,
    )
    blamed = _blame_remedies(diagnosis, history, policy)
    return blamed or _judge_remedies(diagnosis, history, policy, now)


def adopt(history: History, launch_id: str, policy: Policy, now: float) -> History:
    """Return a stored history without what no longer holds for this launch, policy and clock."""
    if history.launch_id != launch_id:
        served, hold = history.served, history.hold
        return History(launch_id, history.restarts, history.last_cause, served=served, hold=hold)
    cases = tuple(case for case in history.cases if case.failure.cause in policy.causes)
    return replace(
        history,
        recent_restarts=tuple(min(at, now) for at in history.recent_restarts),
        cases=cases,
        remedies=tuple(
            applied
            for applied in history.remedies
            if permitted(applied.remedy, policy)
            and applied.against.cause in policy.causes
            and not applied.change.lacks_a_secret
        ),
    )


def reset_history(history: History) -> History:
    """Drop the remedies and known answers, and refill the budget. Keep the rest of its past."""
    history = replace(history, baseline=None, failed_checks=0)
    return replace(
        history, gave_up=None, recent_restarts=(), failed_starts=0, remedies=(), cases=()
    )


def as_running(history: History, running: Command) -> History:
    """Drop the remedies that were chosen but never reached the server. They count as untried."""
    for applied in history.remedies:
        if has_effect(applied.change, running):
            history = _without(history, [applied])
            if case := _case_for(history, applied.against):
                history = with_case(history, _keeping(case, set(case.tried) - {applied.remedy}))
    return history


def after_first_token(history: History, command: str, image: str | None, now: float) -> History:
    """Remember this launch as one that has served."""
    others = [s for s in history.served if not _is_present(s, history) or s.image != image]
    since = next((last.since for last in history.served[-1:] if last not in others), now)
    present = Served(history.launch_id, history.version, command, since, image)
    return replace(history, served=(*others[-1:], present))


def after_serving(history: History, token_seconds: float) -> History:
    """Record that the launch has given tokens for `token_seconds`, which may prove its remedies."""
    remedies = []
    for applied in history.remedies:
        proven = applied.proven or 0 < token_seconds >= applied.probation
        if proven and not applied.proven and (case := _case_for(history, applied.against)):
            history = with_case(history, replace(case, last_at=None))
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


def with_case(history: History, case: Case) -> History:
    others = (other for other in history.cases if other.failure != case.failure)
    return replace(history, cases=(*others, case))


def _case_for(history: History, failure: Failure) -> Case | None:
    return next((case for case in history.cases if case.failure == failure), None)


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
        if case := _case_for(history, applied.against):
            history = with_case(history, replace(case, harmful=(*case.harmful, applied.remedy)))
    if not harmful or not (case := _case_for(history, harmful[-1].against)):
        return None
    note = f"taking back {_names(harmful)}, with which the server failed sooner"
    return Lesson(_without(history, harmful), case, not harmful[-1].proven, note)


def _judge_remedies(diagnosis: Diagnosis, history: History, policy: Policy, now: float) -> Lesson:
    """Take back what did not help against this failure."""
    failure = Failure(diagnosis.cause, diagnosis.stage)
    case = _case_for(history, failure) or Case(failure, diagnosis.progress, last_at=None)
    on_trial = [a for a in history.remedies if a.against == failure and not (a.proven or a.helped)]
    useless = [] if _has_moved_on(case, diagnosis, policy) else on_trial
    kept = (a for a in history.remedies if a not in useless)
    remedies = tuple(replace(a, helped=True) if a in on_trial else a for a in kept)
    recent = case.last_at is not None and now - case.last_at <= policy.recovery.recurrence
    if case.last_at is not None and not recent and not on_trial:  # old remedies may work now
        case = Case(failure, diagnosis.progress, last_at=None)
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
    )
    history = replace(with_case(history, case), remedies=remedies)
    note = f"taking back {_names(useless)}, which did not help" if useless else None
    return Lesson(history, case, recent or bool(on_trial), note)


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
    case = _case_for(history, applied.against)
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
    # One early failure may be bad luck, if it is of a kind that passes.
    enough = 2 if cause.restart_helps(diagnosis.stage) else 1
    suspects = (a for a in remedies if _may_cause(a, diagnosis, policy))
    return [a for a in suspects if diagnosis.progress and not a.ran_as_far and a.setbacks >= enough]


def _without(history: History, remedies: list[Applied]) -> History:
    return replace(history, remedies=tuple(a for a in history.remedies if a not in remedies))


def _names(remedies: list[Applied]) -> str:
    return " and ".join(applied.remedy for applied in remedies)


_SECRET_NAMES = Pattern(
    r"(?i:(^|[-_.])(api[-_]?keys?|token|secret|passw(or)?d|credentials?|authorization"
    r"|sig(nature)?|access_key_id)|[a-z][-_]key|_headers)$|[a-z](Token|Key|Secret|Password)$"
)
_BY_SHAPE = r"\bhf_[A-Za-z0-9]{20,}|(?<=[Bb]earer )[\w.~+/=-]+|(?<=://)[^/\s@]{1,512}(?=@)"
_NAME = re.compile(r"""(?<![\w.-])([\w.-]{1,80})\\?["']?(?:[=:] ?| (?=\S))""")
_VALUE = re.compile(r"""\[[^\]]*\]?|"[^"]*"?|'[^']*'?|[^\s,;&)}]+""")
_WORDS = re.compile(r"[\w*][^\s,;&)}]*(?: \w[^\s,;&)}]*)*")
_NO_VALUE = {"None", "null", "True", "False", "true", "false"}


def with_secrets_restored(history: History, command: Command, policy: Policy) -> History:
    """Return a stored history with the present launch id and with its remedies' secrets.

    `command` is the user's own. A secret that the policy no longer has stays masked.
    """
    present = launch_id(command)
    if history.launch_id != present:
        # An earlier release masked by its built-in names, or by those of the user's policy.
        same = {_earlier_id(command, n) for n in (_SECRET_NAMES, command.grammar.secret_names)}
        served = (
            replace(s, launch_id=present) if s.launch_id in same else s for s in history.served
        )
        history = replace(history, served=tuple(served))
        if history.launch_id in same:
            history = replace(history, launch_id=present)
    remedies, start = [], command
    for applied in history.remedies:
        change = _unmasked(applied.remedy, applied.change, start, policy)
        remedies.append(replace(applied, change=change))
        start = with_remedies(start, remedies[-1:])
    cases = []
    for case in history.cases:
        computed = {name: _unmasked(name, c, command, policy) for name, c in case.computed.items()}
        whole = {name: change for name, change in computed.items() if not change.lacks_a_secret}
        cases.append(replace(case, computed=whole))
    return replace(history, remedies=tuple(remedies), cases=tuple(cases))


def _unmasked(name: str, change: Change, command: Command, policy: Policy) -> Change:
    """Unmask a change's secrets, from the policy or a user's setting that a formula edits."""
    if not change.lacks_a_secret or not (remedy := policy.remedies.get(name)):
        return change
    source = change_of(remedy, command, {}) or remedy.fixed_change
    return replace(
        change,
        flags={k: source.flags.get(k, v) if v == MASK else v for k, v in change.flags.items()},
        env={k: source.env.get(k, v) if v == MASK else v for k, v in change.env.items()},
    )


def _earlier_id(command: Command, names: Pattern) -> str:
    found = (v for each in (command, command.passed_on) if each for v in _secrets_of(each, names))
    values = {value for value in found if value and value not in _NO_VALUE}
    known = re.compile("|".join([*patterns_of(values), _BY_SHAPE]))
    words = (*command.launch.argv, *settings_of(command, names))
    return digest([_masked_by_name(known.sub(MASK, word), names) for word in words])


def _masked_by_name(text: str, names: Pattern) -> str:
    for name in reversed(list(_NAME.finditer(text))):
        in_prose = name[0] == f"{name[1]} " and not name[1].startswith("--")
        if in_prose or text.startswith("--", name.end()) or not names.matches(name[1]):
            continue
        several = name[0].replace("_", "-") == "--api-key "
        value = (several and _WORDS.match(text, name.end())) or _VALUE.match(text, name.end())
        if value and value[0] not in _NO_VALUE:
            text = text[: value.start()] + MASK + text[value.end() :]
    return text


def _secrets_of(command: Command, names: Pattern) -> Iterator[str | None]:
    yield api_key_of(command)
    for option in (*command.uses("--api-key"), *command.uses("--hf-token")):
        yield from option.values
    pending: list[tuple[str, object]] = list(command.env.items())
    pending += ((".".join((o.name, *o.key)), value) for o in command.options for value in o.values)
    while pending:
        name, value = pending.pop()
        if isinstance(value, str) and value.startswith(("{", "[")):
            value = json_or_text(value)
        if isinstance(value, dict):
            pending += value.items()
        elif isinstance(value, list):
            pending += ((name, each) for each in value)
        elif isinstance(value, str) and len(value) >= 6 and names.matches(name):
            yield value
