"""A stand-in for GPUs, which run a step after its launch has returned. SIMULATED_GPU=1 selects it.

It has no thread of its own, as a real device shows in no Python stack.
"""

import os
import time
from multiprocessing.sharedctypes import RawArray

IN_USE = os.environ.get("SIMULATED_GPU") == "1"
_REMEMBERED = 8  # steps; more than an engine ever has under way


class Gpus:
    """Those of the ranks that step together. Each step has a collective among them all."""

    def __init__(self, count: int) -> None:
        self._launched = RawArray("q", count)
        self._ends = RawArray("d", count * _REMEMBERED)

    def launch(self, rank: int, seconds: float) -> int:
        """Queue a step behind the rank's last one, and return its number at once."""
        count = len(self._launched)
        step: int = self._launched[rank % count] + 1
        end = max(time.monotonic(), self._end_of(step - 1)) + seconds
        self._ends[step % _REMEMBERED * count + rank % count] = end
        self._launched[rank % count] = step
        return step

    def synchronize(self, step: int) -> None:
        while min(self._launched) < step or time.monotonic() < self._end_of(step):
            time.sleep(0.002)

    def _end_of(self, step: int) -> float:
        count = len(self._launched)
        first = step % _REMEMBERED * count
        return float(max(self._ends[first : first + count]))
