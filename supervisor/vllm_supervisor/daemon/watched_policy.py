"""A policy that changes under us, as a ConfigMap's does.

A bad edit reaches every pod at once. So that it cannot keep a restarted sidecar down, and with it
the pod unready, the last good policy is kept, merged into one file.
"""

import json
from contextlib import suppress
from pathlib import Path

import yaml

from vllm_supervisor.model.states import UsageError
from vllm_supervisor.policy.loading import read_policy
from vllm_supervisor.runtimes.sidecar.launcher import write_whole

Stamps = dict[Path, tuple[int, int, int] | None]


class WatchedPolicy:
    """Its methods may block."""

    def __init__(self, path: Path, last_good: Path) -> None:
        """Make it before the policy is first read, so that no change goes unnoticed."""
        self._path, self.last_good = path, last_good
        self._adopted: Stamps = {path: _stamp(path)}
        self._last_seen: Stamps = {}

    def has_changed(self) -> bool:
        """Once the files have been still since the last call, and so are not half written."""
        before, self._last_seen = self._last_seen, {path: _stamp(path) for path in self._adopted}
        if self._adopted == self._last_seen or before != self._last_seen:
            return False
        self._adopted = self._last_seen
        return True

    def take_stock(self) -> None:
        """Learn which files it is made of, and keep it if it is good. Raises OSError."""
        files: set[Path] = set()
        try:
            with suppress(UsageError):
                _, merged = read_policy(self._path, files)
                plain = json.loads(json.dumps(merged))  # without our own kinds of text
                text = yaml.safe_dump({"extends": [], **plain}, sort_keys=False)
                write_whole(self.last_good, text.encode(), 0o600)  # hooks may hold secrets
        finally:
            self._adopted = {path: self._adopted.get(path, _stamp(path)) for path in files}


def _stamp(path: Path) -> tuple[int, int, int] | None:
    with suppress(OSError):
        found = path.stat()
        return found.st_ino, found.st_mtime_ns, found.st_size
    return None
