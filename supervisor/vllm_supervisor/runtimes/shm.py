"""Shared-memory files that a server leaves behind when its resource tracker dies with it."""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from vllm_supervisor.policy.values import Pattern
from vllm_supervisor.system import procfs

SHM = Path("/dev/shm")

Stamp = tuple[int, int] | None


class ShmFiles:
    """A file is ours if it is new since the launch, has a known name, and our server mapped it."""

    def __init__(
        self, names: Pattern, owned: Mapping[str, int], older: tuple[int, ...] | None = None
    ) -> None:
        """`older` are the inodes that predate the launch; by default, all."""
        self._names = names
        self.owned = dict(owned)
        self.older = tuple(self._listing().values()) if older is None else older
        self._doubtful: dict[str, int] = {}  # name -> how often it was not found mapped
        self._settled_at: Stamp = None

    def count_older_files(self) -> None:
        """For a server that was running before we looked."""
        self.older, self._settled_at = (), None

    def claim(self, pids: Iterable[int]) -> None:
        """Reading maps is slow, so a new file is looked for a few times only."""
        if (stamp := _stamp()) and stamp == self._settled_at:
            return
        listing, older = self._listing(), set(self.older)
        owned = {name: inode for name, inode in self.owned.items() if listing.get(name) == inode}
        new = [name for name, inode in listing.items() if name not in owned and inode not in older]
        self._doubtful = {name: self._doubtful.get(name, 0) + 1 for name in new}
        if any(tries <= 3 for tries in self._doubtful.values()):
            mapped = _mapped_by(pids)
            owned |= {name: listing[name] for name in new if listing[name] in mapped}
        else:
            self._settled_at = stamp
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
            inodes = {entry.name: entry.inode() for entry in entries}
            return {name: inodes[name] for name in _known(self._names, tuple(inodes))}
        return {}


@lru_cache(8)  # all targets look at the same files; a cache by name would keep those long gone
def _known(names: Pattern, files: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(filter(names.matches, files))


def _stamp() -> Stamp:
    """Changes with the listing. The time alone is too coarse, but tmpfs counts its entries."""
    with suppress(OSError):
        folder = SHM.stat()
        return folder.st_mtime_ns, folder.st_size
    return None


def _mapped_by(pids: Iterable[int]) -> set[int]:
    folder = SHM.resolve()
    return {inode for pid in pids for inode in procfs.mapped_inodes(pid, folder)}
