"""The real HAProxy on the shipped config, and clients that go through it."""

import csv
import json
import os
import shutil
import signal
import subprocess
import time
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from threading import Event

from tests.e2e.lab.engine import CACHE, PROJECT, wait_for
from tests.harness import free_port, in_background, request

CONFIG = PROJECT / "deploy/haproxy/haproxy.cfg"
BALANCER = Path(os.environ.get("BALANCER") or CACHE / "balancer")


def haproxy_command():
    command = shutil.which(os.environ.get("HAPROXY") or BALANCER / "bin/haproxy")
    assert command, "set HAPROXY to a `haproxy` command, or run `make test-balancer`"
    return command


class Balancer:
    """An HAProxy that runs, seen through its two ports."""

    def __init__(self, port, stats, log, process=None):
        self.port, self.stats, self.log, self.process = port, stats, log, process

    def up(self, backend):
        """The names of its servers that are up. None until every first check is over."""
        rows = self._rows()
        if any("INI" in row["check_status"] for row in rows):
            return None
        ours = [row for row in rows if row["# pxname"] == backend and row["svname"] != "BACKEND"]
        return {row["svname"] for row in ours if row["status"].startswith("UP")}

    def wait_until(self, backend, names):
        wait_for(lambda: self.up(backend) == set(names), explain=self.log)

    def wait_for_checks(self, count):
        """For a test that nothing happens: until every replica's checks have had their chance."""

        def asked():
            return next(int(row["req_tot"]) for row in self._rows() if row["# pxname"] == "inner")

        # A round is at most three checks and a half for each of two replicas.
        wanted = asked() + 7 * count
        wait_for(lambda: asked() >= wanted, explain=self.log)

    def _rows(self):
        return list(csv.DictReader(request(self.stats, "/;csv")[1].splitlines()))


@contextmanager
def balancer(folder, replicas, config=CONFIG, env=None):
    """`replicas` has the ports of each one's vLLM and supervisor, by its name."""
    port, stats, log = free_port(), free_port(), folder / "haproxy.log"
    ports = {"LISTEN": port, "STATS": stats}
    for name, (server, supervisor) in replicas.items():
        ports |= {f"REPLICA_{name.upper()}": server, f"SUPERVISOR_{name.upper()}": supervisor}
    env = {name: f"127.0.0.1:{port}" for name, port in ports.items()} | (env or {})
    argv = [haproxy_command(), "-W", "-db", "-f", config]
    with log.open("wb") as out:
        process = subprocess.Popen(argv, env=env, stdout=out, stderr=out, start_new_session=True)
    try:
        running = Balancer(port, stats, log.read_text, process)
        wait_for(lambda: process.poll() is not None or request(stats, "/"), explain=running.log)
        assert process.poll() is None, running.log()
        yield running
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def edited(folder, old, new):
    text = CONFIG.read_text()
    assert text.count(old) == 1
    (folder / "haproxy.cfg").write_text(text.replace(old, new))
    return folder / "haproxy.cfg"


@dataclass(frozen=True)
class Outcome:
    seconds: float
    problem: str | None


def complete(port, body, timeout):
    began = time.monotonic()
    try:
        status, text = request(port, "/v1/completions", body, timeout=timeout)
        problem = None if status == 200 and json.loads(text)["choices"] else f"status {status}"
    except (OSError, HTTPException) as error:
        problem = type(error).__name__
    return Outcome(time.monotonic() - began, problem)


@contextmanager
def traffic(port, body, *, timeout=120):
    """Give the outcomes so far. No client retries, and the last requests are waited for."""
    outcomes, enough = [], Event()

    def keep_asking():
        while not enough.wait(0.1):
            outcomes.append(complete(port, body, timeout))

    asking = [in_background(keep_asking) for _ in range(4)]
    try:
        yield outcomes
    finally:
        enough.set()
    for client in asking:
        client.result()


def problems(outcomes):
    return [outcome.problem for outcome in outcomes if outcome.problem]


@contextmanager
def sent(port, body=b"{}"):
    """A connection whose request is on its way."""
    with closing(HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        connection.request("POST", "/v1/completions", body)
        yield connection
