"""What the core saw of one launch, up to a verdict. Enough to judge it again.

These classes are stored. A new field needs a default; any other change needs a new format.
"""

from dataclasses import dataclass, field

from vllm_supervisor.model.history import History
from vllm_supervisor.model.incident import Incident
from vllm_supervisor.model.launch import Launch
from vllm_supervisor.model.observations import Event
from vllm_supervisor.model.states import State


@dataclass(frozen=True)
class Checkpoint:
    """Where the recording begins, or goes on after time that was left out."""

    history: History
    line_count: int = 0
    held: bool = False
    calm: bool = True  # nothing was amiss, so no evidence lies in what was left out


@dataclass(frozen=True)
class Unkept:
    """Lines of output that may have held clients' text."""

    count: int


Entry = tuple[float, Checkpoint | Unkept | Event]


@dataclass(frozen=True)
class SetUp:
    """How the target was set up."""

    target: str
    launch: Launch  # the user's, without secrets
    probes: dict[str, float]  # the timing that produced these observations
    has_url: bool = False
    stays_alive: bool = False
    nodes: int = 1
    suspect_at: float | None = None  # when the recorded policy began to doubt the server


@dataclass(frozen=True)
class Recording:
    set_up: SetUp
    entries: tuple[Entry, ...] = field(repr=False)


@dataclass(frozen=True)
class Replayed:
    incident: Incident | None  # None if the recording ended first
    suspect_at: float | None
    state: State  # at the end, with its reason
    reason: str
    whole: bool  # no cut in the recording can have hidden evidence
