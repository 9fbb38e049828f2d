"""The kinds of value in a policy file. Each is read from text, as the user typed it."""

import re
import shlex
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Generic, TypeVar

import re2
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, PlainValidator

from vllm_supervisor.model.launch import Version

T = TypeVar("T")

_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_BYTES = {"B": 1, "kB": 10**3, "MB": 10**6, "GB": 10**9, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}
_NUMBER = r"(\d{1,12}(?:\.\d+)?|\.\d+)"
_SPAN = rf"{_NUMBER} *(ms|min|s|m|h|d) *"
_SHELL_SYNTAX = re.compile(r"#|\d?>|(?:<|[|&]{1,2}|;)$")


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


def _options() -> Any:
    options = re2.Options()
    options.log_errors = False
    return options


def _encode(text: str) -> bytes:
    return text.encode(errors="replace")  # command lines and JSON can hold lone surrogates


class Pattern:
    """A regular expression. RE2 matches in linear time, so no log line can stall the daemon."""

    def __init__(self, source: str) -> None:
        self.source = source
        try:
            self._compiled = re2.compile(_encode(source), _options())
        except re2.error as error:
            reason = error.args[0].decode(errors="replace")
            raise ValueError(f"not a pattern in RE2 syntax: {reason}") from None
        self.groups = {name.decode(): index for name, index in self._compiled.groupindex.items()}

    def search(self, text: str) -> dict[str, str] | None:
        """The named groups of the first match, or None."""
        match = self._compiled.search(_encode(text))
        if match is None:
            return None
        groups = ((name, match.group(index)) for name, index in self.groups.items())
        return {name: value.decode(errors="replace") for name, value in groups if value is not None}

    def matches(self, text: str) -> bool:
        return self.search(text) is not None

    def before(self, text: str) -> str | None:
        """What precedes the first match, or None."""
        encoded = _encode(text)
        match = self._compiled.search(encoded)
        return None if match is None else encoded[: match.start()].decode(errors="replace")


class PatternSet(Generic[T]):
    """Many labelled patterns, searched in one pass."""

    def __init__(self, entries: Iterable[tuple[T, Pattern]]) -> None:
        self._entries = list(entries)
        self._set = re2.Set.SearchSet(_options())
        for _, pattern in self._entries:
            self._set.Add(_encode(pattern.source))
        try:
            self._set.Compile()
        except re2.error:
            raise ValueError("the patterns together are too large; use smaller repeats") from None

    def search(self, text: str) -> list[tuple[T, dict[str, str]]]:
        """The label and named groups of each pattern that matches, in the order given."""
        hits = self._set.Match(_encode(text))
        if not hits:
            return []
        entries = (self._entries[index] for index in sorted(hits))
        return [
            (label, (pattern.search(text) or {}) if pattern.groups else {})
            for label, pattern in entries
        ]


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError("expected a single value, not a list or a map (quote it?)")
    return value


def parse_duration(value: object) -> float:
    text = _text(value).strip()
    if not re.fullmatch(f"(?:{_SPAN})+", text):
        raise ValueError(f"{text!r} is not a duration; write it like 90s, 1.5m or 1h30m")
    return sum(float(number) * _SECONDS[unit] for number, unit in re.findall(_SPAN, text))


def _rate(value: object) -> float:
    match = re.fullmatch(rf"{_NUMBER} *({'|'.join(_BYTES)})/s", _text(value).strip())
    if not match:
        raise ValueError(f"{value!r} is not a rate; write it like 256KiB/s or 1MiB/s")
    return float(match[1]) * _BYTES[match[2]]


def _size(value: object) -> float:
    match = re.fullmatch(rf"{_NUMBER} *({'|'.join(_BYTES)})", _text(value).strip())
    if not match:
        raise ValueError(f"{value!r} is not a size; write it like 256MiB or 1GB")
    return float(match[1]) * _BYTES[match[2]]


def _version(value: object) -> Version:
    if not re.fullmatch(r"\d{1,6}(\.\d{1,6}){1,2}", _text(value)):
        raise ValueError(f"{value!r} is not a version; write it like 0.14 or 0.10.2")
    return tuple(int(part) for part in _text(value).split("."))


def _pattern(value: object) -> Pattern:
    pattern = Pattern(_text(value))
    if pattern.matches(""):
        raise ValueError("this pattern matches an empty line, and so nearly anything")
    return pattern


def _words(command: object) -> object:
    """Text is split as a shell would split it. YAML may have joined its continued lines."""
    if not isinstance(command, str):
        return command
    words = shlex.split(re.sub(r"(?<=\s)\\\s|\\\n", " ", command))
    if needs_shell := next(filter(None, map(_SHELL_SYNTAX.match, words)), None):
        raise ValueError(
            f"no shell runs this, so {needs_shell[0]} would be an argument; use a list"
        )
    return words


def _above_zero(value: float) -> float:
    if value <= 0:
        raise ValueError("must be more than zero")
    return value


def shaped(pattern: str, description: str) -> AfterValidator:
    def check(value: str) -> str:
        if not re.fullmatch(pattern, value):
            raise ValueError(f"{value!r} is not {description}")
        return value

    return AfterValidator(check)


def one_or_more(value: object) -> Sequence[object]:
    return value if isinstance(value, list) else [value]


Duration = Annotated[float, PlainValidator(parse_duration)]
Interval = Annotated[Duration, AfterValidator(_above_zero)]
Rate = Annotated[float, PlainValidator(_rate), AfterValidator(_above_zero)]
Size = Annotated[float, PlainValidator(_size), AfterValidator(_above_zero)]
Count = Annotated[int, Field(ge=1)]
VllmVersion = Annotated[Version, PlainValidator(_version)]
Regex = Annotated[Pattern, PlainValidator(_pattern)]
Id = Annotated[str, shaped(r"[A-Za-z0-9][\w.-]{0,63}", "an id: use letters, digits, - and _")]
Ids = Annotated[tuple[Id, ...], BeforeValidator(one_or_more)]
Flag = Annotated[str, shaped(r"--[a-z][\w.-]*", "a long flag, such as --enforce-eager")]
Variable = Annotated[str, shaped(r"[A-Za-z_]\w*", "the name of an environment variable")]
Setting = Annotated[str, shaped(r"--[a-z][\w.-]*|[A-Za-z_]\w*", "a long flag or a variable")]
Argument = Annotated[str, shaped(r"[^\x00]*", "free of NUL characters")]
Words = Annotated[tuple[Argument, ...], BeforeValidator(_words)]
UrlPath = Annotated[str, shaped(r"/[!-~]*", "a path that starts with /")]
