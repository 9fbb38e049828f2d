"""HAProxy before two simulated servers, each under the real daemon."""

import signal
from contextlib import ExitStack, contextmanager

import pytest

from tests.e2e.balancer.haproxy import CONFIG, balancer, complete, edited, problems, traffic
from tests.e2e.lab.engine import wait_for
from tests.harness import SUPERVISOR, counted, in_background
from tests.integration.simulated import Simulated
from vllm_supervisor.simulator.faults import Fault

POLICY = """
version: 1
probes: {interval: 0.5s}
doubts: {engine-stopped: {when: {engine_stopped_for: 0.5s}}}
hangs: {engine-stopped: {when: {engine_stopped_for: %s}}}
recovery: {backoff: {first: 0s}}
stop: {unready_for: 2s, grace: 1m, failed_grace: 0.2s}
"""
STEP = 0.05
SHORT = {"max_tokens": 4}
LONG = {"max_tokens": int(8 / STEP)}  # outlasts the checks that would have it cut


@contextmanager
def supervised(folder, *, verdict_after="2s", faults=(), config=CONFIG, program=SUPERVISOR):
    options = {"policy": POLICY % verdict_after, "program": program, "faults": faults}
    with ExitStack() as stack:
        daemons = {}
        for name in "ab":
            (folder / name).mkdir()
            daemon = Simulated(folder / name, env={"SIMULATED_STEP_SECONDS": str(STEP)}, **options)
            daemons[name] = stack.enter_context(daemon)
        for daemon in daemons.values():
            daemon.wait_until("serving")
            daemon.tree()  # noted now, as a killed supervisor has no children
        ports = {name: (daemon.port, daemon.listen) for name, daemon in daemons.items()}
        proxy = stack.enter_context(balancer(folder, ports, config))
        proxy.wait_until("ready", "ab")
        yield proxy, *daemons.values()


def wait_for_more(daemon, name, more):
    wanted = counted(daemon, name) + more
    wait_for(lambda: counted(daemon, name) >= wanted)


def wait_for_clients(*daemons):
    """Until each has served more requests than a check of its answers could account for."""
    for daemon in daemons:
        wait_for_more(daemon, "request_success_total", 8)


def freeze(daemon):
    next(p for p in daemon.tree() if p.name().startswith("VLLM::Engine")).suspend()


def failures_in_a_hang(folder, **options):
    with supervised(folder, **options) as (proxy, a, b), traffic(proxy.port, SHORT) as outcomes:
        wait_for_clients(a, b)
        freeze(a)
        assert a.wait_for_incident(1, "recovered")["cause"] == "engine-stall"
        proxy.wait_until("ready", "ab")
        wait_for_clients(a)
    return problems(outcomes)


def test_no_request_fails_while_a_replica_hangs_and_is_restarted(tmp_path):
    assert failures_in_a_hang(tmp_path) == []


def test_without_the_retry_the_same_hang_fails_requests(tmp_path):
    config = edited(tmp_path, "retries 1", "retries 0")
    assert "status 502" in failures_in_a_hang(tmp_path, config=config)


def test_requests_leave_a_suspect_replica_before_any_verdict(tmp_path):
    with supervised(tmp_path, verdict_after="10m") as (proxy, a, b):
        with traffic(proxy.port, SHORT, timeout=30) as outcomes:
            wait_for_clients(a, b)
            freeze(a)
            proxy.wait_until("vllm", "b")
        assert (problems(outcomes), a.status()["state"], a.incidents()) == ([], "suspect", [])


def test_no_request_fails_while_a_replica_crashes_and_is_restarted(tmp_path):
    trigger = tmp_path / "crash"
    fault = Fault("crash", "poison", rank=0, token=str(trigger))
    with supervised(tmp_path, faults=[fault]) as (proxy, a, b):
        with traffic(proxy.port, SHORT) as outcomes:
            wait_for_clients(a, b)
            trigger.touch()
            outcomes.append(complete(proxy.port, {"prompt": "word " * fault.prompt_tokens}, 60))
            crashed = wait_for(lambda: next((d for d in (a, b) if d.incidents()), None))
            crashed.wait_for_incident(1, "recovered")
            wait_for_clients(crashed)
        assert problems(outcomes) == []


@contextmanager
def long_requests(proxy, *daemons):
    """One on each replica. With the config's retry taken out, a cut would fail them."""
    answers = [in_background(complete, proxy.port, LONG, 120) for _ in daemons]
    for daemon in daemons:
        wait_for_more(daemon, "generation_tokens_total", 20)
    yield
    assert problems(answer.result() for answer in answers) == []


@pytest.mark.parametrize("how", ["restart", "SIGTERM"])
def test_a_draining_replica_finishes_its_requests_and_gets_no_more(tmp_path, how):
    config = edited(tmp_path, "retries 1", "retries 0")
    with supervised(tmp_path, config=config) as (proxy, a, b):
        with long_requests(proxy, a, b):
            a.ask("restart") if how == "restart" else a.process.terminate()
            proxy.wait_until("ready", "b")
            with traffic(proxy.port, SHORT) as outcomes:
                # It would never be idle if it still got requests.
                assert a.logged("drained")[0]["reason"] == "no request is left"
        assert problems(outcomes) == []
        if how == "restart":
            proxy.wait_until("ready", "ab")


def test_nothing_is_cut_while_the_supervisors_are_upgraded_frozen_killed_and_started(tmp_path):
    config = edited(tmp_path, "retries 1", "retries 0")
    with supervised(tmp_path, config=config) as (proxy, a, b):
        servers = [a.status()["pid"], b.status()["pid"]]
        with long_requests(proxy, a, b), traffic(proxy.port, SHORT) as outcomes:
            assert "has taken over" in a.ask("upgrade")
            a.process.send_signal(signal.SIGSTOP)
            b.stop(signal.SIGKILL)
            proxy.wait_until("supervisors", "")
            wait_for_clients(a, b)
            assert proxy.up("ready") == {"a", "b"}
            a.stop(signal.SIGKILL)
            a.run()
            b.run()
            assert [daemon.wait_until("serving")["pid"] for daemon in (a, b)] == servers
            proxy.wait_until("supervisors", "ab")
            wait_for_clients(a, b)
        assert problems(outcomes) == []
