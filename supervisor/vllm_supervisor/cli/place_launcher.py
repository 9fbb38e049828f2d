"""`place-launcher`: what the init container of a pod runs."""

from pathlib import Path
from typing import Annotated

import typer

from vllm_supervisor.report.text import printable


def place_launcher(folder: Annotated[str, typer.Argument(metavar="DIR")]) -> None:
    """Put the launcher into a volume that vLLM's container shares with `run --sidecar`."""
    from vllm_supervisor.runtimes.sidecar.volume import Volume

    path = Volume(Path(folder)).place_launcher()
    print(printable(f"start vLLM with: python3 {path} vllm serve MODEL"))
