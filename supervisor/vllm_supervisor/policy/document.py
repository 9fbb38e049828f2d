"""Read a YAML file as it was typed, and keep the line of every key for error messages.

Scalars stay text: YAML would turn the version 0.10 into 0.1, and a variable's `off` into False.
"""

import codecs
import re
from dataclasses import dataclass, field
from pathlib import Path

import yaml

from vllm_supervisor.model.states import UsageError
from vllm_supervisor.policy.bounds import MAX_BYTES, TOO_LARGE, BoundedLoader, Refused, read_bounded
from vllm_supervisor.policy.values import Quoted

LONGEST_VALUE = 32_000  # characters

_TYPOGRAPHY = {
    r"^(?: *|[^#'\"\n]*[:-])\xa0": "a no-break space; use an ordinary one",
    r"^[^#'\"\n]*(?:: |- |\[)[\u2018\u201c]": "curly quotes; use straight ones",
    r"^[^#\n]*[\u200b\u2060\ufeff]": "an invisible character; type the line again",
    r"^```": "a Markdown fence; remove this line",
}
_TAGS = {
    f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "null", "seq", "map")
}
_NO_TAGS = "tags are not read; put a value that begins with ! in quotes"
# These replace PyYAML's messages, which are obscure or quote what may be a secret.
_PROBLEMS = {
    r"'\t'": "a tab; use spaces",
    "undefined alias": "an alias without an anchor; put a value that begins with * in quotes",
    "duplicate anchor": "an anchor is set twice; put a value that begins with & in quotes",
    "tag handle": _NO_TAGS,
    "scanning a tag": _NO_TAGS,
    "unknown escape": "a backslash in double quotes; put patterns and paths in 'single quotes'",
    "another document": "a second document; remove this ---",
    "mapping values": "a colon out of place; check the indent, and quote a value that holds ': '",
    "could not find expected ':'": "expected KEY: VALUE, with a space after the colon",
    "scanning a quoted scalar found unexpected": "a quote is not closed",
}
_NOTICED_LATE = ("while scanning a simple key", "while scanning a quoted scalar")

_WITH_SECRETS = ("hooks", "targets")  # in their commands and variables
_NO_VALUE = "has no value; write KEY: VALUE, and quote a value with a comma; `null` removes a key"

KeyPath = tuple[str | int, ...]


class StrictLoader(BoundedLoader):
    """Also refuses very long values, and tags, which our reader would silently drop."""

    def get_event(self) -> yaml.Event:
        event = super().get_event()
        if (tag := getattr(event, "tag", None)) and tag not in _TAGS:
            raise Refused(event, _NO_TAGS)
        if isinstance(event, yaml.ScalarEvent) and len(event.value) > LONGEST_VALUE:
            raise Refused(event, f"a key or value may have {LONGEST_VALUE:,} characters at most")
        return event


def _problem(error: yaml.MarkedYAMLError) -> str:
    for sign, problem in _PROBLEMS.items():
        if sign in f"{error.context} {error.problem}":
            return problem
    begun = error.context_mark
    context = f" ({error.context}, line {begun.line + 1})" if error.context and begun else ""
    return f"{error.problem}{context}; check the indent, and quote a value with punctuation"


@dataclass(frozen=True, order=True)
class Place:
    file: str
    line: int


@dataclass(frozen=True)
class Mistake:
    place: Place
    key: KeyPath
    message: str

    def __str__(self) -> str:
        parts = _without_secrets(self.key)
        key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in parts)
        key = re.sub("=.*", "=...", key, flags=re.DOTALL)  # NAME=SECRET, typed as for a shell
        where = f"{self.place.file}:{self.place.line}"
        return ": ".join(filter(None, [where, _shortened(key[1:]), _shortened(self.message)]))


def _shortened(text: str) -> str:
    """Cut out the middle of a long message, which may quote a value and ends with its advice."""
    return text if len(text) <= 600 else f"{text[:200]}...{text[-200:]}"


def _may_hold_secrets(key: KeyPath) -> bool:
    return len(key) > 1 and key[0] in _WITH_SECRETS


def _without_secrets(key: KeyPath) -> KeyPath:
    """Shorten a key path that may hold a secret.

    Where quotes are missing, YAML takes pieces of a command or of a variable's value for keys.
    So it does with a URL in braces.
    """
    if not _may_hold_secrets(key):
        return tuple("URL" if "://" in str(part) else part for part in key)
    keeps_fourth_part = len(key) > 3 and (key[2] == "env" or isinstance(key[3], int))
    own, rest = key[:2], key[2 : 4 if keeps_fourth_part else 3]
    return own + tuple(
        re.sub(r"(?s)([^\w.-]).+", r"\1...", p) if isinstance(p, str) else p for p in rest
    )


class PolicyError(UsageError):
    """One or more mistakes. As text it is one line: the first, and a count of the rest."""

    def __init__(self, *mistakes: Mistake) -> None:
        self.mistakes = tuple(sorted(mistakes, key=lambda mistake: mistake.place))
        rest = f" (and {len(mistakes) - 1} more; `check` lists them)" if mistakes[1:] else ""
        super().__init__(f"{self.mistakes[0]}{rest}")


@dataclass
class Document:
    data: dict[str, object] = field(default_factory=dict)
    places: dict[KeyPath, Place] = field(default_factory=dict)

    def mistake(self, key: KeyPath, message: str) -> Mistake:
        """Return a mistake at `key`, placed at the nearest key that the file really has."""
        written = next(key[:n] for n in range(len(key), -1, -1) if key[:n] in self.places)
        if key[-1:] == (0,) and written != key:  # one value, which stands for a list of one
            key = key[:-1]
        return Mistake(self.places[written], key, message)

    def require_version(self) -> None:
        if self.data.get("version") != "1":
            key = next((key for key in self.data if key.lower().startswith("ver")), "version")
            raise PolicyError(self.mistake((key,), "this supervisor reads `version: 1`"))


def read_document(path: Path, *, built_in: bool = False) -> Document:
    """Read a file. Only built-in ones use libyaml, which is faster but has poorer messages."""
    loader = yaml.CSafeLoader if built_in and yaml.__with_libyaml__ else StrictLoader
    text = _read_text(path)
    if not built_in:
        _check_typography(path, text)
    try:
        root = yaml.compose(text, loader)
    except Refused as error:
        raise _syntax_error(path, error.line, error.problem) from None
    except yaml.MarkedYAMLError as error:
        mark = error.context_mark if error.context in _NOTICED_LATE else error.problem_mark
        line = mark.line + 1 if mark else 1
        raise _syntax_error(path, line, f"not YAML: {_problem(error)}") from None
    except yaml.reader.ReaderError as error:
        problem = "not YAML: it holds a control character; save it as plain UTF-8 text"
        raise _syntax_error(path, text.count("\n", 0, error.position) + 1, problem) from None
    if not isinstance(root, yaml.MappingNode):
        problem = "the file is empty" if root is None else "expected keys and values"
        raise _syntax_error(path, 1, f"{problem}; start with `version: 1`")
    reader = _Reader(str(path))
    return Document(reader.mapping(root, ()), reader.places)


def _syntax_error(path: Path, line: int, problem: str) -> PolicyError:
    return PolicyError(Mistake(Place(str(path), line), (), problem))


def _check_typography(path: Path, text: str) -> None:
    """Refuse damage done by a web page or a word processor, which YAML would silently misread."""
    for pattern, problem in _TYPOGRAPHY.items():
        if found := re.search(pattern, text, re.MULTILINE):
            raise _syntax_error(path, text.count("\n", 0, found.end()) + 1, problem)


def _read_text(path: Path) -> str:
    try:
        raw = read_bounded(path)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    if len(raw) > MAX_BYTES:
        raise UsageError(f"{path} is {TOO_LARGE}")
    wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return re.sub("\r\n?", "\n", raw.decode("utf-16" if wide else "utf-8-sig"))
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise _syntax_error(path, line, "not UTF-8 text; save it as UTF-8") from None


def _is_blank(node: yaml.Node) -> bool:
    return node.tag.endswith(":null") and not node.value


class _Reader:
    def __init__(self, file: str) -> None:
        self._file = file
        self.places: dict[KeyPath, Place] = {(): Place(file, 1)}

    def mapping(self, node: yaml.MappingNode, key: KeyPath) -> dict[str, object]:
        inherited: dict[str, object] = {}
        own: dict[str, object] = {}
        for name_node, value_node in node.value:
            if not isinstance(name_node, yaml.ScalarNode):
                raise self._error(name_node, key, "a key must be plain text")
            name = name_node.value
            if name == "<<":
                for base in reversed(self._merged_maps(value_node, key)):
                    inherited |= self.mapping(base, key)
                continue
            if node.flow_style and _is_blank(value_node) and _may_hold_secrets(key):
                raise self._error(name_node, key, f"an entry {_NO_VALUE}")  # it may be half a value
            if name in own:
                first = self.places[(*key, name)].line
                raise self._error(name_node, (*key, name), f"repeats the key on line {first}")
            own[name] = self._value(value_node, (*key, name), name_node)
        return inherited | own

    def _merged_maps(self, node: yaml.Node, key: KeyPath) -> list[yaml.MappingNode]:
        bases = node.value if isinstance(node, yaml.SequenceNode) else [node]
        maps = [base for base in bases if isinstance(base, yaml.MappingNode)]
        if len(maps) != len(bases):
            raise self._error(node, key, "<< takes a map or a list of maps")
        return maps

    def _value(self, node: yaml.Node, key: KeyPath, placed_at: yaml.Node) -> object:
        self.places[key] = self._place(placed_at)
        if isinstance(node, yaml.MappingNode):
            return self.mapping(node, key)
        if isinstance(node, yaml.SequenceNode):
            return [self._value(item, (*key, index), item) for index, item in enumerate(node.value)]
        if _is_blank(node):  # a bad indent must not silently remove a whole section
            raise self._error(placed_at, key, _NO_VALUE)
        if node.tag.endswith(":null"):
            return None
        try:  # JSON escapes an emoji as two halves, which PyYAML leaves apart
            text = node.value.encode("utf-16", "surrogatepass").decode("utf-16")
        except UnicodeDecodeError:
            raise self._error(node, key, "a \\u escape is half a character") from None
        return Quoted(text) if getattr(node, "style", None) else text

    def _place(self, node: yaml.Node) -> Place:
        return Place(self._file, node.start_mark.line + 1)

    def _error(self, node: yaml.Node, key: KeyPath, message: str) -> PolicyError:
        return PolicyError(Mistake(self._place(node), key, message))
