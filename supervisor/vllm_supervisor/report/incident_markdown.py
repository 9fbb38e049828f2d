"""An incident as Markdown, to paste into a bug report.

All text from the record is set as code. Escaping would not do: GitHub looks for @mentions and
#references after it has removed the backslashes.
"""

import re

from vllm_supervisor.report.incident_blocks import Block, Facts, Heading, Listing, Title
from vllm_supervisor.report.incident_content import incident_content
from vllm_supervisor.report.incident_record import Record
from vllm_supervisor.report.text import printable

_TOO_MANY_BACKTICKS = re.compile("`{64,}")  # parsers limit how long a delimiter can be


def incident_markdown(incident: Record) -> str:
    return "\n\n".join(map(_markdown, incident_content(incident)))


def _markdown(block: Block) -> str:
    match block:
        case Title(text, summary):
            return f"## {_span(text)}\n\n{_span(summary)}"
        case Heading(words):
            return f"### {words}"
        case Facts(rows):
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
