"""Read the stacks that vLLM's own watchdog has dumped, from 0.33 on and with --watchdog-config.

It dumps once in a stall, so a dump cannot show whether a process has moved since. It is therefore
evidence for an incident, and never a sample for a verdict.
"""

import os
import re
import stat
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from vllm_supervisor.detect.state import ServerState
from vllm_supervisor.model.observations import Frame, Stack, Threads
from vllm_supervisor.system import procfs
from vllm_supervisor.system.waiting import BlockingCalls

_TAIL = 2**20  # bytes; dumps are appended
_FLAGS = os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW  # the server chooses what is there
_START, _END = "\n>>> Call stack dump #", f"\n{'=' * 64}\n"
_THREAD = re.compile(r"^--- (\(Main\))?thread \d+ ---$", re.MULTILINE)
# From Python 3.14 on, the thread's name follows its number.
_FAULTHANDLER_THREAD = re.compile(r"^(?:Current t|T)hread 0x[0-9a-f]+ .*:$", re.MULTILINE)
# faulthandler puts no comma after the line. Each format has its own word for an unknown line.
_FRAME = re.compile(r'^  File "(.{0,4096})", line ([^\s,]{1,9}),? in (.{0,503})$', re.MULTILINE)


class VllmDumps:
    def __init__(self) -> None:
        self._blocking = BlockingCalls()

    async def of_this_stall(
        self, server: ServerState | None, now: float, seconds: float
    ) -> dict[int, Threads]:
        """Return, by pid, the dumps that were written since the process's engine last advanced."""
        command = server and server.command
        folder = command.json("--watchdog-config").get("dump_dir") if command else None
        if not server or not folder or not isinstance(folder, str):
            return {}
        wanted = [
            (member.pid, server.host_pids.get(member.pid, member.pid), now - engine.advanced_at)
            for engine in server.engines.values()
            for member in server.processes_of(engine)
        ]

        def read() -> dict[int, Threads]:
            dumps = {pid: read_dump(folder, pid, on_host, age) for pid, on_host, age in wanted}
            return {pid: threads for pid, threads in dumps.items() if threads}

        with suppress(TimeoutError):
            return await self._blocking.run(read, seconds)
        return {}


def read_dump(folder: str, pid: int, on_host: int, oldest: float) -> Threads:
    """Return the process's last dump if it is whole and at most `oldest` seconds old."""
    for path in _files(folder, pid, on_host):
        with suppress(OSError), os.fdopen(os.open(path, _FLAGS), "rb") as file:
            found = os.fstat(file.fileno())
            if stat.S_ISREG(found.st_mode) and 0 <= time.time() - found.st_mtime <= oldest:
                file.seek(max(0, found.st_size - _TAIL))
                return _last_dump(file.read(_TAIL).decode(errors="replace"))
    return ()


def _files(folder: str, pid: int, on_host: int) -> Iterator[Path]:
    places = [procfs.path_of(on_host, folder)]
    if pid == on_host:  # we may lack the right to look through the process's own root
        places.append(Path(folder))
    for place in places:
        with suppress(OSError, ValueError):
            yield from place.glob(f"VLLM_STACK_DUMP_for_*_{pid}.log")


def _last_dump(text: str) -> Threads:
    _, begun, dump = text.rpartition(_START)
    if not begun or not dump.endswith(_END):
        return ()
    return _from_traceback(dump) or _from_faulthandler(dump)


def _from_traceback(dump: str) -> Threads:
    """From 0.35 on, the main thread is marked and the innermost frame is last."""
    _, *parts = _THREAD.split(dump)
    marks, stacks = parts[::2], parts[1::2]
    if not any(marks):
        return ()
    return tuple(
        _frames(stack)[::-1]
        for _, stack in sorted(zip(marks, stacks, strict=True), key=lambda each: not each[0])
    )


def _from_faulthandler(dump: str) -> Threads:
    """In 0.33 and 0.34 no thread is marked, but the newest is first, so the main one is last."""
    if "\n...\n" in dump:  # it stopped after 100 threads, before it came to the main one
        return ()
    _, *stacks = _FAULTHANDLER_THREAD.split(dump)
    return tuple(map(_frames, reversed(stacks)))


def _frames(stack: str) -> Stack:
    return tuple(
        Frame(file, name, int(line) if line.isdecimal() else 0)
        for file, line, name in _FRAME.findall(stack)
    )
