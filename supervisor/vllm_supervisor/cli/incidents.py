"""The commands that read past incidents: `incidents` and `replay`."""

import json
from typing import Annotated

import typer

from vllm_supervisor.cli.common import AsJson, PolicyName, StateDir
from vllm_supervisor.model.states import UsageError
from vllm_supervisor.store import database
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
    from vllm_supervisor.report import incident as report
    from vllm_supervisor.report.incident_content import completed

    if markdown and as_json:
        raise UsageError("give either --markdown or --json, not both")
    if markdown and number is None:
        raise UsageError("--markdown prints one incident: give its ID, which `incidents` lists")
    if controls and number is not None:
        raise UsageError("--controls takes no ID")
    path = StateDirectory.at(state_dir).database
    if controls:
        asked = database.read_controls(path)
        print(json.dumps(asked, indent=2) if as_json else report.control_table(asked))
    elif number is None:
        records = [completed(record) for record in database.read_incidents(path)]
        print(json.dumps(records, indent=2) if as_json else report.incident_table(records))
    else:
        record = completed(database.read_incident(path, number))
        for_people = report.incident_markdown if markdown else report.incident_text
        print(json.dumps(record, indent=2) if as_json else for_people(record))


def replay(
    number: Annotated[int, typer.Argument(metavar="INCIDENT", help="Its ID in `incidents`.")],
    policy: PolicyName = "default",
    state_dir: StateDir = None,
    as_json: AsJson = False,
) -> None:
    """Run an incident's recording through a policy, and compare the decisions. Changes nothing."""
    from vllm_supervisor.offline.replay import replay as judge_again
    from vllm_supervisor.policy.loading import load_policy
    from vllm_supervisor.report.diagnosis import comparison, replay_text
    from vllm_supervisor.report.incident_content import completed
    from vllm_supervisor.store.recordings import decode

    rules, path = load_policy(policy), StateDirectory.at(state_dir).database
    incident = completed(database.read_incident(path, number))
    if (data := database.read_recording(path, number)) is None:
        raise UsageError(
            f"incident {number} has no recording; old ones make way (see `retention`), and "
            "there is none of a failure to stop"
        )
    recording = decode(data)
    result = comparison(incident, recording, judge_again(recording, rules), policy)
    print(json.dumps(result, indent=2) if as_json else replay_text(result))
