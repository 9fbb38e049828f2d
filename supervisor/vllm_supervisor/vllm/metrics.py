"""Each engine's progress, read from vLLM's /metrics."""

import math
from collections import defaultdict

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from vllm_supervisor.model.observations import EngineMetrics
from vllm_supervisor.policy.grammar import Metrics

MAX_ENGINES = 1024


def parse_metrics(text: str, names: Metrics) -> dict[int, EngineMetrics]:
    """Engines that report tokens. Lines that make no sense are passed over."""
    wanted = (*names.tokens, *names.cache_usage, *names.requests, names.sleep_state)
    values: defaultdict[int, defaultdict[str, float]] = defaultdict(lambda: defaultdict(float))
    for line in text.splitlines():
        if not line.startswith(wanted) or not (sample := _sample(line)):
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


def _sample(line: str) -> Sample | None:
    try:
        sample = next(iter(text_string_to_metric_families(line))).samples[0]
        return sample if math.isfinite(sample.value) else None
    except (ValueError, IndexError, StopIteration, OverflowError):
        return None
