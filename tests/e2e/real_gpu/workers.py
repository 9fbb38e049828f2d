"""Processes on a real GPU, seen through the supervisor's own probes."""

import asyncio
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from vllm_supervisor.detect.processes import ServerProcess, signs_of_work
from vllm_supervisor.detect.stacks import Position, position_of
from vllm_supervisor.model.states import Role
from vllm_supervisor.policy.loading import load_policy
from vllm_supervisor.probes.stacks import StackReader
from vllm_supervisor.system import procfs
from vllm_supervisor.system.children import Children
from vllm_supervisor.vllm.lines import Source

POLICY = load_policy()
TORCH_PYTHON = os.environ.get("TORCH_PYTHON") or sys.executable
PATIENCE = 120  # only keeps a broken test from hanging


@contextmanager
def worker(*arguments, env=None):
    """Once it has begun what `worker.py` does for these arguments."""
    argv = [TORCH_PYTHON, Path(__file__).with_name("worker.py"), *map(str, arguments)]
    options = {"env": os.environ | (env or {}), "start_new_session": True}
    with subprocess.Popen(argv, stdout=subprocess.PIPE, **options) as process:
        try:
            assert process.stdout.readline() == b"begun\n"
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@dataclass(frozen=True)
class Look:
    position: Position | None  # None if the stack could not be read
    signs: tuple[str, ...]  # of work, since the look before
    cores: float


async def watch(pid, count, may_pause=False):
    """A look at a rank after each of `count` probe intervals."""
    looks, before, then = [], _tree(pid), time.monotonic()
    peaks = {}
    with Children() as children:
        reader = StackReader(children, may_pause=may_pause)
        for _ in range(count):
            peaks |= {p: max(s.resident_bytes, peaks.get(p, 0)) for p, s in before.items()}
            await asyncio.sleep(POLICY.probes.interval)  # the rates need time to pass
            threads = (await reader.sample([pid], PATIENCE)).stacks.get(pid)
            after, now = _tree(pid), time.monotonic()
            members = {
                Source(p): ServerProcess(Source(p), Role.WORKER if p == pid else Role.HELPER, 0, 0)
                for p in after
            }
            signs = signs_of_work(before, after, now - then, members, peaks, POLICY, starting=False)
            cores = (after[pid].cpu_seconds - before[pid].cpu_seconds) / (now - then)
            position = threads and position_of(threads, POLICY.frames)
            looks.append(Look(position, tuple(text for _, text in signs), cores))
            before, then = after, now
    return looks


def _tree(pid):
    pids = [pid, *(child.pid for child in psutil.Process(pid).children(recursive=True))]
    return {stat.pid: procfs.sample(stat) for stat in filter(None, map(procfs.stat, pids))}
