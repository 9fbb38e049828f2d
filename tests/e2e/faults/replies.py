"""Replies that no vLLM should send. Each is a function that gives the bytes on the wire."""

import time
import zlib
from itertools import chain, repeat

MIB = 2**20
OK = b"HTTP/1.1 200 OK\r\n"
CHUNKED = OK + b"Transfer-Encoding: chunked\r\n\r\n"
SERIES = b"vllm:generation_tokens_total"


def endless(head, piece):
    """Far more than may be kept, and yet not enough to harm the machine. It never ends."""
    yield head
    yield from repeat(piece * (MIB // len(piece)), 512)
    time.sleep(600)


def dripping(head):
    yield head
    while True:
        time.sleep(0.02)
        yield b"x"


def whole(body, headers=b""):
    return [OK + headers + b"Content-Length: %d\r\n\r\n" % len(body), body]


def gzip_bomb():
    """A gibibyte, from one block that is compressed once."""
    packer = zlib.compressobj(wbits=31)
    first, block = (packer.compress(bytes(MIB)) + packer.flush(zlib.Z_FULL_FLUSH) for _ in "12")
    return whole(first + block * 1023, b"Content-Encoding: gzip\r\n")


def series(count):
    """It declares no length."""
    starts = range(0, count, 1000)
    lines = (b'%s{engine="%d"} 1\n' % (SERIES, n // 1000) * 1000 for n in starts)
    return chain([OK + b"\r\n"], lines)


# Only a time limit can end these.
SLOW = {
    "dripping-headers": lambda: dripping(OK + b"Server: "),
    "dripping-body": lambda: dripping(OK + b"\r\n"),
    "endless-continues": lambda: endless(b"", b"HTTP/1.1 100 Continue\r\n\r\n"),
}
REPLIES = SLOW | {
    "endless-body": lambda: endless(OK + b"\r\n", b"x"),
    "endless-chunks": lambda: endless(CHUNKED, b"400\r\n" + b"x" * 1024 + b"\r\n"),
    "endless-headers": lambda: endless(OK, b"Header: " + b"x" * 1000 + b"\r\n"),
    "endless-header": lambda: endless(OK + b"Header: ", b"x"),
    "huge-length": lambda: endless(OK + b"Content-Length: %d\r\n\r\n" % 2**50, b"x"),
    "gzip-bomb": gzip_bomb,
    "not-gzip": lambda: whole(b"plain", b"Content-Encoding: gzip\r\n"),
    "not-http": lambda: [bytes(range(256)) * 200],
    "nothing": list,
    "bad-chunk": lambda: [CHUNKED + b"zz\r\n"],
    "cut-short": lambda: [OK + b"Content-Length: 99\r\n\r\n{"],
    "bad-json": lambda: whole(b'{"data": [{"id": '),
    "deep-json": lambda: whole(b'{"data": ' + b"[" * MIB),
    "wide-json": lambda: whole(b'{"other": [' + b"{}," * (5 * MIB) + b"{}]}"),
    "json-of-other-types": lambda: whole(b'{"data": 0, "version": [1], "choices": null}'),
    "invalid-utf-8": lambda: whole(b'{"version": "\xff\xc0"}\n' + SERIES + b'{\xff="\xfe} 1'),
    "not-numbers": lambda: whole(b"".join(SERIES + b" %s\n" % n for n in (b"NaN", b"+Inf", b"x"))),
    "overflowing-sum": lambda: whole((SERIES + b" 1e308\n") * 2),
    "many-labels": lambda: whole(SERIES + b"{" + b"".join(b'a%d="",' % n for n in range(MIB)) + b"} 1"),
    "short-lines": lambda: whole(b"##\n" * (5 * MIB)),
    "many-series": lambda: series(300_000),
    "millions-of-series": lambda: series(5_000_000),
}  # fmt: skip
