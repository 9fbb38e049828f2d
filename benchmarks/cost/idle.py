"""What the daemon takes while nothing is wrong, with one target and with a hundred.

The release runs beside it throughout, with servers of its own.
"""

import operator
import signal
import statistics
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack

from benchmarks.cost import release, servers
from benchmarks.cost.figures import (
    NO_WORSE,
    PAIRS,
    Figure,
    Setting,
    against_release,
    cpu_seconds,
    launchers_of,
    mean_and_noise,
    peak_mib,
)
from tests.harness import Daemon, request
from vllm_supervisor.control.recorder import WINDOW

FLEET = 100
_AT_ONCE = 10
SCRAPE_INTERVAL = 15  # Prometheus is part of the load


def measure(setting: Setting) -> Iterator[Figure]:
    # Memory is steady only once the recordings have reached their full length.
    seconds = WINDOW + 120 if setting.real else 60
    programs = release.programs()
    with ExitStack() as stack:
        ones = [
            stack.enter_context(servers.one_server(setting, f"one-{name}", program))
            for name, program in programs.items()
        ]
        for one in ones:
            one.wait_for_ranks(2)
        fleets = [
            stack.enter_context(servers.Fleet(servers.new_folder(setting, name), program))
            for name, program in programs.items()
        ]
        _fill(fleets)
        time.sleep(SCRAPE_INTERVAL)  # a start asks every prompt once, to learn the right answers

        shares = _shares_of_a_core([*ones, *fleets], seconds)
        if any(daemon.incidents() for daemon in (*ones, *fleets)):
            raise RuntimeError("an idle server was restarted")
        yield from _with_launchers(ones[0], fleets[0], shares[0])
        for what, daemons, cpu, most_cpu, most_memory in (
            ("one target", ones, shares[:2], NO_WORSE, NO_WORSE),
            (f"{FLEET} simulated targets", fleets, shares[2:], 0.5, 1),
        ):
            peaks = (peak_mib(daemon.process.pid) for daemon in daemons)
            yield against_release(f"Idle with {what}: CPU", cpu, "% of a core", most_cpu)
            yield against_release(f"Idle with {what}: own peak memory", peaks, " MiB", most_memory)
            yield against_release(f"`status` with {what}", _status_seconds(daemons), " s", NO_WORSE)

        alone = stack.enter_context(servers.simulated(servers.new_folder(setting, "alone")))
        yield from _verdicts(alone, *fleets)


def _with_launchers(one: Daemon, fleet: Daemon, share: float) -> Iterator[Figure]:
    """The release has none, so these are no ratios."""
    [launcher], many = launchers_of(one.process.pid), launchers_of(fleet.process.pid)
    memory = peak_mib(one.process.pid) + peak_mib(launcher.pid)
    measured = f"{share:.2f}% of a core, {memory:.1f} MiB"
    is_met = share < 1 and memory < 90
    yield Figure("Idle with one target and its launcher", measured, "under 1% and 90 MiB", is_met)
    own = statistics.mean(each.memory_full_info().pss for each in many) / 2**20
    yield Figure(f"Each of {FLEET} launchers, with shared pages split", f"{own:.1f} MiB", "", None)


def _fill(fleets: Sequence[servers.Fleet]) -> None:
    """A few at a time, as a slow machine that started them all would make them look hung."""
    for fleet in fleets:
        fleet.settle()  # it cannot be told to reload before it has started
    for size in range(_AT_ONCE, FLEET + 1, _AT_ONCE):
        for fleet in fleets:
            fleet.grow_to(size)
            fleet.settle()


def _shares_of_a_core(daemons: Sequence[Daemon], seconds: int) -> list[float]:
    def spent() -> list[float]:
        return [cpu_seconds(daemon.process.pid) for daemon in daemons]

    before, began = spent(), time.monotonic()
    for _ in range(seconds // SCRAPE_INTERVAL):
        for daemon in daemons:
            request(daemon.listen, "/metrics")
        time.sleep(SCRAPE_INTERVAL)
    took = time.monotonic() - began
    return [100 * (now - then) / took for then, now in zip(before, spent(), strict=True)]


def _status_seconds(daemons: Sequence[Daemon]) -> list[float]:
    """They take turns. The fastest run of each counts, as other work can only slow one down."""

    def once(daemon: Daemon) -> float:
        began = time.monotonic()
        command = [*daemon.program, "status", "--state-dir", daemon.state_dir]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return time.monotonic() - began

    rounds = [[once(daemon) for daemon in daemons] for _ in range(40)]
    return [min(times) for times in zip(*rounds, strict=True)]


def _verdicts(alone: Daemon, ours: Daemon, theirs: Daemon) -> Iterator[Figure]:
    """A rank is frozen in each at the same moments, which fall anywhere between two probes."""
    times: dict[Daemon, list[float]] = {alone: [], ours: [], theirs: []}
    for number in range(PAIRS):
        ranks = [each.wait_for_ranks(2, None if each is alone else f"t{number}") for each in times]
        time.sleep(2 * number / PAIRS)
        for _, rank in ranks:
            rank.send_signal(signal.SIGSTOP)
        frozen_at = time.time()
        for daemon, seconds in times.items():
            seconds.append(daemon.wait_for_incident(number + 1)["at"] - frozen_at)
        alone.ask("reset")  # or its back-off would grow
    for name, other in (("one target", alone), ("the release", theirs)):
        later, noise = mean_and_noise(list(map(operator.sub, times[ours], times[other])))
        yield Figure(
            f"Verdict on a frozen rank among {FLEET} targets, against {name}",
            f"{statistics.mean(times[ours]):.1f} s, {later:+.1f} s ± {noise:.1f} s",
            "no later, within the noise",
            later <= noise,
        )
