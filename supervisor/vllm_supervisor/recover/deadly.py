"""Tell from the latest crashes whether a client's request causes them, and what to block.

No restart cures that, as the client tries again. Only shapes are kept: never an id, nor any text.
"""

from collections.abc import Sequence
from dataclasses import replace

from vllm_supervisor.model.diagnosis import CoreCause, Diagnosis
from vllm_supervisor.model.history import Crash, History, RequestShape
from vllm_supervisor.model.states import Stage, duration
from vllm_supervisor.policy.schema import DeadlyRequest, Policy

_MOST_SHAPES = 8  # of one step; among more, some length would be shared by chance
_MOST_CRASHES = 20


def note_crash(history: History, diagnosis: Diagnosis, policy: Policy, now: float) -> History:
    """Remember a failure, if a request can have caused it."""
    is_outside = policy.treatment(diagnosis.cause, diagnosis.signature).outside
    took_requests = diagnosis.stage is Stage.SERVING or diagnosis.requests
    if is_outside or diagnosis.cause == CoreCause.SERVER_KILLED:
        return history
    if not took_requests or not diagnosis.had_clients:
        return history
    crash = Crash(now, max(diagnosis.served_for - diagnosis.down_for, 0), _shapes(diagnosis))
    # The same request may come once a day, and be as deadly.
    recent = [c for c in history.crashes if now - c.at <= policy.recovery.recurrence]
    return replace(history, crashes=(*recent, crash)[-_MOST_CRASHES:])


def deadly_request(history: History, rule: DeadlyRequest, now: float) -> str | None:
    """Say what to block, or return None if no request is suspected."""
    crashes = history.crashes[-rule.crashes :]
    if len(crashes) < rule.crashes or now - crashes[-1].at > rule.forget_after:
        return None
    last = f"{rule.summary.rstrip('.')}: the last {len(crashes)} crashes"
    if shape := _shared_length(crashes) or _shared_settings(crashes, rule):
        return f"{last} each came with {shape}. Block such requests in front of the server."
    if all(crash.after <= rule.within for crash in crashes):
        slowest = duration(max(crash.after for crash in crashes))
        return (
            f"{last} each came within {slowest} of serving, as when a client retries. "
            "Block the client whose request fails each time; `incidents` lists any that vLLM named."
        )
    return None


def _shapes(diagnosis: Diagnosis) -> tuple[RequestShape, ...]:
    """A GPU's error can surface a step late. If the request is alone, its prompt is still known."""
    requests = diagnosis.requests
    lengths = [each.prompt_tokens if each.is_new else None for each in requests]
    if len(requests) == 1 and not diagnosis.unlisted_requests:
        lengths = [requests[0].prompt_tokens or requests[0].computed_tokens]
    pairs = zip(lengths, requests, strict=True)
    shapes = tuple(RequestShape(length, each.sampling) for length, each in pairs if length)
    return shapes if len(shapes) <= _MOST_SHAPES else ()


def _shared_length(crashes: Sequence[Crash]) -> str | None:
    for shape in crashes[-1].requests:
        alike = [[r for r in c.requests if r.prompt_tokens == shape.prompt_tokens] for c in crashes]
        if all(alike):
            settings = [
                name if value is True else f"{name}={value:g}"
                for name, value in shape.sampling.items()
                if all(any(r.sampling.get(name) == value for r in each) for each in alike)
            ]
            prompt = f"a prompt of {shape.prompt_tokens} tokens"
            return f"{prompt} ({', '.join(settings)})" if settings else prompt
    return None


def _shared_settings(crashes: Sequence[Crash], rule: DeadlyRequest) -> str | None:
    used = ({name for shape in crash.requests for name in shape.sampling} for crash in crashes)
    names = set.intersection(*used).difference(rule.everyday_settings)
    return f"a request that sets {' and '.join(sorted(names))}" if names else None
