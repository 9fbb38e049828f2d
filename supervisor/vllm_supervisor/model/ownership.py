"""What a server has on the host. Stored, so that a new supervisor can clear a dead one's.

What we owe the owner of a container. Written to disk before each change that we make to it.

These classes are stored as JSON. A new field needs a default; any other change needs a new format.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

Document = dict[str, Any]  # as the Docker Engine gives and takes them


@dataclass(frozen=True)
class Swap:
    """One container taking another's place, from the first step to the last."""

    outgoing: str  # its id
    incoming: str  # the name that it has until the end
    made_for: str  # as in Custody
    body: Document | None = field(repr=False)  # to create it from; None for the parked original
    arrival: str = ""  # its id, once it is ready


@dataclass(frozen=True)
class Ownership:
    name: str
    target: str
    engine: str  # its address
    current: str = ""  # the id of the container that bears the name
    made_for: str = ""  # a digest of the launch that it carries; empty for the user's own
    original: Document | None = field(default=None, repr=False)  # kept if it may have to be rebuilt
    latest: Document | None = field(default=None, repr=False)  # `current`, if it removes itself
    run: str = ""  # the last that we have watched
    stopping: str = ""  # the last run whose end was asked for
    owes_start: bool = False
    swap: Swap | None = None


@dataclass(frozen=True)
class ResourceRecord:
    boot_id: str = ""
    owner: tuple[int, int] | None = None  # the supervisor's pid and start time
    session: int | None = None  # the launched process, which leads it
    marker: str = ""  # NAME=VALUE in the environment of this launch alone
    processes: Mapping[int, int] = field(default_factory=dict)  # pid -> start time in ticks
    shm_files: Mapping[str, int] = field(default_factory=dict)  # name -> inode
    older_shm_files: tuple[int, ...] | None = None  # the inodes of those that predate the launch
