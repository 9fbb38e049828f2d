#!/usr/bin/env python3
"""A hook that posts the incident to a Slack-style incoming webhook. See docs/config.md.

It keeps to the standard library of Python 3.8, as the host's Python may be older than ours.
"""

from __future__ import annotations

import json
import os
import re
import shlex
import socket
import ssl
import sys
import time
import urllib.request
from collections.abc import Iterator
from contextlib import suppress
from http.client import HTTPException, InvalidURL
from pathlib import Path
from typing import Any
from urllib.error import HTTPError

# Three tries, which together fit a hook's default timeout.
PAUSES = (0, 1, 3)
SECONDS_A_TRY = 7
# A section may have 3,000 characters, and Slack refuses the whole message for one more.
LINE_LENGTH = 400
LINES_A_SECTION = 5
QUOTES = 3

ACTIONS = {"restart": "restarting", "fallback": "falling back", "give-up": "giving up"}
# What mentions and links begin with, in case a service reads plain text as markup after all.
DEFUSED = {
    "<": "\N{SINGLE LEFT-POINTING ANGLE QUOTATION MARK}",
    "@": "(at)",
    "://": "[:]//",
}


def plain(text: str) -> str:
    """On one line, so that a log cannot pass for a line of ours."""
    text = " ".join("".join(c if c.isprintable() else " " for c in text).split())
    for live, harmless in DEFUSED.items():
        text = text.replace(live, harmless)
    return text if len(text) <= LINE_LENGTH else text[: LINE_LENGTH - 3] + "..."


def duration(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 120 else f"{seconds / 60:.0f} min"


def headline(incident: dict[str, Any], host: str) -> str:
    """All that a phone shows. It holds names only, and nothing from a log."""
    who, event, cause = f"{incident['target']} on {host}", incident["event"], incident["cause"]
    if event == "before-relaunch":
        return f"{who} is being relaunched" + (f" after {cause}" if cause else " on request")
    if event == "recovery":
        seconds = incident.get("outage_seconds")
        after = "" if seconds is None else f" after {duration(seconds)}"
        return f"\N{LARGE GREEN CIRCLE} {who} serves again{after} ({cause})"
    if ranks := incident["ranks"]:
        cause += f", rank{'s' if len(ranks) > 1 else ''} {' '.join(map(str, ranks))}"
    if event == "give-up":
        return f"\N{LARGE RED CIRCLE} {who} is down and needs a person ({cause})"
    action = ACTIONS.get(incident["action"], incident["action"])
    return f"\N{LARGE ORANGE CIRCLE} {who} failed ({cause}); {action}"


def sections(incident: dict[str, Any]) -> Iterator[list[str]]:
    event, remedies = incident["event"], ", ".join(incident.get("remedies", ()))
    if event == "before-relaunch" or (event == "verdict" and incident["action"] == "give-up"):
        return  # the details are in the message before or after this one
    if event == "recovery":
        yield [f"It runs on a fallback: {remedies}." if remedies else "It runs as you gave it."]
    else:
        decided = "Gave up" if event == "give-up" else "Next"
        yield [
            incident["summary"],
            f"Seen: {incident['reason']}",
            f"{decided}: {incident['action_reason']}",
            f"Remedies in effect: {remedies}" if remedies else "",
        ]
        quotes = [quote["text"] for quote in incident["evidence"]]
        yield [f"Log: {text}" for text in quotes if text not in incident["reason"]][:QUOTES]
    if event == "give-up":  # until then, there is nothing for a person to do
        yield [f"Try: {advice}" for advice in incident["advice"]]
    began = time.gmtime(incident.get("outage_began_at") or incident["at"])
    yield [
        time.strftime("The outage began at %Y-%m-%d %H:%M:%S UTC.", began),
        f"More: {shlex.join(lookup(incident['id']))}",
    ]


def lookup(number: int | None) -> list[str]:
    command = ["vllm-supervisor", "incidents", *([] if number is None else [str(number)])]
    # A unit has this variable, and the shell of whoever reads the message does not.
    folder = os.environ.get("STATE_DIRECTORY")
    return [*command, "--state-dir", folder] if folder else command


def message(incident: dict[str, Any], host: str) -> dict[str, Any]:
    title = plain(headline(incident, host))
    texts = [title]
    for lines in sections(incident):
        texts.append("\n".join(plain(line) for line in lines[:LINES_A_SECTION] if line))
    blocks = [
        {"type": "section", "text": {"type": "plain_text", "text": text, "emoji": False}}
        for text in texts
        if text
    ]
    return {"text": title, "blocks": blocks, "mrkdwn": False, "unfurl_links": False}


def webhook_url() -> str:
    url = os.environ.get("CHAT_WEBHOOK_URL", "")
    if file := os.environ.get("CHAT_WEBHOOK_URL_FILE"):
        try:
            url = Path(file).read_text(encoding="utf-8-sig", errors="replace")
        except OSError as error:  # without the name, which may be the URL in the wrong variable
            sys.exit(f"cannot read the file that CHAT_WEBHOOK_URL_FILE names: {error.strerror}")
    if not re.fullmatch(r"https?://[!-~]+", url.strip()):
        sys.exit("give one http(s) URL, in CHAT_WEBHOOK_URL or the file CHAT_WEBHOOK_URL_FILE")
    return url.strip()


class NoRedirects(urllib.request.HTTPRedirectHandler):
    """urllib would follow with a GET, and so lose the message and report success."""

    def redirect_request(self, *_: Any, **__: Any) -> None:
        return None


def post(url: str, body: bytes) -> None:
    """No error's own text is passed on: several of them quote the URL."""
    opener = urllib.request.build_opener(NoRedirects)
    headers = {"Content-Type": "application/json", "User-Agent": "vllm-supervisor"}
    for pause in PAUSES:
        time.sleep(pause)
        try:
            opener.open(urllib.request.Request(url, body, headers), timeout=SECONDS_A_TRY).close()
            return
        except HTTPError as error:
            problem = f"the webhook answered {error.code}{error_word(error, url)}"
            if error.code != 429 and error.code < 500:
                break
        except (InvalidURL, ValueError):
            sys.exit("the webhook's URL is malformed")
        except (OSError, HTTPException) as error:
            problem = f"cannot reach the webhook: {kind_of(getattr(error, 'reason', error))}"
    sys.exit(problem)


def error_word(error: HTTPError, url: str) -> str:
    """Slack explains a refusal in a word, such as no_service."""
    with suppress(OSError, HTTPException):
        word = error.read(100).decode(errors="replace").strip()
        if re.fullmatch(r"[a-z_]{1,40}", word) and word not in url:
            return f" ({word})"
    return ""


def kind_of(error: object) -> str:
    if isinstance(error, OSError) and error.strerror and not isinstance(error, ssl.SSLError):
        return error.strerror
    return type(error).__name__


def main() -> None:
    url, host = webhook_url(), os.environ.get("CHAT_HOST_NAME") or socket.gethostname()
    try:
        body = message(json.load(sys.stdin.buffer), host)
    except (ValueError, KeyError, TypeError) as error:
        sys.exit(f"standard input is not an incident with its event: {error}")
    post(url, json.dumps(body).encode())


if __name__ == "__main__":
    main()
