"""The `test-notify` command."""

from typing import Annotated

import typer

from vllm_supervisor.cli.common import EXIT_FOUND_FAILURE, StateDir, ask_supervisor
from vllm_supervisor.model.states import UsageError
from vllm_supervisor.report.text import printable
from vllm_supervisor.store.directory import StateDirectory

_TIMEOUT = 70  # seconds, more than the supervisor allows for a message


def send_trial(
    urls: Annotated[
        list[str] | None,
        typer.Argument(metavar="[URL|FILE]...", help="Without one, the running supervisor's."),
    ] = None,
    state_dir: StateDir = None,
) -> None:
    """Send a trial message. Exits with 1 if it does not go out."""
    results = _send_here(urls) if urls else _have_it_sent(StateDirectory.at(state_dir))
    for _, words in results:
        print(printable(words))
    if not all(is_sent for is_sent, _ in results):
        raise typer.Exit(EXIT_FOUND_FAILURE)


def _send_here(given: list[str]) -> list[tuple[bool, str]]:
    import asyncio

    from vllm_supervisor.daemon import notifier
    from vllm_supervisor.daemon.destinations import notify_urls
    from vllm_supervisor.system.children import Children

    async def send() -> list[tuple[bool, str]]:
        with Children() as children:
            return await notifier.send_trial(children, urls)

    urls = notify_urls(given)
    return asyncio.run(send())


def _have_it_sent(directory: StateDirectory) -> list[tuple[bool, str]]:
    """Only the supervisor itself can show that its user, variables and network will do."""
    if ask_supervisor(directory) is None:
        raise UsageError(
            f"no supervisor is running in {directory.path}; give a URL, or see --state-dir"
        )
    reply = ask_supervisor(directory, {}, "test-notify", _TIMEOUT)
    if not reply or not reply["results"]:
        raise UsageError("the running supervisor has no URL to notify; see `run --notify`")
    return list(reply["results"])
