"""Runs the real daemon as a user would, for the simulator's tests and for real vLLM's."""

import json
import os
import shlex
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import Future
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path
from threading import Event, Thread

import psutil
from prometheus_client.parser import text_string_to_metric_families

from vllm_supervisor.cli.common import ask_supervisor
from vllm_supervisor.model.states import UsageError
from vllm_supervisor.store.database import read_incidents
from vllm_supervisor.store.directory import StateDirectory

SUPERVISOR = [sys.executable, "-m", "vllm_supervisor"]
_ports = iter(range(20000, 32000))


def free_port():
    """From below the kernel's own range, so that it is still free after a restart."""
    for port in _ports:
        with suppress(OSError), socket.socket(socket.AF_UNIX) as reservation:
            reservation.bind(f"\0vllm-supervisor-tests-{port}")  # against other test processes
            socket.create_server(("127.0.0.1", port)).close()
            reservation.detach()  # held until this process ends
            return port
    raise AssertionError("no free port")


def as_script(folder, command, before=""):
    """A start script that keeps the command's flags to itself."""
    script = folder / "start.sh"
    script.write_text(f"#!/bin/sh\n{before}\n{shlex.join(map(str, command))}\nexit $?\n")
    script.chmod(0o755)
    return script


def cli(*arguments, **options):
    argv = [*SUPERVISOR, *map(str, arguments)]
    return subprocess.run(argv, capture_output=True, text=True, timeout=120, **options)


def request(port, path, body=None, headers=None, timeout=30):
    with closing(HTTPConnection("127.0.0.1", port, timeout=timeout)) as connection:
        method, content = ("GET", None) if body is None else ("POST", json.dumps(body))
        connection.request(
            method, path, content, {"Content-Type": "application/json", **(headers or {})}
        )
        response = connection.getresponse()
        return response.status, response.read().decode()


def counted(server, name):
    """One of vLLM's own counters, summed over its labels."""
    lines = request(server.port, "/metrics")[1].splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(f"vllm:{name}{{"))


def events_in(lines, name=None):
    events = [json.loads(line) for line in lines if line.startswith('{"logger": "vllm-sup')]
    return [event for event in events if name in (None, event["event"])]


def in_background(function, *arguments, **options):
    future = Future()

    def work():
        try:
            future.set_result(function(*arguments, **options))
        except Exception as error:
            future.set_exception(error)

    Thread(target=work, daemon=True).start()
    return future


@contextmanager
def steady(ask):
    """Ask again and again, and give the outcomes so far. One that fails, fails the test."""
    outcomes, enough = [], Event()

    def keep_asking():
        while not enough.wait(0.01):
            outcomes.append(ask())

    def wait_for_more(count):
        wanted = len(outcomes) + count
        while len(outcomes) < wanted and not asking.done():
            time.sleep(0.01)

    asking = in_background(keep_asking)
    try:
        wait_for_more(1)
        yield outcomes
        wait_for_more(5)
    finally:
        enough.set()
    asking.result(60)
    assert all(outcomes)


def alive(processes):
    def is_alive(process):
        with suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        return False

    return [process for process in processes if is_alive(process)]


def shm_files_of(processes):
    paths = set()
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            paths |= {Path(m.path) for m in process.memory_maps() if m.path.startswith("/dev/shm/")}
    return {path for path in paths if path.exists()}


class Daemon:
    """`vllm-supervisor run OPTIONS -- COMMAND`, with its output in files."""

    def __init__(
        self,
        folder,
        command,
        *,
        policy=None,
        env=None,
        options=(),
        wrapper=(),
        patience=40,
        program=SUPERVISOR,
    ):
        self.folder, self.patience, self.listen = folder, patience, free_port()
        self.program, self.state_dir = program, folder / "state"
        self.stdout, self.stderr = (folder / f"{self.listen}.{name}" for name in ("out", "err"))
        if policy is not None:
            (folder / "policy.yaml").write_text(policy)
            options = [*options, "--policy", folder / "policy.yaml"]
        argv = [*wrapper, *program, "run", "--state-dir", self.state_dir, *options]
        argv += ["--listen", f"127.0.0.1:{self.listen}", *(["--", *command] if command else [])]
        self._argv, self._env, self._seen = list(map(str, argv)), os.environ | (env or {}), set()
        self.run()

    def run(self):
        """Again, if the last one has been killed. Its output is added to the same files."""
        with self.stdout.open("ab") as out, self.stderr.open("ab") as err:
            self.process = subprocess.Popen(self._argv, stdout=out, stderr=err, env=self._env)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.tree()
        self.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(self.patience)
        self.process.kill()
        self.process.wait()
        for process in alive(self._seen):
            process.kill()
        assert not self.events("internal-error")

    def wait_for(self, condition, seconds=None):
        """The limit only keeps a broken test from hanging; it asserts nothing about speed."""
        deadline = time.monotonic() + (seconds or self.patience)
        while time.monotonic() < deadline:
            ended = self.process.poll() is not None
            with suppress(ConnectionError):
                if result := condition():
                    return result
            if ended:
                break
            time.sleep(max(0.05, self.patience / 1000))  # asking costs the server its share of CPU
        raise AssertionError(f"the condition never came true\n{self._last_words()}")

    def targets(self):
        """As `status` sees them. Where the disk has allowed no socket, as anybody does."""
        report = self.public_status()  # first, or another daemon in this folder might answer
        with suppress(UsageError):
            report = ask_supervisor(StateDirectory(self.state_dir)) or report
        return {target["name"]: target for target in report["targets"]}

    def public_status(self):
        return json.loads(request(self.listen, "/api/v1/status")[1])

    def status(self, name=None):
        targets = self.targets()
        return targets.get(name or next(iter(targets), None), {})

    def wait_until(self, state, name=None, **fields):
        wanted = {"state": state, **fields}.items()
        return self.wait_for(lambda: (now := self.status(name)).items() >= wanted and now)

    def wait_for_ranks(self, count, name=None):
        """Serving, with every rank's process known and every probe tried."""
        self.wait_until("serving", name)
        self.wait_for(lambda: self.status(name)["probes"]["stacks"]["working"] is not None)
        ranks = self.wait_for(lambda: len(found := self.status(name)["ranks"]) == count and found)
        return [psutil.Process(rank["pid"]) for rank in ranks]

    def ready(self):
        return request(self.listen, "/ready")[0] == 200

    def metric(self, name, **labels):
        families = text_string_to_metric_families(request(self.listen, "/metrics")[1])
        samples = (sample for family in families for sample in family.samples)
        wanted = f"vllm_supervisor_{name}"
        return next(
            s.value for s in samples if s.name == wanted and s.labels.items() >= labels.items()
        )

    def ask(self, *arguments):
        """What a command prints, given this daemon's state directory."""
        done = cli(*arguments, "--state-dir", self.state_dir)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def incidents(self):
        return read_incidents(self.state_dir / "state.db") if self.events("start") else []

    def wait_for_incident(self, number, outcome=None):
        def found():
            later = self.incidents()[number - 1 :]
            return later and outcome in (None, later[0]["outcome"]) and later[0]

        return self.wait_for(found)

    def events(self, name=None):
        return events_in(self.stderr.read_text(errors="replace").split("\n")[:-1], name)

    def logged(self, name, count=1):
        """The events, once there are that many: the log is written a moment after the status."""
        return self.wait_for(lambda: len(found := self.events(name)) >= count and found)

    def states(self):
        return [event["state"] for event in self.events("state")]

    def tree(self):
        with suppress(psutil.NoSuchProcess):
            if self.process.poll() is None:
                processes = psutil.Process(self.process.pid).children(recursive=True)
                for adopted in alive(self._seen - set(processes)):
                    processes += {adopted, *adopted.children(recursive=True)} - set(processes)
                self._seen.update(processes)
                return processes
        return []

    def stop(self, number=signal.SIGTERM):
        self.process.send_signal(number)
        return self.exit_code()

    def exit_code(self):
        with suppress(subprocess.TimeoutExpired):
            return self.process.wait(self.patience)
        raise AssertionError(f"it did not exit\n{self._last_words()}")

    def _last_words(self):
        outputs = self.stdout, self.stderr
        return "\n".join(path.read_text(errors="replace")[-6000:] for path in outputs)
