"""What `status` shows when no supervisor runs. It is a file of its own to be imported only then."""

import time
from contextlib import suppress
from dataclasses import asdict

from vllm_supervisor.model.history import History, Hold
from vllm_supervisor.model.states import State, UsageError
from vllm_supervisor.model.status import Loan, Status, TargetStatus
from vllm_supervisor.store.database import (
    Document,
    read_histories,
    read_incidents,
    read_resources,
)
from vllm_supervisor.store.directory import StateDirectory
from vllm_supervisor.system import procfs

_UNSUPERVISED = "the server is running unsupervised, as pid {}; the next `run` adopts it"


def stored_status(directory: StateDirectory) -> Document:
    pids = running_servers(directory)  # an observer and a group's member keep no history
    histories = (
        dict.fromkeys(pids, asdict(History())) | read_histories(directory.database)
    ).items()
    gave_up = any(past["gave_up"] for _, past in histories)
    incidents = read_incidents(directory.database) if gave_up else []
    advice = {each["target"]: tuple(each["advice"]) for each in incidents}  # the latest
    targets = (_target(n, past, advice.get(n, ()), pids.get(n)) for n, past in histories)
    return asdict(Status(tuple(targets), time.time(), running=False))


def running_servers(directory: StateDirectory) -> dict[str, int]:
    """Return the pid of each target's server that is on record and still runs."""
    with suppress(UsageError):
        return {
            name: pid
            for name, record in read_resources(directory.database).items()
            if (pid := record["session"]) and record["boot_id"] == procfs.boot_id()
            if procfs.is_alive(pid, record["processes"].get(str(pid), 0))
        }
    return {}


def _target(name: str, history: Document, advice: tuple[str, ...], pid: int | None) -> TargetStatus:
    remedies, hold = history["remedies"], history.get("hold")
    state = State.FAILED if history["gave_up"] else State.STOPPED
    reason = "; ".join(filter(None, [history["gave_up"], "no supervisor is running"]))
    return TargetStatus(
        name=name,
        state=State.UNSUPERVISED if pid else state,
        reason=_UNSUPERVISED.format(pid) if pid else reason,
        restarts=history["restarts"],
        remedies=tuple(dict.fromkeys(applied["remedy"] for applied in remedies)),
        last_cause=history["last_cause"],
        advice=advice if history["gave_up"] else (),
        hold=Hold(**hold) if hold and hold["until"] > time.time() else None,
        pid=pid,
        vllm_version=history["version"],
        on_probation=tuple(applied["remedy"] for applied in remedies if not applied["proven"]),
        loans=tuple({a["remedy"]: Loan(a["remedy"], a.get("due_at")) for a in remedies}.values()),
    )
