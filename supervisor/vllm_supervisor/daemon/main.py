"""Put the daemon together, run it until its targets are finished, and keep systemd informed."""

import asyncio
import gc
import math
import os
import signal
import socket
import sys
import time
from collections import Counter
from collections.abc import Callable, Coroutine, Sequence
from contextlib import AsyncExitStack, closing, suppress
from functools import partial

from aiohttp import web

from vllm_supervisor import __version__
from vllm_supervisor.daemon.controls import ControlSocket, add_controls
from vllm_supervisor.daemon.driver import Tools
from vllm_supervisor.daemon.fleet import Fleet, Reloader
from vllm_supervisor.daemon.services import Services
from vllm_supervisor.daemon.settings import Settings, clash
from vllm_supervisor.daemon.sockets import DEFAULT_LISTEN, PublicSocket, listen_on_tcp
from vllm_supervisor.daemon.upgrade import (
    FORWARDED_SIGNALS,
    STOP_SIGNALS,
    Handover,
    Upgrade,
    take_signals,
)
from vllm_supervisor.model.launch import Endpoint
from vllm_supervisor.model.states import Ending, State, UsageError
from vllm_supervisor.model.status import Status, TargetStatus
from vllm_supervisor.report.events import Log, capture_library_logs, event_log
from vllm_supervisor.report.http import application
from vllm_supervisor.report.metrics import Metrics, Vitals
from vllm_supervisor.report.text import printable, wants_colour
from vllm_supervisor.store.directory import StateDirectory
from vllm_supervisor.store.ownership import NoOwnership, OwnershipFiles
from vllm_supervisor.store.store import Store
from vllm_supervisor.system.children import Children
from vllm_supervisor.system.output import OutputWriter, standard_writers
from vllm_supervisor.system.waiting import wait_for_event, wait_until
from vllm_supervisor.vllm.secrets import general_redactor

_OUTPUT_WAIT = 5  # seconds between reports of lost output, and to wait for its reader at exit
_EXTENSION = 30  # seconds more that systemd grants a start or a stop, renewed while we are alive
_LONGEST_STATUS = 300
_TICK = 1  # seconds; a change of state does not wait for it
_HANDOVER_WAIT = 5  # seconds for which our HTTP waits, after an upgrade, for targets to be ready
_LAST_WORDS = 5  # seconds left for hooks and messages, where somebody waits for our exit
_LAST_CALL_FOR_HELP = 20  # seconds left for a message, where we exit because we have given up
_STUCK = 60  # seconds for which one of our loops may stand still, before the heartbeat stops


async def report_lost_output(writers: tuple[OutputWriter, OutputWriter], log: Log) -> None:
    """Log a warning whenever more output has been dropped."""
    reported = 0
    while True:
        await asyncio.sleep(_OUTPUT_WAIT)
        if (lost := _dropped(writers)) > reported:
            _warn_of_loss(lost, log)
            reported = lost


async def flush_output(writers: tuple[OutputWriter, OutputWriter], log: Log) -> None:
    """Before we exit, wait for the output to be read, unless its reader has stalled."""
    stdout, stderr = writers
    await stdout.drain(down_to=0, stalled_after=_OUTPUT_WAIT)
    if lost := stdout.held + _dropped(writers):
        _warn_of_loss(lost, log)
    await stderr.drain(down_to=0, stalled_after=_OUTPUT_WAIT)


def _dropped(writers: tuple[OutputWriter, OutputWriter]) -> int:
    return sum(writer.dropped for writer in set(writers))  # the two may be one


def _warn_of_loss(lost: int, log: Log) -> None:
    log.warning("output", reason=f"{lost} bytes lost so far: their reader has stalled or gone")


class SystemdNotifier:
    """Reports our state to systemd (sd_notify). Without NOTIFY_SOCKET it does nothing."""

    def __init__(self) -> None:
        address = os.environ.get("NOTIFY_SOCKET", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        self.is_enabled = bool(address)
        watchdog = os.environ.get("WATCHDOG_USEC", "")
        self.period = min(int(watchdog) / 4e6, 5) if watchdog.isdecimal() else 5
        self._last: list[str] = []
        self._sent_at = 0.0

    def send(self, status: str, *, ready: bool, stopping: bool) -> None:
        """Send the status and feed the watchdog. Call it from the loop that the watchdog guards."""
        fields = ["WATCHDOG=1", f"STATUS={printable(status)[:_LONGEST_STATUS]}"]
        if stopping or ready:
            fields.append("STOPPING=1" if stopping else "READY=1")
        if stopping or not ready:
            fields.append(f"EXTEND_TIMEOUT_USEC={_EXTENSION * 10**6}")
        now = time.monotonic()
        if fields != self._last or now - self._sent_at >= self.period:
            self._last, self._sent_at = fields, now
            with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
                manager.setblocking(False)
                manager.sendto("\n".join(fields).encode(errors="replace"), self._address)


def systemd_status(targets: Sequence[TargetStatus]) -> str:
    """Count the targets by state, and name those that are not ready."""
    if len(targets) == 1:
        return f"{targets[0].name}: {targets[0].state}: {targets[0].reason}"
    parts = []
    for state, count in Counter(target.state for target in targets).most_common():
        names = [target.name for target in targets if target.state is state and not target.ready]
        listed = ", ".join([*names[:3], *["..."] * (len(names) > 3)])
        parts.append(f"{count} {state}" + (f" ({listed})" if names else ""))
    return ", ".join(parts) or "no targets"


async def supervise(
    settings: Settings, reread: Callable[[], Settings], handover: Handover | None
) -> Ending:
    """Run the daemon. Raises UsageError, but only before anything is launched."""
    # What has been imported stays. Without it a full collection is quick, and can come more often,
    # or the garbage of every refused connection during a start would stay for hours.
    gc.freeze()
    gc.set_threshold(gc.get_threshold()[0], 2, 2)
    writers = standard_writers()
    readable, colour = os.isatty(2), wants_colour(sys.stderr)
    log = event_log(
        writers[1].write_line, readable=readable, colour=colour, is_fleet=settings.from_file
    )
    capture_library_logs(log)
    state = StateDirectory.at(settings.state_dir)

    def warn(reason: str) -> None:
        log.warning("store", reason=reason)

    async with AsyncExitStack() as stack:
        public = PublicSocket(handover.socket() if handover else listen_on_tcp(settings.listen))
        host, port = stack.enter_context(public.listener).getsockname()[:2]
        if any(clash(spec.binds, Endpoint(host, port)) for spec in settings.specs):
            raise UsageError(f"--listen is for the supervisor's own port; {port} is the server's")
        private = stack.enter_context(closing(ControlSocket(state, warn)))
        store = stack.enter_context(closing(Store(state.database, settings.policy.retention, warn)))
        store.mask_earlier_records(general_redactor(settings.policy))
        children = stack.enter_context(Children())
        ownership = (NoOwnership if settings.observe else OwnershipFiles)(state.containers)
        services = Services(settings, store, ownership, children, writers, log)
        stack.push_async_callback(services.tools.hooks.close)
        stack.push_async_callback(services.tools.notifier.close)
        daemon = _Daemon(Fleet(settings, services), reread, services.tools)
        upgrade = Upgrade(daemon.fleet, services.tools, children, public, writers)
        public.runner, private_runner = runners = [
            web.AppRunner(app, access_log=None, shutdown_timeout=1)
            for app in daemon.applications(upgrade)
        ]
        for runner in runners:
            await runner.setup()
            stack.push_async_callback(runner.cleanup)
        stack.callback((await private.serve(private_runner, store)).cancel)
        listen = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        _announce_start(settings, state, listen, log)
        opening = daemon.open_once_ready(public, handover)
        for job in (opening, report_lost_output(writers, log), daemon.send_heartbeats()):
            stack.callback(asyncio.create_task(job).cancel)
        await daemon.run(services.look_for_leftovers(handover.ready if handover else None))
        await services.end_unadopted()
    await flush_output(writers, log)
    return daemon.fleet.ending


class _Daemon:
    def __init__(self, fleet: Fleet, reread: Callable[[], Settings], tools: Tools) -> None:
        self.fleet, self._tools, self._reloader = fleet, tools, Reloader(fleet, reread, tools.log)
        self._systemd, self._is_ready = SystemdNotifier(), False
        self._started_at, self._exit_by = tools.clock(), math.inf
        handle = asyncio.get_running_loop().add_signal_handler
        for number in STOP_SIGNALS:
            handle(number, self._stop, number)
        for number in FORWARDED_SIGNALS:
            handle(number, self._forward, number)
        handle(signal.SIGHUP, self._reloader.wanted.set)
        take_signals()

    def applications(self, upgrade: Upgrade) -> tuple[web.Application, web.Application]:
        """Return the public one, and the private one, which alone can change things."""
        fleet = self.fleet
        metrics = Metrics(fleet.readings, self._vitals).text
        private = application(partial(self._status, fleet.statuses), metrics)
        add_controls(private, fleet, self._tools, upgrade)
        return application(partial(self._status, fleet.public_statuses), metrics), private

    async def open_once_ready(self, public: PublicSocket, handover: Handover | None) -> None:
        """A balancer must not take a server out only because we are finding it again."""

        def are_ready(names: Sequence[str]) -> bool:
            return {each.name for each in self.fleet.statuses() if each.ready} >= set(names)

        if handover:
            await wait_until(partial(are_ready, handover.ready), _HANDOVER_WAIT)
        await public.serve()

    async def run(self, look_for_leftovers: Coroutine[None, None, None]) -> None:
        fleet, looking = self.fleet, asyncio.create_task(look_for_leftovers)
        fleet.configure(fleet.settings)
        while not looking.done():
            self._tell_systemd()
            await asyncio.wait([looking], timeout=_TICK)
        looking.result()
        reloader = asyncio.create_task(self._reloader.run())
        fleet.tend()
        while not fleet.is_finished:
            await self._tend(min(_TICK, self._systemd.period))
        wait = _LAST_CALL_FOR_HELP if fleet.ending is Ending.BAD_LAUNCH else _LAST_WORDS
        messages_by = self._tools.clock() + wait
        while self._has_last_words(messages_by):
            await self._tend(_TICK / 10)
        reloader.cancel()

    async def _tend(self, seconds: float) -> None:
        await wait_for_event(self.fleet.changed, seconds)
        self._tell_systemd()  # first, so that systemd is left with a finished target's last state
        self.fleet.tend()

    async def send_heartbeats(self) -> None:
        """The first waits until a target serves, or a supervisor that keeps exiting would pass."""
        fleet = self.fleet
        await wait_until(
            lambda: any(driver.state is State.SERVING for driver in fleet.drivers.values()),
            fleet.settings.policy.notifications.heartbeat_every,
        )
        await self._tools.notifier.beat(
            lambda: fleet.heartbeat_age < _STUCK and not fleet.needs_a_person
        )

    def _stop(self, number: int) -> None:
        self._exit_by = min(self._exit_by, self._tools.clock() + _LAST_WORDS)
        self.fleet.stop(number)

    def _has_last_words(self, messages_by: float) -> bool:
        """Hooks and messages may be announcing that we have just given up."""
        tools, now = self._tools, self._tools.clock()
        is_busy = tools.hooks.are_busy or (tools.notifier.is_busy and now < messages_by)
        return is_busy and now < self._exit_by

    def _status(self, statuses: Callable[[], list[TargetStatus]]) -> Status:
        return Status(
            tuple(statuses()),
            self._tools.clock(),
            reload_problem=self._reloader.problem,
            version=__version__,
            started_at=self._started_at,
        )

    def _vitals(self) -> Vitals:
        reloader = self._reloader
        is_saved = not self._tools.store.is_behind
        age, sent = self.fleet.heartbeat_age, self._tools.notifier.results
        return Vitals(age, not reloader.problem, reloader.results, is_saved, sent)

    def _tell_systemd(self) -> None:
        """A unit that wraps one server is ready once that server serves."""
        fleet = self.fleet
        if not self._systemd.is_enabled:
            return
        drivers = fleet.drivers.values()
        wraps = not fleet.settings.from_file and fleet.settings.specs[0].launch
        self._is_ready |= not wraps or any(driver.has_come_up for driver in drivers)
        status = systemd_status(fleet.public_statuses())  # systemd shows it to every user
        if self._reloader.problem:
            status = f"the last reload failed; {status}"
        self._systemd.send(status, ready=self._is_ready, stopping=fleet.is_stopping)

    def _forward(self, number: int) -> None:
        for driver in self.fleet.drivers.values():
            driver.runtime.forward(number)


def _announce_start(settings: Settings, state: StateDirectory, listen: str, log: Log) -> None:
    details = {"version": __version__, "listen": listen, "state_dir": str(state.path)}
    if settings.listen is None and listen != DEFAULT_LISTEN:
        log.warning("start", reason=f"{DEFAULT_LISTEN} is taken; see --listen", **details)
    else:
        doing = "observing" if settings.observe else "supervising"
        names = ", ".join(spec.name for spec in settings.specs)
        log.info("start", reason=f"{doing} {names}", **details)
