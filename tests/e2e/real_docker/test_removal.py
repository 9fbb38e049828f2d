"""Containers that go away: by --rm, or by the operator's hand just as we would start them."""

import signal
from functools import partial

import pytest

from tests.e2e.lab.engine import wait_for
from tests.e2e.real_docker.containers import RECURRING_HANG, Server, attached, names
from tests.e2e.real_docker.relay import Relay
from tests.harness import in_background

NO_RESTART = "causes: {silent-rank: {restart: last}}\n"
NO_HURRY = "recovery: {backoff: {first: 5min, longest: 5min}}\n"
GONE = "there is no container of this name"


def make_slow_to_remove(engine):
    engine.docker("exec", "vllm", "sh", "-c", "cd /tmp && seq 8000 | xargs mkdir")


def crash(daemon):
    daemon.wait_for_ranks(2)[0].parent().parent().kill()


def causes(daemon):
    return [incident["cause"] for incident in daemon.incidents()]


def test_a_container_made_with_rm_is_cured_rebuilt_and_let_go(tmp_path, engine):
    server = Server(engine, "--rm", "-v", "/data", faults=[RECURRING_HANG])
    engine.docker("exec", "vllm", "touch", "/data/kept")
    with attached(tmp_path, engine, policy=NO_RESTART) as daemon:
        daemon.wait_until("serving", remedies=["no-p2p"])
        assert names(engine) == ["vllm"]
        assert server.inspect()["HostConfig"]["AutoRemove"]

        make_slow_to_remove(engine)
        crash(daemon)
        daemon.wait_for_incident(2, "recovered")
        assert server.answers()
        engine.docker("exec", "vllm", "ls", "/data/kept")

        server.docker("stop")
        daemon.wait_until("stopped", reason=GONE)
        assert (names(engine), causes(daemon)) == ([], ["silent-rank", "server-killed"])


@pytest.mark.parametrize("lost", ["as-it-comes", "before", "after"])
def test_its_restart_is_one_incident_even_if_docker_removes_it_instead(tmp_path, engine, lost):
    server = Server(engine, "--rm")

    def lose(when, request):
        if when == lost and "/restart" in request:
            server.docker("rm", "--force")

    relay = Relay(engine, partial(lose, "before"), partial(lose, "after"))
    with relay, attached(tmp_path, engine, url=relay.url) as daemon:
        daemon.wait_for_ranks(2)[1].suspend()
        daemon.wait_for_incident(1, "recovered")
        assert (causes(daemon), names(engine)) == (["silent-rank"], ["vllm"])
        assert server.answers()
    assert "/restart" in next(each for each in relay.requests if not each.startswith("GET"))


def test_a_restart_that_succeeds_with_the_removal_under_way_is_made_good(tmp_path, engine):
    server = Server(engine, "--rm")
    make_slow_to_remove(engine)

    def lose(request):
        if "/restart" in request:
            in_background(server.docker, "rm", "--force")
            wait_for(lambda: "for removal" in engine.logs("vllm") or not names(engine))

    with Relay(engine, after=lose) as relay, attached(tmp_path, engine, url=relay.url) as daemon:
        daemon.wait_for_ranks(2)[1].suspend()
        daemon.wait_for_incident(1, "recovered")
        assert (causes(daemon), names(engine)) == (["silent-rank"], ["vllm"])
        assert server.answers()


def test_the_next_supervisor_rebuilds_a_stand_in_that_crashed_and_went(tmp_path, engine):
    server = Server(engine, "--rm", faults=[RECURRING_HANG])
    with attached(tmp_path, engine, policy=NO_RESTART) as daemon:
        daemon.wait_until("serving", remedies=["no-p2p"])
    with attached(tmp_path, engine, policy=NO_HURRY) as daemon:
        crash(daemon)
        daemon.wait_for_incident(2)
        wait_for(lambda: not names(engine))
        daemon.stop(signal.SIGKILL)
    with attached(tmp_path, engine) as daemon:
        daemon.wait_until("serving", remedies=["no-p2p"])
        assert server.answers()


def test_the_next_supervisor_leaves_one_that_the_operator_removed(tmp_path, engine):
    server = Server(engine, "--rm")
    with attached(tmp_path, engine, policy="causes: {server-killed: {restart: never}}") as daemon:
        crash(daemon)
        daemon.wait_until("failed")
    assert not server.is_running()
    server.docker("rm")
    with attached(tmp_path, engine) as daemon:
        daemon.wait_until("stopped", reason=GONE)
        assert not names(engine)


@pytest.mark.parametrize("policy", ["", NO_RESTART], ids=["restart", "remedy"])
def test_a_removal_under_way_when_the_relaunch_is_due_is_respected(tmp_path, engine, policy):
    server = Server(engine)
    make_slow_to_remove(engine)

    def remove(request):
        if "/stop" in request:
            in_background(server.docker, "rm")
            status = ("ps", "--all", "--format", "{{.State}}")
            wait_for(lambda: engine.docker(*status) in ("removing", ""))

    relay = Relay(engine, after=remove)
    with relay, attached(tmp_path, engine, url=relay.url, policy=policy) as daemon:
        daemon.wait_for_ranks(2)[1].suspend()
        daemon.wait_for_incident(1, "interrupted")
        wait_for(lambda: not names(engine))
        assert causes(daemon) == ["silent-rank"]


def test_a_removal_just_before_the_start_is_no_failure(tmp_path, engine):
    server = Server(engine)

    def remove(request):
        if "/start" in request:
            server.docker("rm")

    with Relay(engine, remove) as relay, attached(tmp_path, engine, url=relay.url) as daemon:
        daemon.wait_for_ranks(2)[1].suspend()
        daemon.wait_for_incident(1, "interrupted")
        assert (causes(daemon), names(engine)) == (["silent-rank"], [])
