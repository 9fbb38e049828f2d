"""Options and exit codes that commands share, and requests to the running supervisor."""

import json
import os
import socket
import sys
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from vllm_supervisor.model.states import UsageError
from vllm_supervisor.report.text import printable
from vllm_supervisor.store.directory import StateDirectory

EXIT_FOUND_FAILURE = 1
EXIT_USAGE = 2
_TIMEOUT = 5  # seconds

StateDir = Annotated[
    Path | None,
    typer.Option(
        metavar="DIR",
        envvar="STATE_DIRECTORY",
        readable=False,  # our own check gives a better message
        help="Where state and incidents are kept.  [default: ~/.local/state/vllm-supervisor]",
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
BUILT_IN_POLICIES = ("default", "patient", "no-fallback")
POLICY_HELP = "A file, or default, patient or no-fallback."
PolicyName = Annotated[str, typer.Option("--policy", metavar="FILE|NAME", help=POLICY_HELP)]


class NoAnswer(UsageError):
    """The supervisor runs, and may be frozen."""


def ask_supervisor(
    directory: StateDirectory,
    request: object = None,
    route: str = "control",
    seconds: float = _TIMEOUT,
) -> Any:
    """Send a request, or else ask for the status. Return None if no supervisor runs."""
    body = b"" if request is None else json.dumps(request).encode()
    line = "GET /api/v1/status" if request is None else f"POST /api/v1/{route}"
    try:
        with directory.socket_address() as address, socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(seconds)
            connection.connect(address)
            head = f"{line} HTTP/1.0\r\nContent-Length: {len(body)}\r\n\r\n"
            connection.sendall(head.encode() + body)
            with connection.makefile("rb") as reply:
                return json.loads(reply.read().partition(b"\r\n\r\n")[2])
    except (FileNotFoundError, ConnectionError, ValueError):
        return None
    except TimeoutError:
        raise NoAnswer(f"the supervisor in {directory.path} runs but does not answer") from None
    except OSError as error:
        raise UsageError(f"cannot use {directory.path}: {error.strerror}") from None


def complete_target(context: typer.Context, incomplete: str) -> list[str]:
    folder = context.params.get("state_dir")
    with suppress(UsageError, RuntimeError):
        if report := ask_supervisor(StateDirectory.at(folder and Path(folder).expanduser())):
            return [t["name"] for t in report["targets"] if t["name"].startswith(incomplete)]
    return []


def choose(target: str | None, names: Collection[str]) -> str:
    if target in names or (target is None and len(names) == 1):
        return target or next(iter(names))
    problem = "name the target" if target is None else f"there is no target {target!r}"
    raise UsageError(
        f"{problem}; choose from {', '.join(sorted(names))}" if names else "no targets"
    )


def complain(problem: object) -> None:
    print(printable(f"vllm-supervisor: {problem}"), file=sys.stderr)


def give_up_output(error: OSError) -> None:
    """Stop writing to standard output. Raises UsageError, unless its reader has seen enough."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or Python would try again as it exits
    if not isinstance(error, BrokenPipeError):
        raise UsageError(f"cannot write the output: {error.strerror}") from None
