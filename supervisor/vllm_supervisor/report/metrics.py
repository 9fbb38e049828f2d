"""Prometheus metrics, worked out at the time of the scrape. docs/runbook.md lists them.

Labels hold only a target's name, ids from its policy, fixed words and the numbers of ranks and
engines. Times are ages, so that a rule does not depend on two clocks agreeing.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, product
from typing import Any, NamedTuple

from prometheus_client import Metric, ProcessCollector, generate_latest
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from vllm_supervisor import __version__
from vllm_supervisor.model.history import Control
from vllm_supervisor.model.observations import Reply
from vllm_supervisor.model.states import Probe, RankState, State
from vllm_supervisor.model.status import (
    DEADLY_REQUEST,
    Counters,
    Durations,
    HookResult,
    ProbeStatus,
    RestartReason,
    TargetStatus,
)
from vllm_supervisor.policy.schema import Policy

NAMESPACE = "vllm_supervisor"
_STATES = tuple(state for state in State if state is not State.UNSUPERVISED)

_GAUGES = {
    "build_info": "Always 1.",
    "heartbeat_age_seconds": "Time since the slowest of the supervisor's loops completed a round.",
    "last_reload_successful": "0 from a reload that failed until one succeeds.",
    "state_saved": "0 while the state directory refuses writes.",
    "node_in_contact": "1 while this supervisor hears from that of another node in its group.",
    "state": "1 for the state that the target is in.",
    "state_duration_seconds": "Time in this state.",
    "ready": "1 while /ready/TARGET answers 200.",
    "observing": "1 if the supervisor never acts on it.",
    "hold_remaining_seconds": "What is left of an operator's hold.",
    "phase": "1 for the phase that start-up is in.",
    "phase_duration_seconds": "Time in this phase.",
    "startup_duration_seconds": "Time since the launch, until it serves.",
    "last_advance_age_seconds": "Time since the engine last did useful work, or since its launch.",
    "rank_state": "1 for the state that the rank is in.",
    "rank_silence_seconds": (
        "Time since the rank printed, was seen at work, or its engine advanced."
    ),
    "outage_duration_seconds": (
        "The length of the outage so far, by its first incident; absent while there is none."
    ),
    "restart_budget_remaining": "Relaunches left before the supervisor gives up.",
    "warning": "1 while the target has this warning.",
    "remedy_active": "1 while a remedy is in effect.",
    "probe_available": "1 if the probe worked when last tried; absent until it has been tried.",
}
_COUNTERS = {
    "reloads": "Reloads.",
    "notifications": "Attempts to send a message or a heartbeat.",
    "incidents": "Failures.",
    "restarts": "Relaunches of the server.",
    "shm_warnings": "Shared-memory warnings in the server's log.",
    "canaries": "Canary requests.",
    "client_requests": "Requests that vLLM has finished, without the supervisor's own.",
    "client_tokens": "Prompt and generated tokens, without those of the supervisor's requests.",
    "controls": "Requests of operators.",
    "hook_runs": "Runs of the policy's hooks.",
}
_HISTOGRAMS = {
    "canary_duration_seconds": "Latency of answered canaries.",
    "time_to_detect_seconds": "From the first sign of a failure to its verdict.",
    "time_to_recover_seconds": "From an outage's first verdict until the target serves again.",
}
_HELP = _GAUGES | _COUNTERS | _HISTOGRAMS
_KINDS = {
    name: kind
    for kind, names in (("gauge", _GAUGES), ("counter", _COUNTERS), ("histogram", _HISTOGRAMS))
    for name in names
}


class _Each(NamedTuple):
    """One series for each value of a label. Those without a number are 0."""

    label: str
    keys: tuple[object, ...]
    numbers: tuple[tuple[object, float], ...]


class _Histogram(NamedTuple):
    bounds: tuple[float, ...]
    counts: tuple[int, ...]
    seconds: float


Value = float | _Each | _Histogram
Sample = tuple[str, dict[str, object], Value]  # a metric's name, labels and value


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
    notifications: Mapping[tuple[str, str], int]  # by kind and result


class Metrics:
    def __init__(
        self, readings: Callable[[], Sequence[Reading]], vitals: Callable[[], Vitals]
    ) -> None:
        self._readings, self._vitals = readings, vitals
        self._process = ProcessCollector(namespace=NAMESPACE, registry=None)
        self._written: dict[str, tuple[int, bytes]] = {}  # by name: a hash of its samples, its text

    def text(self) -> bytes:
        """Return them in Prometheus' format. Writing is slow, and most are as they were before."""
        families = {name: _Family(name) for name in _KINDS}
        for name, labels, value in _own_samples(self._vitals()):
            families[name].samples.append((None, tuple(labels.items()), value))
        for reading in self._readings():
            for name, labels, value in _target_samples(reading):
                families[name].samples.append((reading.status.name, tuple(labels.items()), value))
        for name, family in families.items():
            mark = hash(tuple(family.samples))
            if name not in self._written or self._written[name][0] != mark:
                self._written[name] = mark, generate_latest(family)
        texts = (text for _, text in self._written.values())
        return b"".join([*texts, generate_latest(self._process)])


class _Family(Collector):
    """The samples of one metric."""

    def __init__(self, name: str) -> None:
        self._name, self._kind = name, _KINDS[name]
        self.samples: list[tuple[str | None, tuple[tuple[str, object], ...], Value]] = []

    def collect(self) -> list[Metric]:
        metric = Metric(f"{NAMESPACE}_{self._name}", _HELP[self._name], self._kind)
        name = metric.name + ("_total" if self._kind == "counter" else "")
        for target, pairs, value in self.samples:
            labels = {label: str(each) for label, each in pairs}
            labels |= {"target": target} if target else {}
            if isinstance(value, _Each):
                numbers = dict(value.numbers)
                for key in value.keys:
                    metric.add_sample(name, {**labels, value.label: str(key)}, numbers.get(key, 0))
            elif isinstance(value, _Histogram):
                bounds = [*map(floatToGoString, value.bounds), "+Inf"]
                for bound, count in zip(bounds, accumulate(value.counts), strict=True):
                    metric.add_sample(f"{name}_bucket", {**labels, "le": bound}, count)
                metric.add_sample(f"{name}_count", labels, sum(value.counts))
                metric.add_sample(f"{name}_sum", labels, value.seconds)
            else:
                metric.add_sample(name, labels, value)
        return [metric]


def _each(label: str, keys: Iterable[object], numbers: Mapping[Any, float]) -> _Each:
    return _Each(label, tuple(keys), tuple(numbers.items()))


def _histogram(durations: Durations) -> _Histogram:
    counts = (durations.counts.get(place, 0) for place in range(len(durations.bounds) + 1))
    return _Histogram(durations.bounds, tuple(counts), durations.seconds)


def _own_samples(vitals: Vitals) -> Iterator[Sample]:
    yield "build_info", {"version": __version__}, 1
    yield "heartbeat_age_seconds", {}, vitals.heartbeat_age
    yield "last_reload_successful", {}, vitals.last_reload_successful
    yield "state_saved", {}, vitals.state_saved
    for result in ("success", "failure"):
        yield "reloads", {"result": result}, vitals.reloads.get(result, 0)
    for kind, result in product(("message", "heartbeat"), ("ok", "failed")):
        yield (
            "notifications",
            {"kind": kind, "result": result},
            vitals.notifications.get((kind, result), 0),
        )


def _target_samples(reading: Reading) -> Iterator[Sample]:
    for node in reading.status.nodes:
        yield "node_in_contact", {"node": node.node}, node.in_contact
    # The leader speaks for its group, so that an outage is counted, and pages, once.
    if reading.status.node == 0:
        yield from _status_samples(reading)
        yield from _counted_samples(reading.counters, reading.policy)
        # Without vLLM's metrics, these would stand still as if there were no traffic.
        if reading.status.probes.get(Probe.METRICS, ProbeStatus()).working is not False:
            yield "client_requests", {}, reading.counters.client_requests
            yield "client_tokens", {}, reading.counters.client_tokens


def _status_samples(reading: Reading) -> Iterator[Sample]:
    status, age = reading.status, reading.age
    yield "state", {}, _each("state", _STATES, {status.state: 1})
    yield "state_duration_seconds", {}, age(status.since)
    yield "ready", {}, status.ready
    yield "observing", {}, status.observing
    yield (
        "hold_remaining_seconds",
        {},
        max(status.hold.until - reading.now, 0) if status.hold else 0,
    )
    yield "phase", {}, _each("phase", reading.policy.phases, {status.phase: 1})
    yield "phase_duration_seconds", {}, age(status.phase_since)
    yield "startup_duration_seconds", {}, age(status.starting_since)
    for engine in status.engines:
        yield "last_advance_age_seconds", {"engine": engine.engine}, age(engine.advanced_at)
    for rank in status.ranks:
        yield "rank_state", {"rank": rank.rank}, _each("state", RankState, {rank.state: 1})
        yield "rank_silence_seconds", {"rank": rank.rank}, age(rank.silent_since)
    if outage := status.outage:
        labels: dict[str, object] = {"cause": outage.cause, "verdict": outage.verdict}
        yield "outage_duration_seconds", labels, age(outage.since)
    yield "restart_budget_remaining", {}, status.restarts_left or 0
    warnings = {each.id: 1 for each in status.warnings}
    yield "warning", {}, _each("warning", {**reading.policy.warnings, DEADLY_REQUEST: 0}, warnings)
    remedies = dict.fromkeys(status.remedies, 1)
    yield "remedy_active", {}, _each("remedy", reading.policy.remedies, remedies)
    for name, probe in status.probes.items():
        if probe.working is not None:
            yield "probe_available", {"probe": name}, probe.working


def _counted_samples(counters: Counters, policy: Policy) -> Iterator[Sample]:
    yield "incidents", {}, _each("cause", policy.causes, counters.incidents)
    yield "restarts", {}, _each("reason", RestartReason, counters.restarts)
    yield "shm_warnings", {}, counters.shm_warnings
    yield "canaries", {}, _each("reply", Reply, counters.canaries)
    yield "controls", {}, _each("control", Control, counters.controls)
    for hook, result in product(policy.hooks, HookResult):
        yield "hook_runs", {"hook": hook, "result": result}, counters.hook_runs[hook, result]
    yield "canary_duration_seconds", {}, _histogram(counters.canary)
    yield "time_to_detect_seconds", {}, _histogram(counters.to_detect)
    yield "time_to_recover_seconds", {}, _histogram(counters.to_recover)
