"""Choose the next remedy for a failure, and work out how it changes the launch.

Each cause has a ladder: a list of remedies, called rungs, that are tried in order.
"""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from vllm_supervisor.model.diagnosis import Diagnosis
from vllm_supervisor.model.history import Applied, Case
from vllm_supervisor.model.launch import IMAGE, LAST_SERVED, Change
from vllm_supervisor.policy.failures import Formula, Remedy
from vllm_supervisor.policy.schema import Policy
from vllm_supervisor.vllm.command import CannotEdit, Command, apply_change, within
from vllm_supervisor.vllm.secrets import Redactor, change_words
from vllm_supervisor.vllm.settings import topology_of

Numbers = Mapping[str, float]  # a signature's named groups, and the flags that the log showed


@dataclass(frozen=True)
class NextRemedies:
    added: tuple[Applied, ...]  # empty when the ladder is used up
    case: Case
    advice: tuple[str, ...]  # remedies that we may not or cannot apply, and why


def next_remedies(
    case: Case,
    latest: Diagnosis,
    kept: Sequence[Applied],
    command: Command,
    policy: Policy,
    last_image: str | None,
    shared_ray: bool,
) -> NextRemedies:
    """Choose the first untried remedy; once all are tried, all together; after that, none.

    `latest` is the diagnosis of the launch that has just failed, and `kept` the remedies in effect.
    """
    cause = policy.treatment(case.failure.cause, case.signature)
    last_resort = policy.recovery.last_resort if cause.last_resort else ()
    ladder = dict.fromkeys((*cause.ladder_at(case.failure.stage), *last_resort))
    probation = max(policy.recovery.probation, 2 * case.served_for)
    advice: list[str] = []

    def rung(name: str, change: Change | None, in_effect: Sequence[Applied]) -> Applied | None:
        if change and change.container.get(IMAGE) == LAST_SERVED:
            if not last_image:
                return None
            change = replace(change, container={**change.container, IMAGE: last_image})
        change = change and _without_absent_flags(change, command, latest.flags)
        change = change and _usable(name, change, in_effect, command, policy, advice)
        if not change:
            return None
        remedy = policy.remedies[name]
        offer = f"{name}: {remedy.summary} ({change_words(change, policy)})"
        if latest.has_outside_peers and not change.container:
            why = "the data-parallel ranks must agree. Set it on every node."
            advice.append(f"{offer} It was not applied: {why}")
            return None
        if shared_ray and (missed := list(_variables_ray_misses(change, command))):
            # If only a later version's additions would be lost, the rest is still worth a try.
            own = [v for v in missed if v in (*remedy.env, *remedy.remove_env, *remedy.compute)]
            warning = f"It was not applied: {own[0]} would" if own else f"{', '.join(missed)} may"
            advice.append(
                f"{offer} {warning} not reach the workers of a Ray cluster that was started "
                "separately. Set it where Ray is started, on every node."
            )
            if own:
                return None
        return Applied(name, change, case.failure, probation, needs_load=case.had_clients)

    for name in ladder:
        remedy = policy.remedies[name]
        steps = max(case.tried.count(name), sum(applied.remedy == name for applied in kept))
        if steps >= remedy.tries or name in case.harmful:
            continue
        start, numbers = with_remedies(command, kept), case.numbers
        if name in case.computed:  # go on from the last try
            start, numbers = _changed(start, case.computed[name]), latest.numbers
        if applied := rung(name, change_of(remedy, start, numbers), kept):
            computed = {**case.computed, name: applied.change} if remedy.compute else case.computed
            climbed = replace(case, tried=(*case.tried, name), computed=computed)
            return NextRemedies((applied,), climbed, tuple(advice))

    together: list[Applied] = []
    tried = [name for name in dict.fromkeys(case.tried) if name in policy.remedies]
    for name in reversed(tried):  # a stronger rung makes a milder one needless
        change = case.computed.get(name, _fixed_change_of(policy.remedies[name], command))
        worth_it = name not in case.harmful and not case.combined
        if worth_it and (applied := rung(name, change, [*kept, *together])):
            together.insert(0, applied)
    if len(together) > 1:
        return NextRemedies(tuple(together), replace(case, combined=True), tuple(advice))
    return NextRemedies((), case, tuple(dict.fromkeys(advice)))


def applicable_remedies(
    ladder: Iterable[str], numbers: Numbers, command: Command, policy: Policy
) -> Iterator[tuple[str, Change]]:
    """Yield the remedies that would change this launch, whether or not the policy allows them."""
    for name in ladder:
        remedy = policy.remedies[name]
        change = change_of(remedy, command, numbers)
        if change and _fits(remedy, command):
            change = _without_absent_flags(change, command)
            if has_effect(change, command) or (change.flags and not command.editable):
                yield name, change


def with_remedies(command: Command, remedies: Iterable[Applied]) -> Command:
    """Return the command with the remedies applied, leaving out any that cannot be."""
    for applied in remedies:
        command = _changed(command, applied.change)
    return command


def permitted(name: str, policy: Policy) -> bool:
    """Return whether the policy lets the supervisor apply this remedy."""
    remedy = policy.remedies.get(name)
    if remedy is None or not policy.recovery.fallback:
        return False
    return not remedy.needs_allow or name in policy.allow


def change_of(remedy: Remedy, command: Command, numbers: Numbers) -> Change | None:
    """Return the change that a remedy makes, or None if none of its formulas gives a new value."""
    flags: dict[str, str] = {}
    env: dict[str, str] = {}
    for setting, formula in remedy.compute.items():
        if (value := _evaluate(formula, setting, command, numbers)) is not None:
            (flags if setting.startswith("--") else env)[setting] = value
    if remedy.compute and not flags and not env:
        return None
    fixed = _fixed_change_of(remedy, command)
    return replace(fixed, flags={**fixed.flags, **flags}, env={**fixed.env, **env})


def _fixed_change_of(remedy: Remedy, command: Command) -> Change:
    """Return the part of a remedy that is not computed, with its additions for this version."""
    change = remedy.fixed_change
    for since, addition in sorted(remedy.also_since.items()):
        if within(command.version, since, None):
            present = (name for name in addition.remove_env if name in command.env)
            # An unknown version may be old, and a refused flag would cost the whole remedy.
            flags = addition.flags if command.version else {}
            change = replace(
                change,
                flags={**change.flags, **flags},
                env={**change.env, **addition.env},
                remove_env=(*change.remove_env, *present),
            )
    return change


def _has_any(command: Command, flags: Mapping[str, str]) -> bool:
    """Return whether any of the flags has the given value. "*" stands for any value."""
    return any(
        command.setting(flag) is not None if value == "*" else command.has(flag, value)
        for flag, value in flags.items()
    )


def _evaluate(formula: Formula, setting: str, command: Command, numbers: Numbers) -> str | None:
    text = command.setting(setting)
    if formula.replace:
        edited = text or ""
        for old, new in formula.replace.items():
            edited = edited.replace(old, new)
        return edited if text and edited != text else None
    known = (_number(text), numbers.get(setting), _default(formula, command))
    present = next((value for value in known if value is not None), None)
    if formula.step_down:
        steps = [step for step in formula.step_down if present is None or step < present]
        value = max((s for s in steps if _divides(formula, s, present, numbers)), default=None)
    else:
        value = _arithmetic(formula, present, numbers)
    return None if value is None or value == present else f"{value:.12g}"


def _arithmetic(formula: Formula, present: float | None, numbers: Numbers) -> float | None:
    start = numbers.get(formula.captured) if formula.captured else present
    if start is None:
        return None
    value = round(start * formula.multiply + formula.add, 6)
    if not math.isfinite(value):
        return None
    if start % 1 == 0 and start > 1 and formula.add % 1 == 0:  # a count, unlike a fraction of 1
        value = math.floor(value)
    if (most := _share(formula, numbers)) is not None and most < value:
        return most if most > 0 and most >= (formula.min or 0) else None
    bounded = max(value, -math.inf if formula.min is None else formula.min)
    bounded = min(bounded, math.inf if formula.max is None else formula.max)
    if bounded != value and (formula.captured or (bounded - start) * (value - start) <= 0):
        return None  # a bound must not reverse the change, nor override the error's own number
    return bounded if bounded > 0 or formula.min is not None else None


def _share(formula: Formula, numbers: Numbers) -> float | None:
    """Return the formula's `max_share` in whole hundredths, if the message has its numbers."""
    share = formula.max_share
    if not share or share.part not in numbers or not numbers.get(share.whole):
        return None
    return round((numbers[share.part] / numbers[share.whole] - share.less) * 100, 6) // 1 / 100


def _divides(formula: Formula, step: float, present: float | None, numbers: Numbers) -> bool:
    """Whether the message's `total`, or its `shard` in whole `tile`s, splits into `step` parts."""
    if not formula.must_divide:
        return True
    if present is None or numbers.get("parts", present) != present:  # not about this setting
        return False
    if "shard" in numbers and numbers.get("tile"):
        return numbers["shard"] * present % (step * numbers["tile"]) == 0
    return numbers.get("total", 0) % step == 0


def _default(formula: Formula, command: Command) -> float | None:
    changes = sorted(formula.default_since)
    if _has_any(command, formula.former_default_with):
        changes = changes[:-1]
    versions = [since for since in changes if within(command.version, since, None)]
    return formula.default_since[max(versions)] if versions else formula.default


def _number(text: str | None) -> float | None:
    with suppress(ValueError):
        if math.isfinite(number := float(text or "")):
            return number
    return None


def _usable(
    name: str,
    change: Change,
    in_effect: Sequence[Applied],
    command: Command,
    policy: Policy,
    advice: list[str],
) -> Change | None:
    """Return as much of a change as can and may be applied. Add to `advice` why the rest is not."""
    remedy, current = policy.remedies[name], with_remedies(command, in_effect)
    others = [other for other in in_effect if other.remedy != name]
    if not _fits(remedy, current) or any(_undoes(change, other.change) for other in others):
        return None
    words = Redactor(current, policy)(change_words(change, policy))
    offer = f"{name}: {remedy.summary} ({words})"
    try:
        if apply_change(current, change).launch == current.launch:
            return None
    except CannotEdit as error:
        advice.append(f"{offer} Its flags were not applied: {error}.")
        change = replace(change, flags={}, remove_flags=())
        if not has_effect(change, current):
            return None
    if permitted(name, policy):
        return change
    needs = f"`allow: [{name}]`" if policy.recovery.fallback else "`recovery.fallback`"
    advice.append(f"{offer} The policy needs {needs} to apply it.")
    return None


def _variables_ray_misses(change: Change, command: Command) -> Iterator[str]:
    """Yield the variables of a change that would not reach the workers of a shared Ray cluster.

    vLLM copies some variables and removes none, and the cluster's own value wins. The cluster
    probably has whatever the server has, as they come from the same image or shell.
    """
    grammar, settings = command.grammar, change.settings()
    copies = within(command.version, grammar.ray_copies_since, None)
    for name in (*change.env, *change.remove_env):
        arrives = copies and grammar.ray_copies.matches(name) and name not in command.env
        if not arrives and command.env.get(name) != settings[name]:
            yield name


def _changed(command: Command, change: Change) -> Command:
    with suppress(CannotEdit):
        return apply_change(command, change)
    return command


def has_effect(change: Change, command: Command) -> bool:
    return _changed(command, change).launch != command.launch


def _without_absent_flags(change: Change, command: Command, found: Collection[str] = ()) -> Change:
    """Leave out the removal of flags that are not there. `found` has those behind a script."""
    present = (flag for flag in change.remove_flags if command.uses(flag) or flag in found)
    return replace(change, remove_flags=tuple(present))


def _fits(remedy: Remedy, command: Command) -> bool:
    topology = topology_of(command)
    ranks = topology.ranks_per_engine * topology.data
    return (
        within(command.version, remedy.since, remedy.before)
        and (not topology.sizes_known or ranks >= remedy.min_ranks)
        and not _has_any(command, remedy.unless_flags)
        and (remedy.only_models is None or remedy.only_models.matches(command.model))
    )


def _undoes(change: Change, other: Change) -> bool:
    """Whether two changes give one setting different values, which would make them oscillate."""
    theirs = other.settings()
    return any(theirs.get(name, value) != value for name, value in change.settings().items())
