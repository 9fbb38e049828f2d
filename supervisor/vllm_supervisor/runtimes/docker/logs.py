"""Follow a container's log, across broken connections and restarts of the engine."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress
from http import HTTPStatus

from vllm_supervisor.model.observations import CompanionPrinted, Printed, Recalled
from vllm_supervisor.policy.schema import Probes
from vllm_supervisor.runtimes.docker.container import Container, as_query
from vllm_supervisor.runtimes.docker.engine import Engine, Refused, Unreachable
from vllm_supervisor.runtimes.docker.log_format import LogReader

MAX_PAST = 10_000  # lines
_RECONNECT = 0.3  # seconds
_LAST_WORDS = 3  # seconds


class RunLog:
    """The output of one run."""

    def __init__(
        self,
        engine: Engine,
        container: Container,
        listener: Callable[[Printed | Recalled], None],
        warn: Callable[[str], None],
    ) -> None:
        self._engine, self._container = engine, container
        self._listener, self._warn = listener, warn
        self._reader = LogReader(container.log_begins_at)
        self._tail: str | int = "all"  # a number spares the engine a search through a long log
        self._between_connections = asyncio.Event()
        self._follower = asyncio.create_task(self._follow()) if container.is_running else None

    def close(self) -> None:
        if self._follower:
            self._follower.cancel()

    async def finish(self, next_run: Container | None) -> None:
        """The run has ended. Hear all that it said, and nothing of the next."""
        until = next_run.log_begins_at if next_run else time.time_ns()
        if self._follower:  # a container that removes itself can be read by no new connection
            with suppress(TimeoutError):
                await asyncio.wait_for(self._between_connections.wait(), _LAST_WORDS / 3)
        self.close()
        self._tail = MAX_PAST
        with suppress(TimeoutError, Unreachable, Refused):
            async with asyncio.timeout(_LAST_WORDS):
                await self._pass_on(until=as_query(until))
        if lines := self._reader.finish():
            self._listener(Printed(tuple(lines)))

    async def _follow(self) -> None:
        await self._recall()
        while True:
            self._between_connections.clear()
            try:
                await self._pass_on(follow=1)
            except (Unreachable, Refused) as error:
                if isinstance(error, Refused) and error.status == HTTPStatus.NOT_IMPLEMENTED:
                    return self._between_connections.set()  # its log driver keeps nothing
            self._between_connections.set()
            await asyncio.sleep(_RECONNECT)

    async def _recall(self) -> None:
        past: list[str] = []
        whole, now = False, time.time_ns()
        try:
            while not whole and len(past) < MAX_PAST:
                try:
                    whole = await self._read_past(past, now)
                except Unreachable:
                    await asyncio.sleep(_RECONNECT)
        except Refused as error:
            self._warn(f"cannot read the container's log: {error}")
        except asyncio.CancelledError:  # the run has ended, and these lines may say why
            self._listener(Recalled(tuple(past)))
            raise
        self._listener(Recalled(tuple(past), came_up=not whole))
        if not whole:
            self._reader, self._tail = LogReader(now), MAX_PAST

    async def _read_past(self, past: list[str], until: int) -> bool:
        async with aclosing(self._read(until=as_query(until))) as batches:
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
    """The log of whichever container bears a name, from now on."""

    def __init__(self, engine: Engine, name: str) -> None:
        self._engine, self.name = engine, name

    async def follow(self, timing: Probes) -> AsyncGenerator[CompanionPrinted | str | None, None]:
        reader = LogReader(time.time_ns())
        while True:
            try:
                container = await self._engine.named(self.name)
                yield None if container else "there is no such container"
                if container:
                    batches = _read(self._engine, container, reader, follow=1, tail=MAX_PAST)
                    async with aclosing(batches):
                        async for lines in batches:
                            yield CompanionPrinted(self.name, tuple(lines))
            except (Unreachable, Refused) as error:
                yield str(error)
            await asyncio.sleep(timing.interval / 2)


async def _read(
    engine: Engine, container: Container, reader: LogReader, **query: str | int
) -> AsyncGenerator[list[str], None]:
    since = as_query(reader.reconnect(tty=container.config["Tty"]))
    query |= {"stdout": 1, "stderr": 1, "timestamps": 1, "since": since}
    async with engine.stream(f"containers/{container.id}/logs", "GET", None, **query) as content:
        async for chunk in content.iter_any():
            if lines := reader.feed(chunk):
                yield lines
