"""Format incidents for a terminal, or as Markdown for a bug report.

In Markdown, all text from the record is set as code. Escaping would not do, because GitHub looks
for @mentions and #references after it has removed the backslashes.
"""

import re
from collections.abc import Sequence

from vllm_supervisor.report import incident_content as content
from vllm_supervisor.report.incident_content import Block, Fields, Heading, Listing, Title
from vllm_supervisor.report.text import Record, columns, printable, timestamp

_TOO_MANY_BACKTICKS = re.compile("`{64,}")  # parsers limit how long a delimiter can be


def incident_table(incidents: Sequence[Record]) -> str:
    header = ("ID", "TIME", "TARGET", "CAUSE", "RANKS", "ACTION", "OUTCOME", "OUTAGE")
    rows = [
        (
            incident["id"],
            timestamp(incident["at"]),
            incident["target"],
            incident["cause"],
            ",".join(content.rank_runs(incident["ranks"])) or "-",
            content.action_of(incident),
            incident["outcome"],
            content.outage_length(incident) or "-",
        )
        for incident in map(content.completed, incidents)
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
    lines = (line for block in content.blocks_of(incident) for line in _lines(block))
    return "\n".join(map(printable, lines))


def _lines(block: Block) -> list[str]:
    match block:
        case Title(text, summary):
            return [text, summary, ""]
        case Heading(words):
            return ["", words]
        case Fields(rows):
            return columns(rows, indent="  ")
        case Listing(lines, ""):
            return [f"  {line}" for line in lines]
        case Listing(lines, caption):
            return [f"  {caption}", *(f"    {line}" for line in lines)]


def incident_markdown(incident: Record) -> str:
    return "\n\n".join(map(_markdown, content.blocks_of(incident)))


def _markdown(block: Block) -> str:
    match block:
        case Title(text, summary):
            return f"## {_span(text)}\n\n{_span(summary)}"
        case Heading(words):
            return f"### {words}"
        case Fields(rows):
            return "\n".join(f"- **{label}:** {_span(text)}" for label, text in rows)
        case Listing(lines, caption):
            code = "\n".join(map(_one_line, lines))
            fence = _delimiter(code, at_least=3)
            return (f"**{caption}**\n\n" if caption else "") + f"{fence}text\n{code}\n{fence}"


def _span(text: str) -> str:
    code = _one_line(text) or " "
    delimiter, space = _delimiter(code, at_least=1), " " if "`" in code else ""
    return f"{delimiter}{space}{code}{space}{delimiter}"


def _one_line(text: str) -> str:
    return _TOO_MANY_BACKTICKS.sub(lambda run: r"\x60" * len(run[0]), printable(text))


def _delimiter(code: str, at_least: int) -> str:
    return "`" * max([at_least, *(len(run) + 1 for run in re.findall("`+", code))])
