"""`check`: find the mistakes in policy files."""

import sys
from typing import Annotated

import typer

from vllm_supervisor.cli.common import EXIT_USAGE
from vllm_supervisor.model.errors import UsageError
from vllm_supervisor.report.text import printable


def check(files: Annotated[list[str], typer.Argument(metavar="FILE...")]) -> None:
    """Validate policy files, naming the file, line and key of each mistake."""
    from vllm_supervisor.policy.document import PolicyError
    from vllm_supervisor.policy.loading import load_policy

    failed = False
    for file in files:
        try:
            load_policy(file)
        except UsageError as error:
            failed = True
            for mistake in error.mistakes if isinstance(error, PolicyError) else [error]:
                print(printable(str(mistake)), file=sys.stderr)
        else:
            print(f"{printable(file)}: ok")
    if failed:
        raise typer.Exit(EXIT_USAGE)
