"""Put the daemon together, run it until its targets are finished, and keep systemd informed.

Requests that change things, such as `restart`, are taken on the private socket only.
"""

import asyncio
import gc
import math
import os
import signal
import socket
import sys
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack, closing, suppress
from functools import partial
from typing import Annotated

from aiohttp import web
from pydantic import BaseModel, Field, ValidationError

from vllm_supervisor import __version__
from vllm_supervisor.control import requests
from vllm_supervisor.daemon.driver import Driver, Tools
from vllm_supervisor.daemon.fleet import Fleet, Reloader
from vllm_supervisor.daemon.services import Services
from vllm_supervisor.daemon.settings import Settings, clash
from vllm_supervisor.daemon.sockets import DEFAULT_LISTEN, listen_in, listen_on_tcp
from vllm_supervisor.model import observations as seen
from vllm_supervisor.model.history import LONGEST_HOLD, LONGEST_NOTE, Control, ControlRecord
from vllm_supervisor.model.launch import Endpoint
from vllm_supervisor.model.states import Ending, UsageError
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
from vllm_supervisor.system.waiting import wait_for_event
from vllm_supervisor.vllm.secrets import general_redactor

Words = Annotated[str, Field(max_length=LONGEST_NOTE)]


class Order(BaseModel):
    control: Control
    target: str
    seconds: Annotated[float, Field(ge=0, le=LONGEST_HOLD)] | None = None  # of a hold or a drain
    by: Words | None = None
    note: Words | None = None

    @property
    def request(self) -> seen.Request:
        match self.control:
            case Control.HOLD:
                return seen.HoldRequested(self.seconds or 0, self.by, self.note)
            case Control.RESUME:
                return seen.ResumeRequested()
            case Control.RESTART:
                return seen.RestartRequested(self.seconds)
            case Control.RESET:
                return seen.ResetRequested()


def add_controls(app: web.Application, fleet: Fleet, tools: Tools) -> None:
    async def control(request: web.Request) -> web.Response:
        try:
            order = Order.model_validate_json(await request.read())
        except ValidationError:
            return _refused("the request is not understood", 400)
        if not (driver := fleet.drivers.get(order.target)):
            return _refused("it is not being supervised at the moment; see `status`", 404)
        if not isinstance(driver, Driver):
            return _refused("this node only follows; ask the supervisor of node 0", 409)
        if refusal := requests.refusal(driver.target, order.request):
            return _refused(refusal, 409)
        return web.json_response({"plan": _carry_out(order, driver, tools)})

    app.router.add_post("/api/v1/control", control)


def _refused(why: str, status: int) -> web.Response:
    return web.json_response({"refusal": why}, status=status)


def _carry_out(order: Order, driver: Driver, tools: Tools) -> str:
    target, request = driver.target, order.request
    plan = requests.plan(target, request)
    record = ControlRecord(target.name, tools.clock(), order.control, plan, order.by, order.note)
    tools.store.save_control(record)
    details = {"control": order.control, "by": order.by, "note": order.note}
    tools.log.info("control", reason=plan, target=target.name, **details)
    target.counters.controls[order.control] += 1
    driver.feed(request)
    driver.feed(seen.Tick())  # so that it has taken effect when the operator has the answer
    return plan


_OUTPUT_WAIT = 5  # seconds between reports of lost output, and to wait for its reader at exit
_EXTENSION = 30  # seconds more that systemd grants a start or a stop, renewed while we are alive
_LONGEST_STATUS = 300
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGQUIT)
FORWARDED_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGWINCH)
_TICK = 1  # seconds; a change of state does not wait for it
_LAST_NOTIFICATIONS = 5  # seconds left for notification hooks once we are told to stop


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


async def supervise(settings: Settings, reread: Callable[[], Settings]) -> Ending:
    """Run the daemon. Raises UsageError, but only before anything is launched."""
    # What has been imported stays. Without it a full collection is quick, and can come more often,
    # or the garbage of every refused connection during a start would stay for hours.
    gc.freeze()
    gc.set_threshold(gc.get_threshold()[0], 2, 2)
    writers = standard_writers()
    readable, colour = os.isatty(2), wants_colour(sys.stderr)
    log = event_log(writers[1].write_line, readable=readable, colour=colour)
    capture_library_logs(log)
    state = StateDirectory.at(settings.state_dir)

    def warn(reason: str) -> None:
        log.warning("store", reason=reason)

    async with AsyncExitStack() as stack:
        public = stack.enter_context(listen_on_tcp(settings.listen))
        host, port = public.getsockname()[:2]
        if any(clash(spec.binds, Endpoint(host, port)) for spec in settings.specs):
            raise UsageError(f"--listen is for the supervisor's own port; {port} is the server's")
        stack.enter_context(state.claimed())
        store = stack.enter_context(closing(Store(state.database, settings.policy.retention, warn)))
        store.mask_earlier_records(general_redactor(settings.policy))
        if private := listen_in(state, warn):
            stack.enter_context(private)
        children = stack.enter_context(Children())
        ownership = (NoOwnership if settings.observe else OwnershipFiles)(state.containers)
        services = Services(settings, store, ownership, children, writers, log)
        stack.push_async_callback(services.tools.hooks.close)
        daemon = _Daemon(Fleet(settings, services), reread, services.tools)
        listen = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        _announce_start(settings, state, listen, log)
        for listener, app in daemon.applications(public, private).items():
            runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
            await runner.setup()
            stack.push_async_callback(runner.cleanup)
            await web.SockSite(runner, listener).start()
        stack.callback(asyncio.create_task(report_lost_output(writers, log)).cancel)
        await daemon.run(asyncio.create_task(services.clear_leftovers()))
    await flush_output(writers, log)
    return daemon.fleet.ending


class _Daemon:
    def __init__(self, fleet: Fleet, reread: Callable[[], Settings], tools: Tools) -> None:
        self.fleet, self._tools, self._reloader = fleet, tools, Reloader(fleet, reread, tools.log)
        self._notifier, self._is_ready = SystemdNotifier(), False
        self._exit_by = math.inf
        handle = asyncio.get_running_loop().add_signal_handler
        for number in STOP_SIGNALS:
            handle(number, self._stop, number)
        for number in FORWARDED_SIGNALS:
            handle(number, self._forward, number)
        handle(signal.SIGHUP, self._reloader.wanted.set)

    def applications(
        self, public: socket.socket, private: socket.socket | None
    ) -> dict[socket.socket, web.Application]:
        fleet = self.fleet
        metrics = Metrics(fleet.readings, self._vitals).text
        apps = {public: application(partial(self._status, fleet.public_statuses), metrics)}
        if private:
            apps[private] = application(partial(self._status, fleet.statuses), metrics)
            add_controls(apps[private], fleet, self._tools)
        return apps

    async def run(self, clearing: asyncio.Task[None]) -> None:
        fleet = self.fleet
        fleet.configure(fleet.settings)
        while not clearing.done():
            self._notify()
            await asyncio.wait([clearing], timeout=_TICK)
        clearing.result()
        reloader = asyncio.create_task(self._reloader.run())
        fleet.tend()
        while not fleet.is_finished or self._awaits_hooks():
            await wait_for_event(fleet.changed, min(_TICK, self._notifier.period))
            self._notify()  # first, so that systemd is left with a finished target's last state
            fleet.tend()
        reloader.cancel()

    def _stop(self, number: int) -> None:
        self._exit_by = min(self._exit_by, self._tools.clock() + _LAST_NOTIFICATIONS)
        self.fleet.stop(number)

    def _awaits_hooks(self) -> bool:
        """Whether to wait for hooks, which may be announcing that we have just given up."""
        return self._tools.hooks.are_busy and self._tools.clock() < self._exit_by

    def _status(self, statuses: Callable[[], list[TargetStatus]]) -> Status:
        targets = tuple(statuses())
        return Status(targets, self._tools.clock(), reload_problem=self._reloader.problem)

    def _vitals(self) -> Vitals:
        reloader = self._reloader
        is_saved = not self._tools.store.is_behind
        return Vitals(self.fleet.heartbeat_age, not reloader.problem, reloader.results, is_saved)

    def _notify(self) -> None:
        """Update systemd. A unit that wraps one server is ready once that server serves."""
        fleet = self.fleet
        if not self._notifier.is_enabled:
            return
        drivers = fleet.drivers.values()
        wraps = not fleet.settings.from_file and fleet.settings.specs[0].launch
        self._is_ready |= not wraps or any(driver.has_come_up for driver in drivers)
        status = systemd_status(fleet.public_statuses())  # systemd shows it to every user
        if self._reloader.problem:
            status = f"the last reload failed; {status}"
        self._notifier.send(status, ready=self._is_ready, stopping=fleet.is_stopping)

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
