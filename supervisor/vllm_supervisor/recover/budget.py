"""How often, and how soon, a server may be restarted."""

from dataclasses import replace
from enum import Enum, auto

from vllm_supervisor.model.history import History
from vllm_supervisor.policy.schema import Budget, Recovery


class Retry(Enum):
    """When the next launch comes. Only the first kind counts against the budget."""

    BACKOFF = auto()
    OUTSIDE = auto()  # often, as the cause is outside the launch and can pass at any moment
    SLOW = auto()
    NEVER = auto()


def restarts_left(history: History, budget: Budget, now: float) -> int:
    return max(0, budget.restarts - len(_in_window(history, budget, now)))


def spend_restart(history: History, budget: Budget, now: float) -> History:
    return replace(history, recent_restarts=(*_in_window(history, budget, now), now))


def pause_before(
    retry: Retry, history: History, recovery: Recovery, now: float, chance: float
) -> float | None:
    """None if there is no next launch. `chance`, from 0 to 1, spreads a fleet's restarts."""
    rule = recovery.backoff
    match retry:
        case Retry.NEVER:
            return None
        case Retry.SLOW:
            return recovery.retry_after
        case Retry.OUTSIDE:
            earlier = max(history.failed_starts - 1, 0)
            longest = min(recovery.outside.retry_after, rule.longest)
        case Retry.BACKOFF:
            earlier, longest = len(_in_window(history, recovery.budget, now)), rule.longest
    pause = min(rule.first * rule.factor ** min(earlier, 100), longest)
    return pause * (1 + rule.jitter * (2 * chance - 1))


def _in_window(history: History, budget: Budget, now: float) -> tuple[float, ...]:
    return tuple(at for at in history.recent_restarts if now - at < budget.window)
