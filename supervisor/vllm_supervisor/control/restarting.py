"""A restart that the operator has asked for: turn unready, let requests finish, then stop."""

from dataclasses import replace
from signal import SIGTERM

from vllm_supervisor.control import lifecycle
from vllm_supervisor.control.target import Actions, Drain, Target, Task
from vllm_supervisor.detect.state import ServerState
from vllm_supervisor.model.actions import Announce
from vllm_supervisor.model.history import History
from vllm_supervisor.model.states import State


def restart(
    target: Target, why: str, drain_seconds: float, now: float, before_reset: History | None = None
) -> Actions:
    """While watching or waiting."""
    target.restart_wanted, target.relaunch_asked = None, True
    target.pause, target.launch_at = 0, now
    drains = drain_seconds > 0 and may_have_requests(target)
    yield from target.enter(State.RECOVERING, why, now)
    if drains:
        first = target.drain or Drain(why, now, now)
        target.drain = Drain(
            why, first.since, now + drain_seconds, first.before_reset or before_reset
        )
    elif target.task is Task.WATCHING:
        yield from _replace_server(target, now)


def call_off(target: Target) -> None:
    """Whatever has been asked for and has not touched the server yet."""
    target.restart_wanted, target.reset_wanted = None, False
    if target.task is Task.WATCHING and target.drain:
        if before := target.drain.before_reset:
            target.history = replace(target.history, remedies=before.remedies, cases=before.cases)
        target.drain, target.relaunch_asked = None, False


def may_have_requests(target: Target) -> bool:
    """That can finish: in a stall or a pause there is nothing to wait for."""
    is_up = target.task is Task.WATCHING and target.has_served and not target.postponed
    return is_up and not target.is_doubted and not (target.server and target.server.held)


def keep_draining(target: Target, server: ServerState, drain: Drain, now: float) -> Actions:
    if target.obstacle:
        call_off(target)
        yield Announce("drained", f"the restart is called off: {target.obstacle}", "warning")
        return
    counts = [engine.requests for engine in server.engines.values()]
    left = None if None in counts else sum(filter(None, counts))
    noticed = server.scraped_at >= drain.since + target.policy.stop.unready_for
    if noticed and left == 0:
        yield Announce("drained", "no request is left")
    elif not may_have_requests(target):
        yield Announce("drained", "its requests do not advance", "warning")
    elif now >= drain.until:
        yield Announce("drained", f"the time is up; {_requests(left)}", "warning")
    else:
        yield from target.enter(State.RECOVERING, f"{drain.why}; draining, {_requests(left)}", now)
        return
    yield from target.enter(State.RECOVERING, drain.why, now)
    yield from _replace_server(target, now)


def _requests(count: int | None) -> str:
    if count is None:
        return "its requests cannot be counted"
    return "1 request left" if count == 1 else f"{count} requests left"


def _replace_server(target: Target, now: float) -> Actions:
    # A container is stopped once its successor is ready, unless a hook must run between the two.
    if target.launch.container and not lifecycle.hooks_before_relaunch(target):
        yield from lifecycle.relaunch(target, now)
    else:
        yield from lifecycle.stop_gracefully(target, SIGTERM)
