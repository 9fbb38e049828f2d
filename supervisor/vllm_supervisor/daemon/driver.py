"""Drives one target: carries out the core's actions, and feeds it what comes of them."""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from functools import partial
from typing import assert_never

from vllm_supervisor.control.status import status_of
from vllm_supervisor.control.step import step
from vllm_supervisor.control.target import Target
from vllm_supervisor.daemon.launches import read_vllm_config
from vllm_supervisor.model import actions as do
from vllm_supervisor.model import observations as seen
from vllm_supervisor.model.diagnosis import CoreCause
from vllm_supervisor.model.errors import UsageError
from vllm_supervisor.model.launch import Launch
from vllm_supervisor.model.status import TargetStatus
from vllm_supervisor.probes.canary import CanarySender
from vllm_supervisor.probes.companions import CompanionLog
from vllm_supervisor.probes.gpus import GpuReader
from vllm_supervisor.probes.host import HostReader
from vllm_supervisor.probes.http import Client
from vllm_supervisor.probes.scrape import Scraper
from vllm_supervisor.probes.stacks import StackReader
from vllm_supervisor.report.events import Log
from vllm_supervisor.runtimes.base import Runtime
from vllm_supervisor.store.store import Store
from vllm_supervisor.vllm.command import Command
from vllm_supervisor.vllm.settings import api_key_of, endpoint_of, states_its_address

Work = Coroutine[None, None, seen.Event]
_BROKEN = "the probe itself failed; see the supervisor's log"


class Driver:
    def __init__(
        self,
        target: Target,
        runtime: Runtime,
        *,
        url: str | None,
        stacks: StackReader,
        gpus: GpuReader,
        companions: Sequence[CompanionLog],
        store: Store,
        log: Log,
        clock: Callable[[], float],
    ) -> None:
        self._target, self._runtime, self._url = target, runtime, url
        self._stacks, self._gpus, self._store, self._clock = stacks, gpus, store, clock
        self._companions, self._host = companions, HostReader()
        self._log = log.bind(target=target.name)
        self._tasks: set[asyncio.Task[None]] = set()
        self._probes: set[asyncio.Task[None]] = set()
        self._client: Client | None = None
        self._gave_up: asyncio.Future[bool] = asyncio.get_running_loop().create_future()

    async def run(self) -> bool:
        """Until the core is finished with the target. Returns whether it gave up."""
        tick = min(0.5, self._target.policy.probes.interval / 2)
        followers = [asyncio.create_task(self._follow(log, tick)) for log in self._companions]
        while not self._gave_up.done():
            self.feed(seen.Tick())
            await asyncio.wait([self._gave_up], timeout=tick)
        for follower in followers:
            follower.cancel()
        await self._close_client()
        return self._gave_up.result()

    def status(self) -> TargetStatus:
        return status_of(self._target, self._clock())

    def feed(self, event: seen.Event, generation: int | None = None) -> None:
        generation = self._target.generation if generation is None else generation
        try:
            for action in step(self._target, seen.Observation(self._clock(), generation, event)):
                self._carry_out(action)
        except Exception:  # a fault of ours must not take a healthy server down
            self._log.exception("internal-error", reason=f"while handling {type(event).__name__}")

    def _carry_out(self, action: do.Action) -> None:
        match action:
            case do.Announce(event, reason, level, details):
                getattr(self._log, level)(event, reason=reason, **details)
            case do.SaveHistory(history):
                self._store.save_history(self._target.name, history)
            case do.SaveIncident(incident):
                self._store.save_incident(incident)
            case do.SaveRecording(incident, recording, scrub):
                self._store.save_recording(incident, recording, scrub)
            case do.StartServer(launch):
                failed = seen.LaunchFailed(
                    CoreCause.LAUNCH_FAILED.value, "see the supervisor's log"
                )
                self._begin(self._start(launch), failed, self._tasks)
            case do.StopServer():
                self._begin(self._stop(action), seen.ServerStopped(), self._tasks)
            case do.GatherEvidence(pids):
                self._begin(self._gather(pids), seen.EvidenceGathered(), self._tasks)
            case do.Finish(gave_up):
                self._gave_up.set_result(gave_up)
            case _:
                self._begin(*self._probe(action), self._probes)

    def _probe(self, action: do.ProbeAction) -> tuple[Work, seen.Event]:
        """The work, and what to report should it raise: the core waits for an answer."""
        timeout = self._target.policy.probes.timeout
        match action:
            case do.SampleProcesses():
                return self._runtime.processes(), seen.ProcessesSampled((), _BROKEN)
            case do.SampleStacks(pids):
                blind = seen.StacksSampled({}, dict.fromkeys(pids, _BROKEN))
                return self._stacks.sample(pids, timeout), blind
            case do.SampleGpus():
                return self._gpus.sample(timeout), seen.GpusSampled((), _BROKEN)
            case do.Scrape():
                return self._scraper.scrape(), seen.Scraped(seen.Reach.ANSWERED, problem=_BROKEN)
            case do.CheckHold():
                return self._canary.check_hold(), seen.HoldChecked(None)
            case do.SendCanary(engine):
                unavailable = seen.CanaryReturned(engine, seen.Reply.UNAVAILABLE, _BROKEN)
                return self._canary.send(action), unavailable
            case _:
                assert_never(action)

    def _begin(self, work: Work, fallback: seen.Event, group: set[asyncio.Task[None]]) -> None:
        generation = self._target.generation

        async def finish() -> None:
            try:
                result = await work
            except Exception:
                self._log.exception("internal-error", reason=f"no {type(fallback).__name__}")
                result = fallback
            self.feed(result, generation)

        def forget(task: asyncio.Task[None]) -> None:
            group.discard(task)
            work.close()  # in case it was cancelled before it began

        task = asyncio.create_task(finish())
        group.add(task)
        task.add_done_callback(forget)

    async def _start(self, launch: Launch) -> seen.Event:
        policy = self._target.policy
        command = Command(launch, policy.command_line)
        endpoint = endpoint_of(command)
        await self._close_client()
        self._client = Client(endpoint, self._url, api_key_of(command))
        self._scraper = Scraper(self._client, policy)
        self._canary = CanarySender(self._client, policy)
        # A script's default port is a guess, and --url overrules it.
        binds = endpoint if states_its_address(command) or not self._url else None
        listener = partial(self.feed, generation=self._target.generation)
        return await self._runtime.start(launch, binds, listener)

    async def _follow(self, companion: CompanionLog, interval: float) -> None:
        """Often, so that its lines are in before the server's exit is judged."""
        problem = None
        while True:
            printed = await companion.read(self._target.policy.probes.timeout)
            if printed.lines:
                self.feed(printed)
            if companion.problem != problem:
                problem = companion.problem
                reason = f"unavailable: {problem}" if problem else "working again"
                self._log.warning("probe", reason=reason, probe="companion", log=printed.log)
            await asyncio.sleep(interval / 2)

    async def _gather(self, pids: tuple[int, ...]) -> seen.Event:
        seconds = self._target.policy.stop.evidence_timeout
        stacks, gpus, tree, host = await asyncio.gather(
            self._stacks.sample(pids, seconds),
            self._gpus.sample(seconds),
            self._runtime.processes(),
            self._host.read(seconds),
        )
        return seen.EvidenceGathered(
            stacks.stacks, gpus.gpus, None if tree.problem else tree.processes, host
        )

    async def _stop(self, order: do.StopServer) -> seen.Event:
        await self._close_client()  # vLLM waits for open connections before it exits
        stopped = await self._runtime.stop(order.signal, order.grace)
        with suppress(UsageError):  # vLLM will report it
            config = read_vllm_config(self._target.command)
            if config != self._target.launch.config:
                self.feed(seen.ConfigChanged(config))
        return stopped

    async def _close_client(self) -> None:
        for probe in self._probes:
            probe.cancel()
        client, self._client = self._client, None
        if client:
            await client.close()
