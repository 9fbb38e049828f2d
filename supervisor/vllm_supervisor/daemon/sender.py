"""Send one message through Apprise, or check URLs, in a process that ends afterwards.

Apprise takes 40 MiB, and its calls block. Apart from the daemon it costs nothing while all is well,
and can be killed. The request comes as JSON on standard input, as any user can read a command line.
The answer is JSON on standard output. It quotes nothing of Apprise's, whose errors may show a URL.
"""

import json
import logging
import re
import sys
from http import HTTPStatus
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import requests
from apprise import Apprise, AppriseAsset, NotifyBase

_READ_TIMEOUT = 30  # seconds; after Apprise's own 4, a slow service would get each message again
# A redirect turns a POST into a GET, which would lose the message and report success.
_ASSET = AppriseAsset(
    app_id="vllm-supervisor",
    app_desc="vllm-supervisor",
    image_url_mask="",
    image_url_logo="",
    http_redirects=False,
)


def _service_at(url: str) -> NotifyBase | None:
    try:
        urlsplit(url)
    except ValueError:
        return None
    return Apprise.instantiate(url, _ASSET)


def _is_webhook(url: str) -> bool:
    """Any HTTP URL that is no known service's is taken for a webhook that wants JSON."""
    try:
        requests.Request("POST", url).prepare()
    except ValueError:
        return False
    return urlsplit(url).scheme in ("http", "https")


def _post(url: str, message: dict[str, str]) -> str | None:
    """Apprise's own `json://` would rewrite the path and the query, and so break a signed URL."""
    body = {"title": message["title"], "message": message["body"], "type": message["level"]}
    try:
        reply = requests.post(url, json=body, timeout=_READ_TIMEOUT, allow_redirects=False)
    except OSError:
        return "it cannot be reached"
    status = reply.status_code
    return None if status < HTTPStatus.MULTIPLE_CHOICES else f"it answers with status {status}"


def _send(url: str, message: dict[str, str]) -> dict[str, str | None]:
    if not (service := _service_at(url)):
        if _is_webhook(url):
            return {"service": "JSON", "problem": _post(url, message)}
        return {"service": None, "problem": "Apprise does not understand this URL"}
    given = dict(parse_qsl(urlsplit(url).query))
    if "rto" not in given:
        service.socket_read_timeout = _READ_TIMEOUT
    if service.secure_protocol == "pagerduty":  # or the closing message would page once more
        defaults = {"action": "map", "dedup": message["key"]}
        vars(service).update({name: defaults[name] for name in defaults.keys() - given.keys()})
    sent = Apprise(service).notify(message["body"], message["title"], message["level"], "text")
    said = " ".join(entry.message for entry in sent.logs())
    return {"service": str(service.service_name), "problem": None if sent else _problem(said)}


def _problem(said: str) -> str:
    if status := re.search(r"error=(\d{3})\b", said):
        return f"it answers with status {status[1]}"
    return "it cannot be reached" if "connection error" in said.lower() else "it takes no message"


def _answer(request: dict[str, Any]) -> object:
    if "check" in request:
        return [_service_at(url) is not None or _is_webhook(url) for url in request["check"]]
    return _send(request["url"], request["message"])


if __name__ == "__main__":
    logging.getLogger("apprise").propagate = False
    print(json.dumps(_answer(json.load(sys.stdin))))
