"""A server that spans machines.

Each node numbers its processes by itself. So that the core can tell them apart, it knows a process
by one number that has the node in front. On the leader, node 0, that is the plain pid.
"""

from dataclasses import dataclass, field

MAX_NODES = 256
NEEDS_A_GROUP = (
    "the server spans nodes, and one of them must not be restarted alone; "
    "see docs/groups.md, or use --observe"
)
NEEDS_HEADLESS = "only node 0's API server is watched, so the other nodes need --headless"
_STRIDE = 10**7  # above the kernel's highest pid


def on_node(node: int, pid: int) -> int:
    return node * _STRIDE + pid


def node_of(pid: int) -> int:
    return pid // _STRIDE


def local_pid(pid: int) -> int:
    return pid % _STRIDE


def name_pid(pid: int) -> str:
    return f"pid {local_pid(pid)}" + (f" on node {node_of(pid)}" if node_of(pid) else "")


@dataclass(frozen=True)
class Membership:
    """One supervisor's place in a group."""

    size: int
    node: int
    host: str  # the leader's
    port: int
    secret: bytes = field(repr=False)

    @property
    def leader(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"
