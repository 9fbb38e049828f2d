"""The stand-in under the real daemon, and the promises that hold under every fault."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from tests.harness import Daemon, alive, free_port
from tests.integration.simulated import QUICK, answers
from vllm_supervisor.store.database import read_histories, read_incidents

MIB = 2**20
MOST_MEMORY = 150 * MIB
# A stall that is only imagined leads to a verdict within the time of a test.
TIGHT = """
probes: {timeout: 1s, canary_timeout: 1s, canary_timeout_without_metrics: 1s, longest_gap: 2s}
hangs:
  engine-stall: {when: {unexplained_for: 4s}, without: {metrics: 4s}}
  frontend-stall: {when: {frontend_silent_for: 4s, unexplained_for: 4s}, without: {stacks: 4s}}
"""


class Launch(NamedTuple):
    pid: int
    engine: int
    alone: int  # no process of an earlier launch was left
    run: int  # the variable RUN, by which a test tells its supervisors apart
    rung: int  # the variable RUNG, which the remedies of `ladder` set


class StandIn:
    """All launches of stand_in.py on one port. `server / NAME` is a file that steers them."""

    def __init__(self, folder):
        folder.mkdir()
        self.folder, self.port, self._own = folder, free_port(), None
        self.url = f"http://127.0.0.1:{self.port}"
        program = [sys.executable, "-BES", Path(__file__).with_name("stand_in.py"), folder]
        self.command = [*map(str, program), "serve", "model", "--port", str(self.port)]
        (self / "launches").touch()

    def __truediv__(self, name):
        return self.folder / name

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        if self._own:
            self._own.wait()
        for path in self.shm_files():
            path.unlink(missing_ok=True)

    def start(self, *wrapper):
        """With no supervisor."""
        self._own = subprocess.Popen([*wrapper, *self.command], start_new_session=True)
        deadline = time.monotonic() + 40
        while time.monotonic() < deadline:
            with suppress(ConnectionError):
                return self.answers() and self
            time.sleep(0.01)
        raise AssertionError("the stand-in does not start")

    def answers(self):
        return answers(self.port)

    def launches(self):
        lines = (self / "launches").read_text().splitlines()
        return [Launch(*map(int, line.split())) for line in lines]

    def processes(self):
        found = []
        for pid in (pid for launch in self.launches() for pid in (launch.pid, launch.engine)):
            with suppress(psutil.Error):
                if str(self.folder) in (process := psutil.Process(pid)).cmdline():
                    found.append(process)
        return alive(found)

    def shm_files(self):
        return set(Path("/dev/shm").glob(f"psm_{self.port}_*"))

    def put(self, name, chunks):
        """A file that is never seen half written."""
        with (self / "draft").open("wb") as file:
            file.writelines(chunks)
        (self / "draft").rename(self / name)

    def garble(self, route, reply):
        self.put("replies", [f"{route} {reply}".encode()])


class Supervised(Daemon):
    """`policy` holds what differs from the quick one."""

    def __init__(self, server, policy="", *, folder=None, command=None, **options):
        self.server, folder = server, folder or server.folder.parent
        folder.mkdir(exist_ok=True)
        (folder / "quick.yaml").write_text(QUICK)
        policy = f"version: 1\nextends: quick.yaml\n{policy}"
        command = server.command if command is None else command
        super().__init__(folder, command, policy=policy, **options)

    def leaves_the_server_alone(self, canaries=3):
        """For as long as it takes to see these answered."""

        def answered():
            return self.status()["canaries"].get("answered", 0)

        self.wait_until("serving")
        enough = answered() + canaries
        self.wait_for(lambda: answered() >= enough)
        self.has_had(verdicts=0)

    def cures_a_hang(self):
        before = self.wait_until("serving")
        (self.server / "hang").touch()
        after = self.wait_until("serving", restarts=before["restarts"] + 1)
        launch = self.server.launches()[-1]
        assert after["last_cause"] in ("engine-stall", "silent-rank")  # its engine is its rank
        assert after["pid"] == launch.pid != before["pid"]
        assert launch.alone
        self.has_had(verdicts=sum(before["incidents"].values()) + 1)
        return after

    def has_had(self, verdicts):
        assert sum(self.status()["incidents"].values()) == verdicts, self.events("verdict")

    def peak_memory(self):
        return peak_memory(self.process.pid)


def peak_memory(pid):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) * 1024


def ladder(rungs):
    """A policy that gives each recurring hang a new remedy, and all the restarts that it needs."""
    names = [f"rung-{n}" for n in range(1, rungs + 1)]
    remedies = (f"{name}: {{summary: Up., env: {{RUNG: {n}}}}}" for n, name in enumerate(names, 1))
    return f"""
remedies: {{{", ".join(remedies)}}}
causes: {{engine-stall: {{ladder: [{", ".join(names)}]}}}}
recovery: {{budget: {{restarts: 100000, window: 2h}}}}
"""


def stored(state_dir):
    """The history and the incidents, from a copy: reading would repair what a kill left undone."""
    with tempfile.TemporaryDirectory() as folder:
        for path in state_dir.glob("state.db*"):
            shutil.copy(path, folder)
        copy = Path(folder, "state.db")
        if not copy.exists():
            return {}, []
        return read_histories(copy).get("vllm", {}), read_incidents(copy)


def planted(folder, module, code):
    """The variables with which the daemon finds this module first. The stand-in ignores them."""
    (folder / "planted").mkdir(exist_ok=True)
    (folder / "planted" / f"{module}.py").write_text(code)
    return {"PYTHONPATH": f"{folder}/planted:{os.environ.get('PYTHONPATH', '')}".rstrip(":")}
