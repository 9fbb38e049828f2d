"""Read the URLs of `--notify` and `--heartbeat`. Each is a secret, so no error quotes one.

Nor does an error quote a file's name, which may be a URL that lacks its scheme.
"""

import json
import os
import re
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from vllm_supervisor.model.states import UsageError

SENDER = (sys.executable, "-P", "-m", "vllm_supervisor.daemon.sender")
MAX_URLS = 16
_LONGEST_FILE = 2**16  # characters
_CHECK_TIMEOUT = 20  # seconds
_SCHEME = r"[A-Za-z][\w+.-]*://"
_URL = re.compile(rf"{_SCHEME}\S+")
_COMMA_BETWEEN = re.compile(rf"[,;](?=[\"']?{_SCHEME})")

Urls = tuple[str, ...]


def notify_urls(given: Sequence[str], folder: Path = Path()) -> Urls:
    """`given` has URLs and files of URLs. Raises UsageError."""
    urls = _read(given, folder)
    for place, is_known in enumerate(_known_to_apprise(urls) if urls else (), 1):
        if not is_known:
            raise UsageError(
                f"Apprise knows no service for {url_name(place, urls)}, or a part of it is "
                "missing; docs/notifications.md has the forms"
            )
    return urls


def heartbeat_urls(given: Sequence[str], folder: Path = Path()) -> Urls:
    urls = _read(given, folder)
    for place, url in enumerate(urls, 1):
        with suppress(ValueError):
            if (
                (parts := urlsplit(url)).scheme in ("http", "https")
                and parts.hostname
                and parts.port != 0
            ):
                continue
        raise UsageError(f"{url_name(place, urls)} must be an http or https address")
    return urls


def from_option(
    read: Callable[[Sequence[str]], Urls],
    option: str,
    given: Sequence[str],
    configured: Urls,
    variable: str,
) -> Urls:
    """The command line overrules the config file, and that the variable."""
    if not given and (configured or not os.environ.get(variable, "").strip()):
        return configured
    try:
        return read(given or [os.environ[variable]])
    except UsageError as error:
        raise UsageError(f"{option if given else variable}: {error}") from None


def url_name(place: int, urls: Sequence[str]) -> str:
    return "the URL" if len(urls) == 1 else f"URL {place}"


def _read(given: Sequence[str], folder: Path) -> Urls:
    urls: list[str] = []
    for text in map(str.strip, given):
        if "://" in text:
            urls += _urls_in(text)
        elif not text:
            raise UsageError("it is empty; give a URL, or a file that holds one")
        else:
            path = folder / os.path.expanduser(text)  # noqa: PTH111 - never raises
            urls += _urls_in_file(path)
    if len(distinct := tuple(dict.fromkeys(urls))) > MAX_URLS:
        raise UsageError(f"give {MAX_URLS} URLs at most")
    return distinct


def _urls_in_file(path: Path) -> list[str]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(_LONGEST_FILE + 1)
    except OSError as error:
        why = f"it is neither a URL (it lacks ://) nor a file to read ({error.strerror})"
        raise UsageError(why) from None
    except ValueError:
        raise UsageError("its file is not text in UTF-8") from None
    if len(text) > _LONGEST_FILE:
        raise UsageError(f"its file is longer than {_LONGEST_FILE:,} characters")
    if not (urls := list(_urls_in(text))):
        raise UsageError("its file holds no URL")
    return urls


def _urls_in(text: str) -> Iterator[str]:
    """White space or a comma separates URLs, which may be in quotes. A # begins a comment."""
    for number, line in enumerate(lines := text.splitlines(), 1):
        for word in _COMMA_BETWEEN.sub(" ", re.split(r"(?:^|\s)#", line)[0]).split():
            url = re.sub(r"""^(["'])(.*)\1$""", r"\2", word.removesuffix(","))
            if not _URL.fullmatch(url) or not url.isprintable():
                where = f"line {number}: " if len(lines) > 1 else ""
                raise UsageError(f"{where}expected URLs only; write a space in one as %20")
            yield url


def _known_to_apprise(urls: Sequence[str]) -> list[bool]:
    """A check that cannot be made must not keep a server down. The first message will tell."""
    with suppress(OSError, ValueError, subprocess.TimeoutExpired):
        request = json.dumps({"check": urls}).encode()
        done = subprocess.run(SENDER, input=request, capture_output=True, timeout=_CHECK_TIMEOUT)
        return list(json.loads(done.stdout))
    return []
