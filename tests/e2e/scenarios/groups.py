"""One simulated server on several nodes, each under a real daemon, all on loopback."""

import os
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress

import psutil

from tests.harness import Daemon, alive, cli, free_port
from tests.integration.simulated import QUICK, answers
from vllm_supervisor.simulator.faults import encode

SECRET = "correct horse battery staple"


class Group(ExitStack):
    """Each node gets a folder of its own, as it would have a disk of its own."""

    def __init__(self, folder, *, size=2, ranks=2, faults=(), policy=QUICK):
        super().__init__()
        self.folder, self.size, self.ranks = folder, size, ranks
        self._policy, self._env = policy, encode(*faults)
        self.port, self._master_port = free_port(), free_port()
        self.address = f"127.0.0.1:{free_port()}"

    def command(self, node, size=None):
        words = [sys.executable, "-m", "vllm_supervisor.simulator", "serve", "model"]
        words += ["--port", self.port, "-tp", self.ranks, "--master-port", self._master_port]
        words += ["--nnodes", size or self.size, "--node-rank", node]
        return [*map(str, words), *(["--headless"] if node else [])]

    def start(self, node, *, name=None, size=None, secret=SECRET):
        """A daemon with its node's command. A stranger needs a `name`."""
        return self._daemon(name or f"node-{node}", self.command(node, size), secret)

    def start_all(self):
        return [self.start(node) for node in range(self.size)]

    def start_launcher(self, node):
        volume = self.folder / f"volume-{node}"
        placed = cli("place-launcher", volume)
        assert placed.returncode == 0, placed.stderr
        with (self.folder / f"launcher-{node}.out").open("wb") as out:
            argv = [sys.executable, volume / "launcher.py", *self.command(node)]
            launcher = psutil.Popen(
                argv, stdout=out, stderr=subprocess.STDOUT, env=os.environ | self._env
            )
        self.callback(_end, launcher)
        return launcher

    def start_sidecar(self, node):
        options = ["--sidecar", self.folder / f"volume-{node}"]
        options += ["--nnodes", self.size, "--node-rank", node]
        return self._daemon(f"node-{node}", (), SECRET, options)

    def answers(self):
        return answers(self.port)

    def _daemon(self, name, command, secret, options=()):
        folder = self.folder / name
        folder.mkdir(exist_ok=True)
        (folder / "secret").touch(0o600)
        (folder / "secret").write_text(f"{secret}\n")
        options = [*options, "--group-secret", folder / "secret", "--leader", self.address]
        daemon = Daemon(folder, command, options=options, policy=self._policy, env=self._env)
        return self.enter_context(daemon)


def _end(launcher):
    if launcher.poll() is not None:
        return
    processes = launcher.children(recursive=True)
    launcher.terminate()
    with suppress(psutil.TimeoutExpired):
        launcher.wait(10)
    for process in alive([*processes, launcher]):
        process.kill()


def in_contact(daemon, node):
    return any(each["node"] == node and each["in_contact"] for each in daemon.status()["nodes"])


def servers(*daemons):
    """Their servers' processes, without the probes' own children."""
    found = []
    for process in (process for daemon in daemons for process in daemon.tree()):
        with suppress(psutil.NoSuchProcess):
            # Until its exec, py-spy has the daemon's words, and the server's among them.
            if "vllm_supervisor.simulator" in process.cmdline()[:3] or "VLLM::" in process.name():
                found.append(process)
    return found


@contextmanager
def out_of_contact(daemon):
    """To the others, a stopped supervisor is one behind a dead link: nothing is closed."""
    daemon.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        daemon.process.send_signal(signal.SIGCONT)
