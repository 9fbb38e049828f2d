"""Encode and decode recordings, and mask the secrets in what an earlier release stored.

A recording is JSON lines in gzip; docs/operations.md describes the format.
"""

import gzip
import json
import sqlite3
import zlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, lru_cache
from typing import Any, get_args

from pydantic import TypeAdapter

from vllm_supervisor.model import observations as seen
from vllm_supervisor.model.history import History
from vllm_supervisor.model.incident import CanarySent, Checkpoint, Entry, Recording, SetUp, Unkept
from vllm_supervisor.model.launch import MASK
from vllm_supervisor.model.states import UsageError

FORMAT = 2
# An entry is stored under the name of its class, but these keep the names that they first had.
_CLASSES = (Checkpoint, Unkept, CanarySent, *get_args(seen.Event))
_TAGS = {kind: kind.__name__ for kind in _CLASSES} | {
    seen.Discovered: "Found",
    seen.StoppedExternally: "Left",
    seen.EarlierOutput: "Recalled",
    seen.Blocked: "Deferred",
    seen.PauseChecked: "HoldChecked",
}
_KINDS = {tag: kind for kind, tag in _TAGS.items()}
# Kept in `PRAGMA application_id`, so the schema version is unchanged. Raise it when more is masked.
_MASKED = 1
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
        kind = _TAGS[type(entry)]
        yield [at, kind] if last.get(kind) is entry else [at, kind, _scrubbed(entry, scrub)]
        last[kind] = entry


def _scrubbed(entry: object, scrub: Scrub) -> object:
    match entry:
        case Checkpoint(history):
            return replace(entry, history=history.without_secrets(scrub))
        case seen.Printed(lines) | seen.EarlierOutput(lines) | seen.CompanionPrinted(_, lines):
            return replace(entry, lines=tuple(map(scrub, lines)))
        case seen.ProcessesSampled(processes):
            scrubbed = tuple(replace(each, command=scrub(each.command)) for each in processes)
            return replace(entry, processes=scrubbed)
        case seen.StacksSampled(_, problems):
            return replace(entry, problems={pid: scrub(text) for pid, text in problems.items()})
        case seen.Scraped(problem=str(problem)):
            return replace(entry, problem=scrub(problem))
        case seen.CanaryReturned(detail=detail):
            return replace(entry, detail=scrub(detail))
        case seen.LaunchFailed(reason=reason):
            return replace(entry, reason=scrub(reason))
    return entry


def masked_history(history: History, scrub: Scrub) -> History:
    served = tuple(replace(each, command=scrub(each.command)) for each in history.served)
    gave_up = history.gave_up and scrub(history.gave_up)
    return replace(history.without_secrets(scrub), served=served, gave_up=gave_up)


def incidents_to_mask(connection: sqlite3.Connection) -> list[int] | None:
    """Return the ids of all incidents, or None if the file has been masked already."""
    if connection.execute("PRAGMA application_id").fetchone()[0] >= _MASKED:
        return None
    return [number for (number,) in connection.execute("SELECT id FROM incidents ORDER BY id")]


def mask_incident(connection: sqlite3.Connection, number: int, scrub: Scrub) -> None:
    """Mask the secrets in a stored incident and its recording."""
    rows = connection.execute("SELECT document FROM incidents WHERE id = ?", [number])
    for (text,) in rows.fetchall():
        document = json.dumps(_masked_texts(json.loads(text), scrub))
        connection.execute("UPDATE incidents SET document = ? WHERE id = ?", [document, number])
    rows = connection.execute("SELECT data FROM recordings WHERE incident = ?", [number])
    for (data,) in rows.fetchall():
        try:
            masked = encode(_masked_recording(decode(data), scrub), scrub)
        except UsageError:  # `replay` will say what is wrong with it
            continue
        connection.execute("UPDATE recordings SET data = ? WHERE incident = ?", [masked, number])


def finish_masking(connection: sqlite3.Connection) -> None:
    connection.execute("VACUUM")  # free pages keep the rows that were in them
    connection.execute(f"PRAGMA application_id = {_MASKED}")


def _masked_recording(recording: Recording, scrub: Scrub) -> Recording:
    launch = recording.set_up.launch
    launch = replace(
        launch,
        argv=tuple(map(scrub, launch.argv)),
        env=_masked_texts(launch.env, scrub),
        config=_masked_texts(launch.config, scrub),
    )
    entries = []
    for at, entry in recording.entries:
        if isinstance(entry, Checkpoint):
            entry = replace(entry, history=masked_history(entry.history, scrub))
        entries.append((at, entry))
    return Recording(replace(recording.set_up, launch=launch), tuple(entries))


def _masked_texts(value: Any, scrub: Scrub, name: str = "") -> Any:
    if isinstance(value, dict):
        return {key: _masked_texts(each, scrub, key) for key, each in value.items()}
    if isinstance(value, list):
        return [_masked_texts(each, scrub, name) for each in value]
    if not isinstance(value, str):
        return value
    return MASK if scrub(f"{name}=x") != f"{name}=x" else scrub(value)
