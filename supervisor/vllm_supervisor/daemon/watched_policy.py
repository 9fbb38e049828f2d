"""Watch a policy that changes while we run, as a ConfigMap's does.

A bad edit reaches every pod at once. It must not keep a restarted sidecar down and its pod unready,
so the last good policy is kept, merged into one file.
"""

import json
from contextlib import suppress
from pathlib import Path

import yaml

from vllm_supervisor.model.states import UsageError
from vllm_supervisor.policy.loading import read_policy
from vllm_supervisor.runtimes.sidecar.launcher import write_atomically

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
