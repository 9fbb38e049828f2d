"""Define the file of `run --config`, which lists the targets. docs/config.md explains each key."""

from contextlib import suppress
from difflib import get_close_matches
from itertools import islice
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, ValidationError, model_validator

from vllm_supervisor.policy.document import Document, PolicyError
from vllm_supervisor.policy.errors import MAX_MISTAKES, schema_mistakes, valid_keys
from vllm_supervisor.policy.schema import Policy
from vllm_supervisor.policy.values import Argument, OneOrMore, Section, Variable, Words, shaped

MAX_TARGETS = 1000
TARGET_NAME = r"[A-Za-z0-9][A-Za-z0-9_.-]{0,62}"
CONTAINER_NAME = r"[A-Za-z0-9][A-Za-z0-9_.-]{0,199}"

ContainerName = Annotated[str, shaped(CONTAINER_NAME, "a container's name")]
Label = Annotated[str, shaped(r"[^=\s]+(=.*)?", "a label: write KEY or KEY=VALUE")]


def base_url(url: str) -> str:
    """Check a server's URL. Drop a final /v1, as people often paste their client's base URL."""
    url = url.strip()
    with suppress(ValueError):
        parts = urlsplit(url)
        plain = not (parts.username or parts.password or parts.query or parts.fragment)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and plain:
            return url.rstrip("/").removesuffix("/v1")
    raise ValueError("takes an address such as http://127.0.0.1:8000, without credentials")


def docker_url(address: str) -> str:
    """Check the Docker engine's address.

    An engine on another machine is of no use, because its processes and ports are out of reach.
    """
    if address.startswith("/"):
        return f"unix://{address}"
    with suppress(ValueError):
        parts = urlsplit(address)
        over_tcp = parts.scheme in ("tcp", "http", "https") and parts.hostname and parts.port != 0
        if address.startswith("unix:///") or (over_tcp and not parts.username):
            return address.rstrip("/")
    raise ValueError("takes an address such as unix:///var/run/docker.sock or tcp://proxy:2375")


def host_and_port(address: str) -> tuple[str, int]:
    host, colon, port = address.rpartition(":")
    if not colon or "/" in host or not port.isdecimal() or len(port) > 5 or int(port) > 65535:
        raise ValueError(f"takes HOST:PORT, such as 127.0.0.1:9847, not {address!r}")
    return host.strip("[]"), int(port)


def _listen(address: str) -> str:
    host_and_port(address)
    return address


class Entry(Section):
    command: Words = ()
    env: dict[Variable, Argument] = {}
    container: ContainerName | None = None
    label: OneOrMore[Label] = ()
    sidecar: Argument | None = None
    policy: Argument | None = None
    url: Annotated[str, AfterValidator(base_url)] | None = None
    log: Argument | None = None
    companion_logs: OneOrMore[Argument] = ()
    companion_containers: OneOrMore[ContainerName] = ()

    @model_validator(mode="after")
    def _is_of_one_kind(self) -> Self:
        kinds = sum(map(bool, (self.command, self.container, self.label, self.sidecar)))
        if kinds > 1 or not (kinds or self.url):
            raise ValueError("give one of command, container, label and sidecar")
        if self.log and kinds:
            raise ValueError("log goes with a url alone; this server's output is read anyway")
        if self.env and not self.command:
            raise ValueError("env goes with command; a container has its own variables")
        if self.url and self.label:
            raise ValueError("url cannot go with label, which may match many servers")
        return self


class Config(Section):
    version: Literal["1"]
    targets: dict[Annotated[str, shaped(TARGET_NAME, "a name: use letters, digits and ._-")], Entry]
    policy: Argument | None = None
    observe: bool = False
    listen: Annotated[Argument, AfterValidator(_listen)] | None = None
    state_dir: Argument | None = None
    docker_host: Annotated[Argument, AfterValidator(docker_url)] | None = None


def is_config(document: Document) -> bool:
    """Tell whether a document is a config file rather than a policy."""
    keys = document.data.keys() - {"version"}
    if get_close_matches("targets", keys, cutoff=0.8):
        return True
    if keys & set(valid_keys(())):
        return False
    config_keys = Config.model_fields.keys() - {"version"}
    return any(get_close_matches(key, config_keys, cutoff=0.8) for key in keys)


def parse_config(document: Document) -> Config:
    document.require_version()
    try:
        config = Config.model_validate(document.data)
    except ValidationError as error:
        found = schema_mistakes(error, document, Config, {"a policy": Policy})
        raise PolicyError(*islice(found, MAX_MISTAKES)) from None
    if not config.targets:
        raise PolicyError(document.mistake(("targets",), "give at least one target"))
    if len(config.targets) > MAX_TARGETS:
        raise PolicyError(document.mistake(("targets",), f"give {MAX_TARGETS:,} at most"))
    owners: dict[str, str] = {}
    for name, entry in config.targets.items():
        if entry.container and (first := owners.setdefault(entry.container, name)) != name:
            key = ("targets", name, "container")
            raise PolicyError(document.mistake(key, f"the target {first} has it already"))
    return config
