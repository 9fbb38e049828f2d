"""Wrong and slow answers under traffic, with the default policy."""

import json
import time
from contextlib import contextmanager

import pytest

from tests.e2e.real_vllm.server import CHAT_MODEL, MODEL, RealVllm, steady_traffic
from tests.harness import cli, in_background
from vllm_supervisor.simulator.faults import Fault

EMBEDDING = "sentence-transformers/all-MiniLM-L6-v2"
SCORING = "cross-encoder/ms-marco-MiniLM-L6-v2"


def case(*values, id):
    return pytest.param(*values, id=id, marks=pytest.mark.variant)


@pytest.mark.parametrize(
    ("model", "flags", "rank", "kinds"),
    [
        pytest.param(MODEL, [], 0, ["garbage"], id="nonsense"),
        case(CHAT_MODEL, ["--dtype", "bfloat16"], 0, ["nan", "garbage"], id="bfloat16"),
        case(MODEL, ["-dp", "2"], 1, ["nan", "garbage"], id="one-engine-of-two"),
        case(EMBEDDING, [], 0, ["nan", "garbage"], id="embedding"),
        case(SCORING, [], 0, ["nan", "garbage"], id="scoring"),
    ],
)
def test_wrong_output_is_found_and_a_restart_cures_it(tmp_path, report, model, flags, rank, kinds):
    faults = [Fault(kind, "step", rank, token=str(tmp_path / kind)) for kind in kinds]
    with RealVllm(tmp_path, *flags, model=model, faults=faults) as server, steady_traffic(server):
        for number, kind in enumerate(kinds, 1):
            assert server.wait_until("serving")["probes"]["answers"]["working"]
            server.wait_for(lambda: server.metric("client_requests_total") >= 10)
            (tmp_path / kind).touch()
            server.wait_for(lambda kind=kind: not (tmp_path / kind).exists())
            struck_at = time.time()
            incident = server.wait_for_incident(number, "recovered")
            report(f"verdict on {kind}", incident["at"] - struck_at)
            assert incident["cause"] == "wrong-output"
            assert incident["reason"].startswith("engine 1: ") == bool(rank)
            assert ("NaN" in incident["reason"]) == (kind == "nan")
            replayed = cli("replay", number, "--json", "--state-dir", server.state_dir)
            assert json.loads(replayed.stdout)["same"], replayed.stdout


@contextmanager
def slowed_under_traffic(folder, seconds, policy=None):
    """A server that has had its usual pace, and the time from which each step takes longer."""
    fault = Fault("slow", "step", 0, seconds=seconds, token=str(folder / "slow"))
    with RealVllm(folder, faults=[fault], policy=policy) as server, steady_traffic(server):
        server.wait_until("serving")
        server.wait_for(lambda: server.metric("client_requests_total") >= 10)
        (folder / "slow").touch()
        yield server, time.time()


@pytest.mark.variant
def test_slow_steps_are_a_warning_and_no_kill(tmp_path, report):
    with slowed_under_traffic(tmp_path, seconds=2) as (server, struck_at):
        (warning,) = server.wait_for(lambda: server.status()["warnings"])
        report("the warning", warning["since"] - struck_at)
        assert (warning["id"], server.metric("warning", warning="slow")) == ("slow", 1)
        assert (server.incidents(), "suspect" in server.states()) == ([], False)


@pytest.mark.variant
def test_a_crawl_is_a_hang_though_clients_keep_coming(tmp_path, report):
    policy = "{version: 1, hangs: {overdue-step: null}}"  # or the first step would get the verdict
    with slowed_under_traffic(tmp_path, seconds=40, policy=policy) as (server, struck_at):
        with steady_traffic(server, clients=4):  # each takes a block of the cache
            incident = server.wait_for_incident(1)
        report("the verdict", incident["at"] - struck_at)
        # Steps for requests that have timed out make no token, so a plain stall may come first.
        assert incident["cause"] == "engine-stall"
        assert server.events("patience") == []
        assert server.states().count("suspect") <= 2  # the first step's own work may end a doubt


@pytest.mark.variant
def test_an_idle_server_is_asked_seldom_and_a_client_s_hang_is_found(tmp_path, report):
    fault = Fault("spin", "step", 1, token=str(tmp_path / "spin"))
    with RealVllm(tmp_path, "-tp", "2", faults=[fault]) as server:
        server.wait_for_ranks(2)
        began, before = time.monotonic(), server.gauge("request_success_total")
        server.wait_for(lambda: server.metric("canaries_total", reply="answered") >= 6)
        asked = server.gauge("request_success_total") - before
        report("between our requests", (time.monotonic() - began) / asked)
        assert (asked, server.metric("client_tokens_total")) == (4, 0)

        def strike(_):
            (tmp_path / "spin").touch()
            in_background(server.complete)

        assert server.survive(strike, report)["ranks"] == [1]
