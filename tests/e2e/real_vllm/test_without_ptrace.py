"""The engine and its workers let nobody read their memory, as under Yama, so py-spy fails."""

import os
import subprocess
import sys
import time
from pathlib import Path

from tests.e2e.real_vllm.server import ENV, RealVllm, steady_traffic
from vllm_supervisor.simulator.faults import Fault

# As a sitecustomize on the user's PYTHONPATH, which shows that both still work.
UNREADABLE = """
import ctypes, sys
if "--multiprocessing-fork" in sys.orig_argv:
    ctypes.CDLL(None).prctl(4, 0, 0, 0, 0)  # PR_SET_DUMPABLE
"""
WITHOUT_PTRACE = ("setpriv", "--bounding-set=-sys_ptrace") if os.geteuid() == 0 else ()


def test_a_spinning_rank_is_named(tmp_path, report):
    token = tmp_path / "spin"
    (tmp_path / "sitecustomize.py").write_text(UNREADABLE)
    env = {"PYTHONPATH": f"{tmp_path}:{ENV['PYTHONPATH']}"}
    faults = [Fault("spin", "step", 1, token=str(token))]
    with RealVllm(tmp_path, "-tp", "2", faults=faults, env=env, wrapper=WITHOUT_PTRACE) as server:
        ranks = server.wait_for_ranks(2)
        spy = [*WITHOUT_PTRACE, Path(sys.executable).with_name("py-spy"), "dump", "--nonblocking"]
        assert subprocess.run([*spy, f"--pid={ranks[1].pid}"], capture_output=True).returncode
        assert server.status()["probes"]["stacks"] == {"working": True, "problem": None}
        with steady_traffic(server):
            server.wait_for(lambda: server.gauge("generation_tokens_total") > 200)
            token.touch()
            struck_at = time.time()
            incident = server.wait_for_incident(1)
        report("verdict", incident["at"] - struck_at)
        assert (incident["cause"], incident["ranks"]) == ("silent-rank", [1])
        assert "launch_kernel" in incident["reason"]
