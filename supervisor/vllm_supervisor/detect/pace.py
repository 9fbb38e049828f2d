"""Compare an engine's speed with its own past, to tell when it is slow and when it only crawls."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import NamedTuple

from vllm_supervisor.detect.answers import Streak, extend
from vllm_supervisor.model.observations import EngineMetrics
from vllm_supervisor.policy.schema import Speed

_KEPT = 15  # the first periods of each kind; if later ones replaced them, a decline would hide
_TRUSTED = 3  # periods, or latencies in one; fewer could be chance
_FIRST_WAIT = 8  # times `crawl_step`; more was a stall that patience or a wait for peers allowed
_WEIGHTS = 0.02  # a step reads the weights too, which are at least this share of the cache's size


class Period(NamedTuple):
    """An engine's work between two scrapes that are `speed.period` or more apart."""

    tokens_per_step: float
    cache_usage: float
    step_seconds: float

    def scaled_to(self, other: "Period") -> float:
        """Return the longest that a step should take at the other's load, judging by this one.

        A step takes a fixed time, plus some for each token and some for the cache that it reads.
        So it cannot grow by more than the larger of those two has grown.
        """
        tokens = other.tokens_per_step / self.tokens_per_step
        cache = (other.cache_usage + _WEIGHTS) / (self.cache_usage + _WEIGHTS)
        return self.step_seconds * max(1, tokens, cache)


UNKNOWN_LOAD = Period(math.inf, 1, 0)


@dataclass
class Crawl:
    """Steps in a row that each came after a long wait that nothing explained."""

    since: float
    steps: int = 0
    tokens: float = 0

    def counts_from(self, now: float, rule: Speed) -> float:
        """One slow step is enough for a doubt, but the rules for stalls decide on its verdict."""
        return self.since if self.steps > 1 else max(self.since, now - 2 * rule.crawl_step)


@dataclass
class Pace:
    """How fast one engine has been in this launch, and how it compares now."""

    slow: Streak | None = None
    crawl: Crawl | None = None
    latest: Period | None = None
    has_crawled: bool = False  # for several steps, until the controller takes note
    best_rate: float = 0  # tokens a second
    _excused_at: float = 0  # the last step, or the last time that a wait for one had a reason
    _stepped_at: float = -math.inf  # the last step, even one that made no token
    _explained: Streak | None = None  # signs of work that may yet turn out to be a step's own
    _opened: tuple[float, EngineMetrics] | None = None  # the start of the present period
    _peak_cache: float = 0  # in that period
    _was_slow: bool = False  # in the last period
    _past: dict[tuple[int, int], list[Period]] = field(default_factory=dict)  # by load
    _acceptance: list[float] = field(default_factory=list)

    def excuse(self, at: float) -> None:
        """Leave out the time so far, as the server was paused or out of our sight."""
        self._excused_at, self.crawl, self._opened = at, None, None

    def note_explanation(self, at: float, explanation: str) -> None:
        self._explained = extend(self._explained, at, explanation)

    def weigh_explanations(self, at: float, rule: Speed, *, has_stepped: bool) -> None:
        """End a crawl for signs of work, unless they came just before or after a step.

        Every step shows some work, such as a new stack, and that does not explain the wait for it.
        """
        margin = rule.crawl_step / 3
        if (signs := self._explained) and at - signs.first_at > margin:
            if signs.last_at - self._stepped_at > margin:
                self._excused_at, self.crawl = max(self._excused_at, signs.last_at), None
            self._explained = None
        if has_stepped:
            self._stepped_at, self._explained = at, None

    def note_step(
        self, at: float, waited_since: float, tokens: float, rule: Speed, least_wait: float
    ) -> None:
        """Start, continue or end a crawl, now that the engine has worked through `tokens`."""
        since, self._excused_at = max(waited_since, self._excused_at), at
        crawl = self.crawl or Crawl(max(since, at - _FIRST_WAIT * rule.crawl_step))
        crawl.steps, crawl.tokens = crawl.steps + 1, crawl.tokens + tokens
        is_trickle = crawl.tokens < rule.crawl_share * self.best_rate * (at - crawl.since)
        self.crawl = crawl if is_trickle and at - since >= least_wait else None
        self.has_crawled |= bool(self.crawl and crawl.steps > 1)

    def note_metrics(
        self, at: float, now: EngineMetrics, peers: Sequence[Period], rule: Speed
    ) -> None:
        if self._opened is None or now.tokens < self._opened[1].tokens:
            self._opened, self._peak_cache = (at, now), 0
        (began_at, then), earlier = self._opened, self.latest
        self._peak_cache = max(self._peak_cache, now.cache_usage)
        is_over = at - began_at >= rule.period or not self._past  # the first past is needed soon
        if now.latencies - then.latencies < _TRUSTED or at <= began_at or not is_over:
            return
        self.best_rate = max(self.best_rate, (now.latencies - then.latencies) / (at - began_at))
        # A preempted request's wait counts as latency, and says nothing of the engine's speed.
        if now.preemptions == then.preemptions and now.steps > then.steps:
            self.latest = period = _period(then, now, at - began_at, self._peak_cache)
            others = [peer for peer in peers if peer is not earlier]
            problem = self._compare_steps(period, others, rule)
            problem = problem or self._compare_drafts(then, now, rule)
            if problem:
                self.slow = extend(self.slow, at, problem)
            elif not self._was_slow or (self.slow and not self.slow.seconds):
                self.slow = None  # one good period does not end a streak, or it would flap
            self._was_slow = bool(problem)
        self._opened, self._peak_cache = (at, now), now.cache_usage

    def _compare_steps(self, period: Period, peers: list[Period], rule: Speed) -> str | None:
        """Describe the period if it is slow. Otherwise it becomes part of the past."""
        heaviest = Period(*map(max, zip(period, *peers, strict=True)))
        limits = (
            median(each.scaled_to(heaviest) for each in past) * (1 if len(past) >= _TRUSTED else 2)
            for past in self._past.values()
        )
        usual, seconds = min(limits, default=math.inf), period.step_seconds
        if seconds > max(rule.slower_by * usual, usual + rule.least_delay):
            return f"a step takes {seconds:.2f} s, and took at most {usual:.2f} s at such a load"
        load = round(math.log2(period.tokens_per_step)), round(10 * period.cache_usage)
        if len(past := self._past.setdefault(load, [])) < _KEPT:
            past.append(period)
        return None

    def _compare_drafts(self, then: EngineMetrics, now: EngineMetrics, rule: Speed) -> str | None:
        if (drafted := now.drafted - then.drafted) < rule.least_drafts:
            return None
        share, past = (now.accepted - then.accepted) / drafted, self._acceptance
        if len(past) >= _TRUSTED and share * rule.slower_by < (usual := median(past)):
            return f"{share:.0%} of draft tokens are accepted, and {usual:.0%} used to be"
        if len(past) < _KEPT:
            past.append(share)
        return None


def prefilled(then: EngineMetrics, now: EngineMetrics) -> float:
    """Return the tokens by which the cache has grown. Counters show a prompt only at its end."""
    if (growth := now.cache_usage - then.cache_usage) <= 0:
        return 0
    # A new request takes at least one whole block, which may have room for hundreds of tokens.
    newcomers = max((now.running or 0) - (then.running or 0), 0)
    unfilled = newcomers * max(now.block_tokens - 1, 0)
    return max(growth * (now.cache_tokens or math.inf) - unfilled, 0)


def _period(then: EngineMetrics, now: EngineMetrics, seconds: float, cache_usage: float) -> Period:
    steps = now.steps - then.steps
    tokens = now.step_tokens - then.step_tokens + (prefilled(then, now) if now.cache_tokens else 0)
    # The load includes prompts, so the time has to include the step that made each first token.
    waited = now.latency_seconds - then.latency_seconds + now.prefill_seconds - then.prefill_seconds
    latency = waited / (now.latencies - then.latencies + max(now.finished - then.finished, 0))
    # The mean latency counts a step once for each request in it, so a burst makes it too long.
    return Period(max(tokens / steps, 1), max(cache_usage, 0), min(latency, seconds / steps))
