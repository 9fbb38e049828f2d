"""The detection benchmark's scoring and output, on made-up results. Nothing here is timed."""

import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from benchmarks.detection import chart, report, scoring
from benchmarks.detection.results import Alert, Outage, Results, Trial, load, save
from benchmarks.detection.scenarios import NAMES
from benchmarks.detection.settings import US
from benchmarks.detection.tail import Tail

PEER = "a <peer>"


def trial(
    name="frozen-rank", ours=(8,), peer=(33,), hung=True, named=(1,), cause=None, vllm=300, **fields
):
    alerts = {
        US: [Alert(at=at, ranks=named, cause=cause) for at in ours],
        PEER: [Alert(at=at) for at in peer],
        "vLLM itself": [Alert(at=vllm)],
        "Log grep": [Alert(at=60)],
        "Step counter": [],
    }
    fields = {"rank": 1 if hung else None, "seconds": 400} | fields
    return Trial(name=name, title=name, hung=hung, alerts=alerts, **fields)


def slowed(*warned_at, warning="slow", killed_at=()):
    warnings = [Alert(at=at, cause=warning) for at in warned_at]
    return trial("slow", ours=killed_at, hung=False).model_copy(update={"warnings": warnings})


def results(*trials, **fields):
    about = {"real": False, "date": "2026-01-01", "machine": "2 cores", "versions": {}}
    return Results(**about, horizon=400, watchers={US: "", PEER: ""}, trials=trials, **fields)


def missed(results):
    return [target.claim for target in scoring.targets(results) if target.met is False]


def benchmark(*arguments, **options):
    argv = [sys.executable, "-m", "benchmarks.detection", *arguments]
    return subprocess.run(
        argv, cwd=Path(__file__).parents[2], capture_output=True, text=True, **options
    )


@pytest.mark.parametrize(
    ("alerts", "verdict", "false_kills"),
    [((), None, 0), ((33, 63), 33, 0), ((401,), None, 0), ((-9, -4), None, 1), ((-4, 26), 26, 1)],
)
def test_only_an_alert_between_the_fault_and_the_horizon_is_a_verdict(alerts, verdict, false_kills):
    hung = trial(peer=alerts)
    assert scoring.verdict(hung, PEER, 400) == (verdict and Alert(at=verdict))
    assert scoring.misses(results(hung), PEER) == (verdict is None)
    assert scoring.false_kills(results(hung), PEER) == false_kills


def test_alerts_about_a_healthy_server_are_one_false_kill_and_silence_is_no_miss():
    run = results(trial("overload", ours=(), peer=(32, 62), hung=False))
    assert (scoring.false_kills(run, PEER), scoring.false_kills(run, US)) == (1, 0)
    assert scoring.misses(run, US) == 0


def test_naming_no_rank_is_neither_right_nor_wrong():
    run = results(*(trial(named=named) for named in [(1,), (), (0,), (0, 1)]))
    assert scoring.ranks_named(run, US) == (1, 2)
    assert "rank 0 (WRONG)" in report.markdown(run)


@pytest.mark.parametrize(
    ("one", "claims"),
    [
        (trial(ours=(15,)), []),
        (trial(peer=()), []),
        (trial(ours=(15.1,)), ["20 times"]),
        (trial("spinning-rank", ours=(30,)), []),
        (trial("spinning-rank", ours=(30.1,)), ["10 times"]),
        (trial(ours=(16,), vllm=320), []),
        (trial(vllm=150), ["20 times"]),
        (trial("no-ptrace", ours=(30,)), []),
        (trial("no-ptrace", named=()), ["the rank named"]),
        (trial("start-up", ours=(90.1,)), ["the rank named"]),
        (trial("lone-spin", ours=(46,)), ["within 45 s"]),
        (trial("lone-spin", ours=(61,)), ["than Log grep", "within 45 s"]),
        (trial("in-engine-spin", ours=(40,), seconds=79), ["than Step counter"]),
        (trial(peer=(8,)), ["ahead"]),
        (trial("killed-worker", peer=(1,)), []),
        (trial(ours=(), peer=()), ["No miss", "20 times", "ahead"]),
        (trial(ours=(-1, 8)), ["No false kill"]),
        (trial("overload", hung=False), ["No false kill"]),
        (trial("nan", ours=(65,), cause="wrong-output", longest_wait=10), []),
        (trial("nonsense", ours=(35.1,), cause="wrong-output"), ["`wrong-output` within"]),
        (trial("nonsense-engine", cause="engine-stall"), ["`wrong-output` within"]),
        (trial("nan", ours=()), ["No miss", "`wrong-output` within"]),
        (slowed(180), []),
        (slowed(180.1), ["`slow` within"]),
        (slowed(), ["`slow` within"]),
        (slowed(-5, 90), ["`slow` within"]),
        (slowed(90, warning="stuck-request"), ["`slow` within"]),
        (slowed(90, killed_at=(120,)), ["No false kill", "`slow` within"]),
    ],
)
def test_targets(one, claims):
    assert all(words in claim for words, claim in zip(claims, missed(results(one)), strict=True))


@pytest.mark.parametrize(("relaunch", "vllm", "misses"), [(25, 300, 0), (26, 300, 1), (26, 320, 0)])
def test_an_outage_is_compared_with_a_plain_restart_of_the_same_run(relaunch, vllm, misses):
    outage = Outage(verdict=8, relaunch=relaunch, next_token=500)
    assert len(missed(results(trial(vllm=vllm), outage=outage))) == misses


def test_a_real_servers_pace_is_held_only_to_the_peers():
    run = results(trial("lone-spin", ours=(46,)))
    assert not missed(run.model_copy(update={"real": True}))


def test_a_watch_that_was_cut_short_is_no_miss_of_a_peer():
    run = results(trial("lone-spin", peer=(), seconds=70, is_cut_short=True))
    assert scoring.misses(run, PEER) == 0
    assert "> 70" in report.markdown(run)


def test_every_target_is_about_a_scenario_that_exists():
    assert {*scoring.SPEED_UPS, *scoring.RANK_NAMED_WITHIN, *scoring.BY_PACE} <= set(NAMES)


def test_a_target_that_was_not_run_is_not_met():
    assert {target.met for target in scoring.targets(results())} == {None}


def test_a_warning_is_reported_with_its_time_and_is_no_kill():
    run = results(slowed(95))
    assert "`slow` at 95 s" in report.markdown(run)
    assert scoring.false_kills(run, US) == 0


def test_the_chart_marks_a_miss():
    picture = ElementTree.fromstring(chart.svg(results(trial(peer=()))))
    assert {PEER, "8.0", "missed"} <= set(picture.itertext())


@pytest.mark.parametrize(
    ("run", "code", "words"),
    [
        (results(trial(), real_only=["prefill"]), 0, "`prefill`"),
        (results(slowed(95), simulator_only=["failing"]), 0, "`failing`"),
        (results(trial(ours=(16,))), 1, "MISSED"),
        (results(trial(), broken={"pause": "no server"}), 2, "BROKEN"),
    ],
)
def test_stored_results_are_judged_and_drawn_again(tmp_path, run, code, words):
    save(run, tmp_path / "run.json")
    assert load(tmp_path / "run.json") == run
    done = benchmark("--redraw", tmp_path / "run.json")
    assert (done.returncode, words in done.stdout) == (code, True)
    assert (tmp_path / "run.svg").read_text() == chart.svg(run)


def test_a_missing_peer_is_a_failure(tmp_path):
    done = benchmark("--out", tmp_path, env={"PEERS": str(tmp_path)})
    assert (done.returncode, "benchmarks/install" in done.stderr) == (2, True)


def test_a_line_is_read_once_and_whole(tmp_path):
    tail = Tail(log := tmp_path / "log")
    assert tail.new_lines() == []
    log.write_text("one\ntw")
    assert tail.new_lines() == ["one"]
    log.write_text("one\ntwo\n")
    assert (tail.new_lines(), tail.new_lines()) == (["two"], [])
