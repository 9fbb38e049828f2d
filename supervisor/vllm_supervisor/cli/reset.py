"""`reset`: back to the user's own launch, and a full budget."""

from collections.abc import Collection
from contextlib import closing
from typing import Annotated

import typer

from vllm_supervisor.cli.common import StateDir
from vllm_supervisor.cli.control import ask_supervisor
from vllm_supervisor.model.errors import UsageError
from vllm_supervisor.report.text import printable
from vllm_supervisor.store.database import read_histories
from vllm_supervisor.store.directory import StateDirectory


def reset(
    target: Annotated[
        str | None, typer.Argument(metavar="[TARGET]", help="Needed if there are several.")
    ] = None,
    state_dir: StateDir = None,
) -> None:
    """Drop a target's remedies and refill its budget. A server with remedies is restarted."""
    directory = StateDirectory.at(state_dir)
    if (report := ask_supervisor(directory)) is None:
        _reset_unsupervised(target, directory)
        return
    name = _choose(target, [each["name"] for each in report["targets"]])
    if (reply := ask_supervisor(directory, f"POST /api/v1/reset/{name}")) is None:
        raise UsageError(f"{name} is not being supervised at the moment; see `status`")
    print(f"{name}: {reply['plan']}")


def _reset_unsupervised(target: str | None, directory: StateDirectory) -> None:
    import asyncio

    from vllm_supervisor.daemon.containers import restore
    from vllm_supervisor.model.history import History
    from vllm_supervisor.policy.loading import load_policy
    from vllm_supervisor.recover.memory import afresh
    from vllm_supervisor.store.custody import CustodyFiles
    from vllm_supervisor.store.store import Store

    def say(text: str) -> None:
        print(printable(f"{name}: {text}"), flush=True)

    names, policy = set(read_histories(directory.database)), load_policy()
    with directory.claimed():
        files = CustodyFiles(directory.containers)
        containers = [custody for custody in map(files.load, files.names()) if custody]
        name = _choose(target, names | {custody.target for custody in containers})
        for custody in containers:
            if custody.target == name:
                asyncio.run(restore(custody, files, policy.stop, say))
        with closing(Store(directory.database, policy.retention, say)) as store:
            store.save_history(name, afresh(store.histories.get(name, History())))
    say("back to the launch as given, with a full budget")


def _choose(target: str | None, names: Collection[str]) -> str:
    if target in names or (target is None and len(names) == 1):
        return target or next(iter(names))
    problem = "name the target" if target is None else f"there is no target {target!r}"
    raise UsageError(
        f"{problem}; choose from {', '.join(sorted(names))}" if names else "no targets"
    )
