"""Find a policy by name or path, follow `extends`, merge the files and check the result."""

import os
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from pydantic import ValidationError

from vllm_supervisor.model.states import UsageError
from vllm_supervisor.policy.config import Config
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
from vllm_supervisor.policy.values import one_or_more

MAX_FILES = 32

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries policies/ inside the package; in a checkout it is at the top.
BUILT_IN = (_PACKAGE if (_PACKAGE / "policies").is_dir() else _PACKAGE.parents[1]) / "policies"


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
    return policy, merged.data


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
