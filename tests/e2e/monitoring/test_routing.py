"""The real Alertmanager, told of alerts in the orders that the rules give."""

from datetime import UTC, datetime

import pytest

from tests.e2e.monitoring.stack import Alertmanager, Webhook
from tests.e2e.monitoring.test_rules import ALERTS
from tests.harness import request

VERDICTS = ["VllmCrashed", "VllmHung", "VllmRequestsFailing", "VllmWrongOutput"]
SYMPTOMS = [
    "VllmDegraded",
    "VllmNoCanary",
    "VllmProbeBlind",
    "VllmRestartingRepeatedly",
    "VllmSlow",
    "VllmSlowStart",
    "VllmStuckRequest",
]


class Routing:
    def __init__(self, alertmanager, webhook):
        self.alertmanager, self.webhook = alertmanager, webhook

    def fire(self, *names, instance="a", target="chat", **fields):
        where = {"job": "vllm-supervisor", "instance": instance, "target": target}
        for name in names:
            labels = where | {"alertname": name, "severity": ALERTS[name]["labels"]["severity"]}
            alert = {"labels": labels, **fields}
            status, text = request(self.alertmanager.port, "/api/v2/alerts", [alert])
            assert status == 200, text

    def resolve(self, *names, **where):
        self.fire(*names, **where, endsAt=datetime.now(UTC).isoformat())

    def wait_for_page(self, *names, instance="a", target="chat"):
        """Until the last message lists just these as firing."""
        group = {"instance": instance} | ({"target": target} if target else {})
        self.alertmanager.wait_for(lambda: self.webhook.story("page", **group)[-1:] == [[*names]])

    def wait_for_tickets(self, *names, **group):
        self.alertmanager.wait_for(lambda: set(self.tickets(**group)) >= set(names))

    def tickets(self, **group):
        return sorted(name for each in self.webhook.story("ticket", **group) for name in each)

    def inhibited(self):
        alerts = self.alertmanager.get("/api/v2/alerts")
        return sorted(a["labels"]["alertname"] for a in alerts if a["status"]["inhibitedBy"])

    def page_keys(self):
        return {message["groupKey"] for message in self.webhook.messages("page")}


@pytest.fixture
def routing(tmp_path):
    with Webhook() as webhook, Alertmanager(tmp_path, PAGE_WEBHOOK_URL=webhook.url) as alertmanager:
        yield Routing(alertmanager, webhook)


def test_the_stages_of_an_incident_are_one_page_that_resolves_once(routing):
    routing.fire("VllmSuspect")
    routing.wait_for_page("VllmSuspect")
    routing.fire("VllmHung")
    routing.resolve("VllmSuspect")
    routing.wait_for_page("VllmHung")
    routing.fire(*SYMPTOMS, "VllmGaveUp")
    routing.wait_for_page("VllmGaveUp")
    assert routing.inhibited() == sorted([*SYMPTOMS, "VllmHung"])

    routing.resolve(*SYMPTOMS[1:], "VllmHung")
    assert routing.tickets() == []
    routing.resolve("VllmGaveUp")
    routing.wait_for_page()
    routing.wait_for_tickets("VllmDegraded")  # which is still true

    assert routing.tickets() == ["VllmDegraded"]
    assert len(routing.page_keys()) == 1
    assert routing.webhook.story("page").count([]) == 1


@pytest.mark.parametrize("page", [*VERDICTS, "VllmGaveUp", "VllmSuspect", "VllmStopped"])
def test_a_page_holds_back_only_its_own_targets_symptoms(routing, page):
    routing.fire(page)
    routing.wait_for_page(page)
    routing.fire(*SYMPTOMS, "VllmSupervisorHookFailing")
    for other in ({"instance": "b"}, {"target": "embed"}):
        routing.fire("VllmDegraded", "VllmSlow", **other)
    assert routing.inhibited() == SYMPTOMS

    routing.wait_for_tickets("VllmDegraded", instance="b")
    routing.wait_for_tickets("VllmDegraded", target="embed")
    routing.wait_for_tickets("VllmSupervisorHookFailing")
    assert routing.tickets(instance="a", target="chat") == ["VllmSupervisorHookFailing"]


def test_an_open_page_hides_no_other_targets_outage(routing):
    routing.fire("VllmGaveUp")
    routing.wait_for_page("VllmGaveUp")
    routing.fire(*VERDICTS)
    routing.fire("VllmHung", instance="b")
    routing.fire("VllmHung", target="embed")
    assert routing.inhibited() == VERDICTS

    routing.wait_for_page("VllmHung", instance="b")
    routing.wait_for_page("VllmHung", target="embed")
    assert len(routing.page_keys()) == 3


def test_a_supervisor_that_is_down_holds_back_only_its_own_alerts(routing):
    routing.fire("VllmSupervisorStuck", target="")
    routing.wait_for_page("VllmSupervisorStuck", target="")
    routing.fire("VllmSupervisorDown", target="")
    routing.wait_for_page("VllmSupervisorDown", target="")
    for instance in "ab":
        routing.fire("VllmDegraded", instance=instance)
    routing.fire("VllmSupervisorStuck", instance="b", target="")
    assert routing.inhibited() == ["VllmDegraded", "VllmSupervisorStuck"]

    routing.wait_for_tickets("VllmDegraded", instance="b")
    routing.wait_for_page("VllmSupervisorStuck", instance="b", target="")
    assert routing.tickets(instance="a") == []
    assert len(routing.page_keys()) == 2
