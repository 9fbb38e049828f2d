"""What the supervisor costs, beside a release and peers. Exits with 1 if a target is missed."""

import signal
import sys
import tempfile
from argparse import ArgumentParser
from pathlib import Path

from benchmarks import machine
from benchmarks.cost import canaries, diagnosing, idle, intake, release, throughput
from benchmarks.cost.figures import Setting, table

PARTS = {
    "idle": idle,
    "canaries": canaries,
    "intake": intake,
    "throughput": throughput,
    "diagnose": diagnosing,
}


def main() -> None:
    parser = ArgumentParser(prog="python -m benchmarks.cost", description=__doc__)
    parser.add_argument("--real", action="store_true", help="real vLLM, and full lengths")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    arguments = parser.parse_args()
    release.programs()  # if it is missing, say so before anything has been measured
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers are stopped
    figures = []
    with tempfile.TemporaryDirectory() as folder:
        for name in arguments.only:
            for figure in PARTS[name].measure(Setting(Path(folder), arguments.real)):
                print(f"{figure.what}: {figure.measured}", file=sys.stderr)
                figures.append(figure)
    print(f"## Cost\n\n{machine.describe()}. The release is {release.NAME}.\n\n{table(figures)}")
    sys.exit(any(figure.is_met is False for figure in figures))


if __name__ == "__main__":
    main()
