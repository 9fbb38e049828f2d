"""Say so when output could not be passed on."""

import asyncio

from vllm_supervisor.report.events import Log
from vllm_supervisor.system.outlet import Outlet

_EVERY = 5  # seconds


async def report_losses(outlets: tuple[Outlet, Outlet], log: Log) -> None:
    reported = 0
    while True:
        await asyncio.sleep(_EVERY)
        if (lost := _dropped(outlets)) > reported:
            _report(lost, log)
            reported = lost


async def flush(outlets: tuple[Outlet, Outlet], log: Log) -> None:
    """Before we exit: wait for readers that still read."""
    stdout, stderr = outlets
    await stdout.drain(down_to=0, stalled_after=_EVERY)
    if lost := stdout.held + _dropped(outlets):
        _report(lost, log)
    await stderr.drain(down_to=0, stalled_after=_EVERY)


def _dropped(outlets: tuple[Outlet, Outlet]) -> int:
    return sum(outlet.dropped for outlet in set(outlets))  # the two may be one


def _report(lost: int, log: Log) -> None:
    log.warning("output", reason=f"{lost} bytes lost so far: their reader has stalled or gone")
