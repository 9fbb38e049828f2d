"""SIGKILL of the supervisor, at any moment, loses nothing and doubles nothing."""

import signal
import time
from itertools import cycle, islice
from pathlib import Path
from random import Random

import psutil
import pytest

from tests.e2e.faults.rig import StandIn, Supervised, ladder, stored
from vllm_supervisor.runtimes.launcher.link import MARKER

# A kill follows the nth event of this kind, within so many seconds.
MOMENTS = [
    (None, 0, 2),  # from the start of its process
    ("start", 1, 0.01),
    ("start", 1, 0.3),  # while it adopts a server, or clears leftovers
    ("start", 1, 2),
    ("launch", 1, 0.02),
    ("phase", 1, 0.005),  # the server's first line
    ("launch", 2, 0.02),  # a restart
    ("phase", 2, 0.005),
    ("verdict", 1, 0.005),
    ("verdict", 1, 0.4),  # while it gathers evidence, or stops the server
    ("fallback", 1, 0.005),
    ("recovered", 1, 0.005),
]
HASTY = """
probes: {interval: 0.05s, canary_after: 0.05s, idle_canary_every: 0.05s}
hangs: {engine-stopped: {when: {engine_stopped_for: 0.1s}}}
"""


def kill_after(daemon, event, count, seconds):
    """Looks more often than `wait_for` does, to strike within milliseconds."""
    deadline = time.monotonic() + daemon.patience
    while daemon.stderr.read_text().count(f'"event": "{event}"') < count:
        assert daemon.process.poll() is None, daemon.stderr.read_text()
        assert time.monotonic() < deadline, daemon.stderr.read_text()
        time.sleep(0.001)
    time.sleep(seconds)
    assert daemon.stop(signal.SIGKILL) == -signal.SIGKILL, daemon.stderr.read_text()


def rung_of(history):
    return max((int(each["remedy"][5:]) for each in history.get("remedies", ())), default=0)


def launchers_of(folder):
    found = psutil.process_iter(["name", "environ"])
    launchers = (each for each in found if each.info["name"] == "vllm-launcher")
    return [each for each in launchers if (each.info["environ"] or {}).get("OF") == str(folder)]


def assert_nothing_is_left_over(daemon, verdicts=0):
    """Once it serves, all that there is belongs to one launch."""
    server = daemon.server
    daemon.wait_until("serving")
    daemon.has_had(verdicts)
    launch = server.launches()[-1]
    assert [each for each in server.launches() if not each.alone] == []
    assert {process.pid for process in server.processes()} == {launch.pid, launch.engine}
    assert {path.name for path in server.shm_files()} == {f"psm_{server.port}_{launch.pid}"}


@pytest.mark.parametrize("kills", [12, pytest.param(200, marks=pytest.mark.variant)])
def test_kills_at_random_moments(tmp_path, server, kills):
    random, policy = Random(kills), HASTY + ladder(kills + 40)
    moments = list(islice(cycle(MOMENTS), kills))
    random.shuffle(moments)
    histories, adopted = [{}], set()  # as each run found it; the runs that adopted a server
    (server / "sick").touch()
    with StandIn(tmp_path / "bystander") as bystander:
        bystander.start("env", f"{MARKER}=0123456789abcdef")
        look_alikes = bystander.processes(), bystander.shm_files()
        for run, (event, count, within) in enumerate(moments):
            with Supervised(server, policy, env={"RUN": str(run), "OF": str(tmp_path)}) as daemon:
                unmapped = Path(f"/dev/shm/psm_{bystander.port}_unmapped_{run}")
                unmapped.touch()
                look_alikes[1].add(unmapped)
                kill_after(daemon, event, count, random.uniform(0, within))
            assert not daemon.events("store")
            adopted |= {run} if daemon.events("attach") else set()
            assert {each["cause"] for each in daemon.events("verdict")} <= {"engine-stall"}
            # Before the first start has finished there may be no tables yet.
            histories.append(stored(daemon.state_dir)[0] if server.launches() else {})

        (server / "sick").unlink()
        with Supervised(server, policy, env={"RUN": str(kills), "OF": str(tmp_path)}) as daemon:
            daemon.wait_for(lambda: daemon.status().get("canaries", {}).get("answered", 0) >= 3)
            verdicts = len(daemon.events("verdict"))  # it may have adopted a frozen server
            assert_nothing_is_left_over(daemon, verdicts)
            restarts = histories[-1]["restarts"] + verdicts
            assert verdicts <= 1
            assert daemon.status()["restarts_left"] == 100_000 - restarts
            assert len(launchers_of(tmp_path)) == 1
        assert (server.processes(), server.shm_files(), launchers_of(tmp_path)) == ([], set(), [])
        assert (bystander.processes(), bystander.shm_files()) == look_alikes
    assert not list(daemon.state_dir.glob("*corrupt*"))

    for run, moment in enumerate(moments):
        rungs = [launch.rung for launch in server.launches() if launch.run == run]
        before, after = histories[run : run + 2]
        counted = len(after.get("recent_restarts", ())) - len(before.get("recent_restarts", ()))
        if run in adopted:
            assert counted >= len(rungs), moment
            assert min(rungs, default=kills) >= rung_of(before), moment
        else:
            assert counted >= len(rungs[1:]), moment  # its first launch is no restart
            assert rungs[:1] in ([], [rung_of(before)]), moment
        assert rung_of(after) >= max([rung_of(before), *rungs]), moment
    assert server.launches()[-1].rung == rung_of(histories[-1]) + verdicts > 0
    assert adopted
    print(f"{kills} kills, {len(adopted)} adoptions, {len(server.launches())} launches")


@pytest.mark.parametrize(("rung", "restarts"), [(0, 0), (1, 2)], ids=["first-launch", "fallback"])
def test_a_server_whose_first_act_is_to_kill_its_supervisor(tmp_path, server, rung, restarts):
    wrapper = tmp_path / "wrapper"
    kill = "kill -KILL $(cut -d' ' -f4 /proc/$PPID/stat)"  # the launcher's parent
    wrapper.write_text(f'#!/bin/sh\n[ "${{RUNG:-0}}" = "$FATAL" ] && {kill}\nexec "$@"\n')
    wrapper.chmod(0o755)
    options = {"policy": HASTY + ladder(2), "command": [wrapper, *server.command]}
    (server / "sick").touch()
    with Supervised(server, env={"FATAL": str(rung)}, **options) as first:
        assert first.exit_code() == -signal.SIGKILL
    (server / "sick").unlink()
    with Supervised(server, **options) as second:
        assert_nothing_is_left_over(second)
        assert second.logged("attach")
        assert second.status()["restarts_left"] == 100_000 - restarts
        assert [launch.rung for launch in server.launches()[restarts:]] == [rung]
    assert not server.processes()
