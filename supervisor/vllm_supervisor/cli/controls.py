"""The commands that ask a running supervisor: `status`, `hold`, `resume`, `restart`, `reset`."""

import getpass
import json
import os
import sys
import time
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from vllm_supervisor.cli.common import (
    EXIT_USAGE,
    AsJson,
    NoAnswer,
    StateDir,
    ask_supervisor,
    choose,
    complain,
    complete_target,
)
from vllm_supervisor.model.history import (
    LONGEST_HOLD,
    LONGEST_NOTE,
    Control,
    ControlRecord,
    History,
)
from vllm_supervisor.model.states import UsageError
from vllm_supervisor.report.status import status_text
from vllm_supervisor.report.text import Record, printable, timestamp, wants_colour
from vllm_supervisor.store.directory import StateDirectory

_INTERVAL = 1  # seconds

_Fetch = Callable[[], Record]


def status(
    target: Annotated[
        str | None,
        typer.Argument(metavar="[TARGET]", help="Only this one.", autocompletion=complete_target),
    ] = None,
    state_dir: StateDir = None,
    as_json: AsJson = False,
    watch: Annotated[bool, typer.Option("--watch", help="Again each second, until ^C.")] = False,
) -> None:
    """Show what is wrong with each target, since when, and what happens next."""
    fetch = partial(_report, StateDirectory.at(state_dir), target)
    report = fetch()
    if watch:
        with suppress(KeyboardInterrupt):
            (_stream if as_json else _watch)(fetch)
    elif as_json:
        print(json.dumps(report, indent=2))
    else:
        print(status_text(report, colour=wants_colour(sys.stdout)))


def _report(directory: StateDirectory, only: str | None) -> Record:
    try:
        report = ask_supervisor(directory)
    except NoAnswer as error:
        from vllm_supervisor.cli.stored_status import running_servers

        servers = running_servers(directory).items()
        left = (f"; {name} is running unsupervised, as pid {pid}" for name, pid in servers)
        raise UsageError(f"{error}{''.join(left)}") from None
    if report is None:
        from vllm_supervisor.cli.stored_status import stored_status

        report = stored_status(directory)
    if only is not None:
        choose(only, [each["name"] for each in report["targets"]])
    return {**report, "targets": [t for t in report["targets"] if only in (None, t["name"])]}


def _stream(fetch: _Fetch) -> None:
    while True:
        try:
            print(json.dumps(fetch()), flush=True)
        except UsageError as error:
            complain(error)
        time.sleep(_INTERVAL)


def _watch(fetch: _Fetch) -> None:
    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    console = Console(force_terminal=sys.stdout.isatty())
    if not console.is_terminal or console.is_dumb_terminal:
        while True:
            print(f"{_frame(fetch)}\n", flush=True)
            time.sleep(_INTERVAL)
    with Live(console=console, auto_refresh=False) as live:
        while True:
            live.update(Text.from_ansi(_frame(fetch)), refresh=True)
            time.sleep(_INTERVAL)


def _frame(fetch: _Fetch) -> str:
    """Render one update. If the supervisor does not answer, show that and keep watching."""
    try:
        text = status_text(fetch(), colour=wants_colour(sys.stdout))
    except UsageError as error:
        text = printable(str(error))
    return f"{timestamp(time.time())}\n{text}"


_DRAIN_HELP = "The longest wait for its requests; 0s for none.  [default: the policy's, 2m]"
_RESET_DONE = "back to the launch as given, with a full budget"

AllTargets = Annotated[bool, typer.Option("--all", help="Every target.")]
Note = Annotated[
    str | None, typer.Option("--note", metavar="TEXT", help="Why, for the record and for others.")
]
TargetName = Annotated[
    str | None,
    typer.Argument(
        metavar="[TARGET]", help="Needed if there are several.", autocompletion=complete_target
    ),
]


def hold(
    target: TargetName = None,
    length: Annotated[
        str, typer.Option("--for", metavar="DURATION", help="Such as 90s, 30m or 1h30m.")
    ] = "30m",
    every: AllTargets = False,
    note: Note = None,
    state_dir: StateDir = None,
) -> None:
    """Go on watching a target, but neither stop nor relaunch it."""
    if not (seconds := _parse_seconds("--for", length)):
        raise UsageError("--for must be more than zero; `resume` ends a hold")
    _send_control(state_dir, Control.HOLD, target, note, seconds=seconds, every=every)


def resume(
    target: TargetName = None,
    every: AllTargets = False,
    note: Note = None,
    state_dir: StateDir = None,
) -> None:
    """End a hold."""
    _send_control(state_dir, Control.RESUME, target, note, every=every)


def restart(
    target: TargetName = None,
    drain: Annotated[str | None, typer.Option(metavar="DURATION", help=_DRAIN_HELP)] = None,
    note: Note = None,
    state_dir: StateDir = None,
) -> None:
    """Turn a target unready, let its requests finish, and restart it. Its remedies stay."""
    seconds = None if drain is None else _parse_seconds("--drain", drain)
    _send_control(state_dir, Control.RESTART, target, note, seconds=seconds)


def reset(target: TargetName = None, note: Note = None, state_dir: StateDir = None) -> None:
    """Drop a target's remedies and refill its budget. A server with remedies is restarted."""
    directory = StateDirectory.at(state_dir)
    if ask_supervisor(directory) is None:
        _reset_unsupervised(target, _checked_note(note), directory)
    else:
        _send_control(state_dir, Control.RESET, target, note)


def _reset_unsupervised(target: str | None, note: str | None, directory: StateDirectory) -> None:
    import asyncio

    from vllm_supervisor.daemon.containers import restore
    from vllm_supervisor.policy.loading import load_policy
    from vllm_supervisor.recover.history import reset_history
    from vllm_supervisor.store.database import read_histories
    from vllm_supervisor.store.ownership import OwnershipFiles
    from vllm_supervisor.store.store import Store

    def say(text: str) -> None:
        print(printable(f"{name}: {text}"), flush=True)

    names, policy = set(read_histories(directory.database)), load_policy()
    with directory.claimed():
        files = OwnershipFiles(directory.containers)
        containers = [ownership for ownership in map(files.load, files.names()) if ownership]
        name = choose(target, names | {ownership.target for ownership in containers})
        for ownership in containers:
            if ownership.target == name:
                asyncio.run(restore(ownership, files, policy.stop, say))
        with closing(Store(directory.database, policy.retention, say)) as store:
            store.save_history(name, reset_history(store.histories.get(name, History())))
            record = ControlRecord(name, time.time(), Control.RESET, _RESET_DONE, _operator(), note)
            store.save_control(record)
        if store.is_behind:
            raise UsageError(f"{name} is not reset, as {directory.database} cannot be written")
    say(f"{_RESET_DONE}; no supervisor is running, so start one")


def _send_control(
    state_dir: Path | None,
    control: Control,
    target: str | None,
    note: str | None,
    *,
    seconds: float | None = None,
    every: bool = False,
) -> None:
    if every and target is not None:
        raise UsageError("give a target or --all, not both")
    directory = StateDirectory.at(state_dir)
    note = _checked_note(note)
    request = {"control": control, "seconds": seconds, "by": _operator(), "note": note}
    if (report := ask_supervisor(directory)) is None:
        raise UsageError(f"no supervisor is running in {directory.path}; see --state-dir")
    names, refused = [each["name"] for each in report["targets"]], False
    for name in names if every and names else [choose(target, names)]:
        reply = ask_supervisor(directory, request | {"target": name})
        if reply and "plan" in reply:
            print(printable(f"{name}: {reply['plan']}"))
        else:
            why = reply["refusal"] if reply else "the supervisor has gone"
            complain(f"cannot {control} {name}: {why}")
            refused = True
    if refused:
        raise typer.Exit(EXIT_USAGE)


def _operator() -> str:
    with suppress(KeyError, OSError):  # a container's user may have no name
        return printable(os.environ.get("SUDO_USER") or getpass.getuser())[:LONGEST_NOTE]
    return f"uid {os.getuid()}"


def _checked_note(note: str | None) -> str | None:
    if note and len(note := printable(note)) > LONGEST_NOTE:
        raise UsageError(f"--note takes up to {LONGEST_NOTE} characters")
    return note or None


def _parse_seconds(option: str, text: str) -> float:
    from vllm_supervisor.policy.values import parse_duration

    try:
        seconds = 0 if text == "0" else parse_duration(text)
    except ValueError as error:
        raise UsageError(f"{option}: {error}") from None
    if seconds > LONGEST_HOLD:
        raise UsageError(f"{option} takes up to {LONGEST_HOLD // 86400}d")
    return seconds
