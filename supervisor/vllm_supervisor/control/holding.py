"""An operator's hold: we look on, and neither judge, stop nor relaunch."""

from dataclasses import replace

from vllm_supervisor.control.restarting import call_off
from vllm_supervisor.control.target import Actions, Target
from vllm_supervisor.model.actions import Announce
from vllm_supervisor.model.diagnosis import Diagnosis
from vllm_supervisor.model.history import Hold
from vllm_supervisor.model.observations import HoldRequested
from vllm_supervisor.model.states import State, duration


def hold(target: Target, request: HoldRequested, now: float) -> Actions:
    """It also calls off a restart that has not touched the server yet."""
    since = target.history.hold.since if target.history.hold else now
    new = Hold(since, now + request.seconds, request.by, request.note)
    target.history = replace(target.history, hold=new)
    call_off(target)
    yield Announce("hold", f"hands off for {duration(request.seconds)}", "warning")


def resume(target: Target, reason: str, now: float) -> Actions:
    """A stall so far may be the operator's doing, so it counts towards no deadline."""
    if target.history.hold:
        target.history = replace(target.history, hold=None)
        target.resumed_at = now
        if target.server:
            target.server.restart_clocks(now)
        yield Announce("resume", reason)


def resume_when_due(target: Target, now: float) -> Actions:
    if target.history.hold and now >= target.history.hold.until:
        yield from resume(target, "the hold has run out", now)


def postpone(target: Target, ending: Diagnosis, now: float) -> Actions:
    """The server has ended. Even what is left of it may be what the operator is looking at."""
    target.postponed, target.suspension = ending, None
    if target.drain:
        target.restart_wanted = 0
    target.pid = target.drain = target.forecast = None
    yield from target.enter(State.SUSPECT, ending.reason, now)
