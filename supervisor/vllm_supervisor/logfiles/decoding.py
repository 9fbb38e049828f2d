"""From text to the file's numbered lines, none of them longer than memory should hold.

From a file's bytes to its text: unpacked, decoded, and refused if it is not text.
"""

import bz2
import codecs
import lzma
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, dropwhile, islice
from typing import Any

from vllm_supervisor.model.states import UsageError

BLOCK = 16384  # bytes; fixed, so that no guess depends on how the input arrived

_DEEPEST_ARCHIVE = 3
_ARCHIVES: dict[str, tuple[bytes, Callable[[], Any]]] = {
    "gzip": (rb"\x1f\x8b", lambda: zlib.decompressobj(wbits=31)),
    "bzip2": (rb"BZh[1-9](?:1AY|\x17rE)", bz2.BZ2Decompressor),
    "xz": (rb"\xfd7zXZ\0", lambda: lzma.LZMADecompressor(memlimit=128 << 20)),
}
_BINARY = "it is binary data, not a text log"
_REFUSED = {
    rb"PK\x03\x04|PK\x05\x06": "it is a zip archive; unpack it first",
    rb"\x28\xb5\x2f\xfd": "it is compressed with zstd; unpack it first",
    rb"7z\xbc\xaf": "it is a 7z archive; unpack it first",
    rb"(?s).{257}ustar(?:\0|  \0)": "it is a tar archive; unpack it first",
    rb"LPKSHHRH": "it is a binary journal; export it with `journalctl --all --file`",
    rb"\x7fELF|\x89PNG|\xff\xd8\xff|GIF8[79]a|%PDF-|SQLite format 3\0": _BINARY,
}
_BYTE_ORDER_MARKS = {  # UTF-32's begins with UTF-16's
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
_FRAME_HEADER = re.compile(rb"[\x01\x02]\0\0\0\0(...)", re.DOTALL)  # Docker's: stream, length
_CONTROL = re.compile(r"[\x01-\x06\x0e-\x1a\x1c\x1d\x1f\x7f]")  # what terminals have no use for


def decode(chunks: Iterable[bytes]) -> Iterator[str]:
    """The text, in pieces of bounded size."""
    head, blocks = _peek(_unpacked(chunks))
    for magic, refusal in _REFUSED.items():
        if re.match(magic, head):
            raise UsageError(refusal)
    if _FRAME_HEADER.match(head):
        blocks = _in_blocks(_without_frame_headers(blocks))
    if head:
        # Rotation by copytruncate leaves a hole of any size at the start.
        head, blocks = _peek(dropwhile(lambda block: not block.strip(b"\0"), blocks))
        if not head:
            raise UsageError(_BINARY)
    encoding = _encoding_of(head)
    if _is_binary(head.decode(encoding, "replace").replace("\0", "")[:4096]):
        raise UsageError(_BINARY)
    for text in codecs.iterdecode(blocks, encoding, "replace"):
        yield text.replace("\0", "").replace("\ufeff", "")


def _in_blocks(chunks: Iterable[bytes]) -> Iterator[bytes]:
    rest = b""
    for chunk in chunks:
        data = rest + chunk
        whole = len(data) - len(data) % BLOCK
        for start in range(0, whole, BLOCK):
            yield data[start : start + BLOCK]
        rest = data[whole:]
    if rest:
        yield rest


def _peek(blocks: Iterator[bytes]) -> tuple[bytes, Iterator[bytes]]:
    first = list(islice(blocks, 2))
    return b"".join(first), chain(first, blocks)


def _unpacked(chunks: Iterable[bytes]) -> Iterator[bytes]:
    head, blocks = _peek(_in_blocks(chunks))
    for _ in range(_DEEPEST_ARCHIVE):
        for name, (magic, _) in _ARCHIVES.items():
            if re.match(magic, head):
                head, blocks = _peek(_in_blocks(_decompressed(blocks, name)))
                break
    return blocks


def _decompressed(blocks: Iterator[bytes], archive: str) -> Iterator[bytes]:
    """As much as can be read: the start of a damaged log is better than none of it."""
    _, new_member = _ARCHIVES[archive]
    member, readable = new_member(), False
    for data in blocks:
        output = b""
        while data or output:
            try:
                output = member.decompress(data, BLOCK)
            except (zlib.error, lzma.LZMAError, OSError):
                if readable:
                    return
                raise UsageError(f"it is a corrupt {archive} archive") from None
            yield output
            readable = readable or bool(output) or member.eof
            if member.eof:
                data, member = member.unused_data, new_member()
            else:
                data = getattr(member, "unconsumed_tail", b"")  # the others keep theirs inside
    if not readable:
        raise UsageError(f"it is a corrupt {archive} archive")


def _without_frame_headers(blocks: Iterator[bytes]) -> Iterator[bytes]:
    data, owed = b"", 0
    for block in blocks:
        data += block
        while data and (owed or len(data) >= 8):
            if owed:
                payload, data = data[:owed], data[owed:]
                owed -= len(payload)
                yield payload
            elif header := _FRAME_HEADER.match(data):
                owed, data = int.from_bytes(header[1]), data[8:]
            else:
                yield from chain([data], blocks)
                return


def _encoding_of(head: bytes) -> str:
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if head.startswith(mark):
            return encoding
    sample = head.replace(b"\0\0\0\0", b"")  # holes go, and each byte keeps its parity
    even, odd = sample[::2].count(0), sample[1::2].count(0)
    if abs(even - odd) > max(len(sample) / 4, 2):  # ASCII in UTF-16: every other byte is zero
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8"


def _is_binary(sample: str) -> bool:
    controls = len(_CONTROL.findall(sample))
    undecodable = sample.count("\ufffd")  # a log in a legacy encoding has some, too
    return controls > max(len(sample) / 20, 3) or controls + undecodable > max(len(sample) / 3, 7)


LONGEST = 1 << 18  # characters; JSON can spell one of Docker's 16 KiB records six times as long
_LOOK_AHEAD = 1 << 16  # characters without a newline that make "\r" the file's line ending


def numbered_lines(pieces: Iterator[str]) -> Iterator[tuple[int, str]]:
    """A very long line comes in several parts with one number, cut at carriage returns."""
    return _with_pretty_json_joined(_split(pieces))


def shed(unfinished: str) -> tuple[str, str]:
    """What to pass on now and what to keep of a line that is still growing."""
    if len(unfinished) <= LONGEST:
        return "", unfinished
    finished, _, rest = unfinished.rpartition("\r")
    return finished, rest[:LONGEST]


def _split(pieces: Iterator[str]) -> Iterator[tuple[int, str]]:
    head = ""
    while len(head) < _LOOK_AHEAD and (piece := next(pieces, None)) is not None:
        head += piece
    only_returns = "\n" not in head
    number, rest = 1, ""
    for piece in chain([head], pieces):
        if only_returns and "\n" in piece:  # it was a long progress bar after all
            only_returns, number = False, 1
        *lines, rest = (rest + piece).split("\r" if only_returns else "\n")
        yield from enumerate(lines, number)
        number += len(lines)
        finished, rest = shed(rest)
        if finished:
            yield number, finished
    yield number, rest


def _with_pretty_json_joined(lines: Iterable[tuple[int, str]]) -> Iterator[tuple[int, str]]:
    """`journalctl -o json-pretty` spreads each record over many lines."""
    held: list[tuple[int, str]] = []
    size = 0
    for line in lines:
        text = line[1]
        if held:
            if text.startswith("\t") and size < LONGEST:
                held.append(line)
                size += len(text)
                continue
            record = "".join(part.strip() for _, part in held)
            is_whole = text.rstrip() == "}" and '"__REALTIME_TIMESTAMP"' in record
            yield from [(held[0][0], record + "}")] if is_whole else held
            held, size = [], 0
            if is_whole:
                continue
        if text in ("{", "{\r"):
            held.append(line)
        else:
            yield line
    yield from held
