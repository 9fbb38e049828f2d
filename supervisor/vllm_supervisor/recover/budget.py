"""How often, and how soon, a server may be restarted."""

from dataclasses import replace
from enum import Enum, auto

from vllm_supervisor.model.history import History
from vllm_supervisor.policy.schema import Budget, Recovery


class Retry(Enum):
    """When the next launch comes."""

    BACKOFF = auto()
    OUTSIDE = auto()  # often, as the cause is outside the launch and can pass at any moment
    SLOW = auto()
    NEVER = auto()


def restarts_left(history: History, budget: Budget, now: float) -> int:
    return max(0, budget.restarts - len(_in_window(history, budget, now)))


def spends_budget(retry: Retry, history: History) -> bool:
    """Not the attempts during one long outage, or the first crash after it would find none left."""
    return retry is Retry.BACKOFF or (retry is Retry.OUTSIDE and not history.failed_starts)


def spend_restart(history: History, budget: Budget, now: float) -> History:
    return replace(history, recent_restarts=(*_in_window(history, budget, now), now))


def pause_before(
    retry: Retry, history: History, recovery: Recovery, now: float, chance: float
) -> float | None:
    """None if there is no next launch. `chance`, from 0 to 1, spreads a fleet's restarts."""
    rule, recent = recovery.backoff, len(_in_window(history, recovery.budget, now))
    match retry:
        case Retry.NEVER:
            return None
        case Retry.SLOW:
            return recovery.retry_after
        case Retry.OUTSIDE:
            earlier = max(history.failed_starts - 1, recent)
            longest = min(recovery.outside.retry_after, rule.longest)
        case Retry.BACKOFF:
            earlier, longest = recent, rule.longest
    pause = min(rule.first * rule.factor ** min(earlier, 100), longest)
    return pause * (1 + rule.jitter * (2 * chance - 1))


def _in_window(history: History, budget: Budget, now: float) -> tuple[float, ...]:
    return tuple(at for at in history.recent_restarts if now - at < budget.window)
