"""vLLM's --config file."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path

import yaml

from vllm_supervisor.model.errors import UsageError
from vllm_supervisor.policy.bounds import MAX_BYTES, TOO_LARGE, BoundedLoader, Refused
from vllm_supervisor.policy.files import read_bounded
from vllm_supervisor.vllm.command import Command


def read_config(command: Command, locate: Callable[[str], Path] = Path) -> Mapping[str, object]:
    if command.config_file is None:
        return {}
    try:
        return parse_config(command, read_bounded(locate(command.config_file)))
    except OSError as error:
        return unreadable(command, error.strerror)


def parse_config(command: Command, content: bytes) -> Mapping[str, object]:
    """As vLLM reads it, so with YAML's usual types."""
    if len(content) > MAX_BYTES:
        return unreadable(command, TOO_LARGE)
    try:
        loaded = yaml.load(content, BoundedLoader)
        if not isinstance(loaded, dict):
            return unreadable(command, "expected keys and values")
        config = {str(key): value for key, value in loaded.items()}
        json.dumps(config, default=str)  # each value must be fit to become an argument
    except Refused as error:
        return unreadable(command, f"line {error.line}: {error.problem}")
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)  # not the message, which may quote a key
        return unreadable(command, f"not YAML at line {mark.line + 1}" if mark else "not YAML")
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError):  # PyYAML's own
        return unreadable(command, "a number, date or tagged value is impossible; put it in quotes")
    return config


def unreadable(command: Command, problem: str | None) -> Mapping[str, object]:
    if command.editable:
        raise UsageError(f"cannot read vLLM's --config file {command.config_file}: {problem}")
    return {}  # a script's own flag, or relative to a directory that the script moves to
