"""Whether a server's address is free."""

import errno
import socket
from contextlib import suppress
from pathlib import Path

import psutil

from vllm_supervisor.model.launch import Endpoint
from vllm_supervisor.system import procfs


def is_taken(endpoint: Endpoint) -> bool:
    """vLLM may not notice: some versions share a port, and our probes would reach the other."""
    if endpoint.unix_socket:
        return _unix_socket_is_taken(Path(endpoint.unix_socket))
    if _in_use(endpoint, reuse=True):
        return True
    # A vLLM that is still loading has bound its port but does not listen. Only a strict bind
    # shows that, and a strict bind also fails for a dead server's closing connections.
    return not procfs.has_tcp_socket(endpoint.port) and _in_use(endpoint, reuse=False)


def _in_use(endpoint: Endpoint, *, reuse: bool) -> bool:
    try:
        with socket.socket(socket.AF_INET6 if ":" in endpoint.host else socket.AF_INET) as trial:
            trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, reuse)
            trial.bind((endpoint.host, endpoint.port))
    except (OSError, OverflowError, TypeError) as error:  # a bad address is for vLLM to report
        return getattr(error, "errno", None) == errno.EADDRINUSE
    return False


def describe_holder(endpoint: Endpoint) -> str:
    if endpoint.unix_socket:
        return f"{endpoint.unix_socket} is in use"
    with suppress(psutil.Error):
        for connection in psutil.net_connections("tcp"):
            here = connection.laddr and connection.laddr.port == endpoint.port
            if here and connection.pid and connection.status == psutil.CONN_LISTEN:
                name = psutil.Process(connection.pid).name()
                return f"port {endpoint.port} is held by {name} (pid {connection.pid})"
    return f"port {endpoint.port} is in use"


def _unix_socket_is_taken(path: Path) -> bool:
    """Also removes a socket that no process holds, as vLLM cannot bind over it."""
    # A live socket of the other type answers EPROTOTYPE, whether or not it listens yet.
    with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as trial:
        if not path.is_socket():
            return False
        if trial.connect_ex(str(path)) != errno.ECONNREFUSED:
            return True
        path.unlink()
    return False
