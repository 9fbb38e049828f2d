"""The GPUs and the host at the time of an incident."""

from collections.abc import Iterator, Sequence, Set

from vllm_supervisor.model.words import duration
from vllm_supervisor.report.incident_blocks import Block, Facts, Listing, facts, section
from vllm_supervisor.report.incident_record import Record
from vllm_supervisor.report.text import columns

UNREADABLE = "not readable"


def machine_sections(incident: Record) -> Iterator[Block]:
    others = incident["other_nodes"]
    for machine in ({"node": 0, "gpus": incident["gpus"], "host": incident["host"]}, *others):
        own = {p["pid"] for p in incident["processes"] if p["node"] == machine["node"]}
        yield from _machine(machine, own, f" of node {machine['node']}" if others else "")


def _machine(machine: Record, own: Set[int], whose: str) -> Iterator[Block]:
    gpus = machine["gpus"]
    holders = {pid for gpu in gpus for pid in gpu["pids"]}
    doubt = "in a container, NVML may show the server's own processes under the host's pids"
    yield from section(
        f"GPUs{whose}",
        Listing(columns([_gpu(gpu, own) for gpu in gpus])),
        facts(("note", doubt if holders and not holders & own else None)),
    )
    if machine["host"]:
        yield from section(f"Host{whose}", _host(machine["host"], counts=machine["node"] == 0))


def _gpu(gpu: Record, own: Set[int]) -> tuple[str, ...]:
    strangers = ", ".join(f"pid {pid}" for pid in gpu["pids"] if pid not in own)
    return (
        f"GPU {gpu['index']}",
        gpu["name"],
        _use(gpu["used_bytes"], gpu["total_bytes"]) or f"memory {UNREADABLE}",
        "" if gpu["utilization"] is None else f"{gpu['utilization']}% busy",
        strangers and f"held by {strangers}: NOT among this incident's processes",
    )


def _host(host: Record, *, counts: bool) -> Facts:
    """The leader `counts` OOM kills for its whole group."""
    kills = UNREADABLE if host["oom_kills"] is None else f"{host['oom_kills']} since the launch"
    no_xid = UNREADABLE if host["xid_errors"] is None else "none in the last 24 h"
    return facts(
        *(("Xid errors", text) for text in _dated(host["xid_errors"]) or [no_xid]),
        ("/dev/shm", _use(host["shm_used_bytes"], host["shm_total_bytes"]) or UNREADABLE),
        ("memory", _use(host["memory_used_bytes"], host["memory_limit_bytes"]) or UNREADABLE),
        ("OOM kills", kills if counts else None),
        *(("OOM killer", text) for text in _dated(host["oom_messages"])),
    )


def _dated(messages: Sequence[Record] | None) -> list[str]:
    return [f"{duration(m['seconds_ago'])} before: {m['text']}" for m in messages or ()]


def _use(used: int | None, total: int | None) -> str | None:
    if total is None:
        return None
    unit, size, digits = ("GiB", 2**30, 1) if total >= 2**30 else ("MiB", 2**20, 0)
    whole = f"{total / size:.{digits}f} {unit}"
    return whole if used is None else f"{used / size:.{digits}f} of {whole} used"
