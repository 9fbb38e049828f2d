"""The daemon's one clock."""

import time


class Clock:
    """Unix time as it was at the start, plus the time since: fit to store, and it never jumps."""

    def __init__(self) -> None:
        self._offset = time.time() - time.monotonic()

    def __call__(self) -> float:
        return self._offset + time.monotonic()
