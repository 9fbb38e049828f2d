"""vLLM's version numbers."""

import re

from vllm_supervisor.model.launch import Version


def parse_version(text: str | None) -> Version | None:
    """None if unknown. A build without git tags calls itself 0.1.devN, whatever its age."""
    match = re.match(r"v?(\d{1,6})\.(\d{1,6})(?:\.(\d{1,6}))?", text or "")
    version = tuple(int(part or 0) for part in match.groups()) if match else ()
    return version if version >= (0, 2) else None


def within(version: Version | None, since: Version | None, before: Version | None) -> bool:
    """An unknown version is taken to be a recent one."""
    if version is None:
        return before is None
    return (since is None or version >= since) and (before is None or version < before)
