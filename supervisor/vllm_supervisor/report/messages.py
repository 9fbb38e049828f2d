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
    | :(?=//|[a-z+-][\w+-]*:) | (?<!\w):(?=\d+:)  # a URL or an emoji
    | &(?=\w+;)             # an entity
    """,
    re.VERBOSE,
)
# Chats link a host's name or address even without a scheme, and `.py` is a country's domain.
_DOT_OF_A_HOST = re.compile(r"(?<=\w)[.\u3002\uff0e\uff61](?=[^\W\d]{2}|\d+\.\d+\.\d)")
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
    back_at = outage.serving_since or outage.notified_at
    length = duration(max(back_at - outage.began_at, 0))  # the clock may have been set back
    cause = summary.cause_and_ranks(incident) if incident else outage.cause
    title = {
        "opening": f"{who} is down: {cause}",
        "reminder": f"{who} is still failing after {length}: {cause}",
        "final": f"{who} stays down until you act: {cause}",
        "closing": f"{who} serves again after {length}",
        "stopping": f"{who} came back after {length}, but its supervisor is being stopped",
    }[order.kind]
    failures = "one failure" if outage.failures == 1 else f"{outage.failures} failures"
    since = f"since {timestamp(outage.began_at)}, with {failures}"
    rows: list[Row]
    if outage.is_over:
        served = duration(outage.notified_at - back_at)
        step = f"Nothing, if you meant to stop it. It had served for only {served}."
        if order.kind == "closing":
            step = summary.after_recovery(order.remedies)
        last = "last cause" if outage.failures > 1 else "cause"
        rows = [("outage", since), (last, cause), ("do now", step)]
        if incident:
            rows += summary.restart_rows(incident)
            rows += [("try", advice) for advice in incident["advice"] if order.remedies]
    else:
        assert incident
        first, *advice = summary.what_to_do(incident)
        seen, done = summary.what_happened(incident), summary.what_was_done(incident)
        rows = [first, ("cause", incident["summary"]), *seen, *done, *advice]
        rows.append(("outage", f"{since}; it lasts until a message says that it is over"))
    more = f"More: {command}"
    lines = _those_that_fit(map(_line, rows), _LONGEST - len(title) - len(more) - 2)
    level: Literal["success", "failure"] = "success" if outage.is_over else "failure"
    key = f"{target}/{outage.began_at:.6f}"  # without the host, which a new container renames
    return Message(title, "\n".join([*lines, more]), level, key)


def _line(row: Row) -> str:
    """Each begins with our label, so that a log's text cannot pass for a line of ours."""
    label, plain = row[0], printable(row[1]).strip().replace("`", "'")
    text = _MARKUP.sub(lambda found: chr(ord(found[0]) + _FULL_WIDTH), plain)
    if label in _FROM_THE_SERVER:
        text = _DOT_OF_A_HOST.sub("\N{ONE DOT LEADER}", text)
    elif text != plain:  # a command or a path would look right, and fail
        text += " (copy this from the incident)"
    return f"{label.capitalize()}: {text}"


def _those_that_fit(lines: Iterable[str], room: int) -> list[str]:
    """Never cut a line, as half a command is worse than none."""
    kept = []
    for line in lines:
        if len(line) < room:
            kept.append(line)
            room -= len(line) + 1
    return kept
