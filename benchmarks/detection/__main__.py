"""Every watcher side by side on the same faults.

Exits with 1 if a target is missed, and with 2 if a component is missing or a scenario broke.
"""

import os
import signal
import sys
import threading
from argparse import ArgumentParser, Namespace
from datetime import date
from pathlib import Path

from pydantic import ValidationError

from benchmarks import machine
from benchmarks.detection import chart, components, report, scoring
from benchmarks.detection.results import Results, load
from benchmarks.detection.scenarios import NAMES, OUTAGE
from benchmarks.detection.schedule import Schedule
from benchmarks.detection.server import Lab
from benchmarks.detection.settings import HORIZON
from benchmarks.detection.waiting import Waiter
from benchmarks.detection.watchers import WATCHERS

REAL_JOBS = 3
SIMULATED_STARTS = 2  # at a time for each core; with all at once the probes would time out


def parse_arguments() -> Namespace:
    parser = ArgumentParser(prog="python -m benchmarks.detection", description=__doc__)
    add = parser.add_argument
    add("--real", action="store_true", help="use the vLLM that the variable VLLM names")
    add("--jobs", type=int, metavar="N", help=f"servers at a time: all, or {REAL_JOBS} real ones")
    add("--only", nargs="+", choices=NAMES, default=NAMES, metavar="NAME", help=", ".join(NAMES))
    add("--out", type=Path, default=Path("build/bench"), metavar="DIR", help="default: %(default)s")
    add("--resume", action="store_true", help="keep the results in DIR, and run what they lack")
    add("--redraw", type=Path, metavar="JSON", help="run nothing: the tables and chart of a result")
    args = parser.parse_args()
    if args.jobs is not None and args.jobs < 1:
        parser.error("--jobs must be at least 1")
    return args


def measure(args: Namespace) -> Path:
    stem = args.out.absolute() / f"detection-{'real' if args.real else 'simulator'}"
    path, peers = stem.with_suffix(".json"), components.find_peers()
    results = Results(
        real=args.real,
        date=date.today().isoformat(),
        machine=machine.describe(),
        versions=components.versions(peers, real=args.real),
        horizon=HORIZON,
        watchers={watcher.name: watcher.settings for watcher in WATCHERS},
    )
    names = set(args.only)
    if args.resume and path.exists():
        results = load(path)
        names -= {trial.name for trial in results.trials}
        names -= {OUTAGE} if results.outage else set()

    # Servers take turns at what is heavy or timed closely.
    cores = threading.Semaphore(1 if args.real else SIMULATED_STARTS * len(os.sched_getaffinity(0)))
    lab = Lab(args.real, peers, stem.with_name(f"{stem.name}-logs"), Waiter(), cores)
    lab.logs.mkdir(parents=True, exist_ok=True)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: lab.waiter.stop())
    Schedule(lab, results, path).run(names, args.jobs or (REAL_JOBS if args.real else len(NAMES)))
    if lab.waiter.is_stopped:
        print(f"interrupted; what had finished is in {path}", file=sys.stderr)
        sys.exit(130)
    return path


def main() -> int:
    args = parse_arguments()
    try:
        path = args.redraw or measure(args)
        results = load(path)
    except (components.Missing, OSError, ValidationError) as error:
        print(f"detection: {error}", file=sys.stderr)
        return 2
    print(report.markdown(results))
    path.with_suffix(".svg").write_text(chart.svg(results))
    print(f"results: {path}\nchart: {path.with_suffix('.svg')}", file=sys.stderr)
    if results.broken:
        return 2
    return int(any(target.met is False for target in scoring.targets(results)))


if __name__ == "__main__":
    sys.exit(main())
