"""Drives one target: carries out the core's actions, and feeds their results back to it."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol, assert_never

from vllm_supervisor.control.launches import Reloaded
from vllm_supervisor.control.machine import Event, step
from vllm_supervisor.control.phases import Busy, Draining, RunningHooks
from vllm_supervisor.control.status import status_of
from vllm_supervisor.control.target import Target
from vllm_supervisor.daemon.connection import Connection
from vllm_supervisor.daemon.hooks import Hooks
from vllm_supervisor.daemon.notifier import Notifier
from vllm_supervisor.daemon.settings import TargetSpec, stated_endpoint
from vllm_supervisor.group.runtime import GroupRuntime
from vllm_supervisor.model import actions as do
from vllm_supervisor.model import observations as seen
from vllm_supervisor.model.history import History
from vllm_supervisor.model.observations import CompanionPrinted
from vllm_supervisor.model.states import Ending, State
from vllm_supervisor.model.status import TargetStatus
from vllm_supervisor.policy.schema import Probes
from vllm_supervisor.probes.host import GpuReader
from vllm_supervisor.probes.stacks import StackReader
from vllm_supervisor.probes.vllm_dumps import VllmDumps
from vllm_supervisor.report.events import Log
from vllm_supervisor.runtimes.base import Runtime, SharedRuntime
from vllm_supervisor.runtimes.tree import RayWorkers
from vllm_supervisor.store.store import Store
from vllm_supervisor.system.waiting import shared_timer
from vllm_supervisor.vllm.command import Command
from vllm_supervisor.vllm.secrets import Redactor

Work = Coroutine[None, None, seen.Event]
_TICK = seen.Tick()
_SLACK = 1e-4  # seconds; a timer may fire a hair early, which must not repeat its tick


class Companion(Protocol):
    """The log of a program that works with the server."""

    name: str

    def follow(self, timing: Probes) -> AsyncGenerator[CompanionPrinted | str | None, None]:
        """Yields its lines, and now and then why it cannot be read, or None if it can."""


class CompanionReaders:
    def __init__(self, listener: Callable[[CompanionPrinted], None], log: Log) -> None:
        self._listener, self._log = listener, log
        self._tasks: dict[str, asyncio.Task[None]] = {}

    def follow(self, companions: Sequence[Companion], timing: Probes) -> None:
        """Follow these and no others. One that is followed already keeps its place in its log."""
        wanted = {companion.name: companion for companion in companions}
        for name in self._tasks.keys() - wanted.keys():
            self._tasks.pop(name).cancel()
        for name in wanted.keys() - self._tasks.keys():
            self._tasks[name] = asyncio.create_task(self._follow(wanted[name], timing))

    async def _follow(self, companion: Companion, timing: Probes) -> None:
        problem = None
        async with aclosing(companion.follow(timing)) as news:
            async for item in news:
                if isinstance(item, CompanionPrinted):
                    self._listener(item)
                elif item != problem:
                    problem = item
                    reason = f"unavailable: {problem}" if problem else "working again"
                    self._log.warning("probe", reason=reason, probe="companion", log=companion.name)


@dataclass(frozen=True)
class Tools:
    stacks: StackReader
    gpus: GpuReader
    store: Store
    hooks: Hooks
    notifier: Notifier
    log: Log
    clock: Callable[[], float]


class BaseDriver:
    """What the driver of a target shares with the follower on a member of a group."""

    def __init__(self, target: Target, runtime: Runtime, tools: Tools) -> None:
        self.target, self.runtime, self._tools = target, runtime, tools
        self._log = tools.log.bind(target=target.name)
        self.ticked_at = tools.clock()

    @property
    def state(self) -> State:
        return self.target.published.state

    @property
    def has_come_up(self) -> bool:
        """Whether it serves, or listens where we will never be able to tell."""
        server = self.target.server
        return self.state is State.SERVING or bool(server and server.unreachable)

    @property
    def is_busy(self) -> bool:
        """Whether something is under way that another supervisor could not carry on with."""
        return isinstance(self.target.phase, Busy | Draining | RunningHooks)

    async def _persist(self, job: Callable[[], Awaitable[None]], doing: str) -> None:
        """Run the job again until it returns: a fault of ours must not end supervision."""
        while True:
            try:
                return await job()
            except Exception:
                self._log.exception("internal-error", reason=f"while {doing}")
                await asyncio.sleep(self.target.policy.probes.timeout)


class Driver(BaseDriver):
    def __init__(
        self,
        target: Target,
        runtime: Runtime,
        tools: Tools,
        url: str | None,
        companions: Sequence[Companion],
        api_key: str | None = None,
    ) -> None:
        """`api_key` overrules the launch's."""
        super().__init__(target, runtime, tools)
        self._url, self._api_key = url, api_key
        self._shared = runtime if isinstance(runtime, SharedRuntime) else None
        self._group = runtime if isinstance(runtime, GroupRuntime) else None
        self._on_change: Callable[[], None] = lambda: None
        self._tasks: set[asyncio.Task[None]] = set()
        self._launching: set[asyncio.Task[None]] = set()
        self._probes: set[asyncio.Task[None]] = set()
        self._companions = CompanionReaders(self.feed, self._log)
        self._ray_workers, self._dumps = RayWorkers(), VllmDumps()
        self._http: Connection | None = None
        self._is_running = False
        self._ending: asyncio.Future[Ending] = asyncio.get_running_loop().create_future()
        self._companions.follow(companions, target.policy.probes)
        self._tools.hooks.warn_of_missing(target)
        if found := runtime.left_running():  # at once, or a stop could pass it by
            self.feed(found)

    async def run(self, on_change: Callable[[], None]) -> Ending:
        """Until the core is finished with the target."""
        self._on_change = on_change
        if self._shared:
            watching = self._persist(partial(self._shared.watch, self.feed), "watching the server")
            self._tasks.add(asyncio.create_task(watching))
        try:
            self._is_running = True
            self._tick()
            return await self._ending
        finally:
            self._is_running = False
            self._companions.follow((), self.target.policy.probes)
            for task in (*self._tasks, *self._launching):
                task.cancel()
            await self._disconnect()

    def _tick(self, _: object = None) -> None:
        """On a grid that all targets share, as waking up costs more than a tick."""
        if not self._is_running:
            return
        loop, period = asyncio.get_running_loop(), self.target.policy.probes.tick
        due_at = (loop.time() // period + 1) * period + _SLACK
        shared_timer(loop, due_at).add_done_callback(self._tick)
        if not self._may_skip_tick():
            self.feed(_TICK)

    def _may_skip_tick(self) -> bool:
        """The core would only record it. Too many skipped would look as if we had been away."""
        instance, now = self.target.instance, self._tools.clock()
        is_quiet = instance is not None and now < instance.quiet_until
        return is_quiet and now - self.ticked_at < self.target.policy.probes.longest_gap / 5

    def reconfigure(self, spec: TargetSpec, companions: Sequence[Companion]) -> None:
        self._url = spec.url
        self.feed(Reloaded(spec.policy, spec.launch, has_url=spec.url is not None))
        self._companions.follow(companions, spec.policy.probes)
        self._tools.hooks.warn_of_missing(self.target)

    def status(self) -> TargetStatus:
        status = status_of(self.target, self._tools.clock())
        return replace(status, nodes=self._group.members.statuses()) if self._group else status

    def feed(self, event: Event, generation: int | None = None) -> None:
        """Pass an observation to the core. A fault of ours must not take a healthy server down."""
        generation = self.target.generation if generation is None else generation
        state, actions = self.state, []
        try:
            actions = step(self.target, seen.Observation(self._tools.clock(), generation, event))
            if isinstance(event, seen.Tick):
                self.ticked_at = self._tools.clock()
        except Exception:
            self._log.exception("internal-error", reason=f"while handling {type(event).__name__}")
        if actions and (is_expected := self.target.expects_stop) is not None:
            self.runtime.expect_stop(is_expected)
        for action in actions:
            try:
                self._carry_out(action)
            except Exception:
                self._report_failure(action, self.target.generation)
        if self.state is not state:
            self._on_change()

    def _report_failure(self, action: do.Action, generation: int) -> None:
        """Call it while handling the exception. The core may be waiting for an answer."""
        self._log.exception("internal-error", reason=f"while doing {type(action).__name__}")
        if answer := do.answer_if_it_raises(action):
            asyncio.get_running_loop().call_soon(self.feed, answer, generation)

    def _carry_out(self, action: do.Action) -> None:
        store, hooks = self._tools.store, self._tools.hooks
        match action:
            case do.Announce(event, reason, level, details):
                getattr(self._log, level)(event, reason=reason, **details)
            case do.SaveHistory(history):
                self._save(history)
            case do.SaveIncident(incident):
                store.save_incident(incident)
            case do.SaveRecording(incident, recording, scrub):
                store.save_recording(incident, recording, scrub)
            case do.StartServer() | do.AttachServer():
                self._begin(action, self._start(action), self._launching)
            case do.StopServer():
                for launch in self._launching:  # one that is overdue must not finish later
                    launch.cancel()
                self._begin(action, self._stop(action), self._tasks)
            case do.RestoreOriginal():
                assert self._shared
                self._begin(action, self._shared.restore(), self._tasks)
            case do.GatherEvidence(pids):
                self._begin(action, self._gather(pids), self._tasks)
            case do.Notify():
                self._tools.notifier.notify(self.target.name, action)
            case do.RunHooks():
                hooks.start(self.target, action)
            case do.PrepareRelaunch():
                self._begin(action, hooks.prepare(self.target, action), self._tasks)
            case do.Finish(ending):
                if not self._ending.done():
                    self._ending.set_result(ending)
            case _:
                self._begin(action, self._probe(action), self._probes)

    def _save(self, history: History) -> None:
        """An observer must not change a real run's history, but for what people have been told."""
        target, store = self.target, self._tools.store
        can_notify = bool(self._tools.notifier.settings.notify)
        if not can_notify:  # nobody has been told, so a later run with a URL must tell them
            history = replace(history, notified=None)
        if not target.observing:
            redact = Redactor(target.remedied, target.policy)
            store.save_history(target.name, history.without_secrets(redact))
        elif can_notify:
            stored = store.histories.get(target.name, History())
            if stored.notified != history.notified:
                store.save_history(target.name, replace(stored, notified=history.notified))

    def _probe(self, action: do.ProbeAction) -> Work:
        assert self._http
        timeout = self.target.policy.probes.timeout
        match action:
            case do.SampleProcesses(ray_workers):
                return self._sample_processes(ray_workers)
            case do.SampleStacks(pids):
                return self._sample_stacks_in_turn(pids, timeout)
            case do.SampleGpus():
                return self._tools.gpus.sample(timeout)
            case do.Scrape(is_optional):
                return self._http.scrape(is_optional=is_optional)
            case do.CheckPaused():
                return self._http.check_paused()
            case do.SendCanary():
                return self._http.send_canary(action)
            case _:
                assert_never(action)

    def _begin(self, action: do.Action, work: Work, tasks: set[asyncio.Task[None]]) -> None:
        """Do the work in the background, and feed its result to the core."""
        generation = self.target.generation

        async def finish() -> None:
            try:
                self.feed(await work, generation)
            except Exception:
                self._report_failure(action, generation)

        def forget(task: asyncio.Task[None]) -> None:
            tasks.discard(task)
            work.close()  # in case it was cancelled before it began

        task = asyncio.create_task(finish())
        tasks.add(task)
        task.add_done_callback(forget)

    async def _start(self, order: do.StartServer | do.AttachServer) -> seen.Event:
        target, runtime = self.target, self.runtime
        command = Command(order.launch, target.policy.command_line)
        await self._disconnect()
        # Wait for the disk, or our death could take back a remedy or the budget's count.
        await self._tools.store.settle()
        self._ray_workers = RayWorkers()
        listener = partial(self.feed, generation=target.generation)
        started: seen.Event
        if isinstance(order, do.AttachServer):
            started = await runtime.attach(listener)
        else:
            started = await runtime.start(order.launch, stated_endpoint(command), listener)
        if isinstance(started, seen.Launched):
            self._http = Connection(target, command, runtime, listener, self._url, self._api_key)
        return started

    async def _sample_processes(self, ray_workers: Sequence[int]) -> seen.ProcessesSampled:
        own = await self.runtime.processes()
        if self._http:
            await self._http.search(own.processes)
        return await self._ray_workers.added_to(own, ray_workers, self.target.policy)

    async def _sample_stacks_in_turn(self, pids: Sequence[int], seconds: float) -> seen.Event:
        async with self._tools.stacks.turn(seconds):
            return await self._sample_stacks(pids, seconds)

    async def _sample_stacks(self, pids: Sequence[int], seconds: float) -> seen.StacksSampled:
        """The core knows a container's processes by their own pids, and py-spy by the host's."""
        if self._group:
            return await self._group.probes.stacks(pids, seconds)
        on_host = self.target.server.host_pids if self.target.server else {}
        inner = {on_host.get(pid, pid): pid for pid in pids}
        unpaused = self._ray_workers.pids
        sample = await self._tools.stacks.sample(list(inner), seconds, unpaused=unpaused)
        return seen.StacksSampled(
            {inner[pid]: threads for pid, threads in sample.stacks.items()},
            {inner[pid]: problem for pid, problem in sample.problems.items()},
        )

    async def _gather(self, pids: tuple[int, ...]) -> seen.Event:
        seconds = self.target.policy.stop.evidence_timeout
        dumps, stacks, gpus, tree, host, others = await asyncio.gather(
            self._dumps.of_this_stall(self.target.server, self._tools.clock(), seconds),
            self._sample_stacks(pids, seconds),
            self._tools.gpus.sample(seconds),
            self._sample_processes(()),
            self.runtime.host(seconds),
            self._other_machines(seconds),
        )
        processes = None if tree.problem else tree.processes
        return seen.EvidenceGathered({**dumps, **stacks.stacks}, gpus.gpus, processes, host, others)

    async def _other_machines(self, seconds: float) -> tuple[seen.Machine, ...]:
        return await self._group.probes.machines(seconds) if self._group else ()

    async def _stop(self, order: do.StopServer) -> seen.Event:
        await self._disconnect()  # vLLM waits for open connections before it exits
        stopped = await self.runtime.stop(order)
        coming = self.target.next_launch or self.target.launch
        reread = await self.runtime.with_config(coming, self.target.policy.command_line)
        if reread.config != coming.config:
            self.feed(seen.ConfigChanged(reread.config))
        return stopped

    async def _disconnect(self) -> None:
        for probe in self._probes:
            probe.cancel()
        http, self._http = self._http, None
        if http:
            await http.close()
