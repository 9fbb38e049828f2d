"""Take secrets out of what is stored, and out of what an earlier release has stored."""

import json
import sqlite3
from dataclasses import replace
from typing import Any

from vllm_supervisor.model.errors import UsageError
from vllm_supervisor.model.history import History
from vllm_supervisor.model.launch import MASK
from vllm_supervisor.model.recording import Checkpoint, Recording
from vllm_supervisor.store.recordings import Scrub, decode, encode

# In `PRAGMA application_id`, which leaves the format as it is. Raise it when more is masked.
_MASKED = 1


def is_masked(connection: sqlite3.Connection) -> bool:
    return bool(connection.execute("PRAGMA application_id").fetchone()[0] >= _MASKED)


def masked_history(history: History, scrub: Scrub) -> History:
    served = tuple(replace(each, command=scrub(each.command)) for each in history.served)
    gave_up = history.gave_up and scrub(history.gave_up)
    return replace(history.without_secrets(scrub), served=served, gave_up=gave_up)


def rows_to_mask(connection: sqlite3.Connection) -> list[int]:
    return [number for (number,) in connection.execute("SELECT id FROM incidents ORDER BY id")]


def mask_incident(connection: sqlite3.Connection, number: int, scrub: Scrub) -> None:
    """With its recording."""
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
    entries = (
        (
            at,
            replace(e, history=masked_history(e.history, scrub))
            if isinstance(e, Checkpoint)
            else e,
        )
        for at, e in recording.entries
    )
    return Recording(replace(recording.set_up, launch=launch), tuple(entries))


def _masked_texts(value: Any, scrub: Scrub, name: str = "") -> Any:
    if isinstance(value, dict):
        return {key: _masked_texts(each, scrub, key) for key, each in value.items()}
    if isinstance(value, list):
        return [_masked_texts(each, scrub, name) for each in value]
    if not isinstance(value, str):
        return value
    return MASK if scrub(f"{name}=x") != f"{name}=x" else scrub(value)
