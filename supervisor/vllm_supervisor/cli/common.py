"""Options and exit codes that commands share, and requests to the running supervisor."""

import getpass
import json
import os
import socket
import sys
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from vllm_supervisor.model.history import LONGEST_HOLD, LONGEST_NOTE, Control
from vllm_supervisor.model.states import UsageError
from vllm_supervisor.report.text import printable
from vllm_supervisor.store.directory import StateDirectory

EXIT_FOUND_FAILURE = 1
EXIT_USAGE = 2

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


_TIMEOUT = 5
AllTargets = Annotated[bool, typer.Option("--all", help="Every target.")]
Note = Annotated[
    str | None, typer.Option("--note", metavar="TEXT", help="Why, for the record and for others.")
]


def ask_supervisor(directory: StateDirectory, request: object = None) -> Any:
    """Send a control request, or else ask for the status. Return None if no supervisor runs."""
    body = b"" if request is None else json.dumps(request).encode()
    line = "GET /api/v1/status" if request is None else "POST /api/v1/control"
    try:
        with directory.socket_address() as address, socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(_TIMEOUT)
            connection.connect(address)
            head = f"{line} HTTP/1.0\r\nContent-Length: {len(body)}\r\n\r\n"
            connection.sendall(head.encode() + body)
            with connection.makefile("rb") as reply:
                return json.loads(reply.read().partition(b"\r\n\r\n")[2])
    except (FileNotFoundError, ConnectionError, ValueError):
        return None
    except TimeoutError:
        raise UsageError(f"the supervisor in {directory.path} runs but does not answer") from None
    except OSError as error:
        raise UsageError(f"cannot use {directory.path}: {error.strerror}") from None


def complete_target(context: typer.Context, incomplete: str) -> list[str]:
    folder = context.params.get("state_dir")
    with suppress(UsageError, RuntimeError):
        if report := ask_supervisor(StateDirectory.at(folder and Path(folder).expanduser())):
            return [t["name"] for t in report["targets"] if t["name"].startswith(incomplete)]
    return []


TargetName = Annotated[
    str | None,
    typer.Argument(
        metavar="[TARGET]", help="Needed if there are several.", autocompletion=complete_target
    ),
]


def send_control(
    directory: StateDirectory,
    control: Control,
    target: str | None,
    note: str | None,
    *,
    seconds: float | None = None,
    every: bool = False,
) -> None:
    if every and target is not None:
        raise UsageError("give a target or --all, not both")
    request = {"control": control, "seconds": seconds, "by": operator(), "note": checked_note(note)}
    if (report := ask_supervisor(directory)) is None:
        raise UsageError(f"no supervisor is running in {directory.path}; see --state-dir")
    names, refused = [each["name"] for each in report["targets"]], False
    for name in names if every and names else [choose(target, names)]:
        reply = ask_supervisor(directory, request | {"target": name})
        if reply and "plan" in reply:
            print(printable(f"{name}: {reply['plan']}"))
        else:
            why, refused = reply["refusal"] if reply else "the supervisor has gone", True
            print(printable(f"vllm-supervisor: cannot {control} {name}: {why}"), file=sys.stderr)
    if refused:
        raise typer.Exit(EXIT_USAGE)


def choose(target: str | None, names: Collection[str]) -> str:
    if target in names or (target is None and len(names) == 1):
        return target or next(iter(names))
    problem = "name the target" if target is None else f"there is no target {target!r}"
    raise UsageError(
        f"{problem}; choose from {', '.join(sorted(names))}" if names else "no targets"
    )


def operator() -> str:
    with suppress(KeyError, OSError):  # a container's user may have no name
        return printable(os.environ.get("SUDO_USER") or getpass.getuser())[:LONGEST_NOTE]
    return f"uid {os.getuid()}"


def checked_note(note: str | None) -> str | None:
    if note and len(note := printable(note)) > LONGEST_NOTE:
        raise UsageError(f"--note takes up to {LONGEST_NOTE} characters")
    return note or None


def parse_seconds(option: str, text: str) -> float:
    from vllm_supervisor.policy.values import parse_duration

    try:
        seconds = 0 if text == "0" else parse_duration(text)
    except ValueError as error:
        raise UsageError(f"{option}: {error}") from None
    if seconds > LONGEST_HOLD:
        raise UsageError(f"{option} takes up to {LONGEST_HOLD // 86400}d")
    return seconds
