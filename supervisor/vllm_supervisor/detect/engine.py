"""Track one engine: its pending work, its last progress, and what might explain a stall."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import IntEnum

from vllm_supervisor.detect.answers import EngineAnswers, Streak, extend
from vllm_supervisor.detect.pace import Pace
from vllm_supervisor.detect.stacks import Activity, Positions, RanksApart
from vllm_supervisor.detect.steps import StepTimes
from vllm_supervisor.model.diagnosis import Quote
from vllm_supervisor.model.observations import OVERLOADED, CanaryReturned, EngineMetrics, Reply
from vllm_supervisor.model.states import Stage, waits_for
from vllm_supervisor.vllm.lines import Source

REPEATS_NEEDED = 3  # samples that must agree; fewer could be chance
MAX_ERRORS = 64
MAX_STACKS = 4096
_NEW_PEAK = 1.1  # the factor by which cache use must pass its last peak; less may be the same peak
_LONGEST_REQUEST = 1800  # seconds for which a server that has lost a thread may still make tokens
COUNTER_LAG = 1.0  # tokens reach the API server's counters a moment after they were made


class Trust(IntEnum):
    """How sure it is that an error line is the server's own, and not text from a client."""

    UNTRUSTED = 0  # it may be a client's text, so nothing is decided by it
    PLAUSIBLE = 1  # it may name a failure that other evidence shows
    TRUSTED = 2  # no client can have written it, so it may also hasten a verdict


@dataclass(slots=True)
class ErrorLine:
    """A line that would explain a failure, should one follow."""

    at: float
    quote: Quote
    source: Source | None
    order: int  # its position among all lines, including those of companion logs
    trust: Trust
    signature: str | None = None
    raised: bool = False  # a worker reports that its step failed
    final: bool = False  # it says that the server is lost, but not why
    uncaught: bool = False  # no logger printed it
    about: Mapping[str, str] = field(default_factory=dict)  # the pattern's named groups
    phase_count: int = 0  # start-up phases entered before it
    node: int = 0
    lasting: bool = False  # only an answer to a later request shows that the server got over it
    frames: tuple[str, ...] = ()  # an exception's innermost ones, as FILE:FUNCTION
    kind: int = field(init=False)  # stored, as a flood of errors compares it all the time

    def __post_init__(self) -> None:
        self.kind = hash((self.signature, self.raised, self.final, self.trust))

    @property
    def alarming(self) -> bool:
        """Whether it is a known fatal error or a worker's failed step, and not a client's text."""
        return bool(self.signature or self.raised) and self.trust > Trust.UNTRUSTED


@dataclass
class Stall:
    """What has been seen since the engine last advanced."""

    explained_at: float | None = None
    explanation: str | None = None
    is_outside: bool = False  # the explanation is a wait for something outside the server
    cache_fell: tuple[float, float] | None = None  # when KV cache use first fell, and from where
    cache_falls: int = 0
    cache_is_falling: bool = False
    longest_unexplained: float = 0
    announced_after: float = 0  # how long it had lasted when its explanation was last reported
    stacks_seen: dict[int, set[int]] = field(default_factory=dict)
    last_position: Positions = field(default_factory=dict)
    is_in_step: bool = False  # in the last sample of stacks
    moved_at: float = 0  # when stacks last showed it idle, or past a wait
    apart: RanksApart | None = None
    ranks_read: int = 0  # in the last sample of stacks
    apart_at: list[float] = field(default_factory=list)  # the times of matching samples in a row
    shm_warnings: dict[Source | None, list[tuple[float, Quote]]] = field(default_factory=dict)

    @property
    def confirmed_apart(self) -> RanksApart | None:
        return self.apart if len(self.apart_at) >= REPEATS_NEEDED else None


@dataclass
class EngineState:
    """The progress of one engine. It advances when it makes tokens or fills more KV cache."""

    index: int
    advanced_at: float
    stall: Stall = field(default_factory=Stall)
    errors: list[ErrorLine] = field(default_factory=list)  # to forget some, assign a new list
    # For each kind, the list that had no room for it, so that a flood need not count again.
    _full: dict[int, list[ErrorLine]] = field(default_factory=dict, compare=False, repr=False)
    worked_at: float | None = None  # the last real advance; `restart_clocks` does not move it
    worked_after: float = -math.inf  # it has surely done some work since then
    first_token_at: float | None = None
    last_token_at: float | None = None  # counts only tokens that came while we were watching
    metrics: EngineMetrics | None = None  # the last known
    metrics_at: float = 0
    metrics_fresh: bool = False  # the latest scrape had them
    busy_since: float | None = None  # since when requests have been running or waiting
    canary_sent_at: float | None = None  # while one is in flight
    _wait_began_at: float | None = None  # earlier than that, if a client was waiting already
    canary_returned_at: float | None = None
    canary_reply: Reply | None = None
    asked_at: float | None = None  # when the oldest unanswered canary was sent
    failing: Streak | None = None  # of canaries; a request can fail after making its tokens
    refused: Streak | None = None  # of canaries that the server would not take
    refusals: int = 0  # the requests of the last canary that it turned away
    answers: EngineAnswers = field(default_factory=EngineAnswers)
    pace: Pace = field(default_factory=Pace)
    step_times: StepTimes = field(default_factory=StepTimes)
    # The longest unexplained stall that ended by itself, until the controller takes note.
    cleared: dict[Stage, float] = field(default_factory=dict)

    @property
    def stage(self) -> Stage:
        """The engine's stage, given that HTTP is up."""
        return Stage.WARMING if self.first_token_at is None else Stage.SERVING

    @property
    def requests(self) -> int | None:
        """The number of running and waiting requests, or None if it is not known."""
        return int(self.metrics.requests) if self.metrics and self.metrics_fresh else None

    @property
    def pending_since(self) -> float | None:
        """Since when requests or canaries have waited without progress. None if none wait."""
        times = [since for since in (self.asked_at, self.busy_since) if since is not None]
        return max(min(times), self.advanced_at) if times else None

    def restart_clocks(self, at: float) -> None:
        """Start timing afresh, as after a period in which no advance could be expected or seen."""
        self.advanced_at, self.stall = at, Stall()
        self.asked_at = self.canary_sent_at

    def advance(self, at: float, not_before: float, *, token: bool) -> None:
        """Record that the engine did useful work at some moment between `not_before` and `at`."""
        if self.stall.longest_unexplained:
            longest = max(self.stall.longest_unexplained, self.cleared.get(self.stage, 0))
            self.cleared[self.stage] = longest
            self.step_times.note_wait(self.stall.longest_unexplained)
        self.restart_clocks(at)
        self.worked_at, self.worked_after = at, max(self.worked_after, not_before)
        self.errors = [e for e in self.errors if e.at > not_before - _LONGEST_REQUEST * e.lasting]
        if token:
            self.last_token_at = at
            if self.first_token_at is None:
                self.first_token_at = at

    def explain(self, at: float, explanation: str, *, is_outside: bool = False) -> None:
        """Record a harmless reason for the present stall, such as compilation."""
        self.stall.explained_at, self.stall.explanation = at, explanation
        self.stall.is_outside = is_outside
        self.stall.shm_warnings.clear()
        self.pace.note_explanation(at, explanation)

    def note_error(self, error: ErrorLine) -> bool:
        """Keep an error, and return whether there was room for it."""
        if self._full.get(error.kind) is self.errors:
            return False
        # Plain exceptions are common, and must not crowd out the rarer kinds.
        if has_room := [other.kind for other in self.errors].count(error.kind) < MAX_ERRORS:
            self.errors.append(error)
        else:
            self._full = {kind: full for kind, full in self._full.items() if full is self.errors}
            self._full[error.kind] = self.errors
        return has_room

    def note_metrics(self, at: float, metrics: EngineMetrics | None) -> None:
        self.metrics_fresh = metrics is not None
        if metrics is None:
            return
        if (before := self.metrics) is None:
            if metrics.tokens and self.first_token_at is None:  # it served at some unknown time
                self.first_token_at = at
        elif metrics.tokens > before.tokens:
            self.advance(at, self.metrics_at - COUNTER_LAG, token=True)
            self.step_times.note_steps(metrics.steps - before.steps)
        else:
            self._note_cache(at, before.cache_usage, metrics.cache_usage)
        self.metrics, self.metrics_at = metrics, at
        if not metrics.requests:
            self.busy_since = None
        elif self.busy_since is None:
            self.busy_since = at

    def _note_cache(self, at: float, before: float, after: float) -> None:
        """Count growing KV cache use as an advance, since it is the only sign of a long prefill.

        Regrowth to an earlier peak does not count. Use falls when a request is aborted or
        preempted, and either can repeat for ever.
        """
        stall = self.stall
        if after < before:
            stall.cache_fell = stall.cache_fell or (at, before)
            stall.cache_falls += not stall.cache_is_falling
            stall.cache_is_falling = True
        elif after > before and stall.cache_fell and after <= _NEW_PEAK * stall.cache_fell[1]:
            stall.cache_is_falling = False
            self.explain(at, "the KV cache is filling again")
        elif after > before:
            self.advance(at, self.metrics_at - COUNTER_LAG, token=False)

    def canary_sent(self, at: float, wait_began_at: float) -> None:
        self.canary_sent_at, self._wait_began_at = at, wait_began_at
        if self.asked_at is None:
            self.asked_at = wait_began_at

    def canary_returned(
        self, at: float, canary: CanaryReturned, *, surely_this_engine: bool
    ) -> None:
        reply, sent_at, self.canary_sent_at = canary.reply, self.canary_sent_at, None
        self.canary_returned_at, self.canary_reply = at, reply
        self.failing = extend(self.failing, at, canary.detail) if reply is Reply.FAILED else None
        is_refused = reply is Reply.UNAVAILABLE and canary.status not in OVERLOADED
        self.refused = extend(self.refused, at, canary.detail) if is_refused else None
        self.refusals = canary.refusals if is_refused and not canary.has_worked else 0
        if reply is Reply.ANSWERED and surely_this_engine:
            self.advance(at, at if sent_at is None else sent_at, token=True)
            # Older requests can finish without a thread that has died, but a new one cannot.
            self.errors = [error for error in self.errors if error.at > (sent_at or at)]
        if reply is Reply.ANSWERED and sent_at is not None and at > sent_at:
            self.pace.best_rate = max(self.pace.best_rate, 1 / (at - sent_at))
            self.step_times.note_answer(at - sent_at, canary.tokens)
        # A queue may have filled up behind a hang, so a refusal leaves earlier canaries pending.
        has_earlier = self.asked_at not in (sent_at, self._wait_began_at)
        still_pending = reply is Reply.UNAVAILABLE and self.metrics_fresh and has_earlier
        if reply not in (Reply.UNANSWERED, Reply.FAILED) and not still_pending:
            self.asked_at = None

    def note_positions(self, at: float, positions: Positions, *, uncounted: bool) -> None:
        """Look in a sample of stacks for an explanation of the stall, and for signs of a step.

        `uncounted` says that the engine may be serving clients without our seeing its tokens.
        """
        stall = self.stall
        # A request may be held up before it reaches the engine, as behind a video being decoded.
        stall.is_in_step = any(
            member.engine == self.index and position.activity is not Activity.IDLE
            for member, position in positions.items()
        )
        before, stall.last_position = stall.last_position, positions
        for member, position in positions.items():
            last = before.get(member)
            has_stepped = last and last.waits and last.key != position.key  # in a hang no wait ends
            if has_stepped or not stall.is_in_step:
                stall.moved_at = at
            if has_stepped and uncounted:
                self.explain(at, f"{member.label} keeps stepping")
            seen = stall.stacks_seen.setdefault(member.pid, {position.key})
            if position.key not in seen and len(seen) < MAX_STACKS:
                seen.add(position.key)
                if position.activity is not Activity.IDLE:
                    self.explain(at, f"{member.label} has moved on to {position.place}")
        # The lock that one rank waits for may be held by another of ours that is stuck.
        one_may_be_stuck = any(
            member.is_rank and position.activity is Activity.ELSEWHERE
            for member, position in positions.items()
        )
        for member, position in positions.items():
            if position.activity is Activity.WORK:
                self.explain(at, f"{member.label} is at work ({position.place})")
            elif position.activity is Activity.OUTSIDE and not one_may_be_stuck:
                self.explain(at, f"{member.label} {waits_for(position.place)}", is_outside=True)

    def note_ranks_apart(self, at: float, apart: RanksApart | None, ranks_read: int) -> None:
        stall = self.stall
        has_missed_one, stall.ranks_read = ranks_read < stall.ranks_read, ranks_read
        if has_missed_one and not apart:
            return  # one such sample says nothing either way, but a second ends the evidence
        if apart != stall.apart:
            stall.apart_at = []
        stall.apart = apart
        if apart:
            stall.apart_at = [*stall.apart_at[: REPEATS_NEEDED - 1], at]
