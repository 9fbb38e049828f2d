"""Find the files that a server has in /dev/shm, and remove those that it leaves behind."""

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
    """The /dev/shm files that a server would leave behind if its resource tracker were killed.

    A file is ours if it is new since the launch, has a known name, and our server mapped it.
    """

    def __init__(
        self, names: Pattern, owned: Mapping[str, int], older: tuple[int, ...] | None = None
    ) -> None:
        """`older` are the inodes that predate the launch; by default, all."""
        self._names = names
        self.owned = dict(owned)
        self.older = tuple(_listing(names, _stamp()).values()) if older is None else older
        self._tries: dict[str, int] = {}  # name -> how often it was not found mapped
        self._settled_at: Stamp = None

    def count_older_files(self) -> None:
        """Consider existing files too, for a server that was running before we started."""
        self.older, self._settled_at = (), None

    @property
    def is_settled(self) -> bool:
        """Whether `claim` has nothing to do."""
        return self._settled_at is not None and self._settled_at == _stamp()

    def claim(self, pids: Iterable[int]) -> None:
        """Find the files that these processes map. That is slow, so each gets only a few tries."""
        if self.is_settled:
            return
        stamp, older = _stamp(), set(self.older)
        listing = _listing(self._names, stamp)
        owned = {name: inode for name, inode in self.owned.items() if listing.get(name) == inode}
        new = [name for name, inode in listing.items() if name not in owned and inode not in older]
        self._tries = {name: self._tries.get(name, 0) + 1 for name in new}
        if any(tries <= 3 for tries in self._tries.values()):
            mapped = _mapped_by(pids)
            owned |= {name: listing[name] for name in new if listing[name] in mapped}
        else:
            self._settled_at = stamp
        self.owned = owned

    def remove(self) -> None:
        """Delete our files once the server has ended, except those that another process uses."""
        _listing.cache_clear()  # a file's name must still lead to our inode
        left = self.owned.items() & _listing(self._names, _stamp()).items()
        in_use = _mapped_by(procfs.all_pids()) if left else set()
        for name, inode in left:
            if inode not in in_use:
                with suppress(OSError):
                    (SHM / name).unlink()
        self.owned = {}


@lru_cache(4)  # all targets list the same files, and a hundred servers have a thousand
def _listing(names: Pattern, _stamp: Stamp) -> Mapping[str, int]:
    """Return the inode of each file of a known name."""
    with suppress(OSError), os.scandir(SHM) as entries:
        return {entry.name: entry.inode() for entry in entries if names.matches(entry.name)}
    return {}


def _stamp() -> Stamp:
    """Return a value that changes with the listing, as tmpfs's size does even if mtime lags."""
    with suppress(OSError):
        folder = SHM.stat()
        return folder.st_mtime_ns, folder.st_size
    return None


def _mapped_by(pids: Iterable[int]) -> set[int]:
    folder = SHM.resolve()
    return {inode for pid in pids for inode in procfs.mapped_inodes(pid, folder)}
