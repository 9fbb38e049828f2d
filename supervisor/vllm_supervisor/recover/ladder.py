"""Choose the next rung of a cause's ladder, and work out the launch that remedies make."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from vllm_supervisor.model.history import Applied, Case
from vllm_supervisor.model.launch import Change
from vllm_supervisor.policy.schema import Policy, Remedy
from vllm_supervisor.vllm.command import Command
from vllm_supervisor.vllm.editing import CannotEdit, apply_change, without_flags
from vllm_supervisor.vllm.settings import topology_of
from vllm_supervisor.vllm.versions import within


@dataclass(frozen=True)
class Climb:
    added: tuple[Applied, ...]  # empty when the ladder is used up
    case: Case
    advice: tuple[str, ...]  # remedies that we may not or cannot apply, and why


def with_remedies(command: Command, remedies: Iterable[Applied]) -> Command:
    for applied in remedies:
        with suppress(CannotEdit):  # it could when it was chosen, for this same launch
            command = apply_change(command, applied.change)
    return command


def permitted(name: str, policy: Policy) -> bool:
    remedy = policy.remedies.get(name)
    if remedy is None or not policy.recovery.fallback:
        return False
    return not remedy.needs_allow or name in policy.allow


def climb(case: Case, kept: Sequence[Applied], command: Command, policy: Policy) -> Climb:
    """The first untried rung; after those, all of them together; after that, nothing."""
    cause = policy.causes[case.failure.cause]
    ladder = cause.ladder_while.get(case.failure.stage, cause.ladder)
    probation = max(policy.recovery.probation, 2 * case.served_for)
    advice: list[str] = []

    def rung(name: str, beside: Sequence[Applied]) -> Applied | None:
        change = _change_for(name, beside, command, policy, advice)
        return Applied(name, change, case.failure, probation) if change else None

    for name in ladder:
        if name not in case.tried and (applied := rung(name, kept)):
            return Climb((applied,), replace(case, tried=(*case.tried, name)), tuple(advice))

    together: list[Applied] = []
    for name in reversed(ladder):  # a stronger rung makes a milder one needless
        worth_it = name in case.tried and name not in case.harmful and not case.combined
        if worth_it and (applied := rung(name, [*kept, *together])):
            together.insert(0, applied)
    if len(together) > 1:
        return Climb(tuple(together), replace(case, combined=True), tuple(advice))
    return Climb((), case, tuple(dict.fromkeys(advice)))


def _change_for(
    name: str, beside: Sequence[Applied], command: Command, policy: Policy, advice: list[str]
) -> Change | None:
    remedy, current = policy.remedies[name], with_remedies(command, beside)
    change = remedy.change
    if not _fits(remedy, current) or any(_undoes(change, other.change) for other in beside):
        return None
    try:
        if apply_change(current, change).launch == current.launch:
            return None
    except CannotEdit as obstacle:
        advice.append(f"{name}: {remedy.summary} Its flags were not applied: {obstacle}.")
        change = without_flags(change)
        if not _has_effect(change, current):
            return None
    if permitted(name, policy):
        return change
    needs = f"`allow: [{name}]`" if policy.recovery.fallback else "`recovery.fallback`"
    advice.append(f"{name}: {remedy.summary} The policy needs {needs} to apply it.")
    return None


def _has_effect(change: Change, command: Command) -> bool:
    with suppress(CannotEdit):
        return apply_change(command, change).launch != command.launch
    return False


def _fits(remedy: Remedy, command: Command) -> bool:
    topology = topology_of(command)
    sizes_known = command.editable or command.in_shell_text
    return (
        within(command.version, remedy.since, remedy.before)
        and (not sizes_known or topology.ranks_per_engine * topology.data >= remedy.min_ranks)
        and not any(command.has(flag, value) for flag, value in remedy.unless_flags.items())
        and (remedy.only_models is None or remedy.only_models.matches(command.model))
    )


def _undoes(change: Change, other: Change) -> bool:
    """Two remedies that pull one setting in opposite directions would oscillate."""
    theirs = other.settings()
    return any(theirs.get(name, value) != value for name, value in change.settings().items())
