"""`hold` and `resume`: keep the supervisor's hands off a server for a while."""

from typing import Annotated

import typer

from vllm_supervisor.cli.common import StateDir
from vllm_supervisor.cli.control import Every, Note, TargetName, give_order, seconds_in
from vllm_supervisor.model.controls import Control
from vllm_supervisor.model.errors import UsageError
from vllm_supervisor.store.directory import StateDirectory


def hold(
    target: TargetName = None,
    length: Annotated[
        str, typer.Option("--for", metavar="DURATION", help="Such as 90s, 30m or 1h30m.")
    ] = "30m",
    every: Every = False,
    note: Note = None,
    state_dir: StateDir = None,
) -> None:
    """Go on watching a target, but neither stop nor relaunch it."""
    if not (seconds := seconds_in("--for", length)):
        raise UsageError("--for must be more than zero; `resume` ends a hold")
    directory = StateDirectory.at(state_dir)
    give_order(directory, Control.HOLD, target, note, seconds=seconds, every=every)


def resume(
    target: TargetName = None, every: Every = False, note: Note = None, state_dir: StateDir = None
) -> None:
    """End a hold."""
    give_order(StateDirectory.at(state_dir), Control.RESUME, target, note, every=every)
