"""A launch, or a change to one, as words that a person can paste into a shell."""

import shlex
from collections.abc import Collection, Mapping
from itertools import pairwise

from vllm_supervisor.model.launch import IMAGE, SHM_SIZE, Change, Launch
from vllm_supervisor.vllm.command import Command, as_switch
from vllm_supervisor.vllm.secrets import MASK, Redactor


def without_secrets(command: Command, variables: Collection[str] = ()) -> Launch:
    """With only the variables that bear on vLLM, and those named."""
    redact, grammar = Redactor(command), command.grammar

    def safe(name: str, value: object) -> object:
        if grammar.secret_names.matches(name):
            return MASK
        if isinstance(value, dict):
            return {str(key): safe(str(key), each) for key, each in value.items()}
        if isinstance(value, list):
            return [safe(name, each) for each in value]
        return value if isinstance(value, bool | int | float | None) else redact(str(value))

    def takes_a_secret(word: str) -> bool:
        return word.startswith("--") and "=" not in word and grammar.secret_names.matches(word)

    env = {
        name: str(safe(name, value))
        for name, value in sorted(command.launch.env.items())
        if grammar.launch_variables.matches(name) or name in variables
    }
    config = {name: safe(name, value) for name, value in command.launch.config.items()}
    words = [  # a wrapper's flags among them
        MASK if takes_a_secret(flag) and not word.startswith("--") else redact(word)
        for flag, word in pairwise(("", *command.launch.argv))
    ]
    return Launch(tuple(words), env, config, command.launch.container)


def shell_words(launch: Launch) -> str:
    assignments = [f"{name}={shlex.quote(value)}" for name, value in launch.env.items()]
    words = " ".join([*assignments, shlex.join(launch.argv)]).strip()
    return f"{words}  # {_container_words(launch.container)}" if launch.container else words


def change_words(change: Change) -> str:
    """Variables first, then flags, then what to take away."""
    flags = []
    for flag, value in change.flags.items():
        on = None if "." in flag else as_switch(value)
        flags += [flag, value] if on is None else [flag if on else f"--no-{flag[2:]}"]
    removed = ", ".join((*change.remove_env, *change.remove_flags))
    added = shell_words(Launch(tuple(flags), change.env))
    container = _container_words(change.container)
    return "; ".join(filter(None, [added, removed and f"remove {removed}", container]))


def _container_words(settings: Mapping[str, str]) -> str:
    """As `docker run` takes them."""
    words = []
    for name, value in settings.items():
        if name == IMAGE:
            words.append(f"image {value.removeprefix('sha256:')[:12]}")
        elif name == SHM_SIZE:
            units = [
                (int(value) >> bits, u)
                for bits, u in ((30, "g"), (20, "m"), (0, "b"))
                if int(value) % 2**bits == 0
            ]
            words.append("--shm-size={}{}".format(*units[0]))
        else:
            words.append(f"--{name}={value}")
    return " ".join(words)
