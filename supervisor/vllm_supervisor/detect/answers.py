"""Tell a right answer from a wrong one, by comparing it with the same launch's earlier answer.

A baseline is taken only from answers that make sense by themselves, so a server that is broken from
its first second cannot become the standard. Nothing is compared exactly, because a GPU's results
vary with the batch.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from vllm_supervisor.model.history import Answer, Baseline
from vllm_supervisor.model.observations import CanaryReturned
from vllm_supervisor.policy.grammar import Check
from vllm_supervisor.policy.schema import Answers, Policy

_LEAST_TOKENS = 2  # the first comes from the prefill, and only the later ones from decoding
_ONLY_NAN = "no prompts get sure enough answers from this model, so only NaN is caught"
_HARMFUL = "the server has twice failed during a check; `reset` tries again"
_RETRY_REFUSED = 600  # seconds


@dataclass(frozen=True)
class Streak:
    """Bad results in a row. Its length is from the first to the last, so waiting adds nothing."""

    first_at: float
    last_at: float
    detail: str

    @property
    def seconds(self) -> float:
        return self.last_at - self.first_at


def extend(streak: Streak | None, at: float, detail: str) -> Streak:
    return Streak(streak.first_at if streak else at, at, detail)


@dataclass
class EngineAnswers:
    """How one engine has answered the prompts."""

    check: str | None = None  # the id of the policy's check that fits, while it can be used
    key: str | None = None  # of the requests and the model, once a check has been answered
    latest: dict[str, Answer] = field(default_factory=dict)  # by prompt, the oldest first
    wants_all: bool = True  # the next check asks every prompt: at first, and to confirm
    asked_at: float | None = None  # while the last check has got no answers
    wrong: Streak | None = None  # of checks in which enough prompts were wrong
    refused: Streak | None = None  # of checks that got an error, though the plain canary worked

    @property
    def is_undecided(self) -> bool:
        return self.check is not None and self.wants_all

    def start_afresh(self) -> None:
        self.latest, self.wants_all, self.wrong = {}, True, None


@dataclass
class KnownAnswers:
    """What this launch should answer. All engines are held to the same baseline."""

    baseline: Baseline | None = None
    is_inherited: bool = True  # it is from an earlier start, and may be another model's
    follows_wrong_output: bool = False  # this start is to cure a wrong output
    is_harmful: bool = False  # earlier starts have failed during a check
    weights_changed_at: float | None = None  # when they last may have, as in a pause
    awaits_new_answers: bool = False  # no answers have made sense since then

    def prompts_for(self, engine: EngineAnswers, policy: Policy) -> tuple[str, ...]:
        """Choose the next check's prompts: all, or else the one that was asked longest ago."""
        if not (check := policy.http.checks.get(engine.check or "")):
            return ()
        known = self.baseline.answers if self.baseline else check.prompts
        in_turn = [name for name in engine.latest if name in known and name in check.prompts]
        return tuple(check.prompts if engine.wants_all or not in_turn else in_turn[:1])

    def expect_new_weights(self, engines: Iterable[EngineAnswers], at: float) -> None:
        self.weights_changed_at, self.awaits_new_answers = at, True
        for engine in engines:
            engine.start_afresh()

    def excuses_faults(self, at: float, policy: Policy) -> bool:
        """Between waking and loading, or halfway through an update, even NaN is no failure."""
        since = at - (self.weights_changed_at or 0)
        return self.awaits_new_answers and since < policy.probes.longest_wait

    def note(
        self, engine: EngineAnswers, canary: CanaryReturned, policy: Policy, at: float
    ) -> str | None:
        """Take in an answered canary. Return why the answers cannot be fully checked, if so."""
        check, engine.check = policy.http.checks.get(canary.check or ""), None
        if self.is_harmful or not check:
            engine.wrong = None
            return _HARMFUL if self.is_harmful else "the policy has no check that fits this model"
        if canary.unchecked:
            engine.refused, engine.wrong = extend(engine.refused, at, canary.unchecked), None
            engine.wants_all &= not engine.refused.seconds  # one error may be chance
        # A server that has never accepted the check is asked again only now and then.
        refused = None if engine.key else engine.refused
        if not refused or not refused.seconds or at - refused.last_at >= _RETRY_REFUSED:
            engine.check = canary.check

        answers = {name: a for name, a in canary.answers.items() if name in check.prompts}
        if not answers or canary.check_digest != check.digest:  # a reload has come between
            return canary.unchecked
        if (key := f"{canary.canary}:{check.digest}") != engine.key:
            engine.start_afresh()
        engine.key, engine.asked_at, engine.refused = key, None, None
        engine.latest = {n: a for n, a in engine.latest.items() if n not in answers} | answers
        self._update_baseline(key, canary.model, check, engine.latest, policy.answers)
        self._judge(engine, check, answers, policy.answers, at)
        return None if self.baseline else _ONLY_NAN

    def _update_baseline(
        self, key: str, model: str | None, check: Check, latest: Mapping[str, Answer], rule: Answers
    ) -> None:
        old, is_first, self.is_inherited = self.baseline, self.is_inherited, False
        if old and is_first:
            # Where the files are out of sight, any start may have loaded another model.
            is_same = old.model == model if old.model and model else self.follows_wrong_output
            old = old if is_same else None
        self.baseline = old if old and old.key == key else None
        # A new start or new weights may differ for good reasons, as long as they make sense.
        may_differ = self.awaits_new_answers or (is_first and not self.follows_wrong_output)
        sure = sure_answers(check, latest, rule) if may_differ or not self.baseline else {}
        if len(sure) >= rule.confirm_with:
            self.baseline, self.awaits_new_answers = Baseline(key, model, sure), False

    def _judge(
        self,
        engine: EngineAnswers,
        check: Check,
        answers: Mapping[str, Answer],
        rule: Answers,
        at: float,
    ) -> None:
        known = self.baseline.answers if self.baseline else {}
        faults = [f for n in answers if (f := fault_in(n, answers[n], known, check, rule))]
        if len(faults) >= rule.confirm_with:
            detail = f"{len(faults)} of {len(answers)} prompts are answered wrongly: {faults[0]}"
            engine.wants_all, engine.wrong = True, extend(engine.wrong, at, detail)
        else:
            has_asked_all = len(answers) == len(check.prompts)
            engine.wants_all = (bool(faults) or engine.wants_all) and not has_asked_all
            engine.wrong = None


def sure_answers(check: Check, answers: Mapping[str, Answer], rule: Answers) -> dict[str, Answer]:
    """Return the answers that make sense, and that a GPU's variation cannot change."""
    finite = {name: a for name, a in answers.items() if a.is_finite and name in check.prompts}
    if any(answer.vector for answer in finite.values()):
        is_complete = len(finite) == len(check.prompts)
        return finite if is_complete and _groups_lie_apart(check, finite, rule) else {}
    forced = {n: _forced_part(a, check.prompts[n].continues, rule) for n, a in finite.items()}
    return {name: a for name, a in forced.items() if len(a.tokens) >= _LEAST_TOKENS}


def fault_in(
    prompt: str, answer: Answer, known: Mapping[str, Answer], check: Check, rule: Answers
) -> str | None:
    """Say what is wrong with an answer. None if it is right, or if there is no telling."""
    if not answer.is_finite:
        return f"`{prompt}` gets NaN"
    if not (expected := known.get(prompt)):
        return None
    if expected.vector:
        moved = _distance(answer, expected) / _nearest(prompt, known, check, in_group=False)
        unlike = f"`{prompt}` gets a result that is unlike its earlier one"
        return unlike if moved > rule.drift else None
    for place, token in enumerate(expected.tokens):
        logprobs = answer.logprobs[place] if place < len(answer.logprobs) else {}
        if logprobs.get(token, -math.inf) < expected.logprobs[place][token] - rule.tolerance:
            return f"`{prompt}` is continued with {answer.text!r} in place of {expected.text!r}"
        if answer.tokens[place] != token:
            break  # a close call, and what follows continues another text
    return None


def _forced_part(answer: Answer, continues: str, rule: Answers) -> Answer:
    """Keep the first tokens of a right continuation, for as long as each was far ahead."""
    text, count = "".join(answer.text.split()), 0  # tokenizers differ about spaces
    if text and "".join(continues.split()).startswith(text):
        for token, logprobs in zip(answer.tokens, answer.logprobs, strict=True):
            rivals = (value for other, value in logprobs.items() if other != token)
            if logprobs[token] - max(rivals, default=-math.inf) < rule.least_margin:
                break
            count += 1
    return Answer(answer.text, answer.tokens[:count], answer.logprobs[:count])


def _groups_lie_apart(check: Check, answers: Mapping[str, Answer], rule: Answers) -> bool:
    """Whether each result is nearest to one of its own group, and well away from the others."""
    for prompt in answers:
        own, other = (_nearest(prompt, answers, check, in_group=each) for each in (True, False))
        if not max(own, rule.least_distance) < other < math.inf:
            return False
    return True


def _nearest(prompt: str, answers: Mapping[str, Answer], check: Check, *, in_group: bool) -> float:
    """Return the distance to the nearest other result that is, or is not, in the same group."""
    group = check.prompts[prompt].group
    others = (n for n in answers if n != prompt and (check.prompts[n].group == group) == in_group)
    return min((_distance(answers[prompt], answers[name]) for name in others), default=math.inf)


def _distance(one: Answer, other: Answer) -> float:
    same_size = len(one.vector) == len(other.vector)
    return math.dist(one.vector, other.vector) if same_size else math.inf
