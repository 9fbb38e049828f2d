"""A whole policy. docs/policy.md explains every key; the default values live in policies/."""

from enum import StrEnum
from functools import cached_property
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from vllm_supervisor.model.launch import Change
from vllm_supervisor.model.states import Stage
from vllm_supervisor.policy.grammar import (
    CommandLineGrammar,
    Frames,
    Http,
    Logs,
    Metrics,
    Patterns,
    Processes,
)
from vllm_supervisor.policy.values import (
    Argument,
    Count,
    Duration,
    Flag,
    Id,
    Interval,
    PatternSet,
    Rate,
    Regex,
    Section,
    Variable,
    VllmVersion,
    one_or_more,
)

Ids = Annotated[tuple[Id, ...], BeforeValidator(one_or_more)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Factor = Annotated[float, Field(ge=1, le=100)]


class Probes(Section):
    interval: Interval
    timeout: Interval
    canary_after: Interval
    canary_timeout: Interval
    canary_timeout_without_metrics: Interval
    hold_silence: Interval
    stacks_after: Duration
    gpu_interval: Interval
    longest_gap: Interval


class Work(Section):
    compiler_cpu: Annotated[float, Field(gt=0)]
    read_rate: Rate
    write_rate: Rate
    memory_growth: Rate


class When(Section):
    """Conditions that must all hold. Each `_for` is the least time for which a fact is true."""

    state: Annotated[tuple[Stage, ...], BeforeValidator(one_or_more)] = tuple(Stage)
    phase: Ids = ()
    shm_warnings: Count | None = None
    unanswered_for: Interval | None = None
    unexplained_for: Interval | None = None
    error_for: Interval | None = None
    rank_stopped_for: Interval | None = None
    rank_gone_for: Interval | None = None
    rank_raised_for: Interval | None = None
    rank_apart_for: Interval | None = None
    engine_stopped_for: Interval | None = None
    engine_gone_for: Interval | None = None
    frontend_stopped_for: Interval | None = None
    frontend_gone_for: Interval | None = None
    frontend_silent_for: Interval | None = None

    @cached_property
    def limits(self) -> dict[str, float]:
        values = {name: getattr(self, name) for name in type(self).model_fields}
        return {name: limit for name, limit in values.items() if name.endswith("_for") and limit}

    @model_validator(mode="after")
    def _needs_a_symptom(self) -> Self:
        if not self.limits and not self.shm_warnings:
            raise ValueError("this would match a healthy server; add a fact like unexplained_for")
        return self


class Without(Section):
    stacks: Duration = 0
    metrics: Duration = 0


class Doubt(Section):
    when: When
    without: Without = Without()


class Hang(Doubt):
    cause: Id | None = None  # the rule's own id if absent


class Patience(Section):
    shortest: Duration
    factor: Factor
    longest: Duration
    forget_after: Duration


class Budget(Section):
    restarts: Annotated[int, Field(ge=0)]
    window: Interval
    failed_starts: Count


class Backoff(Section):
    first: Duration
    factor: Factor
    longest: Duration
    jitter: Fraction


class Recovery(Section):
    fallback: bool
    budget: Budget
    backoff: Backoff
    recurrence: Duration
    probation: Duration
    retry_after: Interval


class Stop(Section):
    evidence_timeout: Interval
    grace: Duration
    failed_grace: Duration
    kill_timeout: Interval
    release_timeout: Duration


class Restart(StrEnum):
    """When an unchanged restart is worth its minutes."""

    FIRST = "first"
    ONCE = "once"
    WHILE_SERVING = "while-serving"
    LAST = "last"
    NEVER = "never"


class Signature(Section):
    match: Regex
    cause: Id
    yields_to: Ids = ()
    echo: bool = False
    companion: bool = False
    # In place of the cause's own.
    restart: Restart | None = None
    ladder: Ids | None = None
    advice: str | None = None

    @property
    def is_specific(self) -> bool:
        return (self.restart, self.ladder, self.advice) != (None, None, None)


class Cause(Section):
    summary: str
    restart: Restart = Restart.FIRST
    ladder: Ids = ()
    ladder_while: dict[Stage, Ids] = {}
    flags_at_fault: bool = False
    advice: str | None = None


class Remedy(Section):
    summary: str
    flags: dict[Flag, Argument] = {}
    remove_flags: Annotated[tuple[Flag, ...], BeforeValidator(one_or_more)] = ()
    env: dict[Variable, Argument] = {}
    remove_env: Annotated[tuple[Variable, ...], BeforeValidator(one_or_more)] = ()
    since: VllmVersion | None = None
    before: VllmVersion | None = None
    min_ranks: Count = 1
    unless_flags: dict[Flag, Argument] = {}
    only_models: Regex | None = None
    needs_allow: bool = False

    @property
    def change(self) -> Change:
        return Change(self.flags, self.remove_flags, self.env, self.remove_env)

    @model_validator(mode="after")
    def _changes_something(self) -> Self:
        if not self.change.settings():
            raise ValueError("a remedy needs flags, remove_flags, env or remove_env")
        return self


class Policy(Section):
    version: Literal["1"]
    allow: Ids = ()
    probes: Probes
    work: Work
    doubts: dict[Id, Doubt]
    hangs: dict[Id, Hang]
    patience: Patience
    recovery: Recovery
    stop: Stop
    signatures: dict[Id, Signature]
    causes: dict[Id, Cause]
    remedies: dict[Id, Remedy]
    phases: Patterns
    logs: Logs
    frames: Frames
    processes: Processes
    metrics: Metrics
    http: Http
    command_line: CommandLineGrammar

    @cached_property
    def line_meanings(self) -> PatternSet[tuple[str, str]]:
        """Every pattern for log lines, labelled (meaning, id)."""
        groups = {meaning: getattr(self.logs, meaning) for meaning in Logs.model_fields}
        groups["phase"] = self.phases
        groups["signature"] = {name: entry.match for name, entry in self.signatures.items()}
        return PatternSet(
            ((meaning, name), pattern)
            for meaning, patterns in groups.items()
            for name, pattern in patterns.items()
        )
