"""Mask API keys and tokens in what the supervisor writes, and show launches as shell commands."""

import json
import re
import shlex
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple
from urllib.parse import unquote

from vllm_supervisor.model.digest import digest
from vllm_supervisor.model.launch import IMAGE, MASK, SHM_SIZE, Change, Launch
from vllm_supervisor.policy.schema import Policy
from vllm_supervisor.policy.values import Pattern, PatternSet
from vllm_supervisor.vllm.command import Command, Option, as_switch, is_option, json_or_text
from vllm_supervisor.vllm.settings import api_key_of

_SHORTEST_GUESS = 6  # USE_TOKEN=1 does not make every "1" a secret
_UNITS = {"g": 2**30, "m": 2**20, "b": 1}
_NO_VALUE = {"None", "null", "True", "False", "true", "false"}

# A password may hold "@" and "/", so it runs to the URL's last "@". But a path may hold one too.
_HOST_AND_PORT = r"\[|(?:localhost|[\w-]++(?:\.[\w-]++)++):\d{2,5}/"
_BEFORE_USER = rf"(?<=://)(?!{_HOST_AND_PORT})(?=[^/\s]*[:@])"
_USER_IN_VALUE = re.compile(rf"{_BEFORE_USER}(?:(?!://).)+(?=@)", re.DOTALL)
_USER_IN_TEXT = re.compile(rf"""{_BEFORE_USER}(?:(?!://|["'][,}}\])])\S)+(?=@)""")
_URL = re.compile(r"[\w+.=:-]+://")
_TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{20,}|(?<=[Bb]earer )[\w.~+/=-]+")

_NAME = re.compile(r"""(?<![\w.-])([\w.-]{1,80})(?:\\*["'])?(?: ?[=:]\s{0,8}| (?=\S))""")
_QUOTED = r"""\\"(?:(?!\\").)*+(?:\\")?|"(?:\\.|[^"\\])*+"?|'(?:\\.|[^'\\])*+'?"""
_VALUE = re.compile(rf"{_QUOTED}|(?:(?:Basic|Bearer|Token) )?[^\s,;&)}}]+")
_BRACKET = re.compile(rf"{_QUOTED}|[][(){{}}]")
_WORDS = re.compile(r"[\w*][^\s,;&)}]*(?: \w[^\s,;&)}]*)*")
_CUTS_A_VALUE_SHORT = re.compile(r"\w[\s,;&)}]")

_NAMES_IN_PROSE = ("key", "keys", "token", "password", "secret")
_ALSO_IN_SENTENCES = re.compile(r"(?:pass|auth|token|signature): ", re.IGNORECASE)
# Words of log headers and tracebacks, which are ordinary although no policy pattern has them.
_IN_ANY_LOG = "DEBUG INFO WARNING ERROR CRITICAL VLLM APIServer pid ip https python site-packages"
_ORDINARY_SHAPE = re.compile(r"\d{1,5}|(?:[A-Z][a-z]+)+(?:Error|Exception)")


class _Secret(NamedTuple):
    name: str
    value: str


class Redactor:
    """Masks the launch's own secrets wherever they stand, and others by their name or shape.

    A secret that is an ordinary word, such as `memory`, is masked only after its name. Anywhere
    else the gap would give it away, and would change what a recorded line means. The `policy`
    shows which words are ordinary in a log.
    """

    def __init__(
        self, command: Command, policy: Policy | None = None, script: Command | None = None
    ) -> None:
        """`script` is the wrapper that started `command`, which may have secrets of its own."""
        self._secret_names = command.grammar.secret_names
        self._vocabulary = _vocabulary(policy) if policy else _IN_ANY_LOG.lower()
        commands = (command, command.passed_on, script, script and script.passed_on)
        found = [secret for each in commands if each for secret in _secrets_of(each)]
        found = [secret for secret in found if secret.value and secret.value not in _NO_VALUE]
        self._values = {secret.value for secret in found}
        public = _public_words(command)
        ordinary = {v for v in self._values if v in public or self._is_ordinary(v)}
        self._unusual = re.compile(_any_of(self._values - ordinary))
        self._ordinary = re.compile(_any_of(ordinary))
        self._after_name = _after_name(found, ordinary) if ordinary else None

    def known(self, text: str) -> str:
        """Mask known secrets and shapes, but not by name. This is quick enough for every line."""
        text = _TOKEN.sub(MASK, self._unusual.sub(MASK, text))
        if "://" in text:
            text = _USER_IN_TEXT.sub(MASK, text)
        if self._after_name:
            text = self._after_name.sub(lambda m: m[1] + self._ordinary.sub(MASK, m[2]), text)
        return text

    def __call__(self, text: str) -> str:
        text, parts, done = self.known(text), [], 0
        for name in _NAME.finditer(text):
            if name.start() >= done and (end := self._end_of_secret(text, name)):
                parts += [text[done : name.end()], MASK]
                done = end
        return "".join([*parts, text[done:]])

    def words(self, argv: Sequence[str]) -> list[str]:
        """Mask a command, in which a flag and its value may be separate words."""
        masked, flag, previous = [], "", ""
        for word in argv:
            named = previous.startswith("--") and "=" not in previous
            named = named and self._secret_names.matches(previous) and not word.startswith("--")
            own = word in self._values and self.known(f"{flag} {word}").endswith(MASK)
            masked.append(MASK if named or own else self(word))
            flag, previous = word if is_option(word) else flag, word
        return masked

    def _end_of_secret(self, text: str, name: re.Match[str]) -> int | None:
        start = name.end()
        in_prose = name[0] == f"{name[1]} " and not name[1].startswith("--")
        if in_prose or text.startswith("--", start) or not self._secret_names.matches(name[1]):
            return None
        if text.startswith(("[", "(", "{"), start):
            return _end_of_brackets(text, start)
        several = name[0].replace("_", "-") == "--api-key "
        value = (several and _WORDS.match(text, start)) or _VALUE.match(text, start)
        if not value or value[0] in _NO_VALUE or value[0] == f"'{MASK}'":  # keep a shell's quotes
            return None
        # A name such as "pass" may be prose, as in "in the forward pass: CUDA out of memory".
        in_sentence = _ALSO_IN_SENTENCES.fullmatch(name[0])
        goes_on = in_sentence and text.startswith(" ", value.end())
        word = value[0].rstrip(":").rpartition(".")[2]
        return None if goes_on and self._is_ordinary(word) else value.end()

    def _is_ordinary(self, text: str) -> bool:
        if _ORDINARY_SHAPE.fullmatch(text):
            return True
        text = text.lower()
        return text in self._vocabulary and bool(re.search(_pattern(text), self._vocabulary))


def general_redactor(policy: Policy) -> Redactor:
    """Return a redactor that knows no launch, and so goes by names and shapes alone."""
    return Redactor(Command(Launch(("vllm",)), policy.command_line), policy)


def without_secrets(
    command: Command, variables: Collection[str] = (), policy: Policy | None = None
) -> Launch:
    """Return the launch with secrets masked, keeping only vLLM's variables and `variables`."""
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
    """Return a launch as a shell command. The caller must have masked its secrets."""
    assignments = [f"{name}={shlex.quote(value)}" for name, value in launch.env.items()]
    words = " ".join([*assignments, shlex.join(launch.argv)]).strip()
    return f"{words}  # {_container_words(launch.container)}" if launch.container else words


def change_words(change: Change, policy: Policy) -> str:
    """Describe a change without its secrets: variables first, then flags, then what to remove."""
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


def launch_id(command: Command) -> str:
    """Return a digest that changes when the user changes the launch, but not when a key rotates."""
    redact = Redactor(command)
    settings = settings_of(command, command.grammar.secret_names)
    return digest([*redact.words(command.launch.argv), *map(redact, settings)])


def settings_of(command: Command, secret_names: Pattern) -> list[str]:
    """Return the config, variables and container settings that tell one launch from another."""
    variables = [
        (name, value)
        for name, value in sorted(command.env.items())
        if command.grammar.launch_variables.matches(name) and not secret_names.matches(name)
    ]
    pairs = (*command.launch.config.items(), *variables, *command.launch.container.items())
    return [f"{name}={value}" for name, value in pairs]


def patterns_of(secrets: Iterable[str]) -> list[str]:
    """Return patterns for the secrets, the longest first so that none is only partly masked."""
    spellings = {form for secret in secrets for form in _spellings(secret)}
    return [_pattern(text) for text in sorted(spellings, key=len, reverse=True)]


def _any_of(secrets: Iterable[str]) -> str:
    return "|".join(patterns_of(secrets)) or r"\A(?!)"


def _pattern(text: str) -> str:
    return re.escape(text) if len(text) >= _SHORTEST_GUESS else rf"(?<!\w){re.escape(text)}(?!\w)"


def _spellings(secret: str) -> Iterator[str]:
    """Yield a secret as it is, and as Python, JSON and a shell would quote it."""
    yield from (secret, repr(secret)[1:-1], json.dumps(secret)[1:-1])
    if "'" in secret:
        yield from (shlex.quote(secret)[1:-1], secret.replace("'", r"'\''"))


def _after_name(secrets: Iterable[_Secret], ordinary: Iterable[str]) -> re.Pattern[str]:
    """Return a pattern for a name and the secrets that follow it. `--api-key` takes several."""
    names = {part for s in secrets for part in re.findall(r"[^\W_]+", s.name)[-1:]}
    name = "|".join(map(re.escape, sorted(names.union(_NAMES_IN_PROSE))))
    prefix = rf"""(?<![^\W_])(?i:{name})-?(?: is)?[\s=:'"\\\[]{{1,16}}+"""
    return re.compile(rf"""({prefix})((?:(?:{_any_of(ordinary)}|\*\*\*)[\s,'"\\]*+)++)""")


def _end_of_brackets(text: str, start: int) -> int:
    depth = 0
    for token in _BRACKET.finditer(text, start):
        depth += (token[0] in ("[", "(", "{")) - (token[0] in ("]", ")", "}"))
        if not depth:
            return token.end()
    return len(text)


def _vocabulary(policy: Policy) -> str:
    processes = policy.processes
    sets = policy.line_meanings, policy.frames.meanings, processes.named, processes.compiling
    return _words_in(*sets)


@lru_cache(4)
def _words_in(*sets: PatternSet[Any]) -> str:
    sources = "\n".join(source for patterns in sets for source in patterns.sources)
    plain = re.sub(r"\\[A-Za-z]", " ", sources).replace("\\", "")
    return f"{plain}\n{_IN_ANY_LOG}".lower()


def _public_words(command: Command) -> set[str]:
    """Return the words that the launch shows anyway: its program, model, flags and plain values."""
    flags = [part for option in command.options for part in (option.spelling, *option.key)]
    program, values = list(command.words[:1]), []
    if command.editable:  # or else we cannot tell what the words are for
        program += [*command.words[: command.start][-2:], command.model]
        secret = [*command.uses("--api-key"), *command.uses("--hf-token")]
        names = command.grammar.secret_names
        others = (o for o in command.options if o not in secret and not names.matches(_setting(o)))
        values = [value for option in others for value in option.values]
    paths = [word for word in program if re.fullmatch(r"[\w./-]+", word)]
    words = [*re.findall(r"[^\W_]+", " ".join([*paths, *flags])), *values]
    return {word for word in words if re.fullmatch(r"[A-Za-z]{1,12}\d{0,2}", word)}


def _setting(option: Option) -> str:
    return ".".join((option.name, *option.key))


def _secrets_of(command: Command) -> Iterator[_Secret]:
    yield _Secret("key", api_key_of(command) or "")
    for option in (*command.uses("--api-key"), *command.uses("--hf-token")):
        yield from (_Secret(option.spelling, value) for value in option.values)
    named = [(_setting(option), value) for option in command.options for value in option.values]
    wrapper = pairwise(("", *command.words[: command.start]))
    named += [(flag if flag.startswith("--") else "", word) for flag, word in wrapper]
    named += [pair for pair in command.env.items() if pair[0] != "PWD"]  # the working directory
    for name, value, is_secret in _leaves(named, command):
        if is_secret and (len(value) >= _SHORTEST_GUESS or _CUTS_A_VALUE_SHORT.search(value)):
            yield _Secret(name, value)
        # A password may hold a space or a quote, so only a value that is one URL shows its end.
        for user in (_USER_IN_VALUE if _URL.match(value) else _USER_IN_TEXT).findall(value):
            password = user.partition(":")[2]
            if len(password) >= _SHORTEST_GUESS or _CUTS_A_VALUE_SHORT.search(password):
                yield from (_Secret("password", form) for form in (password, unquote(password)))


def _leaves(pairs: Iterable[tuple[str, str]], command: Command) -> Iterator[tuple[str, str, bool]]:
    """Yield each name and text, also within JSON, and whether it lies under a secret's name."""
    pending: list[tuple[str, object, bool]] = [(name, value, False) for name, value in pairs]
    while pending:
        name, value, is_secret = pending.pop()
        is_secret = is_secret or command.grammar.secret_names.matches(name)
        if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
            value = json_or_text(value)
        if isinstance(value, dict):
            pending += ((key, each, is_secret) for key, each in value.items())
        elif isinstance(value, list):
            pending += ((name, each, is_secret) for each in value)
        elif isinstance(value, str):
            yield name, value, is_secret


def _container_words(settings: Mapping[str, str]) -> str:
    """Describe a container's settings as `docker run` takes them."""
    words = []
    for name, value in settings.items():
        if name == IMAGE:
            words.append(f"image {value.removeprefix('sha256:')[:12]}")
        elif name == SHM_SIZE:
            unit, size = next(pair for pair in _UNITS.items() if int(value) % pair[1] == 0)
            words.append(f"--shm-size={int(value) // size}{unit}")
        else:
            words.append(f"--{name}={value}")
    return " ".join(words)
