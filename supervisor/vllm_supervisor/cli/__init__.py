"""The command line.

Commands import the heavy packages only when they run, so that `status` starts quickly.
"""

import errno
import gc
import io
import sys
from typing import Annotated

import typer

from vllm_supervisor import __version__
from vllm_supervisor.cli import controls, demo, notify, offline, run, upgrade
from vllm_supervisor.cli.common import EXIT_USAGE, complain, give_up_output
from vllm_supervisor.model.states import UsageError
from vllm_supervisor.store.directory import DISK_TROUBLE

app = typer.Typer(
    help="Keeps vLLM servers answering: finds hangs, names the rank, restarts or falls back.",
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,  # it would print local variables, secrets among them
)
app.command(context_settings={"allow_interspersed_args": False})(run.run)
for command in (
    offline.diagnose,
    controls.status,
    offline.incidents,
    offline.replay,
    controls.hold,
    controls.resume,
    controls.restart,
    controls.reset,
    upgrade.upgrade,
    offline.check,
    run.place_launcher,
    demo.demo,
):
    app.command()(command)
app.command("test-notify")(notify.send_trial)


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
    gc.set_threshold(20_000)  # by default, needless collections slow down the start
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # logs hold more than ASCII
    try:
        _run_command()
    except UsageError as error:
        complain(error)
        sys.exit(EXIT_USAGE)


def _run_command() -> None:
    try:
        try:
            app(prog_name="vllm-supervisor")
        finally:
            gc.freeze()  # a last collection would slow down the exit
            if sys.stdout:
                sys.stdout.flush()
    except OSError as error:
        if error.filename or error.errno not in (*DISK_TROUBLE, errno.EPIPE):
            raise
        give_up_output(error)
        sys.exit(1)
