"""The shipped files under promtool and amtool, and against the runbook."""

import json
import re

import pytest
import yaml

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
    links = {name: rule["annotations"]["runbook_url"].split("#") for name, rule in ALERTS.items()}
    assert len({address for address, _ in links.values()}) == 1
    assert all(anchor == name.lower() for name, (_, anchor) in links.items())


def test_every_page_says_what_to_do_first():
    for name, rule in ALERTS.items():
        if rule["labels"]["severity"] == "page":
            assert re.search(r"\. (Run|Check|Save) ", rule["annotations"]["description"]), name


def test_the_runbooks_alert_for_no_traffic_and_its_autoscaler_query_work(tmp_path):
    [alert] = re.findall(r"```yaml\n(- alert: VllmNoTraffic.*?)```", RUNBOOK, re.DOTALL)
    [query] = re.findall(r"```promql\n(.*?)```", RUNBOOK, re.DOTALL)
    replicas = {"idle": (0, 1), "down": (0, 0), "busy": (600, 1), "busier": (1200, 1)}
    series = [
        {"series": f'vllm_supervisor_{name}{{instance="{replica}", target="chat"}}', "values": text}
        for replica, (tokens, ready) in replicas.items()
        for name, text in {"client_tokens_total": f"0+{tokens}x35", "ready": f"{ready}x35"}.items()
    ]
    idle = {"exp_labels": {"severity": "ticket", "instance": "idle", "target": "chat"}}
    test = {
        "interval": "1m",
        "input_series": series,
        "alert_rule_test": [
            {"eval_time": "35m", "alertname": "VllmNoTraffic", "exp_alerts": [idle]}
        ],
        "promql_expr_test": [{"eval_time": "35m", "expr": query, "exp_samples": [{"value": 30}]}],
    }
    own, cases = tmp_path / "own.yml", tmp_path / "cases.yml"
    own.write_text(json.dumps({"groups": [{"name": "own", "rules": yaml.safe_load(alert)}]}))
    cases.write_text(json.dumps({"rule_files": [str(RULES), str(own)], "tests": [test]}))
    result = run("promtool", "test", "rules", cases)
    assert result.returncode == 0, result.stdout + result.stderr


def test_alertmanager_names_only_alerts_that_exist():
    assert set(re.findall(r"Vllm\w+", ALERTMANAGER.read_text())) <= ALERTS.keys()


def test_every_alert_goes_to_the_receiver_of_its_severity():
    for name, rule in ALERTS.items():
        severity = rule["labels"]["severity"]
        labels = f"alertname={name}", f"severity={severity}"
        result = run("amtool", "config", "routes", "test", "--config.file", ALERTMANAGER, *labels)
        assert result.stdout.split() == [severity], result.stderr
