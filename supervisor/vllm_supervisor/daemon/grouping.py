"""This supervisor's place in a group, from its own options and vLLM's flags."""

import re
from dataclasses import dataclass
from pathlib import Path

from vllm_supervisor.model.errors import UsageError
from vllm_supervisor.model.nodes import MAX_NODES, NEEDS_HEADLESS, Membership
from vllm_supervisor.vllm.command import Command
from vllm_supervisor.vllm.settings import has_an_api_server

DEFAULT_PORT = 9848
SHORTEST_SECRET = 16
_LEADER = re.compile(r"(?:\[(?P<six>[\w:.%]+)\]|(?P<host>[\w.-]+))(?::(?P<port>[0-9]{1,5}))?")


@dataclass(frozen=True)
class GroupOptions:
    secret: Path
    size: int | None = None
    node: int | None = None
    leader: str | None = None

    def membership(self, command: Command | None) -> Membership:
        """A sidecar has no `command` yet. Raises UsageError."""
        size = _agreed("--nnodes", self.size, command)
        if not 2 <= size <= MAX_NODES:
            raise UsageError(f"a group has from 2 to {MAX_NODES} nodes, not {size}")
        serves = command is not None and has_an_api_server(command)
        node = _agreed("--node-rank", self.node, command, default=0 if serves else None)
        if not 0 <= node < size:
            raise UsageError(f"--node-rank must be from 0 to {size - 1}, not {node}")
        if node == 0 and command and command.switch("--headless"):
            raise UsageError("node 0 leads, so it must be the one with the API server")
        if node and serves:
            raise UsageError(NEEDS_HEADLESS)
        leader = self.leader or (command and command.value("--master-addr"))
        if not leader:
            raise UsageError("a group needs --leader, as no --master-addr is in sight")
        return Membership(size, node, *_host_and_port(leader), _read_secret(self.secret))


def _agreed(
    flag: str, ours: int | None, command: Command | None, default: int | None = None
) -> int:
    vllm = command.number(flag) if command else None
    if None not in (ours, vllm) and ours != vllm:
        raise UsageError(f"{flag} is {ours} for the supervisor and {vllm} for vLLM")
    for number in (ours, vllm, default):
        if number is not None:
            return number
    raise UsageError(f"a group needs {flag}, as vLLM's own is not in sight")


def _host_and_port(leader: str) -> tuple[str, int]:
    is_bare_ipv6 = leader.count(":") > 1 and not leader.startswith("[")
    found = _LEADER.fullmatch(f"[{leader}]" if is_bare_ipv6 else leader)
    if not found or not 0 < (port := int(found["port"] or DEFAULT_PORT)) < 2**16:
        raise UsageError(f"--leader takes HOST or HOST:PORT, not {leader!r}")
    return found["six"] or found["host"], port


def _read_secret(path: Path) -> bytes:
    """Without the line ends and marks that editors add, which may differ from node to node."""
    try:
        with path.open("rb") as file:
            secret = file.read(4096).removeprefix(b"\xef\xbb\xbf").strip()
    except OSError as error:
        raise UsageError(f"cannot read the file of --group-secret: {error.strerror}") from None
    if len(secret) < SHORTEST_SECRET:
        raise UsageError(
            f"{path} must hold at least {SHORTEST_SECRET} characters; try: openssl rand -hex 32"
        )
    return secret
