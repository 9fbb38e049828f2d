"""The commands that only read files: `diagnose`, `check`, `incidents` and `replay`."""

import json
import os
import shutil
import stat
import sys
import time
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from vllm_supervisor.cli.common import (
    EXIT_FOUND_FAILURE,
    EXIT_USAGE,
    AsJson,
    PolicyName,
    StateDir,
    give_up_output,
)
from vllm_supervisor.model.diagnosis import CoreCause, LogReport, StartReport, Verdict
from vllm_supervisor.model.states import UsageError
from vllm_supervisor.report.text import printable
from vllm_supervisor.store.directory import StateDirectory

_CHUNK = 2**16
_NARROWEST = 40  # columns
_PROGRESS_AFTER = 4 * 2**20  # bytes, which take about a second to read
_NOT_A_LOG = "this is not a vLLM log: no line of it comes from vLLM or names a failure"


def diagnose(
    file: Annotated[str, typer.Argument(metavar="FILE|-", help="A saved log, or - for a pipe.")],
    policy: PolicyName = "default",
    as_json: AsJson = False,
) -> None:
    """Name the cause in a saved log, and what to try. Exits with 1 on a hang or a failure."""
    from vllm_supervisor.logfiles.entries import read_entries
    from vllm_supervisor.offline.diagnose import LogReader
    from vllm_supervisor.offline.line_numbers import renumbered
    from vllm_supervisor.policy.loading import load_policy
    from vllm_supervisor.report.diagnosis import diagnosis_text

    reader, source = LogReader(load_policy(policy)), "standard input" if file == "-" else file
    try:
        log = read_entries(_chunks(file))
        reader.read(log)
        report = reader.report()
        if log.damage and not (report and _names_a_failure(report.last)):
            raise UsageError(log.damage)
        if report is None:
            raise UsageError(_NOT_A_LOG)
        report = renumbered(report, log.line_in_file)
    except (UsageError, OSError) as error:
        problem = f"{source}: {getattr(error, 'strerror', error)}"
        if as_json:  # a script still gets its keys
            _write(_as_json(LogReport(StartReport(Verdict.INCONCLUSIVE, problem))))
        raise UsageError(problem) from None
    if log.damage:
        print(printable(f"warning: {source}: {log.damage}"), file=sys.stderr)
    _write(_as_json(report) if as_json else diagnosis_text(report))
    if report.last.verdict.is_failure:
        raise typer.Exit(EXIT_FOUND_FAILURE)


def _names_a_failure(start: StartReport) -> bool:
    return start.verdict.is_failure and start.cause != CoreCause.UNKNOWN


def _chunks(file: str) -> Iterator[bytes]:
    """Read a file or standard input. On a terminal, show a progress bar once it proves large."""
    with open(0 if file == "-" else file, "rb", buffering=0) as stream:  # noqa: PTH123
        done = 0
        while done < _PROGRESS_AFTER or not sys.stderr.isatty():
            if not (chunk := stream.read(_CHUNK)):
                return
            done += len(chunk)
            yield chunk
        from rich.console import Console
        from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn

        status = os.fstat(stream.fileno())
        size = status.st_size if stat.S_ISREG(status.st_mode) else None
        columns = "reading", BarColumn(), DownloadColumn(), TimeRemainingColumn()
        with Progress(*columns, console=Console(stderr=True), transient=True) as progress:
            task = progress.add_task("", total=size, completed=done)
            while chunk := stream.read(_CHUNK):
                progress.advance(task, len(chunk))
                yield chunk


def _as_json(report: LogReport) -> str:
    starts = {"starts": list(map(asdict, report.starts)), "unlisted_starts": report.unlisted}
    return json.dumps(asdict(report.last) | starts, indent=2)


def _write(text: str) -> None:
    """Print the result. A failed write must not exit with 1, which means that vLLM failed."""
    try:
        print(text, flush=True)
    except OSError as error:
        give_up_output(error)


def check(files: Annotated[list[str], typer.Argument(metavar="FILE...")]) -> None:
    """Validate policy and config files, naming the file, line and key of each mistake."""
    from vllm_supervisor.policy.document import PolicyError, read_document
    from vllm_supervisor.policy.loading import is_config, load_policy

    failed = False
    for file in files:
        try:
            if os.path.isfile(file) and is_config(read_document(Path(file))):  # noqa: PTH113 - never raises
                from vllm_supervisor.daemon.settings import from_file

                from_file(Path(file))
            else:
                load_policy(file)
        except UsageError as error:
            failed = True
            for mistake in error.mistakes if isinstance(error, PolicyError) else [error]:
                print(printable(str(mistake)), file=sys.stderr)
        else:
            print(f"{printable(file)}: ok")
    if failed:
        raise typer.Exit(EXIT_USAGE)


def incidents(
    number: Annotated[
        int | None, typer.Argument(metavar="[ID]", help="Say what happened, and what to do.")
    ] = None,
    state_dir: StateDir = None,
    as_json: AsJson = False,
    markdown: Annotated[
        bool, typer.Option("--markdown", help="Print one incident as Markdown, for a bug report.")
    ] = False,
    controls: Annotated[
        bool, typer.Option("--controls", help="List what operators have asked for instead.")
    ] = False,
    full: Annotated[
        bool, typer.Option("--full", help="With an ID: its log lines, stacks, launch and machine.")
    ] = False,
) -> None:
    """List past failures, oldest first, with what was done about each."""
    from vllm_supervisor.report import incident as report
    from vllm_supervisor.report.incident import completed
    from vllm_supervisor.report.summary import with_later_news
    from vllm_supervisor.store import database

    if markdown and as_json:
        raise UsageError("give either --markdown or --json, not both")
    if (markdown or full) and number is None:
        option = "--markdown" if markdown else "--full"
        raise UsageError(f"{option} prints one incident: give its ID, which `incidents` lists")
    if controls and number is not None:
        raise UsageError("--controls takes no ID")
    path = StateDirectory.at(state_dir).database
    if controls:
        asked = database.read_controls(path)
        print(json.dumps(asked, indent=2) if as_json else report.control_table(asked))
    elif number is None:
        records = [completed(record) for record in database.read_incidents(path)]
        print(json.dumps(records, indent=2) if as_json else report.incident_table(records))
    else:
        record = completed(database.read_incident(path, number))
        if as_json:
            print(json.dumps(record, indent=2))
            return
        history = database.read_histories(path).get(record["target"], {})
        record = with_later_news(record, history, time.time())
        if markdown or full:
            print((report.incident_markdown if markdown else report.incident_text)(record))
        else:
            width = max(shutil.get_terminal_size().columns, _NARROWEST)
            print(report.incident_in_brief(record, width if sys.stdout.isatty() else None))


def replay(
    number: Annotated[int, typer.Argument(metavar="INCIDENT", help="Its ID in `incidents`.")],
    policy: PolicyName = "default",
    state_dir: StateDir = None,
    as_json: AsJson = False,
) -> None:
    """Run an incident's recording through a policy, and compare the decisions. Changes nothing."""
    from vllm_supervisor.offline.replay import replay as judge_again
    from vllm_supervisor.policy.loading import load_policy
    from vllm_supervisor.report.diagnosis import comparison, replay_text
    from vllm_supervisor.report.incident import completed
    from vllm_supervisor.store import database
    from vllm_supervisor.store.recordings import decode

    rules, path = load_policy(policy), StateDirectory.at(state_dir).database
    incident = completed(database.read_incident(path, number))
    if (data := database.read_recording(path, number)) is None:
        raise UsageError(
            f"incident {number} has no recording; old ones make way (see `retention`), and "
            "there is none of a failure to stop"
        )
    recording = decode(data)
    result = comparison(incident, recording, judge_again(recording, rules), policy)
    print(json.dumps(result, indent=2) if as_json else replay_text(result))
