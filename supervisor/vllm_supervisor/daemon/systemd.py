"""Tell systemd how things stand (sd_notify). Without NOTIFY_SOCKET this does nothing."""

import os
import socket
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

from vllm_supervisor.model.status import TargetStatus
from vllm_supervisor.report.text import printable

_EXTENSION = 30  # seconds more for a start or a stop, granted again and again while we are alive
_LONGEST_STATUS = 300


class Notifier:
    def __init__(self) -> None:
        address = os.environ.get("NOTIFY_SOCKET", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        watchdog = os.environ.get("WATCHDOG_USEC", "")
        self._every = min(int(watchdog) / 4e6, 5) if watchdog.isdecimal() else 5
        self._last: list[str] = []
        self._sent_at = 0.0

    @property
    def is_heard(self) -> bool:
        return bool(self._address)

    def beat(self, status: str, *, ready: bool, stopping: bool) -> None:
        """Call from the loop whose life the watchdog is to prove."""
        fields = ["WATCHDOG=1", f"STATUS={printable(status)[:_LONGEST_STATUS]}"]
        if stopping or ready:
            fields.append("STOPPING=1" if stopping else "READY=1")
        if stopping or not ready:
            fields.append(f"EXTEND_TIMEOUT_USEC={_EXTENSION * 10**6}")
        now = time.monotonic()
        if fields != self._last or now - self._sent_at >= self._every:
            self._last, self._sent_at = fields, now
            with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
                manager.setblocking(False)
                manager.sendto("\n".join(fields).encode(errors="replace"), self._address)


def summary(targets: Sequence[TargetStatus]) -> str:
    """Those that are not ready by name, as they are what an operator is looking for."""
    if len(targets) == 1:
        return f"{targets[0].name}: {targets[0].state}: {targets[0].reason}"
    parts = []
    for state, count in Counter(target.state for target in targets).most_common():
        names = [target.name for target in targets if target.state is state and not target.ready]
        listed = ", ".join([*names[:3], *["..."] * (len(names) > 3)])
        parts.append(f"{count} {state}" + (f" ({listed})" if names else ""))
    return ", ".join(parts) or "no targets"
