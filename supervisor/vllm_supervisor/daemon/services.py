"""What all targets share, and how a target's driver is put together from it."""

import asyncio
import os
import signal
from collections.abc import Collection
from dataclasses import replace
from functools import cached_property, partial

from vllm_supervisor.control.status import status_of
from vllm_supervisor.control.target import Target
from vllm_supervisor.daemon.clock import Clock
from vllm_supervisor.daemon.companions import Companion
from vllm_supervisor.daemon.driver import Driver, Tools
from vllm_supervisor.daemon.follower import Follower
from vllm_supervisor.daemon.hooks import Hooks
from vllm_supervisor.daemon.listeners import listen_for_members
from vllm_supervisor.daemon.settings import Settings, Spec, docker_of
from vllm_supervisor.group.members import Members
from vllm_supervisor.group.messages import News, Start
from vllm_supervisor.group.runtime import GroupRuntime
from vllm_supervisor.group.sight import Sight
from vllm_supervisor.model.footprint import Footprint
from vllm_supervisor.model.history import History
from vllm_supervisor.model.launch import Launch
from vllm_supervisor.model.nodes import Membership
from vllm_supervisor.model.observations import Deferrer
from vllm_supervisor.probes.companions import CompanionLog
from vllm_supervisor.probes.gpus import GpuReader
from vllm_supervisor.probes.stacks import StackReader
from vllm_supervisor.report.events import Log
from vllm_supervisor.runtimes.address import AddressRuntime
from vllm_supervisor.runtimes.base import Runtime
from vllm_supervisor.runtimes.docker.custodian import Custodian
from vllm_supervisor.runtimes.docker.engine import Engine
from vllm_supervisor.runtimes.docker.events import Bells
from vllm_supervisor.runtimes.docker.logs import CompanionContainer
from vllm_supervisor.runtimes.docker.runtime import DockerRuntime
from vllm_supervisor.runtimes.holdings import Holdings
from vllm_supervisor.runtimes.process import ProcessRuntime
from vllm_supervisor.runtimes.sidecar.runtime import SidecarRuntime
from vllm_supervisor.runtimes.sidecar.volume import Volume
from vllm_supervisor.store.custody import CustodyFiles
from vllm_supervisor.store.store import Store
from vllm_supervisor.system.children import Children
from vllm_supervisor.system.outlet import Labelled, Outlet


class Services:
    def __init__(
        self,
        settings: Settings,
        store: Store,
        custody: CustodyFiles,
        children: Children,
        outlets: tuple[Outlet, Outlet],
        log: Log,
    ) -> None:
        stacks = StackReader(children, may_pause=not settings.observe)
        self.tools = Tools(stacks, GpuReader(), store, Hooks(children, store, log), log, Clock())
        self.custody, self._children, self._outlets = custody, children, outlets
        self._settings = settings  # as at the start
        self._leftovers = {
            name: Holdings(
                settings.policy, self.tools.gpus, partial(store.save_footprint, name), it
            )
            for name, it in list(store.footprints.items())
            if it != Footprint() and not settings.observe
        }

    @cached_property
    def docker_address(self) -> str:
        """In the same words for any supervisor: /var/run is a link to /run."""
        url = docker_of(self._settings.docker_host)
        return os.path.realpath(url.removeprefix("unix://")) if url.startswith("unix://") else url

    @cached_property
    def docker(self) -> tuple[Engine, Bells]:
        engine = Engine(docker_of(self._settings.docker_host), read_only=self._settings.observe)
        return engine, Bells(engine)

    async def clear_leftovers(self) -> None:
        async def clear(holdings: Holdings) -> None:
            if pids := await holdings.find_leftovers():
                reason = "ending the server of a supervisor that died"
                self.tools.log.warning("leftovers", reason=reason, pids=pids)
            await holdings.release(signal.SIGTERM, self._settings.policy.stop.failed_grace)

        await asyncio.gather(*map(clear, self._leftovers.values()))
        self._leftovers = {name: it for name, it in self._leftovers.items() if it.tree.known}

    def driver_for(self, spec: Spec, others: Collection[str]) -> Driver | Follower:
        """`others` are the names of the other targets. Raises UsageError."""
        observes = self._settings.observe
        # As PID 1 our exit would only have the container restarted. An observer leaves that be.
        is_init = os.getpid() == 1 and not observes
        stored = History() if observes else self.tools.store.histories.get(spec.name, History())
        target = Target(
            spec.name,
            spec.policy,
            spec.launch or Launch(()),  # another's is Found
            history=replace(stored, failing_since=None),  # nobody has tried it in the meantime
            stays_alive=self._settings.from_file or not spec.launch or is_init,
            has_url=spec.url is not None,
            attached=not spec.launch,
            observing=observes,
        )
        key = None
        if spec.is_only_url:  # a key that is read from a log may have been masked
            runtime, key = self._address(target, spec), os.environ.get("VLLM_API_KEY")
        elif spec.container:
            runtime = self._container(target, spec)
        elif spec.sidecar:
            runtime = self._sidecar(target, Volume(spec.sidecar))
        else:
            runtime = self._child(target, others)
        if spec.group and spec.group.node:
            return Follower(target, runtime, self.tools, spec.group)
        if spec.group:
            runtime = self._led(target, runtime, spec.group)
        return Driver(target, runtime, self.tools, spec.url, self.companions_of(spec), key)

    def companions_of(self, spec: Spec) -> list[Companion]:
        return [
            *map(CompanionLog, spec.companion_logs),
            *(CompanionContainer(self.docker[0], name) for name in spec.companion_containers),
        ]

    def _child(self, target: Target, others: Collection[str]) -> Runtime:
        def new_holdings() -> Holdings:
            remember = partial(self.tools.store.save_footprint, target.name)
            return Holdings(target.policy, self.tools.gpus, remember)

        return ProcessRuntime(
            lambda: target.policy.stop,
            self._children,
            [Labelled(o, target.name) if self._settings.from_file else o for o in self._outlets],
            new_holdings,
            [holdings for name, holdings in self._leftovers.items() if name not in others],
            self.tools.store.settle,
        )

    def _sidecar(self, target: Target, volume: Volume) -> Runtime:
        return SidecarRuntime(
            volume,
            lambda: target.policy,
            # No footprint is stored: the next supervisor is to take this server up, not clear it.
            lambda: Holdings(target.policy, self.tools.gpus, lambda _: None),
            lambda reason: self.tools.log.warning("launcher", reason=reason, target=target.name),
            observing=target.observing,
        )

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
        target.nodes, target.deferrals[Deferrer.GROUP] = group.size, members.obstacle() or ""
        sight = Sight(own, self.tools.stacks, members)
        return GroupRuntime(own, members, sight, lambda: target.policy, plan, news)

    def _address(self, target: Target, spec: Spec) -> Runtime:
        assert spec.url
        return AddressRuntime(spec.url, spec.log, lambda: target.policy)

    def _container(self, target: Target, spec: Spec) -> Runtime:
        def tell(event: str, reason: str) -> None:
            self.tools.log.warning(event, reason=reason, target=target.name)

        assert spec.container
        engine, bells = self.docker
        custodian = Custodian(
            engine, spec.container, target.name, self.custody, lambda: target.policy.stop, tell
        )
        return DockerRuntime(bells, custodian, spec.labels, lambda: target.policy, self.tools.gpus)
