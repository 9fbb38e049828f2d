"""The command line: one small module for each command.

Commands import the heavy packages only when they run, so that `status` starts quickly.
"""

import gc
import io
import sys
from typing import Annotated

import typer

from vllm_supervisor import __version__
from vllm_supervisor.cli import (
    check,
    demo,
    diagnose,
    hold,
    incidents,
    place_launcher,
    replay,
    reset,
    restart,
    run,
    status,
)
from vllm_supervisor.cli.common import EXIT_USAGE
from vllm_supervisor.model.errors import UsageError
from vllm_supervisor.report.text import printable

app = typer.Typer(
    help="Keeps vLLM servers answering: finds hangs, names the rank, restarts or falls back.",
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,  # it would print local variables, secrets among them
)
app.command(context_settings={"allow_interspersed_args": False})(run.run)
for command in (
    diagnose.diagnose,
    status.status,
    incidents.incidents,
    replay.replay,
    hold.hold,
    hold.resume,
    restart.restart,
    reset.reset,
    check.check,
    place_launcher.place_launcher,
    demo.demo,
):
    app.command()(command)


def _print_version(is_wanted: bool) -> None:
    if is_wanted:
        print(f"vllm-supervisor {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    pass


def main() -> None:
    gc.set_threshold(20_000)  # the default spends a good part of our start on finding no garbage
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # logs hold more than ASCII
    try:
        app(prog_name="vllm-supervisor")
    except UsageError as error:
        print(f"vllm-supervisor: {printable(str(error))}", file=sys.stderr)
        sys.exit(EXIT_USAGE)
    finally:
        gc.freeze()  # likewise of our exit
