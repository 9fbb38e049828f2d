"""Undoes what terminals, forums and word processors do to a line."""

import html
import re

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


def without_invisibles(text: str) -> str:
    """What would hide an envelope: escape sequences and unusual spaces."""
    if "\x1b" in text:
        text = _ESCAPE.sub("", text)
    if _PASTED_ESCAPE_HINT.search(text):
        text = _PASTED_ESCAPE.sub("", text)
    if not text.isascii():
        text = _ZERO_WIDTH.sub("", _ODD_SPACE.sub(" ", text))
    return text.replace("&nbsp;", " ") if "&" in text else text


def repaired(text: str) -> str:
    """As it was printed. Not for valid JSON, whose strings a straightened quote would end."""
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
