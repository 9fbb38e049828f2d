"""What the daemon takes while nothing is wrong, with one target and with a hundred."""

import signal
import statistics
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack

import psutil

from benchmarks.cost import servers
from benchmarks.cost.figures import PAIRS, Figure, Setting, mean_and_noise, peak_mib, under
from tests.harness import SUPERVISOR, Daemon, request
from vllm_supervisor.control.recorder import WINDOW

FLEET = 100
SCRAPE_INTERVAL = 15  # Prometheus is part of the load


def measure(setting: Setting) -> Iterator[Figure]:
    # Memory is steady only once the recordings have reached their full length.
    seconds = WINDOW + 120 if setting.real else 60
    with ExitStack() as stack:
        one = stack.enter_context(servers.one_server(setting, "one"))
        one.wait_for_ranks(2)
        many = stack.enter_context(servers.fleet(servers.new_folder(setting, "many"), FLEET))
        many.wait_for(lambda: _has_settled(many))

        shares = _shares_of_a_core([one, many], seconds)
        if one.incidents() or many.incidents():
            raise RuntimeError("an idle server was restarted")
        yield under("Idle with one target: CPU", shares[0], 1, "% of a core")
        yield under("Idle with one target: peak memory", peak_mib(one.process.pid), 80, " MiB")
        yield under(f"{FLEET} simulated targets: CPU", shares[1], 15, "% of a core")
        yield under(
            f"{FLEET} simulated targets: peak memory", peak_mib(many.process.pid), 200, " MiB"
        )
        yield under("`status`, one target", _status_seconds(one), 0.3, " s")
        yield under(f"`status`, {FLEET} targets", _status_seconds(many), 0.3, " s")

        alone = stack.enter_context(servers.simulated(servers.new_folder(setting, "alone")))
        yield _verdicts(alone, many)


def _has_settled(many: Daemon) -> bool:
    """In the crowd of the start py-spy may time out, and is then tried again."""
    targets = many.targets().values()
    return sum(t["ready"] and t["probes"]["stacks"]["working"] is True for t in targets) == FLEET


def _shares_of_a_core(daemons: Sequence[Daemon], seconds: int) -> list[float]:
    def spent() -> list[float]:  # with that of helpers such as py-spy
        return [sum(psutil.Process(daemon.process.pid).cpu_times()[:4]) for daemon in daemons]

    before, began = spent(), time.monotonic()
    for _ in range(seconds // SCRAPE_INTERVAL):
        for daemon in daemons:
            request(daemon.listen, "/metrics")
        time.sleep(SCRAPE_INTERVAL)
    took = time.monotonic() - began
    return [100 * (now - then) / took for then, now in zip(before, spent(), strict=True)]


def _status_seconds(daemon: Daemon) -> float:
    def once() -> float:
        began = time.monotonic()
        command = [*SUPERVISOR, "status", "--state-dir", daemon.state_dir]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return time.monotonic() - began

    return statistics.median(once() for _ in range(11))


def _verdicts(alone: Daemon, many: Daemon) -> Figure:
    """A rank is frozen in each at the same moments, which fall anywhere between two probes."""
    times: tuple[list[float], list[float]] = [], []
    for number in range(PAIRS):
        ranks = alone.wait_for_ranks(2)[1], many.wait_for_ranks(2, f"t{number}")[1]
        time.sleep(2 * number / PAIRS)
        for rank in ranks:
            rank.send_signal(signal.SIGSTOP)
        frozen_at = time.time()
        for daemon, seconds in zip((alone, many), times, strict=True):
            seconds.append(daemon.wait_for_incident(number + 1)["at"] - frozen_at)
        alone.ask("reset")  # or its back-off would grow
    later, noise = mean_and_noise([many - one for one, many in zip(*times, strict=True)])
    return Figure(
        f"{FLEET} simulated targets: verdict on a frozen rank",
        f"{statistics.mean(times[1]):.1f} s, {later:+.1f} s ± {noise:.1f} s against one target",
        "no later, within the noise",
        later <= noise,
    )
