"""Put the daemon together, and run it until its targets are finished."""

import asyncio
import os
import signal
import socket
from collections.abc import Callable
from contextlib import AsyncExitStack, closing
from dataclasses import replace

from vllm_supervisor import __version__
from vllm_supervisor.daemon.fleet import Fleet
from vllm_supervisor.daemon.listeners import (
    DEFAULT_LISTEN,
    address_of,
    listen_in,
    listen_on_tcp,
    serving,
)
from vllm_supervisor.daemon.output import flush, report_losses
from vllm_supervisor.daemon.services import Services
from vllm_supervisor.daemon.settings import Settings, clash
from vllm_supervisor.daemon.systemd import Notifier, summary
from vllm_supervisor.model.errors import UsageError
from vllm_supervisor.model.launch import Endpoint
from vllm_supervisor.report.events import Log, capture_library_logs, event_log
from vllm_supervisor.store.custody import CustodyFiles
from vllm_supervisor.store.directory import StateDirectory
from vllm_supervisor.store.store import Store
from vllm_supervisor.system.children import Children
from vllm_supervisor.system.outlet import standard_outlets
from vllm_supervisor.system.waiting import Errand, hear

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGQUIT)
FORWARDED_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGWINCH)
_TICK = 0.25  # seconds
_RELOAD_SECONDS = 30


async def supervise(settings: Settings, reread: Callable[[], Settings]) -> bool:
    """Returns whether it gave up. Raises UsageError before anything is launched."""
    outlets = standard_outlets()
    readable = os.isatty(2)
    colour = readable and not os.environ.get("NO_COLOR")
    log = event_log(outlets[1].write_line, readable=readable, colour=colour)
    capture_library_logs(log)
    state = StateDirectory.at(settings.state_dir)

    async with AsyncExitStack() as stack:
        public = stack.enter_context(listen_on_tcp(settings.listen))
        _refuse_a_server_s_port(settings, public)
        stack.enter_context(state.claimed())
        store = Store(
            state.database,
            settings.policy.retention,
            lambda reason: log.warning("store", reason=reason),
        )
        stack.enter_context(closing(store))
        private = stack.enter_context(listen_in(state))
        children = stack.enter_context(Children())
        services = Services(settings, store, CustodyFiles(state.containers), children, outlets, log)
        daemon = _Daemon(Fleet(settings, services), reread, log)
        _announce_start(settings, state, public, log)
        await stack.enter_async_context(serving(daemon.fleet, public, private))
        stack.callback(asyncio.create_task(report_losses(outlets, log)).cancel)
        await daemon.run(asyncio.create_task(services.clear_leftovers()))
    await flush(outlets, log)
    return daemon.fleet.gave_up


class _Daemon:
    def __init__(self, fleet: Fleet, reread: Callable[[], Settings], log: Log) -> None:
        self.fleet, self._reread, self._log = fleet, reread, log
        self._notifier, self._is_ready = Notifier(), False
        self._reload_wanted, self._reload_failed = asyncio.Event(), False
        handle = asyncio.get_running_loop().add_signal_handler
        for number in STOP_SIGNALS:
            handle(number, fleet.stop, number)
        for number in FORWARDED_SIGNALS:
            handle(number, self._forward, number)
        handle(signal.SIGHUP, self._reload_wanted.set)

    async def run(self, clearing: asyncio.Task[None]) -> None:
        fleet = self.fleet
        fleet.configure(fleet.settings)
        while not clearing.done():
            self._notify()
            await asyncio.wait([clearing], timeout=_TICK)
        clearing.result()
        reloader = asyncio.create_task(self._reload_on_request())
        fleet.tend()
        while not fleet.is_finished:
            await hear(fleet.changed, _TICK)
            self._notify()  # first, so that systemd is left with a finished target's last state
            fleet.tend()
        reloader.cancel()

    def _notify(self) -> None:
        """A unit that wraps one server has started once that serves, so others can follow it."""
        fleet = self.fleet
        if not self._notifier.is_heard:
            return
        drivers = fleet.drivers.values()
        wraps = not fleet.settings.from_file and fleet.settings.specs[0].launch
        self._is_ready |= not wraps or any(driver.has_come_up for driver in drivers)
        status = summary(fleet.statuses())
        if self._reload_failed:
            status = f"the last reload failed; {status}"
        self._notifier.beat(status, ready=self._is_ready, stopping=fleet.is_stopping)

    def _forward(self, number: int) -> None:
        for driver in self.fleet.drivers.values():
            driver.forward(number)

    async def _reload_on_request(self) -> None:
        errand = Errand()  # the files may be on a mount that hangs
        while await self._reload_wanted.wait():
            self._reload_wanted.clear()
            self._reload_failed = True
            try:
                self._adopt(await errand.run(self._reread, _RELOAD_SECONDS))
                self._reload_failed = False
            except (UsageError, TimeoutError) as error:
                problem = str(error) or "the files cannot be read in time"
                self._log.error("reload", reason=f"{problem}; going on as before")
            except Exception:
                self._log.exception("internal-error", reason="while reloading")

    def _adopt(self, new: Settings) -> None:
        old = self.fleet.settings
        if self.fleet.is_stopping:
            return
        fixed = {key: getattr(old, key) for key in ("listen", "state_dir", "docker_host")}
        if changed := [key for key, value in fixed.items() if getattr(new, key) != value]:
            self._log.warning("reload", reason=f"{', '.join(changed)} can change only at a restart")
        self.fleet.configure(replace(new, **fixed))
        self.fleet.tend()
        self._log.info("reload", reason="the policy and the targets have been read again")


def _refuse_a_server_s_port(settings: Settings, listener: socket.socket) -> None:
    ours = Endpoint(*listener.getsockname()[:2])
    if any(clash(spec.binds, ours) for spec in settings.specs):
        raise UsageError(f"--listen is for the supervisor's own port; {ours.port} is the server's")


def _announce_start(
    settings: Settings, state: StateDirectory, listener: socket.socket, log: Log
) -> None:
    listen = address_of(listener)
    details = {"version": __version__, "listen": listen, "state_dir": str(state.path)}
    if settings.listen is None and listen != DEFAULT_LISTEN:
        log.warning("start", reason=f"{DEFAULT_LISTEN} is taken; see --listen", **details)
    else:
        names = ", ".join(spec.name for spec in settings.specs)
        log.info("start", reason=f"supervising {names}", **details)
