"""The processes behind a URL, if they are vLLM's and on this machine. They are only ever read."""

from contextlib import suppress
from dataclasses import dataclass, replace
from urllib.parse import urlsplit

import psutil

from vllm_supervisor.model.launch import Launch
from vllm_supervisor.model.observations import ProcessesSampled
from vllm_supervisor.policy.schema import Policy
from vllm_supervisor.runtimes.tree import Tree
from vllm_supervisor.system import procfs
from vllm_supervisor.vllm.command import Command

_LOOPBACK = {"localhost": ("127.0.0.1", "::1"), "127.0.0.1": ("127.0.0.1",), "::1": ("::1",)}
_EVERY_ADDRESS = ("0.0.0.0", "::")


class Unseen(Exception):
    """The message says why."""


@dataclass(frozen=True)
class ListeningServer:
    argv: tuple[str, ...]
    top: procfs.Stat
    tree: Tree

    @property
    def has_ended(self) -> bool:
        return not procfs.is_alive(self.top.pid, self.top.started)

    def sample(self) -> ProcessesSampled:
        """The top process first. May block."""
        stats = sorted(self.tree.scan(), key=lambda stat: (stat.started, stat.pid))
        return ProcessesSampled(tuple(replace(procfs.sample(s), host_pid=s.pid) for s in stats))


def address_in(url: str) -> tuple[str, int]:
    parts = urlsplit(url)
    return parts.hostname or "", parts.port or (443 if parts.scheme == "https" else 80)


def find_server(url: str, policy: Policy) -> ListeningServer:
    """Raises Unseen. May block."""
    host, port = address_in(url)
    if host not in _LOOPBACK:
        raise Unseen("they are looked for only behind localhost, 127.0.0.1 or ::1")
    with suppress(psutil.Error, OSError):
        for socket in psutil.net_connections("tcp"):
            bound = socket.laddr and socket.laddr.ip in (*_LOOPBACK[host], *_EVERY_ADDRESS)
            here = bound and socket.laddr and socket.laddr.port == port
            if here and socket.status == psutil.CONN_LISTEN and socket.pid:
                return _server_at(socket.pid, policy)
    raise Unseen(f"no process that we may see listens on port {port}; run as the server's user")


def _server_at(pid: int, policy: Policy) -> ListeningServer:
    top, argv = procfs.stat(pid), tuple(psutil.Process(pid).cmdline())
    if not top or not argv or not Command(Launch(argv), policy.command_line).editable:
        raise Unseen("what listens there is not `vllm serve`, but a proxy or a wrapper")
    if procfs.inner_pid(pid) not in (pid, None):
        raise Unseen("the server is in a container; observe it with --container")
    return ListeningServer(argv, top, Tree(None, {pid: top.started}))
