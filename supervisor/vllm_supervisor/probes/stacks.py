"""Read the Python stacks of other processes through py-spy, or failing that from our plugin."""

import asyncio
import json
import os
import shutil
import sysconfig
from collections.abc import AsyncIterator, Container, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress

from vllm_supervisor.model.observations import Frame, StacksSampled, Threads
from vllm_supervisor.probes.plugin.asking import Plugins, StackError
from vllm_supervisor.probes.plugin.folder import folder_for_commands
from vllm_supervisor.system import procfs
from vllm_supervisor.system.children import Children

_AT_ONCE = 4  # of a server's processes, and of servers on a small machine
_LONGEST_TURN = 3  # times a sample's own limit
_LONGEST_PAUSE = 1.0
_PTRACE_HINT = (
    "the server has not loaded our plugin, and we may not read its memory; "
    "grant CAP_SYS_PTRACE, or see docs/operations.md"
)


class StackReader:
    def __init__(self, children: Children, *, may_pause: bool = True) -> None:
        self._children, self._may_pause = children, may_pause
        self.plugins = Plugins(folder_for_commands())
        self._turns = asyncio.Semaphore(max(_AT_ONCE, len(os.sched_getaffinity(0))))
        # Our own environment is often not on PATH.
        folders = [os.environ.get("PATH", os.defpath), sysconfig.get_path("scripts")]
        self._py_spy = shutil.which("py-spy", path=os.pathsep.join(folders)) or "py-spy"

    @asynccontextmanager
    async def turn(self, seconds: float) -> AsyncIterator[None]:
        """Wait for other servers' samples, but not for ever, as stacks can prevent a kill.

        On an overloaded machine every server seems to stall, and py-spy would add to the load.
        """
        async with AsyncExitStack() as stack:
            with suppress(TimeoutError):
                async with asyncio.timeout(_LONGEST_TURN * seconds):
                    await stack.enter_async_context(self._turns)
            yield

    async def sample(
        self, pids: Sequence[int], seconds: float, unpaused: Container[int] = ()
    ) -> StacksSampled:
        """Return the stacks that can be read within `seconds`.

        Never pause or signal the `unpaused`.
        """
        stacks: dict[int, Threads] = {}
        problems: dict[int, str] = {}
        slots = asyncio.Semaphore(_AT_ONCE)

        async def read(pid: int) -> None:
            may_pause, plugin = self._may_pause and pid not in unpaused, self.plugins.socket_of(pid)
            try:
                async with asyncio.timeout(seconds):
                    try:
                        async with asyncio.timeout(seconds / 2 if plugin else None), slots:
                            stacks[pid] = await self._read(pid, may_pause)
                    except (StackError, TimeoutError):
                        if not plugin:
                            raise
                        stacks[pid] = await self.plugins.ask(pid, plugin, may_signal=may_pause)
            except TimeoutError:
                late = "our plugin does not answer" if plugin else "py-spy does not finish"
                problems[pid] = f"{late} in time"
            except StackError as problem:
                if procfs.stat(pid):
                    problems[pid] = str(problem)

        await asyncio.gather(*map(read, pids))
        return StacksSampled(stacks, problems)

    async def _read(self, pid: int, may_pause: bool) -> Threads:
        try:
            return await self._dump(pid, "--nonblocking")
        except StackError:
            # A stack that changes fast can tear. Pausing the process for a moment cures that,
            # but py-spy cannot pause one that is stopped already.
            process = procfs.stat(pid)
            if not may_pause or not process or process.state not in "RS":
                raise
        async with asyncio.timeout(_LONGEST_PAUSE):
            return await self._dump(pid)

    async def _dump(self, pid: int, *options: str) -> Threads:
        argv = [self._py_spy, "dump", "--json", "--pid", str(pid), *options]
        try:
            code, out, err = await self._children.run(argv)
        except OSError as error:
            raise StackError(f"cannot run py-spy: {error.strerror}") from None
        if code:
            message = err.decode(errors="replace").strip()
            denied = "permission denied" in message.lower() or "not permitted" in message
            raise StackError(_PTRACE_HINT if denied else "py-spy: " + message.partition("\n")[0])
        return _threads(out, pid)


def _threads(dump: bytes, pid: int) -> Threads:
    try:
        threads = json.loads(dump)
        # Without pausing, py-spy cannot always tell a thread's id or name. The oldest is last.
        main = next(
            (t for t in threads if t["thread_name"] == "MainThread" or t["os_thread_id"] == pid),
            threads[-1],
        )
        return tuple(
            tuple(
                Frame(f["filename"], f["name"].rpartition(".")[2], f["line"]) for f in t["frames"]
            )
            for t in (main, *(other for other in threads if other is not main))
        )
    except (ValueError, LookupError, TypeError, AttributeError):
        raise StackError("py-spy printed no stack") from None
