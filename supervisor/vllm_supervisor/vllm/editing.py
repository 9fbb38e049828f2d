"""Change a launch so that vLLM sees the new setting, and leave every other word as typed."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from vllm_supervisor.model.launch import SHM_SIZE, Change, Launch
from vllm_supervisor.vllm.command import (
    Command,
    Option,
    as_switch,
    is_option,
    json_or_text,
    put,
    within,
)


class CannotEdit(Exception):
    """The change would not reach vLLM. The message says why."""


def apply_change(command: Command, change: Change) -> Command:
    """Return the changed command, or raise `CannotEdit`. It is equal if nothing had to change."""

    def reread(launch: Launch) -> Command:
        return Command(launch, command.grammar, command.version)

    for flag in change.remove_flags:
        command = reread(_remove_flag(command, flag))
    for setting, value in _leaves(change.flags):
        if not command.has(setting, value):
            command = reread(_set_flag(command, setting, value))
    for name, text in {**change.env, **dict.fromkeys(change.remove_env)}.items():
        if command.env.get(name) != text:
            command = reread(_set_variable(command, name, text))
    for name, value in change.container.items():
        command = reread(_set_container(command.launch, name, value))
    return command


def _leaves(flags: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """Split JSON values into dotted keys, so that setting them keeps the user's other keys."""
    for setting, text in flags.items():
        value = json_or_text(text)
        if isinstance(value, dict) and value:
            yield from _leaves({f"{setting}.{key}": json.dumps(v) for key, v in value.items()})
        else:
            yield setting, text


def _set_flag(command: Command, setting: str, value: str) -> Launch:
    flag, *key = setting.split(".")
    if key:
        return _set_json_key(command, flag, key, value)
    if (on := as_switch(value)) is None:
        return _replace(command, command.uses(flag), [flag, value], arity=1)
    if not on and not within(command.version, command.grammar.negation_since, None):
        return _remove_flag(command, flag)
    words = [flag] if on else [f"--no-{flag[2:]}"]
    return _replace(command, [use for use, _ in command.switch_uses(flag)], words, arity=0)


def _set_json_key(command: Command, flag: str, key: list[str], value: str) -> Launch:
    if spelling := command.dotted_spelling(flag):
        same_key = [u for u in command.uses(flag) if u.spelling == spelling and list(u.key) == key]
        return _replace(command, same_key, [f"{'.'.join([spelling, *key])}={value}"], arity=1)
    merged = command.json(flag)
    put(merged, key, json_or_text(value))
    return _replace(command, command.uses(flag), [flag, json.dumps(merged)], arity=1)


def _remove_flag(command: Command, flag: str) -> Launch:
    uses = command.uses(flag)
    if any(use.index is None for use in uses):
        raise CannotEdit(f"{flag} is set in {command.config_file or 'the --config file'}")
    if not uses and (command.editable or command.in_shell_text):
        return command.launch
    # Unless the model is elsewhere, the word after a flag may be the model and not its value.
    model_is_elsewhere = command.model_comes_first or bool(command.model)
    switch = re.match(r"--(no|enable|disable|enforce|trust)-", flag)
    arity = len(command.words) if model_is_elsewhere else 0 if switch else 1
    return _replace(command, uses, [], arity)


def _replace(command: Command, uses: Sequence[Option], words: list[str], arity: int) -> Launch:
    """Put `words` where the last use stood, or at the end, and drop the other uses."""
    if not command.editable:
        raise CannotEdit("the flags are inside a script")
    argv = list(command.launch.argv)
    strays: list[str] = []
    for use in reversed(uses):
        if use.index is not None:
            end = use.index + (1 if use.attached else 1 + min(arity, len(use.values)))
            # The flag before would take what follows, which is the model, for a value of its own.
            while not words and end < len(argv) and not is_option(argv[end]):
                strays.append(argv.pop(end))
            argv[use.index : end], words = words, []
    flags = [index for index in range(command.start, len(argv)) if is_option(argv[index])]
    end = flags[-1] if flags and argv[flags[-1]] == "--" else len(argv)  # only the model follows it
    argv[end:end] = words
    first = command.start + command.model_comes_first
    argv[first:first] = strays
    return replace(command.launch, argv=tuple(argv))


def _set_variable(command: Command, name: str, value: str | None) -> Launch:
    argv, env = list(command.launch.argv), dict(command.launch.env)
    if name in command.assignments:
        if command.in_shell_text:
            raise CannotEdit(f"{name} is set inside a script")
        for index in reversed(range(command.start)):
            if argv[index].startswith(f"{name}="):
                argv[index : index + 1] = [] if value is None else [f"{name}={value}"]
    if value is None:
        env.pop(name, None)
    else:
        env[name] = value
    return replace(command.launch, argv=tuple(argv), env=env)


def _set_container(launch: Launch, name: str, value: str) -> Launch:
    """Change a container setting, unless it has no effect here or would shrink /dev/shm."""
    present = launch.container.get(name)
    if present is None or (name == SHM_SIZE and int(present) >= int(value)):
        return launch
    return replace(launch, container={**launch.container, name: value})
