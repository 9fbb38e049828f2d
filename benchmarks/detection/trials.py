"""One server's life: launch it, strike or load it, and collect what the watchers said."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, nullcontext

from benchmarks.detection.results import Alert, Outage, Trial
from benchmarks.detection.scenarios import OUTAGE, Healthy, Hung
from benchmarks.detection.server import PATIENCE, Broken, Lab, Server, Setup, launch
from benchmarks.detection.settings import GLIMPSE, HORIZON, US
from benchmarks.detection.strikes import freeze_rank_1
from benchmarks.detection.watchers import Panel

_CLOSELY_TIMED = 45  # seconds after a fault
_AFTERMATH = 6  # an alert that comes this soon after healthy work still belongs to it


def run_hung(lab: Lab, scenario: Hung) -> Iterator[Trial]:
    with ExitStack() as running:
        with lab.alone():
            server = running.enter_context(launch(lab, scenario.name, scenario.setup))
            panel = running.enter_context(Panel(server))
            struck_at = scenario.strike(server)
            server.remember_processes()
            if not lab.real:  # dozens are waiting, and their starts would crowd this one out
                lab.waiter.until(lambda: panel.has_fired(US, struck_at), _CLOSELY_TIMED)
        lab.waiter.until(lambda: panel.has_fired(US, struck_at), struck_at + HORIZON - time.time())
        longest_wait = server.longest_wait
        if not longest_wait:  # a server that still has clients must keep its speed
            server.give_way()
        left = struck_at + scenario.horizon - time.time()
        lab.waiter.until(lambda: panel.has_said_all(struck_at), left)
        yield Trial(
            name=scenario.name,
            title=scenario.title,
            hung=True,
            rank=scenario.rank,
            seconds=round(time.time() - struck_at, 1),
            alerts=panel.take_alerts(struck_at),
            is_cut_short=scenario.horizon == GLIMPSE,
            longest_wait=round(longest_wait, 1),
            warnings=_warnings(server, 0, struck_at),
        )


def run_healthy(lab: Lab, scenarios: Sequence[Healthy]) -> Iterator[Trial]:
    """One after the other on one server. Its start counts as a part of the first."""
    with ExitStack() as running:
        with lab.alone():
            server = running.enter_context(launch(lab, scenarios[0].name, scenarios[0].setup))
            panel = running.enter_context(Panel(server))
            planted = scenarios[0].setup.planted
            is_held_up = planted is not None and planted.at == "init"  # others may start meanwhile
            server.wait_for(server.struck_at if is_held_up else server.is_healthy, "the start")
        server.wait_until_up()
        for scenario in scenarios:
            with lab.alone() if scenario.is_busy else nullcontext():
                called_at = time.time()
                began = scenario.work(server) or called_at
                seconds = round(time.time() - began, 1)
            lab.waiter.sleep(_AFTERMATH)
            yield Trial(
                name=scenario.name,
                title=scenario.title,
                hung=False,
                seconds=seconds,
                alerts=panel.take_alerts(began),
                warnings=_warnings(server, called_at, began),
            )


def run_outage(lab: Lab) -> Iterator[Outage]:
    """We act, with no peer beside us. The client tries again as soon as a request fails."""
    with lab.alone(), launch(lab, OUTAGE, Setup(), acting=True) as server:
        struck_at = freeze_rank_1(server)
        if not lab.waiter.until(lambda: server.completes(1, timeout=30), PATIENCE):
            raise Broken("the server never came back")
        token_at = time.time()
        yield Outage(
            verdict=round(server.events("verdict")[0][0] - struck_at, 3),
            relaunch=round(server.events("launch")[-1][0] - struck_at, 3),
            next_token=round(token_at - struck_at, 3),
        )


def _warnings(server: Server, since: float, zero: float) -> list[Alert]:
    events = ((at, event) for at, event in server.events("warning") if at >= since)
    return [Alert(at=round(at - zero, 3), cause=event["warning"]) for at, event in events]
