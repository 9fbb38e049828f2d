"""A stand-in for a model. Like a small one, it is sure only where its prompt repeats itself."""

import math
import re
from random import Random
from typing import Any

from vllm_supervisor.simulator.faults import Spoiled

_DIMENSIONS = 64
_FILLERS = (" the", " of", " and", " to", " in", " it", " was", " on")


def tokenize(text: str) -> list[str]:
    return re.findall(r"\s*(?:\w+|\S)", text)


def complete(
    prompt: str, count: int, spoiled: Spoiled | None, *, with_logprobs: bool
) -> dict[str, Any]:
    """Return a choice of /v1/completions."""
    context, tokens, tops = tokenize(f" {prompt}"), [], []
    for _ in range(count):
        top = _likeliest(context, spoiled)
        tokens.append(next(iter(top)))
        context.append(tokens[-1])
        tops.append(top)
    chosen = [top[token] for token, top in zip(tokens, tops, strict=True)]
    logprobs = {"tokens": tokens, "token_logprobs": chosen, "top_logprobs": tops}
    return {"text": "".join(tokens), "logprobs": logprobs if with_logprobs else None}


def embed(text: str, spoiled: Spoiled | None) -> list[float]:
    """Return a vector that is the nearer to another, the more words their texts share."""
    words = [Random(word.strip().lower()) for word in tokenize(text)]
    vector = [sum(word.gauss() for word in words) for _ in range(_DIMENSIONS)]
    length = math.nan if spoiled == "nan" else math.hypot(*vector) or 1
    return [value / length for value in (vector[::-1] if spoiled == "garbage" else vector)]


def _likeliest(context: list[str], spoiled: Spoiled | None) -> dict[str, float]:
    """Return the five likeliest next tokens with their log-probabilities, the likeliest first."""
    if spoiled == "nan":
        return dict.fromkeys('!"#$%', math.nan)
    rivals = Random(len(context)).sample(_FILLERS, 5)
    if spoiled == "garbage":
        return {token: -2.0 - place for place, token in enumerate(rivals)}
    recent = context[-64:]
    earlier = [at for at in range(2, len(recent)) if recent[at - 2 : at] == recent[-2:]]
    best, logprob = (recent[earlier[-1]], -0.02) if earlier else (" token", -4.5)
    others = [token for token in rivals if token != best][:4]
    return {best: logprob} | {token: -5.0 - place for place, token in enumerate(others)}
