"""Follow a stall in a saved log, where lines of statistics stand in for the metrics."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace

from vllm_supervisor.detect.engine import Engine, Stall
from vllm_supervisor.detect.facts import facts_of
from vllm_supervisor.detect.judge import Match, first_match
from vllm_supervisor.detect.output import STATISTICS_INTERVAL
from vllm_supervisor.detect.roster import whole_number
from vllm_supervisor.detect.view import View
from vllm_supervisor.model.diagnosis import Quote


class Stalls:
    def __init__(self, view: View) -> None:
        self.witnesses: list[Quote] = []  # the first line of statistics in this stall, the latest
        self._view = view
        self._cache_usage: dict[int, float] = {}
        self._matched: tuple[Match, Stall, float | None] | None = None

    @property
    def hang(self) -> Match | None:
        """The first rule that matched, as for a live server; unless the stall has ended since."""
        if self._matched is None:
            return None
        match, stall, explained_at = self._matched
        lasts = match.facts.engine.stall is stall and stall.explained_at == explained_at
        return match if lasts else None

    def note_tokens(self, engine: Engine, now: float) -> None:
        self._view.set_held(now, False)
        engine.busy_since, self.witnesses = None, []

    def note_no_tokens(
        self, engine: Engine, now: float, statistics: Mapping[str, str], quote: Quote
    ) -> None:
        usage = 0.0
        with suppress(ValueError):
            usage = float(statistics.get("cache", 0))
        prefilling = usage > self._cache_usage.get(engine.index, usage)
        self._cache_usage[engine.index] = usage
        if prefilling:
            engine.advance(now, now - STATISTICS_INTERVAL, token=False)
        if not any(whole_number(statistics.get(name)) for name in ("running", "waiting")):
            engine.busy_since = None
        elif engine.busy_since is None or prefilling:
            engine.busy_since, self.witnesses = now, [quote]
        else:
            self.witnesses[1:] = [quote]
            self.judge([engine], now, has_metrics=True)

    def note_success(self, now: float, before: int, resumed: int) -> None:
        """For a server without statistics: two answers that resume as the warnings end.

        Those that went on between the warnings prove nothing, as a streaming request is answered
        before its first token. `before` and `resumed` are the lines of the two before this one.
        """
        for engine in self._view.engines.values():
            runs = engine.stall.shm_warnings.values()
            if runs and all(before < run[0][1].line and run[-1][1].line < resumed for run in runs):
                engine.advance(now, now - STATISTICS_INTERVAL, token=True)
                self.note_tokens(engine, now)

    def note_work_owed(self, now: float) -> None:
        for engine in self._view.engines.values():
            if engine.busy_since is None:
                engine.busy_since = now

    def judge(self, engines: Iterable[Engine], now: float, *, has_metrics: bool = False) -> None:
        """Call it only for a line that shows the stall: an idle server is silent too."""
        view = self._view
        if view.up_at is None or self.hang:
            return
        facts = [facts_of(view, engine, now) for engine in engines]
        facts = [replace(each, has_metrics=has_metrics) for each in facts]
        if match := first_match(view.policy.hangs, facts, {}):
            stall = match.facts.engine.stall
            self._matched = match, stall, stall.explained_at
