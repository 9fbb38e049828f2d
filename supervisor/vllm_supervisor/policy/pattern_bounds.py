"""Refuse patterns that would take minutes or gigabytes to compile, before the schema tries."""

from collections.abc import Iterable, Iterator
from typing import get_args, get_origin

import re2
from pydantic import BaseModel

from vllm_supervisor.policy.document import Document, KeyPath, PolicyError
from vllm_supervisor.policy.schema import Policy
from vllm_supervisor.policy.values import Pattern, one_or_more

LONGEST_PATTERN = 2000  # characters
MAX_PATTERNS = 2000
MAX_INSTRUCTIONS = 200_000  # of RE2's, in all: one for a letter, about 1,200 for \pL


def refuse_costly_patterns(documents: Iterable[Document]) -> None:
    found = ((each, *p) for each in documents for p in _patterns_in(each.data, Policy, ()))
    instructions = 0
    for count, (document, key, source) in enumerate(found, 1):
        if len(source) > LONGEST_PATTERN:
            problem = f"a pattern may have {LONGEST_PATTERN:,} characters at most"
        elif count > MAX_PATTERNS:
            problem = f"a policy may add {MAX_PATTERNS:,} patterns at most"
        elif (instructions := instructions + _instructions(source)) > MAX_INSTRUCTIONS:
            problem = "with this one the patterns are too large; use smaller repeats"
        else:
            continue
        raise PolicyError(document.mistake(key, problem))


def _instructions(source: str) -> int:
    options = re2.Options()
    options.log_errors = False
    try:
        return int(re2.compile(source.encode(), options).programsize)
    except re2.error as error:  # the schema names any other fault
        return MAX_INSTRUCTIONS + 1 if error.args[0].startswith(b"pattern too large") else 0


def _patterns_in(value: object, kind: object, key: KeyPath) -> Iterator[tuple[KeyPath, str]]:
    """Each text in `value` that the schema's `kind` would compile."""
    if kind is Pattern and isinstance(value, str):
        yield key, value
    elif isinstance(kind, type) and issubclass(kind, BaseModel) and isinstance(value, dict):
        for name, field in kind.model_fields.items():
            yield from _patterns_in(value.get(name), field.annotation, (*key, name))
    elif get_origin(kind) is dict:
        for name, each in value.items() if isinstance(value, dict) else ():
            yield from _patterns_in(each, get_args(kind)[1], (*key, name))
    elif get_origin(kind) is tuple:
        for index, each in enumerate(one_or_more(value)):
            yield from _patterns_in(each, get_args(kind)[0], (*key, index))
    else:  # annotated, or optional
        for inner in get_args(kind):
            yield from _patterns_in(value, inner, key)
