"""The sockets that the supervisor listens on. They are bound before anything is launched."""

import errno
import os
import socket
from contextlib import suppress

from vllm_supervisor.model.errors import UsageError
from vllm_supervisor.store.directory import StateDirectory

DEFAULT_LISTEN = "127.0.0.1:9847"


def listen_on_tcp(address: str | None) -> socket.socket:
    """Where none was asked for, a taken default gives way to any free port."""
    host, _, port = (address or DEFAULT_LISTEN).rpartition(":")
    if not port.isdecimal() or int(port) > 65535 or (address and ":" not in address):
        raise UsageError(f"--listen takes HOST:PORT, such as {DEFAULT_LISTEN}, not {address!r}")
    host = host.strip("[]")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, int(port)), family=family)
    except (OSError, TypeError) as error:
        number = getattr(error, "errno", None) or 0
        if address is None and number == errno.EADDRINUSE:
            return socket.create_server((host, 0))
        problem = os.strerror(number) if number > 0 else "unknown host"
        raise UsageError(f"cannot listen on {address or DEFAULT_LISTEN}: {problem}") from None


def address_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def listen_in(directory: StateDirectory) -> socket.socket:
    """For the owner alone. Call while holding the directory's lock."""
    listener = socket.socket(socket.AF_UNIX)
    try:
        with directory.socket_address() as address:
            with suppress(FileNotFoundError):
                os.unlink(address)  # noqa: PTH108
            os.fchmod(listener.fileno(), 0o600)  # bind gives the file this mode
            listener.bind(address)
    except OSError as error:
        listener.close()
        raise UsageError(f"cannot make a socket in {directory.path}: {error.strerror}") from None
    listener.listen()
    return listener
