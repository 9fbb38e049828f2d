"""Run the server as our own child, and own everything that it starts."""

import asyncio
import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from signal import SIGCONT, SIGKILL, SIGTERM
from typing import IO

from vllm_supervisor.model.diagnosis import CoreCause
from vllm_supervisor.model.footprint import Footprint
from vllm_supervisor.model.launch import Endpoint, Launch
from vllm_supervisor.model.observations import (
    Exited,
    Launched,
    LaunchFailed,
    Printed,
    ProcessesSampled,
    ServerStopped,
)
from vllm_supervisor.policy.schema import Policy
from vllm_supervisor.probes.gpus import GpuReader
from vllm_supervisor.runtimes import ports
from vllm_supervisor.runtimes.base import Listener
from vllm_supervisor.runtimes.gpu_memory import wait_for_gpu_memory
from vllm_supervisor.runtimes.shm import ShmFiles
from vllm_supervisor.runtimes.tree import Tree
from vllm_supervisor.system import procfs
from vllm_supervisor.system.children import Child, Children, open_reader
from vllm_supervisor.system.outlet import Outlet
from vllm_supervisor.system.waiting import Errand, wait_until
from vllm_supervisor.vllm.lines import LineSplitter

MARKER = "SUPERVISED_LAUNCH"  # not VLLM_*: vLLM objects to such variables that it does not know
_LAST_WORDS = 0.5  # seconds for output to arrive after an exit; orphans may keep the pipes open
_TRACKER_GRACE = 5


class ProcessRuntime:
    def __init__(
        self,
        policy: Policy,
        children: Children,
        gpus: GpuReader,
        outlets: tuple[Outlet, Outlet],
        leftovers: Footprint,
        remember: Callable[[Footprint], None],
    ) -> None:
        self._policy, self._children, self._gpus, self._outlets = policy, children, gpus, outlets
        self._remember, self._remembered = remember, leftovers
        self._boot_id = procfs.boot_id()
        if leftovers.boot_id != self._boot_id:
            leftovers = Footprint()
        self._tree = Tree(leftovers.session, leftovers.processes)
        self._shm = ShmFiles(policy.processes.shm_files, leftovers.shm_files)
        self._endpoint: Endpoint | None = None
        self._trackers: set[int] = set()
        self._errand = Errand()
        self._pumps: list[asyncio.Task[None]] = []
        self._waiter: asyncio.Task[None] | None = None

    async def start(
        self, launch: Launch, endpoint: Endpoint | None, listener: Listener
    ) -> Launched | LaunchFailed:
        self._endpoint = endpoint
        if self._tree.known or self._shm.owned:  # a dead supervisor's server, or a survivor
            survivors = (await self.stop(SIGTERM, self._policy.stop.failed_grace)).survivors
            if survivors:
                reason = f"pid {survivors[0]} of the last server is still there after SIGKILL"
                return LaunchFailed(CoreCause.UNKILLABLE.value, reason)
        if endpoint and ports.is_taken(endpoint):
            return LaunchFailed(CoreCause.PORT_IN_USE.value, ports.describe_holder(endpoint))

        self._shm = ShmFiles(self._policy.processes.shm_files, {})
        token = secrets.token_hex(8)
        try:
            env = {"PYTHONUNBUFFERED": "1", **launch.env, MARKER: token}
            child = self._children.spawn(launch.argv, env)
        except OSError as error:
            return LaunchFailed(
                CoreCause.LAUNCH_FAILED.value, f"{launch.argv[0]}: {error.strerror}"
            )
        root = procfs.stat(child.pid)
        self._tree = Tree(child.pid, {root.pid: root.started} if root else {}, f"{MARKER}={token}")
        self._save_footprint()
        streams = zip((child.stdout, child.stderr), self._outlets, strict=True)
        self._pumps = [asyncio.create_task(_pump(*stream, listener)) for stream in streams]
        self._waiter = asyncio.create_task(_report_exit(child, self._pumps, listener))
        return Launched(child.pid)

    async def processes(self) -> ProcessesSampled:
        stats, shm = self._tree.scan(), self._shm

        def read() -> ProcessesSampled:
            shm.claim(stat.pid for stat in stats)
            return ProcessesSampled(tuple(map(procfs.sample, stats)))

        try:
            sampled = await self._errand.run(read, self._policy.probes.timeout)
        except TimeoutError:
            return ProcessesSampled((), "a read of /proc hangs; a process is stuck in the kernel")
        tracker = self._policy.processes.resource_tracker
        self._trackers = {p.pid for p in sampled.processes if tracker.matches(p.command)}
        self._save_footprint()
        return sampled

    def forward(self, signal: int) -> None:
        self._tree.send(signal, [self._tree.session] if self._tree.session else [])

    async def stop(self, signal: int, grace: float) -> ServerStopped:
        """The resource tracker goes last: it unlinks /dev/shm once the others have ended."""
        tree, timing = self._tree, self._policy.stop
        deadline = time.monotonic() + grace
        tree.scan(thorough=True)
        await self.processes()
        pids = set(tree.known)

        def others() -> list[int]:
            return [stat.pid for stat in tree.scan() if stat.pid not in self._trackers]

        def kill(remaining: list[int]) -> bool:
            tree.send(SIGKILL, remaining)
            return not remaining

        # The top process may shut the rest down in good order. What it leaves is ours to end.
        if signal != SIGKILL:
            self.forward(signal)
            tree.send(SIGCONT, pids)
            await wait_until(lambda: tree.session not in others(), deadline - time.monotonic())
            tree.send(SIGTERM, others())
            await wait_until(lambda: not others(), deadline - time.monotonic())
        if await wait_until(lambda: kill(others()), timing.kill_timeout):
            await wait_until(lambda: not tree.scan(), _TRACKER_GRACE)
            await wait_until(
                lambda: kill([s.pid for s in tree.scan(thorough=True)]), _TRACKER_GRACE
            )
        survivors = tuple(sorted(others() or tree.known))
        if not survivors:
            await self._release(pids)
        self._save_footprint()
        return ServerStopped(survivors)

    async def _release(self, pids: set[int]) -> None:
        timeout, endpoint = self._policy.stop.release_timeout, self._endpoint
        if self._pumps:
            await asyncio.wait(self._pumps, timeout=_TRACKER_GRACE)
        with suppress(TimeoutError):
            await self._errand.run(self._shm.remove, self._policy.probes.timeout)
        if pids:
            await wait_for_gpu_memory(self._gpus, pids, timeout)
            if endpoint:
                await wait_until(lambda: not ports.is_taken(endpoint), timeout)

    def _save_footprint(self) -> None:
        footprint = Footprint(self._boot_id, self._tree.session, self._tree.known, self._shm.owned)
        if footprint != self._remembered:
            self._remembered = footprint
            self._remember(footprint)


async def _pump(pipe: IO[bytes], outlet: Outlet, listener: Listener) -> None:
    """Pass the bytes on as they come, and tell the listener of each whole line."""
    reader, transport = await open_reader(pipe)
    splitter = LineSplitter()
    try:
        while True:
            if chunk := await reader.read(2**16):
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
    listener(Exited(code))
