"""`incidents`: list the failures, or show one."""

import json
from typing import Annotated

import typer

from vllm_supervisor.cli.common import AsJson, StateDir
from vllm_supervisor.model.errors import UsageError
from vllm_supervisor.store.database import read_controls, read_incident, read_incidents
from vllm_supervisor.store.directory import StateDirectory


def incidents(
    number: Annotated[
        int | None, typer.Argument(metavar="[ID]", help="Show this one in full.")
    ] = None,
    state_dir: StateDir = None,
    as_json: AsJson = False,
    markdown: Annotated[
        bool, typer.Option("--markdown", help="Print one incident as Markdown, for a bug report.")
    ] = False,
    controls: Annotated[
        bool, typer.Option("--controls", help="List what operators have asked for instead.")
    ] = False,
) -> None:
    """List past failures, oldest first, with what was done about each."""
    from vllm_supervisor.report.incident_markdown import incident_markdown
    from vllm_supervisor.report.incident_record import completed
    from vllm_supervisor.report.incident_text import control_table, incident_table, incident_text

    if markdown and as_json:
        raise UsageError("give either --markdown or --json, not both")
    if markdown and number is None:
        raise UsageError("--markdown prints one incident: give its ID, which `incidents` lists")
    database = StateDirectory.at(state_dir).database
    if controls:
        if number is not None:
            raise UsageError("--controls takes no ID")
        asked = read_controls(database)
        print(json.dumps(asked, indent=2) if as_json else control_table(asked))
    elif number is None:
        records = read_incidents(database)
        print(
            json.dumps(list(map(completed, records)), indent=2)
            if as_json
            else incident_table(records)
        )
    else:
        record = read_incident(database, number)
        for_people = incident_markdown if markdown else incident_text
        print(json.dumps(completed(record), indent=2) if as_json else for_people(record))
