"""Define a whole policy. docs/policy.md explains every key; the defaults are in policies/.

A key that is added to format 1 needs a default here too, for policies that extend nothing.
"""

import re
from collections.abc import Callable
from functools import cached_property
from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from vllm_supervisor.model.states import HookEvent, Stage
from vllm_supervisor.policy.failures import (
    Cause,
    ExceptionRule,
    FailedResponses,
    Remedy,
    Signature,
    Symptom,
)
from vllm_supervisor.policy.grammar import (
    CommandLineGrammar,
    FlagMatch,
    Frames,
    Http,
    Logs,
    Metrics,
    Patterns,
    Processes,
)
from vllm_supervisor.policy.maintenance import Maintenance
from vllm_supervisor.policy.values import (
    MOST,
    Argument,
    Count,
    Duration,
    Id,
    Interval,
    OneOrMore,
    PatternSet,
    Rate,
    Section,
    Size,
    Variable,
    Words,
)

# A hook first runs in an incident, which is too late to learn that it cannot start.
_NOT_A_PROGRAM = {
    r"\w+=": "it begins with a variable; put that under `env`",
    r"[~$]": "no shell expands the program's name; write its whole path",
    r"[^/\s]+\s|.*\s-": "the program and its arguments are one word; separate them",
}

Fraction = Annotated[float, Field(ge=0, le=1)]
Factor = Annotated[float, Field(ge=1, le=100)]


class Hook(Section):
    events: OneOrMore[HookEvent]
    command: Words
    env: dict[Variable, Argument] = {}
    causes: OneOrMore[Id] = ()  # all, if there are none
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


class Probes(Section):
    interval: Interval
    timeout: Interval
    canary_after: Interval
    check_every: Interval = 20
    idle_canary_every: Interval = 30
    keep_alive: Interval = 5.5
    canary_timeout: Interval
    canary_timeout_without_metrics: Interval
    hold_silence: Interval
    longest_wait: Interval = 900
    stacks_after: Duration
    gpu_interval: Interval
    longest_gap: Interval

    @property
    def tick(self) -> float:
        """The seconds between two looks at a target."""
        return min(0.5, self.interval / 2)


class Work(Section):
    compiler_cpu: Annotated[float, Field(gt=0)]
    read_rate: Rate
    write_rate: Rate
    memory_growth: Rate


class Answers(Section):
    confirm_with: Count = 3
    least_margin: Annotated[float, Field(gt=0)] = 2
    tolerance: Annotated[float, Field(gt=0)] = 5
    least_distance: Annotated[float, Field(gt=0)] = 0.1
    drift: Annotated[float, Field(gt=0)] = 0.5
    failing_share: Fraction = 0.9


class Speed(Section):
    period: Interval = 15
    slower_by: Factor = 5
    least_delay: Duration = 0.05
    least_drafts: Count = 200
    crawl_step: Interval = 15
    crawl_prefill: Count = 256
    crawl_share: Fraction = 0.05


class Steps(Section):
    margin: Factor = 3
    attention_doubles_at: Count = 16384
    encoder_cost: Factor = 4
    unbounded: dict[Id, FlagMatch] = {}


class Conditions(Section):
    """Conditions that must all hold. Each `_for` is the least time for which a fact is true."""

    state: OneOrMore[Stage] = tuple(Stage)
    phase: OneOrMore[Id] = ()
    shm_warnings: Count | None = None
    unanswered_for: Interval | None = None
    unexplained_for: Interval | None = None
    same_step_for: Interval | None = None
    error_for: Interval | None = None
    rank_stopped_for: Interval | None = None
    rank_gone_for: Interval | None = None
    rank_raised_for: Interval | None = None
    rank_apart_for: Interval | None = None
    rank_behind_for: Interval | None = None
    engine_stopped_for: Interval | None = None
    engine_gone_for: Interval | None = None
    frontend_stopped_for: Interval | None = None
    frontend_gone_for: Interval | None = None
    frontend_silent_for: Interval | None = None
    canary_failing_for: Interval | None = None
    cache_refilling_for: Interval | None = None
    wrong_output_for: Interval | None = None
    crawling_for: Interval | None = None
    slow_for: Interval | None = None
    request_stuck_for: Interval | None = None
    no_canary_for: Interval | None = None

    @cached_property
    def limits(self) -> dict[str, float]:
        return {name: limit for name, limit in self if name.endswith("_for") and limit}


class When(Conditions):
    @model_validator(mode="after")
    def _needs_a_symptom(self) -> Self:
        if not self.limits and not self.shm_warnings:
            raise ValueError("this would match a healthy server; add a fact like unexplained_for")
        return self


class Without(Section):
    stacks: Duration = 0
    metrics: Duration = 0
    processes: Duration = 0
    peers: Duration = 0
    one_node: Duration = 0


class Rule(Section):
    when: Conditions
    without: Without = Without()


class Doubt(Rule):
    when: When


class Hang(Doubt):
    cause: Id | None = None  # the rule's own id if absent
    early: bool = False  # it only ever leads to a plain restart
    unless_changed: dict[Id, Interval] = {}


class WarningRule(Doubt):
    summary: str


class Guess(Rule):
    cause: Id | None = None


class SlowFlag(FlagMatch):
    least: Interval


class Patience(Section):
    shortest: Duration
    factor: Factor
    longest: Duration
    forget_after: Duration
    flags: dict[Id, SlowFlag] = {}


class Budget(Section):
    restarts: Annotated[int, Field(ge=0, le=MOST)]
    window: Interval
    failed_starts: Count


class Backoff(Section):
    first: Duration
    factor: Factor
    longest: Duration
    jitter: Fraction


class Outside(Section):
    retry_after: Interval = 20
    remedy_after: Duration = 120


class Recovery(Section):
    fallback: bool
    budget: Budget
    backoff: Backoff
    recurrence: Duration
    probation: Duration
    loan: Interval = 86400
    retry_after: Interval
    outside: Outside = Outside()
    last_resort: OneOrMore[Id]


class DeadlyRequest(Section):
    summary: str = "A client's request may be what crashes the server"
    crashes: Annotated[int, Field(ge=2, le=20)] = 2
    within: Duration = 30
    forget_after: Interval = 3600
    everyday_settings: OneOrMore[Id] = ()


class Notifications(Section):
    steady_for: Duration = 120
    remind_every: Interval = 1800
    heartbeat_every: Interval = 60


class Breaker(Section):
    targets: Annotated[int, Field(ge=2, le=MOST)]
    share: Fraction
    window: Interval
    turn: Interval


class Stop(Section):
    evidence_timeout: Interval
    unready_for: Duration
    drain: Duration
    grace: Duration
    failed_grace: Duration
    kill_timeout: Interval
    release_timeout: Duration
    operator_grace: Interval


class Retention(Section):
    incidents: Count
    bytes: Size


def exception_id(name: str) -> str:
    """Return an id for a rule in `exceptions` that no signature can have."""
    return f"exception:{name}"


class Policy(Section):
    version: Literal["1"]
    allow: OneOrMore[Id] = ()
    probes: Probes
    work: Work
    answers: Answers = Answers()
    speed: Speed = Speed()
    steps: Steps = Steps()
    warnings: dict[Id, WarningRule] = {}
    doubts: dict[Id, Doubt]
    hangs: dict[Id, Hang]
    guesses: dict[Id, Guess]
    patience: Patience
    recovery: Recovery
    maintenance: Maintenance | None = None
    deadly_request: DeadlyRequest = DeadlyRequest()
    notifications: Notifications = Notifications()
    breaker: Breaker
    stop: Stop
    retention: Retention
    hooks: dict[Id, Hook] = {}
    signatures: dict[Id, Signature]
    exceptions: dict[Id, ExceptionRule] = {}
    failed_responses: FailedResponses | None = None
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
        entries = [
            ((meaning, name), pattern)
            for meaning, patterns in (*self.logs, ("phase", self.phases))
            for name, pattern in patterns.items()
        ]
        entries += [
            (("signature", name), pattern)
            for name, signature in self.signatures.items()
            for pattern in signature.match
        ]
        entries += [
            (("context", n), rule.after) for n, rule in self.exceptions.items() if rule.after
        ]
        return PatternSet(entries)

    @cached_property
    def line_kinds(self) -> Callable[[str], frozenset[str]]:
        """The meanings of a line, without their ids and groups."""
        return self.line_meanings.summarizer(lambda labels: frozenset(kind for kind, _ in labels))

    @cached_property
    def active_hangs(self) -> dict[str, Hang]:
        """The hang rules, less those that would get ahead of one that the user has changed."""

        def is_unchanged(name: str, seconds: float) -> bool:
            if (rule := self.hangs.get(name)) is None or rule.cause not in (None, name):
                return False
            return all(limit <= seconds for limit in rule.when.limits.values())

        return {
            name: rule
            for name, rule in self.hangs.items()
            if all(is_unchanged(*other) for other in rule.unless_changed.items())
        }

    def hooks_for(self, event: HookEvent, cause: str | None) -> tuple[str, ...]:
        hooks = ((name, hook) for name, hook in self.hooks.items() if event in hook.events)
        return tuple(name for name, hook in hooks if not hook.causes or cause in hook.causes)

    def is_second_hand(self, signature: Signature) -> bool:
        """Tell whether the message comes from a process other than the one that failed."""
        return signature.echo or signature.second_hand or self.causes[signature.cause].second_hand

    @cached_property
    def symptoms(self) -> dict[str, Symptom]:
        """The signatures and the rules for exceptions, by the ids that a diagnosis gives them."""
        rules = {exception_id(name): rule for name, rule in self.exceptions.items()}
        return {**rules, **self.signatures}

    def treatment(self, cause: str, symptom: str | None) -> Cause:
        """Return a cause, with the overrides of the signature or exception that showed it."""
        entry = self.symptoms.get(symptom or "")
        general = self.causes[cause]
        return general.refined_by(entry) if entry else general
