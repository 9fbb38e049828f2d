"""From the real daemon over the simulator, through Prometheus and Alertmanager, to a webhook."""

import json
import re
import sys
import time
from contextlib import contextmanager
from urllib.parse import urlsplit

from prometheus_client.parser import text_string_to_metric_families

from tests.e2e.monitoring.stack import RULES, Alertmanager, Prometheus, Webhook, load, run
from tests.e2e.monitoring.test_dashboard import View
from tests.e2e.scenarios.groups import Group
from tests.harness import Daemon, cli, free_port, in_background, request
from vllm_supervisor.simulator.faults import Fault, encode

# Only the planted fault has a short deadline, so that a busy machine causes no verdict.
POLICY = """
version: 1
hangs: {rank-stopped: {when: {rank_stopped_for: 0.5s}}}
probes: {interval: 0.5s, canary_after: 1s, idle_canary_every: 1s}
recovery: {backoff: {first: 0s}}
stop: {grace: 2s, failed_grace: 0.2s}
"""
QUICK_TO_JUDGE = """
version: 1
hangs: {wrong-output: {when: {wrong_output_for: 0.5s}}}
probes: {interval: 0.5s, canary_after: 1s, idle_canary_every: 1s}
speed: {period: 1s, slower_by: 2, least_delay: 250ms}
warnings: {slow: {when: {slow_for: 0.5s}}}
"""
# No relaunch gets past this while the file exists, so an outage lasts as long as a test wants.
GATE = """#!/bin/sh
while [ -e "$0.closed" ]; do sleep 0.2; done
exec "$@"
"""


class Gated(Daemon):
    """With `configured` it runs from a config file, and so outlives its giving up."""

    def __init__(self, folder, policy=POLICY, configured=False, faults=()):
        folder.mkdir()
        (gate := folder / "gate").write_text(GATE)
        gate.chmod(0o755)
        self.closed, self.broken = folder / "gate.closed", folder / "broken"
        command = [str(gate), sys.executable, "-m", "vllm_supervisor.simulator", "serve", "model"]
        self.port = free_port()
        command += ["-tp", "2", "--port", str(self.port)]
        env = encode(Fault("raise", "load", token=str(self.broken)), *faults)
        options = []
        if configured:
            config = {"version": 1, "targets": {"vllm": {"command": command}}}
            (folder / "config.yaml").write_text(json.dumps(config))
            command, options = (), ["--config", folder / "config.yaml"]
            env["DOCKER_HOST"] = f"unix://{folder}/no-engine.sock"
        super().__init__(folder, command, policy=policy, env=env, options=options, patience=120)
        self.address = f"127.0.0.1:{self.listen}"

    def hang(self):
        ranks = self.wait_for_ranks(2)
        self.closed.touch()
        ranks[1].suspend()

    def exposition(self):
        return request(self.listen, "/metrics")[1]


class Pager:
    def __init__(self, prometheus, webhook):
        self.prometheus, self.webhook = prometheus, webhook

    def story(self, daemon):
        return self.webhook.story("page", instance=daemon.address)

    def wait_for(self, daemon, *names):
        """The last message about this daemon, once it lists just these as firing."""
        self.prometheus.wait_for(lambda: self.story(daemon)[-1:] == [[*names]])
        return self.webhook.messages("page", instance=daemon.address)[-1]


@contextmanager
def pager_of(folder, *daemons, **env):
    addresses = [daemon.address for daemon in daemons]
    with (
        Webhook() as webhook,
        Alertmanager(folder, PAGE_WEBHOOK_URL=webhook.url) as alertmanager,
        Prometheus(folder, addresses, alertmanager, **env) as prometheus,
    ):
        for daemon in daemons:
            daemon.wait_until("serving")
        # An alert is dropped, and sent again only after a minute, while none is known.
        prometheus.wait_for(
            lambda: prometheus.get("/api/v1/alertmanagers")["data"]["activeAlertmanagers"]
        )
        known = 'instance:vllm_supervisor:labels{target="vllm"}'
        prometheus.wait_for(lambda: len(prometheus.query(known)) == len(daemons))
        try:
            yield Pager(prometheus, webhook)
        finally:
            print("pages:", webhook.story("page"))  # shown if the test fails
        [group] = prometheus.get("/api/v1/rules")["data"]["groups"]
        assert [rule["lastError"] for rule in group["rules"] if "lastError" in rule] == []


def entry_behind(link, prometheus):
    """The heading at which a browser would open the link."""
    parts = urlsplit(link)
    assert (parts.scheme, parts.netloc) == ("http", prometheus.address)
    status, page = request(parts.port, parts.path)
    assert status == 200
    [heading] = re.findall(rf'<h3 id="{parts.fragment}">(.*?)</h3>', page)
    return heading


def budget(restarts):
    return POLICY.replace("recovery: {", f"recovery: {{budget: {{restarts: {restarts}}}, ")


def test_a_dead_supervisor_pages_and_one_that_gives_up_adds_to_its_open_page(tmp_path):
    """Two at once, as each has to stay down for 30 s."""
    with (
        Gated(tmp_path / "killed") as killed,
        Gated(tmp_path / "spent", budget(1)) as spent,
        pager_of(tmp_path, killed, spent) as pager,
    ):
        killed.wait_for_ranks(2)
        killed.tree()  # so that its orphans are ended afterwards
        killed.process.kill()

        spent.hang()
        first = pager.wait_for(spent, "VllmHung")
        spent.broken.touch()
        spent.closed.unlink()
        pager.wait_for(spent, "VllmGaveUp")
        assert spent.stop() == 0

        down = pager.wait_for(killed, "VllmSupervisorDown")
        link = down["commonAnnotations"]["runbook_url"]
        assert entry_behind(link, pager.prometheus) == "VllmSupervisorDown"
        pager.prometheus.wait_for(lambda: "VllmSupervisorDown" in pager.story(spent)[-1])
        assert pager.story(spent)[-1][0] == "VllmGaveUp"
        last = pager.webhook.messages("page", instance=spent.address)[-1]
        assert first["groupKey"] == last["groupKey"] != down["groupKey"]
        assert pager.story(killed) == [["VllmSupervisorDown"]]
        assert [] not in pager.story(spent)


def test_the_metrics_are_well_formed_and_hold_all_that_the_rules_ask_for(tmp_path):
    hook = "hooks: {note: {events: verdict, command: ['true']}}"
    with Gated(tmp_path / "daemon", POLICY + hook) as daemon:
        daemon.wait_for_ranks(2)
        serving = daemon.exposition()
        daemon.hang()
        daemon.wait_for_incident(1)
        in_outage = daemon.wait_for(lambda: 'verdict="hung"' in (t := daemon.exposition()) and t)

    with Group(tmp_path) as group:
        nodes = [node for node in group.start_all() if node.wait_until("serving")]
        texts = [serving, in_outage, *(request(node.listen, "/metrics")[1] for node in nodes)]

    for text in texts:
        result = run("promtool", "check", "metrics", input=text)
        assert (result.returncode, result.stdout + result.stderr) == (0, "")

    families = [*map(text_string_to_metric_families, texts)]
    samples = [sample for each in families for family in each for sample in family.samples]
    expressions = " ".join(rule["expr"] for g in load(RULES)["groups"] for rule in g["rules"])
    selectors = re.findall(r"(?<![\w:])(vllm_supervisor_\w+)(?:\{(.*?)\})?", expressions)
    assert selectors
    for name, matchers in selectors:
        exported = [sample.labels for sample in samples if sample.name == name]
        assert exported, f"{name} is not exported"
        for label, values in re.findall(r'(\w+)[=!~]+"(.*?)"', matchers):
            # A probe has no series until it is tried, and `gpus` need not have been.
            wanted = set(values.split("|")) - {"gpus"}
            assert wanted <= {labels[label] for labels in exported}, name


def test_a_hang_is_one_alert_that_names_target_and_cause_and_resolves(tmp_path):
    runbook = "https://git.example/docs/runbook.md"
    with (
        Gated(tmp_path / "daemon") as daemon,
        pager_of(tmp_path, daemon, RUNBOOK_URL=runbook) as pager,
    ):
        daemon.hang()
        [alert] = pager.wait_for(daemon, "VllmHung")["alerts"]
        assert (alert["labels"]["target"], alert["labels"]["cause"]) == ("vllm", "silent-rank")
        assert alert["annotations"]["summary"] == f"vllm on {daemon.address} hung: silent-rank"
        assert alert["annotations"]["runbook_url"] == f"{runbook}#vllmhung"
        assert runbook not in alert["labels"].values()

        daemon.closed.unlink()
        [resolved] = pager.wait_for(daemon)["alerts"]
        assert daemon.ready()
        assert resolved["fingerprint"] == alert["fingerprint"]
        assert [each["status"] for each in pager.webhook.received] == ["firing", "resolved"]


def test_clients_are_counted_slowness_is_a_ticket_and_nan_is_a_page(tmp_path):
    """One test, because much of its time goes into starting Prometheus."""
    slow_down, spoil = tmp_path / "slow-down", tmp_path / "spoil"
    slowness = Fault("slow", "step", 0, seconds=0.5, token=str(slow_down))
    nan = Fault("nan", "step", 0, token=str(spoil))
    with (
        Gated(tmp_path / "slow", QUICK_TO_JUDGE, faults=[slowness]) as slow,
        Gated(tmp_path / "wrong", QUICK_TO_JUDGE, faults=[nan]) as wrong,
        pager_of(tmp_path, slow, wrong) as pager,
    ):
        wrong.closed.touch()
        spoil.touch()
        view = View(pager.prometheus, int(time.time()) - 60, instance=[slow.address])
        only_clients_count_as_traffic(view, slow)

        slow_down.touch()
        in_background(request, slow.port, "/v1/completions", {"max_tokens": 1000}, timeout=600)
        pager.prometheus.wait_for(lambda: pager.webhook.story("ticket", instance=slow.address))
        assert pager.webhook.story("ticket", instance=slow.address) == [["VllmSlow"]]
        assert (pager.story(slow), slow.ready()) == ([], True)
        view.shows(View.latest, "Warnings", expected={f"slow: vllm on {slow.address}": "warning"})
        assert view.rows("What is wrong") == {(slow.address, "vllm", "warning", "slow")}

        pager.wait_for(wrong, "VllmWrongOutput")
        assert pager.story(wrong) == [["VllmWrongOutput"]]


def only_clients_count_as_traffic(view, daemon):
    def highest_rates():
        """The panels draw the recorded rates."""
        lines = (view.lines(title).values() for title in ("Clients' requests", "Clients' tokens"))
        return [max(rates) for each in lines for rates in each]

    canaries = f'vllm_supervisor_canaries_total{{instance="{daemon.address}", reply="answered"}}'
    view.prometheus.wait_for(lambda: view.prometheus.query(f"changes({canaries}[2m]) >= 3"))
    assert view.prometheus.wait_for(highest_rates) == [0, 0]

    assert request(daemon.port, "/v1/completions", {"max_tokens": 20})[0] == 200
    view.prometheus.wait_for(lambda: min(highest_rates()) > 0)


def test_giving_up_replaces_a_crash_on_its_page_until_the_target_serves(tmp_path):
    with (
        Gated(tmp_path / "daemon", budget(1), configured=True) as daemon,
        pager_of(tmp_path, daemon) as pager,
    ):
        rank = daemon.wait_for_ranks(2)[1]
        daemon.closed.touch()
        rank.kill()
        first = pager.wait_for(daemon, "VllmCrashed")

        daemon.broken.touch()
        daemon.closed.unlink()
        [alert] = pager.wait_for(daemon, "VllmGaveUp")["alerts"]
        assert alert["labels"]["cause"] == "worker-died"

        assert cli("reset", "--state-dir", daemon.state_dir).returncode == 0
        assert pager.wait_for(daemon)["groupKey"] == first["groupKey"]
        assert daemon.ready()
        assert pager.story(daemon) == [["VllmCrashed"], ["VllmGaveUp"], []]
