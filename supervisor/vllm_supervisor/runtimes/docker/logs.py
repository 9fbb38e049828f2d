"""Follow a container's log, across broken connections and restarts of the engine."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing, suppress
from http import HTTPStatus

from vllm_supervisor.model.observations import CompanionPrinted, EarlierOutput, Printed
from vllm_supervisor.policy.schema import Probes
from vllm_supervisor.runtimes.docker.client import ApiError, DockerClient, Unreachable
from vllm_supervisor.runtimes.docker.container import (
    SECOND,
    Container,
    format_timestamp,
    parse_timestamp,
)
from vllm_supervisor.vllm.lines import LineSplitter

_STAMP = len("2006-01-02T15:04:05.000000000Z ")
_PIECE = 16 * 1024  # Docker cuts a longer line into messages of this size, all stamped alike
_HEADER = 8
MAX_PAST = 10_000  # lines
_RECONNECT = 0.3  # seconds
_FINAL_READ = 3  # seconds to read the rest of an ended run's log


class LogParser:
    """Turns Docker's timestamped log stream into lines, without repeats after a reconnection.

    Without a TTY, each message comes in a frame that names its stream. With one, it has no frame.
    """

    def __init__(self, begins_at: int) -> None:
        self._begins_at = begins_at
        self._tty, self._buffer = False, b""
        # These are kept per stream, because timestamps are in order only within a stream.
        self._last: dict[int, tuple[bytes, int]] = {}  # the stamp, and how many messages had it
        self._to_skip: dict[int, tuple[bytes, int]] = {}
        self._is_mid_line: dict[int, bool] = {}
        self._splitters: dict[int, LineSplitter] = {}

    def reconnect(self, *, tty: bool) -> int:
        """Prepare for a new connection, and return the time from which to request the log."""
        self._tty, self._buffer, self._to_skip = tty, b"", dict(self._last)
        times = {
            s: parse_timestamp(at.decode(errors="replace")) for s, (at, _) in self._last.items()
        }
        # The other stream may have stamped a message sooner, and written it later.
        latest = max(times.values(), default=0) - SECOND
        unfinished = [times[stream] for stream in times if self._is_mid_line[stream]]
        return max(self._begins_at, min([latest, *unfinished]))

    def feed(self, chunk: bytes) -> list[str]:
        self._buffer += chunk
        messages = self._bare() if self._tty else self._framed()
        return [line for stream, message in messages for line in self._take(stream, message)]

    def finish(self) -> list[str]:
        """Return what the container left without a final newline. Call once it has ended."""
        last = self._take(1, self._buffer) if self._tty and self._buffer else ()
        return [*last, *(line for each in self._splitters.values() for line in each.feed(b""))]

    def _framed(self) -> Iterator[tuple[int, bytes]]:
        buffer, at = self._buffer, 0
        while len(buffer) >= (end := at + _HEADER + int.from_bytes(buffer[at + 4 : at + _HEADER])):
            if buffer[at] in (1, 2):  # stream 3 carries the engine's own errors
                yield buffer[at], buffer[at + _HEADER : end]
            at = end
        self._buffer = buffer[at:]

    def _bare(self) -> Iterator[tuple[int, bytes]]:
        buffer, at = self._buffer, 0
        while True:
            end = buffer.find(b"\n", at, at + _STAMP + _PIECE) + 1 or at + _STAMP + _PIECE
            if end > len(buffer):
                break
            yield 1, buffer[at:end]
            at = end
        self._buffer = buffer[at:]

    def _take(self, stream: int, message: bytes) -> tuple[str, ...]:
        stamp, _, text = message.partition(b" ")
        if stream in self._to_skip:
            known, count = self._to_skip[stream]
            if stamp < known or (stamp == known and count):
                self._to_skip[stream] = known, count - (stamp == known)
                return ()
            del self._to_skip[stream]
        last, count = self._last.get(stream, (b"", 0))
        self._last[stream] = stamp, count + 1 if stamp == last else 1
        self._is_mid_line[stream] = not text.endswith(b"\n")
        return self._splitters.setdefault(stream, LineSplitter()).feed(text) if text else ()


class RunLog:
    """Follows the output of one run of a container."""

    def __init__(
        self,
        engine: DockerClient,
        container: Container,
        listener: Callable[[Printed | EarlierOutput], None],
        warn: Callable[[str], None],
    ) -> None:
        self._engine, self._container = engine, container
        self._listener, self._warn = listener, warn
        self._reader = LogParser(container.log_begins_at)
        self._tail: str | int = "all"  # a number spares the engine a search through a long log
        self._between_connections = asyncio.Event()
        self._follower = asyncio.create_task(self._follow()) if container.is_running else None

    def close(self) -> None:
        if self._follower:
            self._follower.cancel()

    async def finish(self, next_run: Container | None) -> None:
        """Deliver the remaining output of the ended run, and none of the next run's."""
        until = next_run.log_begins_at if next_run else time.time_ns()
        if self._follower:  # a new connection cannot read a container that removes itself
            with suppress(TimeoutError):
                await asyncio.wait_for(self._between_connections.wait(), _FINAL_READ / 3)
        self.close()
        self._tail = MAX_PAST
        with suppress(TimeoutError, Unreachable, ApiError):
            async with asyncio.timeout(_FINAL_READ):
                await self._pass_on(until=format_timestamp(until))
        if lines := self._reader.finish():
            self._listener(Printed(tuple(lines)))

    async def _follow(self) -> None:
        await self._read_earlier_output()
        while True:
            self._between_connections.clear()
            try:
                await self._pass_on(follow=1)
            except (Unreachable, ApiError) as error:
                if isinstance(error, ApiError) and error.status == HTTPStatus.NOT_IMPLEMENTED:
                    return self._between_connections.set()  # its log driver keeps nothing
            self._between_connections.set()
            await asyncio.sleep(_RECONNECT)

    async def _read_earlier_output(self) -> None:
        past: list[str] = []
        whole, now = False, time.time_ns()
        try:
            while not whole and len(past) < MAX_PAST:
                try:
                    whole = await self._read_past(past, now)
                except Unreachable:
                    await asyncio.sleep(_RECONNECT)
        except ApiError as error:
            self._warn(f"cannot read the container's log: {error}")
        except asyncio.CancelledError:  # the run has ended, and these lines may say why
            self._listener(EarlierOutput(tuple(past)))
            raise
        self._listener(EarlierOutput(tuple(past), came_up=not whole))
        if not whole:
            self._reader, self._tail = LogParser(now), MAX_PAST

    async def _read_past(self, past: list[str], until: int) -> bool:
        async with aclosing(self._read(until=format_timestamp(until))) as batches:
            async for lines in batches:
                past += lines
                if len(past) >= MAX_PAST:
                    return False
        return True

    async def _pass_on(self, **query: str | int) -> None:
        async with aclosing(self._read(**query)) as batches:
            async for lines in batches:
                self._listener(Printed(tuple(lines)))

    def _read(self, **query: str | int) -> AsyncGenerator[list[str], None]:
        return _read(self._engine, self._container, self._reader, tail=self._tail, **query)


class CompanionContainer:
    """Follows, from now on, the log of whichever container has a given name."""

    def __init__(self, engine: DockerClient, name: str) -> None:
        self._engine, self.name = engine, name

    async def follow(self, timing: Probes) -> AsyncGenerator[CompanionPrinted | str | None, None]:
        reader = LogParser(time.time_ns())
        while True:
            try:
                container = await self._engine.named(self.name)
                yield None if container else "there is no such container"
                if container:
                    batches = _read(self._engine, container, reader, follow=1, tail=MAX_PAST)
                    async with aclosing(batches):
                        async for lines in batches:
                            yield CompanionPrinted(self.name, tuple(lines))
            except (Unreachable, ApiError) as error:
                yield str(error)
            await asyncio.sleep(timing.interval / 2)


async def _read(
    engine: DockerClient, container: Container, reader: LogParser, **query: str | int
) -> AsyncGenerator[list[str], None]:
    since = format_timestamp(reader.reconnect(tty=container.config["Tty"]))
    query |= {"stdout": 1, "stderr": 1, "timestamps": 1, "since": since}
    async with engine.stream(f"containers/{container.id}/logs", "GET", None, **query) as content:
        async for chunk in content.iter_any():
            if lines := reader.feed(chunk):
                yield lines
