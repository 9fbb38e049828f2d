"""Records on disk that let a new supervisor finish or clean up what a dead one left behind.

These classes are stored as JSON. A new field needs a default; any other change needs a new format.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

Document = dict[str, Any]  # as the Docker Engine gives and takes them


@dataclass(frozen=True)
class Swap:
    """The replacement of one container by another, while it is in progress."""

    outgoing: str  # the old container's id
    incoming: str  # the new container's temporary name
    made_for: str  # as in `Ownership`
    body: Document | None = field(repr=False)  # to create it; None to bring back the original
    arrival: str = ""  # the new container's id, once it is ready


@dataclass(frozen=True)
class Ownership:
    """What the supervisor has done to a user's container. It is written before each change."""

    name: str
    target: str
    engine: str  # the Docker Engine's address
    current: str = ""  # the id of the container that bears the name
    made_for: str = ""  # a digest of the launch that it carries; empty for the user's own
    original: Document | None = field(default=None, repr=False)  # kept if it may have to be rebuilt
    latest: Document | None = field(default=None, repr=False)  # `current`, if it removes itself
    run: str = ""  # the container's last run that we have watched
    stopping: str = ""  # the last run whose end was asked for
    owes_start: bool = False  # the supervisor has yet to start it again
    swap: Swap | None = None


@dataclass(frozen=True)
class ResourceRecord:
    """The processes and shared memory that a server has on the host."""

    boot_id: str = ""
    owner: tuple[int, int] | None = None  # the supervisor's pid and start time
    session: int | None = None  # its id is the pid of the launched process
    marker: str = ""  # NAME=VALUE in the environment of this launch alone
    processes: Mapping[int, int] = field(default_factory=dict)  # pid -> start time in ticks
    shm_files: Mapping[str, int] = field(default_factory=dict)  # name -> inode
    older_shm_files: tuple[int, ...] | None = None  # the inodes of those that predate the launch
