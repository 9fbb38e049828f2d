"""How a server is started: its command, address, parallel sizes and place in a group of nodes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

Version = tuple[int, ...]

# The settings of a container that a remedy can change.
IMAGE, SHM_SIZE, IPC = "image", "shm_size", "ipc"
LAST_SERVED = "last-served"  # stands for an image's id until the history has supplied it
MASK = "***"  # stands for a secret
MAX_NODES = 256
NEEDS_A_GROUP = (
    "the server spans nodes, and one of them must not be restarted alone; "
    "see docs/multi-node.md, or use --observe"
)
NEEDS_HEADLESS = "only node 0's API server is watched, so the other nodes need --headless"
_PIDS_PER_NODE = 10**7  # above the kernel's highest pid


@dataclass(frozen=True)
class Launch:
    """A command and its whole environment. It can hold secrets, so it is never stored."""

    argv: tuple[str, ...]
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    config: Mapping[str, object] = field(default_factory=dict, repr=False)  # vLLM's --config file
    container: Mapping[str, str] = field(default_factory=dict)  # the settings that have an effect


@dataclass(frozen=True)
class Change:
    """An edit to a launch. The flag values "true" and "false" turn a switch on and off."""

    flags: Mapping[str, str] = field(default_factory=dict)
    remove_flags: tuple[str, ...] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    remove_env: tuple[str, ...] = ()
    container: Mapping[str, str] = field(default_factory=dict)

    def settings(self) -> dict[str, str | None]:
        """Return everything that this change touches, with None for a removal."""
        container = {f"container.{name}": value for name, value in self.container.items()}
        removed = dict.fromkeys(self.remove_flags + self.remove_env)
        return {**self.flags, **self.env, **container, **removed}

    @property
    def lacks_a_secret(self) -> bool:
        return MASK in (*self.flags.values(), *self.env.values())

    def without_secrets(self, redact: Callable[[str], str]) -> "Change":
        """Return a copy in which each value that contains a secret is masked as a whole."""

        def safe(name: str, value: str) -> str:
            return value if redact(f"{name}={value}") == f"{name}={value}" else MASK

        flags = {name: safe(name, value) for name, value in self.flags.items()}
        return replace(self, flags=flags, env={k: safe(k, v) for k, v in self.env.items()})


@dataclass(frozen=True)
class Endpoint:
    """Where a server takes HTTP requests."""

    host: str  # the address that the server binds
    port: int
    unix_socket: str | None = None
    certificate: str | None = None  # set when the server speaks TLS
    certificate_key: str | None = None

    @property
    def url(self) -> str:
        scheme = "https" if self.certificate else "http"
        if self.unix_socket:
            return f"{scheme}://localhost"
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host)
        return (
            f"{scheme}://[{host}]:{self.port}" if ":" in host else f"{scheme}://{host}:{self.port}"
        )


@dataclass(frozen=True)
class Topology:
    """The parallel sizes of a launch."""

    tensor: int = 1
    pipeline: int = 1
    context: int = 1  # prefill context parallelism
    data: int = 1
    engines: tuple[int, ...] = (0,)  # the data-parallel ranks behind this endpoint
    nodes: int = 1  # at least this many start and stop together
    all_local: bool = True  # every rank descends from the launched process
    sizes_known: bool = True  # False where nothing shows the flags
    has_outside_peers: bool = False  # data-parallel ranks behind other endpoints step with ours
    is_elastic: bool = False  # engines come and go while it serves
    transfers_cache: bool = False  # to or from other servers

    @property
    def ranks_per_engine(self) -> int:
        return self.tensor * self.pipeline * self.context


@dataclass(frozen=True)
class Membership:
    """One supervisor's place in a group."""

    size: int
    node: int
    host: str  # the leader's host
    port: int
    secret: bytes = field(repr=False)

    @property
    def leader(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def on_node(node: int, pid: int) -> int:
    """Combine a node and a pid into one number, as pids are unique only within a node.

    The core knows every process by this number. On the leader, node 0, it is the plain pid.
    """
    return node * _PIDS_PER_NODE + pid


def node_of(pid: int) -> int:
    return pid // _PIDS_PER_NODE


def local_pid(pid: int) -> int:
    return pid % _PIDS_PER_NODE


def name_pid(pid: int) -> str:
    return f"pid {local_pid(pid)}" + (f" on node {node_of(pid)}" if node_of(pid) else "")
