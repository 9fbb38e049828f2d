"""Read a launch's flags the way that vLLM's own parser does, and change them.

A change leaves every other word as it was typed.
"""

import json
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import PurePath
from string import Template
from typing import Any

from vllm_supervisor.model.launch import SHM_SIZE, Change, Launch, Version
from vllm_supervisor.policy.grammar import Alias, CommandLineGrammar, Meaning

_DEEPEST = 32  # levels of JSON, or dots in a key; far more would overflow the stack
_SHELLS = {"sh", "bash", "dash", "zsh", "ash"}
_OPTION = re.compile(r"-(?![\d.]|$)[^\s=]+(=|$)")  # not "-1", nor a value with a space in it
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)


@dataclass(frozen=True)
class Option:
    """One use of a flag."""

    name: str  # its long name, or the prefix of it that was typed
    spelling: str  # as typed, up to any dot; vLLM merges dotted keys of one spelling only
    key: tuple[str, ...]  # the dotted path into a JSON value
    values: tuple[str, ...]  # may run on into a positional argument
    attached: bool  # --flag=value
    index: int | None  # in argv; None if it comes from the --config file


class Command:
    """A launch, parsed into vLLM's flags.

    `start` is the index in `words` of vLLM's first argument. `editable` is False when the flags are
    inside a script or the text of `sh -c`, where they cannot be changed.
    """

    def __init__(
        self, launch: Launch, grammar: CommandLineGrammar, version: Version | None = None
    ) -> None:
        self.launch, self.grammar, self.version = launch, grammar, version
        self._aliases = {name: _meaning(alias, version) for name, alias in grammar.aliases.items()}
        self._script_at = _shell_text_index(launch.argv)
        self.in_shell_text = self._script_at is not None
        self.words = launch.argv
        if self._script_at is not None:
            script = _split_shell_text(launch.argv[self._script_at])
            self.words = tuple(Template(word).safe_substitute(launch.env) for word in script)
        start = _first_vllm_argument(self.words)
        self.editable = start is not None and not self.in_shell_text
        self.start = 1 if start is None else start
        self.options = [
            *self._parse(self._config_words(), first=0, in_argv=False),
            *self._parse(self.words, self.start, in_argv=True),
        ]

    @property
    def passed_on(self) -> "Command | None":
        """The words after `sh -c TEXT`, which the text may or may not give to vLLM."""
        if self._script_at is None or not (rest := self.launch.argv[self._script_at + 1 :]):
            return None
        return Command(Launch(("vllm", "serve", *rest)), self.grammar, self.version)

    @property
    def assignments(self) -> dict[str, str]:
        """The variables that are set as in `env NAME=VALUE vllm serve`."""
        found = map(_ASSIGNMENT.fullmatch, self.words[: self.start])
        return {match[1]: match[2] for match in found if match}

    @property
    def env(self) -> Mapping[str, str]:
        return {**self.launch.env, **self.assignments}

    @property
    def config_file(self) -> str | None:
        """The file in `--config FILE`. vLLM silently ignores `--config=FILE`, and so does this."""
        files = [o.values[0] for o in self.uses("--config") if o.values and not o.attached]
        return files[0] if files else None

    @property
    def model_comes_first(self) -> bool:
        return bool(self.words[self.start :]) and not self.words[self.start].startswith("-")

    @property
    def model(self) -> str:
        return self.words[self.start] if self.model_comes_first else self.value("--model") or ""

    @property
    def flags(self) -> tuple[str, ...]:
        return tuple(option.name for option in self.options)

    def uses(self, flag: str) -> list[Option]:
        return [option for option in self.options if self._means(option.name, flag)]

    def switch_uses(self, flag: str) -> list[tuple[Option, bool]]:
        """Return each use of a switch in any of its forms, and whether that use turns it on."""
        name = flag.removeprefix("--")
        forms = {flag: True, f"--no-{name}": False}
        for one, other in (("enable-", "disable-"), ("disable-", "enable-")):
            if name.startswith(one):
                opposite = other + name.removeprefix(one)
                forms |= {f"--{opposite}": False, f"--no-{opposite}": True}
        return [
            (option, on)
            for option in self.options
            for form, on in forms.items()
            if self._means(option.name, form)
        ]

    def switch(self, flag: str) -> bool | None:
        uses = self.switch_uses(flag)
        return uses[-1][1] if uses else None

    def value(self, flag: str) -> str | None:
        values = [option.values[0] for option in self.uses(flag) if option.values]
        if not values or (self.in_shell_text and "$" in values[-1]):  # only the shell knows
            return None
        return values[-1]

    def number(self, flag: str) -> int | None:
        with suppress(ValueError):
            if abs(number := int(self.value(flag) or "")) < 2**63:
                return number
        return None

    def dotted_spelling(self, flag: str) -> str | None:
        """Return the spelling whose dotted keys vLLM uses in place of the flag's other values."""
        spellings = list(dict.fromkeys(o.spelling for o in self.uses(flag) if o.key))
        return spellings[-1] if spellings else None

    def json(self, flag: str) -> dict[str, Any]:
        """Return the value of a JSON flag, as vLLM will see it."""
        if spelling := self.dotted_spelling(flag):
            merged: dict[str, Any] = {}
            for option in self.uses(flag):
                if option.key and option.values and option.spelling == spelling:
                    put(merged, option.key, json_or_text(option.values[0]))
            return merged
        value = json_or_text(self.value(flag) or "{}")
        if isinstance(value, dict):
            return value
        keys = [a.bare_key for a in self._aliases.values() if a.flag == flag and a.bare_key]
        return {keys[0]: value} if keys else {}

    def has(self, setting: str, value: str) -> bool:
        """Whether `--flag` or `--flag.key` is already set to `value`."""
        if "." in setting:
            found = self.setting(setting)
            return found is not None and found.lower() == str(json_or_text(value)).lower()
        if (on := as_switch(value)) is not None:
            return self.switch(setting) is on
        return self.value(setting) == value

    def setting(self, name: str) -> str | None:
        """Return the value of a `--flag`, a `--flag.key` or a variable."""
        if not name.startswith("--"):
            return self.env.get(name)
        flag, *key = name.split(".")
        found: object = self.json(flag) if key else self.value(flag)
        for part in key:
            found = found.get(part) if isinstance(found, dict) else None
        return None if found is None else str(found)

    def _means(self, name: str, flag: str) -> bool:
        shortened = flag.startswith(name) and name not in self.grammar.whole_names
        return name == flag or (shortened and name.startswith("--") and len(name) > 2)

    def _parse(self, words: Sequence[str], first: int, in_argv: bool) -> Iterator[Option]:
        starts = [index for index in range(first, len(words)) if is_option(words[index])]
        for index, end in zip(starts, [*starts[1:], len(words)], strict=False):
            typed, attached, value = self._spell_out(words[index]).partition("=")
            spelling, *key = typed.split(".", _DEEPEST)
            spelling = spelling.replace("_", "-")
            alias = self._aliases.get(spelling)
            yield Option(
                name=alias.flag if alias else spelling,
                spelling=spelling,
                key=tuple(key),
                values=(value,) if attached else tuple(words[index + 1 : end]),
                attached=bool(attached),
                index=index if in_argv else None,
            )

    def _spell_out(self, word: str) -> str:
        """Expand a short option: `-O3` stands for `-O.level=3`, and `-n2` for `-n=2`."""
        alias = self._aliases.get(word[:2])
        if not alias or not (bare := re.fullmatch(r"-[A-Za-z]=?(\d+)", word)):
            return word
        key = f".{alias.bare_key}" if alias.bare_key else ""
        return f"{word[:2]}{key}={bare[1]}"

    def _config_words(self) -> list[str]:
        words: list[str] = []
        for name, value in self.launch.config.items():
            if value is True:
                words.append(f"--{name}")
            elif value is False:
                if within(self.version, self.grammar.config_false_since, None):
                    words.append(f"--no-{name}")
            elif isinstance(value, list):
                words += [f"--{name}", *map(str, value)]
            else:
                text = json.dumps(value, default=str) if isinstance(value, dict) else value
                words.append(f"--{name}={text}")
        return words


def parse_version(text: str | None) -> Version | None:
    """Return None if unknown. That includes 0.1.devN, which is any build without git tags."""
    match = re.match(r"v?(\d{1,6})\.(\d{1,6})(?:\.(\d{1,6}))?", text or "")
    version = tuple(int(part or 0) for part in match.groups()) if match else ()
    return version if version >= (0, 2) else None


def within(version: Version | None, since: Version | None, before: Version | None) -> bool:
    """Return whether `since <= version < before`. An unknown version counts as a recent one."""
    if version is None:
        return before is None
    return (since is None or version >= since) and (before is None or version < before)


def is_option(word: str) -> bool:
    return bool(_OPTION.match(word))


def as_switch(value: str) -> bool | None:
    return {"true": True, "false": False}.get(value.lower())


def json_or_text(text: str) -> Any:
    """Parse text as JSON. Return it unchanged if it is not JSON, or is nested too deeply."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return text
    level = [value]
    for _ in range(_DEEPEST):
        lists = (each for each in level if isinstance(each, list))
        maps = (each.values() for each in level if isinstance(each, dict))
        if not (level := list(chain(*lists, *maps))):
            return value
    return text


def put(tree: dict[str, Any], key: Sequence[str], value: object) -> None:
    """Set a value in nested dictionaries, creating the levels that are missing."""
    for part in key[:-1]:
        if not isinstance(tree.get(part), dict):
            tree[part] = {}
        tree = tree[part]
    tree[key[-1]] = value


def _meaning(alias: Alias, version: Version | None) -> Meaning:
    former = alias.formerly
    return former if former and within(version, None, former.before) else alias


def _shell_text_index(argv: Sequence[str]) -> int | None:
    """Return the index of TEXT in `sh -c TEXT`. Its words can be read, but not safely rewritten."""
    wrapper = argv[: _first_vllm_argument(argv)]
    shell = next((i for i, word in enumerate(wrapper) if PurePath(word).name in _SHELLS), len(argv))
    for index in range(shell + 1, len(argv) - 1):
        if re.fullmatch(r"-[a-z]*c", argv[index]):
            return index + 1
        if not argv[index].startswith("-") and argv[index - 1] != "-o":
            break
    return None


def _split_shell_text(text: str) -> list[str]:
    with suppress(ValueError):
        return shlex.split(text.replace("\\\n", " "))
    return []


def _first_vllm_argument(words: Sequence[str]) -> int | None:
    """Return the index of vLLM's first argument, after a wrapper such as `uv run` or `numactl`."""
    last = max((i for i, word in enumerate(words) if not _ASSIGNMENT.fullmatch(word)), default=0)
    for index, word in enumerate(words):
        if re.search(r"(^vllm\.entrypoints\..*api_server|api_server\.py)$", word):
            return index + 1
        if word == "serve" and (index < last or "vllm" in PurePath(words[index - 1]).name):
            return index + 1  # but not that of `make serve`
    return None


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
