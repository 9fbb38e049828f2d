"""A simulated server that answers badly, under the real daemon."""

import json
from contextlib import suppress

import pytest

from tests.harness import in_background, request
from tests.integration.simulated import QUICK, Simulated
from vllm_supervisor.simulator.faults import Fault

POLICY = (
    QUICK.replace(
        "hangs:\n",
        """hangs:
  wrong-output: {when: {wrong_output_for: 0.5s}}
  requests-failing: {when: {canary_failing_for: 1s}}
  crawl: {when: {crawling_for: 4s}}
""",
    )
    + """
speed: {period: 0.5s, crawl_step: 1s}
warnings: {slow: {when: {slow_for: 1s}}, stuck-request: {when: {request_stuck_for: 2s}}}
"""
)


def with_fault(folder, kind, *flags, policy=POLICY, **options):
    fault = Fault(kind, "step", 0, token=str(folder / "fault"), **options)
    return Simulated(folder, *flags, faults=[fault], policy=policy)


@pytest.mark.parametrize(
    ("kind", "flags", "cause"),
    [
        ("nan", [], "wrong-output"),
        ("garbage", ["--runner", "pooling"], "wrong-output"),
        ("error", [], "requests-failing"),
    ],
)
def test_a_restart_cures_bad_answers(tmp_path, kind, flags, cause):
    with with_fault(tmp_path, kind, *flags) as daemon:
        assert daemon.wait_until("serving")["probes"]["answers"]["working"]
        (tmp_path / "fault").touch()
        assert daemon.wait_for_incident(1, "recovered")["cause"] == cause
        assert json.loads(daemon.ask("replay", 1, "--json", "--policy", tmp_path / "policy.yaml"))[
            "same"
        ]


@pytest.mark.parametrize(("kind", "warning"), [("slow", "slow"), ("stuck", "stuck-request")])
def test_a_warning_shows_everywhere_and_costs_no_readiness(tmp_path, kind, warning):
    with with_fault(tmp_path, kind, seconds=0.3) as daemon:
        daemon.wait_until("serving")
        in_background(request, daemon.port, "/v1/completions", {"max_tokens": 10**5}, timeout=60)
        daemon.wait_for(lambda: daemon.metric("client_tokens_total") > 100)
        (tmp_path / "fault").touch()
        assert daemon.logged("warning")[0]["warning"] == warning
        assert daemon.metric("warning", warning=warning) == 1
        assert f"warning: {warning}" in daemon.ask("status")
        assert daemon.public_status()["targets"][0]["warnings"][0]["id"] == warning
        assert (daemon.ready(), daemon.incidents()) == (True, [])


def test_a_crawl_of_an_idle_server_is_a_hang(tmp_path):
    with with_fault(tmp_path, "slow", seconds=2) as daemon:
        daemon.wait_until("serving")
        (tmp_path / "fault").touch()
        assert daemon.wait_for_incident(1)["rule"] == "crawl"


def test_a_waiting_client_brings_the_canary_that_an_idle_server_does_not_get(tmp_path):
    policy = POLICY.replace("idle_canary_every: 0.3s", "idle_canary_every: 1h, keep_alive: 0.5s")
    policy = policy.replace("hangs:\n", "hangs:\n  engine-stall: {when: {unexplained_for: 2s}}\n")
    with with_fault(tmp_path, "sleep", policy=policy) as daemon:
        daemon.wait_for_ranks(1)
        scrapes = daemon.stdout.read_text().count("GET /metrics")
        (tmp_path / "fault").touch()
        daemon.wait_for(lambda: daemon.stdout.read_text().count("GET /metrics") > scrapes + 10)
        assert (tmp_path / "fault").exists()  # no request has reached the engine
        with suppress(ConnectionError):
            daemon.answers()
        assert daemon.wait_for_incident(1)["cause"] == "engine-stall"
