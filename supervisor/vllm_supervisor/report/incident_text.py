"""`incidents` in a terminal. It reads the same JSON that programs get."""

from collections.abc import Sequence

from vllm_supervisor.report.incident_blocks import Block, Facts, Heading, Listing, Title
from vllm_supervisor.report.incident_content import action_of, incident_content, outage_length
from vllm_supervisor.report.incident_processes import rank_runs
from vllm_supervisor.report.incident_record import Record, completed
from vllm_supervisor.report.text import columns, printable, timestamp


def incident_table(incidents: Sequence[Record]) -> str:
    header = ("ID", "TIME", "TARGET", "CAUSE", "RANKS", "ACTION", "OUTCOME", "OUTAGE")
    rows = [
        (
            incident["id"],
            timestamp(incident["at"]),
            incident["target"],
            incident["cause"],
            ",".join(rank_runs(incident["ranks"])) or "-",
            action_of(incident),
            incident["outcome"],
            outage_length(incident) or "-",
        )
        for incident in map(completed, incidents)
    ]
    return "\n".join(columns([header, *rows])) if rows else "No incidents."


def control_table(controls: Sequence[Record]) -> str:
    header = ("TIME", "TARGET", "CONTROL", "BY", "NOTE", "ANSWER")
    rows = [
        (timestamp(c["at"]), c["target"], c["control"], c["by"] or "-", c["note"] or "-", c["plan"])
        for c in controls
    ]
    return "\n".join(columns([header, *rows])) if rows else "No controls."


def incident_text(incident: Record) -> str:
    lines = (line for block in incident_content(incident) for line in _lines(block))
    return "\n".join(map(printable, lines))


def _lines(block: Block) -> list[str]:
    match block:
        case Title(text, summary):
            return [text, summary, ""]
        case Heading(words):
            return ["", words]
        case Facts(rows):
            return columns(rows, indent="  ")
        case Listing(lines, ""):
            return [f"  {line}" for line in lines]
        case Listing(lines, caption):
            return [f"  {caption}", *(f"    {line}" for line in lines)]
