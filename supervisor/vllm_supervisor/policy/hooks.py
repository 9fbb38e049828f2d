"""The user's own commands, to run at the turning points of an incident."""

from typing import Annotated, Self

from pydantic import BeforeValidator, model_validator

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


class Hook(Section):
    events: Annotated[tuple[HookEvent, ...], BeforeValidator(one_or_more)]
    command: Words
    env: dict[Variable, Argument] = {}
    causes: Ids = ()  # all, if there are none
    timeout: Interval = 30

    @model_validator(mode="after")
    def _does_something(self) -> Self:
        if not self.events or not any(self.command[:1]):
            raise ValueError("give a command and at least one event; `null` removes a hook")
        return self
