"""vLLM's --config file."""

from collections.abc import Mapping

import yaml

from vllm_supervisor.model.errors import UsageError
from vllm_supervisor.vllm.command import Command


def parse_config(command: Command, content: bytes) -> Mapping[str, object]:
    """As vLLM reads it, so with YAML's usual types."""
    try:
        config = yaml.safe_load(content)
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)  # not the message, which may quote a key
        return unreadable(command, f"not YAML at line {mark.line + 1}" if mark else "not YAML")
    if not isinstance(config, dict):
        return unreadable(command, "expected keys and values")
    return {str(key): value for key, value in config.items()}


def unreadable(command: Command, problem: str | None) -> Mapping[str, object]:
    if command.editable:
        raise UsageError(f"cannot read vLLM's --config file {command.config_file}: {problem}")
    return {}  # a script's own flag, or relative to a directory that the script moves to
