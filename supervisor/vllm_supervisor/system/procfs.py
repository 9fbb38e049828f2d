"""Read facts about processes from /proc.

psutil is not used, because its start times follow the wall clock. Ours must identify a process
across restarts of the supervisor and steps of the clock.
"""

import ipaddress
import os
import re
import struct
import time
from contextlib import ExitStack, suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple

from vllm_supervisor.model.launch import Endpoint
from vllm_supervisor.model.observations import ProcessSample

_TICKS = os.sysconf("SC_CLK_TCK")
_PAGE = os.sysconf("SC_PAGE_SIZE")
_LISTEN, _ESTABLISHED = b"0A", b"01"  # states of TCP sockets
_CONNECTED = b"03"  # a state of Unix sockets
_STATUS = {"R": "running", "D": "disk-sleep", "T": "stopped", "t": "traced", "Z": "exiting"}


class Stat(NamedTuple):
    pid: int
    parent: int
    session: int
    started: int  # clock ticks after boot; with the pid, a process's identity
    state: str
    cpu_ticks: int
    resident_pages: int
    name: bytes  # the first 15 bytes of its program's name, or of its title


def all_pids() -> set[int]:
    return {int(name) for name in os.listdir("/proc") if name.isdigit()}  # noqa: PTH208 - faster


def boot_id() -> str:
    return _read("sys/kernel/random/boot_id").decode().strip()


def stat(pid: int) -> Stat | None:
    """Read /proc/PID/stat, which cannot block. Returns None if it has ended, reaped or not."""
    fields = _stat_fields(_read_short(f"{pid}/stat"))
    return Stat(pid, *fields) if fields else None


@lru_cache(1024)  # those of a process at rest stay the same
def _stat_fields(text: bytes) -> tuple[int, int, int, str, int, int, bytes] | None:
    head, _, rest = text.rpartition(b") ")
    fields = rest.split()
    # A zombie whose other threads still run holds its memory and its GPU.
    if len(fields) < 22 or (fields[0] in b"ZX" and int(fields[17]) <= 1):
        return None
    parent, session, started, resident_pages = (int(fields[place]) for place in (1, 3, 19, 21))
    state, cpu_ticks = fields[0].decode(), sum(map(int, fields[11:15]))
    return parent, session, started, state, cpu_ticks, resident_pages, head.partition(b"(")[2]


def identity(pid: int) -> tuple[int, int] | None:
    """Return the pid with its start time, or None if it has ended."""
    return (pid, now.started) if (now := stat(pid)) else None


def is_alive(pid: int, started: int) -> bool:
    """Whether that very process is alive, rather than a later one with its pid."""
    now = stat(pid)
    return now is not None and now.started == started


def sample(process: Stat, known_command: str | None = None) -> ProcessSample:
    """May block, unless the command is given."""
    words = command(process.pid) if known_command is None else known_command
    return _sample(process, _io_counters(process.pid, _run_time(process.pid)), words)


def _run_time(pid: int) -> int:
    """Return the nanoseconds that the process has run, or else a number that keeps changing."""
    try:
        return time.clock_gettime_ns(~pid << 3 | 2)  # the clock that clock_getcpuclockid(3) gives
    except OSError:
        return time.monotonic_ns()


@lru_cache(1024)  # a process that has not run has done no I/O
def _io_counters(pid: int, _run_time: int) -> bytes:
    return _read_short(f"{pid}/io")


@lru_cache(1024)  # so that a recording holds one copy of a process that is at rest
def _sample(process: Stat, counters: bytes, command: str) -> ProcessSample:
    pairs = (line.split(b": ") for line in counters.splitlines())
    io = {name: int(value) for name, value in pairs}
    return ProcessSample(
        pid=process.pid,
        parent=process.parent,
        started=process.started / _TICKS,
        command=command,
        status=_STATUS.get(process.state, "sleeping"),
        cpu_seconds=process.cpu_ticks / _TICKS,
        # rchar sees network file systems, read_bytes sees mapped files.
        read_bytes=io.get(b"rchar", 0) + io.get(b"read_bytes", 0),
        # Not wchar, which counts the log.
        written_bytes=io.get(b"write_bytes", 0),
        output_bytes=io.get(b"wchar", 0),
        resident_bytes=process.resident_pages * _PAGE,
    )


def command(pid: int) -> str:
    """Return the command line, which is empty once the process begins to exit. May block."""
    return _words(_read_short(f"{pid}/cmdline", 512))


@lru_cache(1024)  # so that the samples in a recording share one copy
def _words(cmdline: bytes) -> str:
    return cmdline.replace(b"\0", b" ").decode(errors="replace").strip()


def inner_pid(pid: int) -> int | None:
    """Return the pid that a process has inside its container."""
    found = re.search(rb"^NSpid:.*\s(\d+)$", _read(f"{pid}/status"), re.MULTILINE)
    return int(found[1]) if found else None


def path_of(pid: int, path: str) -> Path:
    """Return the path by which we can open what the process calls `path`."""
    return Path(f"/proc/{pid}/{'root' if path.startswith('/') else 'cwd'}/{path}")


def is_in_container(pid: int, container_id: str) -> bool:
    return container_id.encode() in _read(f"{pid}/cgroup")


@cache
def own_container_id() -> str | None:
    """Return our container's id, which shows in the paths of the files that Docker mounts."""
    pattern = rb"containers/([0-9a-f]{64})/\S+ /etc/(?:hostname|hosts|resolv\.conf) "
    found = re.search(pattern, _read("self/mountinfo"))
    return found[1].decode() if found else None


def has_tcp_socket(port: int) -> bool:
    """Whether any socket with this local port listens, is connected or is closing."""
    return bool(_tcp_rows(port, "self"))


def listening_hosts(port: int, pid: int) -> dict[int, str]:
    """Map inode to address for each socket that listens on this port in the process's network."""

    def address(text: bytes) -> str:
        words = [int(text[at : at + 8], 16) for at in range(0, len(text), 8)]
        return str(ipaddress.ip_address(struct.pack(f"={len(words)}I", *words)))

    rows = (row for row in _tcp_rows(port, str(pid)) if row[3] == _LISTEN)
    return {int(row[9]): address(row[1].partition(b":")[0]) for row in rows}


def unix_sockets(path: str, pid: int) -> set[int]:
    """Return the inodes of the sockets bound to this path in the process's network."""
    return {int(row[6]) for row in _unix_rows(path, pid)}


def connections_to(endpoint: Endpoint, pid: int) -> tuple[set[int], dict[int, int]]:
    """Return the inodes of the sockets that listen there, and each connection's remote port."""
    if endpoint.unix_socket:
        rows = _unix_rows(endpoint.unix_socket, pid)
        clients = {int(row[6]): int(row[6]) for row in rows if row[5] == _CONNECTED}
        return {int(row[6]) for row in rows} - clients.keys(), clients
    rows = _tcp_rows(endpoint.port, str(pid))
    clients = {int(row[9]): int(row[2][-4:], 16) for row in rows if row[3] == _ESTABLISHED}
    return {int(row[9]) for row in rows if row[3] == _LISTEN}, clients


def descriptors_of(pid: int) -> list[str]:
    """Return the numbers of the process's open files, which is faster than seeing what they are."""
    try:
        return os.listdir(f"/proc/{pid}/fd")  # noqa: PTH208 - faster
    except OSError:
        return []


def sockets_of(pid: int) -> set[int]:
    """Return the inodes of the sockets that the process has open."""
    inodes = set()
    with suppress(OSError), ExitStack() as stack:
        folder = os.open(f"/proc/{pid}/fd", os.O_RDONLY)  # faster than a path for each link
        stack.callback(os.close, folder)
        for descriptor in os.listdir(folder):  # noqa: PTH208 - Path takes no descriptor
            try:
                link = os.readlink(descriptor, dir_fd=folder)
            except OSError:  # it has been closed since
                continue
            if link.startswith("socket:["):
                inodes.add(int(link[8:-1]))
    return inodes


def _unix_rows(path: str, pid: int) -> list[list[bytes]]:
    rows = (line.split(maxsplit=7) for line in _read(f"{pid}/net/unix").splitlines())
    return [row for row in rows if row[7:] == [os.fsencode(path)]]


def _tcp_rows(port: int, process: str) -> list[list[bytes]]:
    tables = _read(f"{process}/net/tcp") + _read(f"{process}/net/tcp6")
    rows = (line.split() for line in tables.splitlines())
    return [row for row in rows if row[1].endswith(b":%04X" % port)]


def has_variable(pid: int, assignment: str) -> bool:
    return assignment.encode() in _read(f"{pid}/environ").split(b"\0")


def mapped_inodes(pid: int, folder: Path) -> set[int]:
    """Return the folder's mapped files by inode, as semaphores are mapped under other names."""
    marker = b" " + bytes(folder) + b"/"
    return {int(line.split()[4]) for line in _read(f"{pid}/maps").splitlines() if marker in line}


def _read(name: str) -> bytes:
    with suppress(OSError), open(f"/proc/{name}", "rb") as file:  # noqa: PTH123 - faster
        return file.read()
    return b""


def _read_short(name: str, limit: int = 2048) -> bytes:
    """Read with the fewest system calls, as this runs for each process at each sample."""
    try:
        descriptor = os.open(f"/proc/{name}", os.O_RDONLY)
        try:
            return os.read(descriptor, limit)
        finally:
            os.close(descriptor)
    except OSError:
        return b""
