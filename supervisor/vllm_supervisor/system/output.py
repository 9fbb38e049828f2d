"""Write our standard output and error from a thread.

A reader that stalls must freeze neither the supervisor nor, through a full pipe, the server.
"""

import asyncio
import fcntl
import os
import re
import select
import sys
import termios
import threading
import time
from collections import deque

SOFT_LIMIT = 2**20  # bytes held before the server has to wait for a reader that is only slow
HARD_LIMIT = 16 * 2**20  # bytes held for a stalled reader; the rest is dropped and counted
STALLED_AFTER = 1.0  # seconds
_SMALL = 4096  # bytes
_LINGER = 0.01  # seconds after a small write, so that a burst of lines wakes the thread once


class OutputWriter:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._chunks: deque[bytes] = deque()
        self.held = 0
        self._moved_at = time.monotonic()
        self._changed = threading.Condition()
        self._at_line_start = True
        self.dropped = 0
        threading.Thread(target=self._write_forever, daemon=True).start()

    def write(self, chunk: bytes) -> None:
        """Queue the chunk without blocking. It is dropped if too much is queued."""
        if not chunk:
            return
        with self._changed:
            if self.held >= HARD_LIMIT:
                self.dropped += len(chunk)
                return
            if not self.held:
                self._moved_at = time.monotonic()
            self._chunks.append(chunk)
            self.held += len(chunk)
            self._at_line_start = chunk.endswith(b"\n")
            self._changed.notify()

    def write_line(self, text: str) -> None:
        """Write text on a line of its own, even if a progress bar has left one open."""
        line = f"{text}\n" if self._at_line_start else f"\n{text}\n"
        self.write(line.encode(errors="replace"))

    async def drain(self, down_to: int = SOFT_LIMIT, stalled_after: float = STALLED_AFTER) -> None:
        """Wait for the reader, for as long as it keeps reading."""
        while self.held > down_to and time.monotonic() - self._moved_at < stalled_after:  # noqa: ASYNC110
            await asyncio.sleep(0.005)

    def flush(self) -> None:
        """Block until all is written, or for as long as it takes to tell a stalled reader."""
        deadline = time.monotonic() + STALLED_AFTER
        while self.held and time.monotonic() < deadline:
            time.sleep(0.001)

    def _write_forever(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._chunks)
                chunk = self._chunks.popleft()
                while self._chunks and len(chunk) < _SMALL:
                    chunk += self._chunks.popleft()
            self._write_whole(memoryview(chunk))
            with self._changed:
                self.held -= len(chunk)
            if len(chunk) < _SMALL and self.held < _SMALL:
                time.sleep(_LINGER)

    def _write_whole(self, rest: memoryview) -> None:
        while rest:
            try:
                rest = rest[os.write(self._descriptor, rest[: self._room()]) :]
            except BlockingIOError:
                select.select([], [self._descriptor], [])
            except OSError:  # a closed pipe or a full disk; supervision matters more
                self.dropped += len(rest)
                return
            self._moved_at = time.monotonic()

    def _room(self) -> int:
        """Return a pipe's free room. Writing no more than that shows a slow reader's progress."""
        try:
            size = fcntl.fcntl(self._descriptor, fcntl.F_GETPIPE_SZ)
            unread = fcntl.ioctl(self._descriptor, termios.FIONREAD, bytes(4))
        except OSError:
            return HARD_LIMIT
        return max(size - int.from_bytes(unread, sys.byteorder), select.PIPE_BUF)


class LabelledWriter:
    """Writes whole lines, each after a server's name, to a writer that servers share."""

    LONGEST = 2**16  # bytes of a line that are held back; a longer one is broken

    def __init__(self, writer: OutputWriter, name: str) -> None:
        self._writer, self._label, self._partial = writer, f"{name} | ".encode(), b""
        self.drain = writer.drain

    def write(self, chunk: bytes) -> None:
        """Write the chunk's complete lines. An empty chunk ends the stream."""
        *lines, self._partial = re.split(rb"\r?\n|\r(?=.)", self._partial + chunk)
        if self._partial and (not chunk or len(self._partial) > self.LONGEST):
            lines, self._partial = [*lines, self._partial], b""
        self._writer.write(b"".join(self._label + line + b"\n" for line in lines))


Sink = OutputWriter | LabelledWriter


def standard_writers() -> tuple[OutputWriter, OutputWriter]:
    """Return writers for stdout and stderr; the same one twice if both go to the same place."""
    stdout = OutputWriter(1)
    return stdout, stdout if os.path.sameopenfile(1, 2) else OutputWriter(2)


def fill_standard_descriptors() -> None:
    """Open /dev/null on closed standard descriptors, or a socket would get our output."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(descriptor)
