"""Observe someone else's server by its URL, and by its log file and processes if available.

A run begins when the log shows a start or the port opens. It ends when the port closes or the log
shows the next start. The server is never signalled.
"""

import asyncio
import os
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from urllib.parse import urlsplit

import psutil

from vllm_supervisor.model import observations as seen
from vllm_supervisor.model.actions import StopServer
from vllm_supervisor.model.launch import Endpoint, Launch
from vllm_supervisor.offline.diagnose import LiveLog
from vllm_supervisor.offline.launch import Start
from vllm_supervisor.policy.schema import Policy
from vllm_supervisor.probes.host import HostReader
from vllm_supervisor.probes.log_file import LogFile
from vllm_supervisor.runtimes.addresses import listeners_on
from vllm_supervisor.runtimes.base import Listener, SharedRuntime, Started
from vllm_supervisor.runtimes.tree import PROC_STUCK, ProcessTree, sample_in_time
from vllm_supervisor.system import procfs
from vllm_supervisor.system.waiting import BlockingCalls
from vllm_supervisor.vllm.command import Command

_LOOPBACK = {"localhost": ("127.0.0.1", "::1"), "127.0.0.1": ("127.0.0.1",), "::1": ("::1",)}
_EVERY_ADDRESS = ("0.0.0.0", "::")
_MAX_BACKLOG = 20_000  # lines of a start that are kept until the core attaches
_NOT_YET = "they are seen once the server listens"


class ProcessesHidden(Exception):
    """The server's processes cannot be seen. The message says why."""


@dataclass(frozen=True)
class ListeningServer:
    argv: tuple[str, ...]
    top: procfs.Stat
    tree: ProcessTree

    @property
    def has_ended(self) -> bool:
        return not procfs.is_alive(self.top.pid, self.top.started)

    def sample(self) -> seen.ProcessesSampled:
        """Sample the processes, the top one first. May block."""
        stats = sorted(self.tree.scan(), key=lambda stat: (stat.started, stat.pid))
        samples = tuple(replace(procfs.sample(stat), host_pid=stat.pid) for stat in stats)
        return seen.ProcessesSampled(samples, listening=True)


def address_in(url: str) -> tuple[str, int]:
    parts = urlsplit(url)
    return parts.hostname or "", parts.port or (443 if parts.scheme == "https" else 80)


def find_server(url: str, policy: Policy) -> ListeningServer:
    """Find the local vLLM that listens at the URL. Raises ProcessesHidden. May block."""
    host, port = address_in(url)
    if host not in _LOOPBACK:
        raise ProcessesHidden("they are looked for only behind localhost, 127.0.0.1 or ::1")
    with suppress(psutil.Error, OSError):
        for address, pid in listeners_on(port):
            if address in (*_LOOPBACK[host], *_EVERY_ADDRESS):
                return _server_at(pid, policy)
    raise ProcessesHidden(
        f"no process that we may see listens on port {port}; run as the server's user"
    )


def _server_at(pid: int, policy: Policy) -> ListeningServer:
    top, argv = procfs.stat(pid), tuple(psutil.Process(pid).cmdline())
    if not top or not argv or not Command(Launch(argv), policy.command_line).editable:
        raise ProcessesHidden("what listens there is not `vllm serve`, but a proxy or a wrapper")
    if procfs.inner_pid(pid) not in (pid, None):
        raise ProcessesHidden("the server is in a container; observe it with --container")
    return ListeningServer(argv, top, ProcessTree(None, {pid: top.started}))


@dataclass
class _ObservedRun:
    start: Start | None  # in the log, once it shows there
    listener: Listener | None = None  # once the core has attached
    has_listened: bool = False
    closed_at: float | None = None
    server: ListeningServer | None = None
    why_hidden: str = _NOT_YET


@dataclass
class _Backlog:
    start: Start
    is_past: bool  # written before we began
    lines: list[str] = field(default_factory=list)


class UrlRuntime(SharedRuntime):
    def __init__(self, url: str, log: Path | None, policy: Callable[[], Policy]) -> None:
        self._url, self._policy = url, policy
        self._file = LogFile(log, with_past=True) if log else None
        self._log = LiveLog(policy())
        self._log_check: seen.LogChecked | None = None
        self._why_absent = f"nothing listens at {url}"
        self._backlog = _Backlog(self._log.start, is_past=True)
        self._printed_at = 0.0
        self._run: _ObservedRun | None = None
        self._previous_start: Start | None = None  # the start of the previous run
        self._has_checked = False
        self._report: Listener = lambda _: None
        self._blocking, self._host = BlockingCalls(), HostReader()

    async def watch(self, report: Listener) -> None:
        self._report = report
        while True:
            await self._check()
            self._has_checked = True
            await asyncio.sleep(self._policy().probes.interval / 2)

    async def attach(self, listener: Listener) -> seen.Launched:
        if self._run:
            self._run.listener = listener
        return seen.Launched(0)

    async def processes(self) -> seen.ProcessesSampled:
        if not (run := self._run):
            return seen.ProcessesSampled((), _NOT_YET)
        if not run.server:
            # If the port is open and HTTP fails, the URL is wrong. It is not a hung start-up.
            return seen.ProcessesSampled((), run.why_hidden, listening=run.has_listened)
        seconds = self._policy().probes.timeout
        return await sample_in_time(self._blocking, run.server.sample, seconds)

    async def host(self, seconds: float) -> seen.Host:
        is_local = self._run and self._run.server
        return await self._host.read(seconds) if is_local else seen.Host()

    async def read_config(self, command: Command) -> Mapping[str, object]:
        return {}

    def reach(self, endpoint: Endpoint) -> None:
        """Return no address, as the URL is used instead."""

    async def start(self, launch: Launch, binds: Endpoint | None, listener: Listener) -> Started:
        raise PermissionError("an observed server is not ours to start")

    async def stop(self, order: StopServer) -> seen.ServerStopped:
        raise PermissionError("an observed server is not ours to stop")

    async def restore(self) -> seen.ServerStopped:
        raise PermissionError("an observed server is not ours to change")

    async def _check(self) -> None:
        """Try the port, then read the log, so that a server that is gone has its last lines in."""
        before, listens = self._run, await self._port_is_open()
        await self._read_log()
        if before is not self._run:  # the result is about the previous run
            return
        now = time.monotonic()
        if self._run is None and (listens or self._is_starting()):
            self._run = _ObservedRun(self._log.start)
            if self._log.start is self._previous_start:  # it and its lines are the previous run's
                self._run.start = None
                self._backlog.lines.clear()
        if (run := self._run) is None:
            if not self._has_checked:
                self._report(seen.StoppedExternally(self._why_absent))
            return
        if listens and not run.has_listened:
            run.has_listened = True
            await self._find_processes(run)
        elif run.has_listened and (listens is False or (run.server and run.server.has_ended)):
            run.closed_at = run.closed_at or now
        if why := self._why_over(run, listens, now):
            self._end(run, why)
        elif run.listener is None:
            launch = self._launch_of(run)
            self._report(seen.Discovered(launch, launch))

    async def _port_is_open(self) -> bool | None:
        """Whether the port is open. None if unknown, as a frozen server has not ended."""
        try:
            async with asyncio.timeout(self._policy().probes.timeout):
                _, connection = await asyncio.open_connection(*address_in(self._url))
        except OSError as error:
            # A name with several addresses gives one error for them all.
            refused = isinstance(error, ConnectionRefusedError) or "[Errno 111]" in str(error)
            if not refused:
                self._why_absent = f"cannot reach {self._url}: {error.strerror or 'no answer'}"
            return False if refused else None
        except UnicodeError:
            self._why_absent = f"cannot reach {self._url}: no host can have this name"
            return None
        connection.close()
        return True

    async def _read_log(self) -> None:
        if self._file is None:
            return
        self._log.policy = self._policy()
        lines = await self._file.read(self._policy().probes.timeout)
        if (check := seen.LogChecked(self._file.problem)) != self._log_check:
            self._log_check = check
            self._report(check)
        if lines:
            self._printed_at = time.monotonic()
        self._pass_on()
        for start, own in self._log.read(time.monotonic(), lines):
            if (run := self._run) and start is not self._previous_start:
                run.start = run.start or start
                if run.start is not start:
                    self._end(run, "its log shows a new start")
            if start is not self._backlog.start:
                self._backlog = _Backlog(start, is_past=not self._has_checked)
            self._backlog.lines += own[: _MAX_BACKLOG - len(self._backlog.lines)]
            self._pass_on()

    def _pass_on(self) -> None:
        run, backlog = self._run, self._backlog
        if run and run.listener and run.start in (backlog.start, None):
            lines, backlog.lines = tuple(backlog.lines), []
            if backlog.is_past:
                backlog.is_past = False
                run.listener(seen.EarlierOutput(lines))
            elif lines:
                run.listener(seen.Printed(lines))

    def _is_starting(self) -> bool:
        """Whether the log shows a start under way, or a failed one that we have not reported."""
        start = self._log.start
        under_way = "arguments" in start.openings or start.server.furthest_phase > 0
        is_new = start is not self._previous_start and not start.asked_to_stop
        return under_way and is_new and start.server.up_at is None

    async def _find_processes(self, run: _ObservedRun) -> None:
        policy = self._policy()
        try:
            run.server = await self._blocking.run(
                lambda: find_server(self._url, policy), policy.probes.timeout
            )
        except ProcessesHidden as problem:
            run.why_hidden = str(problem)
        except TimeoutError:
            run.why_hidden = PROC_STUCK

    def _launch_of(self, run: _ObservedRun) -> Launch:
        env = {name: os.environ[name] for name in ["VLLM_API_KEY"] if name in os.environ}
        if run.server:
            return Launch(run.server.argv, env)
        if run.start and "arguments" in run.start.openings:
            return Launch(run.start.command.launch.argv, env)
        return Launch(("vllm",), env)

    def _why_over(self, run: _ObservedRun, listens: bool | None, now: float) -> str | None:
        """Say why the run is over, if it is. A short delay lets the rest of a traceback arrive."""
        moment = self._policy().probes.interval
        if run.closed_at is not None:
            return "it no longer listens" if listens or now - run.closed_at >= moment else None
        is_attached = run.listener is not None and not self._backlog.is_past
        is_quiet = is_attached and not run.has_listened and now - self._printed_at >= moment
        return "its start has ended" if run.start and run.start.is_over and is_quiet else None

    def _end(self, run: _ObservedRun, why: str) -> None:
        self._run, self._previous_start = None, run.start or self._previous_start
        if run.listener and run.start and run.start.asked_to_stop:
            self._report(seen.StoppedExternally("its log shows that it was asked to stop"))
        elif run.listener:
            run.listener(seen.Vanished(why))
