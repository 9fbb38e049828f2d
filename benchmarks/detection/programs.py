"""Real Monit, and real httpok under real supervisord. Neither is given anything to restart."""

import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.detection.results import Alert
from benchmarks.detection.server import Broken, Server
from benchmarks.detection.settings import HTTPOK, MONIT
from benchmarks.detection.tail import Tail
from benchmarks.detection.waiting import GLANCE, Waiter

NEEDED = ("monit", "supervisord", "httpok")

_MONITRC = """\
set daemon {polling.period}
set pidfile "{folder}/monit.pid"
set idfile "{folder}/monit.id"
set statefile "{folder}/monit.state"
set log "{folder}/monit.log"
check host vllm with address 127.0.0.1
  if failed port {port} protocol http method get request "/health"
    with timeout {polling.timeout} seconds then alert
"""
_SUPERVISORD_CONF = """\
[supervisord]
nodaemon = true
logfile = %(here)s/supervisord.log
pidfile = %(here)s/supervisord.pid
childlogdir = %(here)s
[unix_http_server]
file = {socket}
[rpcinterface:supervisor]
supervisor.rpcinterface_factory = supervisor.rpcinterface:make_main_rpcinterface
[eventlistener:httpok]
command = "{httpok}" -t {polling.timeout} http://127.0.0.1:{port}/health
events = TICK_{polling.period}
stderr_logfile = %(here)s/httpok.log
"""


def monit(server: Server, waiter: Waiter) -> Iterator[Alert]:
    config = server.folder / "monitrc"
    config.write_text(_MONITRC.format(polling=MONIT, folder=server.folder, port=server.port))
    config.chmod(0o600)
    command = [server.lab.peers / "monit", "-I", "-c", config]
    for line in _lines_while_running(command, server.folder / "monit.log", waiter):
        if "'vllm' failed protocol test" in line:
            yield Alert(at=time.time())


def httpok(server: Server, waiter: Waiter) -> Iterator[Alert]:
    config = server.folder / "supervisord.conf"
    with TemporaryDirectory() as short:  # a socket's path has little room
        values = {"socket": f"{short}/socket", "httpok": server.lab.peers / "httpok"}
        config.write_text(_SUPERVISORD_CONF.format(polling=HTTPOK, port=server.port, **values))
        command = [server.lab.peers / "supervisord", "-c", config]
        for line in _lines_while_running(command, server.folder / "httpok.log", waiter):
            if line.startswith("Restarting selected processes"):
                yield Alert(at=time.time())
            elif line.startswith("Traceback"):
                raise Broken("httpok crashed")


def _lines_while_running(command: list[str | Path], log: Path, waiter: Waiter) -> Iterator[str]:
    """A peer that has died must not be scored as one that missed."""
    with log.with_suffix(".out").open("wb") as out:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=out, stderr=out)
    tail = Tail(log)
    try:
        for _ in waiter.every(GLANCE):
            if process.poll() is not None:
                raise Broken(f"{command[0]} exited with {process.returncode}")
            yield from tail.new_lines()
    finally:
        process.terminate()
        try:
            process.wait(20)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
