"""What an incident's report says, most urgent first."""

import re
from collections.abc import Iterator

from vllm_supervisor.model.incident import Outcome
from vllm_supervisor.model.words import duration
from vllm_supervisor.report.incident_blocks import Block, Facts, Listing, Title, facts, section
from vllm_supervisor.report.incident_machine import machine_sections
from vllm_supervisor.report.incident_processes import process_sections, rank_ranges
from vllm_supervisor.report.incident_record import Record, completed
from vllm_supervisor.report.text import columns, timestamp

SHORT_DIFFERENCE = 200  # characters

_SHELL_WORD = r"(?:'[^']*'|\"[^\"]*\"|\S)+"
_SETTING = re.compile(rf"(?:-[^\s=]+ (?!-))?{_SHELL_WORD}")  # a flag stays with its value


def incident_content(stored: Record) -> Iterator[Block]:
    incident = completed(stored)
    ranks = f", {rank_ranges(incident['ranks'])}" if incident["ranks"] else ""
    title = f"Incident {incident['id']} of {incident['target']}: {incident['cause']}{ranks}"
    yield Title(title, incident["summary"])
    yield _course(incident)
    yield from section("Evidence", Listing(columns([_quote(q) for q in incident["evidence"]])))
    yield from section("Launch", _launch(incident))
    yield from process_sections(incident)
    yield from machine_sections(incident)


def action_of(incident: Record) -> str:
    return f"{incident['action']} (not taken)" if incident["observed"] else str(incident["action"])


def outage_length(incident: Record) -> str | None:
    """None if it ended under a version that did not measure it."""
    if incident["outage_seconds"] is not None:
        return duration(incident["outage_seconds"])
    if incident["outcome"] == Outcome.FAILED_AGAIN:
        return "continued"
    return None if incident["outcome"] in (Outcome.RECOVERED, Outcome.CLEARED) else "not ended"


def _course(incident: Record) -> Facts:
    ended_at = incident["ended_at"]
    took = f" after {duration(ended_at - incident['at'])}" if ended_at else ""
    outage = outage_length(incident) or "not recorded"
    if outage == "continued":
        outage += " into the next incident"
    if incident["outage_began_at"] is not None:
        outage += f"; it began {timestamp(incident['outage_began_at'])}"
    return facts(
        ("when", f"{timestamp(incident['at'])}, while {incident['stage']}"),
        ("seen", incident["reason"]),
        ("rule", incident["rule"]),
        ("action", f"{action_of(incident)}: {incident['action_reason']}"),
        ("remedies", ", ".join(incident["remedies"])),
        *(("advice", advice) for advice in incident["advice"]),
        ("outcome", incident["outcome"] + took),
        ("outage", outage),
    )


def _quote(quote: Record) -> tuple[str, str]:
    rank = "" if quote["rank"] is None else f", rank {quote['rank']}"
    log = f" of {quote['log']}" if quote["log"] else ""
    return f"line {quote['line']}{log}{rank}", quote["text"]


def _launch(incident: Record) -> Facts:
    version = ("vLLM", incident["vllm_version"])
    before, after = incident["launch_before"], incident["launch_after"]
    if before is None:
        return facts(version, ("after", after))
    if after in (None, before):
        relaunch = "no relaunch" if after is None else "unchanged"
        return facts(version, ("before", before), ("after", relaunch))
    changes = [("removed", _only_in(before, after)), ("added", _only_in(after, before))]
    short = sum(len(text) for _, text in changes) <= SHORT_DIFFERENCE
    return facts(version, ("before", before), ("after", after), *(changes if short else ()))


def _only_in(command: str, other: str) -> str:
    shared = set(_SETTING.findall(other))
    return " ".join(setting for setting in _SETTING.findall(command) if setting not in shared)
