"""Observe a server that is somebody else's, by its URL and perhaps its log file.

It has a life from when its log shows a start, or its port opens, until its port closes or its log
shows the next start.

The processes behind a URL, if they are vLLM's and on this machine. They are only ever read.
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
from vllm_supervisor.model.observations import ProcessesSampled
from vllm_supervisor.offline.launch import Start
from vllm_supervisor.offline.launches import LiveLog
from vllm_supervisor.policy.schema import Policy
from vllm_supervisor.probes.host import HostReader
from vllm_supervisor.probes.log_file import LogFile
from vllm_supervisor.runtimes.base import Listener
from vllm_supervisor.runtimes.tree import STUCK, Tree
from vllm_supervisor.system import procfs
from vllm_supervisor.system.waiting import BlockingCalls
from vllm_supervisor.vllm.command import Command

_LOOPBACK = {"localhost": ("127.0.0.1", "::1"), "127.0.0.1": ("127.0.0.1",), "::1": ("::1",)}
_EVERY_ADDRESS = ("0.0.0.0", "::")


class Unseen(Exception):
    """The message says why."""


@dataclass(frozen=True)
class ListeningServer:
    argv: tuple[str, ...]
    top: procfs.Stat
    tree: Tree

    @property
    def has_ended(self) -> bool:
        return not procfs.is_alive(self.top.pid, self.top.started)

    def sample(self) -> ProcessesSampled:
        """The top process first. May block."""
        stats = sorted(self.tree.scan(), key=lambda stat: (stat.started, stat.pid))
        return ProcessesSampled(tuple(replace(procfs.sample(s), host_pid=s.pid) for s in stats))


def address_in(url: str) -> tuple[str, int]:
    parts = urlsplit(url)
    return parts.hostname or "", parts.port or (443 if parts.scheme == "https" else 80)


def find_server(url: str, policy: Policy) -> ListeningServer:
    """Raises Unseen. May block."""
    host, port = address_in(url)
    if host not in _LOOPBACK:
        raise Unseen("they are looked for only behind localhost, 127.0.0.1 or ::1")
    with suppress(psutil.Error, OSError):
        for socket in psutil.net_connections("tcp"):
            bound = socket.laddr and socket.laddr.ip in (*_LOOPBACK[host], *_EVERY_ADDRESS)
            here = bound and socket.laddr and socket.laddr.port == port
            if here and socket.status == psutil.CONN_LISTEN and socket.pid:
                return _server_at(socket.pid, policy)
    raise Unseen(f"no process that we may see listens on port {port}; run as the server's user")


def _server_at(pid: int, policy: Policy) -> ListeningServer:
    top, argv = procfs.stat(pid), tuple(psutil.Process(pid).cmdline())
    if not top or not argv or not Command(Launch(argv), policy.command_line).editable:
        raise Unseen("what listens there is not `vllm serve`, but a proxy or a wrapper")
    if procfs.inner_pid(pid) not in (pid, None):
        raise Unseen("the server is in a container; observe it with --container")
    return ListeningServer(argv, top, Tree(None, {pid: top.started}))


_MAX_BACKLOG = 20_000  # lines of a start that the core has not heard yet
_NOT_YET = "they are seen once the server listens"


@dataclass
class _Life:
    start: Start | None  # in the log, once it shows there
    listener: Listener | None = None  # once the core has taken it up
    has_listened: bool = False
    closed_at: float | None = None
    server: ListeningServer | None = None
    unseen: str = _NOT_YET


@dataclass
class _Backlog:
    start: Start
    is_past: bool  # written before we began
    lines: list[str] = field(default_factory=list)


class UrlRuntime:
    def __init__(self, url: str, log: Path | None, policy: Callable[[], Policy]) -> None:
        self._url, self._policy = url, policy
        self._file = LogFile(log, with_past=True) if log else None
        self._log = LiveLog(policy())
        self._log_check: seen.LogChecked | None = None
        self._absence = f"nothing listens at {url}"
        self._backlog = _Backlog(self._log.start, is_past=True)
        self._printed_at = 0.0
        self._life: _Life | None = None
        self._spent: Start | None = None  # that of the last life
        self._has_looked = False
        self._report: Listener = lambda _: None
        self._blocking, self._host = BlockingCalls(), HostReader()

    async def watch(self, report: Listener) -> None:
        self._report = report
        while True:
            await self._look()
            self._has_looked = True
            await asyncio.sleep(self._policy().probes.interval / 2)

    async def attach(self, listener: Listener) -> seen.Launched:
        if self._life:
            self._life.listener = listener
        return seen.Launched(0)

    async def processes(self) -> seen.ProcessesSampled:
        life = self._life
        if not life or not life.server:
            # An open port where HTTP fails means a wrong URL, and no start-up that hangs.
            is_open = life is not None and life.has_listened
            return seen.ProcessesSampled((), life.unseen if life else _NOT_YET, listening=is_open)
        try:
            sample = await self._blocking.run(life.server.sample, self._policy().probes.timeout)
        except TimeoutError:
            return seen.ProcessesSampled((), STUCK)
        return replace(sample, listening=True)

    async def host(self, seconds: float) -> seen.Host:
        is_local = self._life and self._life.server
        return await self._host.read(seconds) if is_local else seen.Host()

    async def read_config(self, command: Command) -> Mapping[str, object]:
        return {}

    def reach(self, endpoint: Endpoint) -> None:
        """The URL says where."""

    def guess(self, likely: Endpoint) -> None:
        """The URL says where."""

    def forward(self, signal: int) -> None:
        """It is not ours to signal."""

    async def start(
        self, launch: Launch, binds: Endpoint | None, listener: Listener
    ) -> seen.LaunchFailed:
        raise PermissionError("an observed server is not ours to start")

    async def stop(self, order: StopServer) -> seen.ServerStopped:
        raise PermissionError("an observed server is not ours to stop")

    async def restore(self) -> seen.ServerStopped:
        raise PermissionError("an observed server is not ours to change")

    async def _look(self) -> None:
        """The log after the knock, so that a server's last words are in when it is found gone."""
        before, listens = self._life, await self._knock()
        await self._read_log()
        if before is not self._life:  # the knock was at the last one's door
            return
        now = time.monotonic()
        if self._life is None and (listens or self._is_starting()):
            start = self._log.start
            self._life = _Life(None if start is self._spent else start)
            if start is self._spent:  # the last one's last words; what follows may be this one's
                self._backlog.lines.clear()
        if (life := self._life) is None:
            if not self._has_looked:
                self._report(seen.StoppedExternally(self._absence))
            return
        if listens and not life.has_listened:
            life.has_listened = True
            await self._find_processes(life)
        elif life.has_listened and (listens is False or (life.server and life.server.has_ended)):
            life.closed_at = life.closed_at or now
        if why := self._why_over(life, listens, now):
            self._end(life, why)
        elif life.listener is None:
            launch = self._launch_of(life)
            self._report(seen.Discovered(launch, launch))

    async def _knock(self) -> bool | None:
        """None if nothing can be told. A server that is frozen or out of reach has not ended."""
        try:
            async with asyncio.timeout(self._policy().probes.timeout):
                _, connection = await asyncio.open_connection(*address_in(self._url))
        except OSError as error:
            # A name with several addresses gives one error for them all.
            refused = isinstance(error, ConnectionRefusedError) or "[Errno 111]" in str(error)
            if not refused:
                self._absence = f"cannot reach {self._url}: {error.strerror or 'no answer'}"
            return False if refused else None
        except UnicodeError:
            self._absence = f"cannot reach {self._url}: no host can have this name"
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
            if (life := self._life) and start is not self._spent:
                life.start = life.start or start
                if life.start is not start:
                    self._end(life, "its log shows a new start")
            if start is not self._backlog.start:
                self._backlog = _Backlog(start, is_past=not self._has_looked)
            self._backlog.lines += own[: _MAX_BACKLOG - len(self._backlog.lines)]
            self._pass_on()

    def _pass_on(self) -> None:
        life, backlog = self._life, self._backlog
        if life and life.listener and life.start in (backlog.start, None):
            lines, backlog.lines = tuple(backlog.lines), []
            if backlog.is_past:
                backlog.is_past = False
                life.listener(seen.EarlierOutput(lines))
            elif lines:
                life.listener(seen.Printed(lines))

    def _is_starting(self) -> bool:
        """Or has failed at it, which an observer that comes late should still tell."""
        start = self._log.start
        under_way = "arguments" in start.openings or start.server.furthest_phase > 0
        is_news = start is not self._spent and not start.asked_to_stop
        return under_way and is_news and start.server.up_at is None

    async def _find_processes(self, life: _Life) -> None:
        policy = self._policy()
        try:
            life.server = await self._blocking.run(
                lambda: find_server(self._url, policy), policy.probes.timeout
            )
        except Unseen as problem:
            life.unseen = str(problem)
        except TimeoutError:
            life.unseen = STUCK

    def _launch_of(self, life: _Life) -> Launch:
        env = {name: os.environ[name] for name in ["VLLM_API_KEY"] if name in os.environ}
        if life.server:
            return Launch(life.server.argv, env)
        if life.start and "arguments" in life.start.openings:
            return Launch(life.start.command.launch.argv, env)
        return Launch(("vllm",), env)

    def _why_over(self, life: _Life, listens: bool | None, now: float) -> str | None:
        """With a moment's delay, for the rest of a traceback."""
        moment = self._policy().probes.interval
        if life.closed_at is not None:
            return "it no longer listens" if listens or now - life.closed_at >= moment else None
        is_heard = life.listener is not None and not self._backlog.is_past
        is_quiet = is_heard and not life.has_listened and now - self._printed_at >= moment
        return "its start has ended" if life.start and life.start.is_over and is_quiet else None

    def _end(self, life: _Life, why: str) -> None:
        self._life, self._spent = None, life.start or self._spent
        if life.listener and life.start and life.start.asked_to_stop:
            self._report(seen.StoppedExternally("its log shows that it was asked to stop"))
        elif life.listener:
            life.listener(seen.Vanished(why))
