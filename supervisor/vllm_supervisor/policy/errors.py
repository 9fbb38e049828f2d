"""Describe the mistakes in a policy or config file, in words that say how to correct them."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from difflib import get_close_matches
from typing import get_args, get_origin

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from vllm_supervisor.model.diagnosis import CoreCause
from vllm_supervisor.policy.document import Document, KeyPath, Mistake
from vllm_supervisor.policy.schema import Policy

MAX_MISTAKES = 50  # no more are listed, because each suggestion takes a search
_MAX_CHOICES = 500
_EXPECTED_MAP = "expected keys and values, each as KEY: VALUE"
_MESSAGES = {
    "missing": "this key is required",
    "dict_type": _EXPECTED_MAP,
    "model_type": _EXPECTED_MAP,
    "tuple_type": "expected a list",
    "string_type": "expected a single value; put it in quotes if it is meant as text",
    "bool_parsing": "expected true or false",
    "bool_type": "expected true or false",
    "int_parsing": "expected a whole number",
    "int_parsing_size": "this number is too large",
    "int_type": "expected a whole number",
    "float_parsing": "expected a number",
    "float_type": "expected a number",
    "json_type": "expected JSON text in single quotes",
}

Schemas = Mapping[str, type[BaseModel]]


def suggestion(word: object, choices: Collection[str]) -> str:
    choices = list(choices)[-_MAX_CHOICES:]  # the user's own come last
    if nearest := get_close_matches(str(word).lower(), choices, n=1, cutoff=0.55):
        return f"did you mean {nearest[0]!r}?"
    return f"choose from {', '.join(choices)}" if choices else "there is none to choose from"


def schema_mistakes(
    error: ValidationError, document: Document, schema: type[BaseModel], other_files: Schemas
) -> Iterator[Mistake]:
    problems = error.errors()
    misspelt_in = {p["loc"][:-1] for p in problems if p["type"] == "extra_forbidden"}
    for problem in problems:
        if problem["type"] == "missing" and problem["loc"][:-1] in misspelt_in:
            continue  # most likely the same mistake
        key = tuple(part for part in problem["loc"] if part != "[key]")
        unknown = problem["type"] == "extra_forbidden"
        message = _unknown_key(key, schema, other_files) if unknown else _describe(problem)
        yield document.mistake(key, message)


def _unknown_key(key: KeyPath, schema: type[BaseModel], other_files: Schemas) -> str:
    name, valid = str(key[-1]), valid_keys(key[:-1], schema)
    if "." in name and (section := name.partition(".")[0]) in valid:
        return f"unknown key; write `{section}:` and indent the rest on the next line"
    if not get_close_matches(name, valid, cutoff=0.8):
        for file, other in {**other_files, "the file, without an indent": schema}.items():
            if name in valid_keys((), other):
                return f"unknown key; it belongs at the top of {file}"
    return f"unknown key; {suggestion(name, valid)}"


def _describe(problem: ErrorDetails) -> str:
    match problem["type"]:
        case "enum" if not isinstance(problem["input"], str):
            return "expected a single value"
        case "enum":
            choices = re.findall(r"'([^']+)'", problem["ctx"]["expected"])
            return f"unknown value {problem['input']!r}; {suggestion(problem['input'], choices)}"
        case "value_error":
            return str(problem["ctx"]["error"])
        case kind:
            return _MESSAGES.get(kind, problem["msg"].replace("Input should", "must"))


def valid_keys(key: KeyPath, schema: type[BaseModel] = Policy) -> list[str]:
    """Return the fixed keys of the section at `key`, or none if the user chooses the keys."""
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
    """Compile the pattern sets, so that one that is too large fails before the first log line."""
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
    """Find references to causes, remedies, phases and groups that do not exist."""
    for core in CoreCause:
        if core not in policy.causes:
            yield document.mistake(("causes", core.value), "every policy must define this cause")
    for kind, name, key in _references(policy):
        section = {"cause": "causes", "remedy": "remedies", "phase": "phases"}[kind]
        if name in (known := getattr(policy, section)):
            continue
        if (section, name) in document.places:
            user = ".".join(part for part in key if isinstance(part, str))
            yield document.mistake((section, name), f"is removed, but {user} still names it")
        else:
            yield document.mistake(key, f"unknown {kind} {name!r}; {suggestion(name, known)}")
    groups = {g for entry in policy.signatures.values() for p in entry.match for g in p.groups}
    for name, remedy in policy.remedies.items():
        for setting, formula in remedy.compute.items():
            key = ("remedies", name, "compute", setting, "captured")
            if formula.captured and formula.captured not in groups:
                hint = suggestion(formula.captured, sorted(groups))
                yield document.mistake(key, f"no signature has a group of this name; {hint}")


def _references(policy: Policy) -> Iterator[tuple[str, str, KeyPath]]:
    """Yield each use of an id: its kind, the id, and the key that holds it."""

    def listed(kind: str, names: Iterable[str], *key: str) -> list[tuple[str, str, KeyPath]]:
        return [(kind, name, (*key, index)) for index, name in enumerate(names)]

    yield from listed("remedy", policy.allow, "allow")
    yield from listed("remedy", policy.recovery.last_resort, "recovery", "last_resort")
    for name, signature in policy.signatures.items():
        yield from listed("cause", signature.yields_to, "signatures", name, "yields_to")
    for section in ("signatures", "exceptions"):
        for name, symptom in getattr(policy, section).items():
            yield "cause", symptom.cause, (section, name, "cause")
            yield from listed("remedy", symptom.ladder or (), section, name, "ladder")
    if policy.failed_responses:
        yield "cause", policy.failed_responses.cause, ("failed_responses", "cause")
    for section in ("hangs", "doubts", "guesses", "warnings"):
        for name, rule in getattr(policy, section).items():
            yield from listed("phase", rule.when.phase, section, name, "when", "phase")
            if section in ("hangs", "guesses"):
                yield "cause", rule.cause or name, (section, name, "cause")
    for name, hook in policy.hooks.items():
        yield from listed("cause", hook.causes, "hooks", name, "causes")
    for name, cause in policy.causes.items():
        for key in ("after_oom_kill", "while_waiting", "with_requests", "with_one_rank"):
            if instead := getattr(cause, key):
                yield "cause", instead, ("causes", name, key)
        yield from listed("remedy", cause.ladder, "causes", name, "ladder")
        for stage, rungs in cause.ladder_while.items():
            yield from listed("remedy", rungs, "causes", name, "ladder_while", stage.value)
