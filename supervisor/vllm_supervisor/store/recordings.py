"""The format of a recording: JSON lines in gzip. docs/operations.md describes it."""

import gzip
import json
import zlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, lru_cache
from typing import Any, get_args

from pydantic import TypeAdapter

from vllm_supervisor.model import observations as seen
from vllm_supervisor.model.errors import UsageError
from vllm_supervisor.model.recording import Checkpoint, Entry, Recording, SetUp, Unkept

FORMAT = 1
_KINDS = {kind.__name__: kind for kind in (Checkpoint, Unkept, *get_args(seen.Event))}
_adapter: Callable[[type], TypeAdapter[Any]] = cache(TypeAdapter)

Scrub = Callable[[str], str]


def encode(recording: Recording, scrub: Scrub) -> bytes:
    lines = _lines(recording, lru_cache(4096)(scrub))
    text = "".join(json.dumps(line, default=vars, separators=(",", ":")) + "\n" for line in lines)
    return gzip.compress(text.encode(), compresslevel=6, mtime=0)


def decode(data: bytes) -> Recording:
    try:
        header, *lines = map(json.loads, gzip.decompress(data).splitlines())
        if header["format"] > FORMAT:
            raise UsageError(
                f"the recording has format {header['format']} and this supervisor reads up to "
                f"{FORMAT}; upgrade it"
            )
        last: dict[str, Any] = {}
        entries: list[Entry] = []
        for at, kind, *fields in lines:
            if fields:
                last[kind] = _adapter(_KINDS[kind]).validate_python(fields[0])
            entries.append((at, last[kind]))
        return Recording(_adapter(SetUp).validate_python(header["set_up"]), tuple(entries))
    except (OSError, EOFError, zlib.error, ValueError, LookupError, TypeError) as error:
        problem = str(error).partition("\n")[0]
        raise UsageError(f"the recording is damaged: {problem}") from None


def _lines(recording: Recording, scrub: Scrub) -> Iterator[object]:
    yield {"format": FORMAT, "set_up": recording.set_up}
    last: dict[str, object] = {}
    for at, entry in recording.entries:
        kind = type(entry).__name__
        yield [at, kind] if last.get(kind) is entry else [at, kind, _scrubbed(entry, scrub)]
        last[kind] = entry


def _scrubbed(entry: object, scrub: Scrub) -> object:
    match entry:
        case Checkpoint(history):
            return replace(entry, history=history.without_secrets(scrub))
        case seen.Printed(lines) | seen.Recalled(lines) | seen.CompanionPrinted(_, lines):
            return replace(entry, lines=tuple(map(scrub, lines)))
        case seen.ProcessesSampled(processes):
            return replace(
                entry, processes=tuple(replace(p, command=scrub(p.command)) for p in processes)
            )
        case seen.StacksSampled(_, problems):
            return replace(entry, problems={pid: scrub(text) for pid, text in problems.items()})
        case seen.Scraped(problem=str(problem)):
            return replace(entry, problem=scrub(problem))
        case seen.CanaryReturned(detail=detail):
            return replace(entry, detail=scrub(detail))
        case seen.LaunchFailed(reason=reason):
            return replace(entry, reason=scrub(reason))
    return entry
