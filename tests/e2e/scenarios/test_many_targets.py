"""The real daemon with several commands from a config file."""

import json
import signal
import socket
import sys

import psutil

from tests.harness import Daemon, cli, free_port, request
from tests.integration.simulated import QUICK, Simulated
from vllm_supervisor.simulator.faults import Fault, encode


def simulator(*flags, faults=()):
    command = [sys.executable, "-m", "vllm_supervisor.simulator", "serve", "m", *flags]
    return {"command": [*command, "--port", str(free_port())], "env": encode(*faults)}


def configure(folder, **targets):
    (folder / "config.yaml").write_text(json.dumps({"version": 1, "targets": targets}))


def fleet(folder, **targets):
    configure(folder, **targets)
    env = {"DOCKER_HOST": f"unix://{folder}/no-engine.sock"}
    return Daemon(
        folder, (), options=["--config", folder / "config.yaml"], policy=QUICK, env=env, patience=90
    )


def reload(daemon):
    count = len(daemon.events("reload"))
    daemon.process.send_signal(signal.SIGHUP)
    return daemon.logged("reload", count + 1)[count]


def test_a_reload_touches_only_what_has_changed(tmp_path):
    good, leaving = simulator(), simulator()
    with fleet(tmp_path, good=good, bad=simulator("--typo"), leaving=leaving) as daemon:
        daemon.wait_until("failed", "bad")
        pid = daemon.wait_until("serving", "good")["pid"]
        [left] = daemon.wait_for_ranks(1, "leaving")

        (tmp_path / "config.yaml").write_text("version: 1\ntargets:\n  good: {comand: x}")
        assert "config.yaml:3: targets.good.comand" in reload(daemon)["reason"]

        configure(tmp_path, good=good | {"env": {"NCCL_DEBUG": "INFO"}}, bad=simulator())
        reload(daemon)
        daemon.wait_for(lambda: daemon.targets().keys() == {"good", "bad"} and daemon.ready())
        assert daemon.status("good")["pid"] == pid
        assert not left.is_running()

        daemon.wait_for_ranks(1, "good")[0].suspend()
        daemon.wait_until("serving", "good", restarts=1)
        assert daemon.wait_for_ranks(1, "good")[0].environ()["NCCL_DEBUG"] == "INFO"
        assert daemon.stop() == 0


def test_a_stop_in_the_middle_of_a_reload_is_clean(tmp_path):
    """The patterns keep the reload inside RE2, where Python's own exit would abort."""
    slow = {f"s{n}": {"cause": "unknown", "match": rf"{n}\pL{{15}}"} for n in range(5)}
    names = [f"t{n}" for n in range(200)]  # one policy, within its limits, is read too quickly
    for name in names:
        (tmp_path / f"{name}.yaml").write_text(json.dumps({"version": 1, "signatures": slow}))
    with fleet(tmp_path, first=simulator()) as daemon:
        daemon.wait_for_ranks(1)
        targets = {name: {"container": name, "policy": f"{name}.yaml"} for name in names}
        configure(tmp_path, **targets)
        process = psutil.Process(daemon.process.pid)
        before = process.cpu_times().user
        daemon.process.send_signal(signal.SIGHUP)
        daemon.wait_for(lambda: daemon.events("reload") or process.cpu_times().user > before + 0.1)
        assert daemon.stop(signal.SIGINT) == 0
        assert not daemon.events("reload")  # it was neither refused nor finished


def test_a_renamed_target_waits_until_its_old_self_has_stopped(tmp_path):
    server = simulator()
    with fleet(tmp_path, old=server) as daemon:
        daemon.wait_for_ranks(1)[0].parent().suspend()  # so that it keeps its port to the last
        configure(tmp_path, new=server)
        reload(daemon)
        daemon.wait_until("serving", "new", restarts=0)
        assert "port-in-use" not in [each["cause"] for each in daemon.incidents()]


def test_a_target_that_cannot_be_supervised_is_shown_as_failed(tmp_path):
    (tmp_path / "state/containers").mkdir(parents=True)
    (tmp_path / "state/containers/box.json").write_text("{")
    with fleet(tmp_path, good=simulator(), box={"container": "box"}) as daemon:
        daemon.wait_until("serving", "good")
        assert "box.json is damaged" in daemon.wait_until("failed", "box")["reason"]
        assert (daemon.ready(), daemon.metric("state", target="box", state="failed")) == (False, 1)


def test_servers_that_hang_together_are_restarted_in_turns(tmp_path):
    names = ("a", "b", "c")
    with fleet(tmp_path, **{name: simulator() for name in names}) as daemon:
        policy = tmp_path / "policy.yaml"
        policy.write_text(QUICK.replace("0.5s", "3s") + "doubts: {engine-stopped: {when: {engine_stopped_for: 0.2s}}}")  # fmt: skip
        ranks = [daemon.wait_for_ranks(1, name)[0] for name in names]
        reload(daemon)
        for rank in ranks:
            rank.suspend()
        daemon.wait_for(
            lambda: [each["outcome"] for each in daemon.incidents()] == ["recovered"] * 3
        )
        first, *later = daemon.incidents()
        assert all(each["at"] >= first["ended_at"] for each in later)
        assert daemon.logged("breaker")[0]["waiting"]


def test_reset_takes_remedies_back_and_only_over_the_private_socket(tmp_path):
    (token := tmp_path / "once").touch()
    fault = Fault(
        "raise", "load", message="CUDA error: unspecified launch failure", token=str(token)
    )
    with Simulated(tmp_path, "-tp", "2", faults=[fault]) as daemon:
        daemon.wait_until("serving", remedies=["enforce-eager"])
        assert (
            request(daemon.listen, "/api/v1/control", {"control": "reset", "target": "vllm"})[0]
            == 404
        )
        refused = cli("reset", "vlm", "--state-dir", daemon.state_dir)
        assert (refused.returncode, "choose from vllm" in refused.stderr) == (2, True)
        assert cli("reset", "--state-dir", daemon.state_dir).returncode == 0
        daemon.wait_until("serving", remedies=[], restarts_left=8)
        assert "--enforce-eager" not in daemon.events("launch")[-1]["command"]


def test_systemd_hears_of_a_start_until_it_serves_and_the_server_cannot_speak_for_us(tmp_path):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(str(tmp_path / "notify"))
        manager.settimeout(60)
        env = {"NOTIFY_SOCKET": str(tmp_path / "notify"), "WATCHDOG_USEC": "2000000"}
        with Simulated(tmp_path, env=env) as daemon:
            while "READY=1" not in (message := manager.recv(4096).decode()):
                assert "EXTEND_TIMEOUT_USEC=" in message
            assert {"WATCHDOG=1", "STATUS=vllm: serving: it answers"} < set(message.split("\n"))
            assert env.keys().isdisjoint(daemon.wait_for_ranks(1)[0].environ())
