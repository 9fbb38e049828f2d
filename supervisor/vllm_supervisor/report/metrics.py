"""Prometheus metrics, worked out at the time of the scrape. docs/runbook.md lists them.

Labels hold only a target's name, ids from its policy, fixed words and the numbers of ranks and
engines. Times are ages, so that a rule does not depend on two clocks agreeing.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, product
from typing import Any

from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from vllm_supervisor import __version__
from vllm_supervisor.model.history import Control
from vllm_supervisor.model.observations import Reply
from vllm_supervisor.model.states import RankState, State
from vllm_supervisor.model.status import (
    Counters,
    Durations,
    HookResult,
    RestartReason,
    TargetStatus,
)
from vllm_supervisor.policy.schema import Policy

NAMESPACE = "vllm_supervisor"

Series = tuple[Any, ...]  # the values of the labels, then the value


@dataclass(frozen=True)
class Reading:
    """What the metrics of one target are computed from."""

    status: TargetStatus
    counters: Counters
    policy: Policy
    now: float

    def age(self, since: float | None) -> float:
        return 0 if since is None else max(self.now - since, 0)


@dataclass(frozen=True)
class Vitals:
    """What the supervisor's metrics about itself are computed from."""

    heartbeat_age: float
    last_reload_successful: bool
    reloads: Mapping[str, int]
    state_saved: bool


@dataclass(frozen=True)
class Family:
    name: str
    text: str
    labels: tuple[str, ...]  # besides `target`
    series: Callable[[Reading], Iterable[Series]]


def _single(name: str, text: str, value: Callable[[Reading], float | Durations]) -> Family:
    return Family(name, text, (), lambda reading: [(value(reading),)])


def _outage(r: Reading) -> Iterator[Series]:
    if outage := r.status.outage:
        yield outage.cause, outage.verdict, r.age(outage.since)


GAUGES = (
    Family(
        "state",
        "1 for the state that the target is in.",
        ("state",),
        lambda r: ((state, state is r.status.state) for state in State),
    ),
    _single("state_duration_seconds", "Time in this state.", lambda r: r.age(r.status.since)),
    _single("ready", "1 while /ready/TARGET answers 200.", lambda r: r.status.ready),
    _single("observing", "1 if the supervisor never acts on it.", lambda r: r.status.observing),
    _single(
        "hold_remaining_seconds",
        "What is left of an operator's hold.",
        lambda r: max(r.status.hold.until - r.now, 0) if r.status.hold else 0,
    ),
    Family(
        "phase",
        "1 for the phase that start-up is in.",
        ("phase",),
        lambda r: ((phase, phase == r.status.phase) for phase in r.policy.phases),
    ),
    _single("phase_duration_seconds", "Time in this phase.", lambda r: r.age(r.status.phase_since)),
    _single(
        "startup_duration_seconds",
        "Time since the launch, until it serves.",
        lambda r: r.age(r.status.starting_since),
    ),
    Family(
        "last_advance_age_seconds",
        "Time since the engine last did useful work, or since its launch.",
        ("engine",),
        lambda r: ((each.engine, r.age(each.advanced_at)) for each in r.status.engines),
    ),
    Family(
        "rank_state",
        "1 for the state that the rank is in.",
        ("rank", "state"),
        lambda r: ((k.rank, s, s is k.state) for k, s in product(r.status.ranks, RankState)),
    ),
    Family(
        "rank_silence_seconds",
        "Time since the rank printed, was seen at work, or its engine advanced.",
        ("rank",),
        lambda r: ((each.rank, r.age(each.silent_since)) for each in r.status.ranks),
    ),
    Family(
        "outage_duration_seconds",
        "The length of the outage so far, by its first incident; absent while there is none.",
        ("cause", "verdict"),
        _outage,
    ),
    _single(
        "restart_budget_remaining",
        "Relaunches left before the supervisor gives up.",
        lambda r: r.status.restarts_left or 0,
    ),
    Family(
        "remedy_active",
        "1 while a remedy is in effect.",
        ("remedy",),
        lambda r: ((name, name in r.status.remedies) for name in r.policy.remedies),
    ),
    Family(
        "probe_available",
        "1 if the probe worked when last tried; absent until it has been tried.",
        ("probe",),
        lambda r: ((n, p.working) for n, p in r.status.probes.items() if p.working is not None),
    ),
)
NODES = Family(
    "node_in_contact",
    "1 while this supervisor hears from that of another node in its group.",
    ("node",),
    lambda r: ((each.node, each.in_contact) for each in r.status.nodes),
)
COUNTERS = (
    Family(
        "incidents_total",
        "Failures.",
        ("cause",),
        lambda r: ((cause, r.counters.incidents[cause]) for cause in r.policy.causes),
    ),
    Family(
        "restarts_total",
        "Relaunches of the server.",
        ("reason",),
        lambda r: ((reason, r.counters.restarts[reason]) for reason in RestartReason),
    ),
    _single(
        "shm_warnings_total",
        "Shared-memory warnings in the server's log.",
        lambda r: r.counters.shm_warnings,
    ),
    Family(
        "canaries_total",
        "Canary requests.",
        ("reply",),
        lambda r: ((reply, r.counters.canaries[reply]) for reply in Reply),
    ),
    Family(
        "controls_total",
        "Requests of operators.",
        ("control",),
        lambda r: ((control, r.counters.controls[control]) for control in Control),
    ),
    Family(
        "hook_runs_total",
        "Runs of the policy's hooks.",
        ("hook", "result"),
        lambda r: (
            (*key, r.counters.hook_runs[key]) for key in product(r.policy.hooks, HookResult)
        ),
    ),
)
HISTOGRAMS = (
    _single(
        "canary_duration_seconds", "Latency of answered canaries.", lambda r: r.counters.canary
    ),
    _single(
        "time_to_detect_seconds",
        "From the first sign of a failure to its verdict.",
        lambda r: r.counters.to_detect,
    ),
    _single(
        "time_to_recover_seconds",
        "From an outage's first verdict until the target serves again.",
        lambda r: r.counters.to_recover,
    ),
)


class Metrics(Collector):
    def __init__(
        self, readings: Callable[[], Sequence[Reading]], vitals: Callable[[], Vitals]
    ) -> None:
        self._readings, self._vitals = readings, vitals
        self.registry = CollectorRegistry(auto_describe=False)
        self.registry.register(self)
        ProcessCollector(namespace=NAMESPACE, registry=self.registry)

    def collect(self) -> Iterator[Metric]:
        yield from _own_metrics(self._vitals())
        readings = self._readings()
        yield _metric(GaugeMetricFamily, NODES, readings)
        # The leader speaks for its group, so that an outage is counted, and pages, once.
        readings = [reading for reading in readings if reading.status.node == 0]
        yield from (_metric(GaugeMetricFamily, family, readings) for family in GAUGES)
        yield from (_metric(CounterMetricFamily, family, readings) for family in COUNTERS)
        for family in HISTOGRAMS:
            spread = HistogramMetricFamily(
                f"{NAMESPACE}_{family.name}", family.text, labels=["target"]
            )
            for values, durations in _samples(family, readings):
                spread.add_metric(values, _buckets(durations), durations.seconds)
            yield spread


def _metric(
    kind: type[GaugeMetricFamily | CounterMetricFamily], family: Family, readings: Sequence[Reading]
) -> Metric:
    metric = kind(f"{NAMESPACE}_{family.name}", family.text, labels=("target", *family.labels))
    for values, value in _samples(family, readings):
        metric.add_metric(values, value)
    return metric


def _samples(family: Family, readings: Sequence[Reading]) -> Iterator[tuple[list[str], Any]]:
    for reading in readings:
        for *values, value in family.series(reading):
            yield [reading.status.name, *map(str, values)], value


def _buckets(durations: Durations) -> list[tuple[str, float]]:
    bounds = [*map(floatToGoString, durations.bounds), "+Inf"]
    counts = accumulate(durations.counts[place] for place in range(len(bounds)))
    return list(zip(bounds, counts, strict=True))


def _own_metrics(vitals: Vitals) -> Iterator[Metric]:
    build = GaugeMetricFamily(f"{NAMESPACE}_build_info", "Always 1.", labels=["version"])
    build.add_metric([__version__], 1)
    yield build
    yield GaugeMetricFamily(
        f"{NAMESPACE}_heartbeat_age_seconds",
        "Time since the slowest of the supervisor's loops completed a round.",
        vitals.heartbeat_age,
    )
    yield GaugeMetricFamily(
        f"{NAMESPACE}_last_reload_successful",
        "0 from a reload that failed until one succeeds.",
        vitals.last_reload_successful,
    )
    yield GaugeMetricFamily(
        f"{NAMESPACE}_state_saved",
        "0 while the state directory refuses writes.",
        vitals.state_saved,
    )
    reloads = CounterMetricFamily(f"{NAMESPACE}_reloads_total", "Reloads.", labels=["result"])
    for result in ("success", "failure"):
        reloads.add_metric([result], vitals.reloads.get(result, 0))
    yield reloads
