"""The user's own commands, to run at the turning points of an incident."""

import re
from typing import Annotated, Self

from pydantic import BeforeValidator, field_validator, model_validator

from vllm_supervisor.model.states import HookEvent
from vllm_supervisor.policy.values import (
    Argument,
    Ids,
    Interval,
    Section,
    Variable,
    Words,
    one_or_more,
)

# A hook first runs in an incident, which is too late to learn that it cannot start.
_NOT_A_PROGRAM = {
    r"\w+=": "it begins with a variable; put that under `env`",
    r"[~$]": "no shell expands the program's name; write its whole path",
    r"[^/\s]+\s|.*\s-": "the program and its arguments are one word; separate them",
}


class Hook(Section):
    events: Annotated[tuple[HookEvent, ...], BeforeValidator(one_or_more)]
    command: Words
    env: dict[Variable, Argument] = {}
    causes: Ids = ()  # all, if there are none
    timeout: Interval = 30

    @field_validator("command")
    @classmethod
    def _begins_with_a_program(cls, words: tuple[str, ...]) -> tuple[str, ...]:
        for pattern, problem in _NOT_A_PROGRAM.items():
            if words and re.match(pattern, words[0]):
                raise ValueError(problem)
        return words

    @model_validator(mode="after")
    def _does_something(self) -> Self:
        if not self.events or not any(self.command[:1]):
            raise ValueError("give a command and at least one event; `null` removes a hook")
        return self
