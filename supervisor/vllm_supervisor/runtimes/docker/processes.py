"""A container's processes, as the host sees them, under the pids that its log shows."""

from dataclasses import replace
from pathlib import Path

from vllm_supervisor.model.launch import SHM_SIZE
from vllm_supervisor.model.observations import Host, ProcessesSampled
from vllm_supervisor.probes.host import space
from vllm_supervisor.runtimes.docker.container import Container
from vllm_supervisor.runtimes.tree import STUCK, Tree
from vllm_supervisor.system import procfs
from vllm_supervisor.system.waiting import Errand

_HIDDEN = (
    "the container's processes and stacks cannot be seen, so no stopped or spinning rank is named "
    "and hangs are found later; give the supervisor the host's pid namespace (--pid=host)"
)


class ContainerProcesses:
    def __init__(self, container: Container) -> None:
        self._container, self.host_pid = container, int(container.state["Pid"])
        # In another pid namespace the same number would be a stranger.
        visible = procfs.is_in_container(self.host_pid, container.id)
        root = procfs.stat(self.host_pid) if visible else None
        self._hidden = container.is_running and not root
        self.tree = Tree(None, {root.pid: root.started} if root else {})
        unshared = 1 if container.host_config.get("PidMode") != "host" else self.host_pid
        self.top = (root and procfs.inner_pid(root.pid)) or unshared
        self.port: int | None = None  # that the server is to listen on
        self._inner: dict[tuple[int, int], int | None] = {}
        self._last, self._errand = ProcessesSampled(()), Errand()

    @property
    def are_visible(self) -> bool:
        return self.host_pid in self.tree.known

    async def sample(self, seconds: float) -> ProcessesSampled:
        if self._hidden:
            return ProcessesSampled((), _HIDDEN)
        try:
            return await self._errand.run(self._read, seconds)
        except TimeoutError:
            return ProcessesSampled((), STUCK)

    def within(self, host: Host) -> Host:
        """With the container's /dev/shm and memory limit in place of our own."""
        total, used = None, None
        if self.are_visible:
            total, used = space(Path(f"/proc/{self.host_pid}/root/dev/shm"))
        if total is None and (size := self._container.launch.container.get(SHM_SIZE)):
            total = int(size)
        limit = self._container.host_config.get("Memory") or None
        if limit or procfs.own_container_id():  # or else both have the machine's
            host = replace(host, memory_limit_bytes=limit, memory_used_bytes=None)
        return replace(host, shm_total_bytes=total, shm_used_bytes=used)

    def _read(self) -> ProcessesSampled:
        stats = self.tree.scan()
        keys = [(stat.pid, stat.started) for stat in stats]
        self._inner = {key: self._inner.get(key) or procfs.inner_pid(key[0]) for key in keys}
        inner = {pid: number for (pid, _), number in self._inner.items() if number}
        samples = [
            replace(
                procfs.sample(stat),
                pid=inner[stat.pid],
                parent=inner.get(stat.parent, 0),
                host_pid=stat.pid,
            )
            for stat in stats
            if stat.pid in inner
        ]
        # The kernel ends them all with the top one, and they must not seem to have gone first.
        if procfs.command(self.host_pid):
            listening = self._last.listening or (  # once is enough, and a busy table is long
                self.port is not None and bool(procfs.listening_hosts(self.port, self.host_pid))
            )
            self._last = ProcessesSampled(tuple(samples), listening=listening)
        return self._last
