"""The driver can take seconds to free a dead process's memory, and a launch would find it busy."""

import asyncio
from contextlib import suppress

from vllm_supervisor.probes.gpus import GpuReader

_POLL = 1.0


async def wait_for_gpu_memory(gpus: GpuReader, pids: set[int], seconds: float) -> None:
    """Until no GPU lists one of `pids`, and use has stopped falling.

    In a container NVML shows the host's pids, so the second sign is all that there is.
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
