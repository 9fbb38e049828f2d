"""Run the server as our child process, after checking that its address is free."""

import asyncio
import errno
import secrets
import socket
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from signal import SIGKILL
from typing import IO

import psutil
from psutil import CONN_LISTEN

from vllm_supervisor.model import observations as seen
from vllm_supervisor.model.actions import StopServer
from vllm_supervisor.model.diagnosis import CoreCause
from vllm_supervisor.model.launch import Endpoint, Launch
from vllm_supervisor.policy.schema import Stop
from vllm_supervisor.probes.host import HostReader, oom_kills
from vllm_supervisor.probes.plugin.folder import folder_for_commands, place
from vllm_supervisor.runtimes.base import Listener, Runtime, Started
from vllm_supervisor.runtimes.sidecar.launcher import python_path_with
from vllm_supervisor.runtimes.tree import Resources
from vllm_supervisor.system import procfs
from vllm_supervisor.system.children import Child, Children, open_reader
from vllm_supervisor.system.output import Sink
from vllm_supervisor.system.waiting import BlockingCalls, wait_until
from vllm_supervisor.vllm.command import Command
from vllm_supervisor.vllm.lines import LineSplitter
from vllm_supervisor.vllm.settings import read_config

MARKER = "SUPERVISED_LAUNCH"  # not VLLM_*: vLLM objects to such variables that it does not know
DEFAULT_ENV = {
    "PYTHONUNBUFFERED": "1",
    "SPT_NOENV": "1",  # or a process's title would overwrite the marker in /proc
    "RAY_DEDUP_LOGS": "0",  # or Ray would hold back the lines that tell its workers' ranks
}
_OUTPUT_AFTER_EXIT = 0.5  # seconds to wait for it, as orphans may keep the pipes open
_SCRIPTS_TIMEOUT = 10  # seconds
_LAST_OUTPUT = 5  # seconds to read what an ended server left in the pipes


def address_in_use(endpoint: Endpoint) -> bool:
    """Whether the address is in use. Some vLLM versions would share it, which misleads probes."""
    if endpoint.unix_socket:
        return _unix_socket_in_use(Path(endpoint.unix_socket))
    if _bind_fails(endpoint, reuse=True):
        return True
    # A vLLM that is still loading has bound its port but does not listen. Only a strict bind
    # shows that, and a strict bind also fails for a dead server's closing connections.
    return not procfs.has_tcp_socket(endpoint.port) and _bind_fails(endpoint, reuse=False)


def _bind_fails(endpoint: Endpoint, *, reuse: bool) -> bool:
    try:
        with socket.socket(socket.AF_INET6 if ":" in endpoint.host else socket.AF_INET) as trial:
            trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, reuse)
            trial.bind((endpoint.host, endpoint.port))
    except (OSError, OverflowError, TypeError) as error:  # a bad address is for vLLM to report
        return getattr(error, "errno", None) == errno.EADDRINUSE
    return False


def listeners_on(port: int) -> Iterator[tuple[str, int]]:
    """Yield the address and pid of each listener that we may see. Raises psutil.Error."""
    for each in psutil.net_connections("tcp"):
        if each.status == CONN_LISTEN and each.pid and each.laddr and each.laddr.port == port:
            yield each.laddr.ip, each.pid


def describe_conflict(endpoint: Endpoint) -> str:
    if endpoint.unix_socket:
        return f"{endpoint.unix_socket} is in use"
    with suppress(psutil.Error):
        for _, pid in listeners_on(endpoint.port):
            return f"port {endpoint.port} is held by {psutil.Process(pid).name()} (pid {pid})"
    return f"port {endpoint.port} is in use"


def _unix_socket_in_use(path: Path) -> bool:
    """Whether a process holds the socket. A stale one is removed, as vLLM cannot bind over it."""
    # A live socket of the other type answers EPROTOTYPE, whether or not it listens yet.
    with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as trial:
        if not path.is_socket():
            return False
        if trial.connect_ex(str(path)) != errno.ECONNREFUSED:
            return True
        path.unlink()
    return False


class ProcessRuntime(Runtime):
    def __init__(
        self,
        timing: Callable[[], Stop],
        children: Children,
        writers: Sequence[Sink],
        new_resources: Callable[[], Resources],
        leftovers: list[Resources],
        settle: Callable[[], Awaitable[None]],
    ) -> None:
        """`settle` waits until the resource record is on disk."""
        self._settle = settle
        self._timing, self._children, self._writers = timing, children, writers
        self._new_resources, self._resources = new_resources, new_resources()
        self._leftovers = leftovers  # an earlier supervisor's, which may have survived SIGKILL
        self._host = HostReader()
        self._endpoint: Endpoint | None = None
        self._pumps: list[asyncio.Task[None]] = []
        self._waiter: asyncio.Task[None] | None = None

    async def start(self, launch: Launch, binds: Endpoint | None, listener: Listener) -> Started:
        for earlier in (*self._leftovers, self._resources):
            if earlier.tree.known and (survivors := await earlier.release(SIGKILL, 0)):
                return seen.LaunchFailed.beside(survivors)
        if binds and address_in_use(binds):
            return seen.LaunchFailed(CoreCause.PORT_IN_USE.value, describe_conflict(binds))

        self._endpoint, self._resources = binds, self._new_resources()
        token = secrets.token_hex(8)
        self._resources.expect(f"{MARKER}={token}")
        await self._settle()
        env = {**DEFAULT_ENV, **launch.env, MARKER: token}
        if place(plugin := folder_for_commands(), env):
            with suppress(TimeoutError):  # a script may be on a disk that hangs
                search = partial(python_path_with, plugin, launch.argv, dict(env))
                env |= await BlockingCalls().run(search, _SCRIPTS_TIMEOUT)
        await self._children.wait_for_turn()
        try:
            child = self._children.spawn(launch.argv, env)
        except OSError as error:
            reason = f"{launch.argv[0]}: {error.strerror}"
            return seen.LaunchFailed(CoreCause.LAUNCH_FAILED.value, reason)
        self._resources.own(child.pid)
        streams = zip((child.stdout, child.stderr), self._writers, strict=True)
        self._pumps = [asyncio.create_task(_pump(*stream, listener)) for stream in streams]
        self._waiter = asyncio.create_task(_report_exit(child, self._pumps, listener))
        return seen.Launched(child.pid)

    async def processes(self) -> seen.ProcessesSampled:
        return await self._resources.sample()

    async def host(self, seconds: float) -> seen.Host:
        return await self._host.read(seconds)

    async def read_config(self, command: Command) -> Mapping[str, object]:
        return read_config(command)

    def forward(self, signal: int) -> None:
        self._resources.signal_top(signal)

    async def stop(self, order: StopServer) -> seen.ServerStopped:
        endpoint = self._endpoint
        survivors = await self._resources.release(order.signal, order.grace)
        if not survivors and self._pumps:
            await asyncio.wait(self._pumps, timeout=_LAST_OUTPUT)
        if not survivors and endpoint:
            await wait_until(lambda: not address_in_use(endpoint), self._timing().release_timeout)
        return seen.ServerStopped(survivors)


async def _pump(pipe: IO[bytes], writer: Sink, listener: Listener) -> None:
    """Pass the bytes on as they come, and tell the listener of each whole line."""
    reader, transport = await open_reader(pipe)
    splitter = LineSplitter()
    with closing(transport):
        while True:
            chunk = await reader.read(2**16)
            writer.write(chunk)
            if lines := splitter.feed(chunk):
                listener(seen.Printed(lines))
            if not chunk:
                return
            await writer.drain()


async def _report_exit(child: Child, pumps: list[asyncio.Task[None]], listener: Listener) -> None:
    code = await child.exit_code
    await asyncio.wait(pumps, timeout=_OUTPUT_AFTER_EXIT)
    listener(seen.Exited(code, oom_kills()))
