"""The shipped files under promtool and amtool, and against the runbook."""

import re

import pytest

from tests.e2e.monitoring.stack import ALERTMANAGER, PROJECT, PROMETHEUS, RULES, load, run

CASES = RULES.with_name("alerts_test.yml")
RUNBOOK = (PROJECT / "docs/runbook.md").read_text()
ALERTS = {
    rule["alert"]: rule
    for group in load(RULES)["groups"]
    for rule in group["rules"]
    if "alert" in rule
}


@pytest.mark.parametrize(
    "command",
    [
        ("promtool", "check", "config", "--syntax-only", PROMETHEUS),
        ("promtool", "check", "rules", "--lint-fatal", RULES),
        ("promtool", "test", "rules", CASES),
        ("amtool", "check-config", ALERTMANAGER),
    ],
    ids=lambda command: command[-1].name,
)
def test_its_own_tool_accepts(command):
    result = run(*command)
    assert result.returncode == 0, result.stdout + result.stderr


def test_every_alert_is_tested_firing_and_quiet():
    """promtool passes a quiet check of a misspelt alert, so the names are compared both ways."""
    checks = [check for case in load(CASES)["tests"] for check in case.get("alert_rule_test", ())]
    tested = {(check["alertname"], bool(check.get("exp_alerts"))) for check in checks}
    assert tested == {(name, fires) for name in ALERTS for fires in (True, False)}


def test_every_alert_points_at_its_entry_in_the_runbook():
    entries = dict(re.findall(r"^### (\w+)\n\n(Page|Ticket)\b", RUNBOOK, re.MULTILINE))
    assert entries == {name: rule["labels"]["severity"].title() for name, rule in ALERTS.items()}
    for name, rule in ALERTS.items():
        assert rule["annotations"]["runbook_url"] == f"docs/runbook.md#{name.lower()}"


def test_alertmanager_names_only_alerts_that_exist():
    assert set(re.findall(r"Vllm\w+", ALERTMANAGER.read_text())) <= ALERTS.keys()


def test_every_alert_goes_to_the_receiver_of_its_severity():
    for name, rule in ALERTS.items():
        severity = rule["labels"]["severity"]
        labels = f"alertname={name}", f"severity={severity}"
        result = run("amtool", "config", "routes", "test", "--config.file", ALERTMANAGER, *labels)
        assert result.stdout.split() == [severity], result.stderr
