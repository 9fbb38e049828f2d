"""Attaching to a container, finding its server, and restarting it."""

import signal
from contextlib import suppress

import psutil
import pytest

from tests.e2e.lab.engine import wait_for
from tests.e2e.real_docker.containers import SERVE, Server, attached, names, starts
from tests.harness import cli, free_port
from vllm_supervisor.simulator.faults import Fault


@pytest.mark.parametrize("options", [(), ("--tty", "--init")], ids=["plain", "tty-and-init"])
def test_a_running_server_is_taken_up_undisturbed_and_restarted_when_it_hangs(
    tmp_path, engine, options
):
    server = Server(engine, *options).up()
    container, started_at = server.life()
    with attached(tmp_path, engine) as daemon:
        ranks = daemon.wait_for_ranks(2)
        assert [rank.cmdline()[0] for rank in ranks] == ["VLLM::Worker_TP0", "VLLM::Worker_TP1"]
        assert daemon.status()["probes"]["stacks"]["working"]
        assert server.life() == (container, started_at)

        ranks[1].send_signal(signal.SIGSTOP)
        incident = daemon.wait_for_incident(1, "recovered")
        assert (incident["cause"], incident["ranks"]) == ("silent-rank", [1])
        frozen = next(each for each in incident["processes"] if each["rank"] == 1)
        assert (frozen["pid"], frozen["status"]) == (ranks[1].pid, "stopped")
        assert frozen["stack"]
        assert "Starting to load model..." in frozen["last_lines"]  # from before we attached
        assert incident["host"]["shm_total_bytes"] == 64 * 2**20
        assert server.answers()
        assert server.life()[0] == container
        assert (
            '"same": true'
            in cli(
                "replay",
                1,
                "--json",
                "--state-dir",
                daemon.state_dir,
                "--policy",
                tmp_path / "policy.yaml",
            ).stdout
        )


def test_the_phase_of_a_start_up_is_recovered_from_the_past_log(tmp_path, engine):
    server = Server(engine, faults=[Fault("sleep", "load")])
    with attached(tmp_path, engine) as first:
        first.wait_until("starting", phase="load")
    with attached(tmp_path, engine) as second:
        second.wait_until("starting", phase="load")
        assert second.wait_for(lambda: len(second.status()["ranks"]) == 2)
    assert server.is_running()


def test_a_second_supervisor_of_a_container_refuses_and_an_observer_is_let_in(tmp_path, engine):
    server = Server(engine)
    life = server.life()
    for name in ("second", "observer"):
        (tmp_path / name).mkdir()
    with attached(tmp_path, engine) as first:
        first.wait_until("serving")
        with attached(tmp_path / "second", engine, "--name", "other", name=life[0]) as second:
            assert second.exit_code() == 2
        assert "another supervisor" in second.stderr.read_text().splitlines()[-1]
        with attached(tmp_path / "observer", engine, "--observe") as observer:
            observer.wait_until("serving")
        first.wait_until("serving", restarts=0)
    assert server.life() == life


def test_stopping_or_killing_the_supervisor_leaves_the_server_serving(tmp_path, engine):
    server = Server(engine)
    life = server.life()
    for number, code in ((signal.SIGTERM, 0), (signal.SIGKILL, -9), (signal.SIGINT, 0)):
        with attached(tmp_path, engine) as daemon:
            daemon.wait_until("serving", restarts=0)
            assert daemon.stop(number) == code
        assert server.answers()
    assert server.life() == life


def test_a_supervisor_that_is_stopped_in_a_backoff_starts_the_server_first(tmp_path, engine):
    server = Server(engine)
    policy = "recovery: {backoff: {first: 1h, longest: 1h}}"
    with attached(tmp_path, engine, policy=policy) as daemon:
        ranks = daemon.wait_for_ranks(2)
        ranks[0].send_signal(signal.SIGSTOP)
        daemon.wait_for(lambda: not server.is_running())
        assert daemon.stop() == 0
    assert server.up().answers()


def test_a_server_on_the_host_s_network_or_an_unpublished_port_or_a_socket_is_found(
    tmp_path, engine
):
    Server(engine, "--network=host", name="host", command=[*SERVE[:3], "--port", free_port()])
    engine.docker("run", "-d", "--name", "unpublished", "lab-sim:1", *SERVE[:5])
    Server(engine, name="socket", command=[*SERVE[:3], "--uds", "/tmp/vllm.sock"])
    script = "echo 'exec vllm serve model --host 0.0.0.0 --port 9000' >/s; exec sh /s"
    engine.docker("run", "-d", "--name", "script", "-p", f"127.0.0.1:{free_port()}:9000", "lab-sim:1", "env", "X=1", "python3", "-c", f"import os; os.execlp('sh', 'sh', '-c', {script!r})")  # fmt: skip
    for name in names(engine):
        with attached(tmp_path, engine, name=name) as daemon:
            daemon.wait_until("serving", name, reason="it answers")


@pytest.mark.parametrize("driver", ["json-file", "none"])
def test_a_server_out_of_reach_is_not_taken_for_a_hung_one(tmp_path, engine, driver):
    server = Server(engine, f"--log-driver={driver}", command=SERVE[:3])  # on its own loopback
    life = server.life()
    with attached(tmp_path, engine) as daemon:
        daemon.logged("endpoint")
        assert "no HTTP endpoint is in reach" in daemon.status()["reason"]
    assert server.life() == life


def test_a_stuck_start_is_found_without_a_log(tmp_path, engine):
    Server(engine, "--log-driver=none", faults=[Fault("sleep", "load", rank=None)])
    policy = "hangs: {startup-stall: {when: {unexplained_for: 3s}, without: null}}"
    with attached(tmp_path, engine, policy=policy) as daemon:
        assert daemon.wait_for_incident(1)["cause"] == "startup-stall"
        assert "cannot read the container's log" in daemon.logged("docker")[0]["reason"]


def test_a_server_that_died_under_its_wrapper_before_we_attached_is_restarted(tmp_path, engine):
    server = Server(engine, command=["sh", "-c", f"{' '.join(SERVE)}; sleep 999"]).up()
    wait_for(lambda: "startup complete" in engine.logs("vllm"))
    for process in psutil.Process(server.inspect()["State"]["Pid"]).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            process.kill()
    policy = "hangs: {engine-gone: {when: {engine_gone_for: 1s, unexplained_for: 1s}}}"
    with attached(tmp_path, engine, policy=policy) as daemon:
        assert daemon.wait_for_incident(1, "recovered")["cause"] == "engine-died"


def test_without_the_host_s_pid_namespace_a_hang_is_still_found(tmp_path, engine):
    server = Server(engine).up()
    policy = "hangs: {engine-stall: {when: {unexplained_for: 3s}}}"
    wrapper = ["unshare", "--pid", "--fork", "--mount-proc", "--kill-child=SIGTERM"]
    with attached(tmp_path, engine, wrapper=wrapper, policy=policy) as daemon:
        probes = daemon.wait_until("serving")["probes"]
        assert "--pid=host" in probes["processes"]["problem"]
        top = psutil.Process(server.inspect()["State"]["Pid"])
        top.children(recursive=True)[-1].suspend()
        incident = daemon.wait_for_incident(1, "recovered")
        assert (incident["cause"], incident["ranks"]) == ("engine-stall", [])
        daemon.tree()[0].terminate()


def test_vllm_s_config_file_is_read_from_the_container(tmp_path, engine):
    (tmp_path / "vllm.yaml").write_text("port: 9000\n")
    run = ["--volume", f"{tmp_path}/vllm.yaml:/etc/vllm.yaml:ro", "--workdir", "/etc"]
    wrapper = "import os; os.execlp('vllm', 'vllm', 'serve', 'm', '--host=0.0.0.0', '--port=9000')"
    Server(engine, *run, command=["python3", "-c", wrapper, "serve", "m", "--config", "vllm.yaml"])
    with attached(tmp_path, engine) as daemon:
        daemon.wait_until("serving", reason="it answers")


def test_a_companion_container_s_log_names_the_cause(tmp_path, engine):
    server = Server(engine, faults=[Fault("sleep", "load")])
    line = "RuntimeError: sharable handle from a future version of torch"
    engine.docker("run", "-d", "--name", "lmcache", "lab-sim:1", "sh", "-c", f"until [ -e /go ]; do sleep 0.1; done; echo '{line}'")  # fmt: skip
    policy = "hangs: {fatal-error-at-start: {when: {error_for: 1s, unexplained_for: 1s}}}"
    options = ["--companion-container", "lmcache"]
    with attached(tmp_path, engine, *options, policy=policy) as daemon:
        daemon.wait_until("starting", phase="load")
        engine.docker("exec", "lmcache", "touch", "/go")
        incident = daemon.wait_for_incident(1)
        assert (incident["cause"], incident["evidence"][0]["log"]) == (
            "torch-ipc-mismatch",
            "lmcache",
        )
    assert starts(engine, "lmcache", since=server.inspect()["Created"]) == 1


def test_a_container_or_an_engine_that_is_not_there_is_bad_usage(tmp_path, engine):
    engine.docker("create", "--name", "vllm", "lab-sim:1", *SERVE)
    prefix = engine.inspect("vllm")["Id"][:2]

    def error(name, url=engine.url):
        done = cli("run", "--container", name, "--state-dir", tmp_path, env={"DOCKER_HOST": url})
        assert done.returncode == 2
        return done.stderr

    assert "no container is named vlm; did you mean 'vllm'?" in error("vlm")
    assert f"no container is named {prefix}" in error(prefix)
    assert "takes a container's name" in error("../../info")
    assert "No such file or directory" in error("vllm", f"unix://{tmp_path}/none.sock")
    assert "DOCKER_HOST takes an address" in error("vllm", "ssh://somewhere")
