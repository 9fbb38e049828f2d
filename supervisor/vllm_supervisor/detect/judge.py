"""Apply the policy's rules to the facts: is the server in doubt, or hung?"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from vllm_supervisor.detect.facts import Facts, matches
from vllm_supervisor.model.states import Stage
from vllm_supervisor.policy.schema import Doubt, Policy


@dataclass(frozen=True)
class Match:
    name: str
    rule: Doubt
    facts: Facts


@dataclass(frozen=True)
class Judgement:
    doubt: Match | None  # a hang is also a doubt
    hang: Match | None


def judge(policy: Policy, engines: Sequence[Facts], patience: Mapping[Stage, float]) -> Judgement:
    def first(rules: Mapping[str, Doubt], patience: Mapping[Stage, float]) -> Match | None:
        found = (
            Match(name, rule, facts)
            for name, rule in rules.items()
            for facts in engines
            if matches(rule, facts, patience.get(facts.state, 0))
        )
        return next(found, None)

    hang = first(policy.hangs, patience)
    # Patience delays a kill, not the doubt: clients should go elsewhere meanwhile.
    return Judgement(hang or first(policy.doubts, {}), hang)
