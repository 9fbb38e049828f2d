"""When many targets fail together, the cause is likely one that they share, or our own sight.

Restarting them all would turn doubt into an outage, and load every model at once. So one goes
first, and each that comes back lets one more go at a time.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from vllm_supervisor.control.target import Target
from vllm_supervisor.model.states import State
from vllm_supervisor.policy.schema import Breaker as Rule

_AT_REST = (State.SERVING, State.HELD, State.STOPPED, State.FAILED)


@dataclass
class _Turn:
    began_at: float
    incidents: int  # that the target had had by then
    allowed: int  # more: a suspect target has its verdict still to come


@dataclass
class Breaker:
    is_open: bool = False
    _since: dict[str, float] = field(default_factory=dict)  # in trouble; the next in line first
    _turns: dict[str, _Turn] = field(default_factory=dict)
    _at_once: int = 1

    def waiting(self, targets: Sequence[Target], rule: Rule, now: float) -> set[str]:
        """The targets that must not be stopped or relaunched for now."""
        by_name = {target.name: target for target in targets}
        troubled = [target.name for target in targets if _in_trouble(target)]
        self._since = {name: at for name, at in self._since.items() if name in troubled}
        self._since |= {name: now for name in troubled if name not in self._since}
        running = sum(target.state is not State.STOPPED for target in targets)
        many = max(rule.targets, rule.share * running)
        counted = [at for at in self._since.values() if self.is_open or now - at <= rule.window]
        self.is_open = len(counted) >= many
        if not self.is_open:
            self._turns, self._at_once = {}, 1
            return set()

        for name, turn in list(self._turns.items()):
            if name not in self._since:
                del self._turns[name]
                self._at_once += name in by_name and by_name[name].state is State.SERVING
            elif _is_over(turn, by_name[name], rule, now):
                del self._turns[name]
                self._since[name] = self._since.pop(name)
        line = [name for name in self._since if name not in self._turns]
        for name in line[: self._at_once - len(self._turns)]:
            target = by_name[name]
            allowed = int(target.state is State.SUSPECT)
            self._turns[name] = _Turn(now, target.incident_counts.total(), allowed)
        return self._since.keys() - self._turns.keys()


def _in_trouble(target: Target) -> bool:
    return target.state is State.SUSPECT or (bool(target.outage) and target.state not in _AT_REST)


def _is_over(turn: _Turn, target: Target, rule: Rule, now: float) -> bool:
    failed_again = target.incident_counts.total() > turn.incidents + turn.allowed
    return failed_again or now - turn.began_at >= rule.turn
