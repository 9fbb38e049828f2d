"""Read files and YAML within limits of size and time.

A file may be endless, or a pipe that nobody writes to. A small YAML file can expand to a huge one
through aliases of aliases.
"""

import errno
import os
import select
import time
from dataclasses import dataclass
from pathlib import Path

import yaml

MAX_BYTES = 2**20
MAX_VALUES = 20_000  # including keys
MAX_DEPTH = 20
TOO_LARGE = "larger than the limit of 1 MiB"

PATIENCE = 5  # seconds to wait for a pipe or a terminal to end


class Refused(Exception):
    """The YAML is valid, but exceeds a limit or uses a feature that we do not read."""

    def __init__(self, event: yaml.Event, problem: str) -> None:
        self.line = event.start_mark.line + 1 if event.start_mark else 1
        self.problem = problem


@dataclass
class _Size:
    values: int = 1
    characters: int = 0
    levels: int = 0


class BoundedLoader(yaml.SafeLoader):
    """Adds up what each alias stands for as it reads, and stops at the first limit."""

    def __init__(self, stream: str | bytes) -> None:
        super().__init__(stream)
        self._total = _Size(values=0)
        self._open: list[tuple[str | None, _Size]] = []  # lists and maps, with their anchors
        self._anchor_sizes: dict[str | None, _Size] = {}

    def get_event(self) -> yaml.Event:
        event: yaml.Event = super().get_event()  # type: ignore[no-untyped-call]
        if isinstance(event, yaml.CollectionEndEvent):
            self._finish(*self._open.pop())
        elif isinstance(event, yaml.CollectionStartEvent):
            self._open.append((event.anchor, self._count(event, _Size(levels=1))))
        elif isinstance(event, yaml.ScalarEvent):
            self._finish(event.anchor, self._count(event, _Size(characters=len(event.value))))
        elif isinstance(event, yaml.AliasEvent):
            if any(anchor == event.anchor for anchor, _ in self._open):
                raise Refused(event, "an alias stands inside its own anchor")
            self._finish(None, self._count(event, self._anchor_sizes.get(event.anchor, _Size())))
        return event

    def _count(self, event: yaml.Event, size: _Size) -> _Size:
        self._total.values += size.values
        self._total.characters += size.characters
        expanded = ", with the aliases expanded" if isinstance(event, yaml.AliasEvent) else ""
        if len(self._open) + size.levels > MAX_DEPTH:
            raise Refused(event, f"nested more than {MAX_DEPTH} deep{expanded}")
        if self._total.values > MAX_VALUES:
            raise Refused(event, f"more than {MAX_VALUES:,} keys and values{expanded}")
        if self._total.characters > MAX_BYTES:
            raise Refused(event, f"{TOO_LARGE}{expanded}")
        return size

    def _finish(self, anchor: str | None, size: _Size) -> None:
        self._anchor_sizes[anchor] = size
        if self._open:
            _, outer = self._open[-1]
            outer.values += size.values
            outer.characters += size.characters
            outer.levels = max(outer.levels, size.levels + 1)


def read_bounded(path: Path) -> bytes:
    """Read a file. A result longer than MAX_BYTES means that it is too large. Raises OSError."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    try:
        waiting, content, deadline = select.poll(), b"", time.monotonic() + PATIENCE
        waiting.register(descriptor, select.POLLIN)
        while len(content) <= MAX_BYTES:
            if not waiting.poll(max(deadline - time.monotonic(), 0) * 1000):
                raise OSError(errno.ETIMEDOUT, f"not a file, and it did not end in {PATIENCE} s")
            if not (piece := os.read(descriptor, MAX_BYTES)):
                break
            content += piece
        return content
    finally:
        os.close(descriptor)
