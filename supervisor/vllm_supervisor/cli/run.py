"""The `run` command, and `place-launcher`, which a pod's init container runs."""

import os
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from vllm_supervisor.cli.common import BUILT_IN_POLICIES, POLICY_HELP, StateDir
from vllm_supervisor.model.states import UsageError
from vllm_supervisor.report.text import printable
from vllm_supervisor.store.directory import StateDirectory


def _option(metavar: str, text: str, *names: str) -> Any:
    """Give a name if the metavar is the same word, or Typer would write the name in capitals."""
    return typer.Option(None, *names, metavar=metavar, help=text)


def run(
    context: typer.Context,
    command: Annotated[
        list[str] | None, typer.Argument(metavar="[-- vllm serve MODEL ...]", show_default=False)
    ] = None,
    container: str | None = _option("NAME", "Attach to this Docker container."),
    sidecar: str | None = _option("DIR", "Supervise the server of the launcher in this directory."),
    config: str | None = _option("FILE", "Supervise the targets in this file."),
    policy: str | None = _option("FILE|NAME", f"{POLICY_HELP}  [default: default]"),
    watch_policy: bool = typer.Option(
        False, "--watch-policy", help="Reload the policy when its file changes."
    ),
    listen: str | None = _option("HOST:PORT", "For metrics and status.  [default: 127.0.0.1:9847]"),
    state_dir: StateDir = None,
    url: str | None = _option("URL", "The server's address, if its flags do not say.", "--url"),
    notify: list[str] | None = _option(  # noqa: B008
        "URL|FILE", "Send a message as an outage begins and ends.  [env: SUPERVISOR_NOTIFY]"
    ),
    heartbeat: list[str] | None = _option(  # noqa: B008
        "URL|FILE", "Ask for this URL each minute while all is well.  [env: SUPERVISOR_HEARTBEAT]"
    ),
    observe: bool = typer.Option(
        False, "--observe", help="Decide, record and export, but never act."
    ),
    log: str | None = _option("FILE", "The server's log, if --observe has only a --url."),
    name: str | None = _option(
        "NAME", "The target's name.  [default: vllm, or the container's]", "--name"
    ),
    companion_log: list[str] | None = _option(  # noqa: B008 - Typer makes a new list
        "FILE", "The log of a program that works with vLLM, such as LMCache."
    ),
    companion_container: list[str] | None = _option("NAME", "The same, for one in a container."),  # noqa: B008
    group_secret: str | None = _option(
        "FILE", "Be one node of a group, whose supervisors share this secret."
    ),
    leader: str | None = _option(
        "HOST[:PORT]", "Node 0 of the group.  [default: --master-addr, 9848]"
    ),
    nnodes: int | None = _option("N", "The group's size.  [default: vLLM's]"),
    node_rank: int | None = _option("N", "This node's rank.  [default: vLLM's]"),
    preflight: bool = typer.Option(False, "--preflight", hidden=True),  # for `upgrade`
) -> None:
    """Keep vLLM answering. Exits with 3 if the command that it was given cannot work."""
    if sys.platform != "linux":
        raise UsageError("supervising needs Linux")
    kinds = sum((bool(command), container is not None, sidecar is not None, config is not None))
    if not kinds and url is not None and not observe:
        raise UsageError("a server can only be observed by its --url alone; add --observe")
    if kinds and log is not None:
        raise UsageError("--log goes with --observe and a --url alone")
    if kinds > 1 or not (kinds or url is not None):
        raise UsageError(
            "give a command to run, --container NAME, --sidecar DIR or --config FILE, "
            "and only one; try: vllm-supervisor run -- vllm serve MODEL"
        )
    if config is not None and (url or name or companion_log or companion_container):
        raise UsageError("with --config, a target's name, URL and companions go in the file")
    if sidecar == "":
        raise UsageError("--sidecar takes the directory that is shared with the launcher")
    if watch_policy and (config is not None or policy in (None, *BUILT_IN_POLICIES)):
        raise UsageError("--watch-policy needs --policy FILE, and does not go with --config")
    if group_secret is None and (leader, nnodes, node_rank) != (None, None, None):
        raise UsageError("--leader, --nnodes and --node-rank go with --group-secret")
    if group_secret is not None and (observe or not (command or sidecar)):
        raise UsageError("a group is made of commands or sidecars, and cannot only --observe")
    if node_rank and (url or companion_log or companion_container):
        raise UsageError("--url and companions are for node 0, which does the judging")

    # The daemon draws nothing, but structlog would load rich for it, and that costs 3 MiB.
    sys.modules.setdefault("rich", None)  # type: ignore[arg-type]
    import asyncio

    from vllm_supervisor.daemon import settings, upgrade
    from vllm_supervisor.daemon.main import supervise
    from vllm_supervisor.daemon.settings import WatchedPolicy
    from vllm_supervisor.policy.loading import Entry
    from vllm_supervisor.system.output import fill_standard_descriptors

    fill_standard_descriptors()
    handover, state = upgrade.Handover.take(), StateDirectory.at(state_dir)
    if config is not None:
        read = partial(settings.from_file, Path(config))
    else:
        entry = Entry.model_construct(
            command=tuple(command or ()),
            container=None if container is None else _container_name(container, state),
            sidecar=sidecar,
            url=url,
            log=log,
            companion_logs=tuple(companion_log or ()),
            companion_containers=tuple(companion_container or ()),
        )
        group = None
        if group_secret is not None:
            group = settings.GroupOptions(Path(group_secret), nnodes, node_rank, leader)
        read = partial(settings.from_command_line, name, entry, group)
    watched = None
    if watch_policy and policy:
        watched = WatchedPolicy(Path(policy).absolute(), state.last_good_policy)
    source = context.get_parameter_source("state_dir")
    is_on_command_line = source is not None and source.name == "COMMANDLINE"

    def read_settings(rules: str | None = policy) -> settings.Settings:
        """The command line overrules the file, and the file the environment."""
        given = replace(read(rules, observe=observe), watched_policy=watched)
        given = settings.with_destinations(given, notify or (), heartbeat or ())
        if given.uses_docker:
            settings.docker_of(given.docker_host)
        folder = state_dir if is_on_command_line else given.state_dir or state_dir
        return replace(given, listen=given.listen if listen is None else listen, state_dir=folder)

    if preflight:
        print(upgrade.preflight(read_settings()))
        return
    try:
        initial = read_settings()
    except UsageError as error:
        if not watched:
            raise
        try:
            initial = replace(read_settings(str(watched.last_good)), problem=str(error))
        except UsageError:  # there is no good copy either
            raise error from None
    exit_code = asyncio.run(supervise(initial, read_settings, handover))
    # Output is already flushed. A normal exit would abort if a thread were in RE2, as in a reload.
    os._exit(exit_code)


def _container_name(reference: str, state: StateDirectory) -> str:
    import asyncio

    from vllm_supervisor.daemon.containers import name_of
    from vllm_supervisor.daemon.settings import docker_of
    from vllm_supervisor.store.ownership import OwnershipFiles

    return asyncio.run(name_of(reference, docker_of(None), OwnershipFiles(state.containers)))


def place_launcher(folder: Annotated[str, typer.Argument(metavar="DIR")]) -> None:
    """Put the launcher into a volume that vLLM's container shares with `run --sidecar`."""
    from vllm_supervisor.runtimes.launcher.volume import Volume

    path = Volume(Path(folder)).place_launcher()
    print(printable(f"start vLLM with: python3 {path} vllm serve MODEL"))
