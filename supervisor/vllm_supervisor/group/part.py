"""A member's own part of the server. It is started and stopped for the leader, and never judged."""

import asyncio
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from signal import SIGKILL

from vllm_supervisor.group.messages import Answer, Call, Inspect, ReadStacks, Standing, Start
from vllm_supervisor.model import observations as seen
from vllm_supervisor.model.actions import SampleProcesses, StopServer
from vllm_supervisor.model.diagnosis import CoreCause
from vllm_supervisor.model.errors import UsageError
from vllm_supervisor.model.launch import Launch
from vllm_supervisor.model.nodes import NEEDS_HEADLESS
from vllm_supervisor.policy.schema import Policy
from vllm_supervisor.probes.gpus import GpuReader
from vllm_supervisor.probes.stacks import StackReader
from vllm_supervisor.runtimes.base import Runtime, SharedRuntime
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
        if isinstance(started, seen.Left):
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
            case seen.Found(launch, running):
                self.launch = launch
                if not running:
                    self.is_known.set()
                elif not self._attaching or self._attaching.done():
                    self._attaching = asyncio.create_task(self._attach(runtime))
            case seen.Suspended(str()) | seen.Left():  # so the leader knows before its ranks fail
                self._let_go()
            case seen.Deferred(_, obstacle):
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
