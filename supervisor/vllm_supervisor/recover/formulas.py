"""Work out the values of a remedy that computes them, or that depends on the version."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from vllm_supervisor.model.launch import Change
from vllm_supervisor.policy.failures import Formula, Remedy
from vllm_supervisor.vllm.command import Command
from vllm_supervisor.vllm.versions import within

Numbers = Mapping[str, float]  # a signature's named groups, and the flags that the log showed


def change_of(remedy: Remedy, command: Command, numbers: Numbers) -> Change | None:
    """None if it has formulas, and none of them gives a new value."""
    values = {
        setting: value
        for setting, formula in remedy.compute.items()
        if (value := _evaluate(formula, setting, command, numbers)) is not None
    }
    if remedy.compute and not values:
        return None
    flags = {name: value for name, value in values.items() if name.startswith("--")}
    env = {name: value for name, value in values.items() if name not in flags}
    fixed = fixed_change_of(remedy, command)
    return replace(fixed, flags={**fixed.flags, **flags}, env={**fixed.env, **env})


def fixed_change_of(remedy: Remedy, command: Command) -> Change:
    """All that is not computed, with the additions for this version of vLLM."""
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


def has_any(command: Command, flags: Mapping[str, str]) -> bool:
    """Whether one of the flags has its value, or any value for "*"."""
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
    bounded = max(value, -math.inf if formula.min is None else formula.min)
    bounded = min(bounded, math.inf if formula.max is None else formula.max)
    if bounded != value and (formula.captured or (bounded - start) * (value - start) <= 0):
        return None  # a bound must not turn the change round, nor overrule the message
    return bounded if bounded > 0 or formula.min is not None else None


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
    if has_any(command, formula.former_default_with):
        changes = changes[:-1]
    versions = [since for since in changes if within(command.version, since, None)]
    return formula.default_since[max(versions)] if versions else formula.default


def _number(text: str | None) -> float | None:
    with suppress(ValueError):
        if math.isfinite(number := float(text or "")):
            return number
    return None
