"""The supervisor's end of the connection to a launcher. `program.py` lists the frames."""

import asyncio
import json
import socket
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from pydantic import TypeAdapter

from vllm_supervisor.model import observations as seen
from vllm_supervisor.model.launch import Launch
from vllm_supervisor.model.states import UsageError
from vllm_supervisor.runtimes.base import Listener
from vllm_supervisor.runtimes.launcher import program
from vllm_supervisor.runtimes.launcher.program import frame, take_frames
from vllm_supervisor.system import procfs
from vllm_supervisor.system.output import Sink
from vllm_supervisor.system.waiting import ReplyTimeout
from vllm_supervisor.vllm.lines import LineSplitter

MARKER = "SUPERVISED_LAUNCH"  # not VLLM_*: vLLM objects to such variables that it does not know
ENDED = "the launcher has ended"
OTHER_VERSION = "the launcher is of another version"
_MOST_MISSED = 10_000  # the latest lines, of those that nobody has read; a crash prints fewer
_BATCH = 2**18  # bytes; several of the largest frames, so that a flood needs few confirmations
_STREAMS = (program.STDOUT, program.STDERR)

Identity = tuple[int, int]  # a pid and its start time
Changes = Mapping[str, str | None]  # to variables; None removes one


def changes_between(before: Mapping[str, str], after: Mapping[str, str]) -> dict[str, str | None]:
    return {n: after.get(n) for n in sorted({*before, *after}) if before.get(n) != after.get(n)}


def changed(env: Mapping[str, str], changes: Changes) -> dict[str, str]:
    return {name: value for name, value in {**env, **changes}.items() if value is not None}


@dataclass(frozen=True)
class Given:
    """The user's command, which the launcher keeps for the next supervisor to compare with."""

    launch: Launch
    paths: Mapping[str, str]  # the file that a relative word stands for


@dataclass(frozen=True)
class StartOrder:
    argv: tuple[str, ...] = field(default=(), repr=False)  # by default, the launcher's own
    env: Changes = field(default_factory=dict, repr=False)  # to the launcher's own
    defaults: Mapping[str, str] = field(default_factory=dict)
    plugin: str | None = None  # the folder, if the server is to load it
    given: Given | None = field(default=None, repr=False)

    def encode(self) -> bytes:
        return json.dumps(asdict(self), default=str).encode()  # YAML has dates, and JSON has none


@dataclass(frozen=True)
class Run:
    """The server that the launcher has started for an order."""

    id: str
    order: StartOrder
    stopping: bool  # a supervisor has begun to stop it
    process: Identity | None = None
    code: int | None = None  # once it has ended
    error: str | None = None  # why it could not start

    @property
    def marker(self) -> str:
        return f"{MARKER}={self.order.env.get(MARKER)}"


@dataclass(frozen=True)
class LauncherStatus:
    process: Identity
    argv: tuple[str, ...] = field(repr=False)
    env: Mapping[str, str] = field(repr=False)
    stopping: bool  # it has had a signal to stop
    run: Run | None

    @property
    def server(self) -> Launch | None:
        """The launch of a server that a new supervisor is to adopt. It may have ended."""
        if self.stopping or not self.run or self.run.stopping or not self.run.process:
            return None
        env = changed(self.env, {**self.run.order.env, MARKER: self.env.get(MARKER)})
        return Launch(self.run.order.argv or self.argv, env)

    def path_of(self, path: str) -> Path:
        """Return the path by which we can open a file of the launcher's container."""
        return procfs.path_of(self.process[0], path)


_STATUS_ADAPTER = TypeAdapter(LauncherStatus)


class Output:
    """Takes one run's output: passes its bytes on, and tells the listener of its lines."""

    def __init__(self, listener: Listener, writers: Sequence[Sink], *, is_adopted: bool) -> None:
        self._listener, self._writers = listener, dict(zip(_STREAMS, writers, strict=False))
        self._splitters = {kind: LineSplitter() for kind in _STREAMS}
        self._earlier: list[str] | None = [] if is_adopted else None  # during the replay
        self._missed = 0  # of those lines
        self._confirmed = 0  # by earlier supervisors, which have passed it on
        self._after_gap: set[bytes] = set()  # streams that may be in the middle of a line
        self._has_gap = False
        self.offset = self.lost = 0  # bytes
        self.code: int | None = None  # once the server has ended, and its last output is in
        self.is_closed = False

    def take(self, kind: bytes, flag: bool, number: int, content: bytes) -> None:
        match kind:
            case program.REPLAY:
                self._confirmed = number
            case program.STDOUT | program.STDERR:
                self._skip_to(number)
                self._take_chunk(kind, content, begins_a_line=flag)
            case program.CAUGHT_UP:
                self._skip_to(number)
                self._end_replay()
            case program.CLOSED:
                self.is_closed = True
                for stream in _STREAMS:
                    self._take_chunk(stream, b"", begins_a_line=True)
            case program.ENDED:
                self.code = number

    async def drain(self) -> None:
        for writer in self._writers.values():
            await writer.drain()

    def _skip_to(self, offset: int) -> None:
        if offset > self.offset:
            self.lost += max(offset - max(self.offset, self._confirmed), 0)
            self.offset, self._has_gap, self._after_gap = offset, True, set(_STREAMS)
            self._splitters = {kind: LineSplitter() for kind in _STREAMS}

    def _take_chunk(self, kind: bytes, chunk: bytes, *, begins_a_line: bool) -> None:
        is_new = self.offset >= self._confirmed
        self.offset += len(chunk)
        if is_new and kind in self._writers:
            self._writers[kind].write(chunk)
        lines = self._splitters[kind].feed(chunk)
        if kind in self._after_gap and begins_a_line:
            self._after_gap.remove(kind)
        elif kind in self._after_gap and lines:  # without its header, a prompt would pass for vLLM
            self._after_gap.remove(kind)
            lines = lines[1:]
        if self._earlier is not None:
            self._earlier += lines
            self._missed += len(lines) * is_new
        elif lines:
            self._listener(seen.Printed(lines))

    def _end_replay(self) -> None:
        if (lines := self._earlier) is None:
            return
        self._earlier, missed = None, min(self._missed, _MOST_MISSED)
        is_cut = missed < self._missed
        if is_cut:  # all but the start, in which the ranks are named
            del lines[max(len(lines) - self._missed, _MOST_MISSED) : -missed]
        has_gap = self._has_gap or is_cut
        self._listener(seen.EarlierOutput(tuple(lines), missed=missed, has_gap=has_gap))


class Link:
    """An open connection. `on_change` is called after all that the launcher sends but output."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self._status: LauncherStatus | None = None
        self._output: Output | None = None
        self._coming: list[Output] = []  # each takes over when its replay begins
        self._problem, self._changed = ENDED, asyncio.Event()
        self._told_of_stop: tuple[str, bool] | None = None
        self.is_open = True
        self.on_change: Callable[[], None] = lambda: None
        self._reading = asyncio.create_task(self._read())

    @classmethod
    async def over(cls, connection: socket.socket, seconds: float) -> Self:
        """Wait for the launcher's first status. Raises UsageError."""
        link = cls(*await asyncio.open_unix_connection(sock=connection, limit=_BATCH))
        try:
            await link.until(lambda: link._status, seconds)
        except BaseException:
            link.close()
            raise
        return link

    @property
    def status(self) -> LauncherStatus:
        """The latest, which stays when the launcher has gone."""
        assert self._status
        return self._status

    async def until(self, condition: Callable[[], object], seconds: float) -> None:
        """Raises UsageError if the launcher ends first, or takes longer."""
        try:
            async with ReplyTimeout(seconds):
                while not condition():
                    if not self.is_open:
                        raise UsageError(self._problem)
                    self._changed.clear()
                    await self._changed.wait()
        except TimeoutError:
            raise UsageError("the launcher does not answer") from None

    async def start(self, order: StartOrder, seconds: float) -> Run | None:
        """Return the run, or None if the launcher has been told to stop. Raises UsageError."""

        def has_answered() -> bool:
            run = self.status.run
            return self.status.stopping or bool(run and run.order.env == order.env)

        # It takes no order until it has seen the last server end.
        await self.until(lambda: not self.status.run or self.status.run.code is not None, seconds)
        self._send(frame(program.START, order.encode()))
        await self.until(has_answered, seconds)
        return None if self.status.stopping else self.status.run

    def follow(self, output: Output) -> None:
        self._coming.append(output)
        self._send(frame(program.FOLLOW))

    def expect_stop(self, is_expected: bool) -> None:
        """Have the launcher finish the stop if we are killed, and offer the server to nobody."""
        if (run := self.status.run) and self._told_of_stop != (run.id, is_expected):
            self._told_of_stop = run.id, is_expected
            self._send(frame(program.STOPPING, flag=is_expected))

    def close(self) -> None:
        self.is_open, self.on_change = False, lambda: None
        self._changed.set()
        self._reading.cancel()
        self._writer.close()

    def _send(self, content: bytes) -> None:
        if not self._writer.is_closing():
            self._writer.write(content)

    async def _read(self) -> None:
        received = bytearray()
        try:
            with suppress(ConnectionError):
                while chunk := await self._reader.read(_BATCH):
                    received += chunk
                    for each in take_frames(received):
                        self._take(*each)
                    if self._output:
                        self._send(frame(program.CONFIRM, number=self._output.offset))
                        await self._output.drain()
        except UsageError as error:
            self._problem = str(error)
        finally:
            self.is_open = False
            self._writer.close()
            self._changed.set()
            self.on_change()

    def _take(self, kind: bytes, flag: bool, number: int, content: bytes) -> None:
        if kind == program.STATUS:
            before, self._status = self._status, _status_in(content)
            if before and before.run and self._status.run and before.run.id != self._status.run.id:
                self._output = None  # or its offset would confirm the new run's output
        elif kind == program.REPLAY and self._coming:
            self._output = self._coming.pop(0)
        if self._output:
            self._output.take(kind, flag, number, content)
        if kind not in _STREAMS:
            self._changed.set()
            self.on_change()


def _status_in(content: bytes) -> LauncherStatus:
    with suppress(ValueError, LookupError, TypeError):
        document: dict[str, Any] = json.loads(content)
        if document["format"] == program.FORMAT:
            return _STATUS_ADAPTER.validate_python(document)
    raise UsageError(OTHER_VERSION)
