"""The flags of a launch, read back from the line in which vLLM prints its arguments."""

import ast
import json
import re
from collections.abc import Iterator, Mapping

from vllm_supervisor.model.launch import Launch

# An open quote runs to the end, or each escaped quote within it would start a search of its own.
_TOKEN = re.compile(r"""'(?:\\.|[^'\\])*+'?|"(?:\\.|[^"\\])*+"?|[][(){}<>,]""")
_PAIR = re.compile(r""" ?['"]?([a-z]\w*)['"]?(?:: ?|=)(.*)""")
_UNREADABLE = "{}"  # the flag was given, and its value is an object of vLLM's

Flags = Mapping[str, tuple[str, ...]]  # a switch has no values


def flags_in(pairs: str) -> Flags:
    """From `'name': value, ...` or `name=value, ...`."""
    flags: dict[str, tuple[str, ...]] = {}
    for pair in filter(None, map(_PAIR.fullmatch, _split(pairs))):
        name, value = pair[1].replace("_", "-"), _literal(pair[2])
        if isinstance(value, bool):
            flags[f"--{name}" if value else f"--no-{name}"] = ()
        elif isinstance(value, dict):
            flags[f"--{name}"] = (json.dumps(value, default=str, skipkeys=True),)
        elif value is not None and value != []:
            flags[f"--{name}"] = tuple(map(str, value if isinstance(value, list) else [value]))
    return flags


def launch_with(flags: Flags) -> Launch:
    """With no flags at all, a launch of which nothing is known."""
    model = (*flags.get("--model-tag", ()), *flags.get("--model", ()), "MODEL")[0]
    words = [word for flag, values in flags.items() for word in (flag, *values)]
    return Launch(("vllm", "serve", model, *words) if flags else ("vllm",))


def _split(pairs: str) -> Iterator[str]:
    """At the outermost commas. A pair that was cut short is left out."""
    depth = start = 0
    for token in _TOKEN.finditer(pairs):
        depth += (token[0] in "[({<") - (token[0] in "])}>")
        if depth < 0 or (depth == 0 and token[0] == ","):
            yield pairs[start : token.start()]
            start = token.end()
        if depth < 0:
            return


def _literal(text: str) -> object:
    try:
        value = ast.literal_eval(text)
        str(value)  # which refuses a number of thousands of digits
    except (ValueError, SyntaxError, TypeError, OverflowError, MemoryError, RecursionError):
        return _UNREADABLE
    return value
