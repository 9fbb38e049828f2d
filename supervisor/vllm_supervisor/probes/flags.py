"""Find the vLLM that a script started, and read its flags from its process. Calls may block."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import psutil

from vllm_supervisor.model.launch import Endpoint, Launch
from vllm_supervisor.model.states import UsageError
from vllm_supervisor.policy.grammar import CommandLineGrammar
from vllm_supervisor.system import procfs
from vllm_supervisor.vllm.command import Command
from vllm_supervisor.vllm.settings import endpoint_of, read_config


@dataclass(frozen=True)
class VllmProcess:
    pid: int
    command: Command
    endpoint: Endpoint | None


def find_vllm(pids: Sequence[int], grammar: CommandLineGrammar) -> VllmProcess | None:
    """Pick the oldest vLLM process that listens. A wrapper has the same flags but not the key."""

    def order(process: VllmProcess) -> tuple[bool, bool]:
        endpoint = process.endpoint
        return endpoint is None, not (endpoint and listening_at([process.pid], endpoint))

    return min(filter(None, (_read(pid, grammar) for pid in pids)), key=order, default=None)


def listening_at(pids: Sequence[int], endpoint: Endpoint) -> Endpoint | None:
    """Return the address that is really bound, if one of these processes listens at `endpoint`."""
    if not pids:
        return None
    if endpoint.unix_socket:
        bound = procfs.unix_sockets(endpoint.unix_socket, pids[0])
        return endpoint if any(procfs.sockets_of(pid) & bound for pid in pids) else None
    if hosts := procfs.listening_hosts(endpoint.port, pids[0]):
        for inode in (inode for pid in pids for inode in procfs.sockets_of(pid) & hosts.keys()):
            return replace(endpoint, host=hosts[inode])
    return None


def with_absolute_paths(process: VllmProcess, endpoint: Endpoint) -> Endpoint:
    """Make the endpoint's paths absolute, as the script may have changed directory."""

    def whole(path: str | None) -> str | None:
        with suppress(psutil.Error):
            return path and str(Path(psutil.Process(process.pid).cwd(), path))
        return path

    return replace(
        endpoint,
        unix_socket=whole(endpoint.unix_socket),
        certificate=whole(endpoint.certificate),
        certificate_key=whole(endpoint.certificate_key),
    )


def can_see_sockets(pid: int) -> bool:
    """Whether we may read the process's descriptors, which takes the same right as its root."""
    return os.access(f"/proc/{pid}/root", os.R_OK)


def _is_vllm(command: Command) -> bool:
    """Whether it is a vLLM server, and not `ray serve`, an exporter or `vllm bench serve`."""
    if not command.editable:
        return False
    *_, program, last = "", *command.words[: command.start]
    return last != "serve" or "vllm" in Path(program).name


def _read(pid: int, grammar: CommandLineGrammar) -> VllmProcess | None:
    try:
        process = psutil.Process(pid)
        launch = Launch(tuple(process.cmdline()))
    except psutil.Error:
        return None
    if not _is_vllm(Command(launch, grammar)):
        return None
    with suppress(psutil.Error, OSError):  # another user's
        launch = replace(launch, env=process.environ())
    with suppress(UsageError):  # vLLM will report it
        config = read_config(Command(launch, grammar), partial(procfs.path_of, pid))
        launch = replace(launch, config=config)
    command = Command(launch, grammar)
    return VllmProcess(pid, command, endpoint_of(command))
