"""A wall clock that jumps, and a supervisor that is suspended or starved of CPU."""

import time
from contextlib import contextmanager

import psutil
import pytest

from tests.e2e.faults.rig import TIGHT, Supervised, planted

HOUR = 3600
SHIFTED_CLOCK = """
import os, time
def shift(real=time.time_ns):
    return real() + int(os.readlink(os.environ["CLOCK_SHIFT"])) * 10**9
time.time_ns, time.time = shift, lambda: shift() / 1e9
"""
SLOW_LOOP = """
import os, selectors, time
def select(self, timeout=None, real=selectors.EpollSelector.select):
    if os.path.exists(os.environ["STARVED"]):
        time.sleep(0.3)  # a request takes several turns, and so longer than its time limit
    return real(self, timeout)
selectors.EpollSelector.select = select
"""
# The short suspension outlasts each probe's time limit, and the long one the deadlines too.
SHORT, LONG = 1.5, 5


def test_jumps_of_the_wall_clock_neither_kill_nor_change_the_budget(tmp_path, server):
    def set_clock(hours):
        (tmp_path / "draft").symlink_to(str(hours * HOUR))
        (tmp_path / "draft").rename(tmp_path / "shift")

    env = planted(tmp_path, "sitecustomize", SHIFTED_CLOCK) | {"CLOCK_SHIFT": tmp_path / "shift"}
    set_clock(0)
    with Supervised(server, env=env) as first:
        first.wait_until("serving")
        for hours in (5, -5):
            set_clock(hours)
            first.leaves_the_server_alone()
        for hours, left in ((30, 7), (-30, 6)):
            set_clock(hours)
            assert first.cures_a_hang()["restarts_left"] == left
        incidents = [first.wait_for_incident(number, "recovered") for number in (1, 2)]
        assert all(0 < each["outage_seconds"] < HOUR for each in incidents)

    with Supervised(server, env=env) as second:  # to which all that is stored lies in the future
        assert second.wait_until("serving")["since"] < time.time() - 29 * HOUR
        assert second.cures_a_hang()["restarts_left"] == 5


@contextmanager
def suspended(processes):
    for process in processes:
        process.suspend()
    try:
        yield
    finally:
        for process in processes:
            process.resume()


@pytest.mark.parametrize("case", ["idle", "canary-in-flight", "with-its-server", "chatty-server"])
def test_a_suspended_supervisor_blames_nobody(server, case):
    if case == "chatty-server":  # the canary's step blocks on the pipe until we are back
        (server / "chatty").touch()
    together = case == "with-its-server"
    with Supervised(server, TIGHT + "patience: {shortest: 4s}") as daemon:
        daemon.wait_until("serving")
        sleepers = [psutil.Process(daemon.process.pid)]
        sleepers += server.processes() if together else []
        for seconds in (SHORT, LONG):
            if case != "idle":
                (server / "waiting").unlink(missing_ok=True)
                (server / "gate").touch()
                daemon.wait_for((server / "waiting").exists)
            with suspended(sleepers):
                if not together:
                    (server / "gate").unlink(missing_ok=True)
                time.sleep(seconds)
            if together:  # the canary's step was paused too, and has yet to finish
                time.sleep(0.7)
                (server / "gate").unlink()
            daemon.leaves_the_server_alone(canaries=2)
        assert daemon.logged("gap")
        assert not daemon.events("patience")  # our own absence was no stall of the server's
        daemon.cures_a_hang()


def test_a_supervisor_that_is_starved_of_cpu_blames_nobody_and_still_finds_a_hang(tmp_path, server):
    env = planted(tmp_path, "sitecustomize", SLOW_LOOP) | {"STARVED": tmp_path / "starved"}
    with Supervised(server, TIGHT.replace("4s", "12s"), env=env, patience=90) as daemon:
        daemon.wait_until("serving")
        (tmp_path / "starved").touch()
        daemon.leaves_the_server_alone(canaries=3)
        assert daemon.states()[-1] == "serving"
        assert not daemon.events("gap")  # that would restart the deadlines, and hide a fault here
        (server / "hang").touch()
        assert daemon.logged("verdict")[0]["cause"] in ("engine-stall", "silent-rank")
        (tmp_path / "starved").unlink()
