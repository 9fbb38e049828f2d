"""Requests to the running supervisor, over the socket in its state directory."""

import json
import socket
from typing import Any

from vllm_supervisor.model.errors import UsageError
from vllm_supervisor.store.directory import StateDirectory

_TIMEOUT = 5


def ask_supervisor(directory: StateDirectory, request: str = "GET /api/v1/status") -> Any:
    """None if none is running."""
    try:
        with directory.socket_address() as address, socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(_TIMEOUT)
            connection.connect(address)
            connection.sendall(f"{request} HTTP/1.0\r\n\r\n".encode())
            with connection.makefile("rb") as reply:
                return json.loads(reply.read().partition(b"\r\n\r\n")[2])
    except (FileNotFoundError, ConnectionError, ValueError):
        return None
    except TimeoutError:
        raise UsageError(f"the supervisor in {directory.path} runs but does not answer") from None
    except OSError as error:
        raise UsageError(f"cannot use {directory.path}: {error.strerror}") from None
