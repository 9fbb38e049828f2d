"""Read NVIDIA GPUs through NVML. Their load is evidence for people, and never excuses a stall."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import pynvml

from vllm_supervisor.model.observations import Gpu, GpusSampled
from vllm_supervisor.system.waiting import BlockingCalls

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

    memory = ask(pynvml.nvmlDeviceGetMemoryInfo)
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
