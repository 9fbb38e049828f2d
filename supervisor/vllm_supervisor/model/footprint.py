"""What a server has on the host. Stored, so that a new supervisor can clear a dead one's."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Footprint:
    boot_id: str = ""
    owner: tuple[int, int] | None = None  # the supervisor's pid and start time
    session: int | None = None  # the launched process, which leads it
    marker: str = ""  # NAME=VALUE in the environment of this launch alone
    processes: Mapping[int, int] = field(default_factory=dict)  # pid -> start time in ticks
    shm_files: Mapping[str, int] = field(default_factory=dict)  # name -> inode
    older_shm_files: tuple[int, ...] | None = None  # the inodes of those that predate the launch
