"""The `status` command, which asks the running supervisor or reads the stored state."""

import json
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from typing import Annotated

import typer

from vllm_supervisor.cli.common import (
    AsJson,
    StateDir,
    ask_supervisor,
    choose,
    complain,
    complete_target,
)
from vllm_supervisor.model.history import Hold
from vllm_supervisor.model.states import State, UsageError
from vllm_supervisor.model.status import Status, TargetStatus
from vllm_supervisor.report.status import status_text
from vllm_supervisor.report.text import printable, timestamp, wants_colour
from vllm_supervisor.store.database import Document, read_histories, read_incidents
from vllm_supervisor.store.directory import StateDirectory

_INTERVAL = 1  # seconds

_Fetch = Callable[[], Document]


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


def _report(directory: StateDirectory, only: str | None) -> Document:
    if (report := ask_supervisor(directory)) is None:
        histories = read_histories(directory.database).items()
        gave_up = any(past["gave_up"] for _, past in histories)
        incidents = read_incidents(directory.database) if gave_up else []
        advice = {each["target"]: tuple(each["advice"]) for each in incidents}  # the latest
        targets = tuple(_unsupervised(name, past, advice.get(name, ())) for name, past in histories)
        report = asdict(Status(targets, time.time(), running=False))
    if only is not None:
        choose(only, [each["name"] for each in report["targets"]])
    return {**report, "targets": [t for t in report["targets"] if only in (None, t["name"])]}


def _unsupervised(name: str, history: Document, advice: tuple[str, ...]) -> TargetStatus:
    remedies, hold = history["remedies"], history.get("hold")
    return TargetStatus(
        name=name,
        state=State.FAILED if history["gave_up"] else State.STOPPED,
        reason="; ".join(filter(None, [history["gave_up"], "no supervisor is running"])),
        restarts=history["restarts"],
        remedies=tuple(dict.fromkeys(applied["remedy"] for applied in remedies)),
        last_cause=history["last_cause"],
        advice=advice if history["gave_up"] else (),
        hold=Hold(**hold) if hold and hold["until"] > time.time() else None,
        vllm_version=history["version"],
        on_probation=tuple(applied["remedy"] for applied in remedies if not applied["proven"]),
    )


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
