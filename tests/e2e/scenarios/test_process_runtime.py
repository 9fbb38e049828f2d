"""Owning a process tree: output, signals, orphans and leftovers."""

import asyncio
import mmap
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack
from multiprocessing.shared_memory import SharedMemory

import psutil
import pytest

from tests.harness import SUPERVISOR, alive, free_port, shm_files_of
from tests.integration.simulated import QUICK, Simulated, python, script
from vllm_supervisor.model.launch import Endpoint
from vllm_supervisor.model.observations import ProcessesSampled, ProcessSample
from vllm_supervisor.policy.loading import load_policy
from vllm_supervisor.runtimes.addresses import address_in_use
from vllm_supervisor.runtimes.shm import SHM, ShmFiles
from vllm_supervisor.runtimes.tree import ProcessTree, RayWorkers
from vllm_supervisor.system import procfs
from vllm_supervisor.system.waiting import wait_until

IDLE = "import time; time.sleep(600)"


def printed(daemon, text):
    return daemon.wait_for(lambda: text.encode() in daemon.stdout.read_bytes())


def test_output_passes_through_unchanged_and_before_its_line_ends(tmp_path):
    odd = b"\x1b[36mcolour\x1b[0m\r\n\xff\x00 invalid\r50%|" + b"x" * 300_000 + b" no newline"
    (tmp_path / "odd").write_bytes(odd)
    code = f"import sys; sys.stdout.buffer.write(open('{tmp_path}/odd', 'rb').read())"
    with script(
        tmp_path, python(f"{code}; print('\\rbar', end='', file=sys.stderr); {IDLE}")
    ) as daemon:
        daemon.wait_for(lambda: daemon.stdout.read_bytes() == odd)
        daemon.wait_for(lambda: b"\rbar" in daemon.stderr.read_bytes())
        daemon.stop()
    assert daemon.states()[-1] == "stopped"  # our own line began on a line of its own


def test_a_stalled_reader_of_our_output_stalls_neither_us_nor_the_server(tmp_path):
    done = tmp_path / "done"
    flood = (
        f"import os; [os.write(1, b'x' * 2**20) for _ in range(40)]; open('{done}', 'w'); {IDLE}"
    )
    os.mkfifo(tmp_path / "pipe")
    unread = os.open(tmp_path / "pipe", os.O_RDWR)
    wrapper = ["sh", "-c", f'exec "$@" >{tmp_path}/pipe', "sh"]
    with script(tmp_path, python(flood), wrapper=wrapper) as daemon:
        daemon.wait_for(done.exists)
        assert daemon.status()["state"] == "starting"
        daemon.logged("output")
        assert daemon.stop() == 0
    os.close(unread)


ECHO_SIGNALS = """
import signal, sys, time
def echo(number, _):
    print(signal.Signals(number).name)
    if number == signal.SIGINT: sys.exit(1)
for number in (signal.SIGUSR1, signal.SIGINT, signal.SIGHUP, signal.SIGTERM):
    signal.signal(number, echo)
print("ready")
time.sleep(600)
"""


def test_signals_are_forwarded_and_a_requested_stop_is_no_failure(tmp_path):
    with script(tmp_path, python(ECHO_SIGNALS)) as daemon:
        printed(daemon, "ready")
        daemon.process.send_signal(signal.SIGHUP)
        daemon.process.send_signal(signal.SIGUSR1)
        printed(daemon, "SIGUSR1")
        assert daemon.stop(signal.SIGINT) == 0
    assert daemon.stdout.read_text().split() == ["ready", "SIGUSR1", "SIGINT"]
    assert not daemon.incidents()


def test_a_second_request_to_stop_ends_the_grace(tmp_path):
    with script(tmp_path, python(ECHO_SIGNALS), policy="{version: 1, stop: {grace: 1h}}") as daemon:
        printed(daemon, "ready")
        processes = daemon.tree()
        daemon.process.terminate()
        printed(daemon, "SIGTERM")
        assert daemon.stop() == 0
        assert not alive(processes)


def test_what_ignores_term_or_leaves_the_session_is_ended_but_no_bystander(tmp_path):
    escape = shlex.join(
        python(f"import setproctitle as t; t.setproctitle('x'); print('titled'); {IDLE}")
    )
    escape = f"trap '' TERM; (setsid {escape} & echo escaped $!); sleep 600 & wait"
    with subprocess.Popen(["sleep", "600"]) as bystander:
        try:
            with script(tmp_path, ["bash", "-c", escape]) as daemon:
                printed(daemon, "titled")
                processes = daemon.tree()
                assert int(daemon.stdout.read_text().split()[1]) in {p.pid for p in processes}
                assert daemon.stop() == 0
                assert not alive(processes)
            assert bystander.poll() is None
        finally:
            bystander.kill()


def test_a_pid_with_another_start_time_is_not_ours():
    with subprocess.Popen(["sleep", "600"], start_new_session=True) as stranger:
        tree = ProcessTree(stranger.pid, {stranger.pid: procfs.stat(stranger.pid).started - 1})
        tree.send(signal.SIGKILL, [stranger.pid])
        assert tree.scan() == []
        stranger.terminate()
    assert stranger.returncode == -signal.SIGTERM


def test_a_new_supervisor_clears_what_a_killed_one_left_and_no_more(tmp_path):
    port = free_port()
    with Simulated(tmp_path, "-tp", "2", port=port) as first:
        ranks = first.wait_for_ranks(2)
        processes, files = first.tree(), shm_files_of(ranks)
        foreign = SharedMemory(create=True, size=16)
        foreign.close()
        first.stop(signal.SIGKILL)
        assert alive(ranks) == ranks
        with Simulated(tmp_path, "-tp", "2", port=port, options=["--name", "new"]) as second:
            second.wait_until("serving")
            assert not alive(processes)
            assert not [path for path in files if path.exists()]
            assert not second.incidents()
        assert os.path.exists(f"/dev/shm/{foreign.name}")  # noqa: PTH110
        foreign.unlink()


@pytest.mark.parametrize(
    ("name", "is_removed"),
    [
        ("psm_{}", True),
        ("nccl-{}", True),
        ("vllm_mm_{}", True),
        ("vllm_offload_{}.mmap", True),
        ("vllm_dist_{}-tp:0-[0-1]-cpushm_1", True),
        ("{}-pp:0-[0-2]-cpushm_0", True),
        ("model-{}.safetensors", False),
    ],
)
def test_of_the_files_that_a_server_has_made_only_vllm_s_own_kinds_are_removed(name, is_removed):
    files = ShmFiles(load_policy().processes.shm_files, {})
    path = SHM / name.format(os.getpid())
    path.write_bytes(b"shared")
    with path.open("r+b") as file, mmap.mmap(file.fileno(), 0):
        files.claim([os.getpid()])
    files.remove()
    was_removed = not path.exists()
    path.unlink(missing_ok=True)
    assert was_removed is is_removed


def test_a_port_that_another_process_holds_is_left_alone_and_outlasted(tmp_path):
    holder = socket.create_server(("127.0.0.1", port := free_port()))
    policy = QUICK.replace("first: 0s", "first: 0.05s")
    with holder, Simulated(tmp_path, port=port, policy=policy) as daemon:
        daemon.logged("retry", 2)
        assert "another --port" in daemon.status()["advice"][0]
        assert not daemon.stdout.read_text()
        holder.close()
        assert daemon.wait_until("serving")["remedies"] == []
    assert [incident["cause"] for incident in daemon.incidents()] == ["port-in-use"] * 3
    assert f"(pid {os.getpid()})" in daemon.incidents()[0]["reason"]
    assert len(daemon.events("give-up")) == 1


def test_a_command_that_cannot_be_executed_is_an_incident(tmp_path):
    (tmp_path / "start").write_text("#!/no/such/interpreter\n")
    (tmp_path / "start").chmod(0o755)
    with script(tmp_path, [tmp_path / "start"]) as daemon:
        assert daemon.wait_for_incident(1)["cause"] == "launch-failed"


def test_as_pid_1_it_reaps_orphans_and_stays_alive_after_giving_up(tmp_path):
    own_namespace = ["unshare", "--map-root-user", "--pid", "--kill-child", "--mount-proc"]
    try:
        subprocess.run([*own_namespace, "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        if os.environ.get("CI"):
            raise
        pytest.skip("this machine does not let us make a PID namespace")
    command = ["sh", "-c", "(true &); (sleep 600 &); exit 0"]
    with script(tmp_path, command, wrapper=own_namespace) as daemon:
        daemon.wait_until("failed", restarts=2)
        (init,) = psutil.Process(daemon.process.pid).children()
        daemon.wait_for(lambda: not init.children())  # zombies count as children
        assert not daemon.ready()
        assert daemon.status()["next"]["step"] == "another attempt"
        init.terminate()
        assert daemon.exit_code() == 0


def test_events_are_readable_on_a_terminal(tmp_path):
    (tmp_path / "policy.yaml").write_text(QUICK)
    argv = [*SUPERVISOR, "run", "--state-dir", tmp_path, "--listen", "127.0.0.1:0"]
    argv += ["--url", f"http://127.0.0.1:{free_port()}", "--policy", tmp_path / "policy.yaml"]
    argv += python(r"print('vllm: error: \x1b]0;title\x07'); exit(1)")
    ours, theirs = os.openpty()
    env = os.environ | {"NO_COLOR": "1"}
    assert subprocess.run(argv, stdout=subprocess.DEVNULL, stderr=theirs, env=env).returncode == 3
    os.close(theirs)
    with os.fdopen(ours, "rb", buffering=0) as terminal:
        screen = terminal.read(2**16).decode()
    assert r"supervisor verdict    vllm: error: \x1b]0;title\x07 (the server exited" in screen
    assert "\x1b" not in screen


def test_what_a_server_started_after_its_supervisor_died_is_cleared_too(tmp_path):
    go, pid_file = tmp_path / "go", tmp_path / "pid"
    late = f"echo up; until [ -e {go} ]; do sleep 0.05; done; sleep 600 & echo $! >{pid_file}"
    with script(tmp_path, ["sh", "-c", late]) as first:
        printed(first, "up")
        first.wait_for(lambda: b"SUPERVISED_LAUNCH" in (first.state_dir / "state.db").read_bytes())
        root = psutil.Process(first.status()["pid"])
        first.stop(signal.SIGKILL)
        go.touch()
        asyncio.run(wait_until(lambda: not alive([root]), 30))
        orphan = psutil.Process(int(pid_file.read_text()))
    with script(tmp_path, python(f"print('up'); {IDLE}")) as second:
        printed(second, "up")
        assert not alive([orphan])
        assert second.logged("leftovers")[0]["pids"] == [orphan.pid]


def test_a_copy_of_a_live_supervisor_s_state_gives_no_claim_to_its_server(tmp_path):
    command = python(f"print('up'); {IDLE}")
    with script(tmp_path, command) as first:
        printed(first, "up")
        database = first.state_dir / "state.db"
        first.wait_for(lambda: b"SUPERVISED_LAUNCH" in database.read_bytes())
        (tmp_path / "copy" / "state").mkdir(parents=True)
        shutil.copy(database, tmp_path / "copy" / "state")
        with script(tmp_path / "copy", command) as second:
            printed(second, "up")
            assert not second.events("leftovers") + second.events("store")
        assert not first.incidents()


def test_an_address_is_taken_before_its_holder_listens_and_free_once_it_has_gone(tmp_path):
    tcp, unix = Endpoint("127.0.0.1", free_port()), Endpoint("", 0, str(tmp_path / "s"))
    with socket.socket() as loading, socket.socket(socket.AF_UNIX) as loading_unix:
        loading.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        loading.bind((tcp.host, tcp.port))
        loading_unix.bind(unix.unix_socket)
        assert all((address_in_use(tcp), address_in_use(unix), (tmp_path / "s").exists()))
        loading.listen()
        with socket.create_connection((tcp.host, tcp.port)):
            loading.accept()[0].close()  # which leaves the port in TIME_WAIT
    assert not any((address_in_use(tcp), address_in_use(unix), (tmp_path / "s").exists()))


def test_ctrl_c_reaches_a_server_below_a_shell(tmp_path):
    with script(tmp_path, ["bash", "-c", f"{shlex.join(python(ECHO_SIGNALS))}; true"]) as daemon:
        printed(daemon, "ready")
        assert daemon.stop(signal.SIGINT) == 0
    assert daemon.stdout.read_text().split() == ["ready", "SIGINT"]


def test_closed_standard_descriptors_do_no_harm(tmp_path):
    wrapper = ["sh", "-c", 'exec "$@" <&- >&- 2>&-', "sh"]
    with Simulated(tmp_path, wrapper=wrapper) as daemon:
        assert daemon.wait_until("serving")["restarts"] == 0


def test_a_ray_worker_is_found_also_if_it_speaks_up_after_its_peer():
    titled = "import setproctitle as s; s.setproctitle('ray::RayWorkerProc'); print(); input()"
    own, outsiders = ProcessesSampled((ProcessSample(1, 0, 0, "vllm"),)), RayWorkers()
    with ExitStack() as stack:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        argv = [sys.executable, "-u", "-c", titled]
        workers = [stack.enter_context(subprocess.Popen(argv, **pipes)) for _ in range(2)]
        pids = [worker.pid for worker in workers if worker.stdout.readline()]
        for known in (pids[:1], pids):
            sample = asyncio.run(outsiders.added_to(own, known, load_policy()))
            assert {process.pid for process in sample.processes} == {1, *known}
