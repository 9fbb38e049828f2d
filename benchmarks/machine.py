"""The hardware that a figure was measured on."""

import os
import platform
from pathlib import Path

import psutil


def describe() -> str:
    """Such as `2 cores of AMD EPYC 9B14, 23 GiB, Linux 6.1.0 on x86_64`."""
    cores = len(os.sched_getaffinity(0))
    memory = psutil.virtual_memory().total / 2**30
    system = f"{platform.system()} {platform.release().partition('-')[0]} on {platform.machine()}"
    return f"{cores} core{'s' * (cores > 1)} of {_processor()}, {memory:.0f} GiB, {system}"


def _processor() -> str:
    for line in Path("/proc/cpuinfo").read_text().splitlines():
        key, _, value = line.partition(":")
        if key.strip() == "model name":
            return " ".join(value.split())
    return "an unnamed processor"  # as on ARM


def busy_share(seconds: float) -> float:
    """The share of our cores' time that goes to work which does not give way."""
    times, cores = psutil.cpu_times_percent(seconds, percpu=True), os.sched_getaffinity(0)
    return sum(times[core].user + times[core].system for core in cores) / 100 / len(cores)
