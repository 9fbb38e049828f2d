"""How often, and how soon, a server may be restarted."""

from dataclasses import replace

from vllm_supervisor.model.history import History
from vllm_supervisor.policy.schema import Budget, Recovery


def restarts_left(history: History, budget: Budget, now: float) -> int:
    return max(0, budget.restarts - len(_in_window(history, budget, now)))


def spend_restart(history: History, budget: Budget, now: float) -> History:
    recent = (*_in_window(history, budget, now), now)
    return replace(history, restarts=history.restarts + 1, recent_restarts=recent)


def backoff(history: History, recovery: Recovery, now: float, chance: float) -> float:
    """The pause before the next launch. `chance`, from 0 to 1, spreads a fleet's restarts."""
    rule = recovery.backoff
    earlier = min(len(_in_window(history, recovery.budget, now)), 100)
    pause = min(rule.first * rule.factor**earlier, rule.longest)
    return pause * (1 + rule.jitter * (2 * chance - 1))


def _in_window(history: History, budget: Budget, now: float) -> tuple[float, ...]:
    return tuple(at for at in history.recent_restarts if now - at < budget.window)
