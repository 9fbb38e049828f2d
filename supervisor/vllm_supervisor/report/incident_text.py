"""`incidents` for people. It reads the same JSON that programs get."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from vllm_supervisor.model.words import duration, name_ranks
from vllm_supervisor.report.text import columns, printable, timestamp

Record = Mapping[str, Any]


def incident_table(incidents: Sequence[Record]) -> str:
    header = ("ID", "TIME", "TARGET", "CAUSE", "RANKS", "ACTION", "OUTCOME")
    rows = [
        (
            incident["id"],
            timestamp(incident["at"]),
            incident["target"],
            incident["cause"],
            ",".join(map(str, incident["ranks"])) or "-",
            incident["action"],
            incident["outcome"],
        )
        for incident in incidents
    ]
    return "\n".join(columns([header, *rows])) if rows else "No incidents."


def incident_text(incident: Record) -> str:
    return "\n".join(map(printable, _lines(incident)))


def _lines(incident: Record) -> Iterator[str]:
    ranks = f", {name_ranks(incident['ranks'])}" if incident["ranks"] else ""
    ended_at = incident["ended_at"]
    took = f" after {duration(ended_at - incident['at'])}" if ended_at else ""
    yield f"Incident {incident['id']} of {incident['target']}: {incident['cause']}{ranks}"
    yield incident["summary"]
    yield ""
    rows = [
        ("when", f"{timestamp(incident['at'])}, while {incident['stage']}"),
        ("seen", incident["reason"]),
        ("rule", incident["rule"]),
        ("action", f"{incident['action']}: {incident['action_reason']}"),
        ("remedies", ", ".join(incident["remedies"])),
        ("outcome", incident["outcome"] + took),
        *(("advice", advice) for advice in incident["advice"]),
        *((f"line {quote['line']}", quote["text"]) for quote in incident["evidence"]),
        *((f"GPU {gpu['index']}", _gpu(gpu)) for gpu in incident["gpus"]),
    ]
    yield from columns([row for row in rows if row[1]], indent="  ")
    for process in incident["processes"]:
        rank = "" if process["rank"] is None else f", rank {process['rank']}"
        yield ""
        yield f"{process['role']}{rank}, pid {process['pid']}, {process['status']}"
        for title, key in (("stack, innermost first", "stack"), ("last lines", "last_lines")):
            if process[key]:
                yield f"  {title}:"
                yield from (f"    {line}" for line in process[key])


def _gpu(gpu: Record) -> str:
    parts = [gpu["name"]]
    if gpu["used_bytes"] is not None:
        parts.append(
            f"{gpu['used_bytes'] / 2**30:.1f} of {gpu['total_bytes'] / 2**30:.1f} GiB used"
        )
    if gpu["utilization"] is not None:
        parts.append(f"{gpu['utilization']}% busy")
    return ", ".join(parts)
