"""py-spy, NVML and the reader of our output may each hang. Supervision does not hang with them."""

import os
import sys

import psutil
import pytest

from tests.e2e.faults.rig import MOST_MEMORY, Supervised, planted

IMPATIENT = """
probes: {timeout: 1s, gpu_interval: 0.2s}
stop: {evidence_timeout: 0.5s, release_timeout: 0.5s}
"""
# As the real one does once a read without pausing has failed.
SEIZE_AND_HANG = """
import ctypes, sys, time
if "--nonblocking" in sys.argv: sys.exit(1)
for request in (0x4206, 0x4207):  # PTRACE_SEIZE, PTRACE_INTERRUPT
    ctypes.CDLL(None).ptrace(request, int(sys.argv[sys.argv.index("--pid") + 1]), None, None)
time.sleep(600)
"""
# A pause of up to a second is py-spy's right.
OUTLASTS_A_PAUSE = """
hangs:
  engine-stopped: {when: {engine_stopped_for: 2.5s}}
  frontend-stopped: {when: {frontend_stopped_for: 2.5s}}
"""
# Each one's script and policy. Half a gigabyte is endless enough, and harms no machine.
PY_SPIES = {
    "hangs": ("exec sleep 600", IMPATIENT),
    "prints-without-end": ("yes | head -c 512M; exec sleep 600", ""),
    "complains-without-end": ("yes | head -c 512M >&2; exec sleep 600", ""),
    "hangs-with-the-server-paused": (
        f"exec {sys.executable} -c '{SEIZE_AND_HANG}' \"$@\"",
        IMPATIENT + OUTLASTS_A_PAUSE,
    ),
}
STUCK_NVML = """
import os, time
class NVMLError(Exception): pass
def nvmlInit():
    os.write(1, b"stuck ")
    time.sleep(600)
"""


@pytest.mark.parametrize(("script", "policy"), PY_SPIES.values(), ids=PY_SPIES)
def test_a_py_spy_that(tmp_path, server, script, policy):
    (tmp_path / "py-spy").write_text(f"#!/bin/sh\necho $$ >>{tmp_path}/pids\n{script}")
    (tmp_path / "py-spy").chmod(0o755)
    with Supervised(server, policy, env={"PATH": f"{tmp_path}:{os.environ['PATH']}"}) as daemon:
        daemon.wait_until("serving")
        daemon.wait_for(lambda: daemon.status()["probes"]["stacks"]["problem"])
        daemon.leaves_the_server_alone()
        daemon.cures_a_hang()
        assert daemon.peak_memory() < MOST_MEMORY
        pids = [int(pid) for pid in (tmp_path / "pids").read_text().split()]
        daemon.wait_for(lambda: not any(map(psutil.pid_exists, pids)))


def test_an_nvml_call_that_hangs(tmp_path, server):
    with Supervised(server, IMPATIENT, env=planted(tmp_path, "pynvml", STUCK_NVML)) as daemon:
        daemon.wait_until("serving")
        problem = daemon.wait_for(lambda: daemon.status()["probes"]["gpus"]["problem"])
        assert "does not answer" in problem
        daemon.leaves_the_server_alone()
        daemon.cures_a_hang()
        assert daemon.stop() == 0
    assert daemon.stdout.read_text() == "stuck "  # once: stuck threads do not pile up


@pytest.mark.parametrize("reader", ["stalled", "gone"])
def test_a_reader_of_all_output_that_has(tmp_path, server, reader):
    os.mkfifo(tmp_path / "pipe")
    wrapper = ["sh", "-c", f'exec "$@" >{tmp_path}/pipe 2>&1', "sh"]
    with (
        (tmp_path / "pipe").open("r+b", buffering=0) as pipe,
        Supervised(server, wrapper=wrapper) as daemon,
    ):
        pid = daemon.wait_until("serving")["pid"]
        if reader == "gone":
            pipe.close()
        server.put("flood", [b"x" * 2**20] * 40)
        daemon.wait_for(lambda: psutil.Process(pid).io_counters().write_chars >= 40 * 2**20)
        (server / "flood").unlink()
        daemon.leaves_the_server_alone()
        daemon.cures_a_hang()
        assert daemon.peak_memory() < MOST_MEMORY
        pipe.close()  # or it would wait a while for the reader before it exits
