"""The dashboard's file against the SDK's models, and its queries against the real Prometheus."""

import json
import math
import re
import runpy
import signal
import sys
import time
from contextlib import suppress

import pytest
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.cog.plugins import register_default_plugins
from grafana_foundation_sdk.models.dashboard import Dashboard

from tests.e2e.monitoring.stack import PROJECT, Prometheus, run
from tests.harness import Daemon, free_port
from tests.integration.simulated import Simulated
from vllm_supervisor.model.states import RankState, State
from vllm_supervisor.simulator.faults import Fault, encode

GRAFANA = PROJECT / "deploy/grafana"
TEXT = (GRAFANA / "dashboards/vllm-supervisor.json").read_text()
DASHBOARD = json.loads(TEXT)
PANELS = {panel["title"]: panel for panel in DASHBOARD["panels"] if panel["type"] != "row"}
MARKS = {marks["name"]: marks for marks in DASHBOARD["annotations"]["list"]}
VARIABLES = {v["name"]: v for v in DASHBOARD["templating"]["list"] if v["type"] == "query"}
SLOW = "qwen2.5"  # Grafana escapes the dot, which only a pattern then matches

# Only a stopped rank brings a verdict, and nothing a warning, however slow the machine is.
POLICY = """
version: 1
probes: {{interval: 0.2s, canary_after: 0.3s, idle_canary_every: 0.3s, stacks_after: 1h}}
hangs:
  rank-stopped: {{when: {{rank_stopped_for: {verdict_after}}}}}
  silent-rank: null
  shm-timeout: null
  engine-stall: null
  startup-stall: null
  nccl-init-hang: null
warnings: {{slow: null}}
recovery: {{backoff: {{first: {pause}, longest: 1h}}}}
stop: {{grace: 2s, failed_grace: 0.2s}}
"""


def test_the_file_is_what_the_generator_makes():
    assert runpy.run_path(str(GRAFANA / "generate.py"))["render"]() == TEXT, "run `make docs`"


def test_the_sdks_models_know_every_key():
    register_default_plugins()
    known = json.loads(json.dumps(Dashboard.from_json(DASHBOARD), cls=JSONEncoder))
    unknown = set(keys(DASHBOARD)) - set(keys(known))
    assert unknown == {f"/annotations/list/{key}" for key in ("titleFormat", "textFormat", "step")}
    assert not any("transformations" in panel for panel in PANELS.values())


def keys(node, path=""):
    if isinstance(node, list):
        for item in node:
            yield from keys(item, path)
    elif isinstance(node, dict):
        for key, value in node.items():
            yield f"{path}/{key}"
            yield from keys(value, f"{path}/{key}")


def test_every_state_has_a_name_and_a_colour():
    assert sorted(names_of_values("State").values()) == sorted(set(State) - {State.UNSUPERVISED})
    assert sorted(names_of_values("Rank state").values()) == sorted(RankState)


def test_panels_fill_the_grid_without_overlap():
    cells = [
        (at["x"] + x, at["y"] + y)
        for at in (panel["gridPos"] for panel in DASHBOARD["panels"])
        for x in range(at["w"])
        for y in range(at["h"])
    ]
    assert sorted(cells) == [(x, y) for x in range(24) for y in range(len(cells) // 24)]


def names_of_values(title):
    [mapping] = PANELS[title]["fieldConfig"]["defaults"]["mappings"]
    return {float(value): shown["text"] for value, shown in mapping["options"].items()}


class View:
    """What Grafana asks Prometheus, with these values chosen. A variable left out is at All."""

    def __init__(self, prometheus, since, step=1, **chosen):
        self.prometheus, self.since, self.step, self.chosen = prometheus, since, step, chosen

    def choose(self, **chosen):
        return View(self.prometheus, self.since, **chosen)

    def fill(self, expr):
        values = {
            "__interval": f"{round(self.step * 1000)}ms",
            "__rate_interval": f"{math.ceil(max(self.step + 1, 4))}s",
            "__range": f"{math.ceil(time.time() - self.since)}s",
        }
        for name, variable in VARIABLES.items():
            chosen = [
                re.sub(r"[$^*{}\[\]'+?.()|]", r"\\\\\g<0>", v) for v in self.chosen.get(name, ())
            ]
            pattern = f"({'|'.join(chosen)})" if len(chosen) > 1 else "".join(chosen)
            values[name] = pattern or variable["allValue"]
        return re.sub(r"\$([a-z_]+)", lambda found: values[found[1]], expr)

    def series(self, expr, instant=False):
        """[(LABELS, [NUMBER])]"""
        if instant:
            found = self.prometheus.query(self.fill(expr))
        else:
            end = self.since + math.ceil((time.time() - self.since) / self.step) * self.step
            found = self.prometheus.query_range(self.fill(expr), self.since, end, self.step)
        return [
            (each["metric"], [float(value) for _, value in each.get("values") or [each["value"]]])
            for each in found
        ]

    def panel(self, title):
        [query] = PANELS[title]["targets"]
        return self.series(query["expr"], query["instant"])

    def tile(self, title):
        return [number for _, [number] in self.panel(title)]

    def table(self, title):
        """{ROW: NUMBER}, where a row has the labels' values in the order of Grafana's columns."""
        found = self.panel(title)
        return {
            tuple(labels[name] for name in sorted(labels)): number for labels, [number] in found
        }

    def rows(self, title):
        return set(self.table(title))

    def lines(self, title):
        legend = PANELS[title]["targets"][0]["legendFormat"]
        found = self.panel(title)
        lines = {render(legend, labels): numbers for labels, numbers in found}
        assert len(lines) == len(found), "two series have one name"
        return lines

    def timeline(self, title):
        names = names_of_values(title)
        return {line: [names[n] for n in numbers] for line, numbers in self.lines(title).items()}

    def latest(self, title):
        return {line: states[-1] for line, states in self.timeline(title).items()}

    def marks(self, name):
        marks = MARKS[name]
        return sorted(
            (render(marks["titleFormat"], labels), render(marks["textFormat"], labels))
            for labels, numbers in self.series(marks["expr"])
            for number in numbers
            if number
        )

    def options(self, name):
        query = re.fullmatch(r"label_values\((.*), (\w+)\)", VARIABLES[name]["query"])
        match = {"match[]": self.fill(query[1]), "start": self.since, "end": time.time()}
        return set(self.prometheus.get(f"/api/v1/label/{query[2]}/values", **match)["data"])

    def without_data(self):
        def has_data(title):
            return any(math.isfinite(n) for _, numbers in self.panel(title) for n in numbers)

        empty = [title for title in PANELS if not has_data(title)]
        empty += [name for name in MARKS if not self.marks(name)]
        return empty + [name for name in VARIABLES if not self.options(name)]

    def shows(self, method, *arguments, expected):
        """Waits, as Prometheus is a scrape behind."""
        with suppress(AssertionError):
            self.prometheus.wait_for(lambda: method(self, *arguments) == expected, 90)
            return
        assert method(self, *arguments) == expected


def render(template, labels):
    return re.sub(r"{{(\w+)}}", lambda found: labels[found[1]], template)


def evaluate(folder, expr, series, expected):
    """Over made-up series with a sample every 10 s. `expected` is {SECOND: {LABELS: VALUE}}."""
    test = {
        "interval": "10s",
        "input_series": [{"series": name, "values": values} for name, values in series.items()],
        "promql_expr_test": [
            {
                "expr": View(None, 0, step=30).fill(expr),
                "eval_time": f"{second}s",
                "exp_samples": [{"labels": k, "value": v} for k, v in samples.items()],
            }
            for second, samples in expected.items()
        ],
    }
    # promtool loads samples only as far as its last round of rules.
    (folder / "test.yml").write_text(json.dumps({"evaluation_interval": "5s", "tests": [test]}))
    done = run("promtool", "test", "rules", folder / "test.yml")
    assert done.returncode == 0, done.stdout + done.stderr


# Three scrapes a step.
@pytest.mark.parametrize(
    ("counts", "marked"),
    [
        pytest.param("0 0 0  1 1 1  1 1 1", [1], id="a rise between steps"),
        pytest.param("_ _ _  _ 1 1  1 1 1", [1], id="before the first scrape"),
        pytest.param("0 0 0  0 1 stale", [1], id="the supervisor then exits"),
        pytest.param("0 0 0  1 0 0  0 0 0", [1], id="the supervisor then restarts"),
        pytest.param("0 2 2  2 0 1  1 1 1", [0, 1], id="just after a restart"),
        pytest.param("0 1 1  1 0 0  0 0 0", [0], id="a restart is none"),
        pytest.param("0 1 1  stale _ _  1 1 1", [0], id="nor is the end of a gap"),
    ],
)
def test_an_incident_is_marked_once(tmp_path, counts, marked):
    series = {'vllm_supervisor_incidents_total{instance="a", target="vllm"}': counts}
    expected = {25 + 30 * step: {"{}": 1} if step in marked else {} for step in range(3)}
    evaluate(tmp_path, f"count({MARKS['Incidents']['expr']})", series, expected)


def test_a_supervisor_that_is_down_or_stuck_is_listed_with_its_time(tmp_path):
    series = {
        'up{job="vllm-supervisor", instance="a"}': "1 1 1 0x10",
        'up{job="vllm-supervisor", instance="b"}': "1x12",
        'up{job="another", instance="c"}': "0x12",
        'vllm_supervisor_heartbeat_age_seconds{instance="b"}': "0+10x12",
    }
    down = '{instance="a", what="supervisor down"}'
    stuck = '{instance="b", what="supervisor stuck"}'
    expected = {20: {}, 50: {down: 30}, 100: {down: 80, stuck: 100}}
    evaluate(tmp_path, PANELS["What is wrong"]["targets"][0]["expr"], series, expected)


def two_targets(folder):
    def simulator(*flags, faults=()):
        command = [sys.executable, "-m", "vllm_supervisor.simulator", "serve", "m", *flags]
        return {"command": [*command, "--port", str(free_port())], "env": encode(*faults)}

    targets = {"vllm": simulator("-tp", "2"), SLOW: simulator(faults=[Fault("sleep", "load", 0)])}
    (folder / "config.yaml").write_text(json.dumps({"version": 1, "targets": targets}))
    policy = POLICY.format(verdict_after="1h", pause="1h")
    return Daemon(
        folder, (), options=["--config", folder / "config.yaml"], policy=policy, patience=120
    )


def test_the_panels_follow_two_supervisors_through_their_troubles(tmp_path):
    """One test, as its chapters share one history and xdist would deal them out."""
    for name in "ab":
        (tmp_path / name).mkdir()
    policy = POLICY.format(verdict_after="0.5s", pause="0s")
    flags = "-tp", "2", "--disable-log-stats"
    with (
        Simulated(tmp_path / "a", *flags, policy=policy, patience=120) as cured,
        two_targets(tmp_path / "b") as stuck,
        Prometheus(tmp_path, [address(cured), address(stuck)]) as prometheus,
    ):
        view = View(prometheus, since=int(time.time()) - 60)
        a_healthy_start(view, cured, stuck)
        a_rank_freezes(view, cured, stuck)
        a_fallback_cures(view, cured, stuck)
        an_operator_holds(view, cured, stuck)
        every_query_has_data(view, cured, stuck)
        a_supervisor_fails(view, cured, stuck)


def address(daemon):
    return f"127.0.0.1:{daemon.listen}"


def a_healthy_start(view, cured, stuck):
    a, b = address(cured), address(stuck)
    for daemon in cured, stuck:
        ranks_of(daemon)
    states = {(a, "vllm", "serving"), (b, "vllm", "serving"), (b, SLOW, "starting")}
    view.shows(View.rows, "Targets", expected=states)
    view.shows(View.rows, "What is wrong", expected={(b, SLOW, "starting", "phase load")})
    assert view.tile("Not ready") == [1]
    assert view.tile("Supervisors down") == view.tile("On a fallback") == [0]
    assert view.tile("Only observed") == [0]
    assert not view.rows("Incidents")
    assert not view.lines("Remedies in effect")
    assert not view.marks("Incidents")

    assert view.options("instance") == {a, b}
    assert view.options("target") == {"vllm", SLOW}
    assert view.choose(instance=[a]).options("target") == {"vllm"}
    assert view.choose(target=[SLOW]).rows("Targets") == {(b, SLOW, "starting")}
    assert not view.choose(instance=[a]).rows("What is wrong")
    assert view.choose(instance=["absent"]).rows("What is wrong") == {("no supervisor scraped",)}


def a_rank_freezes(view, cured, stuck):
    b = address(stuck)
    view = view.choose(instance=[b], target=["vllm"])
    frozen_at = time.time()
    ranks_of(stuck)[1].suspend()
    view.shows(View.rows, "What is wrong", expected={(b, "vllm", "suspect", "rank 1 stopped")})
    assert (b, "vllm", "1", "stopped") in view.rows("Ranks")
    assert view.latest("Rank state")[f"vllm on {b}, rank 1"] == "stopped"
    assert len(view.rows("Ranks")) == len(view.lines("Rank state")) == 2

    (stuck.folder / "policy.yaml").write_text(POLICY.format(verdict_after="0.5s", pause="1h"))
    stuck.process.send_signal(signal.SIGHUP)
    view.shows(View.rows, "What is wrong", expected={(b, "vllm", "recovering", "silent-rank")})
    [duration] = view.table("What is wrong").values()
    assert 0 <= duration < time.time() - frozen_at


def ranks_of(daemon):
    return daemon.wait_for_ranks(2, "vllm")


def a_fallback_cures(view, cured, stuck):
    a, b = address(cured), address(stuck)
    incident = "Incident: silent-rank"
    for restarts in (1, 2):
        ranks_of(cured)[1].suspend()
        cured.wait_until("serving", restarts=restarts)
        marks = [(incident, f"vllm on {a}")] * restarts + [(incident, f"vllm on {b}")]
        view.shows(View.marks, "Incidents", expected=sorted(marks))

    [remedy] = cured.status()["remedies"]
    view.shows(View.latest, "Remedies in effect", expected={f"{remedy}: vllm on {a}": "in effect"})
    counts = {("silent-rank", a, "vllm"): 2, ("silent-rank", b, "vllm"): 1}
    view.shows(View.table, "Incidents", expected=counts)
    states = {f"vllm on {a}": "serving", f"vllm on {b}": "recovering", f"{SLOW} on {b}": "starting"}
    view.shows(View.latest, "State", expected=states)
    assert view.tile("On a fallback") == [1]
    budget = view.lines("Restart budget")[f"vllm on {a}"]
    assert (max(budget), budget[-1]) == (8, 6)
    view.prometheus.wait_for(lambda: (a, "metrics", "vllm") in view.rows("Blind probes"))
    assert (a, "canary", "vllm") not in view.rows("Blind probes")

    for name in "detect", "recover":
        mean = pytest.approx(cured.metric(f"time_to_{name}_seconds_sum") / 2)
        view.choose(instance=[a]).shows(View.tile, f"Time to {name}", expected=[mean])


def an_operator_holds(view, cured, stuck):
    a = address(cured)
    cured.ask("hold", "--for", "30m")
    held = {(a, "vllm", "held", "an operator's hold")}
    view.choose(instance=[a]).shows(View.rows, "What is wrong", expected=held)
    view.shows(View.marks, "Controls", expected=[("Operator: hold", f"vllm on {a}")])


def every_query_has_data(view, cured, stuck):
    a, b = address(cured), address(stuck)
    choices = [
        {},
        {"instance": [a, b], "target": ["vllm", SLOW]},
        {"step": 0.5},  # shorter than the scrape interval
    ]
    for chosen in choices:  # test_alerting.py fills the one panel that stays empty here
        view.choose(**chosen).shows(View.without_data, expected=["Warnings"])
    # Without vLLM's metrics the traffic is unknown, and must not be drawn as 0.
    for title in ("Clients' requests", "Clients' tokens"):
        query = PANELS[title]["targets"][0]["expr"]
        view.choose(instance=[a], target=["vllm"]).shows(View.series, query, True, expected=[])

    # One side of an `or` could hide a misspelt name on the other.
    exported = view.prometheus.get("/api/v1/label/__name__/values")["data"]
    assert set(re.findall(r"[\w:]*vllm_supervisor_[\w:]+", TEXT)) <= set(exported)
    for title, panel in PANELS.items():
        columns = {"Time", "Value"}.union(*(labels for labels, _ in view.panel(title)))
        matchers = [override["matcher"] for override in panel["fieldConfig"]["overrides"]]
        assert {m["options"] for m in matchers if m["id"] == "byName"} <= columns, title
        if "legendFormat" in panel["targets"][0] and title != "Warnings":
            assert view.lines(title)


def a_supervisor_fails(view, cured, stuck):
    b = address(stuck)
    view = view.choose(instance=[b], target=["none"])
    (stuck.folder / "policy.yaml").write_text("version: one")
    stuck.process.send_signal(signal.SIGHUP)
    view.shows(View.rows, "What is wrong", expected={(b, "reload failed")})

    # The time for which it is down comes from a subquery with this step.
    view.prometheus.wait_for(
        lambda: view.series(f'max_over_time(up{{instance="{b}"}}[1d:10s]) == 1', True)
    )
    assert stuck.stop() == 0
    view = view.choose(instance=[b])
    view.shows(View.rows, "What is wrong", expected={(b, "supervisor down")})
    [duration] = view.table("What is wrong").values()
    assert 0 <= duration < time.time() - view.since
    assert view.tile("Supervisors down") == [1]
    assert view.tile("Not ready") == []

    # Zoomed out so far that one step holds it all, the outage still shows.
    wide = view.choose(instance=[b], target=["vllm"], step=3600)
    assert wide.timeline("State") == {f"vllm on {b}": ["recovering"]}
    assert wide.timeline("Rank state")[f"vllm on {b}, rank 1"] in (["stopped"], ["gone"])
    assert wide.marks("Incidents") == [("Incident: silent-rank", f"vllm on {b}")]
