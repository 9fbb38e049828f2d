"""Steady traffic, for the faults that have to be found while the server is busy."""

import time
from concurrent.futures import Future

from benchmarks.detection.server import Server
from tests.harness import in_background

_CLIENTS = 4
_TOKENS = 16  # and one more for each further client, so that their requests do not end together
_RETRY_AFTER = 0.5


def pinned_to(engine: int) -> dict[str, str]:
    return {"X-data-parallel-rank": str(engine)}


class Clients:
    """Each asks again once it has its reply, until it is stopped or the server has ended."""

    def __init__(self, server: Server, engines: int = 1) -> None:
        self._server, self._is_stopped = server, False
        self._clients: list[Future[bool]] = [
            in_background(self._ask, _TOKENS + n, pinned_to(n % engines) if engines > 1 else None)
            for n in range(_CLIENTS)
        ]

    def finish(self) -> None:
        """Wait for the last replies. The scenario is broken if any request has failed."""
        self._is_stopped = True
        self._server.wait_for_answers(*self._clients)

    def _ask(self, tokens: int, headers: dict[str, str] | None) -> bool:
        all_succeeded = True
        while not (self._is_stopped or self._server.has_ended):
            asked_at = time.monotonic()
            if not self._server.completes(tokens, headers=headers):
                all_succeeded = False
                time.sleep(_RETRY_AFTER)
            self._server.longest_wait = max(self._server.longest_wait, time.monotonic() - asked_at)
        return all_succeeded
