"""A launch, or a change to one, as words that a person can paste into a shell."""

import shlex
from collections.abc import Collection, Mapping

from vllm_supervisor.model.launch import IMAGE, MASK, SHM_SIZE, Change, Launch
from vllm_supervisor.policy.schema import Policy
from vllm_supervisor.vllm.command import Command, as_switch
from vllm_supervisor.vllm.secrets import Redactor


def without_secrets(
    command: Command, variables: Collection[str] = (), policy: Policy | None = None
) -> Launch:
    """With only the variables that bear on vLLM, and those named."""
    redact, grammar = Redactor(command, policy), command.grammar

    def safe(name: str, value: object) -> object:
        if grammar.secret_names.matches(name):
            return MASK
        if isinstance(value, dict):
            return {str(key): safe(str(key), each) for key, each in value.items()}
        if isinstance(value, list):
            return [safe(name, each) for each in value]
        return value if isinstance(value, bool | int | float | None) else redact(str(value))

    env = {
        name: str(safe(name, value))
        for name, value in sorted(command.launch.env.items())
        if grammar.launch_variables.matches(name) or name in variables
    }
    config = {name: safe(name, value) for name, value in command.launch.config.items()}
    words = redact.words(command.launch.argv)
    return Launch(tuple(words), env, config, command.launch.container)


def shell_words(launch: Launch) -> str:
    assignments = [f"{name}={shlex.quote(value)}" for name, value in launch.env.items()]
    words = " ".join([*assignments, shlex.join(launch.argv)]).strip()
    return f"{words}  # {_container_words(launch.container)}" if launch.container else words


def change_words(change: Change, policy: Policy) -> str:
    """Without secrets. Variables first, then flags, then what to take away."""
    flags = []
    for flag, value in change.flags.items():
        on = None if "." in flag else as_switch(value)
        flags += [flag, value] if on is None else [flag if on else f"--no-{flag[2:]}"]
    removed = ", ".join((*change.remove_env, *change.remove_flags))
    as_launch = Command(Launch(("vllm", "serve", *flags), change.env), policy.command_line)
    safe = without_secrets(as_launch, change.env, policy)
    added = shell_words(Launch(safe.argv[2:], {name: safe.env[name] for name in change.env}))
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
