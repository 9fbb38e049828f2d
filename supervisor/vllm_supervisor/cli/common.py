"""Options and exit codes that commands share."""

from pathlib import Path
from typing import Annotated

import typer

EXIT_FOUND_FAILURE = 1
EXIT_USAGE = 2

StateDir = Annotated[
    Path | None,
    typer.Option(
        metavar="DIR",
        envvar="STATE_DIRECTORY",
        readable=False,  # we give the better message
        help="Where state and incidents are kept.  [default: ~/.local/state/vllm-supervisor]",
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
BUILT_IN_POLICIES = ("default", "patient", "no-fallback")
POLICY_HELP = "A file, or default, patient or no-fallback."
PolicyName = Annotated[str, typer.Option("--policy", metavar="FILE|NAME", help=POLICY_HELP)]
