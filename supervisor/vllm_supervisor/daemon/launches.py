"""The user's launch, with the one file that belongs to it."""

import os
import re
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace

from vllm_supervisor.model.errors import UsageError
from vllm_supervisor.model.launch import Launch
from vllm_supervisor.policy.schema import Policy
from vllm_supervisor.vllm.command import Command
from vllm_supervisor.vllm.config_file import read_config

_FOR_US_ALONE = ("NOTIFY_SOCKET", "WATCHDOG_PID", "WATCHDOG_USEC")  # systemd's


def read_launch(argv: Sequence[str], env: Mapping[str, str], policy: Policy) -> Launch:
    if shutil.which(argv[0], path=env.get("PATH")) is None:
        raise UsageError(_not_a_command(argv[0]))
    launch = Launch(tuple(argv), without_systemd(env))
    return replace(launch, config=read_config(Command(launch, policy.command_line)))


def without_systemd(env: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in env.items() if name not in _FOR_US_ALONE}


def _not_a_command(word: str) -> str:
    """What follows a space or an equals sign may be a secret."""
    if os.path.exists(word):  # noqa: PTH110 - never raises
        return f"{word}: not an executable file"
    if assignment := re.match(r"\w+=", word):
        return f"{assignment[0]}... is not a command; put `env` before it"
    if len(words := word.split()) > 1:
        return f"'{words[0]} ...' is one word; do not put quotes around the command"
    return f"{word}: command not found"
