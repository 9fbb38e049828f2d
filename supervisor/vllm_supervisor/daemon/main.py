"""Put the daemon together, and run it until its target is finished."""

import asyncio
import os
import signal
import socket
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial

from aiohttp import web

from vllm_supervisor import __version__
from vllm_supervisor.control.target import Target
from vllm_supervisor.daemon.clock import Clock
from vllm_supervisor.daemon.driver import Driver
from vllm_supervisor.daemon.listeners import DEFAULT_LISTEN, address_of, listen_in, listen_on_tcp
from vllm_supervisor.model.footprint import Footprint
from vllm_supervisor.model.history import History
from vllm_supervisor.model.launch import Launch
from vllm_supervisor.model.observations import StopRequested
from vllm_supervisor.model.status import TargetStatus
from vllm_supervisor.policy.schema import Policy
from vllm_supervisor.probes.gpus import GpuReader
from vllm_supervisor.probes.stacks import StackReader
from vllm_supervisor.report.events import Log, event_log
from vllm_supervisor.report.http import application
from vllm_supervisor.report.metrics import Metrics
from vllm_supervisor.runtimes.base import Runtime
from vllm_supervisor.runtimes.process import ProcessRuntime
from vllm_supervisor.store.directory import StateDirectory
from vllm_supervisor.store.store import Store
from vllm_supervisor.system.children import Children
from vllm_supervisor.system.outlet import Outlet, standard_outlets

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGQUIT)
FORWARDED_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGWINCH)


@dataclass(frozen=True)
class Settings:
    name: str
    launch: Launch
    policy: Policy
    state: StateDirectory
    listen: str | None = None
    url: str | None = None


async def supervise(settings: Settings) -> bool:
    """Returns whether it gave up. Raises UsageError before anything is launched."""
    outlets = standard_outlets()
    readable = os.isatty(2)
    colour = readable and not os.environ.get("NO_COLOR")
    log = event_log(outlets[1].write_line, readable=readable, colour=colour)

    with ExitStack() as stack:
        public = stack.enter_context(listen_on_tcp(settings.listen))
        stack.enter_context(settings.state.claimed())
        store = Store(settings.state.database, lambda reason: log.warning("store", reason=reason))
        stack.enter_context(closing(store))
        private = stack.enter_context(listen_in(settings.state))
        children = stack.enter_context(Children())

        driver, runtime = _assemble(settings, store, children, outlets, log)
        _handle_signals(driver, runtime, log)
        _announce_start(settings, public, log)
        server = await _serve_http(driver, settings.policy, [public, private])
        watch = asyncio.create_task(_report_dropped_output(outlets, log))
        gave_up = await driver.run()
        watch.cancel()
        await server.cleanup()
    for outlet in outlets:
        await outlet.drain(down_to=0, stalled_after=5)
    return gave_up


def _assemble(
    settings: Settings, store: Store, children: Children, outlets: tuple[Outlet, Outlet], log: Log
) -> tuple[Driver, Runtime]:
    name, gpus = settings.name, GpuReader()
    target = Target(
        name,
        settings.policy,
        settings.launch,
        history=store.histories.get(name, History()),
        stays_alive=os.getpid() == 1,  # our exit would only have the container restarted
        has_url=settings.url is not None,
    )
    leftovers = store.footprints.get(name, Footprint())
    remember = partial(store.save_footprint, name)
    runtime = ProcessRuntime(settings.policy, children, gpus, outlets, leftovers, remember)
    driver = Driver(
        target,
        runtime,
        url=settings.url,
        stacks=StackReader(children),
        gpus=gpus,
        store=store,
        log=log,
        clock=Clock(),
    )
    return driver, runtime


def _handle_signals(driver: Driver, runtime: Runtime, log: Log) -> None:
    handle = asyncio.get_running_loop().add_signal_handler
    for number in STOP_SIGNALS:
        handle(number, driver.feed, StopRequested(number))
    for number in FORWARDED_SIGNALS:
        handle(number, runtime.forward, number)
    handle(
        signal.SIGHUP, partial(log.info, "signal", reason="SIGHUP is ignored: it would end vLLM")
    )


def _announce_start(settings: Settings, listener: socket.socket, log: Log) -> None:
    listen = address_of(listener)
    details = {"version": __version__, "listen": listen, "state_dir": str(settings.state.path)}
    if settings.listen is None and listen != DEFAULT_LISTEN:
        log.warning("start", reason=f"{DEFAULT_LISTEN} is taken; see --listen", **details)
    else:
        log.info("start", reason=f"supervising {settings.name}", **details)


async def _serve_http(
    driver: Driver, policy: Policy, sockets: list[socket.socket]
) -> web.AppRunner:
    def statuses() -> list[TargetStatus]:
        return [driver.status()]

    app = application(statuses, Metrics(statuses, policy).registry)
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
    await runner.setup()
    for listener in sockets:
        await web.SockSite(runner, listener).start()
    return runner


async def _report_dropped_output(outlets: tuple[Outlet, Outlet], log: Log) -> None:
    reported = 0
    while True:
        await asyncio.sleep(5)
        if (dropped := sum(outlet.dropped for outlet in set(outlets))) > reported:
            log.warning("output", reason=f"{dropped} bytes dropped so far: the reader has stalled")
            reported = dropped
