"""How fast the daemon reads a serving server's output, beside mtail with the same patterns."""

import filecmp
import os
import re
import shlex
import shutil
import subprocess
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path

from benchmarks.cost import logs, servers
from benchmarks.cost.figures import Figure, Setting, peak_mib, under
from tests.harness import Daemon, free_port, request
from vllm_supervisor.policy.loading import load_policy

LINES = 1_000_000
MTAIL_LINES = 20_000
LONG_LINE = 50 * 10**6
LAST_LINE = "No available shared memory broadcast block found in 60 seconds.\n"  # it is counted


def measure(setting: Setting) -> Iterator[Figure]:
    floods = []
    for name, mix in logs.MIXES.items():
        floods.append(_pour(servers.new_folder(setting, name), partial(_lines, mix, LINES)))
        ours = LINES / floods[-1][0]
        yield Figure(f"Log intake, {name}", f"{ours:,.0f} lines/s", "200,000", ours >= 200_000)
        yield _beside_mtail(setting, name, mix, ours)
    worst = partial(_lines, logs.only_errors, LINES // 10)
    ours = LINES // 10 / _pour(servers.new_folder(setting, "errors"), worst)[0]
    yield Figure("Log intake, only errors", f"{ours:,.0f} lines/s", "none: the worst case", None)
    yield _beside_mtail(setting, "only errors", logs.only_errors, ours)
    long_line = _pour(servers.new_folder(setting, "line"), lambda _: ["x" * LONG_LINE, "\n"])
    for what, runs in (("A million lines", floods), ("One line of 50 MB", [long_line])):
        yield under(f"{what}: passed on in", max(seconds for seconds, _ in runs), 10, " s")
        yield under(f"{what}: peak memory", max(peak for _, peak in runs), 150, " MiB")


def _lines(mix: logs.Mix, count: int, pids: logs.Pids) -> Iterator[str]:
    return (f"{header}{message}\n" for header, message in islice(mix(pids), count))


def _beside_mtail(setting: Setting, name: str, mix: logs.Mix, ours: float) -> Figure:
    messages = (line.message for line in islice(mix(logs.Pids()), MTAIL_LINES))
    theirs = MTAIL_LINES / _mtail_seconds(
        servers.new_folder(setting, f"mtail-{mix.__name__}"), messages
    )
    measured = f"{theirs:,.0f} lines/s; ours is {ours / theirs:.0f} times that"
    return Figure(f"mtail, {name}", measured, "no faster than ours", ours >= theirs)


def _pour(folder: Path, text: Callable[[logs.Pids], Iterable[str]]) -> tuple[float, float]:
    """The seconds until the daemon has read it all, and its peak memory."""
    pipe, flood, port = folder / "pipe", folder / "flood", free_port()
    os.mkfifo(pipe)
    # The server's own lines go to stderr, so that stdout can be compared with what was poured.
    script = (
        f"cat {shlex.quote(str(pipe))} & exec {shlex.join(servers.simulator_command(port))} >&2"
    )
    options = ["--url", f"http://127.0.0.1:{port}"]
    with Daemon(folder, ["sh", "-c", script], options=options, patience=120) as daemon:
        workers = daemon.wait_for_ranks(2)
        pids = logs.Pids(daemon.status()["pid"], workers[0].ppid(), [w.pid for w in workers])
        with flood.open("w") as file:
            file.writelines(text(pids))
            file.write(f"(EngineCore pid={pids.engine}) INFO 03-14 10:00:00 [a.py:1] {LAST_LINE}")
        began = time.monotonic()
        with flood.open("rb") as source, pipe.open("wb") as sink:
            shutil.copyfileobj(source, sink)
        daemon.wait_for(lambda: daemon.metric("shm_warnings_total"))
        daemon.wait_for(lambda: daemon.stdout.stat().st_size >= flood.stat().st_size)
        result = time.monotonic() - began, peak_mib(daemon.process.pid)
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
            began = time.monotonic()
            file.write(text.encode())
            wait_until(lambda: has_read(text.count("\n")))
            return time.monotonic() - began
        finally:
            mtail.kill()
