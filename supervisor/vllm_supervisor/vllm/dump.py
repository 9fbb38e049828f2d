"""Read the requests out of the scheduler output that an engine logs when a step fails.

Clients' strings stand in it as Python literals, which are skipped. But the id of a new request has
no quotes, so it can imitate whatever follows it. vLLM prints every id again in a table further on,
and a dump is believed only if the two agree. Where a cut has removed that table, nothing tells
such an id from real requests, so only ids, numbers and known names are ever taken from a dump.
"""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from vllm_supervisor.model.diagnosis import StepRequest

CANARY_ID = "vllm-supervisor-"  # 32 hex digits follow, and vLLM adds text on both sides
_CANARY = re.compile(CANARY_ID + "[0-9a-f]{32}")

_START = "SchedulerOutput(scheduled_new_reqs=["
_NEW = re.compile(r"(?:, ?)?NewRequestData\(req_id=")
_AFTER_ID = ",prompt_token_ids_len="
_CACHED = re.compile(r"\], ?scheduled_cached_reqs=CachedRequestData\(")
_TABLE = re.compile(r", ?num_scheduled_tokens=\{(.*?)\}, ?total_num_scheduled_tokens=", re.S)
_AFTER_KEY = re.compile(r": \d+(?:, ?|\Z)")
_TOKEN = re.compile(r"""'(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?|[][(){},]""", re.S)
_ESCAPE = re.compile(r"\\(x[0-9a-f]{2}|u[0-9a-f]{4}|U00(?:0[0-9a-f]|10)[0-9a-f]{4}|.)")
_CONTROLS = {"n": "\n", "r": "\r", "t": "\t"}
_INTEGER = re.compile(r"-?\d{1,20}", re.A)
_FLOAT = re.compile(r"-?\d{1,20}(\.\d{1,20})?(e[-+]\d{1,3})?", re.A)
_UNSET = ("None", "[]", "{}")

Defaults = Mapping[str, Sequence[str]]  # for each setting, as vLLM prints them


class _Items(NamedTuple):
    """What stands between a pair of brackets, split at its commas."""

    whole: list[str]
    cut: str  # the item in which the text ends, if the closing bracket never comes
    end: int | None  # after the closing bracket


def read_dump(text: str, defaults: Defaults, *, is_cut: bool) -> tuple[list[StepRequest], int]:
    """Return clients' requests with their raw ids, and how many more the text shows a part of."""
    if not text.startswith(_START):
        return [], 0
    requests: list[StepRequest] = []
    at: int | None = len(_START)
    partial = 0
    while at is not None and (opening := _NEW.match(text, at)):
        if (id_end := text.find(_AFTER_ID, opening.end())) < 0:
            at, partial = None, 1
            break
        fields = _items(text, id_end + 1)
        requests.append(_new_request(text[opening.end() : id_end], fields, defaults))
        at = fields.end
    if at is not None and (opening := _CACHED.match(text, at)):
        fields = _items(text, opening.end())
        cached, partial = _cached_requests(fields)
        requests += cached
        at = fields.end
    rest = "" if at is None else text[at:]
    table = _TABLE.match(rest)
    agrees = _lists_exactly(table[1], requests) if table else is_cut
    if not agrees or _AFTER_ID in rest or _CACHED.search(rest):
        return [], 0
    return [request for request in requests if not _CANARY.search(request.id)], partial


def _items(text: str, start: int) -> _Items:
    """Split from just after an opening bracket."""
    items, depth = [], 0
    for token in _TOKEN.finditer(text, start):
        mark = token[0]
        depth += (mark in "([{") - (mark in ")]}") if len(mark) == 1 else 0
        if depth < 0 or (depth == 0 and mark == ","):
            items.append(text[start : token.start()].strip())
            start = token.end()
        if depth < 0:
            return _Items([item for item in items if item], "", start)
    return _Items(items, text[start:].strip(), None)


def _by_name(fields: _Items) -> dict[str, str]:
    """Return the values of `name=value` items. A cut one counts only if it opens a structure."""
    value = fields.cut.partition("=")[2]
    is_structure = re.match(r"\w*[\[({][^\])}]", value)
    pairs = (item.partition("=") for item in (*fields.whole, *[fields.cut] * bool(is_structure)))
    return {name: value for name, _, value in pairs}


def _inside(value: str, opening: str) -> _Items:
    return _items(value, len(opening)) if value.startswith(opening) else _Items([], "", None)


def _new_request(request_id: str, fields: _Items, defaults: Defaults) -> StepRequest:
    own = _by_name(fields)
    settings = _by_name(_inside(own.get("sampling_params", ""), "SamplingParams(")) | own
    prompt = _count(own.get("prompt_token_ids_len"))
    # Model Runner V2 lists a preempted request as new, with its output added to what it prefills.
    prefill = _count(own.get("prefill_token_ids_len"))
    return StepRequest(
        request_id,
        is_new=prompt is None or prefill is None or prefill <= prompt,
        prompt_tokens=prompt,
        computed_tokens=_count(own.get("num_computed_tokens")),
        sampling={
            name: _value(text)
            for name, text in settings.items()
            if name in defaults and not _is_default(text, defaults[name])
        },
    )


def _cached_requests(fields: _Items) -> tuple[list[StepRequest], int]:
    named = _by_name(fields)
    ids = _inside(named.get("req_ids", ""), "[")
    computed = dict(enumerate(_inside(named.get("num_computed_tokens", ""), "[").whole))
    requests = [
        StepRequest(_unquoted(literal), is_new=False, computed_tokens=_count(computed.get(place)))
        for place, literal in enumerate(ids.whole)
    ]
    return requests, int(bool(ids.cut))


def _lists_exactly(table: str, requests: Iterable[StepRequest]) -> bool:
    """Compare `id: tokens, ...` in any order. An id may hold the separator, so both are split."""
    expected = "".join(f"{request.id}: 0, " for request in requests)
    return sorted(_AFTER_KEY.split(table)) == sorted(_AFTER_KEY.split(expected))


def _unquoted(literal: str) -> str:
    def character(escape: re.Match[str]) -> str:
        code = escape[1]
        return chr(int(code[1:], 16)) if code[1:] else _CONTROLS.get(code, code)

    return _ESCAPE.sub(character, literal[1:-1])


def _count(text: str | None) -> int | None:
    return int(text) if text and _INTEGER.fullmatch(text) and text[0] != "-" else None


def _value(text: str) -> bool | int | float:
    """Return a number or a switch as it is. Of anything else, say only that it is set."""
    if _INTEGER.fullmatch(text):
        return int(text)
    if _FLOAT.fullmatch(text) and math.isfinite(float(text)):
        return float(text)
    return text != "False"


def _is_default(text: str, defaults: Sequence[str]) -> bool:
    if text in _UNSET or text in defaults:
        return True
    numbers = (float(default) for default in defaults if _FLOAT.fullmatch(default))
    return bool(_FLOAT.fullmatch(text)) and float(text) in numbers
