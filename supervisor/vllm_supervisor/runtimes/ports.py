"""Whether a server's address is free."""

import errno
import socket
from contextlib import suppress
from pathlib import Path

import psutil

from vllm_supervisor.model.launch import Endpoint


def is_taken(endpoint: Endpoint) -> bool:
    """vLLM may not notice: some versions share a port, and our probes would reach the other."""
    if endpoint.unix_socket:
        return _unix_socket_is_taken(Path(endpoint.unix_socket))
    with suppress(OverflowError):  # a port out of range is for vLLM to report
        try:
            with socket.socket(
                socket.AF_INET6 if ":" in endpoint.host else socket.AF_INET
            ) as trial:
                trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                trial.bind((endpoint.host, endpoint.port))
        except OSError as error:
            return error.errno == errno.EADDRINUSE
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
    """Also removes a socket that nobody listens on, as vLLM cannot bind over it."""
    with suppress(OSError), socket.socket(socket.AF_UNIX) as trial:
        if not path.is_socket():
            return False
        trial.setblocking(False)
        if trial.connect_ex(str(path)) != errno.ECONNREFUSED:
            return True
        path.unlink()
    return False
