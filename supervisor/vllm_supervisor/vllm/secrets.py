"""Keep API keys and tokens out of everything that the supervisor writes itself."""

import hashlib
import json
import re
import shlex
from collections.abc import Iterator

from vllm_supervisor.policy.values import Pattern
from vllm_supervisor.vllm.command import Command, json_or_text
from vllm_supervisor.vllm.settings import api_key_of

MASK = "***"
_SHORTEST_GUESS = 6  # USE_TOKEN=1 does not make every "1" a secret
_BY_SHAPE = re.compile(
    r"\bhf_[A-Za-z0-9]{20,}|(?<=[Bb]earer )[\w.~+/=-]+|(?<=://)[^/\s@]{1,512}(?=@)"
)
_NAME = re.compile(r"""(?<![\w.-])([\w.-]{1,80})\\?["']?(?:[=:] ?| (?=\S))""")
_VALUE = re.compile(r"""\[[^\]]*\]?|"[^"]*"?|'[^']*'?|[^\s,;&)}]+""")
_WORDS = re.compile(r"[\w*][^\s,;&)}]*(?: \w[^\s,;&)}]*)*")
_NO_VALUE = {"None", "null", "True", "False", "true", "false"}


class Redactor:
    """Masks the launch's own secrets wherever they stand, and others by their name or shape."""

    def __init__(self, command: Command) -> None:
        self._secret_names = command.grammar.secret_names
        found = (
            value for each in (command, command.passed_on) if each for value in _secrets_of(each)
        )
        values = {value for value in found if value and value not in _NO_VALUE}
        spellings = {form for value in values for form in _spellings(value)}
        patterns = [
            re.escape(text) if len(text) >= _SHORTEST_GUESS else rf"(?<!\w){re.escape(text)}(?!\w)"
            for text in sorted(spellings, key=len, reverse=True)
        ]
        self._known = re.compile("|".join([*patterns, _BY_SHAPE.pattern]))

    def known(self, text: str) -> str:
        """Without regard to names, which is quick enough for every line of a log."""
        return self._known.sub(MASK, text)

    def __call__(self, text: str) -> str:
        text = self.known(text)
        for name in reversed(list(_NAME.finditer(text))):
            in_prose = name[0] == f"{name[1]} " and not name[1].startswith("--")
            is_switch = text.startswith("--", name.end())
            if in_prose or is_switch or not self._secret_names.matches(name[1]):
                continue
            several = name[0].replace("_", "-") == "--api-key "
            value = (several and _WORDS.match(text, name.end())) or _VALUE.match(text, name.end())
            if value and value[0] not in _NO_VALUE:
                text = text[: value.start()] + MASK + text[value.end() :]
        return text


def launch_id(command: Command) -> str:
    """A digest that changes when the user changes the launch, but not when a key is rotated."""
    redact, grammar = Redactor(command), command.grammar
    variables = [
        f"{name}={value}"
        for name, value in sorted(command.env.items())
        if grammar.launch_variables.matches(name) and not grammar.secret_names.matches(name)
    ]
    config = [f"{name}={value}" for name, value in command.launch.config.items()]
    container = [f"{name}={value}" for name, value in command.launch.container.items()]
    words = [redact(word) for word in (*command.launch.argv, *config, *variables, *container)]
    return hashlib.sha256(json.dumps(words).encode()).hexdigest()[:16]


def _spellings(secret: str) -> Iterator[str]:
    """As it is, and within the quotes of Python, JSON and a shell."""
    yield from (secret, repr(secret)[1:-1], json.dumps(secret)[1:-1])
    if "'" in secret:
        yield from (shlex.quote(secret)[1:-1], secret.replace("'", r"'\''"))


def _secrets_of(command: Command) -> Iterator[str | None]:
    names = command.grammar.secret_names
    yield api_key_of(command)
    for option in (*command.uses("--api-key"), *command.uses("--hf-token")):
        yield from option.values
    for option in command.options:
        for value in option.values:
            yield from _under_secret_names({".".join((option.name, *option.key)): value}, names)
    yield from _under_secret_names(dict(command.env), names)


def _under_secret_names(tree: dict[str, str], names: Pattern) -> Iterator[str]:
    pending: list[tuple[str, object]] = list(tree.items())
    while pending:
        name, value = pending.pop()
        if isinstance(value, str) and value.startswith(("{", "[")):
            value = json_or_text(value)
        if isinstance(value, dict):
            pending += value.items()
        elif isinstance(value, list):
            pending += ((name, each) for each in value)
        elif isinstance(value, str) and len(value) >= _SHORTEST_GUESS and names.matches(name):
            yield value
