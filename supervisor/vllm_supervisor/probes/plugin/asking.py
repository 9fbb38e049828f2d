"""Ask the plugin in a process for its stacks.

Its thread answers as soon as it gets the GIL. While a native call keeps the GIL, only a signal
gets a stack out of the process; signalling.py does that.
"""

import asyncio
import os
import re
import socket
import struct
from pathlib import Path
from weakref import WeakValueDictionary

from vllm_supervisor.model.observations import Frame, Threads
from vllm_supervisor.probes.plugin.inside import END, PROCESSES
from vllm_supervisor.probes.plugin.signalling import MainThread
from vllm_supervisor.system import procfs

_LONGEST = 2**20  # bytes of an answer
_FRAME = re.compile(r'  File "(.{0,4096})", line (\S{1,9}) in (.{0,500})')
_ESCAPE = re.compile(r"\\(x[0-9a-f]{2}|u[0-9a-ce-f][0-9a-f]{3}|U000[1-9a-f][0-9a-f]{4})")


class StackError(Exception):
    """A process's stacks cannot be read. The message says why."""


class Plugins:
    def __init__(self, *folders: Path) -> None:
        self.folders = set(folders)
        self._turns: WeakValueDictionary[int, asyncio.Lock] = WeakValueDictionary()
        self._main_threads: dict[Path, MainThread] = {}  # by pipe

    def socket_of(self, pid: int) -> Path | None:
        paths = (folder / PROCESSES / f"{pid}.sock" for folder in self.folders)
        return next(filter(os.path.exists, paths), None)

    async def ask(self, pid: int, path: Path, *, may_signal: bool) -> Threads:
        """Return the stacks as they are now. Raises StackError, or waits until it is cancelled."""
        if (process := procfs.stat(pid)) and process.state in "Tt":
            raise StackError("a stopped process cannot answer")
        try:
            async with self._turns.setdefault(pid, asyncio.Lock()):
                with socket.socket(socket.AF_UNIX) as line:
                    _connect(line, path, pid)
                    main = self._main_thread(pid, path.parent) if may_signal else None
                    return _threads(await _answer_or_dump(line, main))
        except OSError as error:
            raise StackError(f"our plugin cannot be asked: {error.strerror}") from None

    def _main_thread(self, pid: int, folder: Path) -> MainThread | None:
        self._main_threads = {at: it for at, it in self._main_threads.items() if it.has_plugin}
        for pipe in folder.glob(f"{pid}.*.pipe"):
            return self._main_threads.setdefault(pipe, MainThread(pid, pipe))
        return None


def _connect(line: socket.socket, path: Path, pid: int) -> None:
    folder = os.open(path.parent, os.O_PATH)  # a socket's path must be short
    try:
        line.setblocking(False)
        line.connect(f"/proc/self/fd/{folder}/{path.name}")
    finally:
        os.close(folder)
    if struct.unpack("i", line.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 4))[0] != pid:
        raise StackError("another process has the socket of our plugin")


async def _answer_or_dump(line: socket.socket, main: MainThread | None) -> str:
    ways = [asyncio.create_task(_answer(line))]
    if main:
        ways.append(asyncio.create_task(main.dump_once_the_gil_is_kept()))
    try:
        await asyncio.wait(ways, return_when=asyncio.FIRST_COMPLETED)
        return next(way for way in ways if way.done()).result()
    finally:
        for way in ways:
            way.cancel()
        await asyncio.gather(*ways, return_exceptions=True)  # before the socket is closed


async def _answer(line: socket.socket) -> str:
    answer = b""
    while chunk := await asyncio.get_running_loop().sock_recv(line, _LONGEST):
        if len(answer := answer + chunk) > _LONGEST:
            raise StackError("our plugin's answer is too long")
    text = answer.decode("ascii", "replace")
    if not text.endswith(f"\n{END}"):
        raise StackError("our plugin's answer is cut short")
    return text


def _threads(dump: str) -> Threads:
    threads: list[list[Frame]] = []
    for line in dump.split("\n"):
        if line.startswith("Stack "):
            threads.append([])
        elif line == "  ...":  # the frames that faulthandler leaves out may be a compiler's
            raise StackError("the GIL is kept, and the stack is too deep to be read without it")
        elif threads and (found := _FRAME.fullmatch(line)):
            number = int(found[2]) if found[2].isdecimal() else 0
            threads[-1].append(Frame(_unescaped(found[1]), _unescaped(found[3]), number))
    if not threads or not threads[0]:
        raise StackError("our plugin gave no stack")
    return tuple(map(tuple, threads))


def _unescaped(text: str) -> str:
    return _ESCAPE.sub(lambda found: chr(int(found[1][1:], 16)), text)
