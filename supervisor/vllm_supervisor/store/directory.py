"""The state directory: where it is, what it holds, and who may use it."""

import errno
import fcntl
import os
import re
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from vllm_supervisor.model.states import UsageError

# These errors can be temporary, and are no reason to leave a server down.
DISK_TROUBLE = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EIO)
_OUR_FILE = re.compile(
    r"state\.db(\.corrupt-\d+)?(-journal|-wal|-shm)?|last-good-policy\.(yaml|draft)|lock"
)
_EXPECTED_ENTRIES = ("control.sock", "containers", "lost+found")
_OTHERS = stat.S_IRWXG | stat.S_IRWXO


def make_private(file: Path | int) -> None:
    """Close a file to other users. Errors are ignored, as some volumes have no modes."""
    with suppress(OSError):
        found = os.stat(file)  # noqa: PTH116 - it takes a descriptor too
        if stat.S_ISREG(found.st_mode) and found.st_mode & _OTHERS:
            os.chmod(file, found.st_mode & stat.S_IRWXU)  # noqa: PTH101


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

    @property
    def control_socket(self) -> Path:
        return self.path / "control.sock"

    @contextmanager
    def socket_address(self) -> Iterator[str]:
        """Yield the control socket's address, via a descriptor to stay within 107 bytes."""
        folder = os.open(self.path, os.O_PATH | os.O_DIRECTORY)
        try:
            yield f"/proc/self/fd/{folder}/{self.control_socket.name}"
        finally:
            os.close(folder)

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Create and lock the directory, and close its files to other users."""
        with ExitStack() as stack:
            try:
                self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
                self._refuse_foreign_files()
                # The directory's lock needs no write, but only a file's lock works over NFS.
                for name, flags in ((".", os.O_RDONLY), ("lock", os.O_WRONLY | os.O_CREAT)):
                    descriptor = os.open(self.path / name, flags, 0o600)
                    stack.callback(os.close, descriptor)
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise UsageError(
                    f"cannot lock the state directory {self.path}: "
                    "another supervisor is using it; see --state-dir"
                ) from None
            except OSError as error:
                if error.errno not in DISK_TROUBLE:
                    why = "not a directory" if error.errno == errno.EEXIST else error.strerror
                    raise UsageError(
                        f"cannot write to the state directory {self.path}: {why}"
                    ) from None
            with suppress(OSError):
                self._keep_others_out()
            yield

    def _refuse_foreign_files(self) -> None:
        """Refuse another user's files in a folder like /tmp, as they could read what we write."""
        folder = self.path.stat()
        if folder.st_mode & stat.S_ISVTX and folder.st_mode & stat.S_IWOTH:
            owners = (os.geteuid(), folder.st_uid)
            for path in self.path.iterdir():
                if _OUR_FILE.fullmatch(path.name) and path.lstat().st_uid not in owners:
                    raise UsageError(f"{path} belongs to another user; see --state-dir")

    def _keep_others_out(self) -> None:
        """Tighten modes at every start, as old releases and Kubernetes' fsGroup leave them open."""
        is_only_ours = True
        for path in self.path.iterdir():
            if not _OUR_FILE.fullmatch(path.name):
                is_only_ours &= path.name in _EXPECTED_ENTRIES
            elif not path.is_symlink():
                make_private(path)
        # Closing /tmp, a home or a group's volume would lock out its rightful users.
        folder, home = self.path.stat(), os.path.expanduser("~")  # noqa: PTH111 - never raises
        is_shared = folder.st_mode & (stat.S_ISVTX | stat.S_ISGID) or folder.st_uid != os.geteuid()
        if is_only_ours and not is_shared and self.path.resolve() != Path(home).resolve():
            self.path.chmod(folder.st_mode & stat.S_IRWXU)
