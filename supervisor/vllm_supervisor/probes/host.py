"""Read the machine: its memory, /dev/shm, OOM kills, kernel log and, through NVML, its GPUs.

A GPU's load is evidence for people, and never excuses a stall.
"""

import asyncio
import io
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import pynvml

from vllm_supervisor.model.observations import Gpu, GpusSampled, Host, KernelMessage
from vllm_supervisor.system.waiting import BlockingCalls

ROOT = Path("/")
MAX_MESSAGES = 10
MAX_MESSAGE_AGE = 24 * 3600

# Priorities above 7 are not the kernel's: a program wrote them.
_KERNEL_RECORD = re.compile(r"^[0-7],\d+,(\d+),[^;\n]*;(.*)", re.MULTILINE)
_GPU_ERROR = re.compile(
    r"NVRM: Xid|\bSXid\b|fallen off the bus"
    r"|amdgpu.*(?:\bfault\b|GPU reset|GPU [Hh]ang|ring \S+ timeout|uncorrectable)"
)
_OOM_KILL = re.compile(r"Killed process \d+")


def oom_kills(root: Path = ROOT) -> int | None:
    """Return the count of OOM kills in our control group, or else the machine. Cannot block."""
    counter = _own_oom_counter() if root is ROOT else _oom_counter(root)
    return _number(counter, "oom_kill") if counter else None


@cache
def _own_oom_counter() -> Path | None:
    return _oom_counter(ROOT)


def _oom_counter(root: Path) -> Path | None:
    names = ("memory.events", "memory.oom_control")
    counters = [*(group / name for group in _groups(root) for name in names), root / "proc/vmstat"]
    # No second choice after a failed read: another counter's value would look like a kill.
    return next((path for path in counters if os.access(path, os.R_OK)), None)


def machine_oom_kills() -> int | None:
    return _number(ROOT / "proc/vmstat", "oom_kill")


class HostReader:
    def __init__(self, root: Path = ROOT) -> None:
        self._root = root
        self._blocking = BlockingCalls()

    async def read(self, seconds: float) -> Host:
        try:
            return await self._blocking.run(self._read, seconds)
        except (TimeoutError, RuntimeError):  # the latter if no thread can be started
            return Host(oom_kills=oom_kills(self._root))

    def _read(self) -> Host:
        shm_total, shm_used = disk_space(self._root / "dev/shm")
        limit, used = min(_memories(self._root), key=lambda pair: pair[0], default=(None, None))
        log = _kernel_log(self._root / "dev/kmsg")
        return Host(
            shm_total_bytes=shm_total,
            shm_used_bytes=shm_used,
            memory_limit_bytes=limit,
            memory_used_bytes=used,
            oom_kills=oom_kills(self._root),
            xid_errors=_latest(log, _GPU_ERROR),
            oom_messages=_latest(log, _OOM_KILL),
        )


def _groups(root: Path) -> list[Path]:
    """Return our memory control group and its ancestors. A container may have only the last."""
    memberships = _text(root / "proc/self/cgroup")
    for pattern, mount in ((r"^\d+:memory:/(.*)", "memory"), (r"^0::/(.*)", "")):  # v1, v2
        if match := re.search(pattern, memberships, re.MULTILINE):
            own = Path(match[1])
            return [root / "sys/fs/cgroup" / mount / level for level in (own, *own.parents)]
    return []


def _memories(root: Path) -> Iterator[tuple[int, int | None]]:
    """Yield each memory limit that applies to us, with the use that counts against it."""
    if total := _number(root / "proc/meminfo", "MemTotal:"):
        available = _number(root / "proc/meminfo", "MemAvailable:")
        yield total * 1024, None if available is None else (total - available) * 1024
    for group in _groups(root):
        for limit_file, use_file, idle_cache in (
            ("memory.max", "memory.current", "inactive_file"),
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
        ):
            if limit := _number(group / limit_file):
                used = _number(group / use_file)
                # Reading the weights fills any limit with cache that the kernel can drop.
                cache = _number(group / "memory.stat", idle_cache) or 0
                yield limit, None if used is None else max(used - cache, 0)


def disk_space(folder: Path) -> tuple[int | None, int | None]:
    """Return the size of the folder's file system, and the bytes in use."""
    with suppress(OSError):
        disk = os.statvfs(folder)
        return disk.f_blocks * disk.f_frsize, (disk.f_blocks - disk.f_bfree) * disk.f_frsize
    return None, None


def _kernel_log(device: Path) -> list[KernelMessage]:
    """Return the kernel's messages, oldest first. Only an unreadable log gives an empty list."""
    records = bytearray()
    with suppress(OSError), io.FileIO(os.open(device, os.O_RDONLY | os.O_NONBLOCK)) as log:
        while True:
            with suppress(BrokenPipeError):  # some were overwritten; the next read goes on
                if not (record := log.read(8192)):
                    break
                records += record
    now = time.monotonic()  # the log's clock, but for some drift
    return [
        KernelMessage(max(now - int(microseconds) / 1e6, 0), text)
        for microseconds, text in _KERNEL_RECORD.findall(records.decode(errors="replace"))
    ]


def _latest(log: list[KernelMessage], kind: re.Pattern[str]) -> tuple[KernelMessage, ...] | None:
    found = [m for m in log if m.seconds_ago <= MAX_MESSAGE_AGE and kind.search(m.text)]
    return tuple(found[-MAX_MESSAGES:]) if log else None


def _number(path: Path, label: str = "") -> int | None:
    match = re.search(rf"^{label} *(\d+)\b", _text(path), re.MULTILINE)
    return int(match[1]) if match else None


def _text(path: Path) -> str:
    with suppress(OSError):
        return os.fsdecode(path.read_bytes())
    return ""


_STUCK = GpusSampled((), "NVML does not answer; the driver may be stuck")
_POLL = 1.0  # seconds


class GpuReader:
    def __init__(self) -> None:
        self._blocking = BlockingCalls()  # a wedged driver hangs its callers
        self._latest: asyncio.Task[GpusSampled] | None = None

    async def sample(self, seconds: float) -> GpusSampled:
        """Read all GPUs. Concurrent callers share one reading."""
        if self._latest is None or self._latest.done():
            self._latest = asyncio.create_task(self._sample(seconds))
        done, _ = await asyncio.wait([self._latest], timeout=seconds)
        return done.pop().result() if done else _STUCK

    async def _sample(self, seconds: float) -> GpusSampled:
        try:
            return GpusSampled(await self._blocking.run(_read_all, seconds))
        except TimeoutError:
            return _STUCK
        except pynvml.NVMLError as error:
            return GpusSampled((), f"{error} (NVML comes with the NVIDIA driver)")


def _read_all() -> tuple[Gpu, ...]:
    pynvml.nvmlInit()
    try:
        return tuple(_read(index) for index in range(pynvml.nvmlDeviceGetCount()))
    finally:
        pynvml.nvmlShutdown()  # an open handle would block an operator's GPU reset


def _read(index: int) -> Gpu:
    def ask(question: Callable[[Any], Any]) -> Any:
        try:
            return question(pynvml.nvmlDeviceGetHandleByIndex(index))
        except pynvml.NVMLError:  # MIG and unified memory support only some; a lost GPU none
            return None

    # Version 1 counts what the driver reserves as used, which nvidia-smi does not. It is asked
    # only where the driver is too old for version 2.
    memory = ask(lambda gpu: pynvml.nvmlDeviceGetMemoryInfo(gpu, pynvml.nvmlMemory_v2))
    memory = memory or ask(pynvml.nvmlDeviceGetMemoryInfo)
    utilization = ask(pynvml.nvmlDeviceGetUtilizationRates)
    return Gpu(
        index,
        name=ask(pynvml.nvmlDeviceGetName) or "unreadable",
        used_bytes=memory.used if memory else None,
        total_bytes=memory.total if memory else None,
        utilization=utilization.gpu if utilization else None,
        pids=tuple(p.pid for p in ask(pynvml.nvmlDeviceGetComputeRunningProcesses) or ()),
    )


async def wait_for_gpu_memory(gpus: GpuReader, pids: set[int], seconds: float) -> None:
    """Wait until no GPU lists one of `pids`, and memory use has stopped falling.

    The driver can take seconds to free a dead process's memory, and a launch would find it in use.
    In a container NVML shows the host's pids, so only the falling use can be seen.
    """
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            before = None
            while sample := (await gpus.sample(seconds)).gpus:
                used = sum(gpu.used_bytes or 0 for gpu in sample)
                listed = any(pids.intersection(gpu.pids) for gpu in sample)
                if not listed and before is not None and used >= before:
                    return
                before = used
                await asyncio.sleep(_POLL)
