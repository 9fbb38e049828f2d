"""Docker's log stream, with timestamps, read so that a new connection can go on where one broke."""

from collections.abc import Iterator

from vllm_supervisor.runtimes.docker.container import SECOND, nanoseconds
from vllm_supervisor.vllm.lines import LineSplitter

_STAMP = len("2006-01-02T15:04:05.000000000Z ")
_PIECE = 16 * 1024  # Docker cuts a longer line into messages of this size, all stamped alike
_HEADER = 8


class LogReader:
    """Without a TTY each message comes in a frame that names its stream; with one, bare."""

    def __init__(self, begins_at: int) -> None:
        self._begins_at = begins_at
        self._tty, self._buffer = False, b""
        # By stream, as only within one do the stamps keep their order.
        self._last: dict[int, tuple[bytes, int]] = {}  # the stamp, and how many messages had it
        self._to_skip: dict[int, tuple[bytes, int]] = {}
        self._mid_line: set[int] = set()
        self._splitters: dict[int, LineSplitter] = {}

    def reconnect(self, *, tty: bool) -> int:
        """Returns the time from which to ask."""
        self._tty, self._buffer, self._to_skip = tty, b"", dict(self._last)
        times = {s: nanoseconds(at.decode(errors="replace")) for s, (at, _) in self._last.items()}
        # The other stream may have stamped a message sooner, and written it later.
        latest = max(times.values(), default=0) - SECOND
        return max(self._begins_at, min([latest, *(times[stream] for stream in self._mid_line)]))

    def feed(self, chunk: bytes) -> list[str]:
        self._buffer += chunk
        messages = self._bare() if self._tty else self._framed()
        return [line for stream, message in messages for line in self._take(stream, message)]

    def finish(self) -> list[str]:
        """Once the container has ended: what it did not end with a newline."""
        last = self._take(1, self._buffer) if self._tty and self._buffer else ()
        return [*last, *(line for each in self._splitters.values() for line in each.feed(b""))]

    def _framed(self) -> Iterator[tuple[int, bytes]]:
        buffer, at = self._buffer, 0
        while len(buffer) >= (end := at + _HEADER + int.from_bytes(buffer[at + 4 : at + _HEADER])):
            if buffer[at] in (1, 2):  # 3 is the engine's own complaint
                yield buffer[at], buffer[at + _HEADER : end]
            at = end
        self._buffer = buffer[at:]

    def _bare(self) -> Iterator[tuple[int, bytes]]:
        buffer, at = self._buffer, 0
        while True:
            end = buffer.find(b"\n", at, at + _STAMP + _PIECE) + 1 or at + _STAMP + _PIECE
            if end > len(buffer):
                break
            yield 1, buffer[at:end]
            at = end
        self._buffer = buffer[at:]

    def _take(self, stream: int, message: bytes) -> tuple[str, ...]:
        stamp, _, text = message.partition(b" ")
        if stream in self._to_skip:
            known, count = self._to_skip[stream]
            if stamp < known or (stamp == known and count):
                self._to_skip[stream] = known, count - (stamp == known)
                return ()
            del self._to_skip[stream]
        last, count = self._last.get(stream, (b"", 0))
        self._last[stream] = stamp, count + 1 if stamp == last else 1
        (self._mid_line.discard if text.endswith(b"\n") else self._mid_line.add)(stream)
        return self._splitters.setdefault(stream, LineSplitter()).feed(text) if text else ()
