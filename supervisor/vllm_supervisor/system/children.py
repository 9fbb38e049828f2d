"""Start child processes and collect every exit, orphans' included.

One place does all the waiting. Were asyncio to wait for some children too, each side would steal
the other's exit codes.
"""

import asyncio
import ctypes
import os
import signal
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from typing import IO, Self

_PR_SET_CHILD_SUBREAPER = 36
_MOST_OUTPUT = 4 * 2**20  # bytes per stream of a short command, which is killed beyond that
NOTIFY_VARIABLE, HEARTBEAT_VARIABLE = "SUPERVISOR_NOTIFY", "SUPERVISOR_HEARTBEAT"
_OURS = ("NOTIFY_SOCKET", "WATCHDOG_PID", "WATCHDOG_USEC", NOTIFY_VARIABLE, HEARTBEAT_VARIABLE)


def without_our_variables(env: Mapping[str, str]) -> dict[str, str]:
    """Return a child's variables. It must not speak to systemd, or to people, in our name."""
    return {name: value for name, value in env.items() if name not in _OURS}


@dataclass(frozen=True)
class Child:
    pid: int
    stdout: IO[bytes]
    stderr: IO[bytes]
    exit_code: asyncio.Future[int]  # negative for a signal


async def open_reader(pipe: IO[bytes]) -> tuple[asyncio.StreamReader, asyncio.BaseTransport]:
    reader = asyncio.StreamReader()
    transport, _ = await asyncio.get_running_loop().connect_read_pipe(
        lambda: asyncio.StreamReaderProtocol(reader), pipe
    )
    return reader, transport


@contextmanager
def _input(given: bytes) -> Iterator[IO[bytes] | int]:
    """Yield a child's stdin. It is a file in memory, so we never wait for the child to read it."""
    if not given:
        yield subprocess.DEVNULL
        return
    with os.fdopen(os.memfd_create("input"), "w+b") as file:
        file.write(given)
        file.seek(0)
        yield file


class Children:
    """While entered, this process adopts its descendants' orphans, as PID 1 does."""

    def __init__(self) -> None:
        self._running: dict[int, tuple[subprocess.Popen[bytes], asyncio.Future[int]]] = {}
        self._turn = asyncio.Lock()

    async def wait_for_turn(self) -> None:
        """Let other tasks run between spawns, as each blocks the loop, for long on a busy host."""
        async with self._turn:
            await asyncio.sleep(0)

    def __enter__(self) -> Self:
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        asyncio.get_running_loop().add_signal_handler(signal.SIGCHLD, self._reap)
        return self

    def __exit__(self, *_: object) -> None:
        self._reap()
        asyncio.get_running_loop().remove_signal_handler(signal.SIGCHLD)
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)

    def spawn(
        self,
        argv: Sequence[str],
        env: Mapping[str, str] | None = None,
        given: bytes = b"",
        descriptors: Sequence[int] = (),
    ) -> Child:
        """Start a child in its own session, away from a terminal's signals. Raises OSError."""
        with _input(given) as stdin:
            process = subprocess.Popen(
                argv,
                env=env,
                stdin=stdin,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                start_new_session=True,
                pass_fds=descriptors,
            )
        assert process.stdout
        assert process.stderr
        exit_code = asyncio.get_running_loop().create_future()
        self._running[process.pid] = process, exit_code
        return Child(process.pid, process.stdout, process.stderr, exit_code)

    async def run(self, argv: Sequence[str], given: bytes = b"") -> tuple[int, bytes, bytes]:
        """Return a short command's exit code, stdout and stderr. Cancelling kills it."""
        await self.wait_for_turn()
        child = self.spawn(argv, given=given)

        async def read(pipe: IO[bytes]) -> bytes:
            reader, transport = await open_reader(pipe)
            with closing(transport):
                try:
                    output = await reader.readexactly(_MOST_OUTPUT)
                except asyncio.IncompleteReadError as end:
                    return end.partial
                self.kill(child)
                return output

        try:
            out, err = await asyncio.gather(read(child.stdout), read(child.stderr))
            return await child.exit_code, out, err
        finally:
            self.kill(child)

    def kill(self, child: Child) -> None:
        """Kill the child and its process group, unless it has ended."""
        if child.pid in self._running:  # not reaped, so the pid is still this child's
            with suppress(PermissionError):  # it has become another user
                os.killpg(child.pid, signal.SIGKILL)

    def _reap(self) -> None:
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] in self._running:
                    process, exit_code = self._running.pop(ended[0])
                    process.returncode = code = os.waitstatus_to_exitcode(ended[1])
                    if not exit_code.done():
                        exit_code.set_result(code)
