"""The release that this tree is compared with. `install-release` puts it among the peers."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from tests.harness import SUPERVISOR, in_background

NAME = "9891beb"
Program = Sequence[str]
T = TypeVar("T")


def programs() -> dict[str, Program]:
    """The two supervisors' commands, by a name for their files. Ours is first."""
    python = Path(os.environ.get("PEERS", ""), "release/.venv/bin/python")
    if not python.exists():
        raise SystemExit(f"release {NAME} is not installed; run `make bench PARTS=cost`")
    # Without -E, a PYTHONPATH that is meant for the server could make it run our code.
    return {"ours": SUPERVISOR, "release": [str(python), "-E", "-m", "vllm_supervisor"]}


def side_by_side(measure: Callable[[str, Program], T]) -> list[T]:
    """Measure both at the same moment, so that whatever else the machine does slows them alike."""
    runs = [in_background(measure, name, program) for name, program in programs().items()]
    for run in runs:
        run.exception()  # if one fails, the other must still stop its server
    return [run.result() for run in runs]
