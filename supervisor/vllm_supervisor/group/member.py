"""A member's side of a group: run its part of the server as the leader orders.

A member never judges the server. It redials the leader for ever, and changes nothing meanwhile.
"""

import asyncio
import os
from collections import deque
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from signal import SIGKILL
from typing import Any

from vllm_supervisor.group.protocol import (
    HEARTBEAT,
    SILENCE_LIMIT,
    Answer,
    Call,
    Hello,
    Inspect,
    Link,
    LinkBroken,
    Message,
    News,
    PartStatus,
    ReadStacks,
    Refusal,
    Start,
)
from vllm_supervisor.model import observations as seen
from vllm_supervisor.model.actions import SampleProcesses, StopServer
from vllm_supervisor.model.diagnosis import CoreCause
from vllm_supervisor.model.launch import NEEDS_HEADLESS, Launch, Membership
from vllm_supervisor.model.observations import LaunchFailed, Printed
from vllm_supervisor.policy.schema import Policy
from vllm_supervisor.probes.host import GpuReader
from vllm_supervisor.probes.stacks import StackReader
from vllm_supervisor.report.events import Log
from vllm_supervisor.runtimes.base import Listener, Runtime, SharedRuntime
from vllm_supervisor.system.waiting import wait_for_event
from vllm_supervisor.vllm.command import CannotEdit, Command, apply_change
from vllm_supervisor.vllm.secrets import Redactor
from vllm_supervisor.vllm.settings import has_an_api_server

MAX_UNSENT = 4000  # lines; beyond this the oldest are dropped
_REDIAL = 0.5  # seconds
_LINES_AT_ONCE = 200


class Part:
    """This node's part of the server."""

    def __init__(
        self,
        node: int,
        runtime: Runtime,
        launch: Launch | None,
        policy: Callable[[], Policy],
        probes: tuple[StackReader, GpuReader],
        tell: Callable[[str, str], None],
    ) -> None:
        """Without a `launch`, the runtime finds it. `tell` logs an event and its reason."""
        self._node, self.runtime, self.launch, self._policy = node, runtime, launch, policy
        (self._stacks, self._gpus), self._tell = probes, tell
        self.unsent: deque[str] = deque(maxlen=MAX_UNSENT)
        self.changed = asyncio.Event()  # the status, or the unsent lines
        # Set once we know whether the part runs. Saying "no" too early would end the whole group.
        self.is_known = asyncio.Event()
        self.pid: int | None = None
        self._status = PartStatus()
        self._generation = 0
        self._lock = asyncio.Lock()  # one start or stop at a time
        self._mask: Callable[[str], str] = str  # for secrets that the leader does not know
        self._attaching: asyncio.Task[None] | None = None
        self._own_pids: set[int] = set()

    @property
    def standing(self) -> PartStatus:
        return replace(self._status, runs=self._status.runs or bool(self.unsent))

    @property
    def is_busy(self) -> bool:
        return self._lock.locked()

    async def watch(self) -> None:
        if isinstance(self.runtime, SharedRuntime):
            await self.runtime.watch(partial(self._on_external_event, self.runtime))
        elif found := self.runtime.left_running():
            await self._attach(self.runtime, found.exactly or found.running)
            if found.is_outdated:  # only the leader can drain the server
                self._tell("reload", "the changed command applies from the next restart")
        self.is_known.set()

    async def answer(self, call: Call) -> Answer:
        match call:
            case Start():
                async with self._lock:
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
        if order.signal == SIGKILL:  # to cut short a stop that is under way
            await self.runtime.stop(order)
        async with self._lock:
            if self._status.holds:
                self._tell("stop", "this node's part is being stopped")
            self._detach()
            stopped = await self.runtime.stop(order)
            self.pid = None
            self._update_status(holds=False)
            return stopped

    def retire(self) -> None:
        """Tell the leader that we are stopping, so that it need not guess from our silence."""
        self._detach()
        self._update_status(obstacle="the supervisor is stopping")

    async def _start(self, order: Start) -> seen.Launched | LaunchFailed:
        if self._status.obstacle or self.launch is None:
            reason = self._status.obstacle or "its command is not known yet"
            return LaunchFailed(CoreCause.NODE_LOST.value, reason)
        grammar = self._policy().command_line
        launch = await self.runtime.with_config(self.launch, grammar)
        command = Command(launch, grammar, order.version)
        if has_an_api_server(command):
            return LaunchFailed(CoreCause.LAUNCH_FAILED.value, NEEDS_HEADLESS)
        for name, change in order.remedies:
            try:
                command = apply_change(command, change)
            except CannotEdit as obstacle:
                reason = f"{name} cannot be applied: {obstacle}"
                return LaunchFailed(CoreCause.LAUNCH_FAILED.value, reason, name)
        names = ", ".join(dict.fromkeys(name for name, _ in order.remedies))
        self._tell("launch", f"with {names}" if names else "as given")
        started = await self.runtime.start(command.launch, None, self._new_listener())
        if isinstance(started, seen.StoppedExternally):
            return LaunchFailed(CoreCause.NODE_LOST.value, started.reason)
        if isinstance(started, seen.Launched):
            self._begin(started)
        return started

    def _detach(self) -> None:
        """Ignore the part's output and exit from now on."""
        self._generation += 1
        self.unsent.clear()
        self._update_status(runs=False, code=None)

    def _begin(self, launched: seen.Launched, running: Launch | None = None) -> None:
        assert self.launch
        policy = self._policy()
        self._mask = Redactor(Command(running or self.launch, policy.command_line), policy).known
        self.pid = launched.pid
        self._update_status(runs=True, holds=True, code=None)

    def _new_listener(self) -> Listener:
        """Return a listener for a new run, and ignore earlier runs from now on."""
        self._generation += 1
        return partial(self._on_event, self._generation)

    def _on_event(self, generation: int, event: seen.Event) -> None:
        if generation != self._generation:
            return
        if isinstance(event, seen.EarlierOutput):
            event = seen.Printed(event.lines[len(event.lines) - event.missed :])
        if isinstance(event, seen.Printed):
            self.unsent += map(self._mask, event.lines)
            self.changed.set()
        elif isinstance(event, seen.Vanished):
            self._tell("exit", f"this node's part is lost: {event.reason}")
            self._update_status(runs=False)
        elif isinstance(event, seen.Exited):
            self._tell("exit", f"this node's part has ended with code {event.code}")
            self._update_status(runs=False, code=event.code, oom_kills=event.oom_kills)

    def _on_external_event(self, runtime: SharedRuntime, event: seen.Event) -> None:
        match event:
            case seen.Discovered(launch, running):
                self.launch = launch
                if not running:
                    self.is_known.set()
                elif not self._attaching or self._attaching.done():
                    self._attaching = asyncio.create_task(self._attach(runtime))
            case seen.Suspended(str()) | seen.StoppedExternally():
                self._detach()  # so that the leader knows before its own ranks fail
            case seen.Blocked(_, obstacle):
                self._update_status(obstacle=obstacle)
                if obstacle:
                    self.is_known.set()

    async def _attach(self, runtime: Runtime, running: Launch | None = None) -> None:
        self._begin(await runtime.attach(self._new_listener()), running)
        self._tell("attach", "this node's part was found running")
        self.is_known.set()

    def _update_status(self, **changes: Any) -> None:
        self._status = replace(self._status, **changes)
        self.changed.set()


class LeaderConnection:
    """Keeps a connection to the leader, answers its calls, and sends our status and output."""

    def __init__(
        self, membership: Membership, part: Part, log: Log, on_news: Callable[[], None]
    ) -> None:
        self._membership, self._part, self._log, self._on_news = membership, part, log, on_news
        self.news: News | None = None  # while in contact
        self.problem: str | None = None  # why we are not in contact, once we have tried
        self._answering: set[asyncio.Task[None]] = set()

    async def keep(self) -> None:
        await self._part.is_known.wait()
        while True:
            try:
                await self._connect_and_serve()
            except LinkBroken as error:
                if str(error) != self.problem:
                    reason = f"no contact with the leader at {self._membership.leader}: {error}"
                    self._log.warning("group", reason=reason)
                self.news, self.problem = None, str(error)
                self._on_news()
            await asyncio.sleep(_REDIAL)

    async def _connect_and_serve(self) -> None:
        ours = self._membership
        reader, writer = await _dial(ours)
        with closing(writer):
            link = await Link.over(reader, writer, ours.secret, leads=False)
            link.send(Hello(ours.node, ours.size, ours.leader))
            link.send(self._part.standing)
            sending = asyncio.create_task(self._send_updates(link))
            try:
                await self._listen(link)
            finally:
                sending.cancel()
                writer.transport.abort()  # drop what a silent leader has not read

    async def _listen(self, link: Link) -> None:
        while True:
            message, number = await link.receive()
            if isinstance(message, Refusal):
                raise LinkBroken(message.reason)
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
        link.send(self._part.standing)  # first, or the leader would judge by an older status
        link.send(answer, number)

    async def _send_updates(self, link: Link) -> None:
        part = self._part
        with suppress(LinkBroken):  # which `_listen` finds too
            while True:
                await wait_for_event(part.changed, HEARTBEAT)
                while part.unsent and self.news and self.news.listening:
                    count = min(len(part.unsent), _LINES_AT_ONCE)
                    link.send(Printed(tuple(part.unsent.popleft() for _ in range(count))))
                    await link.drain()
                link.send(part.standing)


async def _dial(membership: Membership) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    try:
        async with asyncio.timeout(SILENCE_LIMIT):
            return await asyncio.open_connection(membership.host, membership.port)
    except (OSError, UnicodeError) as error:
        number = getattr(error, "errno", None) or 0
        problem = os.strerror(number) if number > 0 else getattr(error, "strerror", None)
        raise LinkBroken(problem or "it does not answer") from None
