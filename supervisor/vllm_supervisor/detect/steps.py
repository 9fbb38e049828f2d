"""Work out how long one step of an engine can take, from the steps that it has taken.

With no rank to compare, only its length tells a hang from a healthy step. Every estimate here errs
on the long side: one that is too long only brings back the usual deadline.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from vllm_supervisor.model.observations import EngineMetrics
from vllm_supervisor.policy.schema import Steps

BATCH_LIMIT = "--max-num-batched-tokens"
_ENCODER_LIMIT = "--max-num-encoder-input-tokens"
_SHORT_ENOUGH = 5  # seconds; a shorter estimate would hasten no verdict
_RETIMINGS = 2
_QUICK_CANARY = 5  # seconds
_QUICK_STEPS = 4  # between two scrapes; fewer may have been slow ones that were reported together


@dataclass
class StepTimes:
    """What one engine's steps have taken in this launch."""

    token_seconds: float = math.inf  # the least that a canary has taken for each of its tokens
    slow_step: float = 0  # the longest unexplained wait since the engine last was quick
    retimings: int = 0  # checks of answers that were repeated for their time alone
    is_retiming: bool = False  # the next check is such a one

    def note_wait(self, seconds: float) -> None:
        self.slow_step = max(self.slow_step, seconds)

    def note_steps(self, count: float) -> None:
        if count >= _QUICK_STEPS:
            self.slow_step = 0

    def note_answer(self, seconds: float, tokens: int | None) -> None:
        self.is_retiming = False
        if tokens:
            self.token_seconds = min(self.token_seconds, seconds / tokens)
        if seconds < _QUICK_CANARY:
            self.slow_step = 0

    def retime(self, longest: float | None) -> None:
        """Decide whether to time another check. vLLM often compiles during the first ones."""
        is_long = longest is not None and longest > _SHORT_ENOUGH
        self.is_retiming = is_long and not self.slow_step and self.retimings < _RETIMINGS
        self.retimings += self.is_retiming

    def longest(
        self, metrics: EngineMetrics, settings: Mapping[str, float], rule: Steps
    ) -> float | None:
        """Return the seconds that the largest batch would take, or None if that is not known.

        Steps also grow with a prompt's context, but one by one, so patience keeps up with them.
        """
        token_seconds = self.token_seconds
        # Both rates include the fixed cost of a step and the work for other requests in it.
        if metrics.prefill_seconds > 0 and metrics.prefill_tokens > 0:
            token_seconds = min(token_seconds, metrics.prefill_seconds / metrics.prefill_tokens)
        if token_seconds == math.inf or not settings.get(BATCH_LIMIT):
            return None
        # A prefill shows only when it takes another block, and a state-space model has just one.
        batch = max(settings[BATCH_LIMIT], metrics.block_tokens)
        encoded = settings.get(_ENCODER_LIMIT, 0)
        attention = 1 + max(batch, encoded) / rule.attention_doubles_at
        return token_seconds * (batch + rule.encoder_cost * encoded) * attention
