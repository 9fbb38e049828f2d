"""The breaker makes targets take turns at restarting when many of them fail together.

The cause is then likely one that they share, or a fault in our own probes. Restarting them all
would turn doubt into an outage, and load every model at once. So one goes first, and each that
comes back lets one more go at a time.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from vllm_supervisor.control.phases import Running
from vllm_supervisor.control.target import Target
from vllm_supervisor.model.states import State
from vllm_supervisor.policy.schema import Breaker as Rule
from vllm_supervisor.recover.decide import Retry

_AT_REST = (State.SERVING, State.HELD, State.STOPPED, State.FAILED)


@dataclass(frozen=True)
class _Turn:
    began_at: float
    incidents: int  # that the target may have had in all, its overdue verdict included


@dataclass
class Breaker:
    is_open: bool = False
    queue: list[str] = field(default_factory=list)  # those that are kept waiting, the next first
    _since: dict[str, float] = field(default_factory=dict)  # in trouble, in the order of the queue
    _turns: dict[str, _Turn] = field(default_factory=dict)
    _at_once: int = 1

    def blocked_targets(self, targets: Sequence[Target], rule: Rule, now: float) -> set[str]:
        """The targets that must not be stopped or relaunched for now."""
        by_name = {target.name: target for target in targets}
        troubled = [name for name, target in by_name.items() if _in_trouble(target)]
        # Giving up on one is no sign that the storm is over.
        lost = [t.name for t in targets if self.is_open and t.published.state is State.FAILED]
        self._since = {n: at for n, at in self._since.items() if n in troubled or n in lost}
        self._since |= {name: now for name in troubled if name not in self._since}
        alive = sum(
            name in self._since or target.published.state not in (State.STOPPED, State.FAILED)
            for name, target in by_name.items()
        )
        together = sum(self.is_open or now - at <= rule.window for at in self._since.values())
        self.is_open = bool(troubled) and together >= max(rule.targets, rule.share * alive)
        if not self.is_open:
            self._turns, self._at_once, self.queue = {}, 1, []
            return set()
        self._end_turns(by_name, rule, now)
        self._give_turns(by_name, now)
        return set(troubled) - self._turns.keys()

    def _end_turns(self, targets: Mapping[str, Target], rule: Rule, now: float) -> None:
        for name, turn in list(self._turns.items()):
            target = targets.get(name)
            if target is None or not _in_trouble(target):
                del self._turns[name]
                self._at_once += target is not None and target.published.state is State.SERVING
            elif (
                target.counters.incidents.total() > turn.incidents
                or now - turn.began_at >= rule.turn
            ):
                del self._turns[name]
                self._since[name] = self._since.pop(name)

    def _give_turns(self, targets: Mapping[str, Target], now: float) -> None:
        """Give the free turns to targets that are waiting for one."""
        due = [name for name in self._since if name not in self._turns and _is_due(targets[name])]
        free = max(self._at_once - len(self._turns), 0)
        for target in (targets[name] for name in due[:free]):
            verdicts = target.counters.incidents.total() + isinstance(target.phase, Running)
            self._turns[target.name] = _Turn(now, verdicts)
        self.queue = due[free:]


def _in_trouble(target: Target) -> bool:
    if target.observing or target.history.hold:  # it is not ours to restart
        return False
    phase = target.phase
    doubted = isinstance(phase, Running) and bool(phase.instance.judgement.doubt)
    # To take turns at a hub or a port that is away would only keep the others down for longer.
    restart = target.restart or (target.instance and target.instance.follows)
    recovering = bool(target.outage) and not (restart and restart.retry is Retry.OUTSIDE)
    return (doubted and not target.suspension) or (
        recovering and target.published.state not in _AT_REST
    )


def _is_due(target: Target) -> bool:
    """Whether only the breaker keeps its verdict or its relaunch back."""
    if isinstance(target.phase, Running):
        return target.phase.instance.judgement.hang is not None
    return target.published.state is State.RECOVERING
