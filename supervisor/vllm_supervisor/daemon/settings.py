"""What to supervise and how, from the command line or a config file. Read again on a reload."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from pathlib import Path

from vllm_supervisor.daemon.grouping import GroupOptions
from vllm_supervisor.daemon.launches import read_launch
from vllm_supervisor.daemon.watched_policy import WatchedPolicy
from vllm_supervisor.model.errors import UsageError
from vllm_supervisor.model.launch import Endpoint, Launch
from vllm_supervisor.model.nodes import NEEDS_A_GROUP, Membership
from vllm_supervisor.policy.config import Entry, docker_url, host_and_port, parse_config
from vllm_supervisor.policy.document import Document, PolicyError, read_document
from vllm_supervisor.policy.loading import load_policy
from vllm_supervisor.policy.schema import Policy
from vllm_supervisor.vllm.command import Command
from vllm_supervisor.vllm.settings import endpoint_of, states_its_address, topology_of

DEFAULT_DOCKER = "unix:///var/run/docker.sock"


@dataclass(frozen=True)
class Spec:
    """One server: a launch of our own, a container, a launcher's, or only a URL.

    Or each container that has labels.
    """

    name: str
    policy: Policy
    launch: Launch | None = None
    container: str | None = None
    labels: tuple[str, ...] = ()
    url: str | None = None
    log: Path | None = None  # with only a URL
    companion_logs: tuple[Path, ...] = ()
    companion_containers: tuple[str, ...] = ()
    sidecar: Path | None = None  # the volume that is shared with the launcher
    group: Membership | None = None

    @property
    def is_only_url(self) -> bool:
        return not (self.launch or self.container or self.labels or self.sidecar)

    @property
    def identity(self) -> tuple[object, ...]:
        """What cannot change while it is being followed."""
        if self.is_only_url:
            return self.url, self.log
        return self.container, self.labels, self.sidecar

    @cached_property
    def command(self) -> Command | None:
        return Command(self.launch, self.policy.command_line) if self.launch else None

    @cached_property
    def binds(self) -> Endpoint | None:
        """On our own network, where that is known."""
        command = self.command
        return endpoint_of(command) if command and states_its_address(command) else None

    @cached_property
    def address(self) -> str | None:
        """Of a server of our own, in the same words for any supervisor. Never a guess."""
        binds = self.binds
        if self.launch and self.probed:
            return f"the server at {self.probed.partition('//')[2]}"
        if binds and binds.unix_socket:
            with suppress(OSError):  # another container may have a folder of the same name
                path = Path(binds.unix_socket)
                folder = path.parent.stat()
                return f"the socket {path.name} in folder {folder.st_dev}:{folder.st_ino}"
        return None

    @cached_property
    def probed(self) -> str | None:
        """Where the probes go, if that depends on no container and no script."""
        endpoint = self.binds
        url = self.url or (endpoint.url if endpoint and not endpoint.unix_socket else None)
        return url and url.replace("//localhost", "//127.0.0.1")


@dataclass(frozen=True)
class Settings:
    specs: tuple[Spec, ...]
    policy: Policy  # for what concerns all targets
    from_file: bool
    listen: str | None = None
    state_dir: Path | None = None
    docker_host: str | None = None
    observe: bool = False
    watched_policy: WatchedPolicy | None = None
    problem: str | None = None  # with the policy, so that its last good copy stands in

    @property
    def uses_docker(self) -> bool:
        return any(s.container or s.labels or s.companion_containers for s in self.specs)


def docker_of(configured: str | None) -> str:
    try:
        return docker_url(configured or os.environ.get("DOCKER_HOST") or DEFAULT_DOCKER)
    except ValueError as error:
        raise UsageError(f"DOCKER_HOST {error}") from None


def for_one(
    name: str, entry: Entry, group: GroupOptions | None, policy: str | None, *, observe: bool
) -> Settings:
    rules = load_policy(policy or "default")
    spec = _spec(name, entry, rules, Path())
    if group:
        spec = replace(spec, group=group.membership(spec.command))
    elif not observe:
        _refuse_one_of_many_nodes(spec)
    return Settings((spec,), rules, from_file=False, observe=observe)


def from_file(path: Path, policy: str | None = None, *, observe: bool = False) -> Settings:
    """`policy` is the command line's, which takes the place of the file's general one."""
    document = read_document(path)
    config, folder = parse_config(document), path.parent
    load: Callable[[str], Policy] = cache(partial(load_policy, folder=folder))
    general = load_policy(policy) if policy else None
    with _at(document, "policy"):
        general = general or load(config.policy or "default")
    observe = observe or config.observe
    specs: list[Spec] = []
    for name, entry in config.targets.items():
        with _at(document, "targets", name, "policy"):
            rules = load(entry.policy) if entry.policy else general
        with _at(document, "targets", name, "url" if entry.url else "command"):
            spec = _spec(name, entry, rules, folder)
            if spec.is_only_url and not observe:
                raise UsageError(
                    "give one of command, container, label and sidecar; "
                    "a url alone needs `observe: true`"
                )
            if not observe:
                _refuse_one_of_many_nodes(spec)
            _refuse_a_shared_address(spec, specs, config.listen)
        specs.append(spec)
    state_dir = _path(config.state_dir, folder) if config.state_dir else None
    return Settings(
        tuple(specs), general, True, config.listen, state_dir, config.docker_host, observe
    )


def clash(one: Endpoint | None, other: Endpoint | None) -> bool:
    if not one or not other:
        return False
    if one.unix_socket or other.unix_socket:
        return one.unix_socket == other.unix_socket
    hosts = {each.host.replace("localhost", "127.0.0.1") for each in (one, other)}
    return one.port == other.port and (len(hosts) == 1 or bool(hosts & {"0.0.0.0", "::"}))


def _refuse_one_of_many_nodes(spec: Spec) -> None:
    if spec.command and topology_of(spec.command).nodes > 1:
        raise UsageError(NEEDS_A_GROUP)


def _refuse_a_shared_address(spec: Spec, others: list[Spec], listen: str | None) -> None:
    """One server's hang would be blamed on the other."""
    for other in others:
        if spec.sidecar and spec.sidecar == other.sidecar:
            raise UsageError(f"the target {other.name} has this launcher")
        if clash(other.binds, spec.binds) or (spec.probed and spec.probed == other.probed):
            raise UsageError(
                f"the target {other.name} has this address; give another --port or url"
            )
    if listen and clash(spec.binds, Endpoint(*host_and_port(listen))):
        raise UsageError("`listen` has this address, and is for the supervisor's own port")


def _path(text: str, folder: Path) -> Path:
    return folder / os.path.expanduser(text)  # noqa: PTH111 - never raises


def _spec(name: str, entry: Entry, policy: Policy, folder: Path) -> Spec:
    env = {**os.environ, **entry.env}
    return Spec(
        name,
        policy,
        read_launch(entry.command, env, policy) if entry.command else None,
        entry.container,
        entry.label,
        entry.url,
        _path(entry.log, folder) if entry.log else None,
        tuple(_path(log, folder) for log in dict.fromkeys(entry.companion_logs)),
        tuple(dict.fromkeys(entry.companion_containers)),
        _path(entry.sidecar, folder) if entry.sidecar else None,
    )


@contextmanager
def _at(document: Document, *key: str) -> Iterator[None]:
    """Give an error the line of this key, unless it has one of its own."""
    try:
        yield
    except PolicyError:
        raise
    except UsageError as error:
        raise PolicyError(document.mistake(key, str(error))) from None
