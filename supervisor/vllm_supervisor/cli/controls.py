"""The commands that control a target: `hold`, `resume`, `restart` and `reset`."""

import time
from contextlib import closing
from typing import Annotated

import typer

from vllm_supervisor.cli.common import (
    AllTargets,
    Note,
    StateDir,
    TargetName,
    ask_supervisor,
    checked_note,
    choose,
    operator,
    parse_seconds,
    send_control,
)
from vllm_supervisor.model.history import Control, ControlRecord
from vllm_supervisor.model.states import UsageError
from vllm_supervisor.report.text import printable
from vllm_supervisor.store.database import read_histories
from vllm_supervisor.store.directory import StateDirectory

_DRAIN_HELP = "The longest wait for its requests; 0s for none.  [default: the policy's, 2m]"

_RESET_DONE = "back to the launch as given, with a full budget"


def hold(
    target: TargetName = None,
    length: Annotated[
        str, typer.Option("--for", metavar="DURATION", help="Such as 90s, 30m or 1h30m.")
    ] = "30m",
    every: AllTargets = False,
    note: Note = None,
    state_dir: StateDir = None,
) -> None:
    """Go on watching a target, but neither stop nor relaunch it."""
    if not (seconds := parse_seconds("--for", length)):
        raise UsageError("--for must be more than zero; `resume` ends a hold")
    directory = StateDirectory.at(state_dir)
    send_control(directory, Control.HOLD, target, note, seconds=seconds, every=every)


def resume(
    target: TargetName = None,
    every: AllTargets = False,
    note: Note = None,
    state_dir: StateDir = None,
) -> None:
    """End a hold."""
    send_control(StateDirectory.at(state_dir), Control.RESUME, target, note, every=every)


def restart(
    target: TargetName = None,
    drain: Annotated[str | None, typer.Option(metavar="DURATION", help=_DRAIN_HELP)] = None,
    note: Note = None,
    state_dir: StateDir = None,
) -> None:
    """Turn a target unready, let its requests finish, and restart it. Its remedies stay."""
    seconds = None if drain is None else parse_seconds("--drain", drain)
    send_control(StateDirectory.at(state_dir), Control.RESTART, target, note, seconds=seconds)


def reset(target: TargetName = None, note: Note = None, state_dir: StateDir = None) -> None:
    """Drop a target's remedies and refill its budget. A server with remedies is restarted."""
    directory = StateDirectory.at(state_dir)
    if ask_supervisor(directory) is None:
        _reset_unsupervised(target, checked_note(note), directory)
    else:
        send_control(directory, Control.RESET, target, note)


def _reset_unsupervised(target: str | None, note: str | None, directory: StateDirectory) -> None:
    import asyncio

    from vllm_supervisor.daemon.containers import restore
    from vllm_supervisor.model.history import History
    from vllm_supervisor.policy.loading import load_policy
    from vllm_supervisor.recover.history import reset_history
    from vllm_supervisor.store.ownership import OwnershipFiles
    from vllm_supervisor.store.store import Store

    def say(text: str) -> None:
        print(printable(f"{name}: {text}"), flush=True)

    names, policy = set(read_histories(directory.database)), load_policy()
    with directory.claimed():
        files = OwnershipFiles(directory.containers)
        containers = [ownership for ownership in map(files.load, files.names()) if ownership]
        name = choose(target, names | {ownership.target for ownership in containers})
        for ownership in containers:
            if ownership.target == name:
                asyncio.run(restore(ownership, files, policy.stop, say))
        with closing(Store(directory.database, policy.retention, say)) as store:
            store.save_history(name, reset_history(store.histories.get(name, History())))
            store.save_control(
                ControlRecord(name, time.time(), Control.RESET, _RESET_DONE, operator(), note)
            )
        if store.is_behind:
            raise UsageError(f"{name} is not reset, as {directory.database} cannot be written")
    say(f"{_RESET_DONE}; no supervisor is running, so start one")
