"""A measured figure, and the target that it is held to."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import mean, stdev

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


def under(what: str, value: float, limit: float, unit: str) -> Figure:
    digits = 0 if value >= 30 else 1 if value >= 1 else 2
    return Figure(what, f"{value:.{digits}f}{unit}", f"under {limit:g}{unit}", value < limit)


def mean_and_noise(differences: Sequence[float]) -> tuple[float, float]:
    """The noise is half the 95% confidence interval."""
    assert len(differences) == PAIRS
    return mean(differences), _STUDENT * stdev(differences) / PAIRS**0.5


def table(figures: Iterable[Figure]) -> str:
    rows = (f"| {f.what} | {f.measured} | {f.target} | {_RESULTS[f.is_met]} |" for f in figures)
    return "\n".join(["| What | Measured | Target | |", "|---|--:|---|---|", *rows])


def peak_mib(pid: int) -> float:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024
