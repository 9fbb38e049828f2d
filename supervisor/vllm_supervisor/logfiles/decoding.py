"""Turn the bytes of a saved log into numbered lines of text, in bounded memory."""

import codecs
import io
import re
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

from vllm_supervisor.model.states import UsageError

BLOCK = 16384  # bytes; fixed, so that the detected encoding does not depend on how input arrives
_LONGEST_LINE = 1 << 18  # characters; JSON can make one of Docker's 16 KiB records 6 times as long
_LOOK_AHEAD = 1 << 16  # after this many characters without a newline, "\r" is the line ending
# Without this list, a few invalid bytes would make a UTF-8 log pass for a legacy encoding.
_ENCODINGS = frozenset(
    ("ascii", "utf-8", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
)
# chardet reports a log with many colour codes or NULs as the last of these, with no encoding.
_LOG_TYPES = (None, "text/plain", "application/octet-stream")
_NOT_PLAIN = re.compile("[\0\ufffd]")  # archives and UTF-16 have NULs, or are not valid UTF-8
# Two binary log formats hold enough plain text to get a wrong verdict if they are read as text.
_JOURNAL_SIGNATURE = b"LPKSHHRH"
_DOCKER_FRAME = re.compile(rb"[\x01\x02]\0\0\0\0(...)", re.DOTALL)  # the stream, the length


def decode(chunks: Iterable[bytes]) -> Iterator[str]:
    """Decompress and decode a file, and yield its text in pieces of bounded size."""
    stream = _ChunkStream(chunks)
    head = stream.read(BLOCK) or b""
    blocks: Iterator[bytes] = chain([head], iter(partial(stream.read, BLOCK), b""))
    # The libraries for anything else take 4 MiB, and most logs do not need them.
    encoding, blocks = ("utf-8", blocks) if _is_plain(head) else _unpack(blocks)
    for text in codecs.iterdecode(blocks, encoding, "replace"):
        # Rotation by copytruncate leaves NULs, and joined files have byte-order marks inside.
        yield text.replace("\0", "").replace("\ufeff", "")


def _is_plain(head: bytes) -> bool:
    """Whether this is ordinary text in UTF-8, and long enough to tell."""
    text = head.decode(errors="replace")[:-1]  # it may end within a character
    return len(head) == BLOCK and not _NOT_PLAIN.search(text)


def _unpack(chunks: Iterable[bytes]) -> tuple[str, Iterator[bytes]]:
    """Return the encoding, and the bytes without compression or frames."""
    # This is `chardet.detect` without its guess at the language, whose models take 25 MiB.
    from chardet import EncodingEra
    from chardet.pipeline.orchestrator import _run_pipeline_core as detect

    blocks = _decompress(chunks)
    head = next(blocks, b"")
    if head.startswith(_JOURNAL_SIGNATURE):
        raise UsageError("it is a binary journal; export it with `journalctl --all --file`")
    if _DOCKER_FRAME.match(head):
        head, blocks = b"", _without_docker_frames(chain([head], blocks))
    found, *_ = detect(
        head, EncodingEra.ALL, include_encodings=_ENCODINGS, no_match_encoding="utf-8"
    )
    if (kind := found.mime_type) not in _LOG_TYPES:
        raise UsageError(f"it is binary data ({kind}), not a text log; unpack an archive first")
    encoding = (found.encoding or "ascii").replace("ascii", "utf-8")  # only its head was seen
    return encoding, chain([head], blocks)


def _decompress(chunks: Iterable[bytes]) -> Iterator[bytes]:
    from xopen import xopen

    try:
        with xopen(io.BufferedReader(_ChunkStream(chunks)), "rb", threads=0) as stream:
            while block := stream.read(BLOCK):
                yield block
    except Exception as error:  # each decompressor has exception classes of its own
        if isinstance(error, OSError) and error.errno:  # the file itself cannot be read
            raise
        raise UsageError(f"it is a corrupt or truncated archive ({error})") from None


def _without_docker_frames(blocks: Iterable[bytes]) -> Iterator[bytes]:
    """Remove the 8-byte headers with which Docker's API interleaves stdout and stderr."""
    stream = _ChunkStream(blocks)
    while frame := _DOCKER_FRAME.match(header := stream.read(8) or b""):
        yield stream.read(int.from_bytes(frame[1])) or b""
    yield header
    while block := stream.read(BLOCK):
        yield block


class _ChunkStream(io.RawIOBase):
    """Presents chunks as a file. It has no name, so xopen goes by content and not by suffix."""

    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._chunks, self._current = iter(chunks), io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        """Fill the whole buffer, because xopen peeks only once and a pipe may be slow."""
        size = self._current.readinto(buffer)
        while size < len(buffer) and (chunk := next(self._chunks, None)) is not None:
            self._current = io.BytesIO(chunk)
            size += self._current.readinto(memoryview(buffer)[size:])
        return size


class Block(NamedTuple):
    """Consecutive lines. A very long line goes on in the next block, under the same number."""

    number: int  # of the first line
    lines: list[str]


def numbered_lines(blocks: Iterable[Block]) -> Iterator[tuple[int, str]]:
    return chain.from_iterable(enumerate(lines, number) for number, lines in blocks)


def look_ahead(pieces: Iterator[str]) -> tuple[str, Iterator[str]]:
    """Return the beginning of the text, and the whole text with that as its first piece."""
    head = ""
    while len(head) < _LOOK_AHEAD and (piece := next(pieces, None)) is not None:
        head += piece
    return head, chain([head], pieces)


def split_overlong(unfinished: str) -> tuple[str, str]:
    """Split a growing line at its last carriage return, into what to pass on and what to keep."""
    if len(unfinished) <= _LONGEST_LINE:
        return "", unfinished
    finished, _, rest = unfinished.rpartition("\r")
    return finished, rest[:_LONGEST_LINE]


def split_lines(pieces: Iterator[str]) -> Iterator[Block]:
    head, pieces = look_ahead(pieces)
    only_returns = "\n" not in head
    number, rest = 1, ""
    for piece in pieces:
        if only_returns and "\n" in piece:  # it was a long progress bar after all
            only_returns, number = False, 1
        lines = (rest + piece).split("\r" if only_returns else "\n")
        finished, rest = split_overlong(lines.pop())
        if len(head) < _LOOK_AHEAD:  # a short log is one block, to be judged whole
            lines, rest = [*lines, rest], ""
        if lines:
            yield Block(number, lines)
        number += len(lines)
        if finished:
            yield Block(number, [finished])
    if rest:
        yield Block(number, [rest])


def with_pretty_json_joined(blocks: Iterable[Block]) -> Iterator[Block]:
    """Join the records that `journalctl -o json-pretty` spreads over many lines."""
    held = Block(0, [])
    size = 0
    for block in blocks:
        if not held.lines and "{" not in block.lines and "{\r" not in block.lines:
            yield block
            continue
        for number, text in enumerate(block.lines, block.number):
            if held.lines:
                if text.startswith("\t") and size < _LONGEST_LINE:
                    held.lines.append(text)
                    size += len(text)
                    continue
                record = "".join(part.strip() for part in held.lines)
                is_whole = text.rstrip() == "}" and '"__REALTIME_TIMESTAMP"' in record
                yield Block(held.number, [record + "}"]) if is_whole else held
                held, size = Block(0, []), 0
                if is_whole:
                    continue
            if text in ("{", "{\r"):
                held = Block(number, [text])
            else:
                yield Block(number, [text])
    if held.lines:
        yield held
