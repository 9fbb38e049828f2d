"""Follow a stall in a saved log, with lines of statistics standing in for the metrics."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from vllm_supervisor.detect.engine import EngineState, Stall
from vllm_supervisor.detect.output import STATISTICS_INTERVAL
from vllm_supervisor.detect.processes import whole_number
from vllm_supervisor.detect.rules import Match, facts_of, first_match
from vllm_supervisor.detect.state import ServerState
from vllm_supervisor.model.diagnosis import Quote

_LATELY = 300  # seconds


class _Statistics(NamedTuple):
    at: float
    has_requests: bool
    cache_usage: float

    @classmethod
    def of(cls, groups: Mapping[str, str], at: float) -> "_Statistics":
        usage = 0.0
        with suppress(ValueError):
            usage = float(groups.get("cache", 0))
        return cls(at, any(whole_number(groups.get(n)) for n in ("running", "waiting")), usage)


class StallTracker:
    """Applies the hang rules to one start, and keeps the evidence of its present stall."""

    def __init__(self, server: ServerState) -> None:
        self.evidence: list[Quote] = []  # this stall's first and latest lines of statistics
        self._server = server
        self._cleared = 0.0, 0.0  # when the last stall ended, and its length
        self._previous: dict[int, _Statistics] = {}  # by engine
        self._matched: tuple[Match, Stall, float | None] | None = None

    @property
    def hang(self) -> Match | None:
        """The first hang rule that matched, or None if the stall has ended since."""
        if self._matched is None:
            return None
        match, stall, explained_at = self._matched
        lasts = match.facts.engine.stall is stall and stall.explained_at == explained_at
        return match if lasts else None

    def usual(self, now: float) -> float:
        """Return the length of a stall that cleared lately, as they do where steps are slow."""
        at, seconds = self._cleared
        return seconds if now - at <= _LATELY else 0

    def note_tokens(self, engine: EngineState, now: float) -> None:
        self._server.set_paused(now, False)
        if self.evidence and engine.busy_since is not None:
            self._cleared = now, now - engine.busy_since
        engine.busy_since, self.evidence = None, []

    def note_statistics(
        self, engine: EngineState, now: float, groups: Mapping[str, str], quote: Quote | None
    ) -> None:
        """Take a line of statistics. It has a quote if it shows no tokens."""
        line, before = _Statistics.of(groups, now), self._previous.get(engine.index)
        self._previous[engine.index] = line
        if quote is None:
            return
        prefilling = before is not None and line.cache_usage > before.cache_usage
        if prefilling:
            engine.advance(now, now - STATISTICS_INTERVAL, token=False)
        if not line.has_requests:
            engine.busy_since = None
        elif engine.busy_since is None or prefilling:
            # The line covers the time since the last, in which that one's requests got nothing.
            since = before.at if before and before.has_requests else now
            engine.busy_since, self.evidence = max(since, now - STATISTICS_INTERVAL), [quote]
        else:
            self.evidence[1:] = [quote]
            self.judge([engine], now, has_metrics=True)

    def note_success(self, now: float, before: int, resumed: int) -> None:
        """Without statistics, count two responses after the last warning as progress.

        Responses between the warnings prove nothing, because a streaming request is answered before
        its first token. `before` and `resumed` are the line numbers of the two previous responses.
        """
        for engine in self._server.engines.values():
            runs = engine.stall.shm_warnings.values()
            if runs and all(before < run[0][1].line and run[-1][1].line < resumed for run in runs):
                engine.advance(now, now - STATISTICS_INTERVAL, token=True)
                self.note_tokens(engine, now)

    def judge(self, engines: Iterable[EngineState], now: float, has_metrics: bool) -> None:
        """Apply the hang rules. Call it only on a sign of a stall, as idling is silent too."""
        server = self._server
        if server.up_at is None or self.hang:
            return
        facts = [replace(facts_of(server, each, now), has_metrics=has_metrics) for each in engines]
        if match := first_match(server.policy.active_hangs, facts, {}):
            stall = match.facts.engine.stall
            self._matched = match, stall, stall.explained_at
