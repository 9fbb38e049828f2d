"""The host probe, on made-up file trees and once on this machine."""

import os
import shutil
import threading
import time
from types import SimpleNamespace

import pytest

from vllm_supervisor.model.observations import Host
from vllm_supervisor.probes import host
from vllm_supervisor.probes.host import HostReader, oom_kills

MACHINE = {
    "proc/meminfo": "MemTotal:       1000 kB\nMemFree:   100 kB\nMemAvailable:    600 kB\n",
    "proc/vmstat": "pgfault 1\noom_kill 9\n",
}
V2 = {
    "proc/self/cgroup": "0::/pod/box/leaf\n",
    "sys/fs/cgroup/pod/box/leaf/cgroup.procs": "",
    "sys/fs/cgroup/pod/box/memory.events": "max 7\noom 4\noom_kill 2\noom_group_kill 1\n",
    "sys/fs/cgroup/pod/box/memory.max": "max\n",
    "sys/fs/cgroup/pod/memory.events": "oom_kill 5\n",
    "sys/fs/cgroup/pod/memory.max": "5000\n",
    "sys/fs/cgroup/pod/memory.current": "4900\n",
    "sys/fs/cgroup/pod/memory.stat": "active_file 1\ninactive_file 900\n",
    "sys/fs/cgroup/memory.max": "8000\n",
}
V1_CONTAINER = {  # it is told its group's name on the host, and has only that group mounted
    "proc/self/cgroup": "5:cpu:/other\n4:memory:/docker/abc\n0::/\n",
    "sys/fs/cgroup/memory/memory.oom_control": "oom_kill_disable 0\nunder_oom 0\noom_kill 3\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "7000\n",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": "2000\n",
    "sys/fs/cgroup/memory/memory.stat": "inactive_file 1\ntotal_inactive_file 500\n",
}
V1_UNLIMITED = V1_CONTAINER | {"sys/fs/cgroup/memory/memory.limit_in_bytes": f"{2**63 - 4096}\n"}
GPU_ERRORS = [
    "NVRM: Xid (PCI:0000:3b:00): 48, pid=1234, name=python3, An uncorrectable double bit error",
    "nvidia-nvswitch3: SXid (PCI:0000:c7:00.0): 12028, Non-fatal, Link 46 egress error",
    "NVRM: GPU 0000:3b:00.0: GPU has fallen off the bus.",
    "amdgpu 0000:03:00.0: amdgpu: [gfxhub0] no-retry page fault (src_id:0 ring:40 vmid:8)",
    "amdgpu 0000:03:00.0: amdgpu: GPU reset begin!",
]
KILL = "Memory cgroup out of memory: Killed process 812 (python) total-vm:276340kB, UID:0"
NOW = 200_000


def tree(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


@pytest.fixture
def read_log(tmp_path, monkeypatch):
    monkeypatch.setattr(host, "time", SimpleNamespace(monotonic=lambda: NOW))
    return lambda *records: HostReader(tree(tmp_path, {"dev/kmsg": "".join(records)})).read(5)


def record(text, ago=60, priority=4):
    return f"{priority},7,{(NOW - ago) * 10**6},-,caller=T1;{text}\n SUBSYSTEM=pci\n"


@pytest.mark.parametrize(
    ("files", "kills", "limit", "used"),
    [
        (V2, 2, 5000, 4000),
        (V1_CONTAINER, 3, 7000, 1500),
        (V1_UNLIMITED, 3, 1024_000, 409_600),
        ({"proc/self/cgroup": "0::/\n"}, 9, 1024_000, 409_600),
        ({"proc/self/cgroup": "?", "proc/vmstat": "oom_kill x", "proc/meminfo": "?"}, *[None] * 3),
    ],
)
async def test_the_nearest_counter_and_the_tightest_limit(tmp_path, files, kills, limit, used):
    root = tree(tmp_path, MACHINE | files)
    assert oom_kills(root) == kills
    expected = Host(memory_limit_bytes=limit, memory_used_bytes=used, oom_kills=kills)
    assert await HostReader(root).read(5) == expected


async def test_what_cannot_be_read_is_unknown(tmp_path):
    assert await HostReader(tmp_path).read(5) == Host()
    (tmp_path / "dev").mkdir()
    (tmp_path / "dev/kmsg").symlink_to(os.devnull)  # as some containers mask it
    assert await HostReader(tmp_path).read(5) == Host()


async def test_gpu_errors_and_kills_are_picked_from_the_kernel_log(read_log):
    harmless = ["NVRM: loading NVIDIA UNIX Kernel Module", "amdgpu: using default settings"]
    found = await read_log(*map(record, [*harmless, *GPU_ERRORS]), record(KILL, ago=5))
    assert [message.text for message in found.xid_errors] == GPU_ERRORS
    assert [(message.seconds_ago, message.text) for message in found.oom_messages] == [(5, KILL)]


async def test_only_the_kernels_last_ten_of_the_last_day_count(read_log):
    found = await read_log(
        record(KILL, ago=25 * 3600),
        record(KILL, priority=12),
        *(record(GPU_ERRORS[0], ago) for ago in range(300, 0, -1)),
    )
    assert [message.seconds_ago for message in found.xid_errors] == list(range(10, 0, -1))
    assert found.oom_messages == ()


async def test_a_stuck_read_still_gives_the_count(tmp_path, monkeypatch):
    freed = threading.Event()
    monkeypatch.setattr(host, "disk_space", lambda _: (freed.wait(), None))
    assert await HostReader(tree(tmp_path, MACHINE)).read(0.01) == Host(oom_kills=9)
    freed.set()


async def test_this_machine():
    found = await HostReader().read(10)
    assert 0 < found.memory_used_bytes <= found.memory_limit_bytes
    assert found.memory_limit_bytes <= os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    assert found.shm_total_bytes == shutil.disk_usage("/dev/shm").total
    assert (found.oom_kills or 0) <= (oom_kills() or 0)
    assert all(0 <= message.seconds_ago <= time.monotonic() for message in found.oom_messages or ())
