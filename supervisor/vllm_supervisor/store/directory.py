"""The state directory: where it is, what it holds, and who may use it."""

import errno
import fcntl
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from vllm_supervisor.model.errors import UsageError

# These can pass, and are no reason to leave a server down.
DISK_TROUBLE = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EIO)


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
        with ExitStack() as stack:
            try:
                self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
                # The directory's own lock needs no write, and only a file's holds over NFS.
                self._lock(stack, self.path, os.O_RDONLY)
                self._lock(stack, self.path / "lock", os.O_WRONLY | os.O_CREAT)
            except BlockingIOError:
                raise UsageError(
                    f"cannot lock the state directory {self.path}: "
                    "another supervisor is using it; see --state-dir"
                ) from None
            except OSError as error:
                problem = (
                    "not a directory" if isinstance(error, FileExistsError) else error.strerror
                )
                if error.errno not in DISK_TROUBLE:
                    raise UsageError(
                        f"cannot write to the state directory {self.path}: {problem}"
                    ) from None
            yield

    @staticmethod
    def _lock(stack: ExitStack, path: Path, flags: int) -> None:
        descriptor = os.open(path, flags, 0o644)
        stack.callback(os.close, descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
