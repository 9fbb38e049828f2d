"""Word a message about an outage, for a chat, a pager or an e-mail.

Apprise escapes text only for the services that it knows to read markup, and many others find links
and mentions in plain text. So each character that could begin one is replaced here by a look-alike,
which a search engine turns back into the original.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from vllm_supervisor.model.actions import Notify
from vllm_supervisor.model.states import duration
from vllm_supervisor.report import summary
from vllm_supervisor.report.summary import Row
from vllm_supervisor.report.text import Record, printable, timestamp

_LONGEST = 1000  # characters with the title; PagerDuty takes 1,024
_FULL_WIDTH = 0xFEE0  # from an ASCII character to its full-width form
_MARKUP = re.compile(
    r"""[@<*~|#$\\]
    | \](?=\()              # a link's text
    | _(?![^\W_])           # the end of an emphasis
    | :(?=//|[a-z+-][\w+-]*:)  # a URL or an emoji
    | &(?=\w+;)             # an entity
    """,
    re.VERBOSE,
)
# Chats link a host's name or address even without a scheme.
_DOT_OF_A_HOST = re.compile(r"(?<=\w)\.(?:(?!py\b(?![/.?]))(?=[^\W\d]{2})|(?=\d+\.\d+\.\d))")
_FROM_THE_SERVER = ("seen", "stuck in", "raised in", "kernel")


@dataclass(frozen=True)
class Message:
    title: str  # all that a phone shows; it holds names only
    body: str
    level: Literal["failure", "success", "info"]
    key: str  # the same for the messages of one outage, so that a pager can resolve its page


def trial_message(host: str) -> Message:
    body = "Nothing is wrong. Messages about outages will come this way."
    return Message(f"Trial message from vllm-supervisor on {host}", body, "info", f"{host}/trial")


def outage_message(
    order: Notify, target: str, host: str, incident: Record | None, command: str
) -> Message:
    """`command` is the one that shows the incident."""
    outage, who = order.outage, f"{target} on {host}"
    length = duration((outage.serving_since or outage.notified_at) - outage.began_at)
    cause = summary.cause_and_ranks(incident) if incident else outage.cause
    title = {
        "opening": f"{who} is down: {cause}",
        "reminder": f"{who} is still failing after {length}: {cause}",
        "final": f"{who} stays down until you act: {cause}",
        "closing": f"{who} serves again after {length}",
    }[order.kind]
    failures = "one failure" if outage.failures == 1 else f"{outage.failures} failures"
    history = [("outage", f"since {timestamp(outage.began_at)}, with {failures}")]
    rows: list[Row]
    if order.kind == "closing":
        last = "last cause" if outage.failures > 1 else "cause"
        rows = [*history, (last, cause), ("do now", summary.after_recovery(order.remedies))]
        rows += summary.restart_rows(incident) if incident else ()
    else:
        assert incident
        step, *advice = summary.what_to_do(incident)
        seen, done = summary.what_happened(incident), summary.what_was_done(incident)
        rows = [step, ("cause", incident["summary"]), *seen, *done, *advice]
        rows += history if order.kind != "opening" else ()
    more = f"More: {command}"
    lines = _those_that_fit(map(_line, rows), _LONGEST - len(title) - len(more) - 2)
    level: Literal["success", "failure"] = "success" if order.kind == "closing" else "failure"
    key = f"{host}/{target}/{outage.began_at:.0f}"
    return Message(title, "\n".join([*lines, more]), level, key)


def _line(row: Row) -> str:
    """Each begins with our label, so that a log's text cannot pass for a line of ours."""
    label, text = row
    text = _MARKUP.sub(lambda found: chr(ord(found[0]) + _FULL_WIDTH), printable(text).strip())
    if label in _FROM_THE_SERVER:  # the others may hold a file's name that is to be copied
        text = _DOT_OF_A_HOST.sub("\N{ONE DOT LEADER}", text)
    return f"{label.capitalize()}: " + text.replace("`", "'")


def _those_that_fit(lines: Iterable[str], room: int) -> list[str]:
    """Never cut a line, as half a command is worse than none."""
    kept = []
    for line in lines:
        if len(line) < room:
            kept.append(line)
            room -= len(line) + 1
    return kept
