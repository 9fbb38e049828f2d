"""A command that is written as text. No message here repeats it: it may hold a secret."""

import re
import shlex

_CONTINUED = re.compile(r"\\[ \t]*\n|(?<=\s)\\\s")  # YAML may have joined the lines already
_QUOTED = re.compile(r"""'[^']*'|"(?:\\.|[^"\\])*"|\\.""", re.DOTALL)
_SHELL_SYNTAX = re.compile(r"(?<!\S)(?:#|\d?>|(?:<|[|&]{1,2})(?!\S))|;(?!\S)")
_MISREAD = {
    r"(?<![^\s=])[\u2018\u201c]": "curly quotes; use straight ones",
    r"(?<!\S)[\u2013\u2014\u2212]\w": "a long dash; use - or --",
    r"[^\S \t\r\n]": "a no-break space; use an ordinary one",
    r"\n[^\s-]": "a new line would only add arguments; join lines with \\, or use `sh -c`",
}


def split_command(command: object) -> object:
    """As a shell would split it. What only a shell could carry out is refused."""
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
