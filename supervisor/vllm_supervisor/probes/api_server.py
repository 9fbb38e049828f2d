"""Read from the API server's process what its API does not show: connections and model files."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from vllm_supervisor.model.digest import digest
from vllm_supervisor.model.launch import Endpoint
from vllm_supervisor.system import procfs
from vllm_supervisor.vllm.command import Command

_MOST_SOCKETS = 4096


class ClientConnections:
    """Lists the connections that clients hold to one server. Nothing here can block.

    The kernel's table of connections is slow to read on a large machine, so it is read only when
    there is a new socket that our own connections do not account for. A server without clients is
    not searched for sockets at all, until it opens or closes a file.
    """

    def __init__(self) -> None:
        self._ports: dict[int, int | None] = {}  # by inode: the client's, or None for other sockets
        self._listeners: set[int] = set()
        self._open: tuple[list[list[str]], Sequence[int]] = [], ()  # descriptors, and our ports
        self._looks_without_clients = 0  # since those last changed

    def read(
        self, pids: Sequence[int], endpoint: Endpoint, own_ports: Sequence[int] = ()
    ) -> tuple[int, ...] | None:
        """Return a number for each connection, or None if these processes do not show them.

        The number is the client's port. On a Unix socket, which has none, it is the inode.
        """
        if (now_open := ([procfs.descriptors_of(pid) for pid in pids], own_ports)) != self._open:
            self._open, self._looks_without_clients = now_open, 0
        # One look is not enough: a client may take the number of a file that was open briefly.
        if self._looks_without_clients >= 2:
            return ()
        ports = self._search(pids, endpoint, len(own_ports))
        clients = None if ports is None else tuple(sorted(ports.difference(own_ports)))
        self._looks_without_clients = self._looks_without_clients + 1 if clients == () else 0
        return clients

    def _search(self, pids: Sequence[int], endpoint: Endpoint, own: int) -> set[int] | None:
        sockets = {inode for pid in pids for inode in procfs.sockets_of(pid)}
        if not sockets or len(sockets) > _MOST_SOCKETS:
            return None
        if not sockets <= self._ports.keys():
            may_be_connections = sum(self._ports.get(inode, 0) is not None for inode in sockets)
            if may_be_connections == own and self._listeners & sockets:
                return set()
            self._listeners, clients = procfs.connections_to(endpoint, pids[0])
            self._ports = {inode: clients.get(inode) for inode in sockets}
        if self._listeners.isdisjoint(sockets):
            return None
        return {port for inode in sockets if (port := self._ports.get(inode))}


def model_digest(pid: int, model: str, command: Command) -> str | None:
    """Return a digest that changes when the model's files do, or None if they are not found.

    `model` is a folder, a file or a name on the hub, as that process sees it. It may block.
    """
    env = command.env
    cache = env.get("XDG_CACHE_HOME") or f"{env.get('HOME') or '/root'}/.cache"
    home = env.get("HF_HOME") or f"{cache}/huggingface"
    hub = command.value("--download-dir") or env.get("HF_HUB_CACHE") or f"{home}/hub"
    refs = f"{hub}/models--{model.replace('/', '--')}/refs"
    for place, mark in ((model, _size_and_time), (refs, _commit)):
        with suppress(OSError, ValueError):
            path = procfs.path_of(pid, place)
            files = [path] if path.is_file() else sorted(path.iterdir())
            if marks := [mark(file) for file in files]:
                return digest(marks)
    return None


def _commit(ref: Path) -> str:
    """Not its time, as some versions of the hub's library rewrite it at every start."""
    return ref.read_text() if ref.is_file() else ref.name


def _size_and_time(file: Path) -> str:
    found = file.stat()
    return f"{file.name} {found.st_size} {found.st_mtime_ns}"
