"""What reading a server's output costs, beside the release and mtail with the same patterns."""

import filecmp
import os
import re
import shlex
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from benchmarks.cost import logs, release, servers
from benchmarks.cost.figures import (
    NO_WORSE,
    Figure,
    Setting,
    against_release,
    cpu_seconds,
    peak_mib,
)
from tests.harness import Daemon, free_port, request
from vllm_supervisor.policy.loading import load_policy

LINES = 1_000_000
MTAIL_LINES = 20_000
LONG_LINE = 50 * 10**6
LAST_LINE = "No available shared memory broadcast block found in 60 seconds.\n"  # it is counted


class Cost(NamedTuple):
    cpu_seconds: float
    peak_mib: float


def measure(setting: Setting) -> Iterator[Figure]:
    loads = {name: (mix, LINES) for name, mix in logs.MIXES.items()}
    loads["only errors"] = logs.only_errors, LINES // 10
    peaks = []
    for name, (mix, count) in loads.items():
        costs = release.side_by_side(partial(_pour, setting, partial(_lines, mix, count)))
        seconds = [cost.cpu_seconds for cost in costs]
        peaks.append([cost.peak_mib for cost in costs])
        yield against_release(f"{count:,} lines, {name}: CPU", seconds, " s", NO_WORSE)
        yield _beside_mtail(setting, name, mix, count / seconds[0])
    highest = map(max, zip(*peaks, strict=True))
    yield against_release("Those lines: peak memory", highest, " MiB", NO_WORSE)
    costs = release.side_by_side(partial(_pour, setting, lambda _: ["x" * LONG_LINE, "\n"]))
    long_seconds, long_peaks = zip(*costs, strict=True)
    # It is too short to time well, but work that grew with the square of the length would show.
    yield against_release("One line of 50 MB: CPU", long_seconds, " s", 2)
    yield against_release("One line of 50 MB: peak memory", long_peaks, " MiB", NO_WORSE)


def _lines(mix: logs.Mix, count: int, pids: logs.Pids) -> Iterator[str]:
    return (f"{header}{message}\n" for header, message in islice(mix(pids), count))


def _beside_mtail(setting: Setting, name: str, mix: logs.Mix, ours: float) -> Figure:
    messages = (line.message for line in islice(mix(logs.Pids()), MTAIL_LINES))
    theirs = MTAIL_LINES / _mtail_seconds(
        servers.new_folder(setting, f"mtail-{mix.__name__}"), messages
    )
    measured = f"{ours:,.0f}, {ours / theirs:.0f} times mtail's {theirs:,.0f}"
    return Figure(f"Lines a CPU second, {name}", measured, "at least mtail's", ours >= theirs)


def _pour(
    setting: Setting,
    text: Callable[[logs.Pids], Iterable[str]],
    name: str,
    program: release.Program,
) -> Cost:
    """What it costs the daemon to read it all and pass it on."""
    folder = Path(tempfile.mkdtemp(prefix=name, dir=setting.folder))
    pipe, flood, port = folder / "pipe", folder / "flood", free_port()
    os.mkfifo(pipe)
    # The server's own lines go to stderr, so that stdout can be compared with what was poured.
    script = (
        f"cat {shlex.quote(str(pipe))} & exec {shlex.join(servers.simulator_command(port))} >&2"
    )
    options = ["--url", f"http://127.0.0.1:{port}"]
    with Daemon(
        folder, ["sh", "-c", script], options=options, patience=300, program=program
    ) as daemon:
        workers = daemon.wait_for_ranks(2)
        pids = logs.Pids(daemon.status()["pid"], workers[0].ppid(), [w.pid for w in workers])
        with flood.open("w") as file:
            file.writelines(text(pids))
            file.write(f"(EngineCore pid={pids.engine}) INFO 03-14 10:00:00 [a.py:1] {LAST_LINE}")
        before = cpu_seconds(daemon.process.pid)
        with flood.open("rb") as source, pipe.open("wb") as sink:
            shutil.copyfileobj(source, sink)
        daemon.wait_for(lambda: daemon.stdout.stat().st_size >= flood.stat().st_size)
        daemon.wait_for(lambda: daemon.metric("shm_warnings_total"))
        result = Cost(cpu_seconds(daemon.process.pid) - before, peak_mib(daemon.process.pid))
        if not filecmp.cmp(flood, daemon.stdout, shallow=False) or daemon.incidents():
            raise RuntimeError("the output was changed, or the server restarted")
    flood.unlink()
    daemon.stdout.unlink()
    return result


def mtail_program() -> str:
    patterns = load_policy("default").line_meanings.sources
    blocks = (
        "/" + re.sub(r"(\\.)|/", lambda m: m[1] or r"\/", source) + f'/ {{\nmatched["{n}"]++\n}}\n'
        for n, source in enumerate(patterns)
    )
    return f"counter matched by pattern\ncounter seen\n{''.join(blocks)}/$/ {{\nseen++\n}}\n"


def _mtail_seconds(folder: Path, messages: Iterable[str]) -> float:
    """mtail is spared our first step: it gets each message without its prefix and header."""
    (program := folder / "vllm.mtail").write_text(mtail_program())
    log, port = folder / "vllm.log", free_port()
    log.touch()
    command = [Path(os.environ["PEERS"], "bin/mtail"), "--progs", program, "--logs", log]
    command += ["--address", "127.0.0.1", "--port", str(port), "--log_dir", folder]
    command += ["--poll_interval", "10ms", "--max_regexp_length", "100000"]

    def has_read(lines: int) -> bool:
        with suppress(ConnectionError):
            found = re.search(r"^seen\S* (\S+)", request(port, "/metrics")[1], re.M)
            return bool(found and float(found[1]) >= lines)
        return False

    def wait_until(condition: Callable[[], bool]) -> None:
        deadline = time.monotonic() + 120
        while not condition():
            if mtail.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError("mtail does not read its log")
            time.sleep(0.05)

    text = "".join(f"{message}\n" for message in messages)
    with subprocess.Popen(command) as mtail, log.open("ab", buffering=0) as file:
        try:
            wait_until(lambda: file.write(b"is it following yet?\n") and has_read(1))
            before = cpu_seconds(mtail.pid)
            file.write(text.encode())
            wait_until(lambda: has_read(text.count("\n")))
            return cpu_seconds(mtail.pid) - before
        finally:
            mtail.kill()
