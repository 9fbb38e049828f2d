"""Restarts that neither a failure nor an operator asks for.

A server that is found running may have an outdated command, or lack its remedies. Apart from that,
a healthy one is restarted only in the policy's maintenance window.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from random import Random

from vllm_supervisor.control.phases import Instance, Restart
from vllm_supervisor.control.target import Target
from vllm_supervisor.model.states import State
from vllm_supervisor.recover.loans import next_due

_AT_REST = (State.SERVING, State.HELD, State.STOPPED)
_IN_TROUBLE = (State.SUSPECT, State.RECOVERING, State.FAILED)


@dataclass(frozen=True)
class MaintenanceTurn:
    """The observation that the fleet lets this target go next, or no longer does."""

    is_granted: bool


def planned_restart(target: Target, instance: Instance, now: float) -> Restart | None:
    """Return the restart that is to begin now, if there is one."""
    if target.is_blocked or target.observing:
        return None
    server, is_down = instance.server, instance.server.refuses_connections
    if instance.is_outdated:  # first learn whether it has requests to finish
        is_known = instance.has_served or instance.judgement.doubt or server.paused or is_down
        is_late = now - server.launched_at >= target.policy.stop.drain
        if is_known or is_late or not server.has_http:
            return Restart("the command has changed")
    elif instance.cured_history and is_down and not server.was_up and server.up_at is None:
        return Restart("the new container is to have its remedies")
    elif target.has_maintenance_turn and _is_due(target, now):
        return Restart("the maintenance window is open", is_maintenance=True)
    return None


def next_maintenance(target: Target, now: float) -> float | None:
    """Return when a server that stays healthy is next restarted. It may be a moment ago."""
    window, launched_at = target.policy.maintenance, target.history.launched_at
    if not window or launched_at is None or target.observing:
        return None
    if target.published.state is not State.SERVING:
        return None
    reasons = [next_due(target.history)]
    if window.restart_every:  # less a window, or a daily restart would skip every other day
        reasons.append(launched_at + window.restart_every - window.length)
    if (due_at := min((at for at in reasons if at is not None), default=None)) is None:
        return None
    opens_at = next(at for at in window.openings(max(due_at, now)) if at > launched_at)
    # Replicas share a policy, and must not all go at once. Seeded, so that the time stands still.
    delay = Random(f"{target.name} {launched_at}").random() * window.length / 2
    return max(opens_at + delay, due_at)


def whose_turn(targets: Sequence[Target], now: float) -> str | None:
    """Name the one target that may restart for maintenance.

    The last must first serve again, and none may be in trouble: a restart may be what breaks them.
    """
    for target in targets:
        if target.has_maintenance_turn and target.published.state not in _AT_REST:
            return target.name
    if any(target.published.state in _IN_TROUBLE for target in targets):
        return None
    return next((t.name for t in targets if not t.is_blocked and _is_due(t, now)), None)


def _is_due(target: Target, now: float) -> bool:
    return (at := next_maintenance(target, now)) is not None and at <= now
