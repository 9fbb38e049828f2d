"""All targets: they come, change and go, and when many fail they take turns."""

import asyncio
import signal
from dataclasses import dataclass, replace

from vllm_supervisor.control.breaker import Breaker
from vllm_supervisor.daemon.driver import Driver
from vllm_supervisor.daemon.selection import Selection
from vllm_supervisor.daemon.services import Services
from vllm_supervisor.daemon.settings import Settings, Spec
from vllm_supervisor.model.errors import UsageError
from vllm_supervisor.model.observations import Deferred, StopRequested
from vllm_supervisor.model.states import State

_WAITING = "many targets are failing together, so it waits for its turn"


@dataclass
class _Member:
    spec: Spec
    driver: Driver
    task: asyncio.Task[bool]
    leaving: bool = False


class Fleet:
    def __init__(self, settings: Settings, services: Services) -> None:
        self.settings, self._services, self._log = settings, services, services.tools.log
        self._members: dict[str, _Member] = {}
        self._selection = Selection(services, self._warn_once)
        self._breaker = Breaker()
        self._problems: dict[str, str] = {}
        self.changed = asyncio.Event()  # a target's state has, so `tend` is due
        self.is_stopping = self.gave_up = False

    @property
    def drivers(self) -> dict[str, Driver]:
        return {name: member.driver for name, member in self._members.items()}

    @property
    def is_finished(self) -> bool:
        return not self._members and self.is_stopping

    def configure(self, settings: Settings) -> None:
        self.settings = settings
        self._selection.select(settings.specs)
        entries = {spec.labels or spec.name: spec for spec in settings.specs}
        for name, member in self._members.items():
            before = member.spec
            entry = entries.get(before.labels or name)
            if entry and before.labels:
                entry = replace(entry, name=name, container=name)
            if entry and entry.container == before.container:
                member.spec = entry
                companions = self._services.companions_of(entry)
                member.driver.reconfigure(entry.policy, entry.launch, entry.url, companions)

    def stop(self, number: int) -> None:
        self.is_stopping = True
        self._selection.select(())
        for member in self._members.values():
            member.leaving = True
            member.driver.feed(StopRequested(number))
        self.changed.set()

    def tend(self) -> None:
        for name, member in list(self._members.items()):
            if member.task.done():
                del self._members[name]
                self._part_with(member)
        if not self.is_stopping:
            self._follow_selection()
        self._take_turns()

    def _part_with(self, member: _Member) -> None:
        if error := member.task.exception():
            self._log.error("internal-error", reason="its driver ended", exc_info=error)
        elif not self.settings.from_file:
            self.gave_up = member.task.result()
            self.stop(signal.SIGTERM)

    def _follow_selection(self) -> None:
        wanted = self._selection.wanted()
        for name, member in self._members.items():
            spec = wanted.get(name)
            same = spec and (spec.container, spec.labels) == (
                member.spec.container,
                member.spec.labels,
            )
            # A container may be missing because we are recreating it.
            at_work = member.driver.target.state is not State.STOPPED
            if not (
                same or member.leaving or (at_work and self._selection.still_selects(member.spec))
            ):
                member.leaving = True
                self._log.info("target", reason="no longer selected", target=name)
                member.driver.feed(StopRequested(signal.SIGTERM))
        held = {member.spec.container for member in self._members.values()} - {None}
        for name, spec in wanted.items():
            if name not in self._members and spec.container not in held:
                self._admit(spec, set(wanted) - {name})

    def _admit(self, spec: Spec, others: set[str]) -> None:
        try:
            driver = self._services.driver_for(spec, others)
        except UsageError as error:
            if not self.settings.from_file:
                raise
            self._warn_once(spec.name, f"cannot supervise {spec.name}: {error}")
            return
        self._warn_once(spec.name, None)
        task = asyncio.create_task(driver.run(self.changed.set))
        task.add_done_callback(lambda _: self.changed.set())
        self._members[spec.name] = _Member(spec, driver, task)

    def _take_turns(self) -> None:
        drivers, was_open = self.drivers, self._breaker.is_open
        targets = [driver.target for driver in drivers.values()]
        rule, now = self.settings.policy.breaker, self._services.tools.clock()
        waiting = self._breaker.waiting(targets, rule, now)
        if self._breaker.is_open and not was_open:
            reason = "many targets are failing together; they will be restarted in turns"
            self._log.error("breaker", reason=reason, waiting=sorted(waiting))
        elif was_open and not self._breaker.is_open:
            self._log.info("breaker", reason="targets are restarted as they fail again")
        for name, driver in drivers.items():
            if (name in waiting) != ("breaker" in driver.target.deferrals):
                driver.feed(Deferred("breaker", _WAITING if name in waiting else None))

    def _warn_once(self, subject: str, problem: str | None) -> None:
        before = self._problems.pop(subject, None)
        if problem:
            self._problems[subject] = problem
            if not before:
                self._log.warning("target", reason=problem)
