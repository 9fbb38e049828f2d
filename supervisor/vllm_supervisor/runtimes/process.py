"""Run the server as our own child, and own everything that it starts."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable, Mapping, Sequence
from signal import SIGKILL
from typing import IO

from vllm_supervisor.model.actions import StopServer
from vllm_supervisor.model.diagnosis import CoreCause
from vllm_supervisor.model.launch import Endpoint, Launch
from vllm_supervisor.model.observations import (
    Exited,
    Host,
    Launched,
    LaunchFailed,
    Printed,
    ProcessesSampled,
    ServerStopped,
)
from vllm_supervisor.policy.schema import Stop
from vllm_supervisor.probes.host import HostReader, oom_kills
from vllm_supervisor.runtimes import ports
from vllm_supervisor.runtimes.base import Listener
from vllm_supervisor.runtimes.holdings import Holdings
from vllm_supervisor.system.children import Child, Children, open_reader
from vllm_supervisor.system.outlet import Sink
from vllm_supervisor.system.waiting import wait_until
from vllm_supervisor.vllm.command import Command
from vllm_supervisor.vllm.config_file import read_config
from vllm_supervisor.vllm.lines import LineSplitter

MARKER = "SUPERVISED_LAUNCH"  # not VLLM_*: vLLM objects to such variables that it does not know
DEFAULTS = {
    "PYTHONUNBUFFERED": "1",
    "SPT_NOENV": "1",  # or a process's title would overwrite the marker in /proc
    "RAY_DEDUP_LOGS": "0",  # or Ray would hold back the lines that tell its workers' ranks
}
_LAST_WORDS = 0.5  # seconds for output to arrive after an exit; orphans may keep the pipes open
_LAST_OUTPUT = 5  # seconds to read what an ended server left in the pipes


class ProcessRuntime:
    def __init__(
        self,
        timing: Callable[[], Stop],
        children: Children,
        outlets: Sequence[Sink],
        new_holdings: Callable[[], Holdings],
        leftovers: list[Holdings],
        settle: Callable[[], Awaitable[None]],
    ) -> None:
        """`settle` waits until the holdings are on the disk."""
        self._settle = settle
        self._timing, self._children, self._outlets = timing, children, outlets
        self._new_holdings, self._holdings = new_holdings, new_holdings()
        self._leftovers = leftovers  # an earlier supervisor's, which may have survived SIGKILL
        self._host = HostReader()
        self._endpoint: Endpoint | None = None
        self._pumps: list[asyncio.Task[None]] = []
        self._waiter: asyncio.Task[None] | None = None

    async def start(
        self, launch: Launch, binds: Endpoint | None, listener: Listener
    ) -> Launched | LaunchFailed:
        for earlier in (*self._leftovers, self._holdings):
            if earlier.tree.known and (survivors := await earlier.release(SIGKILL, 0)):
                return LaunchFailed.beside(survivors)
        if binds and ports.is_taken(binds):
            return LaunchFailed(CoreCause.PORT_IN_USE.value, ports.describe_holder(binds))

        self._endpoint, self._holdings = binds, self._new_holdings()
        token = secrets.token_hex(8)
        self._holdings.expect(f"{MARKER}={token}")
        await self._settle()
        await self._children.wait_for_turn()
        try:
            child = self._children.spawn(launch.argv, {**DEFAULTS, **launch.env, MARKER: token})
        except OSError as error:
            return LaunchFailed(
                CoreCause.LAUNCH_FAILED.value, f"{launch.argv[0]}: {error.strerror}"
            )
        self._holdings.own(child.pid)
        streams = zip((child.stdout, child.stderr), self._outlets, strict=True)
        self._pumps = [asyncio.create_task(_pump(*stream, listener)) for stream in streams]
        self._waiter = asyncio.create_task(_report_exit(child, self._pumps, listener))
        return Launched(child.pid)

    async def processes(self) -> ProcessesSampled:
        return await self._holdings.sample()

    async def host(self, seconds: float) -> Host:
        return await self._host.read(seconds)

    async def read_config(self, command: Command) -> Mapping[str, object]:
        return read_config(command)

    def reach(self, endpoint: Endpoint) -> Endpoint:
        return endpoint

    def guess(self, likely: Endpoint) -> None:
        """Any port of this machine may be somebody else's."""

    def forward(self, signal: int) -> None:
        self._holdings.signal_top(signal)

    async def stop(self, order: StopServer) -> ServerStopped:
        endpoint = self._endpoint
        survivors = await self._holdings.release(order.signal, order.grace)
        if not survivors and self._pumps:
            await asyncio.wait(self._pumps, timeout=_LAST_OUTPUT)
        if not survivors and endpoint:
            await wait_until(lambda: not ports.is_taken(endpoint), self._timing().release_timeout)
        return ServerStopped(survivors)


async def _pump(pipe: IO[bytes], outlet: Sink, listener: Listener) -> None:
    """Pass the bytes on as they come, and tell the listener of each whole line."""
    reader, transport = await open_reader(pipe)
    splitter = LineSplitter()
    try:
        while True:
            chunk = await reader.read(2**16)
            outlet.write(chunk)
            if lines := splitter.feed(chunk):
                listener(Printed(lines))
            if not chunk:
                return
            await outlet.drain()
    finally:
        transport.close()


async def _report_exit(child: Child, pumps: list[asyncio.Task[None]], listener: Listener) -> None:
    code = await child.exit_code
    await asyncio.wait(pumps, timeout=_LAST_WORDS)
    listener(Exited(code, oom_kills()))
