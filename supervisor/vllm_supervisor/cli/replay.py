"""`replay`: what another policy would have decided in an incident."""

import json
from typing import Annotated

import typer

from vllm_supervisor.cli.common import AsJson, PolicyName, StateDir
from vllm_supervisor.model.errors import UsageError
from vllm_supervisor.store.database import read_incident, read_recording
from vllm_supervisor.store.directory import StateDirectory


def replay(
    number: Annotated[int, typer.Argument(metavar="INCIDENT", help="Its ID in `incidents`.")],
    policy: PolicyName = "default",
    state_dir: StateDir = None,
    as_json: AsJson = False,
) -> None:
    """Run an incident's recording through a policy, and compare the decisions. Changes nothing."""
    from vllm_supervisor.policy.loading import load_policy
    from vllm_supervisor.report.incident_record import completed
    from vllm_supervisor.report.replay_text import comparison, replay_text
    from vllm_supervisor.review.replay import replay as judge_again
    from vllm_supervisor.store.recordings import decode

    rules, database = load_policy(policy), StateDirectory.at(state_dir).database
    incident = completed(read_incident(database, number))
    if (data := read_recording(database, number)) is None:
        raise UsageError(
            f"incident {number} has no recording; old ones make way (see `retention`), and "
            "there is none of a failure to stop"
        )
    recording = decode(data)
    result = comparison(incident, recording, judge_again(recording, rules), policy)
    print(json.dumps(result, indent=2) if as_json else replay_text(result))
