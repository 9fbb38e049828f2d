"""Run the chosen scenarios, some at a time, and store each result as it comes."""

import sys
import threading
import time
import traceback
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import groupby
from pathlib import Path

from benchmarks.detection.results import Outage, Results, Trial, save
from benchmarks.detection.scenarios import HEALTHY, HUNG, NAMES, OUTAGE, Hung
from benchmarks.detection.server import Lab
from benchmarks.detection.trials import run_healthy, run_hung, run_outage
from benchmarks.detection.waiting import Stopped


def _watched_for(scenario: Hung) -> float:
    """Every watcher has had its say soon after a kill."""
    return 0 if scenario.name.startswith("killed-") else scenario.horizon


class Schedule:
    def __init__(self, lab: Lab, results: Results, path: Path) -> None:
        self._lab, self._results, self._path = lab, results, path
        self._lock, self._began = threading.Lock(), time.monotonic()

    def run(self, names: Collection[str], jobs: int) -> None:
        lab = self._lab
        healthy = [scenario for scenario in HEALTHY if scenario.name in names]
        hung = [scenario for scenario in HUNG if scenario.name in names]
        if lab.real:
            self._results.simulator_only = [s.name for s in HUNG if s.simulator_only]
            hung = [scenario for scenario in hung if not scenario.simulator_only]
        else:
            self._results.real_only = [s.name for s in HEALTHY if s.real_only]
            healthy = [scenario for scenario in healthy if not scenario.real_only]
        save(self._results, self._path)
        with ThreadPoolExecutor(jobs) as pool:
            for _, group in groupby(healthy, lambda scenario: scenario.setup):
                sharing = list(group)
                pool.submit(self._carry_out, [s.name for s in sharing], run_healthy(lab, sharing))
            # The longest first, so that no slot is left waiting for one of them at the end.
            for scenario in sorted(hung, key=_watched_for, reverse=True):
                pool.submit(self._carry_out, [scenario.name], run_hung(lab, scenario))
            if OUTAGE in names:
                pool.submit(self._carry_out, [OUTAGE], run_outage(lab))

    def _carry_out(self, names: list[str], life: Iterator[Trial | Outage]) -> None:
        """A scenario that breaks takes only those on its own server with it."""
        try:
            with closing(life):
                self._lab.waiter.sleep(0)
                for result in life:
                    self._lab.waiter.sleep(0)  # ^C reaches the servers too, which spoils a result
                    self._store(names[0], result)
                    names = names[1:] or names
        except Stopped:
            pass
        except Exception as error:
            if not self._lab.waiter.is_stopped:
                traceback.print_exc()
                for name in names:
                    self._store(name, error)

    def _store(self, name: str, result: Trial | Outage | Exception) -> None:
        results = self._results
        with self._lock:
            results.broken.pop(name, None)
            match result:
                case Outage():
                    results.outage = result
                case Trial():
                    others = [trial for trial in results.trials if trial.name != name]
                    results.trials = sorted([*others, result], key=lambda t: NAMES.index(t.name))
                case _:
                    results.broken[name] = repr(result)
            save(results, self._path)
            state = "BROKEN" if name in results.broken else "done"
            print(f"{time.monotonic() - self._began:5.0f} s  {name}: {state}", file=sys.stderr)
