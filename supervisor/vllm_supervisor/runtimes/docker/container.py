"""Read the output of `docker inspect`, and find an address that reaches a container's server."""

import ipaddress
import re
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from signal import SIGINT, SIGKILL, SIGQUIT, SIGTERM, Signals

from vllm_supervisor.model.history import Document
from vllm_supervisor.model.launch import IMAGE, IPC, SHM_SIZE, Endpoint, Launch

SECOND = 10**9  # Docker's times are in nanoseconds
_STAMP = re.compile(r"([\d-]+T[\d:]+)(?:\.(\d+))?(Z|[+-][\d:]+)")
_SET_ASIDE = re.compile(r".*-(original|next)-[0-9a-f]{12}")
_ORCHESTRATORS = {"com.docker.swarm.task.id": "Swarm", "io.kubernetes.pod.uid": "Kubernetes"}
_ANY = ("", "0.0.0.0", "::")


def parse_timestamp(stamp: str) -> int:
    """Parse one of Docker's timestamps. Returns 0 for the year 1, which means never."""
    parts = _STAMP.fullmatch(stamp)
    if not parts or stamp.startswith("0001"):
        return 0
    whole = datetime.fromisoformat(parts[1] + parts[3]).astimezone(UTC)
    return int(whole.timestamp()) * SECOND + int((parts[2] or "").ljust(9, "0")[:9])


def format_timestamp(time: int) -> str:
    return "{}.{:09}".format(*divmod(time, SECOND))


def is_set_aside(name: str) -> bool:
    """Whether the name is that of a parked original, or of a replacement not yet in its place."""
    return _SET_ASIDE.fullmatch(name) is not None


class Container:
    """A container as it was when it was inspected."""

    def __init__(self, document: Document) -> None:
        self.document = document
        self.id: str = document["Id"]
        self.name: str = document.get("Name", "").removeprefix("/")
        self.config: Document = document.get("Config") or {}
        self.host_config: Document = document.get("HostConfig") or {}
        self.state: Document = document.get("State") or {}
        self.labels: dict[str, str] = self.config.get("Labels") or {}
        # Only this label shows that Compose made it, as the others are also on images it builds.
        self.definition = self.labels.get("com.docker.compose.config-hash")

        network = document.get("NetworkSettings") or {}
        self.networks: dict[str, Document] = network.get("Networks") or {}
        self.ports: dict[str, list[Document] | None] = network.get("Ports") or {}
        self.has_host_network = self.host_config.get("NetworkMode") == "host"

        self.started_at = parse_timestamp(self.state.get("StartedAt", ""))
        self.run = f"{self.id} {self.started_at}"  # names one run, from one start to the next
        # Restarting means that it has ended, and its restart policy is about to start it again.
        self.is_restarting = bool(self.state.get("Restarting"))
        self.is_running = bool(self.state.get("Running")) and not self.is_restarting
        self.removes_itself = bool(self.host_config.get("AutoRemove"))

    @property
    def is_removed_on_exit(self) -> bool:
        """Whether Docker removes it when this run ends, or is already doing so."""
        return self.removes_itself and self.started_at > 0

    @property
    def is_being_removed(self) -> bool:
        """Whether it is being removed. That can take long, and nothing can start it meanwhile."""
        has_exited = self.is_removed_on_exit and not self.is_running
        return has_exited or self.state["Status"] == "removing"

    @property
    def log_begins_at(self) -> int:
        """When this run's log begins. Lines can be stamped before a start, or after an end."""
        started, finished = self.started_at, parse_timestamp(self.state["FinishedAt"])
        if finished > started:  # it has ended, so the previous run's end is no longer known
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
        """Return the container whose NetworkMode or PidMode this one has joined, if any."""
        mode, _, other = str(self.host_config.get(kind)).partition(":")
        return other if mode == "container" else None

    def why_not_ours(self, own: "Container | None") -> str | None:
        """Say why we must not supervise it, if so. `own` is the supervisor's container."""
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


def reach(endpoint: Endpoint, network: Container, own: Container | None) -> Endpoint | None:
    """Translate the address that a server binds into one that we can connect to, or None.

    `network` is the container whose network the server uses, and `own` the one whose network we
    use.
    """
    on_host = own is None or own.has_host_network
    if (own and own.id == network.id) or (on_host and network.has_host_network):
        return endpoint
    if _is_loopback(endpoint.host):
        return None
    ours = {} if own is None or on_host else own.networks
    gateway = next((n["Gateway"] for n in ours.values() if n.get("Gateway")), None)
    routes: list[tuple[str | None, int]] = []
    if network.has_host_network:
        routes.append((gateway if endpoint.host in _ANY else endpoint.host, endpoint.port))
    theirs = network.networks
    routes += [(theirs[name].get("IPAddress"), endpoint.port) for name in theirs if name in ours]
    for binding in network.ports.get(f"{endpoint.port}/tcp") or ():
        host, port = binding["HostIp"], int(binding["HostPort"])
        if on_host:
            routes.append((host or "0.0.0.0", port))
        elif not _is_loopback(host):
            routes.append((gateway if host in _ANY else host, port))
    if on_host:
        routes += [(each.get("IPAddress"), endpoint.port) for each in theirs.values()]
    return next((replace(endpoint, host=host, port=port) for host, port in routes if host), None)


def with_only_port(endpoint: Endpoint, network: Container) -> Endpoint:
    """Guess a port that a script hides: the only published one, else the only exposed one."""
    ports = {name: bindings for name, bindings in network.ports.items() if "/tcp" in name}
    for names in ([name for name in ports if ports[name]], list(ports)):
        if len(names) == 1:
            return replace(endpoint, port=int(names[0].partition("/")[0]))
    return endpoint


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"
