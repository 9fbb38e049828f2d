"""What `docker inspect` says of a container.

From the address that a server binds in its container to one at which we can reach it.
"""

import ipaddress
import re
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from signal import SIGINT, SIGKILL, SIGQUIT, SIGTERM, Signals

from vllm_supervisor.model.launch import IMAGE, IPC, SHM_SIZE, Endpoint, Launch
from vllm_supervisor.model.ownership import Document

SECOND = 10**9  # Docker's times are in nanoseconds
_STAMP = re.compile(r"([\d-]+T[\d:]+)(?:\.(\d+))?(Z|[+-][\d:]+)")
_SET_ASIDE = re.compile(r".*-(original|next)-[0-9a-f]{12}")
_ORCHESTRATORS = {"com.docker.swarm.task.id": "Swarm", "io.kubernetes.pod.uid": "Kubernetes"}


def nanoseconds(stamp: str) -> int:
    """0 for the year 1, by which Docker means never."""
    parts = _STAMP.fullmatch(stamp)
    if not parts or stamp.startswith("0001"):
        return 0
    whole = datetime.fromisoformat(parts[1] + parts[3]).astimezone(UTC)
    return int(whole.timestamp()) * SECOND + int((parts[2] or "").ljust(9, "0")[:9])


def as_query(time: int) -> str:
    return "{}.{:09}".format(*divmod(time, SECOND))


def is_set_aside(name: str) -> bool:
    """Whether it is a parked original, or a replacement that has not taken its place yet."""
    return _SET_ASIDE.fullmatch(name) is not None


@dataclass(frozen=True)
class Container:
    document: Document = field(repr=False)

    @property
    def id(self) -> str:
        return str(self.document["Id"])

    @property
    def name(self) -> str:
        return str(self.document["Name"]).removeprefix("/")

    @property
    def config(self) -> Document:
        return dict(self.document["Config"])

    @property
    def host_config(self) -> Document:
        return dict(self.document["HostConfig"])

    @property
    def state(self) -> Document:
        return dict(self.document["State"])

    @property
    def labels(self) -> dict[str, str]:
        return self.config.get("Labels") or {}

    @property
    def networks(self) -> dict[str, Document]:
        return self.document["NetworkSettings"].get("Networks") or {}

    @property
    def started_at(self) -> int:
        return nanoseconds(self.state["StartedAt"])

    @property
    def run(self) -> str:
        """Names one life of the container, from a start to the next."""
        return f"{self.id} {self.started_at}"

    @property
    def is_running(self) -> bool:
        return bool(self.state["Running"]) and not self.is_restarting

    @property
    def is_restarting(self) -> bool:
        """It has ended, and its restart policy is about to start it again."""
        return bool(self.state["Restarting"])

    @property
    def removes_itself(self) -> bool:
        return bool(self.host_config.get("AutoRemove"))

    @property
    def is_fleeting(self) -> bool:
        """Docker removes it when this run ends, or is at it already."""
        return self.removes_itself and self.started_at > 0

    @property
    def is_going(self) -> bool:
        """A removal takes a while if much was written, and nothing can start it meanwhile."""
        return self.state["Status"] == "removing" or (self.is_fleeting and not self.is_running)

    @property
    def log_begins_at(self) -> int:
        """A run's first lines can be stamped before its start, and its last after its end."""
        started, finished = self.started_at, nanoseconds(self.state["FinishedAt"])
        if finished > started:  # so the end of the run before is not known
            return started - SECOND // 10
        return max(started - SECOND, (finished + started) // 2)

    @property
    def stop_signals(self) -> set[int]:
        signals: set[int] = {SIGTERM, SIGKILL, SIGINT, SIGQUIT}
        own = str(self.config.get("StopSignal") or "").upper().removeprefix("SIG")
        with suppress(KeyError):
            signals.add(int(own) if own.isdecimal() else Signals[f"SIG{own}"])
        return signals

    @property
    def launch(self) -> Launch:
        config, host = self.config, self.host_config
        argv = (*(config.get("Entrypoint") or ()), *(config.get("Cmd") or ()))
        assignments = (entry.partition("=") for entry in config.get("Env") or ())
        env = {name: value for name, is_set, value in assignments if is_set}
        settings = {IMAGE: self.document["Image"]}
        mounted = [m["Destination"] for m in self.document["Mounts"]] + [*(host.get("Tmpfs") or ())]
        if not any(path.rstrip("/") == "/dev/shm" for path in mounted):
            ipc = host.get("IpcMode") or "private"
            if ipc in ("private", "host"):  # any other is shared with a container on purpose
                settings[IPC] = ipc
            if ipc in ("private", "shareable"):
                settings[SHM_SIZE] = str(host["ShmSize"])
        return Launch(argv, env, container=settings)

    def shares(self, kind: str) -> str | None:
        """The container whose NetworkMode or PidMode this one has joined."""
        mode, _, other = str(self.host_config.get(kind)).partition(":")
        return other if mode == "container" else None

    def why_not_ours(self, own: "Container | None") -> str | None:
        """`own` is the container that the supervisor runs in."""
        for label, orchestrator in _ORCHESTRATORS.items():
            if label in self.labels:
                return f"{self.name} belongs to {orchestrator}, which would undo what we do"
        if own and own.id == self.id:
            return f"{self.name} is the supervisor's own container"
        for kind, what in (("PidMode", "pid"), ("NetworkMode", "network")):
            if own and own.shares(kind) in (self.id, self.name):
                return (
                    f"the supervisor has joined the {what} namespace of {self.name}, which would "
                    "not outlast a restart; use the host's pid namespace and a shared network"
                )
        return None


_ANY = ("", "0.0.0.0", "::")


def reach(endpoint: Endpoint, network: Container, own: Container | None) -> Endpoint | None:
    """`network` is the container whose network the server has; `own` that whose network we have."""
    on_host = own is None or has_host_network(own)
    if (own and own.id == network.id) or (on_host and has_host_network(network)):
        return endpoint
    if _is_loopback(endpoint.host):
        return None
    ours = {} if own is None or on_host else own.networks
    gateway = next((n["Gateway"] for n in ours.values() if n.get("Gateway")), None)
    ways: list[tuple[str | None, int]] = []
    if has_host_network(network):
        ways.append((gateway if endpoint.host in _ANY else endpoint.host, endpoint.port))
    theirs = network.networks
    ways += [(theirs[name].get("IPAddress"), endpoint.port) for name in theirs if name in ours]
    for binding in _published(network).get(f"{endpoint.port}/tcp") or ():
        host, port = binding["HostIp"], int(binding["HostPort"])
        if on_host:
            ways.append((host or "0.0.0.0", port))
        elif not _is_loopback(host):
            ways.append((gateway if host in _ANY else host, port))
    if on_host:
        ways += [(each.get("IPAddress"), endpoint.port) for each in theirs.values()]
    return next((replace(endpoint, host=host, port=port) for host, port in ways if host), None)


def with_only_port(endpoint: Endpoint, network: Container) -> Endpoint:
    """For a script that keeps its flags to itself: the one published port, else the one exposed."""
    ports = {name: bindings for name, bindings in _published(network).items() if "/tcp" in name}
    for names in ([name for name in ports if ports[name]], list(ports)):
        if len(names) == 1:
            return replace(endpoint, port=int(names[0].partition("/")[0]))
    return endpoint


def _published(container: Container) -> dict[str, list[dict[str, str]] | None]:
    return container.document["NetworkSettings"].get("Ports") or {}


def has_host_network(container: Container) -> bool:
    return container.host_config.get("NetworkMode") == "host"


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"
