"""The server outlives its supervisor: a kill, a freeze, an upgrade, a deleted state directory."""

import json
import os
import shutil
import signal
import subprocess
import sys

import psutil
import pytest

from tests.harness import SUPERVISOR, alive, cli, in_background, request, shm_files_of, steady
from tests.integration.simulated import QUICK, Simulated, python, script
from vllm_supervisor.cli.stored_status import running_servers
from vllm_supervisor.simulator.faults import Fault
from vllm_supervisor.store.directory import StateDirectory

OWN_PIDS = ["unshare", "--map-root-user", "--pid", "--kill-child", "--mount-proc"]


def stored_status(daemon):
    return json.loads(daemon.ask("status", "--json"))["targets"][0]


def wait_for_record(daemon):
    """The server's pid, once that is on the disk."""
    daemon.logged("launch")
    return daemon.wait_for(lambda: running_servers(StateDirectory(daemon.state_dir)))["vllm"]


def test_the_next_run_adopts_the_server_and_names_the_rank_of_a_later_hang(tmp_path):
    faults = [Fault("spin", "step", 1, token=str(tmp_path / "spin"))]
    with Simulated(tmp_path, "-tp", "2", faults=faults) as first:
        first.wait_until("serving")
        first.ask("restart", "--drain", "0s")
        pid = first.wait_until("serving", restarts=1)["pid"]
        processes = first.tree()
        with steady(first.answers):
            first.stop(signal.SIGKILL)
            assert stored_status(first).items() >= {"state": "unsupervised", "pid": pid}.items()
            assert "running unsupervised" in first.ask("status")
            request(first.port, "/while-nobody-watched")
            env = {"INVOCATION_ID": "another"}
            second = Simulated(tmp_path, "-tp", "2", faults=faults, port=first.port, env=env)
            second.wait_until("serving", pid=pid, restarts=1)
        with second:
            second.wait_for(lambda: "/while-nobody-watched" in second.stdout.read_text())
            assert "API server version" not in second.stdout.read_text()
            assert second.logged("attach")[0]["reason"] == "as given"
            (tmp_path / "spin").touch()
            incident = second.wait_for_incident(1, "recovered")
            assert (incident["cause"], incident["ranks"]) == ("silent-rank", [1])
            assert not alive(processes)
        assert stored_status(second)["state"] == "stopped"


def test_a_changed_command_replaces_the_server_after_its_request(tmp_path):
    with Simulated(tmp_path) as first:
        first.wait_until("serving")
        processes = first.tree()
        first.stop(signal.SIGKILL)
        long = in_background(request, first.port, "/v1/completions", {"max_tokens": 500})
        with Simulated(tmp_path, "--enforce-eager", port=first.port) as second:
            second.wait_for(lambda: "draining" in second.status().get("reason", ""))
            assert long.result(60)[0] == 200
            pid = second.wait_until("serving", restarts=1)["pid"]
            assert "--enforce-eager" in psutil.Process(pid).cmdline()
            assert (alive(processes), second.incidents()) == ([], [])


def test_a_server_that_dies_unsupervised_gets_its_incident(tmp_path):
    code = f"""
import os, time
print("up")
while not os.path.exists("{tmp_path}/go"): time.sleep(0.02)
os.remove("{tmp_path}/go")
print("torch.OutOfMemoryError: CUDA out of memory."); exit(1)
"""
    with script(tmp_path, python(code)) as first:
        server = psutil.Process(first.wait_for(lambda: first.status().get("pid")))
        first.tree()
        first.stop(signal.SIGKILL)
        (tmp_path / "go").touch()
        server.wait(first.patience)
        with script(tmp_path, python(code)) as second:
            assert second.wait_for_incident(1)["cause"] == "gpu-oom"


def test_a_file_that_the_server_has_made_is_no_change_but_another_folder_is(tmp_path, monkeypatch):
    command = ["sh", "start.sh", "cache"]
    for name in ("a", "b"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "start.sh").write_text("mkdir $1; exec sleep 600")
    monkeypatch.chdir(tmp_path / "a")
    with script(tmp_path, command) as daemon:
        daemon.wait_for((tmp_path / "a/cache").exists)
        for runs, folder in enumerate("ab", 1):
            daemon.tree()
            daemon.stop(signal.SIGKILL)
            monkeypatch.chdir(tmp_path / folder)
            daemon.run()
            daemon.logged("attach", runs)
            assert len(daemon.events("reload")) == runs - 1
        daemon.wait_for((tmp_path / "b/cache").exists)


def test_an_observer_s_server_is_adopted_and_once_it_has_ended_is_started_anew(tmp_path):
    with script(tmp_path, ["sleep", "600"], options=["--observe"]) as daemon:
        pid = wait_for_record(daemon)
        processes = daemon.tree()
        daemon.stop(signal.SIGKILL)
        assert stored_status(daemon)["state"] == "unsupervised"
        daemon.run()
        daemon.logged("attach")
        os.kill(pid, signal.SIGKILL)
        assert daemon.exit_code() == 1
        daemon.run()
        daemon.logged("launch", 2)
        assert (alive(processes), len(daemon.incidents())) == ([], 1)


def test_a_frozen_supervisor_blocks_no_output(tmp_path):
    go, done = tmp_path / "go", tmp_path / "done"
    flood = f"yes {'x' * 999} | head -n 30000; echo last; touch {done}; exec sleep 600"
    with script(
        tmp_path, ["sh", "-c", f"until [ -e {go} ]; do sleep .02; done; {flood}"]
    ) as daemon:
        wait_for_record(daemon)
        daemon.process.send_signal(signal.SIGSTOP)
        try:
            go.touch()
            assert "running unsupervised" in cli("status", "--state-dir", daemon.state_dir).stderr
            daemon.wait_for(done.exists)
        finally:
            daemon.process.send_signal(signal.SIGCONT)
        daemon.wait_for(lambda: daemon.stdout.read_bytes().endswith(b"last\n"))
        assert "more than it can keep" in daemon.logged("launcher")[0]["reason"]


def test_sigterm_answers_the_request_in_flight_and_leaves_nothing(tmp_path):
    with Simulated(tmp_path, policy=QUICK.replace("grace: 2s", "grace: 1m")) as daemon:
        daemon.wait_until("serving")
        long = in_background(request, daemon.port, "/v1/completions", {"max_tokens": 300})
        daemon.wait_for(lambda: daemon.status()["engines"][0]["requests"])
        processes = daemon.tree()
        daemon.process.terminate()
        daemon.wait_for(lambda: not daemon.ready())
        assert (long.result(60)[0], daemon.exit_code(), alive(processes)) == (200, 0, [])
        assert daemon.events("drained")[0]["reason"] == "no request is left"


def test_a_stop_is_seen_through_if_the_supervisor_is_killed_during_the_drain(tmp_path):
    with Simulated(tmp_path, "-tp", "2", policy=QUICK.replace("grace: 2s", "grace: 1h")) as daemon:
        daemon.wait_until("serving")
        in_background(request, daemon.port, "/v1/completions", {"max_tokens": 100_000})
        daemon.wait_for(lambda: daemon.status()["engines"][0]["requests"])
        processes = daemon.tree()
        files = shm_files_of(processes)
        assert files
        daemon.process.terminate()
        daemon.wait_for(lambda: "draining" in daemon.status()["reason"])
        daemon.stop(signal.SIGKILL)
        psutil.wait_procs(processes, daemon.patience)
        assert (alive(processes), [path for path in files if path.exists()]) == ([], [])


def test_a_killed_launcher_costs_one_restart(tmp_path):
    with Simulated(tmp_path) as daemon:
        launcher = psutil.Process(daemon.wait_until("serving")["pid"]).parent()
        processes = daemon.tree()
        launcher.kill()
        assert "launcher" in daemon.wait_for_incident(1, "recovered")["reason"]
        assert not alive(processes)


def install(folder, version, before=""):
    """A program with this version, at the one path."""
    path = folder / "vllm-supervisor"
    path.unlink(missing_ok=True)
    path.write_text(
        f"#!{sys.executable}\nimport vllm_supervisor\n{before}\n"
        f"vllm_supervisor.__version__ = {version!r}\n"
        "from vllm_supervisor.cli import main\nmain()\n"
    )
    path.chmod(0o755)
    return [path]


@pytest.mark.parametrize("wrapper", [(), OWN_PIDS], ids=["as-a-service", "as-pid-1"])
def test_an_upgrade_changes_the_version_and_nothing_else(tmp_path, wrapper):
    if subprocess.run([*wrapper, "true"]).returncode and not os.environ.get("CI"):
        pytest.skip("this machine does not let us make a PID namespace")
    with Simulated(tmp_path, program=install(tmp_path, "1.0"), wrapper=wrapper) as daemon:
        pid = daemon.wait_until("serving")["pid"]
        processes = daemon.tree()
        install(tmp_path, "2.0")
        with steady(daemon.answers), steady(daemon.ready):
            said = daemon.ask("upgrade")
        assert said == f"version 2.0 has taken over from 1.0\nvllm: serving, pid {pid}\n"
        assert daemon.public_status()["version"] == "2.0"
        assert len(alive(processes)) == len(processes)

        daemon.ask("restart", "--drain", "0s")
        daemon.wait_until("serving", restarts=1)
        processes = daemon.tree()
        assert not any(
            "SUPERVISOR_HANDOVER" in each.environ() for each in processes[bool(wrapper) :]
        )
        (processes[0] if wrapper else daemon.process).terminate()
        assert (daemon.exit_code(), alive(processes), daemon.incidents()) == (0, [], [])


def test_an_upgrade_that_would_not_start_changes_nothing(tmp_path):
    def refusal():
        done = cli("upgrade", "--state-dir", daemon.state_dir)
        assert done.returncode == 2
        return done.stderr

    with Simulated(tmp_path, program=install(tmp_path, "1.0")) as daemon:
        pid = daemon.wait_until("serving")["pid"]
        install(tmp_path, "2.0", before="import a_missing_module")
        assert "No module named 'a_missing_module'" in refusal()
        install(tmp_path, "2.0")
        (tmp_path / "policy.yaml").write_text(f"{QUICK}\nrecoverie: {{}}")
        assert "recoverie" in refusal()
        (tmp_path / "vllm-supervisor").unlink()
        assert "No such file" in refusal()
        assert (daemon.public_status()["version"], daemon.status()["pid"]) == ("1.0", pid)


@pytest.mark.parametrize(
    ("edit", "refusal"),
    [
        ({"observe": True}, "only at a restart"),
        ({"targets": {"a": {"sidecar": "volume"}}}, "no longer has the command a"),
    ],
)
def test_an_upgrade_applies_no_edit_that_would_lose_a_server(tmp_path, edit, refusal):
    path, config = tmp_path / "c.yaml", {"version": 1, "targets": {"a": {"command": "sleep 600"}}}
    path.write_text(json.dumps(config))
    with script(tmp_path, (), options=["--config", path]) as daemon:
        daemon.wait_for(lambda: daemon.status().get("pid"))
        path.write_text(json.dumps(config | edit))
        assert refusal in cli("upgrade", "--state-dir", daemon.state_dir).stderr
        assert not daemon.events("upgrade")


def test_a_deleted_state_directory_gets_its_socket_its_lock_and_its_record_back(tmp_path):
    with Simulated(tmp_path) as daemon:
        pid = daemon.wait_until("serving")["pid"]
        daemon.tree()
        shutil.rmtree(daemon.state_dir)
        daemon.wait_for((daemon.state_dir / "control.sock").exists)
        assert "held for" in daemon.ask("hold")
        second = [*SUPERVISOR, "run", "--state-dir", daemon.state_dir, "--listen", "127.0.0.1:0"]
        assert b"cannot lock" in subprocess.run([*second, "true"], capture_output=True).stderr
        assert wait_for_record(daemon) == pid
