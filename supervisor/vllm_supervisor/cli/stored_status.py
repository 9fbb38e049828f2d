"""What `status` shows when no supervisor runs. It is a file of its own to be imported only then."""

import time
from dataclasses import asdict

from vllm_supervisor.model.history import Hold
from vllm_supervisor.model.states import State
from vllm_supervisor.model.status import Status, TargetStatus
from vllm_supervisor.store.database import Document, read_histories, read_incidents
from vllm_supervisor.store.directory import StateDirectory


def stored_status(directory: StateDirectory) -> Document:
    histories = read_histories(directory.database).items()
    gave_up = any(past["gave_up"] for _, past in histories)
    incidents = read_incidents(directory.database) if gave_up else []
    advice = {each["target"]: tuple(each["advice"]) for each in incidents}  # the latest
    targets = tuple(_unsupervised(name, past, advice.get(name, ())) for name, past in histories)
    return asdict(Status(targets, time.time(), running=False))


def _unsupervised(name: str, history: Document, advice: tuple[str, ...]) -> TargetStatus:
    remedies, hold = history["remedies"], history.get("hold")
    return TargetStatus(
        name=name,
        state=State.FAILED if history["gave_up"] else State.STOPPED,
        reason="; ".join(filter(None, [history["gave_up"], "no supervisor is running"])),
        restarts=history["restarts"],
        remedies=tuple(dict.fromkeys(applied["remedy"] for applied in remedies)),
        last_cause=history["last_cause"],
        advice=advice if history["gave_up"] else (),
        hold=Hold(**hold) if hold and hold["until"] > time.time() else None,
        vllm_version=history["version"],
        on_probation=tuple(applied["remedy"] for applied in remedies if not applied["proven"]),
    )
