"""The user's launch, with the one file that belongs to it."""

import os
import re
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import yaml

from vllm_supervisor.model.errors import UsageError
from vllm_supervisor.model.launch import Launch
from vllm_supervisor.policy.schema import Policy
from vllm_supervisor.vllm.command import Command


def read_launch(argv: Sequence[str], env: Mapping[str, str], policy: Policy) -> Launch:
    if not argv:
        raise UsageError("no command to run; try: vllm-supervisor run -- vllm serve MODEL")
    if shutil.which(argv[0], path=env.get("PATH")) is None:
        raise UsageError(_not_a_command(argv[0]))
    launch = Launch(tuple(argv), dict(env))
    return replace(launch, config=read_vllm_config(Command(launch, policy.command_line)))


def _not_a_command(word: str) -> str:
    """What follows a space or an equals sign may be a secret."""
    if os.path.exists(word):  # noqa: PTH110 - never raises
        return f"{word}: not an executable file"
    if assignment := re.match(r"\w+=", word):
        return f"{assignment[0]}... is not a command; put `env` before it"
    if len(words := word.split()) > 1:
        return f"'{words[0]} ...' is one word; do not put quotes around the command"
    return f"{word}: command not found"


def read_vllm_config(command: Command) -> Mapping[str, object]:
    """As vLLM reads it, so with YAML's usual types."""
    file = command.config_file
    if file is None:
        return {}
    try:
        with Path(file).open("rb") as stream:
            config = yaml.safe_load(stream)
    except OSError as error:
        problem = error.strerror
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)  # not the message, which may quote a key
        problem = f"not YAML at line {mark.line + 1}" if mark else "not YAML"
    else:
        if isinstance(config, dict):
            return {str(key): value for key, value in config.items()}
        problem = "expected keys and values"
    if command.editable:
        raise UsageError(f"cannot read vLLM's --config file {file}: {problem}")
    return {}  # a script's own flag, or relative to a directory that the script moves to
