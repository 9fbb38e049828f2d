"""The data-parallel engines of a mixture of experts step together. SIMULATED_MOE=1 selects them.

In vLLM the model decides this, and no flag. While one engine has a request, the others run
dummy steps. Such a stretch is a wave.
"""

import multiprocessing
import os

from vllm_supervisor.simulator.gpu import Gpus

IN_USE = os.environ.get("SIMULATED_MOE") == "1"
_SYNC_INTERVAL = 16  # vLLM's default


class Lockstep:
    """What the engines and their ranks share. Each process counts waves and steps for itself."""

    def __init__(self, engines: int, ranks: int) -> None:
        context = multiprocessing.get_context("spawn")
        self.gpus = Gpus(engines * ranks)
        # A rank meets only the ranks that have its place in the other engines.
        self.groups = [context.Barrier(engines) for _ in range(ranks)]
        self._engines = context.Barrier(engines)
        self._unfinished = context.RawArray("b", engines)
        self._started = context.RawValue("q", 0)
        self._wave, self._steps = 1, 0

    @property
    def is_running(self) -> bool:
        return bool(self._started.value >= self._wave)

    def start_wave(self) -> None:
        self._started.value = self._wave

    def sync_dp_state(self, engine: int, *, has_unfinished: bool) -> None:
        """Count a step. Now and then, end the wave if no engine has a request."""
        self._steps += 1
        is_due = self._steps == 1 or self._steps % _SYNC_INTERVAL == 0
        if is_due and not self.all_reduce(engine, has_unfinished):
            self._wave, self._steps = self._wave + 1, 0

    def all_reduce(self, engine: int, value: bool) -> bool:
        self._unfinished[engine] = value
        self._engines.wait()
        result = any(self._unfinished)
        self._engines.wait()  # so that none writes again before all have read
        return result
