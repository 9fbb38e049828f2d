"""Read a file that may turn out to be endless, or a pipe that nobody writes to."""

import errno
import os
import select
import time
from pathlib import Path

from vllm_supervisor.policy.bounds import MAX_BYTES

PATIENCE = 5  # seconds, for a pipe or a terminal


def read_bounded(path: Path) -> bytes:
    """More than MAX_BYTES only if the file is too large. Raises OSError."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    try:
        waiting, content, deadline = select.poll(), b"", time.monotonic() + PATIENCE
        waiting.register(descriptor, select.POLLIN)
        while len(content) <= MAX_BYTES:
            if not waiting.poll(max(deadline - time.monotonic(), 0) * 1000):
                raise OSError(errno.ETIMEDOUT, f"not a file, and it did not end in {PATIENCE} s")
            if not (piece := os.read(descriptor, MAX_BYTES)):
                break
            content += piece
        return content
    finally:
        os.close(descriptor)
