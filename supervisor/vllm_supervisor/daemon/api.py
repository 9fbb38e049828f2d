"""The requests that change things. Only the private socket takes them."""

from typing import Annotated

from aiohttp import web
from pydantic import BaseModel, Field, ValidationError

from vllm_supervisor.control import requests
from vllm_supervisor.daemon.driver import Driver, Tools
from vllm_supervisor.daemon.fleet import Fleet
from vllm_supervisor.model import observations as seen
from vllm_supervisor.model.history import LONGEST_HOLD, LONGEST_NOTE, Control, ControlRecord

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
