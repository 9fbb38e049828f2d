"""The kinds of value in a policy file. Each is parsed from text, as the user typed it."""

import re
import shlex
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Annotated, Any, Generic, TypeVar

import re2
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, PlainValidator

from vllm_supervisor.model.launch import Version

_CONTINUED = re.compile(r"\\[ \t]*\n|(?<=\s)\\\s")  # YAML may have joined the lines already
_QUOTED = re.compile(r"""'[^']*'|"(?:\\.|[^"\\])*"|\\.""", re.DOTALL)
_SHELL_SYNTAX = re.compile(r"(?<!\S)(?:#|\d?>|(?:<|[|&]{1,2})(?!\S))|;(?!\S)")
_MISREAD = {
    r"(?<![^\s=])[\u2018\u201c]": "curly quotes; use straight ones",
    r"(?<!\S)[\u2013\u2014\u2212]\w": "a long dash; use - or --",
    r"[^\S \t\r\n]": "a no-break space; use an ordinary one",
    r"\n[^\s-]": "a new line would only add arguments; join lines with \\, or use `sh -c`",
}

_OPTIONS = re2.Options()
_OPTIONS.log_errors = False

T = TypeVar("T")
U = TypeVar("U")

_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_BYTES = {"B": 1, "kB": 10**3, "MB": 10**6, "GB": 10**9, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}
_NUMBER = r"(\d{1,12}(?:\.\d+)?|\.\d+)"
_SPAN = rf"{_NUMBER} *(ms|min|s|m|h|d) *"

# The JSON Schemas are made from these too, so keep to the syntax that JavaScript shares.
DURATION = f"0|(?:{_SPAN})+"
SIZE = f"{_NUMBER} *({'|'.join(_BYTES)})"
RATE = f"{SIZE}/s"
VERSION = r"\d{1,6}(\.\d{1,6}){1,2}"
MOST = 10**6  # the upper limit of every count


def split_command(command: object) -> object:
    """Split a command as a shell would, and refuse what only a shell could carry out.

    No message repeats the command, because it may hold a secret.
    """
    if not isinstance(command, str):
        return command
    text = _CONTINUED.sub(" ", command).strip(" \n")
    try:
        words = shlex.split(text)
    except ValueError:
        raise ValueError("a quote is not closed, or it ends with a backslash") from None
    bare = _QUOTED.sub("-", text)
    if syntax := _SHELL_SYNTAX.search(bare):
        raise ValueError(
            f"no shell runs this, so {syntax[0]} would be an argument; quote it, or use `sh -c`"
        )
    for pattern, problem in _MISREAD.items():
        if re.search(pattern, bare):
            raise ValueError(problem)
    return words


class Quoted(str):
    """Text that was in quotes, and so is meant literally."""


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)


def _encode(text: str) -> bytes:
    return text.encode(errors="replace")  # command lines and JSON can hold lone surrogates


class Pattern:
    """A regular expression. RE2 matches in linear time, so no log line can stall the daemon."""

    def __init__(self, source: str) -> None:
        self.source = source
        try:
            compiled = re2.compile(_encode(source), _OPTIONS)
        except re2.error as error:
            reason = error.args[0].decode(errors="replace")
            raise ValueError(f"not a pattern in RE2 syntax: {reason}") from None
        self.groups = {name.decode(): index for name, index in compiled.groupindex.items()}
        self.matches_empty = compiled.search(b"") is not None
        re2.purge()

    @cached_property
    def _compiled(self) -> Any:
        """Compiled on demand: most are only searched in a set, and all would take megabytes."""
        return re2.compile(_encode(self.source), _OPTIONS)

    def search(self, text: str) -> dict[str, str] | None:
        """Return the named groups of the first match, or None."""
        match = self._compiled.search(_encode(text))
        if match is None:
            return None
        groups = ((name, match.group(index)) for name, index in self.groups.items())
        return {name: value.decode(errors="replace") for name, value in groups if value is not None}

    def matches(self, text: str) -> bool:
        return self._compiled.search(_encode(text)) is not None

    def before(self, text: str) -> str | None:
        """Return the text before the first match, or None."""
        encoded = _encode(text)
        match = self._compiled.search(encoded)
        return None if match is None else encoded[: match.start()].decode(errors="replace")

    def through(self, text: str) -> str | None:
        """Return the text up to the end of the first match, or None."""
        encoded = _encode(text)
        match = self._compiled.search(encoded)
        return None if match is None else encoded[: match.end()].decode(errors="replace")


class PatternSet(Generic[T]):
    """Many labelled patterns, searched in one pass."""

    def __init__(self, entries: Iterable[tuple[T, Pattern]]) -> None:
        self._entries = list(entries)
        self._set = re2.Set.SearchSet(_OPTIONS)
        for _, pattern in self._entries:
            self._set.Add(_encode(pattern.source))
        try:
            self._set.Compile()
        except re2.error:
            raise ValueError("the patterns together are too large; use smaller repeats") from None
        self._match = getattr(self._set, "_set", self._set).Match  # the wrapper is a third slower

    @property
    def sources(self) -> list[str]:
        return [pattern.source for _, pattern in self._entries]

    def summarizer(self, summarize: Callable[[list[T]], U]) -> Callable[[str], U]:
        """Return a quicker search, for results that depend only on which labels match."""

        @lru_cache(1024)
        def summary(*hits: int) -> U:
            return summarize([self._entries[index][0] for index in hits])

        match, nothing = self._match, summary()

        def search(text: str) -> U:
            hits = match(text.encode("utf-8", "replace"))
            return summary(*hits) if hits else nothing

        return search

    def search(self, text: str) -> list[tuple[T, dict[str, str]]]:
        """Return the label and named groups of each pattern that matches, in the order given."""
        if not (hits := self._match(_encode(text))):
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
    if not re.fullmatch(DURATION, text):
        raise ValueError(f"{text!r} is not a duration; write it like 90s, 1.5m or 1h30m")
    return sum((float(number) * _SECONDS[unit] for number, unit in re.findall(_SPAN, text)), 0.0)


def _size(value: object) -> float:
    if not (match := re.fullmatch(SIZE, _text(value).strip())):
        raise ValueError(f"{value!r} is not a size; write it like 256MiB or 1GB")
    return float(match[1]) * _BYTES[match[2]]


def _rate(value: object) -> float:
    if not (match := re.fullmatch(RATE, _text(value).strip())):
        raise ValueError(f"{value!r} is not a rate; write it like 256KiB/s or 1MiB/s")
    return float(match[1]) * _BYTES[match[2]]


def _version(value: object) -> Version:
    if not re.fullmatch(VERSION, _text(value)):
        raise ValueError(f"{value!r} is not a version; write it like 0.14 or 0.10.2")
    return tuple(int(part) for part in _text(value).split("."))


def _pattern(value: object) -> Pattern:
    pattern = Pattern(_text(value))
    if pattern.matches_empty:
        raise ValueError("this pattern matches an empty line, and so nearly anything")
    return pattern


def _flag_value(value: object) -> object:
    """Refuse yes, no, on and off, which look like booleans but would reach vLLM as text."""
    if type(value) is str and value.lower() in ("yes", "no", "on", "off"):
        raise ValueError(f"write true or false for a switch, or '{value}' in quotes for the text")
    return value


def _above_zero(value: float) -> float:
    if value <= 0:
        raise ValueError("must be more than zero")
    return value


def _at_least_1ms(seconds: float) -> float:
    if seconds < _SECONDS["ms"]:
        raise ValueError("must be at least 1ms")
    return seconds


@dataclass(frozen=True)
class Shape:
    pattern: str
    description: str
    secret: bool

    def __call__(self, value: str) -> str:
        if not re.fullmatch(self.pattern, value):
            raise ValueError(f"{'this' if self.secret else repr(value)} is not {self.description}")
        return value


def shaped(pattern: str, description: str, *, secret: bool = False) -> AfterValidator:
    return AfterValidator(Shape(pattern, description, secret))


def one_or_more(value: object) -> Sequence[object]:
    return value if isinstance(value, list) else [value]


OneOrMore = Annotated[tuple[T, ...], BeforeValidator(one_or_more)]
Duration = Annotated[float, PlainValidator(parse_duration)]
Interval = Annotated[Duration, AfterValidator(_above_zero), AfterValidator(_at_least_1ms)]
Rate = Annotated[float, PlainValidator(_rate), AfterValidator(_above_zero)]
Size = Annotated[float, PlainValidator(_size), AfterValidator(_above_zero)]
Count = Annotated[int, Field(ge=1, le=MOST)]
VllmVersion = Annotated[Version, PlainValidator(_version)]
Regex = Annotated[Pattern, PlainValidator(_pattern)]
Id = Annotated[str, shaped(r"[A-Za-z0-9][\w.-]{0,63}", "an id: use letters, digits, - and _")]
Flag = Annotated[str, shaped(r"--[a-z][\w.-]*", "a long flag, such as --enforce-eager")]
Variable = Annotated[str, shaped(r"[A-Za-z_]\w*", "the name of a variable", secret=True)]
Setting = Annotated[str, shaped(r"--[a-z][\w.-]*|[A-Za-z_]\w*", "a long flag or a variable")]
SignalName = Annotated[str, shaped(r"SIG[A-Z0-9]+", "a signal, such as SIGSEGV")]
Argument = Annotated[str, shaped(r"[^\x00]*", "free of NUL characters", secret=True)]
FlagValue = Annotated[Argument, BeforeValidator(_flag_value)]
Words = Annotated[tuple[Argument, ...], BeforeValidator(split_command)]
UrlPath = Annotated[str, shaped(r"/[!-~]*", "a path that starts with /")]
