"""A server, real or simulated, that the real daemon has launched on its default policy."""

import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from http.client import HTTPException
from pathlib import Path
from typing import Any

import psutil

from benchmarks import machine
from benchmarks.detection.waiting import GLANCE, Waiter
from tests.e2e.real_vllm.server import MODEL, RealVllm
from tests.harness import alive, in_background, request
from tests.integration.simulated import Simulated
from vllm_supervisor.simulator.faults import Fault

PATIENCE = 900  # only keeps a broken scenario from hanging
# About the real model's pace on two cores, so that an overload lasts about as long.
_SIMULATED_PACE = {"SIMULATED_STEP_SECONDS": "0.06"}
_GAUGE, _MOST_BUSY = 2, 0.7  # seconds, and a share of the cores
_LONGEST_TURN = 120  # seconds to wait for that, as other programs may never leave room
WITHOUT_PTRACE = ("setpriv", "--bounding-set=-sys_ptrace") if os.geteuid() == 0 else ()


class Broken(Exception):
    """The scenario did not go as planned, so it says nothing about the watchers."""


@dataclass(frozen=True)
class Setup:
    flags: tuple[str, ...] = ("-tp", "2")
    real_flags: tuple[str, ...] = ()  # which the simulator does not know
    env: Mapping[str, str] = field(default_factory=dict)
    planted: Fault | None = None  # in each of two ranks, if it names none
    may_ptrace: bool = True


@dataclass(frozen=True)
class Lab:
    """What all scenarios of a run share."""

    real: bool
    peers: Path
    logs: Path
    waiter: Waiter
    cores: threading.Semaphore  # held for work that needs, or must not meet, a busy machine

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Wait for a turn, and for the machine to have room: a slower one runs less at a time."""
        with self.waiter.holding(self.cores):
            self.waiter.until(lambda: machine.busy_share(_GAUGE) < _MOST_BUSY, _LONGEST_TURN)
            yield


def _by_rank(fault: Fault, triggers: Path) -> list[Fault]:
    ranks = (0, 1) if fault.rank is None else (fault.rank,)
    return [replace(fault, rank=rank, token=str(triggers / f"rank-{rank}")) for rank in ranks]


class Server:
    def __init__(self, lab: Lab, folder: Path, setup: Setup, *, acting: bool) -> None:
        self.lab, self.folder = lab, folder
        # A planted fault waits for its file here and removes it, which stamps the folder.
        self._triggers = folder / "planted"
        self._triggers.mkdir()
        self._faults = faults = _by_rank(setup.planted, self._triggers) if setup.planted else []
        if setup.planted and setup.planted.at != "step":
            self.arm()
        common = {"faults": faults, "policy": None, "options": [] if acting else ["--observe"]}
        if not setup.may_ptrace:
            common |= {"faults": [*faults, Fault("no-ptrace", "init", None)]}
            common |= {"wrapper": WITHOUT_PTRACE}
        if lab.real:
            self.daemon = RealVllm(folder, *setup.flags, *setup.real_flags, env=setup.env, **common)
        else:
            env = {**_SIMULATED_PACE, **setup.env}
            self.daemon = Simulated(folder, *setup.flags, env=env, **common)
        self.port: int = self.daemon.port
        self.top: psutil.Process  # the API server, once launched
        self._seen: set[psutil.Process] = set()
        self.has_ended = False
        self.longest_wait = 0.0  # of the steady clients

    def arm(self) -> None:
        """Let the planted fault strike at its next chance."""
        for fault in self._faults:
            Path(fault.token).touch()

    def struck_at(self) -> float | None:
        """When the armed fault struck. None if it has yet to."""
        return None if any(self._triggers.iterdir()) else self._triggers.stat().st_mtime

    def call(
        self,
        path: str,
        body: object = None,
        *,
        timeout: float = PATIENCE,
        headers: Mapping[str, str] | None = None,
    ) -> tuple[int | None, str]:
        """The status is None if no reply came."""
        try:
            return request(self.port, path, body, headers, timeout)
        except (OSError, HTTPException) as error:
            return None, repr(error)

    def is_healthy(self, timeout: float = 5) -> bool:
        return self.call("/health", timeout=timeout)[0] == 200

    def completes(self, tokens: int, prompt: object = "Hello", **options: Any) -> bool:
        body = {"model": MODEL, "prompt": prompt, "max_tokens": tokens, "ignore_eos": True}
        return self.call("/v1/completions", body, **options)[0] == 200

    def submit(self, tokens: int, **options: Any) -> Future[bool]:
        return in_background(self.completes, tokens, **options)

    def start_long_request(self, headers: Mapping[str, str] | None = None) -> Future[bool]:
        """Returns once it is well under way."""

        def tokens() -> float:
            return sum(self.series("generation_tokens_total").values())

        before, answer = tokens(), self.submit(400, headers=headers)
        self.wait_for(lambda: tokens() > before + 10, "tokens")
        return answer

    def series(self, name: str, timeout: float = 5) -> dict[str, float]:
        """The values of one of vLLM's metrics, by their labels: one for each engine."""
        lines = self.call("/metrics", timeout=timeout)[1].splitlines()
        samples = (line.rpartition(" ") for line in lines if line.startswith(f"vllm:{name}{{"))
        return {key.partition("{")[2]: float(value) for key, _, value in samples}

    def events(self, name: str) -> list[tuple[float, dict[str, Any]]]:
        """The daemon's, each with its time."""
        events = self.daemon.events(name)
        return [(datetime.fromisoformat(e["timestamp"]).timestamp(), e) for e in events]

    def titled(self, title: str) -> psutil.Process:
        """By vLLM's own title, so that the daemon has no say in which rank is struck."""
        for process in self.remember_processes():
            with suppress(psutil.NoSuchProcess):
                if process.cmdline()[:1] == [f"VLLM::{title}"]:
                    return process
        raise Broken(f"no process has the title {title}")

    def give_way(self) -> None:
        """Keep hung ranks, which spin for minutes, from slowing the start of other servers."""
        for process in self.remember_processes():
            with suppress(psutil.NoSuchProcess):
                if process.name().startswith("VLLM::"):
                    process.nice(19)

    def has_exited(self) -> bool:
        return not alive([self.top])

    def wait_for(self, condition: Callable[[], object], what: str) -> None:
        deadline = time.monotonic() + PATIENCE
        while not condition():
            if self.daemon.process.poll() is not None or time.monotonic() > deadline:
                raise Broken(f"waited in vain for {what}")
            self.lab.waiter.sleep(GLANCE)

    def wait_for_answers(self, *answers: Future[bool]) -> None:
        self.wait_for(lambda: all(answer.done() for answer in answers), "an answer")
        if not all(answer.result() for answer in answers):
            raise Broken("a request failed that should have succeeded")

    def wait_until_launched(self) -> None:
        def pid() -> int | None:
            with suppress(ConnectionError):
                return self.daemon.status().get("pid")
            return None

        self.wait_for(pid, "the launch")
        self.top = psutil.Process(pid())

    def wait_until_up(self) -> None:
        self.wait_for(self.is_healthy, "/health")
        self.remember_processes()

    def wait_until_idle(self) -> None:
        self.wait_for(lambda: not any(self.series("num_requests_running").values()), "idleness")

    def warm_up(self) -> None:
        """With a prompt as long as a client's, since one word says little of the server's pace."""
        self.wait_until_up()
        self.wait_for_answers(self.submit(20))
        self.wait_for_answers(self.submit(1, prompt="Once upon a time. " * 40))

    def remember_processes(self) -> list[psutil.Process]:
        """While they can be found: a killed server's orphans outlive the daemon."""
        processes = self.daemon.tree()
        self._seen.update(processes)
        return processes

    def end(self) -> None:
        self.has_ended = True
        self.remember_processes()
        with self.daemon:  # which kills whatever is left
            self.daemon.process.send_signal(signal.SIGTERM)
            with suppress(subprocess.TimeoutExpired):
                self.daemon.process.wait(60)
            self.daemon.process.kill()
            for process in alive(self._seen):
                with suppress(psutil.NoSuchProcess):
                    if "resource_tracker" not in " ".join(process.cmdline()):
                        process.kill()  # the tracker then clears /dev/shm, and ends
            Waiter().until(lambda: not alive(self._seen), 5)


@contextmanager
def launch(lab: Lab, name: str, setup: Setup, *, acting: bool = False) -> Iterator[Server]:
    folder = lab.logs / f"{time.strftime('%m%d-%H%M%S')}-{name}"
    folder.mkdir(parents=True)
    server = Server(lab, folder, setup, acting=acting)
    try:
        server.wait_until_launched()
        yield server
    finally:
        server.end()
