"""A member's side of the link: it dials for ever, and changes nothing when nobody answers."""

import asyncio
import os
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace

from vllm_supervisor.group.link import HEARTBEAT, SILENCE, Broken, Link
from vllm_supervisor.group.messages import Call, Hello, Message, News, Refusal, Start
from vllm_supervisor.group.part import Part
from vllm_supervisor.model.diagnosis import CoreCause
from vllm_supervisor.model.nodes import Membership
from vllm_supervisor.model.observations import LaunchFailed, Printed
from vllm_supervisor.report.events import Log
from vllm_supervisor.system.waiting import hear

_REDIAL = 0.5  # seconds
_LINES_AT_ONCE = 200


class LeaderLine:
    def __init__(
        self, membership: Membership, part: Part, log: Log, on_news: Callable[[], None]
    ) -> None:
        self._membership, self._part, self._log, self._on_news = membership, part, log, on_news
        self.news: News | None = None  # while in contact
        self.problem: str | None = None  # otherwise, once we have tried
        self._answering: set[asyncio.Task[None]] = set()

    async def keep(self) -> None:
        await self._part.is_known.wait()
        while True:
            try:
                await self._converse()
            except Broken as error:
                if str(error) != self.problem:
                    reason = f"no contact with the leader at {self._membership.leader}: {error}"
                    self._log.warning("group", reason=reason)
                self.news, self.problem = None, str(error)
                self._on_news()
            await asyncio.sleep(_REDIAL)

    async def _converse(self) -> None:
        ours = self._membership
        reader, writer = await _dial(ours)
        with closing(writer):
            link = await Link.over(reader, writer, ours.secret, leads=False)
            link.send(Hello(ours.node, ours.size, ours.leader))
            link.send(self._part.standing)
            speaking = asyncio.create_task(self._speak(link))
            try:
                await self._listen(link)
            finally:
                speaking.cancel()
                writer.transport.abort()  # what a leader that has gone silent has not taken

    async def _listen(self, link: Link) -> None:
        while True:
            message, number = await link.receive()
            if isinstance(message, Refusal):
                raise Broken(message.reason)
            if isinstance(message, News):
                self._take(message)
            elif isinstance(message, Call):
                # Not cancelled with the link: half a stop would leave half a server.
                task = asyncio.create_task(self._answer(link, message, number))
                self._answering.add(task)
                task.add_done_callback(self._answering.discard)

    def _take(self, news: News) -> None:
        before, self.news, self.problem = self.news, news, None
        if before is None:
            self._log.info("group", reason=f"joined the leader at {self._membership.leader}")
        if news != before:
            self._part.changed.set()
            self._on_news()

    async def _answer(self, link: Link, call: Call, number: int) -> None:
        if self.news and isinstance(call, Start):
            self.news = replace(self.news, listening=False)
        try:
            answer: Message = await self._part.answer(call)
        except Exception:
            self._log.exception("internal-error", reason=f"while handling {type(call).__name__}")
            answer = LaunchFailed(CoreCause.LAUNCH_FAILED.value, "see the supervisor's log")
        link.send(self._part.standing)  # first, or the leader would judge by an older one
        link.send(answer, number)

    async def _speak(self, link: Link) -> None:
        part = self._part
        with suppress(Broken):  # which `_listen` finds too
            while True:
                await hear(part.changed, HEARTBEAT)
                while part.unsent and self.news and self.news.listening:
                    count = min(len(part.unsent), _LINES_AT_ONCE)
                    link.send(Printed(tuple(part.unsent.popleft() for _ in range(count))))
                    await link.drain()
                link.send(part.standing)


async def _dial(membership: Membership) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    try:
        async with asyncio.timeout(SILENCE):
            return await asyncio.open_connection(membership.host, membership.port)
    except (OSError, UnicodeError) as error:
        number = getattr(error, "errno", None) or 0
        problem = os.strerror(number) if number > 0 else getattr(error, "strerror", None)
        raise Broken(problem or "it does not answer") from None
