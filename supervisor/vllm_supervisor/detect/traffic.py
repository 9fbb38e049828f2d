"""Tell the clients' traffic from our own: its amount, how it fares, and whether anyone waits."""

import math
import re
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from vllm_supervisor.model.observations import CanaryReturned, EngineMetrics, Replies

_MEMORY = 60  # seconds for which clients' replies count
_ENOUGH_REPLIES = 3
_LATELY = 10  # seconds
_LONG_BREAK = 30  # seconds
_POLL = re.compile(r':(\d{1,5}) - "(?:GET|HEAD) ')  # the peer's port in uvicorn's access log


@dataclass
class _Share:
    """The clients' share of one of vLLM's counters."""

    total: float = 0
    unclaimed: float = 0  # its growth, less what our canaries have claimed; for a moment below 0

    def settle(self, *, is_final: bool) -> bool:
        """Give the clients what is not ours, and return whether there was any."""
        theirs = max(self.unclaimed, 0)
        self.total += theirs
        self.unclaimed = 0 if is_final else self.unclaimed - theirs
        return theirs > 0


@dataclass
class Traffic:
    requests: _Share = field(default_factory=_Share)
    tokens: _Share = field(default_factory=_Share)
    served_at: float = 0  # when a client's request last advanced, or got its reply
    served_for: float = 0  # the seconds for which that has gone on; a long break counts in part
    has_failed_a_canary: bool = False  # with a server error
    has_succeeded: bool = False  # some client's request, since then
    weight_updates: float = 0
    # When each open connection was first seen, by the client's port. None if they cannot be seen.
    connections: dict[int, float] | None = None
    _cache_usage: float = 0  # with no canary in it
    _counted: Replies | None = None
    _replies: deque[tuple[float, Replies]] = field(default_factory=deque)

    def claim(self, canary: CanaryReturned) -> None:
        self.requests.unclaimed -= canary.requests
        self.tokens.unclaimed -= math.inf if canary.tokens is None else canary.tokens

    def note_growth(self, before: EngineMetrics, after: EngineMetrics) -> None:
        self.requests.unclaimed += max(after.finished - before.finished, 0)
        self.tokens.unclaimed += max(after.tokens - before.tokens, 0)

    def settle(self, at: float, cache_usage: float, *, is_final: bool) -> None:
        """Call it when no canary runs. `is_final` says that the counters include all of ours."""
        has_grown = is_final and cache_usage > self._cache_usage  # as in a long prefill
        self._cache_usage = cache_usage if is_final else self._cache_usage
        moved = [share.settle(is_final=is_final) for share in (self.requests, self.tokens)]
        if has_grown or any(moved):
            self._note_service(at)

    def note_replies(self, at: float, now: Replies | None, *, has_ours: bool) -> None:
        """Keep the replies since the last scrape, unless some of them may be to our canaries."""
        then, self._counted = self._counted, now
        if then and now and not has_ours and now != then:
            failed = max(now.failed - then.failed, 0)
            in_streams = max(now.errors - then.errors - failed, 0)
            new = Replies(max(now.succeeded - then.succeeded - in_streams, 0), failed + in_streams)
            if new != Replies():
                self._replies.append((at, new))
                self._note_service(at)
                self.has_succeeded |= self.has_failed_a_canary and new.succeeded > 0
        while self._replies and at - self._replies[0][0] > _MEMORY:
            self._replies.popleft()

    def _note_service(self, at: float) -> None:
        if self.served_at:
            self.served_for += min(at - self.served_at, _LONG_BREAK)
        self.served_at = at

    def mostly_fails(self, share: float) -> bool:
        """Whether this share of the clients' recent requests got a server error."""
        succeeded, failed = self._latest_replies()
        return failed >= _ENOUGH_REPLIES and failed >= share * (failed + succeeded)

    def is_served(self, now: float, share: float) -> bool:
        """Whether clients get replies, or else tokens and no errors, as in long streams."""
        succeeded, failed = self._latest_replies()
        has_tokens = now - self.served_at <= _LATELY and not failed
        return has_tokens or (succeeded > 0 and not self.mostly_fails(share))

    def _latest_replies(self) -> tuple[float, float]:
        """Count back only as far as a share needs, or earlier successes would hide a failure."""
        succeeded = failed = 0.0
        for _, replies in reversed(self._replies):
            if succeeded + failed < _ENOUGH_REPLIES:
                succeeded, failed = succeeded + replies.succeeded, failed + replies.failed
        return succeeded, failed

    def note_connections(self, at: float, ports: Iterable[int] | None) -> None:
        known = self.connections or {}
        self.connections = None if ports is None else {p: known.get(p, at) for p in ports}

    def note_polls(self, lines: Sequence[str]) -> None:
        """Forget the connections that have just had a GET answered, as a health check's has."""
        if self.connections:
            for port in _POLL.findall("\n".join(lines)):
                self.connections.pop(int(port), None)

    def waiting_since(self, now: float, keep_alive: float) -> list[float]:
        """Return when each connection was opened that has lasted longer than an idle one does."""
        return [at for at in (self.connections or {}).values() if now - at > keep_alive]
