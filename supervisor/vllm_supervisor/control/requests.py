"""An operator's requests: which are refused, what the operator is told, holds, and draining."""

from dataclasses import replace
from signal import SIGTERM

from vllm_supervisor.control.phases import (
    Collecting,
    Done,
    Draining,
    Launching,
    Pending,
    Running,
    Stopping,
)
from vllm_supervisor.control.status import requests_left
from vllm_supervisor.control.target import Actions, Target
from vllm_supervisor.model import observations as seen
from vllm_supervisor.model.actions import Announce
from vllm_supervisor.model.history import Hold
from vllm_supervisor.model.states import State, duration


def refusal(target: Target, request: seen.Request) -> str | None:
    """Why the request cannot be carried out, or None if it can."""
    phase, restart, published = target.phase, target.restart, target.published
    is_exiting = restart is not None and restart.pause is None and not target.stays_alive
    if target.requests.stop_signal or isinstance(phase, Done) or is_exiting:
        return "the supervisor is stopping"
    match request:
        case seen.RestartRequested() | seen.ResetRequested() if target.observing:
            return "it is only observed, so nothing is changed"
        case seen.RestartRequested() if target.suspension or published.state is State.STOPPED:
            return published.reason
        case seen.RestartRequested() if isinstance(phase, Pending):
            return target.unreachable or published.reason
        case seen.RestartRequested() if isinstance(phase, Launching):
            return "it is being launched just now"
        case seen.RestartRequested():
            return target.unreachable
        case seen.ResetRequested() if not runs_as_given(target):
            return target.unreachable
    return None


def plan(target: Target, request: seen.Request) -> str:
    """What will come of a request that is not refused. Call it before the target gets it."""
    match request:
        case seen.HoldRequested(seconds):
            return _hold_plan(target, seconds)
        case seen.ResumeRequested():
            return "supervision goes on" if target.history.hold else "it was not held"
        case seen.RestartRequested(drain):
            return _restart_plan(target, target.policy.stop.drain if drain is None else drain)
        case seen.ResetRequested():
            return _reset_plan(target)


def _hold_plan(target: Target, seconds: float) -> str:
    held = f"held for {duration(seconds)}: it is watched, but neither stopped nor relaunched"
    if isinstance(target.phase, Draining) or target.requests.wants_relaunch:
        return f"{held}; the restart is called off"
    is_under_way = isinstance(target.phase, Stopping) or target.restarts_on_request
    return f"{held}; what is under way is seen through" if is_under_way else held


def _restart_plan(target: Target, drain: float) -> str:
    if drain and may_have_requests(target):
        least = duration(min(target.policy.stop.unready_for, drain))
        return f"unready now; restarting it once it is idle, in {least} to {duration(drain)}"
    if isinstance(target.phase, Collecting | Stopping):
        return "it is being stopped, and is relaunched as soon as that is over"
    return "restarting it now"


def _reset_plan(target: Target) -> str:
    if target.suspension:
        return f"{target.suspension}; the reset follows when that is over"
    if runs_as_given(target):
        return "it runs as given and is left alone; its budget is full again"
    if target.published.state is State.STOPPED:
        return "the original is put back if need be, and stays stopped"
    return f"{_restart_plan(target, target.policy.stop.drain)}, as given and with a full budget"


def runs_as_given(target: Target) -> bool:
    """Whether a reset has nothing to restart."""
    match target.phase:
        case Launching(instance) | Running(instance, verdict=None) | Draining(instance):
            return instance.launch == target.launch and not target.next_launch
    return False


def hold(target: Target, request: seen.HoldRequested, now: float) -> Actions:
    since = target.history.hold.since if target.history.hold else now
    new = Hold(since, now + request.seconds, request.by, request.note)
    target.history = replace(target.history, hold=new)
    yield Announce("hold", f"hands off for {duration(request.seconds)}", "warning")


def resume(target: Target, reason: str, now: float) -> Actions:
    """End a hold. A stall so far may be the operator's doing, so all deadlines start again."""
    if target.history.hold:
        target.history, target.resumed_at = replace(target.history, hold=None), now
        if target.server:
            target.server.restart_clocks(now)
        yield Announce("resume", reason)


def may_have_requests(target: Target) -> bool:
    """Whether requests could finish. In a stall or a pause there is nothing to wait for."""
    match target.phase:
        case Running(instance, verdict=None) | Draining(instance):
            server, is_down = instance.server, instance.server.refuses_connections
            has_served = instance.has_served or (instance.was_serving and not is_down)
            return has_served and not instance.judgement.doubt and not server.paused
    return False


def drains_before_stop(target: Target) -> bool:
    """Ctrl-C means now. And an observed server ends as it would without us."""
    is_gentle = target.requests.stop_signal == SIGTERM and not target.observing
    return is_gentle and may_have_requests(target)


def end_of_drain(target: Target, drain: Draining, now: float) -> Announce | None:
    """Why the drain is over, or None if it goes on."""
    server = drain.instance.server
    counts = {engine.requests for engine in server.engines.values()}
    if target.is_ending_its_server:
        # With no time to wait for balancers, look for requests that the gauges do not show yet.
        clients = server.traffic.connections
        is_idle = not clients and counts <= ({0} if clients is None else {0, None})
        is_idle &= server.scraped_at > drain.since
    else:
        is_idle = (
            counts == {0} and server.scraped_at >= drain.since + target.policy.stop.unready_for
        )
    if is_idle:
        return Announce("drained", "no request is left")
    if not may_have_requests(target):
        return Announce("drained", "its requests do not advance", "warning")
    if now >= drain.until:
        return Announce("drained", f"the time is up; {requests_left(server)}", "warning")
    return None
