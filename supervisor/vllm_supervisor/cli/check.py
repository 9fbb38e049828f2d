"""`check`: find the mistakes in policy and config files."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from vllm_supervisor.cli.common import EXIT_USAGE
from vllm_supervisor.model.errors import UsageError
from vllm_supervisor.report.text import printable


def check(files: Annotated[list[str], typer.Argument(metavar="FILE...")]) -> None:
    """Validate policy and config files, naming the file, line and key of each mistake."""
    from vllm_supervisor.policy.document import PolicyError

    failed = False
    for file in files:
        try:
            _load(file)
        except UsageError as error:
            failed = True
            for mistake in error.mistakes if isinstance(error, PolicyError) else [error]:
                print(printable(str(mistake)), file=sys.stderr)
        else:
            print(f"{printable(file)}: ok")
    if failed:
        raise typer.Exit(EXIT_USAGE)


def _load(file: str) -> None:
    from vllm_supervisor.policy.config import is_config
    from vllm_supervisor.policy.document import read_document
    from vllm_supervisor.policy.loading import load_policy

    if os.path.isfile(file) and is_config(read_document(Path(file))):  # noqa: PTH113 - never raises
        from vllm_supervisor.daemon.settings import from_file

        from_file(Path(file))
    else:
        load_policy(file)
