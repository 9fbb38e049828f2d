"""What a server has on the host. Stored, so that a new supervisor can clear a dead one's."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Footprint:
    boot_id: str = ""
    session: int | None = None  # the launched process, which leads it
    processes: Mapping[int, int] = field(default_factory=dict)  # pid -> start time in ticks
    shm_files: Mapping[str, int] = field(default_factory=dict)  # name -> inode
