"""`diagnose` on a large log beside the release, and on a tenth of it."""

import json
import os
import statistics
import subprocess
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path

from benchmarks.cost import logs, release
from benchmarks.cost.figures import (
    NO_WORSE,
    Figure,
    Setting,
    against_release,
    cpu_seconds,
    peak_mib,
)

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
        statistics.median(_side_by_side(log)[0][0] for _ in range(5))
        for log in (_write_log(setting, 0), _write_log(setting, megabytes // 10))
    )
    seconds, peaks = zip(*_side_by_side(_write_log(setting, megabytes)), strict=True)
    growth = (seconds[0] - start) / (tenth - start)
    what = f"`diagnose` on {megabytes:,} MB"
    yield against_release(f"{what}: CPU", seconds, " s", 0.33)
    yield against_release(f"{what}: peak memory", peaks, " MiB", NO_WORSE)
    yield Figure(
        f"{what}: growth", f"{growth:.1f} times a tenth's CPU", "at most 15 times", growth <= 15
    )


def _write_log(setting: Setting, megabytes: int) -> Path:
    """The cause is in the last lines."""
    path, left = setting.folder / f"{megabytes}.log", megabytes * 10**6
    mixed = chain.from_iterable(
        zip(*(mix(logs.Pids()) for mix in logs.MIXES.values()), strict=True)
    )
    with path.open("w") as file:
        while left > 0:
            left -= file.write("{}{}\n".format(*next(mixed)))
        file.write(FATAL)
    return path


def _side_by_side(log: Path) -> list[tuple[float, float]]:
    """Two programs at once slow each other down, so the short runs have company too."""
    return release.side_by_side(lambda _, program: _diagnose(log, program))


def _diagnose(log: Path, program: release.Program) -> tuple[float, float]:
    """Its CPU seconds and its peak memory."""
    peak = 0.0
    with subprocess.Popen([*program, "diagnose", "--json", log], stdout=subprocess.PIPE) as process:
        # It is left unreaped, so that its CPU time can still be read.
        while not os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            with suppress(IndexError):  # it has just ended
                peak = peak_mib(process.pid)  # its rusage would count our own size before the exec
            time.sleep(0.02)
        seconds, answer = cpu_seconds(process.pid), process.communicate()[0]
    if json.loads(answer)["ranks"] != [1]:
        raise RuntimeError(f"the diagnosis is wrong: {answer!r}")
    return seconds, peak
