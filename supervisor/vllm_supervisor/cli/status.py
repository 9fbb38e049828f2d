"""`status`: ask the running supervisor, or else read what the last one left."""

import json
import time
from dataclasses import asdict

from vllm_supervisor.cli.common import AsJson, StateDir
from vllm_supervisor.cli.control import ask_supervisor
from vllm_supervisor.model.states import State
from vllm_supervisor.model.status import TargetStatus
from vllm_supervisor.report.status_text import status_text
from vllm_supervisor.store.database import Document, read_histories
from vllm_supervisor.store.directory import StateDirectory


def status(state_dir: StateDir = None, as_json: AsJson = False) -> None:
    """Show each target's state, ranks, remedies and probes."""
    directory = StateDirectory.at(state_dir)
    report = ask_supervisor(directory)
    if report is None:
        histories = read_histories(directory.database).items()
        report = {"targets": [asdict(_unsupervised(name, past)) for name, past in histories]}
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        texts = [status_text(target, time.time()) for target in report["targets"]]
        print("\n\n".join(texts) or "No targets.")


def _unsupervised(name: str, history: Document) -> TargetStatus:
    remedies = history["remedies"]
    return TargetStatus(
        name=name,
        state=State.FAILED if history["gave_up"] else State.STOPPED,
        reason="; ".join(filter(None, [history["gave_up"], "no supervisor is running"])),
        restarts=history["restarts"],
        remedies=tuple(dict.fromkeys(applied["remedy"] for applied in remedies)),
        last_cause=history["last_cause"],
        vllm_version=history["version"],
        on_probation=tuple(applied["remedy"] for applied in remedies if not applied["proven"]),
    )
