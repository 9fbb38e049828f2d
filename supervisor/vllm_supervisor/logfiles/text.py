"""Undo what terminals, forums and word processors do to a log line, and split lines that ran on."""

import html
import json
import re
from collections.abc import Iterator
from typing import Any

from vllm_supervisor.vllm.lines import LEVEL, PROCESS, TIME

# What terminals, forums and word processors leave in a line.
_ESCAPE = re.compile(
    r"\x1b(?:\[[0-?]*+[ -/]*+[@-~]|\][^\x07\x1b\r]*+(?:\x07|\x1b\\)|\([B0]|[78=>M])"
)
_PASTED_ESCAPE = re.compile(
    r"(?:\^\[|\\\\?(?:x1[bB]|033|u001[bB]|e)|#033|␛|�|←|<0x1b>|ESC)\[[0-9;?]{0,32}+[mAKJGhl]"
    r"|\[\d[0-9;]{0,32}+m(?!\])"  # "[5m]" is a duration
)
_PASTED_ESCAPE_HINT = re.compile(r"\[[0-9;?]{0,32}+(?:[mAKJG]|(?<=\d)[hl])")
_ODD_SPACE = re.compile("[\xa0\u2007\u202f]")
_ZERO_WIDTH = re.compile("[\u200b-\u200f\u2060]")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_CURLY_SINGLE = re.compile("[\u2018\u2019]")
_CURLY_DOUBLE = re.compile("[\u201c-\u201e]")
_ENTITY = re.compile(r"&(?:quot|apos|lt|gt|amp|#39|#34|#x27);")
_MARKDOWN_ESCAPE = re.compile(r"(?<!\\)\\([_*\[\]<>])")
_MARKDOWN_HINT = re.compile(r"(?<!\\)\\_|:\d\d \\\[")  # a regular expression has neither
_FENCE = re.compile(r"(?:```+|~~~(?=[a-z]))[\w-]*")  # a row of "~" may underline a traceback
_COLOUR = re.compile(r"\x1b\[[0-9;]*+m")

# Progress bars, and all that `without_invisibles` and `repaired` can change, each under a
# character that it must have.
# Looking for one character is many times quicker than looking for a pattern.
_DAMAGE = {
    "[": r"\[(?:\d[0-9;]*+m|(?<=[\[3>CbBe]\[)[0-9;?]*+[mAKJGhl]|(?<=it \[))",
    "%": r"%(?: ?\|| Completed)",
    "&": r"&#?\w++;",
    "\\": r"\\[_\[]",
    "`": "```",
    "~": "~~~[a-z]",
    "^": r"M(?<=\^M)(?!.)",
    "#": "#015",
    **{chr(code): chr(code) for code in (*range(32), 127) if chr(code) not in "\t\n"},
}
_UNICODE_DAMAGE = re.compile("[\x80-\xa0\u2007-\u202f\u2060␛�←]")

# vLLM's own records and progress bars.
RECORD_START = re.compile(rf"{PROCESS}|{LEVEL}(?: {TIME} |: )")
HEADER = re.compile(rf"(?:{PROCESS}){{0,8}}+{LEVEL} {TIME}")
_BAR = re.compile(  # a bar after a quotation mark is part of somebody's prompt
    rf"(?:{PROCESS}){{0,8}}+(?!{LEVEL}[ :])[^'\"|]{{0,200}}?\d(?:% ?\||% Completed|it \[)"
)
_BAR_END = re.compile(rf"(?:it/s|s/it|B/s)[^\[\]]{{0,80}}+\] *|(?={RECORD_START.pattern})")


def without_invisibles(text: str) -> str:
    """Remove escape sequences and unusual spaces, which would hide an envelope."""
    if "\x1b" in text:
        text = _ESCAPE.sub("", text)
    if _PASTED_ESCAPE_HINT.search(text):
        text = _PASTED_ESCAPE.sub("", text)
    if not text.isascii():
        text = _ZERO_WIDTH.sub("", _ODD_SPACE.sub(" ", text))
    return text.replace("&nbsp;", " ") if "&" in text else text


def without_colours(text: str) -> str:
    return _COLOUR.sub("", text) if "\x1b" in text else text


def damaged_lines(text: str) -> Iterator[int]:
    """Yield the index of each line that might hold a progress bar or need a repair."""
    patterns = [re.compile(pattern) for sign, pattern in _DAMAGE.items() if sign in text]
    for pattern in patterns if text.isascii() else [*patterns, _UNICODE_DAMAGE]:
        index = end = 0
        while found := pattern.search(text, end):
            yield (index := index + text.count("\n", end, found.start()))
            if (end := text.find("\n", found.start())) < 0:
                break


def repaired(text: str) -> str:
    """Undo the changes of forums and word processors, such as curly quotes and entities.

    Do not use it on valid JSON, where a straightened quote would end a string.
    """
    if not text.isprintable():
        text = _CONTROL.sub("", text)
    if not text.isascii():
        text = _CURLY_DOUBLE.sub('"', _CURLY_SINGLE.sub("'", text))
    if "&" in text:
        text = _ENTITY.sub(lambda entity: html.unescape(entity[0]), text)
    if "\\" in text and _MARKDOWN_HINT.search(text):
        text = _MARKDOWN_ESCAPE.sub(r"\1", text)
    if "`" in text or "~" in text:
        text = "" if _FENCE.fullmatch(text.strip()) else text.removeprefix("```")
    return text.removesuffix("^M").removesuffix("#015")  # a "\r", after `cat -v` or rsyslog


def split_after_bars(text: str) -> Iterator[str]:
    """Split off progress bars, which have no line ending and so run into the next line."""
    start = 0
    while (bar := _BAR.match(text, start)) and (end := _BAR_END.search(text, bar.end())):
        yield text[start : end.end()]
        start = end.end()
    yield text[start:]


def json_object(text: str) -> dict[str, Any]:
    """Return the fields of a JSON object, or none if the text is something else."""
    if not text.startswith("{"):
        return {}
    try:
        return dict(json.loads(text))
    except (ValueError, RecursionError):
        return {}


def split_json_record(fields: dict[str, Any], longest: int) -> Iterator[str]:
    """Yield one record for each line of a long one, which would not be JSON if cut short."""
    keys = ("asctime", "levelname", "process", "processName")
    kept = {key: fields[key] for key in keys if len(str(fields.get(key, " " * 80))) < 80}
    for line in f"{fields['message']}\n{fields.get('exc_info') or ''}".rstrip("\n").split("\n"):
        while len(record := json.dumps({**kept, "message": line})) > longest and line:
            line = line[: len(line) // 2]
        yield record
