"""A member's side of the link: it dials for ever, and changes nothing when nobody answers.

A member's own part of the server. It is started and stopped for the leader, and never judged.
"""

import asyncio
import os
from collections import deque
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from signal import SIGKILL

from vllm_supervisor.group.protocol import (
    HEARTBEAT,
    SILENCE,
    Answer,
    Broken,
    Call,
    Hello,
    Inspect,
    Link,
    Message,
    News,
    ReadStacks,
    Refusal,
    Standing,
    Start,
)
from vllm_supervisor.model import observations as seen
from vllm_supervisor.model.actions import SampleProcesses, StopServer
from vllm_supervisor.model.diagnosis import CoreCause
from vllm_supervisor.model.launch import NEEDS_HEADLESS, Launch, Membership
from vllm_supervisor.model.observations import LaunchFailed, Printed
from vllm_supervisor.model.states import UsageError
from vllm_supervisor.policy.schema import Policy
from vllm_supervisor.probes.gpus import GpuReader
from vllm_supervisor.probes.stacks import StackReader
from vllm_supervisor.report.events import Log
from vllm_supervisor.runtimes.base import Runtime, SharedRuntime
from vllm_supervisor.system.waiting import wait_for_event
from vllm_supervisor.vllm.command import Command
from vllm_supervisor.vllm.editing import CannotEdit, apply_change
from vllm_supervisor.vllm.secrets import Redactor
from vllm_supervisor.vllm.settings import has_an_api_server

MAX_UNSENT = 4000  # lines; the oldest go


class Part:
    def __init__(
        self,
        node: int,
        runtime: Runtime,
        launch: Launch | None,
        policy: Callable[[], Policy],
        probes: tuple[StackReader, GpuReader],
        tell: Callable[[str, str], None],
    ) -> None:
        """Without a `launch`, the runtime finds it. `tell` takes an event and its reason."""
        self._node, self.runtime, self.launch, self._policy = node, runtime, launch, policy
        (self._stacks, self._gpus), self._tell = probes, tell
        self.unsent: deque[str] = deque(maxlen=MAX_UNSENT)
        self.changed = asyncio.Event()  # the standing, or the unsent lines
        self.is_known = asyncio.Event()  # whether it runs: "no" too early would end the group
        self.pid: int | None = None
        self._standing = Standing()
        self._generation = 0
        self._turn = asyncio.Lock()  # one start or stop at a time
        self._mask: Callable[[str], str] = str  # for secrets that the leader does not know
        self._attaching: asyncio.Task[None] | None = None
        self._own_pids: set[int] = set()

    @property
    def standing(self) -> Standing:
        return replace(self._standing, runs=self._standing.runs or bool(self.unsent))

    async def watch(self) -> None:
        if isinstance(self.runtime, SharedRuntime):
            await self.runtime.watch(partial(self._hear_of_others, self.runtime))
        self.is_known.set()

    async def answer(self, call: Call) -> Answer:
        match call:
            case Start():
                async with self._turn:
                    return await self._start(call)
            case StopServer():
                return await self.stop(call)
            case SampleProcesses():
                return await self.sample()
            case ReadStacks(pids, seconds):
                return await self._stacks.sample(sorted(self._own_pids.intersection(pids)), seconds)
            case Inspect(seconds):
                gpus, host = await asyncio.gather(
                    self._gpus.sample(seconds), self.runtime.host(seconds)
                )
                return seen.Machine(self._node, gpus.gpus, host)

    async def sample(self) -> seen.ProcessesSampled:
        sample = await self.runtime.processes()
        self._own_pids = {process.pid for process in sample.processes}
        masked = (replace(each, command=self._mask(each.command)) for each in sample.processes)
        return replace(sample, processes=tuple(masked))

    async def stop(self, order: StopServer) -> seen.ServerStopped:
        if order.signal == SIGKILL:  # to cut short one that is under way
            await self.runtime.stop(order)
        async with self._turn:
            if self._standing.holds:
                self._tell("stop", "this node's part is being stopped")
            self._let_go()
            stopped = await self.runtime.stop(order)
            self.pid = None
            self._note(holds=False)
            return stopped

    def retire(self) -> None:
        """So that the leader learns of a loss, and not just of silence."""
        self._let_go()
        self._note(obstacle="the supervisor is stopping")

    async def _start(self, order: Start) -> seen.Launched | seen.LaunchFailed:
        if self._standing.obstacle or self.launch is None:
            reason = self._standing.obstacle or "its command is not known yet"
            return seen.LaunchFailed(CoreCause.NODE_LOST.value, reason)
        command = await self._command(self.launch, order)
        if has_an_api_server(command):
            return seen.LaunchFailed(CoreCause.LAUNCH_FAILED.value, NEEDS_HEADLESS)
        for name, change in order.remedies:
            try:
                command = apply_change(command, change)
            except CannotEdit as obstacle:
                reason = f"{name} cannot be applied: {obstacle}"
                return seen.LaunchFailed(CoreCause.LAUNCH_FAILED.value, reason, name)
        self._generation += 1
        names = ", ".join(dict.fromkeys(name for name, _ in order.remedies))
        self._tell("launch", f"with {names}" if names else "as given")
        started = await self.runtime.start(
            command.launch, None, partial(self._hear, self._generation)
        )
        if isinstance(started, seen.StoppedExternally):
            return seen.LaunchFailed(CoreCause.NODE_LOST.value, started.reason)
        if isinstance(started, seen.Launched):
            self._begin(started)
        return started

    async def _command(self, launch: Launch, order: Start) -> Command:
        grammar = self._policy().command_line
        with suppress(UsageError):  # vLLM will report it
            launch = replace(
                launch, config=await self.runtime.read_config(Command(launch, grammar))
            )
        return Command(launch, grammar, order.version)

    def _let_go(self) -> None:
        """What it prints from here, and how it ends, is of no interest."""
        self._generation += 1
        self.unsent.clear()
        self._note(runs=False, code=None)

    def _begin(self, launched: seen.Launched) -> None:
        assert self.launch
        policy = self._policy()
        self._mask = Redactor(Command(self.launch, policy.command_line), policy).known
        self.pid = launched.pid
        self._note(runs=True, holds=True, code=None)

    def _hear(self, generation: int, event: seen.Event) -> None:
        if generation != self._generation:
            return
        if isinstance(event, seen.Printed):
            self.unsent += map(self._mask, event.lines)
            self.changed.set()
        elif isinstance(event, seen.Exited):
            self._tell("exit", f"this node's part has ended with code {event.code}")
            self._note(runs=False, code=event.code, oom_kills=event.oom_kills)

    def _hear_of_others(self, runtime: SharedRuntime, event: seen.Event) -> None:
        match event:
            case seen.Discovered(launch, running):
                self.launch = launch
                if not running:
                    self.is_known.set()
                elif not self._attaching or self._attaching.done():
                    self._attaching = asyncio.create_task(self._attach(runtime))
            case (
                seen.Suspended(str()) | seen.StoppedExternally()
            ):  # so the leader knows before its ranks fail
                self._let_go()
            case seen.Blocked(_, obstacle):
                self._note(obstacle=obstacle)
                if obstacle:
                    self.is_known.set()

    async def _attach(self, runtime: SharedRuntime) -> None:
        self._generation += 1
        self._begin(await runtime.attach(partial(self._hear, self._generation)))
        self._tell("attach", "this node's part was found running")
        self.is_known.set()

    def _note(self, **changes: object) -> None:
        self._standing = replace(self._standing, **changes)  # type: ignore[arg-type]
        self.changed.set()


_REDIAL = 0.5  # seconds
_LINES_AT_ONCE = 200


class LeaderConnection:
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
                await wait_for_event(part.changed, HEARTBEAT)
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
