"""What the supervisors of a group say to each other.

During an upgrade two versions meet. A new field needs a default; any other change, here or in the
observations and actions that are sent, needs a new PROTOCOL.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, get_args

from pydantic import TypeAdapter

from vllm_supervisor.model import actions as do
from vllm_supervisor.model import observations as seen
from vllm_supervisor.model.launch import Change, Version
from vllm_supervisor.model.states import State

PROTOCOL = 1


@dataclass(frozen=True)
class Hello:
    """A member's first word. Answered by News, or by Refusal."""

    node: int
    size: int
    leader: str  # a pod's address may pass to the leader of another group
    protocol: int = PROTOCOL


@dataclass(frozen=True)
class Refusal:
    reason: str


@dataclass(frozen=True)
class News:
    """The leader's heartbeat: how the whole server fares."""

    state: State
    reason: str
    ready: bool = False
    restarts: int = 0
    remedies: tuple[str, ...] = ()
    last_cause: str | None = None
    listening: bool = False  # for output; until then the member keeps it


@dataclass(frozen=True)
class Standing:
    """A member's heartbeat: how its own part fares."""

    runs: bool = False  # or its last words are still to come
    holds: bool = False  # something, which only a stop would free
    code: int | None = None  # with which it has ended by itself
    oom_kills: int | None = None
    obstacle: str | None = None  # to a start


@dataclass(frozen=True)
class Start:
    """Answered by Launched or LaunchFailed. Each node applies the remedies to its own command."""

    remedies: tuple[tuple[str, Change], ...]
    version: Version | None


@dataclass(frozen=True)
class Inspect:
    """Answered by Machine."""

    seconds: float


@dataclass(frozen=True)
class ReadStacks:
    """Answered by StacksSampled."""

    pids: tuple[int, ...]
    seconds: float


Call = Start | do.StopServer | do.SampleProcesses | ReadStacks | Inspect
Answer = (
    seen.Launched
    | seen.LaunchFailed
    | seen.ServerStopped
    | seen.ProcessesSampled
    | seen.StacksSampled
    | seen.Machine
)
Message = Hello | Refusal | News | Standing | seen.Printed | Call | Answer

_KINDS = {kind.__name__: kind for kind in get_args(Message)}
_adapter: Callable[[type], TypeAdapter[Any]] = cache(TypeAdapter)


def encode(message: Message, call: int) -> bytes:
    """An answer bears the number of its call, and any other message 0."""
    return json.dumps([type(message).__name__, call, message], default=vars).encode()


def decode(content: bytes) -> tuple[Message, int]:
    """Raises ValueError."""
    try:
        kind, call, fields = json.loads(content)
        return _adapter(_KINDS[kind]).validate_python(fields), int(call)
    except (LookupError, TypeError, RecursionError) as error:
        raise ValueError(error) from None
