"""One life of a container, from a start to its end."""

import io
import tarfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import PurePosixPath

from vllm_supervisor.model.errors import UsageError
from vllm_supervisor.model.launch import Endpoint, Launch
from vllm_supervisor.model.observations import Printed, Recalled
from vllm_supervisor.policy.grammar import CommandLineGrammar
from vllm_supervisor.runtimes.base import Listener
from vllm_supervisor.runtimes.docker import endpoints
from vllm_supervisor.runtimes.docker.container import Container
from vllm_supervisor.runtimes.docker.engine import Engine, Refused
from vllm_supervisor.runtimes.docker.logs import RunLog
from vllm_supervisor.runtimes.docker.processes import ContainerProcesses
from vllm_supervisor.system import procfs
from vllm_supervisor.vllm.command import Command
from vllm_supervisor.vllm.config_file import parse_config, unreadable


class Run:
    def __init__(self, container: Container, network: Container, ours: Container | None) -> None:
        self.container, self._network, self._ours = container, network, ours
        self.processes = ContainerProcesses(container)
        self.log: RunLog | None = None  # while the core is watching it
        self.oom_kills = 0
        self.suspension: str | None = None
        self._shows_listening = False  # by its sockets, whatever its log says

    @classmethod
    async def of(cls, engine: Engine, container: Container) -> "Run":
        own = await own_container(engine)
        network = await _network_of(engine, container)
        return cls(container, network, own and await _network_of(engine, own))

    def follow(self, engine: Engine, listener: Listener, warn: Callable[[str], None]) -> None:
        def hear(event: Printed | Recalled) -> None:
            needs_no_guess = isinstance(event, Recalled) and self._shows_listening
            listener(Recalled(event.lines) if needs_no_guess else event)

        self.log = RunLog(engine, self.container, hear, warn)

    def close(self) -> None:
        log, self.log = self.log, None
        if log:
            log.close()

    def reach(self, endpoint: Endpoint) -> Endpoint | None:
        if endpoint.unix_socket:
            if not self.processes.are_visible:
                return None
            path = _path_in(self.container, endpoint.unix_socket)
            return replace(endpoint, unix_socket=f"/proc/{self.processes.host_pid}/root{path}")
        self.processes.port = endpoint.port
        self._shows_listening = self.processes.are_visible
        return endpoints.reach(endpoint, self._network, self._ours)

    def guess(self, likely: Endpoint) -> Endpoint | None:
        if self._network.id != self.container.id or endpoints.has_host_network(self._network):
            return None
        only = endpoints.with_only_port(likely, self._network)
        self.processes.port = only.port
        return endpoints.reach(only, self._network, self._ours)


async def own_container(engine: Engine) -> Container | None:
    """That which the supervisor runs in, if it is one of this engine's."""
    own_id = procfs.own_container_id()
    return await engine.inspect(own_id) if own_id else None


async def launch_of(
    engine: Engine, container: Container, holder: Container | None, grammar: CommandLineGrammar
) -> Launch:
    """With vLLM's --config file, as the container that now bears the name has it."""
    launch = container.launch
    with suppress(UsageError):  # vLLM will report it
        if holder:
            return replace(
                launch, config=await read_config(engine, holder, Command(launch, grammar))
            )
    return launch


async def read_config(
    engine: Engine, container: Container, command: Command
) -> Mapping[str, object]:
    """Works on a stopped container too."""
    if command.config_file is None:
        return {}
    path = _path_in(container, command.config_file)
    try:
        for _ in range(8):  # Docker does not follow a link in the last place
            archive = await engine.read(f"containers/{container.id}/archive", path=str(path))
            with tarfile.open(fileobj=io.BytesIO(archive)) as files:
                if (entry := files.next()) and entry.issym():
                    path = path.parent / entry.linkname
                elif entry and (file := files.extractfile(entry)):
                    return parse_config(command, file.read())
    except (Refused, tarfile.TarError) as error:
        return unreadable(command, str(error))
    return unreadable(command, "not a file")


def _path_in(container: Container, path: str) -> PurePosixPath:
    return PurePosixPath(container.config.get("WorkingDir") or "/", path)


async def _network_of(engine: Engine, container: Container) -> Container:
    other = container.shares("NetworkMode")
    return (await engine.inspect(other) if other else None) or container
