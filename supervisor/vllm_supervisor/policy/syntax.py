"""Faults in a file's text, before it has keys and values. Each is a line and a message."""

import re

import yaml

from vllm_supervisor.policy.bounds import BoundedLoader, Refused

LONGEST_VALUE = 32_000  # characters

Fault = tuple[int, str]

_TYPOGRAPHY = {
    r"^(?: *|[^#'\"\n]*[:-])\xa0": "a no-break space; use an ordinary one",
    r"^[^#'\"\n]*(?:: |- |\[)[\u2018\u201c]": "curly quotes; use straight ones",
    r"^[^#\n]*[\u200b\u2060\ufeff]": "an invisible character; type the line again",
    r"^```": "a Markdown fence; remove this line",
}
_TAGS = {
    f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "null", "seq", "map")
}
_A_TAG = "tags are not read; put a value that begins with ! in quotes"
# In place of PyYAML's words, which are obscure or quote what may be a secret.
_PROBLEMS = {
    r"'\t'": "a tab; use spaces",
    "undefined alias": "an alias without an anchor; put a value that begins with * in quotes",
    "duplicate anchor": "an anchor is set twice; put a value that begins with & in quotes",
    "tag handle": _A_TAG,
    "scanning a tag": _A_TAG,
    "unknown escape": "a backslash in double quotes; put patterns and paths in 'single quotes'",
    "another document": "a second document; remove this ---",
    "mapping values": "a colon out of place; check the indent, and quote a value that holds ': '",
    "could not find expected ':'": "expected KEY: VALUE, with a space after the colon",
    "scanning a quoted scalar found unexpected": "a quote is not closed",
}
_NOTICED_LATE = ("while scanning a simple key", "while scanning a quoted scalar")


def typography_fault(text: str) -> Fault | None:
    """What a web page or a word processor did to the syntax. YAML would misread it silently."""
    for pattern, problem in _TYPOGRAPHY.items():
        if found := re.search(pattern, text, re.MULTILINE):
            return text.count("\n", 0, found.end()) + 1, problem
    return None


class StrictLoader(BoundedLoader):
    """Our reader would drop a tag from its value in silence."""

    def get_event(self) -> yaml.Event:
        event = super().get_event()
        if (tag := getattr(event, "tag", None)) and tag not in _TAGS:
            raise Refused(event, _A_TAG)
        if isinstance(event, yaml.ScalarEvent) and len(event.value) > LONGEST_VALUE:
            raise Refused(event, f"a key or value may have {LONGEST_VALUE:,} characters at most")
        return event


def parser_fault(error: yaml.MarkedYAMLError) -> Fault:
    mark = error.context_mark if error.context in _NOTICED_LATE else error.problem_mark
    return mark.line + 1 if mark else 1, f"not YAML: {_problem(error)}"


def _problem(error: yaml.MarkedYAMLError) -> str:
    for sign, problem in _PROBLEMS.items():
        if sign in f"{error.context} {error.problem}":
            return problem
    begun = error.context_mark
    context = f" ({error.context}, line {begun.line + 1})" if error.context and begun else ""
    return f"{error.problem}{context}; check the indent, and quote a value with punctuation"
