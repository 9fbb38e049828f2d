"""The messages between the supervisors of a group, and the signed connection that carries them.

The connection is not encrypted. Each side opens with a random challenge. The shared secret and both
challenges give a key for each direction, and every message is signed with that key and its place in
the stream. So the secret is never sent, and no message can be forged, replayed, reordered or
reflected.

During an upgrade two versions meet. A new field needs a default; any other change to a tag or a
field, here or in the observations and actions that are sent, needs a new PROTOCOL.
"""

import asyncio
import hmac
import json
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from itertools import count
from typing import Any, Self, get_args

from pydantic import TypeAdapter

from vllm_supervisor.model import actions as do
from vllm_supervisor.model import observations as seen
from vllm_supervisor.model.launch import Change, Version
from vllm_supervisor.model.states import State

PROTOCOL = 1
HEARTBEAT = 1.0  # seconds
SILENCE_LIMIT = 8.0  # seconds after which contact counts as lost
_GREETING = b"vllm-supervisor group\n"
_CHALLENGE = _SIGNATURE = 32  # bytes
_LONGEST_FIRST = 2**14  # bytes that an unauthenticated peer can make us hold
_LONGEST = 2**25


@dataclass(frozen=True)
class Hello:
    """A member's first message. Answered by News, or by Refusal."""

    node: int
    size: int
    leader: str  # a pod's address may pass to the leader of another group
    protocol: int = PROTOCOL


@dataclass(frozen=True)
class Refusal:
    reason: str


@dataclass(frozen=True)
class News:
    """The leader's heartbeat, with the state of the whole server."""

    state: State
    reason: str
    ready: bool = False
    restarts: int = 0
    remedies: tuple[str, ...] = ()
    last_cause: str | None = None
    listening: bool = False  # whether the leader wants output; until then the member keeps it


@dataclass(frozen=True)
class PartStatus:
    """A member's heartbeat, with the state of its own part."""

    runs: bool = False  # also true while its last output is still unsent
    holds: bool = False  # whether it has resources that only a stop would free
    code: int | None = None  # the exit code, if it ended by itself
    oom_kills: int | None = None
    obstacle: str | None = None  # why it cannot be started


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
Message = Hello | Refusal | News | PartStatus | seen.Printed | Call | Answer

# A message is sent under a tag that must never change, so a renamed class keeps its old name here.
_TAGS = {kind: kind.__name__ for kind in get_args(Message)} | {PartStatus: "Standing"}
_KINDS = {tag: kind for kind, tag in _TAGS.items()}
_adapter: Callable[[type], TypeAdapter[Any]] = cache(TypeAdapter)


def encode(message: Message, call: int) -> bytes:
    """Serialize a message. `call` is the number of a call or its answer, and otherwise 0."""
    return json.dumps([_TAGS[type(message)], call, message], default=vars).encode()


def decode(content: bytes) -> tuple[Message, int]:
    """Return a message and its call number. Raises ValueError."""
    try:
        kind, call, fields = json.loads(content)
        return _adapter(_KINDS[kind]).validate_python(fields), int(call)
    except (LookupError, TypeError, RecursionError) as error:
        raise ValueError(error) from None


class LinkBroken(Exception):
    """The link can no longer be used. The message says why."""


class Link:
    def __init__(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, keys: tuple[bytes, bytes]
    ) -> None:
        self._reader, self._writer = reader, writer
        self._our_key, self._their_key = keys
        self._sent, self._received = count(), count()

    @classmethod
    async def over(
        cls,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        secret: bytes,
        *,
        leads: bool,
    ) -> Self:
        """Exchange challenges. The peer's first message proves its secret. Raises LinkBroken."""
        ours = secrets.token_bytes(_CHALLENGE)
        writer.write(_GREETING + ours)
        with _as_link_errors():
            async with asyncio.timeout(SILENCE_LIMIT):
                if await reader.readexactly(len(_GREETING)) != _GREETING:
                    raise LinkBroken("it is not a supervisor's group port")
                theirs = await reader.readexactly(_CHALLENGE)
        challenges = ours + theirs if leads else theirs + ours
        leader, member = (hmac.digest(secret, s + challenges, "sha256") for s in (b"L", b"M"))
        return cls(reader, writer, (leader, member) if leads else (member, leader))

    def send(self, message: Message, call: int = 0) -> None:
        """Send without blocking. On a broken link the message is lost."""
        content = encode(message, call)
        signature = _sign(self._our_key, next(self._sent), content)
        if not self._writer.is_closing():
            self._writer.write(len(content).to_bytes(4) + signature + content)

    async def drain(self) -> None:
        with _as_link_errors():
            await self._writer.drain()

    async def receive(self) -> tuple[Message, int]:
        """Return the next message and its call number. Raises LinkBroken."""
        place = next(self._received)
        with _as_link_errors():
            async with asyncio.timeout(SILENCE_LIMIT):
                length = int.from_bytes(await self._reader.readexactly(4))
                if length > (_LONGEST if place else _LONGEST_FIRST):
                    raise LinkBroken("it has sent too long a message")
                signed = await self._reader.readexactly(_SIGNATURE + length)
        signature, content = signed[:_SIGNATURE], signed[_SIGNATURE:]
        if not hmac.compare_digest(signature, _sign(self._their_key, place, content)):
            raise LinkBroken(
                "a message was altered on its way" if place else "its secret is not ours"
            )
        try:
            return decode(content)
        except ValueError:
            raise LinkBroken("it is not understood; run one version on all nodes") from None


def _sign(key: bytes, place: int, content: bytes) -> bytes:
    return hmac.digest(key, place.to_bytes(8) + content, "sha256")


@contextmanager
def _as_link_errors() -> Iterator[None]:
    try:
        yield
    except TimeoutError:
        raise LinkBroken(f"it has been silent for {SILENCE_LIMIT:.0f} s") from None
    except (EOFError, OSError):
        raise LinkBroken("it has closed the connection") from None
