"""Follow a log file through rotation and truncation."""

import asyncio
import os
import stat
import threading
import weakref
from collections.abc import AsyncGenerator
from contextlib import suppress
from pathlib import Path

from vllm_supervisor.model.observations import CompanionPrinted
from vllm_supervisor.policy.schema import Probes
from vllm_supervisor.system.waiting import BlockingCalls
from vllm_supervisor.vllm.lines import LineSplitter

MAX_READ = 2**20  # bytes a call


class LogFile:
    def __init__(self, path: Path, *, with_past: bool = False) -> None:
        """With `with_past`, the first read returns the end of what the file already holds."""
        self.problem: str | None = None  # why it cannot be read at present
        self._path, self._with_past = path, with_past
        self._blocking = BlockingCalls()
        self._tail: _Tail | None = None
        self._initial_stat: os.stat_result | None = None
        self._unreported: list[str] = []  # outlives a call that timed out
        # Open it now, so that no later line is skipped as old; in a thread, as the mount may hang.
        self._opener = threading.Thread(target=self._skip_existing, daemon=True)
        self._opener.start()
        self._opener.join(0.5)

    async def read(self, seconds: float) -> tuple[str, ...]:
        """Return the whole lines that were added since the last call."""
        lines: list[str] = []
        try:
            self.problem = await self._blocking.run(self._collect, seconds)
            lines, self._unreported = self._unreported, []
        except TimeoutError:
            self.problem = "its file system does not answer"
        except RuntimeError as error:  # no thread can be started
            self.problem = str(error)
        return tuple(lines)

    def _skip_existing(self) -> None:
        with suppress(OSError, ValueError):
            self._initial_stat = None if self._with_past else self._path.stat()
            self._tail = self._open_if_new()

    def _collect(self) -> str | None:
        """Read new lines into `_unreported`, and return the problem, if there is one."""
        self._opener.join()
        if self._unreported:
            return None
        old, new, problem = self._tail, None, None
        try:
            new = self._open_if_new()
        except (OSError, ValueError) as error:
            problem = _describe(error)
        self._tail = new or old
        share = MAX_READ // 2 if old and new else MAX_READ
        if old and new:
            with suppress(OSError):  # on NFS, a file that was replaced is gone
                self._unreported += old.read(share) + old.finish()
        try:
            if tail := self._tail:
                self._unreported += tail.read(share)
                if problem and tail.is_deleted():  # while we hold it, it takes up space
                    self._unreported += tail.finish()
                    self._tail = None
        except OSError as error:
            problem = _describe(error)
        return problem

    def _open_if_new(self) -> "_Tail | None":
        found = self._path.stat()
        if not stat.S_ISREG(found.st_mode):  # to read a pipe would take lines from its reader
            raise OSError("not a regular file")
        # After a rotation the program writes to the old file until it has opened the new one.
        if self._tail and (os.path.samestat(found, self._tail.identity) or not found.st_size):
            return None
        tail = _Tail(self._path)
        if self._initial_stat and os.path.samestat(self._initial_stat, tail.identity):
            tail.skip_to(self._initial_stat.st_size)
        self._initial_stat = None
        return tail


class _Tail:
    """One open file, under whatever name, and how far it has been read."""

    LANDMARK = 256  # bytes before the offset; if they change, the file was truncated

    def __init__(self, path: Path) -> None:
        self._file = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        weakref.finalize(self, os.close, self._file)
        self.identity = os.fstat(self._file)
        self.skip_to(0)

    def skip_to(self, offset: int) -> None:
        self._offset = offset
        self._landmark = self._before_offset()
        self._in_skipped_line = self._landmark[-1:] not in b"\r\n"
        self._splitter = LineSplitter()

    def read(self, limit: int) -> tuple[str, ...]:
        size = os.fstat(self._file).st_size
        if size < self._offset or self._before_offset() != self._landmark:
            self.skip_to(0)
        if size - self._offset > limit:
            self.skip_to(size - limit)
        chunk = os.pread(self._file, size - self._offset, self._offset)
        self._offset += len(chunk)
        self._landmark = (self._landmark + chunk)[-self.LANDMARK :]
        if self._in_skipped_line:
            _, ended, chunk = chunk.replace(b"\r", b"\n").partition(b"\n")
            self._in_skipped_line = not ended
        return self._splitter.feed(chunk) if chunk else ()

    def finish(self) -> tuple[str, ...]:
        """Return the last line, if it has no newline."""
        return self._splitter.feed(b"")

    def is_deleted(self) -> bool:
        return not os.fstat(self._file).st_nlink

    def _before_offset(self) -> bytes:
        length = min(self._offset, self.LANDMARK)
        return os.pread(self._file, length, self._offset - length)


def _describe(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)


class CompanionLog:
    """Follows the log file of a program that works with the server, such as LMCache."""

    def __init__(self, path: Path) -> None:
        self.name, self._file = str(path), LogFile(path)

    async def follow(self, timing: Probes) -> AsyncGenerator[CompanionPrinted | str | None, None]:
        """Yield new lines and problems, often enough to precede the diagnosis of an exit."""
        while True:
            if lines := await self._file.read(timing.timeout):
                yield CompanionPrinted(self.name, lines)
            yield self._file.problem
            await asyncio.sleep(min(0.25, timing.interval / 4))
