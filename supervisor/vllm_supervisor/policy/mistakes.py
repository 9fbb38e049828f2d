"""What is wrong with a merged policy, in words that say how to put it right."""

import re
from collections.abc import Callable, Collection, Iterator
from difflib import get_close_matches
from typing import get_args, get_origin

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from vllm_supervisor.model.diagnosis import CoreCause
from vllm_supervisor.policy.document import Document, KeyPath, Mistake
from vllm_supervisor.policy.schema import Policy

_PLAIN_WORDS = {
    "missing": "this key is required",
    "dict_type": "expected keys and values",
    "model_type": "expected keys and values",
    "tuple_type": "expected a list",
    "string_type": "expected a single value",
    "bool_parsing": "expected true or false",
    "int_parsing": "expected a whole number",
    "float_parsing": "expected a number",
    "json_type": "expected JSON text in single quotes",
}


def suggestion(word: object, choices: Collection[str]) -> str:
    if nearest := get_close_matches(str(word).lower(), choices, n=1, cutoff=0.55):
        return f"did you mean {nearest[0]!r}?"
    return f"choose from {', '.join(choices)}" if choices else "there is none to choose from"


def schema_mistakes(error: ValidationError, document: Document) -> Iterator[Mistake]:
    problems = error.errors()
    misspelt_in = {p["loc"][:-1] for p in problems if p["type"] == "extra_forbidden"}
    for problem in problems:
        if problem["type"] == "missing" and problem["loc"][:-1] in misspelt_in:
            continue  # most likely the same mistake
        key = tuple(part for part in problem["loc"] if part != "[key]")
        yield document.mistake(key, _describe(problem, key))


def _describe(problem: ErrorDetails, key: KeyPath) -> str:
    match problem["type"]:
        case "extra_forbidden":
            return f"unknown key; {suggestion(key[-1], valid_keys(key[:-1]))}"
        case "enum":
            choices = re.findall(r"'([^']+)'", problem["ctx"]["expected"])
            return f"unknown value {problem['input']!r}; {suggestion(problem['input'], choices)}"
        case "value_error":
            return str(problem["ctx"]["error"])
        case kind:
            return _PLAIN_WORDS.get(kind, problem["msg"].replace("Input should", "must"))


def valid_keys(key: KeyPath) -> list[str]:
    """The fixed keys of the section at `key`; none where the user chooses the keys."""
    kind: object = Policy
    for part in key:
        if get_origin(kind) is dict:
            kind = get_args(kind)[1]
        elif isinstance(kind, type) and issubclass(kind, BaseModel) and part in kind.model_fields:
            kind = kind.model_fields[str(part)].annotation
        else:
            return []
    if isinstance(kind, type) and issubclass(kind, BaseModel):
        return [*kind.model_fields, *([] if key else ["extends"])]
    return []


def size_mistakes(policy: Policy, document: Document) -> Iterator[Mistake]:
    """Compiles the sets of patterns now, rather than at the first log line."""
    sets: dict[str, Callable[[], object]] = {
        "signatures": lambda: policy.line_meanings,
        "frames": lambda: policy.frames.meanings,
        "processes": lambda: (policy.processes.named, policy.processes.compiling),
    }
    for section, build in sets.items():
        try:
            build()
        except ValueError as error:
            yield document.mistake((section,), str(error))


def reference_mistakes(policy: Policy, document: Document) -> Iterator[Mistake]:
    """Names that lead nowhere."""

    def check(kind: str, name: str, known: Collection[str], *key: str | int) -> Iterator[Mistake]:
        if name in known:
            return
        section = {"cause": "causes", "remedy": "remedies", "phase": "phases"}[kind]
        if (section, name) in document.places and name not in getattr(policy, section):
            user = ".".join(part for part in key if isinstance(part, str))
            yield document.mistake((section, name), f"is removed, but {user} still names it")
        else:
            yield document.mistake(key, f"unknown {kind} {name!r}; {suggestion(name, known)}")

    for core in CoreCause:
        if core not in policy.causes:
            yield document.mistake(("causes", core.value), "every policy must define this cause")
    for index, name in enumerate(policy.allow):
        yield from check("remedy", name, policy.remedies, "allow", index)
    for name, signature in policy.signatures.items():
        yield from check("cause", signature.cause, policy.causes, "signatures", name, "cause")
    for name, hang in policy.hangs.items():
        yield from check("cause", hang.cause or name, policy.causes, "hangs", name, "cause")
    for section, rules in (("hangs", policy.hangs), ("doubts", policy.doubts)):
        for name, rule in rules.items():
            for phase in rule.when.phase:
                yield from check("phase", phase, policy.phases, section, name, "when", "phase")
    for name, cause in policy.causes.items():
        ladders: dict[KeyPath, tuple[str, ...]] = {("ladder",): cause.ladder}
        ladders |= {("ladder_while", s.value): rungs for s, rungs in cause.ladder_while.items()}
        for key, rungs in ladders.items():
            for index, rung in enumerate(rungs):
                yield from check("remedy", rung, policy.remedies, "causes", name, *key, index)
