"""The `run` command, and `place-launcher`, which a pod's init container runs."""

import os
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from vllm_supervisor.cli.common import BUILT_IN_POLICIES, POLICY_HELP, StateDir
from vllm_supervisor.model.states import UsageError
from vllm_supervisor.report.text import printable
from vllm_supervisor.store.directory import StateDirectory

if TYPE_CHECKING:
    from vllm_supervisor.daemon.settings import Settings
    from vllm_supervisor.daemon.watched_policy import WatchedPolicy
    from vllm_supervisor.policy.config import Entry


def _option(metavar: str, text: str, *names: str) -> typer.models.OptionInfo:
    option: typer.models.OptionInfo = typer.Option(*names, metavar=metavar, help=text)
    return option


def run(
    context: typer.Context,
    command: Annotated[
        list[str] | None, typer.Argument(metavar="[-- vllm serve MODEL ...]", show_default=False)
    ] = None,
    container: Annotated[str | None, _option("NAME", "Attach to this Docker container.")] = None,
    sidecar: Annotated[
        str | None, _option("DIR", "Supervise the server of the launcher in this directory.")
    ] = None,
    config: Annotated[str | None, _option("FILE", "Supervise the targets in this file.")] = None,
    policy: Annotated[
        str | None, _option("FILE|NAME", f"{POLICY_HELP}  [default: default]")
    ] = None,
    watch_policy: Annotated[
        bool, typer.Option("--watch-policy", help="Reload the policy when its file changes.")
    ] = False,
    listen: Annotated[
        str | None, _option("HOST:PORT", "For metrics and status.  [default: 127.0.0.1:9847]")
    ] = None,
    state_dir: StateDir = None,
    url: Annotated[
        str | None, _option("URL", "The server's address, if its flags do not say.", "--url")
    ] = None,
    observe: Annotated[
        bool, typer.Option("--observe", help="Decide, record and export, but never act.")
    ] = False,
    log: Annotated[
        str | None, _option("FILE", "The server's log, if --observe has only a --url.", "--log")
    ] = None,
    name: Annotated[
        str | None,
        _option("NAME", "The target's name.  [default: vllm, or the container's]", "--name"),
    ] = None,
    companion_log: Annotated[
        list[str] | None,
        _option("FILE", "The log of a program that works with vLLM, such as LMCache."),
    ] = None,
    companion_container: Annotated[
        list[str] | None, _option("NAME", "The same, for one in a container.")
    ] = None,
    group_secret: Annotated[
        str | None, _option("FILE", "Be one node of a group, whose supervisors share this secret.")
    ] = None,
    leader: Annotated[
        str | None, _option("HOST[:PORT]", "Node 0 of the group.  [default: --master-addr, 9848]")
    ] = None,
    nnodes: Annotated[int | None, _option("N", "The group's size.  [default: vLLM's]")] = None,
    node_rank: Annotated[int | None, _option("N", "This node's rank.  [default: vLLM's]")] = None,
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

    import asyncio

    from vllm_supervisor.daemon.main import supervise
    from vllm_supervisor.daemon.settings import (
        GroupOptions,
        docker_of,
        from_command_line,
        from_file,
    )
    from vllm_supervisor.daemon.watched_policy import WatchedPolicy
    from vllm_supervisor.system.output import fill_standard_descriptors

    fill_standard_descriptors()
    if config is not None:
        read: Callable[[str | None], Settings] = partial(from_file, Path(config), observe=observe)
    else:
        if container is not None:
            container = _container_name(container, StateDirectory.at(state_dir))
        companions = companion_log or [], companion_container or []
        entry = _entry(command or [], container, sidecar, url, log, *companions)
        name = _checked_name(name) or container or "vllm"
        group = None
        if group_secret is not None:
            group = GroupOptions(Path(group_secret), nnodes, node_rank, leader)
        read = partial(from_command_line, name, entry, group, observe=observe)
    watched = None
    if watch_policy and policy:
        watched = WatchedPolicy(
            Path(policy).absolute(), StateDirectory.at(state_dir).last_good_policy
        )
    source = context.get_parameter_source("state_dir")
    is_on_command_line = source is not None and source.name == "COMMANDLINE"

    def settings(rules: str | None = policy) -> "Settings":
        """The command line overrules the file, and the file the environment."""
        given = replace(read(rules), watched_policy=watched)
        if given.uses_docker:
            docker_of(given.docker_host)
        folder = state_dir if is_on_command_line else given.state_dir or state_dir
        return replace(given, listen=given.listen if listen is None else listen, state_dir=folder)

    exit_code = asyncio.run(supervise(_initial_settings(settings, watched), settings))
    # Output is already flushed. A normal exit would abort if a thread were in RE2, as in a reload.
    os._exit(exit_code)


def _initial_settings(
    settings: Callable[..., "Settings"], watched: "WatchedPolicy | None"
) -> "Settings":
    """Read the settings. If a watched policy has become invalid, use its last good copy."""
    try:
        return settings()
    except UsageError as error:
        with suppress(UsageError):
            if watched:
                return replace(settings(str(watched.last_good)), problem=str(error))
        raise


def _container_name(reference: str, state: StateDirectory) -> str:
    import asyncio

    from vllm_supervisor.daemon.containers import name_of
    from vllm_supervisor.daemon.settings import docker_of
    from vllm_supervisor.store.ownership import OwnershipFiles

    return asyncio.run(name_of(reference, docker_of(None), OwnershipFiles(state.containers)))


def _checked_name(name: str | None) -> str | None:
    from vllm_supervisor.policy.config import TARGET_NAME

    if name is not None and not re.fullmatch(TARGET_NAME, name):
        raise UsageError(f"--name takes up to 63 letters, digits and ._- but got {name!r}")
    return name


def _entry(
    command: list[str],
    container: str | None,
    sidecar: str | None,
    url: str | None,
    log: str | None,
    companion_logs: list[str],
    companion_containers: list[str],
) -> "Entry":
    from vllm_supervisor.policy.config import CONTAINER_NAME, Entry, base_url

    for companion in companion_containers:
        if not re.fullmatch(CONTAINER_NAME, companion):
            raise UsageError(f"--companion-container takes a container's name, not {companion!r}")
    try:
        url = None if url is None else base_url(url)
    except ValueError as error:
        raise UsageError(f"--url {error}") from None
    return Entry.model_construct(
        command=tuple(command),
        container=container,
        sidecar=sidecar,
        url=url,
        log=log,
        companion_logs=tuple(companion_logs),
        companion_containers=tuple(companion_containers),
    )


def place_launcher(folder: Annotated[str, typer.Argument(metavar="DIR")]) -> None:
    """Put the launcher into a volume that vLLM's container shares with `run --sidecar`."""
    from vllm_supervisor.runtimes.sidecar.volume import Volume

    path = Volume(Path(folder)).place_launcher()
    print(printable(f"start vLLM with: python3 {path} vllm serve MODEL"))
