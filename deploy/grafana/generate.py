"""Writes dashboards/vllm-supervisor.json. Run by `make docs`; see docs/runbook.md.

No test renders the dashboard, so the logic is in PromQL, which tests can run, and not in Grafana's
transformations, whose options the SDK does not describe. Each panel has one query.
"""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from grafana_foundation_sdk.builders import (
    common,
    dashboard,
    prometheus,
    stat,
    statetimeline,
    table,
    timeseries,
)
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import common as style
from grafana_foundation_sdk.models import dashboard as model
from grafana_foundation_sdk.models import units
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

OUTPUT = Path(__file__).parent / "dashboards/vllm-supervisor.json"
SOURCE = model.DataSourceRef(type_val="prometheus", uid="${datasource}")
JOB = 'job="vllm-supervisor"'
INSTANCE = 'instance=~"$instance"'
# Many supervisors call their target `vllm`, so it takes both labels to name one.
KEY = "instance, target"
NAME = "{{target}} on {{instance}}"
NO_DURATION = "NaN"

# From best to worst, with their colours.
STATES = {
    "serving": "green",
    "held": "purple",
    "stopped": "gray",
    "warming": "light-blue",
    "starting": "blue",
    "suspect": "yellow",
    "recovering": "orange",
    "failed": "red",
}
RANK_STATES = {
    "ok": "green",
    "unseen": "gray",
    "working": "blue",
    "waiting": "yellow",
    "stalled": "light-orange",
    "apart": "orange",
    "raised": "light-red",
    "stopped": "red",
    "gone": "dark-red",
}

# Queries


def of_supervisor(name: str, *matchers: str) -> str:
    return f"vllm_supervisor_{name}{{{', '.join([INSTANCE, *matchers])}}}"


def of_target(name: str, *matchers: str) -> str:
    return of_supervisor(name, 'target=~"$target"', *matchers)


def client_rate(name: str) -> str:
    """From the recording rules, so that it shows what an autoscaler sees."""
    return f"sum by ({KEY}) (target:{of_target(f'client_{name}:rate2m')})"


def labelled(expr: str, label: str, text: str, source: str = "") -> str:
    """`$1` in the text is the value of the label `source`."""
    return f'label_replace({expr}, "{label}", "{text}", "{source}", "(.*)")'


def either(*exprs: str, on: str = "") -> str:
    """With `on`, only the first that has a series with those labels counts."""
    joint = f"\nor on ({on}) " if on else "\nor "
    return "(" + joint.join(f"({expr})" for expr in exprs) + ")"


def current(name: str, by: str, *matchers: str) -> str:
    """The state that holds, as the label `what`, so that its column comes after the target's."""
    chosen = labelled(f"{of_target(name, *matchers)} == 1", "what", "$1", "state")
    return f"max by ({by}, what) ({chosen})"


def highest(series: str) -> str:
    """In each step. One that is shorter than the scrape interval may hold no sample."""
    return either(f"max_over_time({series}[$__interval])", series)


def worst(name: str, states: Mapping[str, str], by: str) -> str:
    """The number of the worst state in each step, so that a wide range hides no short outage."""
    numbers = (labelled(f"vector({n})", "state", state) for n, state in enumerate(states, 1))
    seen = highest(of_target(name))
    return f"max by ({by}) ({seen}\n* on (state) group_left () {either(*numbers)})"


def increase(name: str) -> str:
    return f"increase({of_target(name)}[$__range])"


def counted(name: str) -> str:
    """The steps in which a counter rose.

    `increase` alone misses a rise between two steps, and a counter that is first seen above 0.
    """
    series = of_target(name)
    before = f"last_over_time({series}[1h] offset $__interval)"
    changed = f"{highest(series)} > 0\nunless {highest(series)} == {before}"
    return either(changed, f"increase({series}[$__interval]) > 0")


def targets_in_trouble() -> str:
    outage = of_target("outage_duration_seconds")
    culprits = of_target("rank_state", 'state=~"gone|stopped|raised|apart"')
    culprit = f'label_join({culprits} == 1, "why", " ", "rank", "state")'
    reasons = either(
        labelled(f"{of_target('hold_remaining_seconds')} > 0", "why", "an operator's hold"),
        labelled(outage, "why", "$1", "cause"),
        labelled(f"topk by ({KEY}) (1, {culprit})", "why", "rank $1", "why"),
        labelled(f"{of_target('phase')} == 1", "why", "phase $1", "phase"),
        of_target("ready"),  # no reason, but the row must stay
        on=KEY,
    )
    # A server that fails again and again is never long in one state.
    duration = either(outage, of_target("state_duration_seconds"), on=KEY)
    state = current("state", KEY, 'state!="serving"')
    return (
        f"max by ({KEY}) {duration}\n* on ({KEY}) group_left (what) {state}"
        f"\n* on ({KEY}) group_left (why) group by ({KEY}, why) {reasons}"
    )


def warnings() -> str:
    named = labelled(f"{of_target('warning')} == 1", "why", "$1", "warning")
    return labelled(f"max by ({KEY}, why) ({named}) * {NO_DURATION}", "what", "warning")


def supervisors_in_trouble() -> list[str]:
    up = f"up{{{JOB}, {INSTANCE}}}"
    unseen_for = f"time() - max_over_time(timestamp({up} == 1)[1d:10s])"
    problems = {
        "supervisor down": either(f"({unseen_for}) and {up} == 0", f"({up} == 0) * {NO_DURATION}"),
        "supervisor stuck": f"{of_supervisor('heartbeat_age_seconds')} > 60",  # as its alert
        "reload failed": f"({of_supervisor('last_reload_successful')} == 0) * {NO_DURATION}",
        "state not saved": f"({of_supervisor('state_saved')} == 0) * {NO_DURATION}",
        # Or else an empty Prometheus would look like a healthy fleet.
        "no supervisor scraped": f"absent({up}) * {NO_DURATION}",
    }
    return [labelled(f"max by (instance) ({e})", "what", what) for what, e in problems.items()]


def mean(histogram: str) -> str:
    return f"sum({increase(f'{histogram}_sum')}) / sum({increase(f'{histogram}_count')})"


# Kinds of panel

Panel = TypeVar("Panel", stat.Panel, table.Panel, statetimeline.Panel, timeseries.Panel)


def filled(panel: Panel, title: str, text: str, query: prometheus.Dataquery) -> Panel:
    query = query.ref_id("A").datasource(SOURCE)
    return panel.title(title).description(text).datasource(SOURCE).with_target(query)


def fixed(colour: str) -> dashboard.FieldColor:
    return dashboard.FieldColor().mode(model.FieldColorModeId.FIXED).fixed_color(colour)


def missing(text: str) -> model.SpecialValueMap:
    result = model.ValueMappingResult(text=text, color="gray")
    options = model.DashboardSpecialValueMapOptions(model.SpecialValueMatch.NULL_AND_NAN, result)
    return model.SpecialValueMap(options=options)


def tile(
    title: str, text: str, expr: str, *, alarm: str = "", empty: str = "no data"
) -> stat.Panel:
    """With `alarm`, it is green at 0 and of that colour above."""
    steps = [model.Threshold(color="green" if alarm else "text")]
    steps += [model.Threshold(value=1, color=alarm)] if alarm else []
    return (
        filled(stat.Panel(), title, text, prometheus.Dataquery().expr(expr).instant())
        .span(4)
        .height(3)
        .unit(units.Short)
        .decimals(0)
        .graph_mode(style.BigValueGraphMode.NONE)
        .color_mode(style.BigValueColorMode.BACKGROUND if alarm else style.BigValueColorMode.VALUE)
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .color_scheme(dashboard.FieldColor().mode(model.FieldColorModeId.THRESHOLDS))
        .thresholds(dashboard.ThresholdsConfig().mode(model.ThresholdsMode.ABSOLUTE).steps(steps))
        .mappings([missing(empty)])
    )


def listing(
    title: str,
    text: str,
    expr: str,
    *,
    value: str | None,
    unit: str = units.DurationSeconds,
    colours: Mapping[str, str] | None = None,
) -> table.Panel:
    """Labels become columns, in alphabetical order. `colours` are for the label `what`."""
    setting = model.DynamicConfigValue
    order = "instance", "target", "rank"  # or the rows may move at each refresh
    hidden = [setting("custom.hidden", True)]
    shown = [
        setting("displayName", value),
        setting("unit", unit),
        setting("decimals", 0),
        setting("mappings", [missing("unknown")]),
    ]
    query = prometheus.Dataquery().expr(expr).instant().format(PromQueryFormat.TABLE)
    panel = (
        filled(table.Panel(), title, text, query)
        .height(7)
        .cell_height(style.TableCellHeight.SM)
        .sort_by([common.TableSortByFieldState().display_name(name) for name in order])
        .override_by_name("Time", hidden)
        .override_by_name("Value", shown if value else hidden)
    )
    if colours:
        results = {name: model.ValueMappingResult(name, each) for name, each in colours.items()}
        cell = style.TableColoredBackgroundCellOptions(style.TableCellBackgroundDisplayMode.BASIC)
        panel.override_by_name(
            "what",
            [
                setting("displayName", "state"),
                setting("color", fixed("red").build()),  # what is not a state is a problem
                setting("mappings", [model.ValueMap(options=results)]),
                setting("custom.cellOptions", cell),
            ],
        )
    return panel


def timeline(
    title: str, text: str, expr: str, legend: str, colours: Mapping[str, str]
) -> statetimeline.Panel:
    """The values count through `colours` from 1."""
    results = {
        str(number): model.ValueMappingResult(name, colour, index=number)
        for number, (name, colour) in enumerate(colours.items(), 1)
    }
    query = prometheus.Dataquery().expr(expr).range().legend_format(legend)
    return (
        filled(statetimeline.Panel(), title, text, query)
        .height(7)
        .color_scheme(fixed("gray"))  # thresholds, the default, would overrule the mappings
        .mappings([model.ValueMap(options=results)])
        .merge_values(True)
        .show_value(style.VisibilityMode.AUTO)
        .per_page(16)
        .legend(common.VizLegendOptions().show_legend(False))
        .tooltip(tooltip(style.TooltipDisplayMode.SINGLE))
    )


def graph(title: str, text: str, expr: str, unit: str, legend: str = NAME) -> timeseries.Panel:
    query = prometheus.Dataquery().expr(expr).range().legend_format(legend)
    return (
        filled(timeseries.Panel(), title, text, query)
        .span(8)
        .height(7)
        .unit(unit)
        .min(0)
        .legend(
            common.VizLegendOptions()
            .show_legend(True)
            .display_mode(style.LegendDisplayMode.LIST)
            .placement(style.LegendPlacement.BOTTOM)
        )
        .tooltip(tooltip(style.TooltipDisplayMode.MULTI))
    )


def tooltip(mode: style.TooltipDisplayMode) -> common.VizTooltipOptions:
    return common.VizTooltipOptions().mode(mode).sort(style.SortOrder.DESCENDING)


# The dashboard

Panels = Sequence[stat.Panel | table.Panel | statetimeline.Panel | timeseries.Panel]


def fleet() -> Panels:
    remedies = f"max by ({KEY}) ({of_target('remedy_active')})"
    return [
        tile(
            "Not ready",
            "Targets that fail their readiness check. Those of a supervisor that is down are not "
            "counted.",
            f"sum(1 - {of_target('ready')})",
            alarm="red",
        ),
        tile(
            "Supervisors down",
            "Supervisors that Prometheus cannot scrape. Nothing is known of their targets.",
            f"sum(1 - up{{{JOB}, {INSTANCE}}})",
            alarm="red",
        ),
        tile(
            "On a fallback",
            "Targets with a remedy in effect. They may be slower than as you launched them.",
            f"sum({remedies})",
            alarm="orange",
        ),
        tile(
            "Only observed",
            "Targets whose supervisor only observes: nothing restarts them.",
            f"sum({of_target('observing')})",
        ),
        tile(
            "Time to detect",
            "The mean time to a verdict, over the incidents in the time range.",
            mean("time_to_detect_seconds"),
            empty="none",
        ).unit(units.DurationSeconds),
        tile(
            "Time to recover",
            "The mean time to serve again, over the recoveries in the time range.",
            mean("time_to_recover_seconds"),
            empty="none",
        ).unit(units.DurationSeconds),
        listing(
            "What is wrong",
            "Targets that are not serving, warnings, and supervisors in trouble. During an outage, "
            "`for` counts from the verdict. `vllm-supervisor status` says what happens next.",
            either(targets_in_trouble(), warnings(), *supervisors_in_trouble()),
            value="for",
            colours=STATES | {"warning": "yellow"},
        )
        .no_value("Nothing")
        .override_by_field_type("string", [model.DynamicConfigValue("noValue", "-")])
        .span(14),
        listing(
            "Targets",
            "Every target, and how long it has been in its state.",
            f"max by ({KEY}) ({of_target('state_duration_seconds')})"
            f"\n* on ({KEY}) group_left (what) {current('state', KEY)}",
            value="for",
            colours=STATES,
        ).span(10),
        timeline(
            "State",
            "The worst state in each step. A gap means that the supervisor was not scraped.",
            worst("state", STATES, KEY),
            NAME,
            STATES,
        ).span(24),
    ]


def clients() -> Panels:
    scope = "without the supervisor's own. It needs the recording rules, and vLLM's metrics."
    warned = highest(of_target("warning"))
    return [
        timeline(
            "Warnings",
            "Trouble for which nothing is restarted. `vllm-supervisor status` has the details.",
            f"max by ({KEY}, warning) ({warned} == 1)",
            "{{warning}}: " + NAME,
            {"warning": "yellow"},
        )
        .no_value("None")
        .span(8),
        graph(
            "Clients' requests",
            f"Finished requests a second, {scope}",
            client_rate("requests"),
            units.RequestsPerSecond,
        ),
        graph(
            "Clients' tokens",
            f"Prompt and generated tokens a second, {scope}",
            client_rate("tokens"),
            units.CountsPerSecond,
        ),
    ]


def ranks() -> Panels:
    key = f"{KEY}, rank"
    advice = "A rank that is gone, stopped, raised or apart is the culprit; its peers are waiting."

    def by_target(expr: str) -> str:
        """Columns and series are ordered by the names of labels, and `rank` is before `target`."""
        return f"max without (rank) ({labelled(expr, 'target_rank', '$1', 'rank')})"

    silence = f"max by ({key}) ({of_target('rank_silence_seconds')})"
    state = current("rank_state", key)
    return [
        listing(
            "Ranks",
            f"{advice} An idle rank is silent from one canary to the next. A target with no server "
            "running has no rows.",
            by_target(f"{silence}\n* on ({key}) group_left (what) {state}"),
            value="silent for",
            colours=RANK_STATES,
        )
        .override_by_name("target_rank", [model.DynamicConfigValue("displayName", "rank")])
        .span(10)
        .height(9),
        timeline(
            "Rank state",
            f"The worst state in each step. {advice}",
            by_target(worst("rank_state", RANK_STATES, key)),
            NAME + ", rank {{target_rank}}",
            RANK_STATES,
        )
        .span(14)
        .height(9),
    ]


def recovery() -> Panels:
    return [
        timeline(
            "Remedies in effect",
            "What a fallback has changed. `vllm-supervisor reset` undoes it.",
            f"max by ({KEY}, remedy) ({of_target('remedy_active')} == 1)",
            "{{remedy}}: " + NAME,
            {"in effect": "orange"},
        )
        .no_value("None")
        .span(8),
        listing(
            "Incidents",
            "Verdicts in the time range. `vllm-supervisor incidents` has their evidence.",
            f"sum by ({KEY}, cause) (round({increase('incidents_total')})) > 0",
            value="incidents",
            unit=units.Short,
        )
        .no_value("None")
        .span(8),
        graph(
            "Restart budget",
            "Relaunches left in the window. With none left, the next failure makes the supervisor "
            "give up.",
            f"min by ({KEY}) ({of_target('restart_budget_remaining')})",
            units.Short,
        )
        .decimals(0)
        .line_interpolation(style.LineInterpolation.STEP_AFTER),
    ]


def evidence() -> Panels:
    total, count = (
        f"sum by ({KEY}) (rate({of_target(f'canary_duration_seconds_{part}')}[$__rate_interval]))"
        for part in ("sum", "count")
    )
    return [
        graph(
            "Time since the last advance",
            "For each engine. On an idle server it climbs until the next canary, by default to "
            "about 30 s times the number of engines. Beyond that, or under traffic, a ramp is a "
            "stall.",
            f"max by ({KEY}, engine) ({of_target('last_advance_age_seconds')})",
            units.Seconds,
            NAME + ", engine {{engine}}",
        ),
        graph(
            "Canary latency",
            "The mean. By default an idle server gets a canary every 30 s. Under traffic each "
            "engine gets one every 20 s, which waits in the same queue as the clients.",
            f"{total}\n/ ({count} > 0)",
            units.Seconds,
        ).span_nulls(60_000),  # milliseconds; a step between two canaries has no mean
        listing(
            "Blind probes",
            "Probes that did not work when last tried. Many healthy models lack `answers`, and no "
            "deadline depends on `gpus`. Without any other, a hang is found later. "
            "`vllm-supervisor status` says why.",
            f"max by ({KEY}, probe) ({of_target('probe_available')} == 0)",
            value=None,
        )
        .no_value("None")
        .span(8),
    ]


class Marks(model.AnnotationQuery):
    """Adds three keys of the Prometheus data source that only later releases of the SDK model."""

    def __init__(self, name: str, colour: str, counter: str, title: str) -> None:
        super().__init__(name, SOURCE, icon_color=colour, expr=counted(counter))
        self.title = title

    def to_json(self) -> dict[str, object]:
        # Without a step of its own, a mark may be a minute late.
        return super().to_json() | {"titleFormat": self.title, "textFormat": NAME, "step": "5s"}


def choice(label: str, series: str) -> dashboard.QueryVariable:
    return (
        dashboard.QueryVariable(label)
        .label(label.capitalize())
        .datasource(SOURCE)
        .query(f"label_values({series}, {label})")
        .refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(model.VariableSort.ALPHABETICAL_ASC)
        .multi(True)
        .include_all(True)
        .all_value(".+")  # so that All has what appears after the page has loaded
        .current(model.VariableOption(text=["All"], value=["$__all"]))
    )


def build() -> model.Dashboard:
    builder = (
        dashboard.Dashboard("vLLM supervisor")
        .uid("vllm-supervisor")
        .description("What is wrong with the supervised vLLM servers, and since when.")
        .tags(["vllm"])
        .time("now-3h", "now")
        .refresh("10s")
        .tooltip(model.DashboardCursorSync.CROSSHAIR)
        .with_variable(
            dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus")
        )
        .with_variable(choice("instance", f"up{{{JOB}}}"))
        .with_variable(choice("target", of_supervisor("ready")))
    )
    rows = {
        "Fleet": fleet(),
        "Clients": clients(),
        "Ranks": ranks(),
        "Recovery": recovery(),
        "Evidence": evidence(),
    }
    for title, panels in rows.items():
        builder.with_row(dashboard.Row(title))
        for panel in panels:
            builder.with_panel(panel)
    built = builder.build()
    for number, each in enumerate(built.panels or (), 1):
        each.id_val = number
    built.annotations.list_val = [
        Marks("Incidents", "red", "incidents_total", "Incident: {{cause}}"),
        Marks("Controls", "purple", "controls_total", "Operator: {{control}}"),
    ]
    return built


def render() -> str:
    return json.dumps(build(), cls=JSONEncoder, indent=2, sort_keys=True) + "\n"


if __name__ == "__main__":
    OUTPUT.write_text(render())
