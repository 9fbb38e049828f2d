"""Writes schemas/ from the models, with descriptions from the manual's tables: `make docs`.

Pydantic's own schema describes a merged policy after parsing. An editor sees one file as it is
typed, and reads it as YAML 1.2, so `1` and `true` reach it as a number and a boolean.
"""

import json
import re
from enum import Enum
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Literal, Union, get_args, get_origin

from pydantic import BeforeValidator, Json, PlainValidator
from pydantic.fields import FieldInfo

from vllm_supervisor.policy import loading, values
from vllm_supervisor.policy.loading import BUILT_IN
from vllm_supervisor.policy.schema import Policy
from vllm_supervisor.policy.values import split_command

ROOT = Path(__file__).parents[1]

# Whose keys a table explains, by its heading or its first column's title. Otherwise the file's.
RULES = ["hangs.*", "doubts.*", "guesses.*"]
TABLES = {
    "Rules: `hangs`, `doubts` and `guesses`": RULES,
    "Facts": [f"{rule}.when" for rule in RULES],
    **{f"`{name}`": [name] for name in ("patience", "work", "probes")},
    **{
        f"`{name}`": [f"{name}.*"]
        for name in ("signatures", "exceptions", "causes", "remedies", "hooks")
    },
    "Computed values": ["remedies.*.compute.*"],
    "Key of a target": ["targets.*"],
}


def text(pattern=None, words=None, types=("string",)):
    """`errorMessage` and `patternErrorMessage` are yaml-language-server's."""
    schema = {"type": list(types)}
    if pattern:
        # In JavaScript these classes are ASCII only, so other text is left to `check`.
        schema["pattern"] = pattern + (r"|[^\x00-\x7f]" if re.search(r"\\[dw]", pattern) else "")
        schema["errorMessage"] = schema["patternErrorMessage"] = f"Expected {words}."
    return schema


def measure(pattern, words):
    return text(rf"^\s*(?:{pattern})\s*$", words)


def shaped(pattern, words):
    samples = {"number": "1.0", "boolean": "true"}
    types = [name for name, sample in samples.items() if re.fullmatch(pattern, sample)]
    return text(f"^(?:{pattern})$", words, ["string", *types])


TEXT = text(types=["string", "number", "boolean"])
DURATION = measure(values.DURATION, "a duration, such as 90s, 1.5m or 1h30m")
OR_ZERO = {
    "type": ["string", "number"],
    "if": {"type": "number"},
    "then": {"const": 0, "errorMessage": DURATION["errorMessage"]},
}
# What pydantic makes of text.
YES_OR_NO = "|".join(
    "".join(f"[{letter.upper()}{letter}]" for letter in word)
    for word in ("true", "false", "yes", "no", "on", "off", "t", "f", "y", "n")
)
SCALARS = {
    str: TEXT,
    int: text(r"^\s*[-+]?[0-9_]+(\.[0_]*)?\s*$", "a whole number", ["integer", "string"]),
    float: text(r"^\s*[-+]?[0-9_.]+([eE][-+]?[0-9_]+)?\s*$", "a number", ["number", "string"]),
    bool: text(f"^(?:{YES_OR_NO}|0|1)$", "true or false", ["boolean", "string", "integer"])
    | {"minimum": 0, "maximum": 1},
}
PARSERS = {
    values.parse_duration: DURATION | OR_ZERO,
    values._size: measure(values.SIZE, "a size, such as 256MiB or 1GB"),
    values._rate: measure(values.RATE, "a rate, such as 256KiB/s or 1MiB/s"),
    values._version: shaped(values.VERSION, "a version, such as 0.14 or 0.10.2"),
    values._pattern: TEXT,
    loading._listen: text(r":\d+$", "HOST:PORT, such as 127.0.0.1:9847"),
    loading.base_url: text("://", "an address, such as http://127.0.0.1:8000"),
}
BOUNDS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}


def either(one, other):
    """For schemas of different types. Editors garble the hover text of an anyOf."""
    if "enum" in one:
        words = one["enum"]
        one = {"type": one["type"], "examples": words, "if": text(), "then": {"enum": words}}
    return one | other | {"type": list(dict.fromkeys(one["type"] + other["type"]))}


def or_null(schema):
    return either(schema, {"type": ["null"]})


class Describer:
    """In an `overlay` no key is required, and any may be null."""

    def __init__(self, page, overlay):
        self.meanings = dict(meanings(page))
        self.overlay = overlay

    def value(self, kind, path, notes=()):
        origin, arguments = get_origin(kind), get_args(kind)
        if origin is Annotated:
            return self.value(arguments[0], path, [*arguments[1:], *notes])
        if origin in (Union, UnionType):
            (kind,) = set(arguments) - {NoneType}
            schema = self.value(kind, path, notes)
            return schema if self.overlay else or_null(schema)
        if any(isinstance(note, Json) for note in notes):
            return text()
        schema = (
            None if any(isinstance(n, PlainValidator) for n in notes) else self.bare(kind, path)
        )
        for note in notes:
            schema = self.refined(schema, note, kind, path)
        return schema

    def bare(self, kind, path):
        origin, arguments = get_origin(kind), get_args(kind)
        if origin is tuple:
            return {"type": ["array"], "items": self.value(arguments[0], path)}
        if origin is dict:
            return self.map(*arguments, path)
        if origin is Literal:
            numbers = [int(word) for word in arguments if word.isdigit()]
            return {"type": ["string"] + ["number"] * bool(numbers), "enum": [*numbers, *arguments]}
        if issubclass(kind, Enum):
            return {"type": ["string"], "enum": [member.value for member in kind]}
        return self.section(kind, path) if issubclass(kind, values.Section) else SCALARS[kind]

    def refined(self, schema, note, kind, path):
        function = getattr(note, "func", None)
        if isinstance(note, FieldInfo):
            for inner in note.metadata:
                schema = self.refined(schema, inner, kind, path)
            return schema
        if isinstance(function, values.Shape):
            plain = re.fullmatch(function.pattern, "any text, or none: \n")
            return schema if plain else shaped(function.pattern, function.description)
        if function in (values.one_or_more, split_command):
            return either(schema["items"], schema)
        if function is values._above_zero and schema == PARSERS[values.parse_duration]:
            return DURATION
        if function in PARSERS:
            return PARSERS[function]
        if isinstance(note, BeforeValidator | PlainValidator) and function != values._flag_value:
            raise TypeError(f"{path}: say here which values {function.__name__} takes")
        return schema | {word: getattr(note, b) for b, word in BOUNDS.items() if hasattr(note, b)}

    def map(self, key_kind, kind, path):
        schema = {"type": ["object"], "additionalProperties": self.entry(kind, f"{path}.*")}
        key = self.value(key_kind, path)
        if "enum" in key:  # as fixed keys, for completion
            properties = dict.fromkeys(key["enum"], schema["additionalProperties"])
            return schema | {"properties": properties, "additionalProperties": False}
        if "pattern" in key and key_kind != values.VllmVersion:  # the key 1.0 may become "1"
            schema["propertyNames"] = {k: key[k] for k in ("pattern", "patternErrorMessage")}
        return schema

    def section(self, model, path=""):
        properties = {}
        for name, field in model.model_fields.items():
            key = f"{path}.{name}".lstrip(".")
            properties[name] = self.about(key) | self.entry(field.annotation, key, field.metadata)
        required = [name for name, field in model.model_fields.items() if field.is_required()]
        schema = {"type": ["object"], "properties": properties, "additionalProperties": False}
        return schema | ({"required": required} if required and not self.overlay else {})

    def entry(self, kind, path, notes=()):
        schema = self.value(kind, path, notes)
        return or_null(schema) if self.overlay and path != "version" else schema

    def about(self, key):
        """Its own row; else those of its keys; else the row above it, which explains it too."""
        rows = self.meanings.items()
        below = dict.fromkeys(words for k, words in rows if k.startswith(f"{key}."))
        above = [words for k, words in sorted(rows) if key.startswith(f"{k}.")]
        words = self.meanings.get(key) or "\n".join(below) or (above and above[-1])
        return {"description": words} if words else {}


def meanings(page):
    """Each key in the page's tables, and the words beside it."""
    heading, titles = "", []
    for line in (ROOT / "docs" / page).read_text().splitlines():
        cells = [cell.strip() for cell in re.split(r"(?<!\\)\|", line)[1:-1]]
        if line.startswith("#"):
            heading = line.lstrip("# ")
        if not line.startswith("|"):
            titles = []
        elif not titles:
            titles = cells
        elif titles[0].startswith(("Key", "Fact")):
            words = re.sub(r"\[([^]]*)]\([^)]*\)", r"\1", cells[1])
            if titles[0] == "Fact":
                words = f"{titles[1]} {words[0].lower()}{words[1:]}"
            key, names = "", re.findall(r"`([^`]+)`", cells[0])
            words = f"{cells[0]}: {words}" if names[1:] else words
            for name in names:
                key = key.rpartition(".")[0] + name if name.startswith(".") else name
                for owner in TABLES.get(titles[0]) or TABLES.get(heading) or [""]:
                    yield f"{owner}.{key}".lstrip("."), words


def policy_schema():
    describer = Describer("policy.md", overlay=True)
    schema = describer.section(Policy)
    parent = TEXT | {"examples": sorted(path.stem for path in BUILT_IN.glob("*.yaml"))}
    extends = or_null(either(parent, {"type": ["array"], "items": parent}))
    schema["properties"]["extends"] = describer.about("extends") | extends
    return {"title": "vllm-supervisor policy", **schema, "required": ["version"]}


def config_schema():
    schema = Describer("config.md", overlay=False).section(loading.Config)
    return {"title": "vllm-supervisor config", **schema}


def files():
    head = {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "$comment": "Made by `make docs`. Do not edit.",
    }
    for name, schema in {"policy": policy_schema(), "config": config_schema()}.items():
        content = json.dumps(head | schema, indent=2)
        content = re.sub(r"\[\n[^][{}]*\]", lambda words: json.dumps(json.loads(words[0])), content)
        yield ROOT / "schemas" / f"{name}.schema.json", content + "\n"


if __name__ == "__main__":
    for path, content in files():
        path.write_text(content)
