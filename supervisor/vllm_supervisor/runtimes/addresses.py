"""Find out whether the address that a server is to bind is free, and who holds it if not."""

import errno
import socket
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil
from psutil import CONN_LISTEN

from vllm_supervisor.model.launch import Endpoint
from vllm_supervisor.system import procfs


def address_in_use(endpoint: Endpoint) -> bool:
    """Whether the address is in use. Some vLLM versions would share it, which misleads probes."""
    if endpoint.unix_socket:
        return _unix_socket_in_use(Path(endpoint.unix_socket))
    if _bind_fails(endpoint, reuse=True):
        return True
    # A vLLM that is still loading has bound its port but does not listen. Only a strict bind
    # shows that, and a strict bind also fails for a dead server's closing connections.
    return not procfs.has_tcp_socket(endpoint.port) and _bind_fails(endpoint, reuse=False)


def _bind_fails(endpoint: Endpoint, *, reuse: bool) -> bool:
    try:
        with socket.socket(socket.AF_INET6 if ":" in endpoint.host else socket.AF_INET) as trial:
            trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, reuse)
            trial.bind((endpoint.host, endpoint.port))
    except (OSError, OverflowError, TypeError) as error:  # a bad address is for vLLM to report
        return getattr(error, "errno", None) == errno.EADDRINUSE
    return False


def listeners_on(port: int) -> Iterator[tuple[str, int]]:
    """Yield the address and pid of each listener that we may see. Raises psutil.Error."""
    for each in psutil.net_connections("tcp"):
        if each.status == CONN_LISTEN and each.pid and each.laddr and each.laddr.port == port:
            yield each.laddr.ip, each.pid


def describe_conflict(endpoint: Endpoint) -> str:
    if endpoint.unix_socket:
        return f"{endpoint.unix_socket} is in use"
    with suppress(psutil.Error):
        for _, pid in listeners_on(endpoint.port):
            return f"port {endpoint.port} is held by {psutil.Process(pid).name()} (pid {pid})"
    return f"port {endpoint.port} is in use"


def _unix_socket_in_use(path: Path) -> bool:
    """Whether a process holds the socket. A stale one is removed, as vLLM cannot bind over it."""
    # A live socket of the other type answers EPROTOTYPE, whether or not it listens yet.
    with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as trial:
        if not path.is_socket():
            return False
        if trial.connect_ex(str(path)) != errno.ECONNREFUSED:
            return True
        path.unlink()
    return False
