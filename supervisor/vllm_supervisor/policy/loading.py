"""Load a policy, with all that it `extends`, and the file of `run --config`.

docs/config.md explains each key of the latter.
"""

import os
import pickle
from collections.abc import Iterator
from contextlib import suppress
from difflib import get_close_matches
from itertools import islice
from pathlib import Path
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit
from weakref import WeakValueDictionary

from pydantic import AfterValidator, ValidationError, model_validator

from vllm_supervisor.model.states import UsageError
from vllm_supervisor.policy.document import Document, KeyPath, Mistake, PolicyError, read_document
from vllm_supervisor.policy.errors import (
    MAX_MISTAKES,
    reference_mistakes,
    schema_mistakes,
    size_mistakes,
    suggestion,
    valid_keys,
)
from vllm_supervisor.policy.schema import Policy
from vllm_supervisor.policy.values import (
    Argument,
    OneOrMore,
    Section,
    Variable,
    Words,
    one_or_more,
    shaped,
)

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
    notify: OneOrMore[Argument] = ()
    heartbeat: OneOrMore[Argument] = ()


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


MAX_FILES = 32

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries policies/ inside the package; in a checkout it is at the top.
BUILT_IN = (_PACKAGE if (_PACKAGE / "policies").is_dir() else _PACKAGE.parents[1]) / "policies"
# A running server holds on to its policy, which takes megabytes. So equal ones are one object.
_IN_USE: WeakValueDictionary[bytes, Policy] = WeakValueDictionary()


def load_policy(name_or_path: str = "default", folder: Path = Path()) -> Policy:
    return read_policy(_locate(name_or_path, folder), set())[0]


def read_policy(path: Path, files: set[Path]) -> tuple[Policy, dict[str, object]]:
    """Return a policy and its merged keys. Add each file read to `files`, even on failure."""
    documents: dict[Path, Document] = {}
    _collect(path, documents, (), files)
    merged = Document()
    mistakes: list[Mistake] = []

    def note(found: Iterator[Mistake]) -> None:
        mistakes.extend(islice(found, MAX_MISTAKES - len(mistakes)))

    for document in documents.values():
        merged.places |= document.places
        if isinstance(remedies := document.data.get("remedies"), dict):
            _take_off_ladders(merged.data, [name for name in remedies if remedies[name] is None])
        note(_merge(merged.data, document.data, (), document))
    try:
        policy = Policy.model_validate(merged.data)
    except ValidationError as error:
        note(schema_mistakes(error, merged, Policy, {"a config file": Config}))
    else:
        note(reference_mistakes(policy, merged))
        note(size_mistakes(policy, merged))
    if mistakes:
        raise PolicyError(*mistakes)
    return _IN_USE.setdefault(pickle.dumps(merged.data), policy), merged.data


def _locate(name: str, folder: Path) -> Path:
    built_in = {path.stem: path for path in sorted(BUILT_IN.glob("*.yaml"))}
    if name in built_in:
        return built_in[name]
    try:
        path = folder / os.path.expanduser(name)  # noqa: PTH111 - never raises
        path.resolve()
        exists = path.exists()
    except (OSError, RuntimeError, ValueError):  # too long, a loop of links, odd characters
        raise UsageError(f"{name[:80]!r} is not a usable path") from None
    if Path(name).name == name and not Path(name).suffix and not (name and exists):
        raise UsageError(f"no file or built-in policy named {name!r}; {suggestion(name, built_in)}")
    return path


def _collect(
    path: Path, documents: dict[Path, Document], chain: tuple[Path, ...], files: set[Path]
) -> None:
    """Add a file after those that it extends. Each counts once, so siblings can be mixed."""
    files.add(path)
    document = read_document(path, built_in=BUILT_IN in path.parents)
    document.require_version()
    chain = (*chain, path.resolve())
    parents = document.data.pop("extends", "default")
    for index, name in enumerate(one_or_more([] if parents is None else parents)):
        try:
            if not isinstance(name, str):
                raise UsageError("expected the name or path of a policy")
            parent = _locate(name, path.parent)
            if parent.resolve() in chain:
                raise UsageError("a cycle: " + " -> ".join(p.name for p in (*chain, parent)))
            is_new = parent.resolve() not in documents
            if index >= MAX_FILES or (is_new and len(chain) + len(documents) >= MAX_FILES):
                raise UsageError(f"a policy may be made of {MAX_FILES} files at most")
            if is_new:
                _collect(parent, documents, chain, files)
        except PolicyError:
            raise
        except UsageError as error:
            raise PolicyError(document.mistake(("extends", index), str(error))) from None
    documents[chain[-1]] = document


def _take_off_ladders(data: dict[str, object], removed: list[str], is_ladder: bool = False) -> None:
    """Take removed remedies off the ladders of earlier files, which a new release may add to."""
    for key, value in data.items() if removed else ():
        if isinstance(value, dict):
            _take_off_ladders(value, removed, key == "ladder_while")
        elif is_ladder or key == "ladder":
            data[key] = [name for name in one_or_more(value) if name not in removed]


def _merge(
    base: dict[str, object], layer: dict[str, object], key: KeyPath, source: Document
) -> Iterator[Mistake]:
    """Merge maps by key, replace everything else, and let null remove."""
    for name, value in layer.items():
        if isinstance(value, dict):
            below = base.get(name)
            base[name] = below = below if isinstance(below, dict) else {}
            yield from _merge(below, value, (*key, name), source)
        elif value is not None:
            base[name] = value
        elif base.pop(name, None) is None and name not in valid_keys(key):
            hint = suggestion(name, valid_keys(key) or list(base))
            yield source.mistake((*key, name), f"there is no such key to remove; {hint}")
