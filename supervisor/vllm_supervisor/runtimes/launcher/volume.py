"""The sidecar's side of the volume that it shares with the launcher."""

import fcntl
import os
import socket
from contextlib import suppress
from pathlib import Path
from typing import IO

from vllm_supervisor.model.states import UsageError
from vllm_supervisor.runtimes.launcher import program
from vllm_supervisor.runtimes.launcher.link import OTHER_VERSION, Link, StartOrder
from vllm_supervisor.system.files import write_atomically


class Volume:
    def __init__(self, folder: Path) -> None:
        self.folder, self.plugin = folder, folder / program.PLUGIN

    def place_launcher(self) -> Path:
        path = self.folder / "launcher.py"
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            write_atomically(path, Path(program.__file__).read_bytes(), 0o644)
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

    async def connect(self, seconds: float) -> Link | None:
        """Return None while no launcher runs. Raises UsageError."""
        try:
            folder = os.open(self.folder, os.O_PATH)  # as an address has at most 107 bytes
            with socket.socket(socket.AF_UNIX) as connection:
                try:
                    connection.setblocking(False)
                    connection.connect(f"/proc/self/fd/{folder}/{program.SOCKET}")
                finally:
                    os.close(folder)
                return await Link.over(connection.dup(), seconds)
        except (FileNotFoundError, ConnectionRefusedError):
            if self._has_first_launcher():
                raise UsageError(OTHER_VERSION) from None
            return None
        except OSError as error:
            hint = "; run both containers as one user" * isinstance(error, PermissionError)
            path = self.folder / program.SOCKET
            raise UsageError(f"cannot connect to {path}: {error.strerror}{hint}") from None

    def leave_order(self, order: StartOrder | None) -> None:
        """Tell any launcher to run its command and to exit with it, or take that back."""
        path = self.folder / program.OBSERVERS_ORDER
        try:
            if order:
                write_atomically(path, order.encode(), 0o644)
            else:
                path.unlink(missing_ok=True)
        except OSError as error:
            raise UsageError(f"cannot write to {self.folder}: {error.strerror}") from None

    def _has_first_launcher(self) -> bool:
        """Whether the launcher is that of 0.1.0, which wrote a file and had no socket."""
        with suppress(OSError):
            names = {path.name for path in self.folder.iterdir()}
            return "launcher.json" in names and program.SOCKET not in names
        return False
