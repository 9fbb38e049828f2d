"""Put the daemon together, and run it until its target is finished."""

import asyncio
import os
import signal
import socket
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from aiohttp import web

from vllm_supervisor import __version__
from vllm_supervisor.control.target import Target
from vllm_supervisor.daemon.clock import Clock
from vllm_supervisor.daemon.driver import Driver
from vllm_supervisor.daemon.listeners import DEFAULT_LISTEN, address_of, listen_in, listen_on_tcp
from vllm_supervisor.daemon.output import flush, report_losses
from vllm_supervisor.model.errors import UsageError
from vllm_supervisor.model.history import History
from vllm_supervisor.model.launch import Launch
from vllm_supervisor.model.observations import StopRequested
from vllm_supervisor.model.status import TargetStatus
from vllm_supervisor.policy.schema import Policy
from vllm_supervisor.probes.companions import CompanionLog
from vllm_supervisor.probes.gpus import GpuReader
from vllm_supervisor.probes.stacks import StackReader
from vllm_supervisor.report.events import Log, capture_library_logs, event_log
from vllm_supervisor.report.http import application
from vllm_supervisor.report.metrics import Metrics
from vllm_supervisor.runtimes.base import Runtime
from vllm_supervisor.runtimes.holdings import Holdings
from vllm_supervisor.runtimes.process import ProcessRuntime
from vllm_supervisor.store.directory import StateDirectory
from vllm_supervisor.store.store import Store
from vllm_supervisor.system.children import Children
from vllm_supervisor.system.outlet import standard_outlets
from vllm_supervisor.vllm.command import Command
from vllm_supervisor.vllm.settings import endpoint_of, states_its_address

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
    companion_logs: tuple[Path, ...] = ()


async def supervise(settings: Settings) -> bool:
    """Returns whether it gave up. Raises UsageError before anything is launched."""
    outlets = standard_outlets()
    readable = os.isatty(2)
    colour = readable and not os.environ.get("NO_COLOR")
    log = event_log(outlets[1].write_line, readable=readable, colour=colour)
    capture_library_logs(log)

    with ExitStack() as stack:
        public = stack.enter_context(listen_on_tcp(settings.listen))
        _refuse_the_server_s_own_port(settings, public)
        stack.enter_context(settings.state.claimed())
        store = Store(
            settings.state.database,
            settings.policy.retention,
            lambda reason: log.warning("store", reason=reason),
        )
        stack.enter_context(closing(store))
        private = stack.enter_context(listen_in(settings.state))
        children = stack.enter_context(Children())

        gpus = GpuReader()
        leftovers = [
            Holdings(settings.policy, gpus, partial(store.save_footprint, name), footprint)
            for name, footprint in store.footprints.items()
        ]
        remember = partial(store.save_footprint, settings.name)
        new_holdings = partial(Holdings, settings.policy, gpus, remember)
        runtime = ProcessRuntime(settings.policy.stop, children, outlets, new_holdings, leftovers)
        driver = Driver(
            _target(settings, store),
            runtime,
            url=settings.url,
            stacks=StackReader(children),
            gpus=gpus,
            companions=[CompanionLog(path) for path in settings.companion_logs],
            store=store,
            log=log,
            clock=Clock(),
        )
        _handle_signals(driver, runtime, log)
        _announce_start(settings, public, log)
        server = await _serve_http(driver, settings.policy, [public, private])
        watch = asyncio.create_task(report_losses(outlets, log))
        await _clear(leftovers, settings.policy, log)
        gave_up = await driver.run()
        watch.cancel()
        await server.cleanup()
    await flush(outlets, log)
    return gave_up


def _target(settings: Settings, store: Store) -> Target:
    return Target(
        settings.name,
        settings.policy,
        settings.launch,
        history=store.histories.get(settings.name, History()),
        stays_alive=os.getpid() == 1,  # our exit would only have the container restarted
        has_url=settings.url is not None,
    )


def _refuse_the_server_s_own_port(settings: Settings, listener: socket.socket) -> None:
    command = Command(settings.launch, settings.policy.command_line)
    endpoint = endpoint_of(command) if states_its_address(command) else None
    host, port = listener.getsockname()[:2]
    if endpoint and not endpoint.unix_socket and endpoint.port == port:
        hosts = {host, endpoint.host.replace("localhost", "127.0.0.1")}
        if len(hosts) == 1 or hosts & {"0.0.0.0", "::"}:
            raise UsageError(f"--listen is for the supervisor's own port; {port} is the server's")


async def _clear(leftovers: list[Holdings], policy: Policy, log: Log) -> None:
    for holdings in leftovers:
        if pids := await holdings.find_leftovers():
            log.warning(
                "leftovers", reason="ending the server of a supervisor that died", pids=pids
            )
        await holdings.release(signal.SIGTERM, policy.stop.failed_grace)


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
