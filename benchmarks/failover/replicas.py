"""A replica under the real daemon on its default policy, or under a plain restart loop."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from threading import Event

import psutil

from tests.e2e.real_vllm.server import ENV, MODEL, SMALL, vllm_command
from tests.harness import Daemon, free_port, in_background

# About the real model's pace on two cores.
_SIMULATED_PACE = {"SIMULATED_STEP_SECONDS": "0.06"}


@dataclass
class Replica:
    port: int
    supervisor_port: int
    parent: psutil.Process | None = None  # of the ranks, at some remove

    def rank(self, number: int) -> psutil.Process:
        """By vLLM's own title, so that the daemon has no say in which rank is struck."""
        title = [f"VLLM::Worker_TP{number}"]
        return next(p for p in self.parent.children(recursive=True) if p.cmdline()[:1] == title)


def _launch(port: int, *, real: bool) -> tuple[list[str], dict[str, str]]:
    flags = ["serve", MODEL, "--host", "127.0.0.1", "--port", str(port), "-tp", "2"]
    if real:
        return [vllm_command(), *flags, "--max-model-len", "512", *SMALL], ENV
    return [sys.executable, "-m", "vllm_supervisor.simulator", *flags], _SIMULATED_PACE


@contextmanager
def supervised(folder: Path, *, real: bool) -> Iterator[Replica]:
    port = free_port()
    command, env = _launch(port, real=real)
    with Daemon(folder, command, env=env) as daemon:
        yield Replica(port, daemon.listen, psutil.Process(daemon.process.pid))


def _kill_session(session: int) -> None:
    for process in psutil.process_iter():
        with suppress(psutil.Error, ProcessLookupError):
            is_ours = os.getsid(process.pid) == session
            if is_ours and "resource_tracker" not in " ".join(process.cmdline()):
                process.kill()  # the tracker then clears /dev/shm, and ends


@contextmanager
def restart_loop(folder: Path, *, real: bool) -> Iterator[Replica]:
    """As systemd's `Restart=always`: when the server exits, kill what it has left, and start it.

    Nothing listens on the supervisor's port, so the shipped config follows `/health` alone.
    """
    replica, enough = Replica(free_port(), free_port()), Event()
    command, env = _launch(replica.port, real=real)

    def run_once() -> None:
        with (folder / "server.log").open("ab") as log:
            server = subprocess.Popen(
                command, env=os.environ | env, stdout=log, stderr=log, start_new_session=True
            )
        replica.parent = psutil.Process(server.pid)
        while server.poll() is None and not enough.wait(0.1):
            pass
        _kill_session(server.pid)
        server.wait()

    def loop() -> None:
        while not enough.is_set():
            run_once()

    looping = in_background(loop)
    try:
        yield replica
    finally:
        enough.set()
        looping.result()
