"""The sockets that the supervisor listens on, and those by which it claims its servers."""

import asyncio
import errno
import hashlib
import ipaddress
import os
import socket
from collections.abc import Callable, Collection
from contextlib import suppress

from aiohttp import web

from vllm_supervisor.model.launch import Membership
from vllm_supervisor.model.states import UsageError
from vllm_supervisor.policy.loading import host_and_port
from vllm_supervisor.store.directory import DISK_TROUBLE, StateDirectory
from vllm_supervisor.system.waiting import wait_until

DEFAULT_LISTEN = "127.0.0.1:9847"
_SET_UP = 0.01  # seconds for the event loop to set up the connections that it has accepted
_LAST_REQUESTS = 1  # seconds for clients that are connected; new ones wait for as long


def listen_on_tcp(address: str | None) -> socket.socket:
    """Bind the HTTP port. If none was given and the default is taken, use any free port."""
    try:
        host, port = host_and_port(address or DEFAULT_LISTEN)
    except ValueError as error:
        raise UsageError(f"--listen {error}") from None
    try:
        return _listen(host, port)
    except (OSError, TypeError) as error:
        number = getattr(error, "errno", None) or 0
        if address is None and number == errno.EADDRINUSE:
            return _listen(host, 0)
        problem = os.strerror(number) if number > 0 else "unknown host"
        raise UsageError(f"cannot listen on {address or DEFAULT_LISTEN}: {problem}") from None


class PublicSocket:
    """The HTTP port. While it is not served, connections wait in the kernel's queue."""

    def __init__(self, listener: socket.socket) -> None:
        self.listener = listener
        self.runner: web.AppRunner | None = None
        self._site: web.SockSite | None = None
        self._accepting = listener

    async def serve(self) -> None:
        if self.runner and not self._site:
            self._accepting = self.listener.dup()  # the site closes what it gets
            self._site = web.SockSite(self.runner, self._accepting)
            await self._site.start()

    async def pause(self) -> None:
        """Stop accepting, and answer the clients that have been accepted."""
        site, self._site = self._site, None
        if site and self.runner and (server := self.runner.server):
            # If the site were stopped first, asyncio would reset a connection that is half set up.
            asyncio.get_running_loop().remove_reader(self._accepting)
            await asyncio.sleep(_SET_UP)
            await wait_until(lambda: not server.connections, _LAST_REQUESTS)
            await site.stop()


def listen_for_members(group: Membership) -> socket.socket:
    """Bind the group's port. A host name may not resolve yet, so it means every address."""
    try:
        if group.host != "localhost" and not _is_address(group.host):
            both = socket.has_dualstack_ipv6()
            family = socket.AF_INET6 if both else socket.AF_INET
            return socket.create_server(("", group.port), family=family, dualstack_ipv6=both)
        return _listen(group.host, group.port)
    except OSError as error:
        problem = os.strerror(error.errno or 0)
        raise UsageError(f"cannot listen for members on {group.leader}: {problem}") from None


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, port), family=family)


def _is_address(host: str) -> bool:
    with suppress(ValueError):
        return bool(ipaddress.ip_address(host))
    return False


def listen_in(directory: StateDirectory, warn: Callable[[str], None]) -> socket.socket | None:
    """Bind the control socket, for our user alone. Call while holding the directory's lock."""
    listener = socket.socket(socket.AF_UNIX)
    try:
        with directory.socket_address() as address:
            with suppress(FileNotFoundError):
                os.unlink(address)  # noqa: PTH108
            os.fchmod(listener.fileno(), 0o600)  # bind gives the file this mode
            listener.bind(address)
    except OSError as error:
        listener.close()
        problem = f"cannot make a socket in {directory.path}: {error.strerror}"
        if error.errno not in (*DISK_TROUBLE, errno.ENOENT):  # ENOENT: mkdir failed too
            raise UsageError(problem) from None
        warn(f"{problem}; `status` and the controls cannot reach us, but /api/v1/status works")
        return None
    listener.listen()
    return listener


class Claims:
    """Keeps two supervisors off one server, whatever their state directories.

    A claim is a name in the kernel's abstract socket namespace. It needs no disk, ends with its
    process, and has the same scope as a port: one network namespace.
    """

    def __init__(self) -> None:
        self._held: dict[str, socket.socket] = {}

    def take(self, server: str) -> None:
        """Claim a server. Raises UsageError if another supervisor has it."""
        if server in self._held:
            return
        digest = hashlib.sha256(server.encode(errors="replace")).hexdigest()[:32]
        try:
            with socket.socket(socket.AF_UNIX) as claim:
                claim.bind(f"\0vllm-supervisor-{digest}")
                self._held[server] = claim.dup()
        except OSError as error:  # other errors are no reason to leave the server down
            if error.errno == errno.EADDRINUSE:
                raise UsageError(
                    f"another supervisor is in charge of {server}; stop it, or add --observe"
                ) from None

    def keep(self, servers: Collection[str]) -> None:
        """Release all other claims, and take those of these servers that are free."""
        for server in self._held.keys() - servers:
            self._held.pop(server).close()
        for server in servers:
            with suppress(UsageError):
                self.take(server)
