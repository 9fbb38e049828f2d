"""A policy file that changes under us, as a ConfigMap's does.

A bad edit reaches every pod at once. So that it cannot keep a restarted sidecar down, and with it
the pod unready, a copy of the last good files is kept.
"""

import shutil
from contextlib import suppress
from pathlib import Path

from vllm_supervisor.model.errors import UsageError
from vllm_supervisor.policy.loading import load_policy


class WatchedPolicy:
    def __init__(self, path: Path, copies: Path) -> None:
        """Make it before the policy is first read, so that no change goes unnoticed."""
        self.path, self.copies, self.last_good = path, copies, copies / path.name
        self.first_stamp = self.stamp()

    def stamp(self) -> frozenset[tuple[object, ...]]:
        """Changes when the file does, or one beside it that it may extend. May block."""
        stamps = set()
        for file in self._files():
            with suppress(OSError):
                found = file.stat()
                stamps.add((file.name, found.st_ino, found.st_mtime_ns, found.st_size))
        return frozenset(stamps)

    def keep(self) -> None:
        """The copy is tried first: the files may have changed again. May block."""
        draft = self.copies.with_suffix(".draft")
        with suppress(OSError, UsageError):
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir(mode=0o700)
            for file in self._files():
                shutil.copyfile(file, draft / file.name)
            load_policy(str(draft / self.path.name))
            shutil.rmtree(self.copies, ignore_errors=True)
            draft.rename(self.copies)

    def _files(self) -> set[Path]:
        with suppress(OSError):
            beside = (f for f in self.path.parent.iterdir() if f.suffix in (".yaml", ".yml"))
            return {file for file in (self.path, *beside) if file.is_file()}
        return set()
