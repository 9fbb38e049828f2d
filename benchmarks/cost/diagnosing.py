"""`diagnose` on a large log, and on a tenth of it."""

import json
import statistics
import subprocess
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain

from benchmarks.cost import logs
from benchmarks.cost.figures import Figure, Setting, peak_mib, under
from tests.harness import SUPERVISOR

FATAL = (
    "(Worker_TP1 pid=301) ERROR 03-14 23:59:59 [multiproc_executor.py:949] "
    "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB\n"
    "(EngineCore pid=200) ERROR 03-14 23:59:59 [core.py:1110] "
    "EngineCore encountered a fatal error.\n"
)


def measure(setting: Setting) -> Iterator[Figure]:
    megabytes = 1000 if setting.real else 100
    # The short runs are repeated, as the ratio multiplies their noise by ten.
    start, tenth = (
        statistics.median(_diagnose(setting, size)[0] for _ in range(5))
        for size in (0, megabytes // 10)
    )
    seconds, peak = _diagnose(setting, megabytes)
    growth = (seconds - start) / (tenth - start)
    what = f"`diagnose` on {megabytes:,} MB"
    measured = f"{seconds:.0f} s, {growth:.1f} times that for a tenth"
    yield Figure(f"{what}: time", measured, "linear: 11 times at most", growth <= 11)
    yield under(f"{what}: peak memory", peak, 150, " MiB")


def _diagnose(setting: Setting, megabytes: int) -> tuple[float, float]:
    """Its seconds and its peak memory. The cause is in the last lines."""
    path, left = setting.folder / "saved.log", megabytes * 10**6
    mixed = chain.from_iterable(
        zip(*(mix(logs.Pids()) for mix in logs.MIXES.values()), strict=True)
    )
    with path.open("w") as file:
        while left > 0:
            left -= file.write("{}{}\n".format(*next(mixed)))
        file.write(FATAL)
    began, peak = time.monotonic(), 0.0
    command = [*SUPERVISOR, "diagnose", "--json", path]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        while process.poll() is None:  # its rusage would count our own size before the exec
            with suppress(IndexError):  # it has just ended
                peak = peak_mib(process.pid)
            time.sleep(0.02)
        answer = process.communicate()[0]
    seconds = time.monotonic() - began
    path.unlink()
    if json.loads(answer)["ranks"] != [1]:
        raise RuntimeError(f"the diagnosis is wrong: {answer!r}")
    return seconds, peak
