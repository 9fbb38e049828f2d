"""Read each engine's progress and speed, and the API server's replies, from vLLM's /metrics."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import lru_cache
from itertools import islice
from typing import TYPE_CHECKING

from vllm_supervisor.model.observations import EngineMetrics, Replies
from vllm_supervisor.policy.grammar import Metrics

if TYPE_CHECKING:
    from prometheus_client.samples import Sample

MAX_ENGINES = 1024
_MOST_SERIES = 32 * MAX_ENGINES
_LARGEST = 1e30  # so that no sum overflows
_WANTED_LABELS = {(None, None), ("awake", None), (None, "deferred")}  # sleep state, and reason
_UNFINISHED = ("abort", "error")
_LONGEST_LINE = 8192  # bytes; no series that is read comes near it


def parse_metrics(text: str, names: Metrics) -> dict[int, EngineMetrics]:
    """Return the metrics of each engine that reports tokens. Malformed lines are skipped."""
    values: defaultdict[int, defaultdict[str, float]] = defaultdict(lambda: defaultdict(float))
    for sample in _samples(text, names):
        labels, engine = sample.labels, sample.labels.get("engine", "0")  # V0 has no such label
        if not engine.isdecimal() or len(engine) > 4 or int(engine) >= MAX_ENGINES:
            continue
        if sample.name in names.cache_config:
            values[int(engine)] |= _cache_sizes(labels)
        elif labels.get("finished_reason") in _UNFINISHED:
            continue
        elif (labels.get("sleep_state"), labels.get("reason")) in _WANTED_LABELS:
            values[int(engine)][sample.name] += sample.value
    return {
        engine: _engine_metrics(found, names)
        for engine, found in values.items()
        if any(name in found for name in names.tokens)
    }


def parse_replies(text: str, names: Metrics) -> Replies | None:
    """Return how the API server has answered requests, or None if it does not count that."""
    by_class, updates, errors = defaultdict[str, float](float), 0.0, 0.0
    for name, labels, value, *_ in _samples(text, names):
        if name in names.replies:
            route = labels.get("handler")
            by_class[labels.get("status", "")[:1]] += value * (route in names.inference_routes)
            updates += value * (route in names.weight_routes)
        elif name in names.finished and labels.get("finished_reason") == "error":
            errors += value
    return Replies(by_class["2"], by_class["5"], updates, errors) if by_class else None


def _engine_metrics(found: Mapping[str, float], names: Metrics) -> EngineMetrics:
    def total(series: Iterable[str], suffix: str = "") -> float:
        return sum(found.get(name + suffix, 0) for name in series)

    latency = [name for name in names.latency if found.get(f"{name}_count")][:1]
    return EngineMetrics(
        tokens=total(names.tokens),
        cache_usage=max((found.get(name, 0) for name in names.cache_usage), default=0),
        requests=total(names.requests),
        asleep=found.get(names.sleep_state) == 0,
        running=next((found[name] for name in names.running if name in found), None),
        deferred=total(names.waiting_by_reason),
        cache_tokens=found.get("num_gpu_blocks", 0) * found.get("block_size", 0),
        block_tokens=found.get("block_size", 0),
        finished=total(names.finished),
        steps=total(names.steps, "_count"),
        step_tokens=total(names.steps, "_sum"),
        latencies=total(latency, "_count"),
        latency_seconds=total(latency, "_sum"),
        prefill_seconds=total(names.prefill),
        prefill_tokens=total(names.prefill_tokens),
        preemptions=total(names.preemptions),
        drafted=total(names.drafted),
        accepted=total(names.accepted),
    )


def _cache_sizes(labels: Mapping[str, str]) -> dict[str, float]:
    sizes = {name: labels.get(name, "") for name in ("num_gpu_blocks", "block_size")}
    return {name: int(size) for name, size in sizes.items() if size.isdecimal() and len(size) < 12}


@lru_cache(1)  # both parsers read each text
def _samples(text: str, names: Metrics) -> "list[Sample]":
    lines = islice(_lines_of(names).finditer(f"\n{text}"), _MOST_SERIES)
    return [sample for line in lines if (sample := _sample(line[1]))]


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
    series = {key: value for key, value in names if not key.endswith("_routes")}
    series["sleep_state"] = [names.sleep_state]
    for histogram in ("steps", "latency"):
        series[histogram] = [name + end for name in series[histogram] for end in ("_sum", "_count")]
    wanted = [name for each in series.values() for name in each]
    either = "|".join(map(re.escape, wanted))
    return re.compile(rf"\n((?:{either})[{{ ][^\r\n]{{1,4000}}+)(?![^\r\n])")


@lru_cache(4096)  # the parser is slow, and gauges mostly repeat
def _sample(line: str) -> "Sample | None":
    # Imported here because it brings a web server with it, which `diagnose` has no use for.
    from prometheus_client.parser import text_string_to_metric_families

    try:
        sample = next(iter(text_string_to_metric_families(line))).samples[0]
        return sample if abs(sample.value) < _LARGEST else None
    except (ValueError, IndexError, StopIteration, OverflowError):
        return None
