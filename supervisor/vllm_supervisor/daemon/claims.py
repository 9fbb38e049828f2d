"""Keep two supervisors off one server, whatever their state directories.

A claim is a name in the kernel's abstract socket namespace. It needs no disk, ends with its
process, and has the same scope as a port: one network namespace.
"""

import errno
import hashlib
import socket
from collections.abc import Collection
from contextlib import suppress

from vllm_supervisor.model.errors import UsageError


class Claims:
    def __init__(self) -> None:
        self._held: dict[str, socket.socket] = {}

    def take(self, server: str) -> None:
        """Raises UsageError."""
        if server in self._held:
            return
        digest = hashlib.sha256(server.encode(errors="replace")).hexdigest()[:32]
        try:
            with socket.socket(socket.AF_UNIX) as claim:
                claim.bind(f"\0vllm-supervisor-{digest}")
                self._held[server] = claim.dup()
        except OSError as error:  # any other is no reason to leave the server down
            if error.errno == errno.EADDRINUSE:
                raise UsageError(
                    f"another supervisor is in charge of {server}; stop it, or add --observe"
                ) from None

    def keep(self, servers: Collection[str]) -> None:
        """These and no others, as far as they are free."""
        for server in self._held.keys() - servers:
            self._held.pop(server).close()
        for server in servers:
            if server not in self._held:
                with suppress(UsageError):
                    self.take(server)
