"""What `status` and the metrics say of a target."""

import json
import re
from dataclasses import asdict
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.answering import AnsweringWorld
from tests.timeline import SHM_WARNING, WORKER, World
from vllm_supervisor.model import observations as seen
from vllm_supervisor.model.status import Status
from vllm_supervisor.report.metrics import Metrics, Reading, Vitals
from vllm_supervisor.report.status import status_text


def text(*worlds, colour=False, **more):
    status = Status(tuple(world.status for world in worlds), worlds[0].now, **more)
    return status_text(json.loads(json.dumps(asdict(status))), colour=colour)


def headline(world):
    return text(world).split("\n")[0]


def exposition(world):
    reading = Reading(world.status, world.target.counters, world.target.policy, world.now)
    return Metrics(lambda: [reading], lambda: Vitals(0, True, {}, True, {})).text().decode()


def samples(world):
    families = text_string_to_metric_families(exposition(world))
    found = [sample for family in families for sample in family.samples]
    values = {
        (
            s.name.removeprefix("vllm_supervisor_"),
            *(v for k, v in s.labels.items() if k != "target"),
        ): s.value
        for s in found
        if "_process_" not in s.name
    }
    assert len(values) == sum("_process_" not in s.name for s in found), "a series twice"
    return values


def compiling():
    world = World(on_launch=lambda server: setattr(server, "up_at", 9999)).run(1)
    world.server.say("Dynamo bytecode transform time: 3.1 s", WORKER)
    world.run(60).server.compile(1)
    return world.run(180)


def test_a_compile_is_explained_with_its_rank_and_its_length():
    world = compiling()
    assert (
        headline(world) == "test: starting for 4 min: compile: ninja is busy under rank 1 for 3 min"
    )
    assert [rank.state for rank in world.status.ranks] == ["ok", "working"]
    values = samples(world)
    assert (values["phase", "compile"], values["phase", "load"]) == (1, 0)
    assert values["phase_duration_seconds",] == pytest.approx(240, abs=1)
    assert values["rank_silence_seconds", "1"] <= 2 < values["rank_silence_seconds", "0"]


@pytest.mark.parametrize(
    ("fault", "what", "states"),
    [
        (
            lambda s: s.freeze(WORKER + 2),
            "rank 2 (pid 302) is stopped",
            ["ok", "ok", "stopped", "ok"],
        ),
        (
            lambda s: s.hang(1),
            "rank 1 is in launch_kernel",
            ["waiting", "apart", "waiting", "waiting"],
        ),
        (lambda s: s.stall(), "unanswered for", ["waiting"] * 4),
    ],
)
def test_a_doubt_says_who_and_counts_down_to_the_verdict(fault, what, states):
    world = World("-tp 4").serving()
    fault(world.server)
    world.until(lambda: world.status.state == "suspect")
    assert what in headline(world)
    assert "; restart in " in headline(world)
    assert [rank.state for rank in world.status.ranks] == states
    promised = world.status.next.at
    assert world.verdict()[0].at == pytest.approx(promised, abs=2.5)


def test_the_forecast_names_the_fallback_and_giving_up():
    world = World(rules="recovery: {budget: {restarts: 2}}", stays_alive=True)
    steps = []
    for _ in range(3):
        world.serving().server.freeze(WORKER)
        world.until(lambda: world.status.state == "suspect")
        steps.append(world.status.next.step)
        world.verdict()
    assert steps == ["restart", "fall back to piecewise-graphs", "give up"]
    assert headline(world.run(10)).endswith(
        "is spent; trying enforce-eager; another attempt in 5 min"
    )


def test_of_many_targets_the_worst_comes_first_and_of_many_ranks_the_culprit_is_shown():
    calm, troubled = World().serving(), World("-tp 32").serving()
    troubled.server.freeze(WORKER + 30)
    troubled.until(lambda: troubled.status.state == "suspect")
    lines = text(calm, troubled).split("\n")
    assert [line.split()[1] for line in lines[:2]] == ["suspect", "serving"]
    assert any(line.split()[:3] == ["30", "330", "stopped"] for line in lines)
    assert "  and 16 more, none of them worse; --json lists all" in lines


def test_text_from_outside_cannot_steer_the_terminal():
    world = World().serving()
    world.feed(seen.HoldRequested(60, "\x1b[2J", "\x1b]0;x\x07"))
    assert "\x1b" not in text(world, reload_problem="\x1b[31m")
    assert "\x1b[1;33m" in text(world, colour=True)


def test_every_counter_is_there_from_the_start_at_zero_and_none_comes_later():
    def counters(world):
        return {k: v for k, v in samples(world).items() if k[0].endswith(("_total", "_count"))}

    earlier = World(on_launch=lambda server: server.launch.env or server.hang(1)).serving()
    fresh = counters(World(history=earlier.target.history))
    assert set(fresh.values()) == {0}
    assert fresh.keys() == counters(earlier).keys()


def test_clients_are_not_counted_as_none_where_they_cannot_be_counted():
    assert ("client_requests_total",) in samples(World().serving())
    assert ("client_requests_total",) not in samples(World("--disable-log-stats").serving())


def test_the_metrics_of_an_outage():
    world = World().serving()
    world.server.freeze(WORKER + 1)
    world.run(3).server.say(SHM_WARNING)
    incident, _ = world.verdict()
    during = samples(world)
    assert (
        during["outage_duration_seconds", "silent-rank", "hung"]
        == world.now - incident.outage_began_at
    )
    assert during["rank_state", "1", "stopped"] == during["shm_warnings_total",] == 1
    assert during["last_advance_age_seconds", "0"] >= 6
    assert during["time_to_detect_seconds_bucket", "5.0"] == 0
    assert during["time_to_detect_seconds_bucket", "10.0"] == 1
    assert "301" not in {value for key in during for value in key[1:]}

    world.until(lambda: world.status.state == "starting" and world.server)
    world.server.exit(1)
    assert ("outage_duration_seconds", "silent-rank", "hung") in samples(world)
    after = samples(world.serving())
    assert not [key for key in after if key[0] == "outage_duration_seconds"]
    assert after["time_to_recover_seconds_sum",] == world.now - incident.at
    assert (after["restarts_total", "failure"], after["time_to_recover_seconds_count",]) == (2, 1)
    assert after["canary_duration_seconds_count",] == after["canaries_total", "answered"] > 0


def test_a_probe_that_failed_at_first_is_tried_again():
    world = World(on_launch=lambda server: setattr(server, "ptrace", False)).serving()
    assert samples(world.run(10))["probe_available", "stacks"] == 0
    world.server.ptrace = True
    assert samples(world.run(60))["probe_available", "stacks"] == 1


def test_the_manual_lists_exactly_the_metrics_that_there_are():
    manual = (Path(__file__).parents[2] / "docs" / "runbook.md").read_text()
    exported = set(re.findall(r"# TYPE vllm_supervisor_(?!process_)(\w+)", exposition(World())))
    assert set(re.findall(r"^\| `(\w+)` \|", manual, re.MULTILINE)) == exported


def test_a_rank_that_two_processes_have_had_is_one_series():
    world = World().serving()
    world.server.processes.pop(WORKER + 1)
    world.server.add(WORKER + 7, 200, "VLLM::Worker_PP0_TP1")
    assert samples(world.run(4))["rank_state", "1", "ok"] == 1
    assert [rank.pid for rank in world.status.ranks] == [WORKER, WORKER + 7]


def test_metrics_that_are_asked_for_again_show_what_has_changed():
    world = World()

    def readings():
        return [Reading(world.status, world.target.counters, world.target.policy, world.now)]

    metrics = Metrics(readings, lambda: Vitals(0, True, {}, True, {}))
    metrics.text()
    world.target.counters.canary.add(0.3)
    world.target.counters.shm_warnings += 1
    again, afresh = (
        [line for line in each.splitlines() if "_process_" not in line]
        for each in (metrics.text().decode(), exposition(world))
    )
    assert again == afresh


@pytest.mark.parametrize("offset", [0, 1, 2, 3])
def test_an_idle_server_is_scraped_every_other_round_and_a_freeze_is_found_as_soon(offset):
    def scrapes_and_verdict(connections):
        world = AnsweringWorld().serving()
        world.server.connections = connections
        world.run(20 + offset).server.freeze(WORKER)
        scrapes = sum(
            type(each.event).__name__ == "Scraped" and each.at > world.now - 12
            for each in world.observations
        )
        return scrapes, world.verdict()[1]

    (few, soon), (many, usual) = scrapes_and_verdict(()), scrapes_and_verdict(None)
    assert (few, many) == (3, 6)
    assert soon <= usual
