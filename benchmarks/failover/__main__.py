"""What clients of the shipped HAProxy see when a rank of one of two replicas freezes.

Exits with 1 if a request fails with the supervisor, and with 2 if the run broke.
"""

import json
import os
import signal
import statistics
import subprocess
import sys
import time
from argparse import ArgumentParser
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from datetime import date
from pathlib import Path

from benchmarks import machine
from benchmarks.detection.server import PATIENCE, Broken
from benchmarks.detection.waiting import Waiter
from benchmarks.failover import replicas
from tests.e2e.balancer.haproxy import Outcome, balancer, complete, haproxy_command, problems
from tests.e2e.real_vllm.server import MODEL
from tests.harness import alive, in_background

ARRANGEMENTS = {"supervisor": replicas.supervised, "restart-loop": replicas.restart_loop}
BODY = {"model": MODEL, "prompt": "Once upon a time", "max_tokens": 16, "ignore_eos": True}
PERIOD = 0.5  # seconds between requests, whether or not the earlier ones have their answers
CLIENT_TIMEOUT = 600  # as in OpenAI's Python client
LATE = 60
MARGIN = 20  # seconds of traffic before the fault, and after the replica is back


@dataclass(frozen=True)
class Result:
    requests: int
    failed: list[str]
    late: int
    median: float
    worst: float
    back_after: float
    load_average: float  # over five minutes, at the end


def measure(arrangement: str, folder: Path, *, real: bool) -> Result:
    answers: list[Future[Outcome]] = []
    with ExitStack() as stack:
        pair = {}
        for name in "ab":
            (folder / name).mkdir(parents=True)
            pair[name] = stack.enter_context(ARRANGEMENTS[arrangement](folder / name, real=real))
        ports = {name: (each.port, each.supervisor_port) for name, each in pair.items()}
        proxy = stack.enter_context(balancer(folder, ports))

        def send_until(condition: Callable[[], object], what: str) -> None:
            deadline = time.monotonic() + PATIENCE
            for _ in Waiter().every(PERIOD):
                if condition():
                    return
                if time.monotonic() > deadline:
                    raise Broken(f"waited in vain for {what}; see {folder}")
                answers.append(in_background(complete, proxy.port, BODY, CLIENT_TIMEOUT))

        def send_for(seconds: float) -> None:
            until = time.monotonic() + seconds
            send_until(lambda: time.monotonic() >= until, "the clock")

        if not Waiter().until(lambda: proxy.up("ready") == {"a", "b"}, PATIENCE):
            raise Broken(f"the replicas did not start; see {folder}")
        # The supervisor's canary has warmed its servers up, and the others get the same chance.
        if problems(complete(each.port, BODY, PATIENCE) for each in pair.values()):
            raise Broken(f"a replica does not answer; see {folder}")

        send_for(MARGIN)
        rank = pair["a"].rank(1)
        rank.suspend()
        struck_at = time.monotonic()
        send_until(lambda: not alive([rank]) and "a" not in proxy.up("ready"), "the server to end")
        send_until(lambda: "a" in proxy.up("ready"), "a new server")
        back_after = time.monotonic() - struck_at
        send_for(MARGIN)
        outcomes = [answer.result() for answer in answers]
    seconds = [outcome.seconds for outcome in outcomes]
    return Result(
        requests=len(outcomes),
        failed=problems(outcomes),
        late=sum(each > LATE for each in seconds),
        median=statistics.median(seconds),
        worst=max(seconds),
        back_after=back_after,
        load_average=os.getloadavg()[1],
    )


def table(results: dict[str, Result]) -> str:
    lines = [
        f"| Replicas under | Requests | Failed | Over {LATE} s | Median | Worst latency "
        "| Replica back after | Load average |",
        "|---|--:|--:|--:|--:|--:|--:|--:|",
    ]
    for name, r in results.items():
        lines.append(
            f"| {name} | {r.requests} | {len(r.failed)} | {r.late} | {r.median:.1f} s "
            f"| {r.worst:.1f} s | {r.back_after:.0f} s | {r.load_average:.1f} |"
        )
    return "\n".join(lines)


def main() -> int:
    parser = ArgumentParser(prog="python -m benchmarks.failover", description=__doc__)
    add, names = parser.add_argument, list(ARRANGEMENTS)
    add("--real", action="store_true", help="use the vLLM that the variable VLLM names")
    add("--only", nargs="+", choices=names, default=names)
    add("--out", type=Path, default=Path("build/bench"), metavar="DIR", help="default: %(default)s")
    args = parser.parse_args()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: sys.exit(130))  # which ends the servers on its way

    stem = args.out.absolute() / f"failover-{'real' if args.real else 'simulator'}"
    logs = stem.with_name(f"{stem.name}-logs") / time.strftime("%m%d-%H%M%S")
    try:
        banner = subprocess.check_output([haproxy_command(), "-v"], text=True)
        results = {name: measure(name, logs / name, real=args.real) for name in args.only}
    except (Broken, AssertionError) as error:
        print(f"failover: {error}", file=sys.stderr)
        return 2
    setting = {
        "date": date.today().isoformat(),
        "machine": machine.describe(),
        "haproxy": banner.split()[2],
        "server": "real vLLM" if args.real else "simulator",
    }
    figures = {name: asdict(result) for name, result in results.items()}
    stem.with_suffix(".json").write_text(json.dumps(setting | figures, indent=2))
    print("{date}: {server} behind HAProxy {haproxy}, on {machine}\n".format(**setting))
    print(table(results))
    print(f"results: {stem.with_suffix('.json')}", file=sys.stderr)
    return int("supervisor" in results and bool(results["supervisor"].failed))


if __name__ == "__main__":
    sys.exit(main())
