"""One run of a container: its processes, its address, its log and its vLLM config file."""

import io
import tarfile
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path, PurePosixPath

from vllm_supervisor.model.launch import SHM_SIZE, Endpoint
from vllm_supervisor.model.observations import EarlierOutput, Host, Printed, ProcessesSampled
from vllm_supervisor.probes.host import disk_space
from vllm_supervisor.runtimes.base import Listener
from vllm_supervisor.runtimes.docker.client import ApiError, DockerClient
from vllm_supervisor.runtimes.docker.container import Container, reach, with_only_port
from vllm_supervisor.runtimes.docker.logs import RunLog
from vllm_supervisor.runtimes.tree import ProcessTree, sample_in_time
from vllm_supervisor.system import procfs
from vllm_supervisor.system.waiting import BlockingCalls
from vllm_supervisor.vllm.command import Command
from vllm_supervisor.vllm.settings import parse_config, unreadable

_HIDDEN = (
    "the container's processes and stacks cannot be seen, so no stopped or spinning rank is named "
    "and hangs are found later; give the supervisor the host's pid namespace (--pid=host)"
)


class ContainerRun:
    """A container from one start to its end.

    Its processes are read on the host, and reported by the pids that its log uses.
    """

    def __init__(self, container: Container, network: Container, ours: Container | None) -> None:
        """The server uses the network of `network`, and the supervisor that of `ours`."""
        self.container, self._network, self._ours = container, network, ours
        self.log: RunLog | None = None  # while the core is watching it
        self.oom_kills = 0
        self.pause_reason: str | None = None
        self._port: int | None = None  # where the server should listen
        self._shows_listening = False  # by its sockets, so its log is not needed for that

        self.host_pid = int(container.state["Pid"])
        # In another pid namespace, the same pid would be an unrelated process.
        visible = procfs.is_in_container(self.host_pid, container.id)
        root = procfs.stat(self.host_pid) if visible else None
        self._hidden = container.is_running and not root
        self.tree = ProcessTree(None, {root.pid: root.started} if root else {})
        unshared = 1 if container.host_config.get("PidMode") != "host" else self.host_pid
        self.top = (root and procfs.inner_pid(root.pid)) or unshared
        self._inner: dict[tuple[int, int], int | None] = {}
        self._last, self._blocking = ProcessesSampled(()), BlockingCalls()

    @classmethod
    async def of(cls, engine: DockerClient, container: Container) -> "ContainerRun":
        own = await own_container(engine)
        network = await _network_of(engine, container)
        return cls(container, network, own and await _network_of(engine, own))

    def follow(self, engine: DockerClient, listener: Listener, warn: Callable[[str], None]) -> None:
        def on_output(event: Printed | EarlierOutput) -> None:
            needs_no_guess = isinstance(event, EarlierOutput) and self._shows_listening
            listener(EarlierOutput(event.lines) if needs_no_guess else event)

        self.log = RunLog(engine, self.container, on_output, warn)

    def close(self) -> None:
        if self.log:
            self.log.close()
        self.log = None

    def reach(self, endpoint: Endpoint) -> Endpoint | None:
        if endpoint.unix_socket:
            if not self._is_visible:
                return None
            path = _path_in(self.container, endpoint.unix_socket)
            return replace(endpoint, unix_socket=f"/proc/{self.host_pid}/root{path}")
        self._port = endpoint.port
        self._shows_listening = self._is_visible
        return reach(endpoint, self._network, self._ours)

    def guess(self, likely: Endpoint) -> Endpoint | None:
        if self._network.id != self.container.id or self._network.has_host_network:
            return None
        only = with_only_port(likely, self._network)
        self._port = only.port
        return reach(only, self._network, self._ours)

    @property
    def _is_visible(self) -> bool:
        return self.host_pid in self.tree.known

    async def sample(self, seconds: float) -> ProcessesSampled:
        if self._hidden:
            return ProcessesSampled((), _HIDDEN)
        return await sample_in_time(self._blocking, self._read, seconds)

    def within(self, host: Host) -> Host:
        """Return `host` with the container's /dev/shm, memory limit and OOM kills, not ours."""
        total, used = None, None
        if self._is_visible:
            total, used = disk_space(Path(f"/proc/{self.host_pid}/root/dev/shm"))
        if total is None and (size := self.container.launch.container.get(SHM_SIZE)):
            total = int(size)
        limit = self.container.host_config.get("Memory") or None
        if limit or procfs.own_container_id():  # or else both have the machine's
            host = replace(host, memory_limit_bytes=limit, memory_used_bytes=None)
        return replace(host, shm_total_bytes=total, shm_used_bytes=used, oom_kills=self.oom_kills)

    def _read(self) -> ProcessesSampled:
        stats = self.tree.scan()
        keys = [(stat.pid, stat.started) for stat in stats]
        self._inner = {key: self._inner.get(key) or procfs.inner_pid(key[0]) for key in keys}
        inner = {pid: number for (pid, _), number in self._inner.items() if number}
        samples = []
        for stat in stats:
            if pid := inner.get(stat.pid):
                sample, parent = procfs.sample(stat), inner.get(stat.parent, 0)
                samples.append(replace(sample, pid=pid, parent=parent, host_pid=stat.pid))
        # The kernel kills them all with the top process, so none must appear to have died first.
        if procfs.command(self.host_pid):
            listening = self._last.listening or (  # once is enough, and a busy table is long
                self._port is not None and bool(procfs.listening_hosts(self._port, self.host_pid))
            )
            self._last = ProcessesSampled(tuple(samples), listening=listening)
        return self._last


async def own_container(engine: DockerClient) -> Container | None:
    """Return the container that the supervisor runs in, if it belongs to this engine."""
    own_id = procfs.own_container_id()
    return await engine.inspect(own_id) if own_id else None


async def read_config(
    engine: DockerClient, container: Container, command: Command
) -> Mapping[str, object]:
    """Read vLLM's --config file out of a container, running or stopped."""
    if command.config_file is None:
        return {}
    path = _path_in(container, command.config_file)
    try:
        for _ in range(8):  # Docker does not follow a symbolic link at the end of a path
            archive = await engine.read(f"containers/{container.id}/archive", path=str(path))
            with tarfile.open(fileobj=io.BytesIO(archive)) as files:
                if (entry := files.next()) and entry.issym():
                    path = path.parent / entry.linkname
                elif entry and (file := files.extractfile(entry)):
                    return parse_config(command, file.read())
    except (ApiError, tarfile.TarError) as error:
        return unreadable(command, str(error))
    return unreadable(command, "not a file")


def _path_in(container: Container, path: str) -> PurePosixPath:
    return PurePosixPath(container.config.get("WorkingDir") or "/", path)


async def _network_of(engine: DockerClient, container: Container) -> Container:
    other = container.shares("NetworkMode")
    return (await engine.inspect(other) if other else None) or container
