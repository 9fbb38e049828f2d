"""`run`: supervise a server."""

import os
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated
from urllib.parse import urlsplit

import typer

from vllm_supervisor.cli.common import EXIT_GAVE_UP, PolicyName, StateDir
from vllm_supervisor.model.errors import UsageError
from vllm_supervisor.store.directory import StateDirectory


def run(
    command: Annotated[
        list[str] | None, typer.Argument(metavar="-- vllm serve MODEL ...", show_default=False)
    ] = None,
    policy: PolicyName = "default",
    listen: Annotated[
        str | None,
        typer.Option(
            metavar="HOST:PORT", help="For metrics and status.  [default: 127.0.0.1:9847]"
        ),
    ] = None,
    state_dir: StateDir = None,
    url: Annotated[
        str | None,
        typer.Option("--url", metavar="URL", help="The server's address, if its flags do not say."),
    ] = None,
    name: Annotated[
        str, typer.Option("--name", metavar="NAME", help="The target's name in metrics and status.")
    ] = "vllm",
    companion_log: Annotated[
        list[str] | None,
        typer.Option(
            metavar="FILE", help="The log of a program that works with vLLM, such as LMCache."
        ),
    ] = None,
) -> None:
    """Start a vLLM server and keep it answering. Exits with 3 if it gives up."""
    if sys.platform != "linux":
        raise UsageError("supervising needs Linux")
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,62}", name):
        raise UsageError(f"--name takes up to 63 letters, digits and ._- but got {name!r}")

    import asyncio

    from vllm_supervisor.daemon.launches import read_launch
    from vllm_supervisor.daemon.main import Settings, supervise
    from vllm_supervisor.policy.loading import load_policy
    from vllm_supervisor.system.outlet import fill_standard_descriptors

    fill_standard_descriptors()
    rules = load_policy(policy)
    settings = Settings(
        name,
        read_launch(command or [], os.environ, rules),
        rules,
        StateDirectory.at(state_dir),
        listen,
        None if url is None else _base_url(url),
        tuple(map(Path, dict.fromkeys(companion_log or ()))),
    )
    if asyncio.run(supervise(settings)):
        raise typer.Exit(EXIT_GAVE_UP)


def _base_url(url: str) -> str:
    """People often paste the base URL that their client uses, which ends in /v1."""
    with suppress(ValueError):
        parts = urlsplit(url)
        plain = not (parts.username or parts.password or parts.query or parts.fragment)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and plain:
            return url.rstrip("/").removesuffix("/v1")
    raise UsageError("--url takes an address such as http://127.0.0.1:8000, without credentials")
