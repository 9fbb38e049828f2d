"""Run all targets: add, change and remove them as the config is reloaded, and apply the breaker.

A reload that finds a bad policy or config file changes nothing.
"""

import asyncio
import signal
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

from vllm_supervisor.control.breaker import Breaker
from vllm_supervisor.control.planned import MaintenanceTurn, whose_turn
from vllm_supervisor.daemon.containers import Selection
from vllm_supervisor.daemon.driver import Driver
from vllm_supervisor.daemon.follower import Follower
from vllm_supervisor.daemon.services import Services
from vllm_supervisor.daemon.settings import Settings, TargetSpec, WatchedPolicy, clash
from vllm_supervisor.daemon.sockets import Claims
from vllm_supervisor.model.observations import Blocked, Blocker, StopRequested
from vllm_supervisor.model.states import Ending, State, UsageError
from vllm_supervisor.model.status import Counters, TargetStatus
from vllm_supervisor.report.events import Log
from vllm_supervisor.report.http import public_status
from vllm_supervisor.report.metrics import Reading
from vllm_supervisor.system.waiting import BlockingCalls

_BARRED = "many targets are in trouble together, so restarts take turns"


@dataclass
class _Member:
    spec: TargetSpec
    driver: Driver | Follower
    task: asyncio.Task[Ending]
    is_dropped: bool = False  # from the selection, and on its way out

    @property
    def at_present(self) -> TargetSpec:
        """The settings in effect now, as a changed command waits for the next restart."""
        launch = self.driver.target.launch
        return self.spec if launch == self.spec.launch else replace(self.spec, launch=launch)


class Fleet:
    def __init__(self, settings: Settings, services: Services) -> None:
        self.settings, self._services, self._log = settings, services, services.tools.log
        self._clock = services.tools.clock
        self._tended_at = self._clock()
        self._members: dict[str, _Member] = {}
        self._finished: list[Driver | Follower] = []  # still reported while the supervisor stops
        self._kept_out: dict[str, TargetStatus] = {}
        self._selection = Selection(services, self._warn_once)
        self._breaker, self._breaker_announced = Breaker(), False
        self._claims = Claims()
        self._problems: set[str] = set()
        self.changed = asyncio.Event()  # a target's state has, so `tend` is due
        self.is_stopping, self.ending = False, Ending.REQUESTED

    @property
    def drivers(self) -> dict[str, Driver | Follower]:
        return {name: m.driver for name, m in self._members.items() if not m.is_dropped}

    @property
    def is_finished(self) -> bool:
        return not self._members and self.is_stopping

    @property
    def _reported(self) -> list[Driver | Follower]:
        return [*self.drivers.values(), *self._finished]

    def statuses(self) -> list[TargetStatus]:
        return [*(driver.status() for driver in self._reported), *self._kept_out.values()]

    def public_statuses(self) -> list[TargetStatus]:
        """Statuses without the servers' text. A target that is kept out has none anyway."""
        running = (public_status(driver.status(), driver.target) for driver in self._reported)
        return [*running, *self._kept_out.values()]

    def readings(self) -> list[Reading]:
        now, policy = self._clock(), self.settings.policy
        return [
            *(Reading(d.status(), d.target.counters, d.target.policy, now) for d in self._reported),
            *(Reading(status, Counters(), policy, now) for status in self._kept_out.values()),
        ]

    @property
    def heartbeat_age(self) -> float:
        beats = [self._tended_at, *(driver.ticked_at for driver in self.drivers.values())]
        return self._clock() - min(beats)

    @property
    def needs_a_person(self) -> bool:
        """Whether we have given up on a target, or cannot supervise one."""
        states = [each.state for each in (*self.drivers.values(), *self._kept_out.values())]
        targets = (driver.target for driver in self.drivers.values())
        return State.FAILED in states or any(t.calls_for_help or t.unreachable for t in targets)

    def configure(self, settings: Settings) -> None:
        self.settings = settings
        self._services.tools.notifier.configure(settings)
        self._selection.select(settings.specs)
        self.changed.set()

    def stop(self, number: int) -> None:
        """Stop every target. One that is already stopping must not get a first signal twice."""
        repeated, self.is_stopping = self.is_stopping, True
        self._selection.select(())
        for member in self._members.values():
            if repeated or not member.is_dropped:
                member.driver.feed(StopRequested(number))
        self.changed.set()

    def tend(self) -> None:
        for name, member in list(self._members.items()):
            if member.task.done():
                del self._members[name]
                self._part_with(member)
                if self.is_stopping and not member.is_dropped:
                    self._finished.append(member.driver)
        if not self.is_stopping:
            wanted = self._selection.wanted()
            for name, member in self._members.items():
                if not member.is_dropped:
                    self._update(member, wanted.get(name))
            self._kept_out = {}
            for name in (name for name in wanted if name not in self._members):
                self._admit(wanted[name], set(wanted) - {name})
        specs = (spec for m in self._members.values() for spec in (m.spec, m.at_present))
        self._claims.keep({claim for spec in specs if (claim := self._claim(spec))})
        self._take_turns()
        self._tended_at = self._clock()

    def _part_with(self, member: _Member) -> None:
        if error := member.task.exception():
            self._log.error("internal-error", reason="its driver ended", exc_info=error)
        elif not self.settings.from_file:
            self.ending = member.task.result()
            self.stop(signal.SIGTERM)

    def _update(self, member: _Member, spec: TargetSpec | None) -> None:
        before, driver = member.spec, member.driver
        if spec is before:
            return
        if spec and spec.identity == before.identity:
            member.spec = spec  # even an equal one, or the two would be compared at every call
            if spec != before:
                driver.reconfigure(spec, self._services.companions_of(spec))
            return
        # A container may be missing because we are recreating it.
        at_work = driver.state is not State.STOPPED
        if spec or not at_work or not self._selection.still_selects(before):
            member.is_dropped = True
            self._log.info("target", reason="no longer selected", target=before.name)
            driver.feed(StopRequested(signal.SIGTERM))

    def _admit(self, spec: TargetSpec, others: set[str]) -> None:
        name = spec.name
        if wait := self._in_the_way(spec):
            self._kept_out[name] = TargetStatus(name, State.STOPPED, wait, 0, (), None)
            return
        try:
            if claim := self._claim(spec):
                self._claims.take(claim)
            driver = self._services.driver_for(spec, others)
        except UsageError as error:
            if not self.settings.from_file:
                raise
            self._kept_out[name] = TargetStatus(name, State.FAILED, str(error), 0, (), None)
            self._warn_once(name, f"cannot supervise {name}: {error}")
            return
        self._warn_once(name, None)
        task = asyncio.create_task(driver.run(self.changed.set))
        task.add_done_callback(lambda _: self.changed.set())
        self._members[name] = _Member(spec, driver, task)

    def _claim(self, spec: TargetSpec) -> str | None:
        """Lock the target's server against other supervisors. A launcher has its own lock."""
        if self.settings.observe:
            return None
        if spec.container:
            return f"the container {spec.container} on {self._services.docker_address}"
        return spec.address

    def _in_the_way(self, spec: TargetSpec) -> str | None:
        """Say what another target still holds after a reload: its container, port or GPUs."""
        for name, member in self._members.items():
            if spec.container and spec.container == member.spec.container:
                return f"waiting for the target {name} to let go of the container"
            if spec.sidecar and spec.sidecar == member.spec.sidecar:
                return f"waiting for the target {name} to let go of the launcher"
            if spec.launch and member.spec.launch and not self._services.has_server_for(spec.name):
                if member.is_dropped:
                    return f"waiting for the target {name} to stop"
                if clash(spec.binds, member.at_present.binds):
                    return f"the target {name} has this address until its next restart; see `reset`"
        return None

    def _take_turns(self) -> None:
        drivers, breaker = self.drivers, self._breaker
        targets = [driver.target for driver in drivers.values()]
        barred = breaker.blocked_targets(targets, self.settings.policy.breaker, self._clock())
        if breaker.queue and not self._breaker_announced:
            self._breaker_announced = True
            self._log.error("breaker", reason=_BARRED, waiting=breaker.queue)
        elif self._breaker_announced and not breaker.is_open:
            self._breaker_announced = False
            self._log.info("breaker", reason="restarts no longer take turns")
        turn = whose_turn(targets, self._clock())
        for name, driver in drivers.items():
            if isinstance(driver, Driver) and (name == turn) != driver.target.has_maintenance_turn:
                driver.feed(MaintenanceTurn(name == turn))
            if (name in barred) != (Blocker.BREAKER in driver.target.blockers):
                driver.feed(Blocked(Blocker.BREAKER, _BARRED if name in barred else None))

    def _warn_once(self, subject: str, problem: str | None) -> None:
        if problem and subject not in self._problems:
            self._log.warning("target", reason=problem)
        (self._problems.add if problem else self._problems.discard)(subject)


_READ_TIMEOUT = 30  # seconds
_POLL_INTERVAL = 1  # seconds between checks of a watched policy
_FIXED = ("listen", "state_dir", "docker_host")


class Reloader:
    def __init__(self, fleet: Fleet, reread: Callable[[], Settings], log: Log) -> None:
        self._fleet, self._reread, self._log = fleet, reread, log
        self.wanted = asyncio.Event()
        self.problem = fleet.settings.problem  # of the last reload
        self.results: Counter[str] = Counter()

    async def run(self) -> None:
        blocking = BlockingCalls()  # the files may be on a mount that hangs
        if self.problem:
            self._log.error("reload", reason=f"{self.problem}; going on with the last good policy")
        while True:
            if watched := self._fleet.settings.watched_policy:
                await self._watch(watched, blocking)
            await self.wanted.wait()
            self.wanted.clear()
            try:
                self._adopt(await blocking.run(self._reread, _READ_TIMEOUT))
                self.problem = None
            except (UsageError, TimeoutError) as error:
                self.problem = str(error) or "the files cannot be read in time"
                self._log.error("reload", reason=f"{self.problem}; going on as before")
            except Exception:
                self.problem = "see the supervisor's log"
                self._log.exception("internal-error", reason="while reloading")
            self.results["failure" if self.problem else "success"] += 1

    async def _watch(self, policy: WatchedPolicy, blocking: BlockingCalls) -> None:
        """Poll the policy's files until a reload is wanted."""
        try:
            await blocking.run(policy.save_if_valid, _READ_TIMEOUT)
        except OSError as error:
            why = error.strerror or "the disk does not answer"
            self._log.warning("reload", reason=f"cannot keep a copy of the policy: {why}")
        while not self.wanted.is_set():
            await asyncio.sleep(_POLL_INTERVAL)
            with suppress(TimeoutError):
                if await blocking.run(policy.has_changed, _READ_TIMEOUT):
                    self.wanted.set()

    def _adopt(self, new: Settings) -> None:
        fleet = self._fleet
        if fleet.is_stopping:
            return
        fixed = {key: getattr(fleet.settings, key) for key in _FIXED}
        # Refuse loudly, or an operator who asked for observing would think that we no longer act.
        if new.observe != fleet.settings.observe:
            raise UsageError("observe can change only at a restart of the supervisor")
        if changed := [key for key, value in fixed.items() if getattr(new, key) != value]:
            self._log.warning("reload", reason=f"{', '.join(changed)} can change only at a restart")
        fleet.configure(replace(new, **fixed))
        fleet.tend()
        self._log.info("reload", reason="the policy and the targets have been read again")
