"""What is wrong with a merged policy, in words that say how to put it right."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator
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


def schema_mistakes(
    error: ValidationError, document: Document, schema: type[BaseModel] = Policy
) -> Iterator[Mistake]:
    problems = error.errors()
    misspelt_in = {p["loc"][:-1] for p in problems if p["type"] == "extra_forbidden"}
    for problem in problems:
        if problem["type"] == "missing" and problem["loc"][:-1] in misspelt_in:
            continue  # most likely the same mistake
        key = tuple(part for part in problem["loc"] if part != "[key]")
        yield document.mistake(key, _describe(problem, key, schema))


def _describe(problem: ErrorDetails, key: KeyPath, schema: type[BaseModel]) -> str:
    match problem["type"]:
        case "extra_forbidden":
            return f"unknown key; {suggestion(key[-1], valid_keys(key[:-1], schema))}"
        case "enum":
            choices = re.findall(r"'([^']+)'", problem["ctx"]["expected"])
            return f"unknown value {problem['input']!r}; {suggestion(problem['input'], choices)}"
        case "value_error":
            return str(problem["ctx"]["error"])
        case kind:
            return _PLAIN_WORDS.get(kind, problem["msg"].replace("Input should", "must"))


def valid_keys(key: KeyPath, schema: type[BaseModel] = Policy) -> list[str]:
    """The fixed keys of the section at `key`; none where the user chooses the keys."""
    kind: object = schema
    for part in key:
        if get_origin(kind) is dict:
            kind = get_args(kind)[1]
        elif isinstance(kind, type) and issubclass(kind, BaseModel) and part in kind.model_fields:
            kind = kind.model_fields[str(part)].annotation
        else:
            return []
    if isinstance(kind, type) and issubclass(kind, BaseModel):
        return [*kind.model_fields, *(["extends"] if kind is Policy else [])]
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
    for core in CoreCause:
        if core not in policy.causes:
            yield document.mistake(("causes", core.value), "every policy must define this cause")
    for kind, name, key in _references(policy):
        section = {"cause": "causes", "remedy": "remedies", "phase": "phases"}[kind]
        known = getattr(policy, section)
        if name not in known and (section, name) in document.places:
            user = ".".join(part for part in key if isinstance(part, str))
            yield document.mistake((section, name), f"is removed, but {user} still names it")
        elif name not in known:
            yield document.mistake(key, f"unknown {kind} {name!r}; {suggestion(name, known)}")
    groups = {g for entry in policy.signatures.values() for p in entry.match for g in p.groups}
    for name, remedy in policy.remedies.items():
        for setting, formula in remedy.compute.items():
            key = ("remedies", name, "compute", setting, "captured")
            if formula.captured and formula.captured not in groups:
                hint = suggestion(formula.captured, sorted(groups))
                yield document.mistake(key, f"no signature has a group of this name; {hint}")


def _references(policy: Policy) -> Iterator[tuple[str, str, KeyPath]]:
    """Each use of an id: its kind, the id, and where it stands."""

    def listed(kind: str, names: Iterable[str], *key: str) -> list[tuple[str, str, KeyPath]]:
        return [(kind, name, (*key, index)) for index, name in enumerate(names)]

    yield from listed("remedy", policy.allow, "allow")
    yield from listed("remedy", policy.recovery.last_resort, "recovery", "last_resort")
    for name, signature in policy.signatures.items():
        yield "cause", signature.cause, ("signatures", name, "cause")
        yield from listed("cause", signature.yields_to, "signatures", name, "yields_to")
        yield from listed("remedy", signature.ladder or (), "signatures", name, "ladder")
    for section in ("hangs", "doubts", "guesses"):
        for name, rule in getattr(policy, section).items():
            yield from listed("phase", rule.when.phase, section, name, "when", "phase")
            if section != "doubts":
                yield "cause", rule.cause or name, (section, name, "cause")
    for name, cause in policy.causes.items():
        if cause.after_oom_kill:
            yield "cause", cause.after_oom_kill, ("causes", name, "after_oom_kill")
        yield from listed("remedy", cause.ladder, "causes", name, "ladder")
        for stage, rungs in cause.ladder_while.items():
            yield from listed("remedy", rungs, "causes", name, "ladder_while", stage.value)
