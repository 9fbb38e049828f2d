"""One two-rank server meets each fault in turn, under the default deadlines.

A script starts it, and keeps its port, its key and its size from the supervisor.
"""

import signal
import time

import pytest

from tests.e2e.real_vllm.server import RealVllm
from tests.harness import Daemon, alive, in_background, steady
from vllm_supervisor.simulator.faults import Fault

pytestmark = pytest.mark.xdist_group("serving")
KEY = "sk-real-51c0ffee"
POLICY = "{version: 1, recovery: {budget: {restarts: 20}, backoff: {factor: 1}}}"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("serving")
    faults = [
        Fault(kind, "step", rank, token=str(folder / f"{kind}-{rank}"))
        for kind, rank in [("spin", 0), ("spin", 1), ("raise", 1)]
    ]
    with RealVllm(
        folder, "-tp", "2", faults=faults, policy=POLICY, key=KEY, in_script=True
    ) as running:
        yield running
        processes = running.tree()
        assert running.stop() == 0
        assert not alive(processes)
        assert KEY not in str(running.events()) + str(running.incidents())


def mid_request(server, name):
    def strike(_):
        before = server.gauge("generation_tokens_total")
        in_background(server.complete, 500)
        server.wait_for(lambda: server.gauge("generation_tokens_total") > before + 10)
        (server.folder / name).touch()

    return strike


def test_rank_1_frozen_while_idle_also_as_an_observer_sees_it(server, report, tmp_path):
    eager = "{version: 1, hangs: {rank-stopped: {when: {rank_stopped_for: 1s}}}}"  # to be first
    options = ["--observe", "--url", f"http://127.0.0.1:{server.port}", "--log", server.stdout]
    with Daemon(tmp_path, (), options=options, policy=eager, patience=server.patience) as observer:
        assert server.wait_for_ranks(2) == observer.wait_for_ranks(2)
        # The first token does not end the compiling: the next requests bring new shapes.
        server.wait_for(lambda: server.metric("canaries_total", reply="answered") >= 3)
        incident = server.survive(lambda ranks: ranks[1].send_signal(signal.SIGSTOP), report)
        observed = observer.wait_for_incident(1, "recovered")
        assert (observed["cause"], observed["ranks"]) == ("silent-rank", [1])
        assert len(observer.incidents()) == 1
    assert (incident["cause"], incident["ranks"]) == ("silent-rank", [1])
    assert incident["action"] == "restart"
    frozen = next(process for process in incident["processes"] if process["rank"] == 1)
    assert frozen["status"] == "stopped"
    assert any("worker_busy_loop" in frame for frame in frozen["stack"])
    server.wait_for(lambda: "serving suspect recovering" in " ".join(server.states()))


@pytest.mark.variant
def test_engine_core_frozen(server, report):
    incident = server.survive(lambda ranks: ranks[0].parent().send_signal(signal.SIGSTOP), report)
    assert (incident["cause"], incident["ranks"]) == ("engine-stall", [])


def name_a_spinning_rank(server, report, rank):
    incident = server.survive(mid_request(server, f"spin-{rank}"), report)
    clues = incident, server.events("probe")  # only stacks name this rank, and py-spy may miss some
    assert (incident["cause"], incident["ranks"]) == ("silent-rank", [rank]), clues
    assert "launch_kernel" in incident["reason"], clues
    assert incident["rule"] == "silent-rank"  # the quickest, which needs every probe


@pytest.mark.variant
def test_a_rank_spins_in_the_middle_of_a_request(server, report):
    name_a_spinning_rank(server, report, 0)


def test_it_outlives_a_kill_a_freeze_and_an_upgrade_and_then_a_spinning_rank_is_named(
    server, report
):
    ranks, incidents = server.wait_for_ranks(2), len(server.incidents())
    pid = server.status()["pid"]
    server.tree()
    with steady(lambda: server.complete(4, timeout=60) == 4) as outcomes:

        def more_requests():
            wanted = len(outcomes) + 5
            server.wait_for(lambda: len(outcomes) >= wanted)

        server.stop(signal.SIGKILL)
        assert f"running unsupervised, as pid {pid}" in server.ask("status")
        began = time.monotonic()
        server.run()
        server.wait_until("serving", pid=pid)
        report("from a new run to ready", time.monotonic() - began)
        more_requests()

        server.process.send_signal(signal.SIGSTOP)
        try:
            before = len(outcomes)
            time.sleep(60)  # the fault itself
            assert len(outcomes) > before
            more_requests()
        finally:
            server.process.send_signal(signal.SIGCONT)
        server.logged("gap")
        server.wait_until("serving", pid=pid)

        with steady(server.ready):
            assert f"serving, pid {pid}" in server.ask("upgrade")
    print(f"{len(outcomes)} requests, all answered")
    assert (server.wait_for_ranks(2), len(server.incidents())) == (ranks, incidents)
    name_a_spinning_rank(server, report, 1)


@pytest.mark.variant
def test_a_rank_raises_and_stays_alive(server, report):
    incident = server.survive(mid_request(server, "raise-1"), report)
    assert (incident["cause"], incident["ranks"]) == ("silent-rank", [1])
    assert "the kernel returned an invalid result" in incident["reason"]


@pytest.mark.variant
def test_a_worker_is_killed(server, report):
    incident = server.survive(lambda ranks: ranks[1].kill(), report)
    assert (incident["cause"], incident["ranks"]) == ("worker-died", [1])


@pytest.mark.variant
def test_the_api_server_is_killed(server, report):
    incident = server.survive(lambda ranks: ranks[0].parent().parent().kill(), report)
    assert incident["cause"] == "server-killed"


@pytest.mark.variant
def test_a_restart_lets_a_long_request_finish(server):
    ranks, incidents = server.wait_for_ranks(2), server.incidents()
    restarts = server.status()["restarts"]
    hurried = POLICY.replace("version: 1,", "version: 1, stop: {unready_for: 0s, grace: 0s},")
    (server.folder / "policy.yaml").write_text(hurried)  # so that only the drain can save it
    server.process.send_signal(signal.SIGHUP)
    server.logged("reload")

    before, answer = server.gauge("generation_tokens_total"), in_background(server.complete, 300)
    server.wait_for(lambda: server.gauge("generation_tokens_total") > before + 10)
    server.ask("restart", "--drain", "10m")
    assert not server.ready()
    assert answer.result() == 300
    server.wait_until("serving", restarts=restarts + 1)
    assert server.logged("drained")[0]["reason"] == "no request is left"
    assert (alive(ranks), server.incidents()) == ([], incidents)
