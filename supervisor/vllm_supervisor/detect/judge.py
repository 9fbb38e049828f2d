"""Apply the policy's rules to the facts: is the server in doubt, or hung?"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from vllm_supervisor.detect.facts import Facts, matches, shortfall
from vllm_supervisor.model.states import Stage
from vllm_supervisor.policy.schema import Guess, Hang, Policy, Rule


@dataclass(frozen=True)
class Match:
    name: str
    rule: Rule
    facts: Facts

    @property
    def cause(self) -> str:
        """The rule's own, which a fatal error or a rank may overrule."""
        named = self.rule.cause if isinstance(self.rule, Hang | Guess) else None
        return named or self.name


@dataclass(frozen=True)
class Judgement:
    doubt: Match | None  # a hang is also a doubt
    hang: Match | None


def judge(policy: Policy, engines: Sequence[Facts], patience: Mapping[Stage, float]) -> Judgement:
    engines = [facts for facts in engines if facts.seconds or facts.shm_warnings]  # with symptoms
    if not engines:
        return Judgement(None, None)
    hang = first_match(policy.hangs, engines, patience)
    # Patience delays a kill, not the doubt: clients should go elsewhere meanwhile.
    return Judgement(hang or first_match(policy.doubts, engines, {}), hang)


def nearest_hang(
    policy: Policy, engines: Sequence[Facts], patience: Mapping[Stage, float]
) -> tuple[Match, float] | None:
    """The hang rule that will match first if only time passes, and in how many seconds."""
    coming = (
        (Match(name, rule, facts), max(seconds, 0))
        for name, rule in policy.hangs.items()
        for facts in engines
        if (seconds := shortfall(rule, facts, patience.get(facts.state, 0))) is not None
    )
    return min(coming, key=lambda pair: pair[1], default=None)


def first_match(
    rules: Mapping[str, Rule], engines: Sequence[Facts], patience: Mapping[Stage, float]
) -> Match | None:
    found = (
        Match(name, rule, facts)
        for name, rule in rules.items()
        for facts in engines
        if matches(rule, facts, patience.get(facts.state, 0))
    )
    return next(found, None)
