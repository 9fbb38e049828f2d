"""`replay`: the decision that was taken, beside the one that would have been."""

from collections.abc import Iterator
from dataclasses import asdict

from vllm_supervisor.model.recording import Recording, Replayed
from vllm_supervisor.model.words import duration
from vllm_supervisor.report.incident_record import Record
from vllm_supervisor.report.text import columns, printable, timestamp

_DECISION = ("at", "cause", "ranks", "rule", "action", "remedies", "launch_after")
_REASONS = ("reason", "action_reason")


def comparison(incident: Record, recording: Recording, replayed: Replayed, policy: str) -> Record:
    """The JSON of `replay`."""

    def decision(record: Record | None, suspect_at: float | None) -> Record:
        fields = {key: record and record[key] for key in (*_DECISION, *_REASONS)}
        lists = {key: list(value) for key, value in fields.items() if isinstance(value, tuple)}
        return {"suspect_at": suspect_at, **fields, **lists}

    was = decision(incident, recording.set_up.suspect_at)
    would = decision(asdict(replayed.incident) if replayed.incident else None, replayed.suspect_at)
    waiting = f"{replayed.state}: {replayed.reason}"
    return {
        "incident": incident["id"],
        "policy": policy,
        "same": all(was[key] == would[key] for key in ("suspect_at", *_DECISION)),
        "recorded": was,
        "replayed": would,
        "undecided": None if replayed.incident else waiting,
        "launched_at": recording.entries[0][0],
        "whole": replayed.whole,
    }


def replay_text(result: Record) -> str:
    return "\n".join(map(printable, _lines(result)))


def _lines(result: Record) -> Iterator[str]:
    was, would = result["recorded"], result["replayed"]
    yield f"Incident {result['incident']} with policy {result['policy']}: {_summary(result)}"
    yield f"Times count from the launch at {timestamp(result['launched_at'])}."
    yield ""

    def cell(decision: Record, key: str) -> str:
        value = decision[key]
        if isinstance(value, float):
            return f"{value - result['launched_at']:.1f} s"
        return (", ".join(map(str, value)) if isinstance(value, list) else value) or "-"

    labels = {"suspect_at": "suspect", "at": "verdict"}
    keys = ("suspect_at", *_DECISION[:-1])
    rows = [(labels.get(key, key), cell(was, key), cell(would, key)) for key in keys]
    yield from columns([("", "WAS", "WOULD BE"), *rows], indent="  ")
    yield ""
    reasons = [("was", was)] if result["same"] else [("was", was), ("would be", would)]
    rows = [(label, d["reason"], d["action_reason"]) for label, d in reasons if d["at"]]
    yield from columns([(label, f"{seen}; {why}") for label, seen, why in rows], indent="  ")
    if result["undecided"]:
        yield f"  When the recording ends, the target would be {result['undecided']}"
    elif would["launch_after"] not in (None, was["launch_after"]):
        yield f"  The next launch would be: {would['launch_after']}"
    if not result["whole"]:
        yield "  The recording outgrew its bound in the midst of the trouble, and lacks a part."


def _summary(result: Record) -> str:
    was, would = result["recorded"], result["replayed"]
    if result["same"]:
        return "the same decision"
    if result["undecided"]:
        return "no verdict yet at the time of the real one"
    sooner = f", {duration(was['at'] - would['at'])} sooner" if would["at"] < was["at"] else ""
    return f"{would['action']} for {would['cause']}{sooner}"
