"""What all targets share, and how a target's driver is put together from it."""

import asyncio
import os
import signal
import time
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import cached_property, partial
from itertools import starmap

from vllm_supervisor.control.status import status_of
from vllm_supervisor.control.target import Target
from vllm_supervisor.daemon.driver import Companion, Driver, Tools
from vllm_supervisor.daemon.follower import Follower
from vllm_supervisor.daemon.hooks import Hooks
from vllm_supervisor.daemon.notifier import Notifier
from vllm_supervisor.daemon.settings import Settings, TargetSpec, docker_of
from vllm_supervisor.daemon.sockets import listen_for_members
from vllm_supervisor.group.leader import GroupProbes, Members
from vllm_supervisor.group.protocol import News, Start
from vllm_supervisor.group.runtime import GroupRuntime
from vllm_supervisor.model.history import History, ResourceRecord
from vllm_supervisor.model.launch import Launch, Membership
from vllm_supervisor.model.observations import Blocker
from vllm_supervisor.probes.host import GpuReader
from vllm_supervisor.probes.log_file import CompanionLog
from vllm_supervisor.probes.stacks import StackReader
from vllm_supervisor.report.events import Log
from vllm_supervisor.runtimes.base import Runtime
from vllm_supervisor.runtimes.docker.client import DockerClient, EventStream
from vllm_supervisor.runtimes.docker.logs import CompanionContainer
from vllm_supervisor.runtimes.docker.ownership import ContainerOwner
from vllm_supervisor.runtimes.docker.runtime import DockerRuntime
from vllm_supervisor.runtimes.launcher.command import (
    CommandRuntime,
    Host,
    Unsupervised,
    find_unsupervised,
)
from vllm_supervisor.runtimes.launcher.sidecar import SidecarRuntime
from vllm_supervisor.runtimes.launcher.volume import Volume
from vllm_supervisor.runtimes.tree import Resources
from vllm_supervisor.runtimes.url import UrlRuntime
from vllm_supervisor.store.ownership import OwnershipFiles
from vllm_supervisor.store.store import Store
from vllm_supervisor.system.children import Children
from vllm_supervisor.system.output import LabelledWriter, OutputWriter


def _steady_clock() -> Callable[[], float]:
    """The daemon's one clock: Unix time at the start, plus monotonic time, so it never jumps."""
    offset = time.time() - time.monotonic()
    return lambda: offset + time.monotonic()


class Services:
    def __init__(
        self,
        settings: Settings,
        store: Store,
        ownership: OwnershipFiles,
        children: Children,
        writers: tuple[OutputWriter, OutputWriter],
        log: Log,
    ) -> None:
        stacks = StackReader(children, may_pause=not settings.observe)
        gpus, hooks = GpuReader(), Hooks(children, store, log)
        notifier = Notifier(settings, children, store, log)
        self.tools = Tools(stacks, gpus, store, hooks, notifier, log, _steady_clock())
        self.ownership, self._children, self._writers = ownership, children, writers
        self._settings = settings  # as at the start
        commands = {spec.name: spec.policy for spec in settings.specs if spec.launch}
        self._leftovers = {
            name: Resources(
                commands.get(name, settings.policy),
                gpus,
                partial(store.save_resources, name),
                record,
            )
            for name, record in list(store.resources.items())
            if record != ResourceRecord() and not record.is_for_sidecar
            if name in commands or not settings.observe
        }
        self._unsupervised: dict[str, Unsupervised] = {}
        self._were_ready: set[str] = set()

    @cached_property
    def docker_address(self) -> str:
        """The address with links resolved, so that all supervisors spell it alike."""
        url = docker_of(self._settings.docker_host)
        return os.path.realpath(url.removeprefix("unix://")) if url.startswith("unix://") else url

    @cached_property
    def docker(self) -> tuple[DockerClient, EventStream]:
        url = docker_of(self._settings.docker_host)
        engine = DockerClient(url, read_only=self._settings.observe)
        return engine, EventStream(engine)

    async def look_for_leftovers(self, were_ready: Collection[str] | None) -> None:
        """Find the servers that earlier supervisors have left: adopt them, or else end them.

        `were_ready` names targets, and is None unless this is an upgrade.
        """
        self._were_ready = set(were_ready or ())
        commands = {spec.name: spec.command for spec in self._settings.specs}
        is_kept = were_ready is not None or self._settings.observe

        async def look(name: str, resources: Resources) -> None:
            command = commands.get(name)
            if command and (found := await find_unsupervised(resources, command)):
                discovered = replace(found.discovered, is_kept=is_kept)
                self._unsupervised[name] = replace(found, discovered=discovered)
            else:
                await self._clear(resources, "ending the server of a supervisor that died")

        await asyncio.gather(*starmap(look, self._leftovers.items()))
        self._leftovers = {
            name: resources
            for name, resources in self._leftovers.items()
            if resources.tree.known and name not in self._unsupervised
        }

    def has_server_for(self, name: str) -> bool:
        return name in self._unsupervised

    async def end_unadopted(self) -> None:
        """We have been told to stop before these had a driver."""
        for each in self._unsupervised.values():
            each.link.expect_stop(True)
        found = (each.resources for each in self._unsupervised.values())
        await asyncio.gather(*(self._clear(each, "ending the server, as asked") for each in found))

    async def _clear(self, resources: Resources, reason: str) -> None:
        if pids := await resources.find_leftovers():
            self.tools.log.warning("leftovers", reason=reason, pids=pids)
        if not await resources.release(signal.SIGTERM, self._settings.policy.stop.failed_grace):
            await resources.end_launcher()

    def driver_for(self, spec: TargetSpec, others: Collection[str]) -> Driver | Follower:
        """Build a target's driver, or raise UsageError. `others` names the other targets."""
        observes = self._settings.observe
        # As PID 1 our exit would only have the container restarted. An observer leaves that be.
        is_init = os.getpid() == 1 and not observes
        stored = self.tools.store.histories.get(spec.name, History())
        stored = History(notified=stored.notified) if observes else stored
        target = Target(
            spec.name,
            spec.policy,
            spec.launch or Launch(()),  # that of an attached server is discovered later
            history=replace(stored, failing_since=None),  # nobody has tried it in the meantime
            stays_alive=self._settings.from_file or not spec.launch or is_init,
            has_url=spec.url is not None,
            attached=not spec.launch,
            observing=observes,
            nodes=spec.group.size if spec.group else 1,
            has_maintenance_turn=False,
            was_ready=spec.name in self._were_ready,
        )
        self._were_ready.discard(spec.name)
        runtime: Runtime
        key = None
        if spec.url and spec.is_only_url:
            runtime = UrlRuntime(spec.url, spec.log, lambda: target.policy)
            key = os.environ.get("VLLM_API_KEY")  # one that is read from a log may have been masked
        elif spec.container:
            runtime = self._container(target, spec.container, spec.labels)
        elif spec.sidecar:
            runtime = self._sidecar(target, Volume(spec.sidecar))
        else:
            runtime = self._command(target, others)
        if spec.group and spec.group.node:
            return Follower(target, runtime, self.tools, spec.group)
        if spec.group:
            runtime = self._led(target, runtime, spec.group)
        return Driver(target, runtime, self.tools, spec.url, self.companions_of(spec), key)

    def companions_of(self, spec: TargetSpec) -> list[Companion]:
        return [
            *map(CompanionLog, spec.companion_logs),
            *(CompanionContainer(self.docker[0], name) for name in spec.companion_containers),
        ]

    def _command(self, target: Target, others: Collection[str]) -> Runtime:
        store, is_labelled = self.tools.store, self._settings.from_file
        leftovers = [resources for name, resources in self._leftovers.items() if name not in others]
        remember = partial(store.save_resources, target.name)
        return CommandRuntime(
            lambda: target.launch,
            lambda: target.policy,
            lambda: Resources(target.policy, self.tools.gpus, remember),
            [LabelledWriter(each, target.name) if is_labelled else each for each in self._writers],
            partial(self._warn_of_launcher, target),
            Host(self._children, leftovers, store.settle),
            self._unsupervised.pop(target.name, None),
        )

    def _sidecar(self, target: Target, volume: Volume) -> Runtime:
        def remember(record: ResourceRecord) -> None:
            self.tools.store.save_resources(target.name, replace(record, is_for_sidecar=True))

        self.tools.stacks.plugins.folders.add(volume.plugin)
        return SidecarRuntime(
            volume,
            lambda: target.policy,
            lambda: Resources(target.policy, self.tools.gpus, remember),
            partial(self._warn_of_launcher, target),
            observing=target.observing,
        )

    def _warn_of_launcher(self, target: Target, reason: str) -> None:
        self.tools.log.warning("launcher", reason=reason, target=target.name)

    def _led(self, target: Target, own: Runtime, group: Membership) -> Runtime:
        log = self.tools.log.bind(target=target.name)

        def tell(reason: str, is_bad: bool) -> None:
            (log.warning if is_bad else log.info)("group", reason=reason)

        def plan() -> Start:
            remedies = tuple((each.remedy, each.change) for each in target.history.remedies)
            return Start(remedies, target.command.version)

        def news() -> News:
            now = status_of(target, self.tools.clock())
            return News(
                now.state, now.reason, now.ready, now.restarts, now.remedies, now.last_cause
            )

        members = Members(group, listen_for_members(group), tell)
        target.blockers[Blocker.GROUP] = members.blocker() or ""  # before the first tick
        probes = GroupProbes(own, self.tools.stacks, members)
        return GroupRuntime(own, members, probes, lambda: target.policy, plan, news)

    def _container(self, target: Target, name: str, labels: tuple[str, ...]) -> Runtime:
        def tell(event: str, reason: str) -> None:
            self.tools.log.warning(event, reason=reason, target=target.name)

        engine, event_stream = self.docker
        owner = ContainerOwner(
            engine, name, target.name, self.ownership, lambda: target.policy.stop, tell
        )
        return DockerRuntime(event_stream, owner, labels, lambda: target.policy, self.tools.gpus)
