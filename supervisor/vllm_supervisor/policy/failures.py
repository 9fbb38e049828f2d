"""The sections of a policy that say what can go wrong, and what helps."""

from collections.abc import Collection, Sequence
from enum import StrEnum
from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from vllm_supervisor.model.launch import Change
from vllm_supervisor.model.states import Stage
from vllm_supervisor.policy.values import (
    Argument,
    Count,
    Flag,
    FlagValue,
    Id,
    OneOrMore,
    Regex,
    Section,
    Setting,
    SignalName,
    Size,
    Variable,
    VllmVersion,
)


class Restart(StrEnum):
    """Says when a restart without any change is worth the time that it takes."""

    FIRST = "first"
    ONCE = "once"
    WHILE_SERVING = "while-serving"
    LAST = "last"
    IF_IT_SERVED = "if-it-served"
    NEVER = "never"


class Symptom(Section):
    """What shows a cause. Its other keys override the cause's keys of the same names."""

    cause: Id
    restart: Restart | None = None
    outside: bool | None = None
    ladder: OneOrMore[Id] | None = None
    advice: str | None = None
    advice_with: dict[Flag, str] = {}

    @property
    def is_specific(self) -> bool:
        return (self.restart, self.outside, self.ladder, self.advice) != (None,) * 4


class Signature(Symptom):
    """A message that shows a failure, and its cause."""

    match: OneOrMore[Regex]
    after: Regex | None = None
    yields_to: OneOrMore[Id] = ()
    echo: bool = False
    companion: bool = False
    second_hand: bool = False
    circumstantial: bool = False
    lasting: bool = False
    per_request: bool = False

    @field_validator("match")
    @classmethod
    def _has_a_pattern(cls, patterns: tuple[Regex, ...]) -> tuple[Regex, ...]:
        if not patterns:
            raise ValueError("give at least one pattern")
        return patterns


class ExceptionRule(Symptom):
    """Names the cause of a failure that no signature fits, by the exception that ended it."""

    match: OneOrMore[Regex] = ()
    raised_in: OneOrMore[Regex] = ()
    stages: OneOrMore[Stage] = tuple(Stage)
    after: Regex | None = None

    @model_validator(mode="after")
    def _has_a_pattern(self) -> Self:
        if not self.match and not self.raised_in:
            raise ValueError("give match, raised_in or both")
        return self

    def is_raised_in(self, frames: Sequence[str]) -> bool:
        places = (pattern.matches(frame) for pattern in self.raised_in for frame in frames)
        return not self.raised_in or any(places)


class Cause(Section):
    summary: str
    restart: Restart = Restart.FIRST
    outside: bool = False
    ladder: OneOrMore[Id] = ()
    ladder_while: dict[Stage, OneOrMore[Id]] = {}
    last_resort: bool = True
    flags_at_fault: bool = False
    second_hand: bool = False
    after_oom_kill: Id | None = None
    with_requests: Id | None = None
    while_waiting: Id | None = None
    with_one_rank: Id | None = None
    signals: OneOrMore[SignalName] = ()
    advice: str | None = None
    advice_with: dict[Flag, str] = {}

    def ladder_at(self, stage: Stage) -> tuple[str, ...]:
        return self.ladder_while.get(stage, self.ladder)

    def restart_helps(self, stage: Stage) -> bool:
        """Whether a first failure gets a plain restart."""
        while_serving = self.restart is Restart.WHILE_SERVING and stage is Stage.SERVING
        return self.restart in (Restart.FIRST, Restart.ONCE) or while_serving

    def advice_for(self, flags: Collection[str]) -> tuple[str, ...]:
        """Return the advice for a launch with these flags."""
        fitting = (text for flag, text in self.advice_with.items() if flag in flags)
        return tuple(dict.fromkeys(filter(None, [self.advice, *fitting])))

    def refined_by(self, symptom: Symptom) -> "Cause":
        update: dict[str, object] = {
            "restart": symptom.restart or self.restart,
            "outside": self.outside if symptom.outside is None else symptom.outside,
        }
        if symptom.advice or symptom.advice_with:
            update |= {"advice": symptom.advice or self.advice, "advice_with": symptom.advice_with}
        if symptom.ladder is not None:
            update |= {"ladder": symptom.ladder, "ladder_while": {}}
        return self.model_copy(update=update)


class FailedResponses(Section):
    """When the errors that clients got, at the end of a saved log, are the server's failure."""

    cause: Id
    in_a_row: Count
    after_service: Count


class Share(Section):
    """One of a message's numbers as a share of another, such as free memory of all memory."""

    part: str
    whole: str
    less: float = 0


class Formula(Section):
    """Computes a new value for a setting, from its present one or from the error message."""

    captured: str | None = None
    multiply: Annotated[float, Field(gt=0)] = 1
    add: float = 0
    step_down: OneOrMore[float] = ()
    replace: dict[Argument, Argument] = {}
    must_divide: bool = False
    default: float | None = None
    default_since: dict[VllmVersion, float] = {}
    former_default_with: dict[Flag, FlagValue] = {}
    min: float | None = None
    max: float | None = None
    max_share: Share | None = None

    @model_validator(mode="after")
    def _has_one_way(self) -> Self:
        arithmetic = self.captured or self.multiply != 1 or self.add
        if sum(map(bool, (arithmetic, self.step_down, self.replace))) != 1:
            raise ValueError("give step_down, or replace, or any of captured, multiply and add")
        if not arithmetic and (self.min, self.max) != (None, None):
            raise ValueError("min and max go with captured, multiply or add")
        if self.must_divide and min(self.step_down, default=0) <= 0:
            raise ValueError("must_divide needs step_down, with values above zero")
        if "" in self.replace:
            raise ValueError("the text to replace is empty")
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError("min is above max")
        return self


class ContainerChange(Section):
    shm_size: Size | None = None
    ipc: Literal["host"] | None = None
    image: Literal["last-served"] | None = None

    @property
    def settings(self) -> dict[str, str]:
        given = {name: value for name, value in self if value is not None}
        return {name: f"{v:.0f}" if isinstance(v, float) else v for name, v in given.items()}


class Addition(Section):
    """A part of a remedy that older versions of vLLM would refuse."""

    flags: dict[Flag, FlagValue] = {}
    env: dict[Variable, Argument] = {}
    remove_env: OneOrMore[Variable] = ()


class Remedy(Section):
    summary: str
    flags: dict[Flag, FlagValue] = {}
    remove_flags: OneOrMore[Flag] = ()
    env: dict[Variable, Argument] = {}
    remove_env: OneOrMore[Variable] = ()
    compute: dict[Setting, Formula] = {}
    container: ContainerChange = ContainerChange()
    also_since: dict[VllmVersion, Addition] = {}
    tries: Count = 1
    since: VllmVersion | None = None
    before: VllmVersion | None = None
    min_ranks: Count = 1
    unless_flags: dict[Flag, FlagValue] = {}
    only_models: Regex | None = None
    needs_allow: bool = False

    @property
    def fixed_change(self) -> Change:
        container = self.container.settings
        return Change(self.flags, self.remove_flags, self.env, self.remove_env, container)

    @property
    def settings(self) -> tuple[str, ...]:
        """The names of all settings that the remedy changes."""
        additions = self.also_since.values()
        added = (name for each in additions for name in (*each.flags, *each.env, *each.remove_env))
        return (*self.fixed_change.settings(), *self.compute, *added)

    @model_validator(mode="after")
    def _changes_something(self) -> Self:
        if not self.settings:
            raise ValueError(
                "a remedy needs flags, remove_flags, env, remove_env, compute or container"
            )
        if self.tries > 1 and not self.compute:
            raise ValueError("`tries` needs `compute`: a fixed change is the same each time")
        return self
