"""`reset`: back to the user's own launch, and a full budget."""

import time
from contextlib import closing

from vllm_supervisor.cli.common import StateDir
from vllm_supervisor.cli.control import (
    Note,
    TargetName,
    ask_supervisor,
    checked_note,
    choose,
    give_order,
    operator,
)
from vllm_supervisor.model.controls import Control, ControlRecord
from vllm_supervisor.model.errors import UsageError
from vllm_supervisor.report.text import printable
from vllm_supervisor.store.database import read_histories
from vllm_supervisor.store.directory import StateDirectory

_DONE = "back to the launch as given, with a full budget"


def reset(target: TargetName = None, note: Note = None, state_dir: StateDir = None) -> None:
    """Drop a target's remedies and refill its budget. A server with remedies is restarted."""
    directory = StateDirectory.at(state_dir)
    if ask_supervisor(directory) is None:
        _reset_unsupervised(target, checked_note(note), directory)
    else:
        give_order(directory, Control.RESET, target, note)


def _reset_unsupervised(target: str | None, note: str | None, directory: StateDirectory) -> None:
    import asyncio

    from vllm_supervisor.daemon.containers import restore
    from vllm_supervisor.model.history import History
    from vllm_supervisor.policy.loading import load_policy
    from vllm_supervisor.recover.memory import afresh
    from vllm_supervisor.store.custody import CustodyFiles
    from vllm_supervisor.store.store import Store

    def say(text: str) -> None:
        print(printable(f"{name}: {text}"), flush=True)

    names, policy = set(read_histories(directory.database)), load_policy()
    with directory.claimed():
        files = CustodyFiles(directory.containers)
        containers = [custody for custody in map(files.load, files.names()) if custody]
        name = choose(target, names | {custody.target for custody in containers})
        for custody in containers:
            if custody.target == name:
                asyncio.run(restore(custody, files, policy.stop, say))
        with closing(Store(directory.database, policy.retention, say)) as store:
            store.save_history(name, afresh(store.histories.get(name, History())))
            store.save_control(
                ControlRecord(name, time.time(), Control.RESET, _DONE, operator(), note)
            )
        if store.is_behind:
            raise UsageError(f"{name} is not reset, as {directory.database} cannot be written")
    say(f"{_DONE}; no supervisor is running, so start one")
