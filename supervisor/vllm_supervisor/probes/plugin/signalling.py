"""Have a process's main thread dump its own stack, while a native call keeps the GIL.

Only its own: faulthandler reads other threads' frames as they change, which crashes a busy process
within some hundred dumps. And seldom, as a signal can cut a system call short.
"""

import asyncio
import ctypes
import os
import time
from pathlib import Path

from vllm_supervisor.probes.plugin.inside import SIGNAL, has_signal, status_of
from vllm_supervisor.system import procfs

_PATIENCE = 1.0  # seconds for which the GIL must have been kept
_GIL_RETRY = 0.005  # seconds after which a thread that waits for the GIL wakes to ask again
_FEWEST_RETRIES = 50
_PIPE_SIZE = 2**16  # bytes
_RAY_WORKER = "ray::"  # its model may run in another thread, so the main one would mislead


class MainThread:
    def __init__(self, pid: int, pipe: Path) -> None:
        self._pid, self._pipe = pid, pipe
        self._own, self._plugin = (f"{pid}/task/{id}" for id in (pid, pipe.name.split(".")[1]))
        self._owes_a_dump = False
        self._last: tuple[tuple[int, int] | None, str] = None, ""

    @property
    def has_plugin(self) -> bool:
        """The plugin's thread ends with an exec, and a later process with this pid lacks it."""
        return Path("/proc", self._plugin).exists()

    async def dump_once_the_gil_is_kept(self) -> str:
        """Call this with a question to the plugin, and cancel it at the answer. Raises OSError."""
        while True:
            if await self._is_gil_kept() and (dump := self._if_unmoved() or await self._dump()):
                return dump

    async def _is_gil_kept(self) -> bool:
        """Whether the plugin's thread asks for the GIL at its steady rate, and in vain.

        If it wakes less often, it is stopped or gets no CPU. If more often, a thread that runs
        Python lets the GIL go and takes it back.
        """
        before, began = _switches(status_of(self._plugin))[0], time.monotonic()
        await asyncio.sleep(_PATIENCE)
        retries = _switches(status_of(self._plugin))[0] - before
        return _FEWEST_RETRIES <= retries <= (time.monotonic() - began) / _GIL_RETRY + 2

    def _if_unmoved(self) -> str | None:
        """Return the last dump if the thread has not run since, and so is still there."""
        slept_at, dump = self._last
        return dump if slept_at and slept_at == self._asleep_at() else None

    def _asleep_at(self) -> tuple[int, int] | None:
        status = status_of(self._own)
        return _switches(status) if status["State"].startswith("S") else None

    async def _dump(self) -> str | None:
        pipe = os.open(self._pipe, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
        with os.fdopen(pipe, "rb", buffering=0) as reader:

            def read() -> bytes:
                part = reader.read(_PIPE_SIZE) or b""
                self._owes_a_dump &= not part
                return part

            read()  # a late dump is of no use now, but shows that the handler is still ours
            if self._owes_a_dump or not self._signal():
                return None
            self._owes_a_dump, dump = True, b""
            # A dump has no mark at its end, but the signal is blocked until its handler returns.
            while not dump or has_signal(status_of(self._own), "SigBlk"):
                await asyncio.sleep(0.02)
                dump += read()
            dump += read()
        self._last = self._asleep_at(), dump.decode("ascii", "replace")
        return self._last[1]

    def _signal(self) -> bool:
        """Send the signal only if it will be caught, and will not join a queue."""
        tgkill = getattr(ctypes.CDLL(None), "tgkill", None)  # an old C library has none
        if not tgkill or procfs.command(self._pid).startswith(_RAY_WORKER):
            return False
        status = status_of(self._own)
        would_wait = has_signal(status, "SigPnd") or has_signal(status, "SigBlk")
        is_safe = has_signal(status, "SigCgt") and not would_wait and self.has_plugin
        return is_safe and tgkill(self._pid, self._pid, SIGNAL) == 0


def _switches(status: dict[str, str]) -> tuple[int, int]:
    """Return how often the thread has gone to sleep, and how often it was made to wait."""
    return (
        int(status.get("voluntary_ctxt_switches", 0)),
        int(status.get("nonvoluntary_ctxt_switches", 0)),
    )
