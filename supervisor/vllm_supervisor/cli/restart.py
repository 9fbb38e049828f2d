"""`restart`: replace a server without losing the requests that it has."""

from typing import Annotated

import typer

from vllm_supervisor.cli.common import StateDir
from vllm_supervisor.cli.control import Note, TargetName, give_order, seconds_in
from vllm_supervisor.model.controls import Control
from vllm_supervisor.store.directory import StateDirectory

_DRAIN_HELP = "The longest wait for its requests; 0s for none.  [default: the policy's, 2m]"


def restart(
    target: TargetName = None,
    drain: Annotated[str | None, typer.Option(metavar="DURATION", help=_DRAIN_HELP)] = None,
    note: Note = None,
    state_dir: StateDir = None,
) -> None:
    """Turn a target unready, let its requests finish, and restart it. Its remedies stay."""
    seconds = None if drain is None else seconds_in("--drain", drain)
    give_order(StateDirectory.at(state_dir), Control.RESTART, target, note, seconds=seconds)
