"""Fill each step with tokens, and report on it as vLLM does."""

import math
import time
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from vllm_supervisor.simulator.faults import Damage, Spoiled

BLOCKS, BLOCK_SIZE = 4096, 16  # of the KV cache, which is only counted and never runs out


@dataclass(frozen=True)
class StepReport:
    """Sent after each step only, so that a hang leaves the last values standing."""

    finished: tuple[int, ...] = ()
    running: int = 0
    waiting: int = 0
    cache_usage: float = 0
    prompt_tokens: int = 0  # a whole prompt, with its first token
    tokens: int = 0
    latencies: tuple[float, ...] = ()  # since each request's last token
    prefill_seconds: float = 0  # of the finished requests, like the next
    prefill_tokens: int = 0
    output: Spoiled | None = None


@dataclass
class Request:
    prompt_tokens: int
    max_tokens: int
    id: str = ""
    sampling: dict[str, object] = field(default_factory=dict)
    scheduled: int = 0  # tokens handed to the ranks, who may still be at work on them
    generated: int = 0
    scheduled_at: float = 0
    first_token_at: float = 0
    last_token_at: float = 0


class Share(NamedTuple):
    """A request's part in one step."""

    request: Request
    computed: int  # tokens before this step
    tokens: int

    @property
    def gets_token(self) -> bool:
        """A prompt's chunk gets none, unless it is the last."""
        return self.computed + self.tokens >= self.request.prompt_tokens


Batch = dict[int, Share]


class Scheduler:
    def __init__(self, slots: int, batch_tokens: int) -> None:
        self.requests: dict[int, Request] = {}
        self._slots, self._batch_tokens, self._stranded = slots, batch_tokens, 0

    def schedule(self) -> Batch:
        batch, room = {}, self._batch_tokens
        for number, request in islice(self.requests.items(), self._slots):
            prompt_left = request.prompt_tokens - request.scheduled
            if room and prompt_left + request.max_tokens > 1:
                tokens = min(max(prompt_left, 1), room)
                batch[number] = Share(request, request.scheduled, tokens)
                room, request.scheduled = room - tokens, request.scheduled + tokens
                request.scheduled_at = request.scheduled_at or time.monotonic()
        return batch

    def update_from_output(self, batch: Batch, results: list[Damage]) -> StepReport:
        now = time.monotonic()
        served = {
            n: each for n, each in self.requests.items() if n in batch and batch[n].gets_token
        }
        prompt_tokens = sum(each.prompt_tokens for each in served.values() if not each.generated)
        latencies = tuple(now - each.last_token_at for each in served.values() if each.generated)
        for request in served.values():
            request.generated, request.last_token_at = request.generated + 1, now
            request.first_token_at = request.first_token_at or now
        finished = {n: each for n, each in served.items() if each.generated >= each.max_tokens}
        strands = any(result.strands_requests for result in results)
        self._stranded += (len(served) - len(finished)) * strands
        for number in served if strands else finished:
            del self.requests[number]
        running = [each for each in self.requests.values() if each.scheduled]
        return StepReport(
            finished=tuple(finished),
            running=len(running) + self._stranded,
            waiting=len(self.requests) - len(running),
            cache_usage=min(sum(math.ceil(r.scheduled / BLOCK_SIZE) for r in running) / BLOCKS, 1),
            prompt_tokens=prompt_tokens,
            tokens=len(served),
            latencies=latencies,
            prefill_seconds=sum(r.first_token_at - r.scheduled_at for r in finished.values()),
            prefill_tokens=sum(each.prompt_tokens for each in finished.values()),
            output=next((result.output for result in results if result.output), None),
        )
