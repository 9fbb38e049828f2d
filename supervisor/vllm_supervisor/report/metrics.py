"""Prometheus metrics, worked out from each target's status at the time of the scrape."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from vllm_supervisor import __version__
from vllm_supervisor.model.observations import Reply
from vllm_supervisor.model.states import State
from vllm_supervisor.model.status import TargetStatus
from vllm_supervisor.policy.schema import Policy

NAMESPACE = "vllm_supervisor"


class Metrics(Collector):
    """Labels hold only names from the policy and the target's name. Every series starts at 0."""

    def __init__(
        self, statuses: Callable[[], Sequence[TargetStatus]], policy_of: Callable[[str], Policy]
    ) -> None:
        self._statuses, self._policy_of = statuses, policy_of
        self.registry = CollectorRegistry(auto_describe=False)
        self.registry.register(self)
        ProcessCollector(namespace=NAMESPACE, registry=self.registry)

    def collect(self) -> Iterator[Metric]:
        statuses = self._statuses()

        def family(
            name: str,
            text: str,
            label: str | None,
            series: Callable[[TargetStatus], Iterable[tuple[str, float]]],
        ) -> Metric:
            kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            metric = kind(f"{NAMESPACE}_{name}", text, labels=["target", *filter(None, [label])])
            for status in statuses:
                for key, value in series(status):
                    metric.add_metric([status.name, *filter(None, [key])], value)
            return metric

        build = GaugeMetricFamily(f"{NAMESPACE}_build_info", "Always 1.", labels=["version"])
        build.add_metric([__version__], 1)
        yield build
        yield family(
            "state",
            "1 for the state that the target is in.",
            "state",
            lambda status: ((state, state is status.state) for state in State),
        )
        yield family(
            "restarts_total",
            "Relaunches of the server.",
            None,
            lambda status: [("", status.restarts)],
        )
        yield family(
            "restart_budget_remaining",
            "Relaunches left before the supervisor gives up.",
            None,
            lambda status: [("", status.restarts_left or 0)],
        )
        yield family(
            "incidents_total",
            "Failures since the supervisor started.",
            "cause",
            lambda status: (
                (c, status.incidents.get(c, 0)) for c in self._policy_of(status.name).causes
            ),
        )
        yield family(
            "canaries_total",
            "Canary requests since the supervisor started.",
            "reply",
            lambda status: ((reply, status.canaries.get(reply, 0)) for reply in Reply),
        )
        yield family(
            "remedy_active",
            "1 while a remedy is in effect.",
            "remedy",
            lambda status: (
                (name, name in status.remedies) for name in self._policy_of(status.name).remedies
            ),
        )
        yield family(
            "probe_available",
            "1 if the probe worked when last tried; absent until it has been tried.",
            "probe",
            lambda status: (
                (n, p.working) for n, p in status.probes.items() if p.working is not None
            ),
        )
