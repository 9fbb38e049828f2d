"""Each engine's progress, read from vLLM's /metrics."""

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


def parse_metrics(text: str, names: Metrics) -> dict[int, EngineMetrics]:
    """Engines that report tokens. Lines that make no sense are passed over."""
    wanted = _lines_of(*names.tokens, *names.cache_usage, *names.requests, names.sleep_state)
    values: defaultdict[int, defaultdict[str, float]] = defaultdict(lambda: defaultdict(float))
    for line in islice(wanted.finditer(f"\n{text}"), _MOST_SERIES):
        if not (sample := _sample(line[1])):
            continue
        engine = sample.labels.get("engine", "0")  # V0 has one engine and no label
        if not engine.isdecimal() or len(engine) > 4 or int(engine) >= MAX_ENGINES:
            continue
        if sample.labels.get("sleep_state", "awake") == "awake":
            values[int(engine)][sample.name] += sample.value
    return {
        engine: EngineMetrics(
            tokens=sum(found.get(name, 0) for name in names.tokens),
            cache_usage=max((found.get(name, 0) for name in names.cache_usage), default=0),
            requests=sum(found.get(name, 0) for name in names.requests),
            asleep=found.get(names.sleep_state) == 0,
        )
        for engine, found in values.items()
        if any(name in found for name in names.tokens)
    }


@lru_cache(16)
def _lines_of(*names: str) -> re.Pattern[str]:
    either = "|".join(map(re.escape, names))
    return re.compile(rf"\n((?:{either})[{{ ][^\r\n]{{1,1000}}+)(?![^\r\n])")


@lru_cache(1024)  # the parser is slow, and gauges mostly repeat
def _sample(line: str) -> Sample | None:
    try:
        sample = next(iter(text_string_to_metric_families(line))).samples[0]
        return sample if abs(sample.value) < _LARGEST else None
    except (ValueError, IndexError, StopIteration, OverflowError):
        return None
