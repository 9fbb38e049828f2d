"""One daemon cures hang after hang, and holds no more at the end than it did early on."""

import signal
import time
from contextlib import suppress

import psutil
import pytest

from tests.e2e.faults.rig import MIB, Supervised, planted

HASTY = """
probes: {interval: 0.02s, canary_after: 0.02s, idle_canary_every: 0.02s}
hangs: {engine-stopped: {when: {engine_stopped_for: 0.02s}}}
recovery: {budget: {restarts: 1000, window: 1s}}
stop: {failed_grace: 0s}
retention: {incidents: 5, bytes: 1MiB}
"""
# What only the interpreter knows, on a signal that the daemon does not use.
CENSUS = """
import asyncio, gc, os, signal
def count(*_):
    gc.collect()
    with open(os.environ["CENSUS"], "a") as file:
        print(len(asyncio.all_tasks()), len(gc.get_objects()), file=file)
signal.signal(signal.SIGRTMIN, count)
"""
# For probes in flight and for the allocators. It is the same whatever the number of cycles.
SLACK = {"rss": 4 * MIB, "objects": 1000, "disk": 2**16, "tasks": 8, "threads": 4, "descriptors": 8}


def size(path):
    with suppress(FileNotFoundError):  # SQLite's journal comes and goes
        return path.stat().st_size
    return 0


def holdings(daemon):
    process, census = psutil.Process(daemon.process.pid), daemon.folder / "census"
    rss = process.memory_info().rss
    census.write_text("")
    process.send_signal(signal.SIGRTMIN)
    tasks, objects = map(int, daemon.wait_for(census.read_text).split())
    return {
        "rss": rss,
        "objects": objects,
        "tasks": tasks,
        "threads": process.num_threads(),
        "descriptors": process.num_fds(),
        "children": len(process.children(recursive=True)),
        "shm": len(daemon.server.shm_files()),
        "disk": sum(map(size, daemon.state_dir.iterdir())),
    }


def at_rest(daemon):
    """The least of each figure in several looks, as probes come and go."""
    daemon.wait_for(lambda: daemon.status()["probes"]["stacks"]["working"] is not None)
    looks = [holdings(daemon) for _ in range(5)]
    return {name: min(look[name] for look in looks) for name in looks[0]}


def hang_and_recover(daemon, cycles):
    for _ in range(cycles):
        daemon.cures_a_hang()


# The retention and the ladder are full after 15 cycles; the caches of line prefixes, which hold
# each new pid, after 256.
@pytest.mark.parametrize(
    ("warm_up", "cycles"), [(15, 40), pytest.param(300, 1300, marks=pytest.mark.variant)]
)
def test_nothing_grows(tmp_path, server, warm_up, cycles):
    env = planted(tmp_path, "sitecustomize", CENSUS) | {"CENSUS": tmp_path / "census"}
    with Supervised(server, HASTY, env=env) as daemon:
        began = time.monotonic()
        hang_and_recover(daemon, warm_up)
        early = at_rest(daemon)
        hang_and_recover(daemon, cycles - warm_up)
        late = at_rest(daemon)
        print(f"{cycles} cycles in {time.monotonic() - began:.0f} s")
        print(f"{'after':12}{warm_up:12}{cycles:12}")
        for name in early:
            print(f"{name:12}{early[name]:12}{late[name]:12}")
        assert [name for name in early if late[name] > early[name] + SLACK.get(name, 0)] == []
        assert len(daemon.logged("recovered", cycles)) == cycles
