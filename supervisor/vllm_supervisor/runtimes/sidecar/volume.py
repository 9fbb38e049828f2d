"""The sidecar's side of the volume shared with the launcher. launcher.py lists the files."""

import fcntl
import json
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import IO

from pydantic import TypeAdapter

from vllm_supervisor.model.states import UsageError
from vllm_supervisor.runtimes.sidecar import launcher
from vllm_supervisor.runtimes.sidecar.launcher import FORMAT, ORDER, STATUS, write_atomically
from vllm_supervisor.system import procfs
from vllm_supervisor.vllm.lines import LineSplitter

Identity = tuple[int, int]  # a pid and its start time


@dataclass(frozen=True)
class StartOrder:
    launcher: str | None  # its id; None tells any launcher to run its command and exit with it
    argv: tuple[str, ...] = ()
    env: Mapping[str, str | None] = field(default_factory=dict)  # None removes one
    defaults: Mapping[str, str] = field(default_factory=dict)
    plugin: bool = False  # an older launcher ignores it
    format: int = FORMAT


@dataclass(frozen=True)
class LauncherRun:
    """The server that the launcher started for an order."""

    order: StartOrder
    output: str  # the stem of its files, which no other run has
    process: Identity | None = None
    code: int | None = None  # once it has ended
    error: str | None = None  # why it could not start


@dataclass(frozen=True)
class LauncherStatus:
    """The content of launcher.json."""

    id: str
    process: Identity
    argv: tuple[str, ...] = field(repr=False)
    env: Mapping[str, str] = field(repr=False)
    stopping: bool
    run: LauncherRun | None

    @property
    def is_alive(self) -> bool:
        return procfs.is_alive(*self.process)

    @property
    def is_idle(self) -> bool:
        return self.run is None or self.run.code is not None

    def path_of(self, path: str) -> Path:
        """Return the path by which we can open a file of the launcher's container."""
        return procfs.path_of(self.process[0], path)


_STATUS_ADAPTER = TypeAdapter(LauncherStatus)


class Volume:
    def __init__(self, folder: Path) -> None:
        self.folder, self.plugin = folder, folder / launcher.PLUGIN
        self._last: tuple[bytes, LauncherStatus] | None = None

    def place_launcher(self) -> Path:
        path = self.folder / "launcher.py"
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            write_atomically(path, Path(launcher.__file__).read_bytes(), 0o644)
        except OSError as error:
            raise UsageError(f"cannot write {path}: {error.strerror}") from None
        return path

    def claim(self) -> IO[str]:
        """Lock the volume until the returned file is closed, to keep a second supervisor out."""
        try:
            lock = (self.folder / "supervisor.lock").open("w")
        except OSError as error:
            raise UsageError(f"cannot write to {self.folder}: {error.strerror}") from None
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            lock.close()
            raise UsageError(f"another supervisor has the launcher in {self.folder}") from None
        return lock

    def status(self) -> LauncherStatus | None:
        """Read launcher.json. Returns None before any launcher has run. Raises UsageError."""
        path = self.folder / STATUS
        try:
            content = path.read_bytes()
            if not self._last or self._last[0] != content:
                document = json.loads(content)
                if document["format"] != FORMAT:
                    raise UsageError("the launcher is of another version; recreate the pod")
                self._last = content, _STATUS_ADAPTER.validate_python(document)
        except FileNotFoundError:
            return None
        except OSError as error:
            hint = "; run both containers as one user" * isinstance(error, PermissionError)
            raise UsageError(f"cannot read {path}: {error.strerror}{hint}") from None
        except (ValueError, LookupError, TypeError, RecursionError):
            raise UsageError(f"{path} is damaged; restart vLLM's container") from None
        return self._last[1]

    def write_order(self, order: StartOrder) -> None:
        """Write an order. It may hold secrets, so it is private if the launcher has our user.

        Raises OSError.
        """
        mode = 0o644
        with suppress(OSError):
            if order.launcher and (self.folder / STATUS).stat().st_uid == os.geteuid():
                mode = 0o600
        write_atomically(self.folder / ORDER, json.dumps(asdict(order)).encode(), mode)

    def withdraw_order(self) -> None:
        with suppress(OSError):
            (self.folder / ORDER).unlink()


class OutputReader:
    """Follows one run's output from file to file, skipping files that were already deleted."""

    def __init__(self, volume: Volume, run: LauncherRun) -> None:
        self._folder, self._stem = volume.folder, run.output
        self._number = self._offset = 0
        self._splitter = LineSplitter()

    def read(self) -> tuple[str, ...]:
        """Return the lines that were added since the last call."""
        endings = (path.suffix[1:] for path in self._folder.glob(f"{self._stem}.*"))
        lines: list[str] = []
        for number in sorted(int(ending) for ending in endings if ending.isdecimal()):
            if number > self._number:
                self._number, self._offset = number, 0
            if number == self._number and (chunk := self._rest_of_piece()):
                self._offset += len(chunk)
                lines += self._splitter.feed(chunk)
        return tuple(lines)

    def _rest_of_piece(self) -> bytes:
        with suppress(OSError), (self._folder / f"{self._stem}.{self._number}").open("rb") as file:
            file.seek(self._offset)
            return file.read()
        return b""
