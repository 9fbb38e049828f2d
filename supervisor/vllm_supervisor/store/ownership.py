"""Store each container's ownership record in a file. Unlike database writes, these are awaited."""

import json
import os
from dataclasses import asdict
from pathlib import Path

from pydantic import TypeAdapter

from vllm_supervisor.model.history import Ownership
from vllm_supervisor.model.states import UsageError

FORMAT = 1
_ADAPTER = TypeAdapter(Ownership)


class OwnershipFiles:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def names(self) -> list[str]:
        return sorted(path.stem for path in self._folder.glob("*.json"))

    def load(self, name: str) -> Ownership | None:
        """Read a record. A damaged file is kept, as it may be a container's only copy."""
        path = self._path(name)
        try:
            document = json.loads(path.read_bytes())
            if (found := document.pop("format")) > FORMAT:
                raise UsageError(f"{path} has format {found}; upgrade the supervisor")
            return _ADAPTER.validate_python(document)
        except FileNotFoundError:
            return None
        except OSError as error:
            raise UsageError(f"cannot read {path}: {error.strerror}") from None
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise UsageError(f"{path} is damaged; repair it or move it away") from None

    def save(self, ownership: Ownership) -> None:
        """Write a record durably and privately, as variables can hold secrets. Raises OSError."""
        self._folder.mkdir(mode=0o700, exist_ok=True)
        path = self._path(ownership.name)
        draft = path.with_suffix(".draft")
        with os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
            json.dump({"format": FORMAT, **asdict(ownership)}, file, indent=1)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
        folder = os.open(self._folder, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)

    def remove(self, name: str) -> None:
        self._path(name).unlink(missing_ok=True)

    def _path(self, name: str) -> Path:
        return self._folder / f"{name}.json"


class NoOwnership(OwnershipFiles):
    """Stores nothing, so that an observer never resumes a swap or starts a container."""

    def names(self) -> list[str]:
        return []

    def load(self, name: str) -> None:
        return None

    def save(self, ownership: Ownership) -> None:
        """Keep nothing."""

    def remove(self, name: str) -> None:
        """Remove nothing, as nothing was kept."""
