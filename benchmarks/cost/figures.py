"""A measured figure, and the target that it is held to."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import mean, stdev

import psutil

NO_WORSE = 1.1  # as a ratio; two runs of the same program differ by several percent
PAIRS = 12
_STUDENT = 2.201  # for 95% and that many pairs
_RESULTS = {True: "met", False: "MISSED", None: ""}


@dataclass(frozen=True)
class Setting:
    folder: Path
    real: bool  # real vLLM, and full lengths


@dataclass(frozen=True)
class Figure:
    what: str
    measured: str
    target: str
    is_met: bool | None


def against_release(what: str, values: Iterable[float], unit: str, most: float) -> Figure:
    """`values` are ours and the release's, and `most` is the highest ratio that passes."""
    ours, theirs = values
    measured = f"{ours:.3g}{unit}, {ours / theirs:.2f} times the release's {theirs:.3g}"
    return Figure(what, measured, f"at most {most:g} times", ours <= most * theirs)


def mean_and_noise(differences: Sequence[float]) -> tuple[float, float]:
    """The noise is half the 95% confidence interval."""
    assert len(differences) == PAIRS
    return mean(differences), _STUDENT * stdev(differences) / PAIRS**0.5


def table(figures: Iterable[Figure]) -> str:
    rows = (f"| {f.what} | {f.measured} | {f.target} | {_RESULTS[f.is_met]} |" for f in figures)
    return "\n".join(["| What | Measured | Target | |", "|---|--:|---|---|", *rows])


def cpu_seconds(pid: int) -> float:
    """With those of its launchers, and of helpers that have ended, such as py-spy."""
    own = (sum(launcher.cpu_times()[:2]) for launcher in launchers_of(pid))
    return sum(psutil.Process(pid).cpu_times()[:4]) + sum(own)


def launchers_of(pid: int) -> list[psutil.Process]:
    found = []
    for child in psutil.Process(pid).children():
        with suppress(psutil.NoSuchProcess):
            found += [child] * (child.name() == "vllm-launcher")
    return found


def peak_mib(pid: int) -> float:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024
