"""What to supervise and how, from the command line or a config file. Read again on a reload.

A watched policy changes while we run, as a ConfigMap's does, and a bad edit reaches every pod at
once. It must not keep a restarted sidecar down, so the last good policy is kept as one file.
"""

import json
import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from pathlib import Path

import yaml

from vllm_supervisor.daemon.destinations import from_option, heartbeat_urls, notify_urls
from vllm_supervisor.model.launch import (
    MAX_NODES,
    NEEDS_A_GROUP,
    NEEDS_HEADLESS,
    Endpoint,
    Launch,
    Membership,
)
from vllm_supervisor.model.states import UsageError
from vllm_supervisor.policy.document import Document, PolicyError, read_document
from vllm_supervisor.policy.loading import (
    CONTAINER_NAME,
    TARGET_NAME,
    Entry,
    base_url,
    docker_url,
    host_and_port,
    load_policy,
    parse_config,
    read_policy,
)
from vllm_supervisor.policy.schema import Policy
from vllm_supervisor.system.children import (
    HEARTBEAT_VARIABLE,
    NOTIFY_VARIABLE,
    without_our_variables,
)
from vllm_supervisor.system.files import write_atomically
from vllm_supervisor.vllm.command import Command
from vllm_supervisor.vllm.settings import (
    endpoint_of,
    has_an_api_server,
    read_config,
    states_its_address,
    topology_of,
)

Stamps = dict[Path, tuple[int, int, int] | None]


class WatchedPolicy:
    """Notices changes to a policy's files, and keeps the last good copy. Methods may block."""

    def __init__(self, path: Path, last_good: Path) -> None:
        """Create it before the policy is first read, so that no change goes unnoticed."""
        self._path, self.last_good = path, last_good
        self._adopted: Stamps = {path: _stamp(path)}
        self._last_seen: Stamps = {}

    def has_changed(self) -> bool:
        """Whether the files changed, then stayed the same for one call and so are complete."""
        before, self._last_seen = self._last_seen, {path: _stamp(path) for path in self._adopted}
        if self._adopted == self._last_seen or before != self._last_seen:
            return False
        self._adopted = self._last_seen
        return True

    def save_if_valid(self) -> None:
        """Learn which files make up the policy, and save a copy if it is valid. Raises OSError."""
        files: set[Path] = set()
        try:
            with suppress(UsageError):
                _, merged = read_policy(self._path, files)
                plain = json.loads(json.dumps(merged))  # makes our str subclasses plain
                text = yaml.safe_dump({"extends": [], **plain}, sort_keys=False)
                write_atomically(self.last_good, text.encode(), 0o600)  # hooks may hold secrets
        finally:
            self._adopted = {path: self._adopted.get(path, _stamp(path)) for path in files}


def _stamp(path: Path) -> tuple[int, int, int] | None:
    with suppress(OSError):
        found = path.stat()
        return found.st_ino, found.st_mtime_ns, found.st_size
    return None


DEFAULT_GROUP_PORT = 9848
SHORTEST_SECRET = 16
_LEADER = re.compile(r"(?:\[(?P<six>[\w:.%]+)\]|(?P<host>[\w.-]+))(?::(?P<port>[0-9]{1,5}))?")
DEFAULT_DOCKER = "unix:///var/run/docker.sock"


def read_launch(argv: Sequence[str], env: Mapping[str, str], policy: Policy) -> Launch:
    """Check the user's command, and return its launch with vLLM's --config file."""
    if shutil.which(argv[0], path=env.get("PATH")) is None:
        raise UsageError(_not_a_command(argv[0]))
    launch = Launch(tuple(argv), without_our_variables(env))
    return replace(launch, config=read_config(Command(launch, policy.command_line)))


def _not_a_command(word: str) -> str:
    """Explain why this is no command. What follows a space or `=` may be secret, so is left out."""
    if os.path.exists(word):  # noqa: PTH110 - never raises
        return f"{word}: not an executable file"
    if re.match(r"[\w+.-]+://", word):
        return "a URL is not a command; repeat --notify or --heartbeat before each URL"
    if assignment := re.match(r"\w+=", word):
        return f"{assignment[0]}... is not a command; put `env` before it"
    if len(words := word.split()) > 1:
        return f"'{words[0]} ...' is one word; do not put quotes around the command"
    return f"{word}: command not found"


@dataclass(frozen=True)
class GroupOptions:
    secret: Path
    size: int | None = None
    node: int | None = None
    leader: str | None = None

    def membership(self, command: Command | None) -> Membership:
        """Work out our place in the group from our options and vLLM's flags.

        A sidecar has no `command` yet. Raises UsageError.
        """
        size = _agreed("--nnodes", self.size, command)
        if not 2 <= size <= MAX_NODES:
            raise UsageError(f"a group has from 2 to {MAX_NODES} nodes, not {size}")
        serves = command is not None and has_an_api_server(command)
        node = _agreed("--node-rank", self.node, command, default=0 if serves else None)
        if not 0 <= node < size:
            raise UsageError(f"--node-rank must be from 0 to {size - 1}, not {node}")
        if node == 0 and command and command.switch("--headless"):
            raise UsageError("node 0 leads, so it must be the one with the API server")
        if node and serves:
            raise UsageError(NEEDS_HEADLESS)
        leader = self.leader or (command and command.value("--master-addr"))
        if not leader:
            raise UsageError("a group needs --leader, as no --master-addr is in sight")
        return Membership(size, node, *_host_and_port(leader), _read_secret(self.secret))


def _agreed(
    flag: str, ours: int | None, command: Command | None, default: int | None = None
) -> int:
    vllm = command.number(flag) if command else None
    if None not in (ours, vllm) and ours != vllm:
        raise UsageError(f"{flag} is {ours} for the supervisor and {vllm} for vLLM")
    for number in (ours, vllm, default):
        if number is not None:
            return number
    raise UsageError(f"a group needs {flag}, as vLLM's own is not in sight")


def _host_and_port(leader: str) -> tuple[str, int]:
    is_bare_ipv6 = leader.count(":") > 1 and not leader.startswith("[")
    found = _LEADER.fullmatch(f"[{leader}]" if is_bare_ipv6 else leader)
    if not found or not 0 < (port := int(found["port"] or DEFAULT_GROUP_PORT)) < 2**16:
        raise UsageError(f"--leader takes HOST or HOST:PORT, not {leader!r}")
    return found["six"] or found["host"], port


def _read_secret(path: Path) -> bytes:
    """Read the secret without the line ends and byte-order mark, which may differ between nodes."""
    try:
        with path.open("rb") as file:
            secret = file.read(4096).removeprefix(b"\xef\xbb\xbf").strip()
    except OSError as error:
        raise UsageError(f"cannot read the file of --group-secret: {error.strerror}") from None
    if len(secret) < SHORTEST_SECRET:
        raise UsageError(
            f"{path} must hold at least {SHORTEST_SECRET} characters; try: openssl rand -hex 32"
        )
    return secret


@dataclass(frozen=True)
class TargetSpec:
    """One target: a command, a container, a sidecar's launcher, a URL, or labels to select by."""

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
        """The settings that cannot change while the target is supervised."""
        if self.is_only_url:
            return self.url, self.log
        return self.container, self.labels, self.sidecar

    @cached_property
    def command(self) -> Command | None:
        return Command(self.launch, self.policy.command_line) if self.launch else None

    @cached_property
    def binds(self) -> Endpoint | None:
        """The address that the server binds on our network, if its command states it."""
        return stated_endpoint(self.command) if self.command else None

    @cached_property
    def address(self) -> str | None:
        """A name for our own server's address that every supervisor would agree on, if known."""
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
        """The URL that is probed, if it depends on no container and no script."""
        endpoint = self.binds
        url = self.url or (endpoint.url if endpoint and not endpoint.unix_socket else None)
        return url and url.replace("//localhost", "//127.0.0.1")


@dataclass(frozen=True)
class Settings:
    specs: tuple[TargetSpec, ...]
    policy: Policy  # for what concerns all targets
    from_file: bool
    listen: str | None = None
    state_dir: Path | None = None
    docker_host: str | None = None
    observe: bool = False
    watched_policy: WatchedPolicy | None = None
    problem: str | None = None  # what is wrong with the policy, if its last good copy is in use
    notify: tuple[str, ...] = field(default=(), repr=False)  # URLs, which are secrets
    heartbeat: tuple[str, ...] = field(default=(), repr=False)

    @property
    def uses_docker(self) -> bool:
        return any(s.container or s.labels or s.companion_containers for s in self.specs)


def docker_of(configured: str | None) -> str:
    try:
        return docker_url(configured or os.environ.get("DOCKER_HOST") or DEFAULT_DOCKER)
    except ValueError as error:
        raise UsageError(f"DOCKER_HOST {error}") from None


def from_command_line(
    name: str | None, entry: Entry, group: GroupOptions | None, policy: str | None, *, observe: bool
) -> Settings:
    """Check the options for one target that was given on the command line, and build settings."""
    for companion in entry.companion_containers:
        if not re.fullmatch(CONTAINER_NAME, companion):
            raise UsageError(f"--companion-container takes a container's name, not {companion!r}")
    try:
        url = None if entry.url is None else base_url(entry.url)
    except ValueError as error:
        raise UsageError(f"--url {error}") from None
    if name is not None and not re.fullmatch(TARGET_NAME, name):
        raise UsageError(f"--name takes up to 63 letters, digits and ._- but got {name!r}")
    rules = load_policy(policy or "default")
    spec = replace(_spec(name or entry.container or "vllm", entry, rules, Path()), url=url)
    if group:
        spec = replace(spec, group=group.membership(spec.command))
    elif not observe:
        _refuse_one_of_many_nodes(spec)
    return Settings((spec,), rules, from_file=False, observe=observe)


def from_file(path: Path, policy: str | None = None, *, observe: bool = False) -> Settings:
    """Read a config file. `policy`, from the command line, replaces the file's general policy."""
    document = read_document(path)
    config, folder = parse_config(document), path.parent
    load: Callable[[str], Policy] = cache(partial(load_policy, folder=folder))
    general = load_policy(policy) if policy else None
    with _at(document, "policy"):
        general = general or load(config.policy or "default")
    observe = observe or config.observe
    specs: list[TargetSpec] = []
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
    with _at(document, "notify"):
        notify = notify_urls(config.notify, folder)
    with _at(document, "heartbeat"):
        heartbeat = heartbeat_urls(config.heartbeat, folder)
    return Settings(
        tuple(specs),
        general,
        True,
        config.listen,
        state_dir,
        config.docker_host,
        observe,
        notify=notify,
        heartbeat=heartbeat,
    )


def with_destinations(
    settings: Settings, notify: Sequence[str], heartbeat: Sequence[str]
) -> Settings:
    """Add the URLs from these options, or from their variables."""
    return replace(
        settings,
        notify=from_option(notify_urls, "--notify", notify, settings.notify, NOTIFY_VARIABLE),
        heartbeat=from_option(
            heartbeat_urls, "--heartbeat", heartbeat, settings.heartbeat, HEARTBEAT_VARIABLE
        ),
    )


def stated_endpoint(command: Command) -> Endpoint | None:
    return endpoint_of(command) if states_its_address(command) else None


def clash(one: Endpoint | None, other: Endpoint | None) -> bool:
    """Whether two endpoints cannot both be bound."""
    if not one or not other:
        return False
    if one.unix_socket or other.unix_socket:
        return one.unix_socket == other.unix_socket
    hosts = {each.host.replace("localhost", "127.0.0.1") for each in (one, other)}
    return one.port == other.port and (len(hosts) == 1 or bool(hosts & {"0.0.0.0", "::"}))


def _refuse_one_of_many_nodes(spec: TargetSpec) -> None:
    if spec.command and topology_of(spec.command).nodes > 1:
        raise UsageError(NEEDS_A_GROUP)


def _refuse_a_shared_address(
    spec: TargetSpec, others: list[TargetSpec], listen: str | None
) -> None:
    """Refuse targets that share an address, as one server's hang would be blamed on the other."""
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


def _spec(name: str, entry: Entry, policy: Policy, folder: Path) -> TargetSpec:
    env = {**os.environ, **entry.env}
    return TargetSpec(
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
