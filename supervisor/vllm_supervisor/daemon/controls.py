"""The private socket in the state directory, and the operator's requests that it takes."""

import asyncio
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Annotated

from aiohttp import web
from pydantic import BaseModel, Field, ValidationError

from vllm_supervisor.control import requests
from vllm_supervisor.daemon.driver import Driver, Tools
from vllm_supervisor.daemon.fleet import Fleet
from vllm_supervisor.daemon.sockets import listen_in
from vllm_supervisor.daemon.upgrade import Upgrade
from vllm_supervisor.model import observations as seen
from vllm_supervisor.model.history import LONGEST_HOLD, LONGEST_NOTE, Control, ControlRecord
from vllm_supervisor.model.states import UsageError
from vllm_supervisor.store.directory import StateDirectory
from vllm_supervisor.store.store import Store
from vllm_supervisor.system.waiting import BlockingCalls

_CHECK_INTERVAL = 5  # seconds between looks at the socket's file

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


def add_controls(app: web.Application, fleet: Fleet, tools: Tools, upgrade: Upgrade) -> None:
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

    async def give_way(_: web.Request) -> web.Response:
        try:
            return web.json_response({"version": await upgrade.prepare()})
        except UsageError as error:
            return _refused(str(error), 409)

    async def send_trial(_: web.Request) -> web.Response:
        return web.json_response({"results": await tools.notifier.send_trial()})

    app.router.add_post("/api/v1/control", control)
    app.router.add_post("/api/v1/test-notify", send_trial)
    app.router.add_post("/api/v1/upgrade", give_way)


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


class ControlSocket:
    """The state directory's lock and its socket. Both come back if somebody deletes them."""

    def __init__(self, directory: StateDirectory, warn: Callable[[str], None]) -> None:
        """Raises UsageError."""
        self._directory, self._warn = directory, warn
        self._lock = ExitStack()
        self._lock.enter_context(directory.claimed())

    def close(self) -> None:
        self._lock.close()

    async def serve(self, runner: web.AppRunner, store: Store) -> asyncio.Task[None]:
        """Start to listen, and return the task that keeps it so. Raises UsageError."""
        site = await self._listen(runner)
        return asyncio.create_task(self._keep(site, runner, store))

    async def _listen(self, runner: web.AppRunner) -> web.SockSite | None:
        if not (listener := listen_in(self._directory, self._warn)):
            return None
        await (site := web.SockSite(runner, listener)).start()
        return site

    async def _keep(self, site: web.SockSite | None, runner: web.AppRunner, store: Store) -> None:
        blocking, path = BlockingCalls(), self._directory.control_socket  # its disk may hang
        while site:
            await asyncio.sleep(_CHECK_INTERVAL)
            with suppress(OSError):  # TimeoutError is one
                if await blocking.run(path.exists, _CHECK_INTERVAL):
                    continue
                self._warn(f"{path} has been deleted, and is made again")
                await site.stop()
                self._lock.close()
                try:
                    self._lock.enter_context(self._directory.claimed())
                    site = await self._listen(runner)
                except UsageError as error:
                    self._warn(str(error))
                    return
                store.save_again()
