"""Shared-memory files that a server leaves behind when its resource tracker dies with it."""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from vllm_supervisor.policy.values import Pattern
from vllm_supervisor.system import procfs

SHM = Path("/dev/shm")


class ShmFiles:
    """A file is ours if it is new since the launch, has a known name, and our server mapped it."""

    def __init__(self, names: Pattern, owned: Mapping[str, int]) -> None:
        self._names = names
        self.owned = dict(owned)
        self._older = self._listing()
        self._doubtful: dict[str, int] = {}  # name -> how often it was not found mapped

    def count_older_files(self) -> None:
        """For a server that was running before we looked."""
        self._older = {}

    def claim(self, pids: Iterable[int]) -> None:
        """Reading maps is slow, so a new file is looked for a few times only."""
        listing = self._listing()
        owned = {name: inode for name, inode in self.owned.items() if listing.get(name) == inode}
        new = listing.keys() - owned.keys() - self._older.keys()
        self._doubtful = {name: self._doubtful.get(name, 0) + 1 for name in new}
        if any(tries <= 3 for tries in self._doubtful.values()):
            mapped = _mapped_by(pids)
            owned |= {name: listing[name] for name in new if listing[name] in mapped}
        self.owned = owned

    def remove(self) -> None:
        """Call once the server has ended. A file that another process still uses stays."""
        left = self.owned.items() & self._listing().items()
        in_use = _mapped_by(procfs.all_pids()) if left else set()
        for name, inode in left:
            if inode not in in_use:
                with suppress(OSError):
                    (SHM / name).unlink()
        self.owned = {}

    def _listing(self) -> dict[str, int]:
        with suppress(OSError), os.scandir(SHM) as entries:
            return {e.name: e.inode() for e in entries if self._names.matches(e.name)}
        return {}


def _mapped_by(pids: Iterable[int]) -> set[int]:
    return {inode for pid in pids for inode in procfs.mapped_inodes(pid, SHM.resolve())}
