"""Read a completion, an embedding or a score out of vLLM's reply, keeping only a little of it."""

import math
from contextlib import suppress
from http import HTTPStatus
from typing import Any

from vllm_supervisor.model.history import Answer
from vllm_supervisor.probes.http import HttpResponse

NOT_FINITE = Answer(is_finite=False)
_MOST_TOKENS, _MOST_RIVALS, _LONGEST_TOKEN = 16, 20, 32
_MOST_DIMENSIONS = 256  # distances among this many are close to those among all


def read_answer(response: HttpResponse) -> Answer | None:
    """Return None if the reply holds nothing that can be judged."""
    if response.status == HTTPStatus.OK:
        with suppress(TypeError, ValueError, AttributeError, LookupError, OverflowError):
            match response.field("choices") or response.field("data"):
                case [{"text": str(text), "logprobs": {"tokens": [_, *_]} as logprobs}, *_]:
                    return _completion(text, logprobs)
                case [{"embedding": [_, *_] as vector}, *_]:
                    return _embedding(vector)
                case [{"score": score}, *_]:
                    return Answer(vector=(float(score),)) if _is_finite(score) else NOT_FINITE
    return None


def tokens_used(response: HttpResponse) -> int | None:
    match response.field("usage"):
        case {"total_tokens": int(count)} if 0 < count < 10**9:
            return count
    return None


def _is_finite(number: Any) -> bool:
    return number is not None and math.isfinite(number)  # some versions write NaN as null


def _completion(text: str, found: dict[str, Any]) -> Answer:
    tokens = tuple(str(token)[:_LONGEST_TOKEN] for token in found["tokens"][:_MOST_TOKENS])
    logprobs = []
    for place, token in enumerate(tokens):
        chosen, top = found["token_logprobs"][place], found["top_logprobs"][place]
        if not _is_finite(chosen):
            return NOT_FINITE
        rivals = [(t[:_LONGEST_TOKEN], float(v)) for t, v in top.items() if _is_finite(v)]
        # Two tokens can have the same text, and then vLLM lists only the less likely.
        logprobs.append(dict(rivals[:_MOST_RIVALS]) | {token: float(chosen)})
    return Answer(text[: _MOST_TOKENS * _LONGEST_TOKEN], tokens, tuple(logprobs))


def _embedding(vector: list[Any]) -> Answer:
    if not all(map(_is_finite, vector)):
        return NOT_FINITE
    part = vector[:: math.ceil(len(vector) / _MOST_DIMENSIONS)]
    length = math.hypot(*part) or 1
    return Answer(vector=tuple(round(value / length, 4) for value in part))
