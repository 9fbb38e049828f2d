"""A connection between two supervisors that know the same secret. It is not encrypted.

Each side opens with a random challenge. From the secret and both challenges comes a key for each
direction, and every message is signed with that key and its place in the stream. So the secret is
never sent, and no message can be forged, replayed, reordered or reflected.
"""

import asyncio
import hmac
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from typing import Self

from vllm_supervisor.group.messages import Message, decode, encode

HEARTBEAT = 1.0  # seconds
SILENCE = 8.0  # seconds after which contact counts as lost

_GREETING = b"vllm-supervisor group\n"
_CHALLENGE = _SIGNATURE = 32  # bytes
_LONGEST_FIRST = 2**14  # bytes that a stranger can make us hold
_LONGEST = 2**25


class Broken(Exception):
    """The link is of no more use. The message says why."""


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
        """The other side is proven by its first message. Raises Broken."""
        ours = secrets.token_bytes(_CHALLENGE)
        writer.write(_GREETING + ours)
        with _breaking():
            async with asyncio.timeout(SILENCE):
                if await reader.readexactly(len(_GREETING)) != _GREETING:
                    raise Broken("it is not a supervisor's group port")
                theirs = await reader.readexactly(_CHALLENGE)
        challenges = ours + theirs if leads else theirs + ours
        leader, member = (hmac.digest(secret, s + challenges, "sha256") for s in (b"L", b"M"))
        return cls(reader, writer, (leader, member) if leads else (member, leader))

    def send(self, message: Message, call: int = 0) -> None:
        """Never blocks; on a broken link it is lost."""
        content = encode(message, call)
        signature = _sign(self._our_key, next(self._sent), content)
        if not self._writer.is_closing():
            self._writer.write(len(content).to_bytes(4) + signature + content)

    async def drain(self) -> None:
        with _breaking():
            await self._writer.drain()

    async def receive(self) -> tuple[Message, int]:
        """With the number of its call. Raises Broken."""
        place = next(self._received)
        with _breaking():
            async with asyncio.timeout(SILENCE):
                length = int.from_bytes(await self._reader.readexactly(4))
                if length > (_LONGEST if place else _LONGEST_FIRST):
                    raise Broken("it has sent too long a message")
                signed = await self._reader.readexactly(_SIGNATURE + length)
        signature, content = signed[:_SIGNATURE], signed[_SIGNATURE:]
        if not hmac.compare_digest(signature, _sign(self._their_key, place, content)):
            raise Broken("a message was altered on its way" if place else "its secret is not ours")
        try:
            return decode(content)
        except ValueError:
            raise Broken("it is not understood; run one version on all nodes") from None


def _sign(key: bytes, place: int, content: bytes) -> bytes:
    return hmac.digest(key, place.to_bytes(8) + content, "sha256")


@contextmanager
def _breaking() -> Iterator[None]:
    try:
        yield
    except TimeoutError:
        raise Broken(f"it has been silent for {SILENCE:.0f} s") from None
    except (EOFError, OSError):
        raise Broken("it has closed the connection") from None
