"""Read each engine's progress from vLLM's /metrics."""

import re
from collections import defaultdict
from functools import lru_cache
from itertools import islice

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from vllm_supervisor.model.observations import EngineMetrics
from vllm_supervisor.policy.grammar import Metrics

MAX_ENGINES = 1024
_MOST_SERIES = 10 * MAX_ENGINES
_LARGEST = 1e30  # so that no sum overflows
_WANTED_LABELS = {(None, None), ("awake", None), (None, "deferred")}  # sleep state, and reason
_LONGEST_LINE = 8192  # bytes; no series that is read comes near it


def parse_metrics(text: str, names: Metrics) -> dict[int, EngineMetrics]:
    """Return the metrics of each engine that reports tokens. Malformed lines are skipped."""
    values: defaultdict[int, defaultdict[str, float]] = defaultdict(lambda: defaultdict(float))
    for line in islice(_lines_of(names).finditer(f"\n{text}"), _MOST_SERIES):
        if not (sample := _sample(line[1])):
            continue
        engine = sample.labels.get("engine", "0")  # V0 has one engine and no label
        if not engine.isdecimal() or len(engine) > 4 or int(engine) >= MAX_ENGINES:
            continue
        if (sample.labels.get("sleep_state"), sample.labels.get("reason")) in _WANTED_LABELS:
            values[int(engine)][sample.name] += sample.value
    return {
        engine: EngineMetrics(
            tokens=sum(found.get(name, 0) for name in names.tokens),
            cache_usage=max((found.get(name, 0) for name in names.cache_usage), default=0),
            requests=sum(found.get(name, 0) for name in names.requests),
            asleep=found.get(names.sleep_state) == 0,
            running=next((found[name] for name in names.running if name in found), None),
            deferred=sum(found.get(name, 0) for name in names.waiting_by_reason),
        )
        for engine, found in values.items()
        if any(name in found for name in names.tokens)
    }


class SeriesFilter:
    """Keeps the few lines that `parse_metrics` reads, of a body that arrives in pieces."""

    def __init__(self, names: Metrics) -> None:
        self.size = 0  # of the body so far
        self._wanted = _lines_of(names)
        self._lines: list[str] = []
        self._open_line = b"\n"

    def feed(self, piece: bytes) -> None:
        self.size += len(piece)
        whole, newline, rest = (self._open_line + piece).rpartition(b"\n")
        # An overlong line is dropped with its leading line break, so its rest cannot match.
        self._open_line = newline + rest if len(rest) <= _LONGEST_LINE else b""
        # Latin-1 has one character per byte: a piece may end mid-character, and size is bounded.
        found = self._wanted.finditer(whole.decode("latin-1"))
        self._lines += (line[1] for line in islice(found, _MOST_SERIES - len(self._lines)))

    def text(self) -> str:
        self.feed(b"\n")
        return "\n".join(self._lines)


@lru_cache(16)
def _lines_of(names: Metrics) -> re.Pattern[str]:
    requests = (*names.requests, *names.running, *names.waiting_by_reason)
    wanted = (*names.tokens, *names.cache_usage, *requests, names.sleep_state)
    either = "|".join(map(re.escape, wanted))
    return re.compile(rf"\n((?:{either})[{{ ][^\r\n]{{1,1000}}+)(?![^\r\n])")


@lru_cache(1024)  # the parser is slow, and gauges mostly repeat
def _sample(line: str) -> Sample | None:
    try:
        sample = next(iter(text_string_to_metric_families(line))).samples[0]
        return sample if abs(sample.value) < _LARGEST else None
    except (ValueError, IndexError, StopIteration, OverflowError):
        return None
