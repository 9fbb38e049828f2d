"""What the shipped config does with each kind of request."""

import re
import signal
from contextlib import suppress
from http.client import IncompleteRead

import pytest

from tests.e2e.balancer.haproxy import CONFIG, sent
from tests.e2e.balancer.stand_in import ENGINE_DEAD, TOKEN, end, stand_ins
from tests.e2e.lab.engine import wait_for
from tests.harness import request

MIB = 2**20


@pytest.fixture
def pair(tmp_path):
    with stand_ins(tmp_path) as both:
        yield both


def reply_to(client):
    response = client.getresponse()
    return response.status, response.read()


def hangs(call):
    call.replica.state = "suspect"


def dies_in_a_stream(call):
    call.begin_stream()
    call.send(ENGINE_DEAD)
    with suppress(ConnectionError):  # HAProxy may have given up on this replica already
        call.send(b"data: [DONE]\n\n")
        call.send(b"")


CRASHES = {
    "500": lambda call: call.reply(500),
    "closed": lambda call: call.close(),
    "closed after a stream's headers": lambda call: (call.begin_stream(), call.close()),
    "an error as a stream's first event": dies_in_a_stream,
}


def test_a_request_that_meets_a_crash_goes_to_the_other_replica(pair):
    proxy, fleet = pair
    for name, crash in CRASHES.items():
        with sent(proxy.port, name.encode()) as client:
            crash(first := fleet.next_call())
            (second := fleet.next_call()).reply()
            assert second.replica is not first.replica, name
            assert second.body == name.encode()
            assert reply_to(client) == (200, b"fine")


def test_a_replica_that_refuses_connections_costs_no_request(pair):
    proxy, fleet = pair
    end(fleet.replicas[0].server)
    for _ in range(4):
        with sent(proxy.port) as client:
            fleet.next_call().reply()
            assert reply_to(client) == (200, b"fine")


def test_a_bad_request_is_not_retried(pair):
    proxy, fleet = pair
    with sent(proxy.port) as client:
        fleet.next_call().reply(400, b"too long")
        assert reply_to(client) == (400, b"too long")
    with sent(proxy.port) as client:
        (call := fleet.next_call()).begin_stream()
        call.send(refusal := ENGINE_DEAD.replace(b"500", b"400"))
        call.send(b"")
        assert reply_to(client) == (200, refusal)


def with_a_third_replica(folder):
    """As the config's first lines say."""
    lines = []
    for line in CONFIG.read_text().splitlines():
        lines.append(line)
        if line.split()[:1] in (["server"], ["bind"]):
            copy = re.sub(r"\bb\b", "c", line).replace('_B"', '_C"')
            lines += [copy] * (copy != line)
    (folder / "three.cfg").write_text("\n".join([*lines, ""]))
    return folder / "three.cfg"


def test_a_deadly_request_reaches_two_of_three_replicas(tmp_path):
    with stand_ins(tmp_path, "abc", config=with_a_third_replica(tmp_path)) as (proxy, fleet):
        for kill in [*CRASHES.values(), hangs]:
            with sent(proxy.port) as client:
                kill(first := fleet.next_call())
                kill(second := fleet.next_call())
                assert first.replica is not second.replica
                assert client.getresponse().status in (500, 502)
                assert fleet.calls.empty()
        with sent(proxy.port) as client:
            (last := fleet.next_call()).reply()
            assert last.replica not in (first.replica, second.replica)
            assert reply_to(client) == (200, b"fine")


@pytest.mark.parametrize("size", [MIB, MIB + 2**15, 20 * MIB])
def test_a_body_of_any_size_is_served_and_one_of_a_mebibyte_is_retried(pair, size):
    proxy, fleet = pair
    body = bytes(range(256)) * (size // 256)
    with sent(proxy.port, body) as client:
        (call := fleet.next_call()).reply()
        assert (call.body == body, reply_to(client)) == (True, (200, b"fine"))
    with sent(proxy.port, body) as client:
        fleet.next_call().close()
        if size <= MIB:
            (call := fleet.next_call()).reply()
            assert (call.body == body, reply_to(client)) == (True, (200, b"fine"))
        else:
            assert (client.getresponse().status, fleet.calls.empty()) == (502, True)


def test_a_stream_without_a_token_is_retried_and_each_token_is_passed_on_alone(pair):
    proxy, fleet = pair
    with sent(proxy.port) as client:
        (first := fleet.next_call()).begin_stream()
        hangs(first)
        (second := fleet.next_call()).begin_stream()
        assert second.replica is not first.replica
        assert first.is_cut(within=60)
        second.send(TOKEN)
        response = client.getresponse()
        for _ in range(3):
            assert response.read(len(TOKEN)) == TOKEN
            second.send(TOKEN)
        second.send(b"")
        assert response.read() == TOKEN


def test_a_stream_that_has_begun_breaks_off_and_is_not_repeated(pair):
    proxy, fleet = pair
    with sent(proxy.port) as client:
        (call := fleet.next_call()).begin_stream()
        call.send(TOKEN)
        response = client.getresponse()
        assert response.read(len(TOKEN)) == TOKEN
        hangs(call)
        with pytest.raises(IncompleteRead):
            response.read()
        assert fleet.calls.empty()


@pytest.mark.parametrize("state", ["recovering", "stopped", "held"])
def test_an_unready_replica_that_is_not_suspect_finishes_its_stream(pair, state):
    proxy, fleet = pair
    with sent(proxy.port) as client:
        (call := fleet.next_call()).begin_stream()
        call.send(TOKEN)
        call.replica.state = state
        proxy.wait_until("ready", {"a", "b"} - {call.replica.name})
        proxy.wait_for_checks(4)
        with sent(proxy.port), sent(proxy.port), sent(proxy.port):
            assert call.replica not in [fleet.next_call().replica for _ in range(3)]
        call.send(TOKEN)
        call.send(b"")
        assert reply_to(client) == (200, 2 * TOKEN)


def test_with_none_ready_nothing_is_cut_and_any_healthy_replica_is_used(pair):
    proxy, fleet = pair
    with sent(proxy.port) as client:
        call = fleet.next_call()
        assert request(proxy.port, "/ready")[0] == 200
        for replica in fleet.replicas:
            replica.state = "suspect"
        proxy.wait_until("ready", "")
        assert request(proxy.port, "/ready")[0] == 503
        # This is also longer than any of the config's timeouts that are counted in seconds.
        proxy.wait_for_checks(6)
        call.reply()
        assert reply_to(client) == (200, b"fine")

    fleet.replicas[0].is_healthy = False
    proxy.wait_until("replicas", ["b-unready"])
    with sent(proxy.port) as client:
        (call := fleet.next_call()).reply()
        assert (call.replica.name, reply_to(client)) == ("b", (200, b"fine"))

    fleet.replicas[1].is_healthy = False
    proxy.wait_until("replicas", "")
    with sent(proxy.port) as client:
        assert client.getresponse().status == 503


def test_a_replica_without_a_supervisor_is_judged_by_its_health(pair):
    proxy, fleet = pair
    end(fleet.replicas[0].supervisor)
    proxy.wait_until("supervisors", "b")
    assert proxy.up("ready") == {"a", "b"}
    fleet.replicas[0].is_healthy = False
    proxy.wait_until("ready", "b")


def test_a_request_outlasts_a_reload_and_keeps_its_retry(pair):
    proxy, fleet = pair
    with sent(proxy.port) as client:
        call = fleet.next_call()
        proxy.process.send_signal(signal.SIGUSR2)
        wait_for(lambda: "Proxy clients stopped" in proxy.log(), explain=proxy.log)
        proxy.wait_until("ready", "ab")
        assert not call.is_cut()
        call.close()
        fleet.next_call().reply()
        assert reply_to(client) == (200, b"fine")


@pytest.mark.parametrize("streams", [False, True])
def test_a_client_that_leaves_frees_its_replica(pair, streams):
    proxy, fleet = pair
    with sent(proxy.port):
        call = fleet.next_call()
        if streams:
            call.begin_stream()
        assert not call.is_cut()
    assert call.is_cut(within=30)
    proxy.wait_for_checks(1)
    assert fleet.calls.empty()
