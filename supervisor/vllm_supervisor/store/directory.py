"""The state directory: where it is, what it holds, and who may use it."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from vllm_supervisor.model.errors import UsageError


@dataclass(frozen=True)
class StateDirectory:
    path: Path

    @classmethod
    def at(cls, path: Path | None) -> "StateDirectory":
        if path is None:
            home = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")  # noqa: PTH111 - never raises
            path = Path(home, "vllm-supervisor")
        return cls(path)

    @property
    def database(self) -> Path:
        return self.path / "state.db"

    @property
    def containers(self) -> Path:
        return self.path / "containers"

    @property
    def last_good_policy(self) -> Path:
        return self.path / "last-good-policy.yaml"

    @contextmanager
    def socket_address(self) -> Iterator[str]:
        """By way of a descriptor, as a socket's address may be 107 bytes at most."""
        folder = os.open(self.path, os.O_PATH | os.O_DIRECTORY)
        try:
            yield f"/proc/self/fd/{folder}/control.sock"
        finally:
            os.close(folder)

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Create it if need be, and keep any other supervisor out."""
        try:
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            lock = (self.path / "lock").open("w")
        except OSError as error:
            problem = "not a directory" if isinstance(error, FileExistsError) else error.strerror
            raise UsageError(
                f"cannot write to the state directory {self.path}: {problem}"
            ) from None
        with lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                busy = isinstance(error, BlockingIOError)
                problem = "another supervisor is using it" if busy else error.strerror
                raise UsageError(
                    f"cannot lock the state directory {self.path}: {problem}; see --state-dir"
                ) from None
            yield
