"""Lay an incident out, for a terminal or as Markdown for a bug report."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence, Set
from dataclasses import MISSING, fields
from typing import Any

from vllm_supervisor.model.diagnosis import Quote
from vllm_supervisor.model.incident import Incident, ProcessEvidence
from vllm_supervisor.model.observations import Gpu, Host
from vllm_supervisor.model.states import Role, duration
from vllm_supervisor.report.blocks import (
    Block,
    Fields,
    Heading,
    Listing,
    Title,
    as_markdown,
    as_text,
    filled_fields,
    section,
)
from vllm_supervisor.report.summary import (
    action_of,
    cause_and_ranks,
    launch_changes,
    outage_length,
    shortened,
    summary_rows,
)
from vllm_supervisor.report.text import Record, columns, rank_ranges, rank_runs, timestamp

UNREADABLE = "not readable"
REQUESTS_HEADING = "Requests in the step that failed"
MAX_IN_FULL = 8  # groups of one kind; any others get a line each
MAX_PIDS = 8
MAX_REQUESTS = 5
_NOUNS = {Role.WORKER: "worker", Role.ENGINE: "engine", Role.FRONTEND: "API server"}

Group = Sequence[Record]  # of processes


def completed(stored: Record) -> Record:
    """Return a stored incident with defaults for the keys that an older version did not write."""
    incident = _with_defaults(Incident, stored)
    for key, kind in (("evidence", Quote), ("processes", ProcessEvidence), ("gpus", Gpu)):
        incident[key] = [_with_defaults(kind, part) for part in incident[key]]
    if incident["host"] is not None:
        incident["host"] = _with_defaults(Host, incident["host"])
    return incident


def _with_defaults(kind: type, stored: Record) -> dict[str, Any]:
    absent = (f for f in fields(kind) if f.name not in stored and f.default is not MISSING)
    return {**stored, **{field.name: field.default for field in absent}}


def _machine_sections(incident: Record) -> Iterator[Block]:
    others = incident["other_nodes"]
    for machine in ({"node": 0, "gpus": incident["gpus"], "host": incident["host"]}, *others):
        own = {p["pid"] for p in incident["processes"] if p["node"] == machine["node"]}
        of_node = f" of node {machine['node']}" if others else ""
        yield from section(f"GPUs{of_node}", *_gpus(machine["gpus"], own))
        if host := machine["host"]:
            yield from section(f"Host{of_node}", _host(host, counts_oom_kills=not machine["node"]))


def _gpus(gpus: Sequence[Record], own: Set[int]) -> Iterator[Listing | Fields]:
    yield Listing(columns([_gpu(gpu, own) for gpu in gpus]))
    holders = {pid for gpu in gpus for pid in gpu["pids"]}
    if holders and not holders & own:
        note = "in a container, NVML may show the server's own processes under the host's pids"
        yield Fields([("note", note)])


def _gpu(gpu: Record, own: Set[int]) -> tuple[str, ...]:
    foreign = ", ".join(f"pid {pid}" for pid in gpu["pids"] if pid not in own)
    return (
        f"GPU {gpu['index']}",
        gpu["name"],
        _usage(gpu["used_bytes"], gpu["total_bytes"]) or f"memory {UNREADABLE}",
        "" if gpu["utilization"] is None else f"{gpu['utilization']}% busy",
        foreign and f"held by {foreign}: NOT among this incident's processes",
    )


def _host(host: Record, *, counts_oom_kills: bool) -> Fields:
    """Describe a host. Only the leader counts OOM kills, and it does so for its whole group."""
    kills = UNREADABLE if host["oom_kills"] is None else f"{host['oom_kills']} since the launch"
    no_xid = UNREADABLE if host["xid_errors"] is None else "none in the last 24 h"
    return filled_fields(
        *(("Xid errors", text) for text in _dated(host["xid_errors"]) or [no_xid]),
        ("/dev/shm", _usage(host["shm_used_bytes"], host["shm_total_bytes"]) or UNREADABLE),
        ("memory", _usage(host["memory_used_bytes"], host["memory_limit_bytes"]) or UNREADABLE),
        ("OOM kills", kills if counts_oom_kills else None),
        *(("OOM killer", text) for text in _dated(host["oom_messages"])),
    )


def _dated(messages: Sequence[Record] | None) -> list[str]:
    return [f"{duration(m['seconds_ago'])} before: {m['text']}" for m in messages or ()]


def _usage(used: int | None, total: int | None) -> str | None:
    if total is None:
        return None
    unit, size, digits = ("GiB", 2**30, 1) if total >= 2**30 else ("MiB", 2**20, 0)
    whole = f"{total / size:.{digits}f} {unit}"
    return whole if used is None else f"{used / size:.{digits}f} of {whole} used"


def _process_sections(incident: Record) -> Iterator[Block]:
    """Describe the processes, with similar ones grouped so that the odd one stands out."""
    blamed = incident["ranks"]
    ranks = [process for process in incident["processes"] if process["rank"] is not None]
    ranks.sort(key=lambda process: (process["rank"] not in blamed, process["rank"]))
    others = [process for process in incident["processes"] if process["rank"] is None]
    others.sort(key=lambda process: process["role"] == Role.FRONTEND)
    kinds = [ranks, *_grouped(others, _noun)]
    yield from section("Processes", _states([*ranks, *others], blamed))
    stacks = (listing for kind in kinds for listing in _stacks(kind))
    yield from section("Stacks, innermost frame first", *stacks)
    yield from section("Last lines", *(listing for kind in kinds for listing in _last_lines(kind)))


def _states(processes: Group, blamed: Sequence[int]) -> Listing:
    alike = _grouped(
        processes,
        lambda p: (p["node"], p["role"], p["status"], p["rank"] is None, p["rank"] in blamed),
    )
    rows = [(_ranks(g) or "-", _noun(g[0]), g[0]["status"], _pids(g)) for g in alike]
    return Listing(columns([("RANKS", "ROLE", "STATE", "PIDS"), *rows]) if rows else [])


def _stacks(peers: Group) -> Iterator[Listing]:
    readable = [process for process in peers if process["stack"]]
    groups = sorted(_grouped(readable, _position), key=len)
    majority = len(groups) > 1 and 2 * len(groups[-1]) > len(peers)
    shared = _shared_outer_frames([p["stack"] for p in readable]) if len(groups) > 1 else 0

    def in_full(group: Group) -> Listing:
        frames = list(group[0]["stack"])
        if shared > 1:
            frames[-shared:] = [f"... {shared} frames that all share, from {frames[-shared]} out"]
        odd = majority and len(group) == len(groups[0])
        return Listing(frames, _name(group) + (": THE ODD ONE OUT" if odd else ""))

    # The largest group is always shown in full, because the odd ones are compared with it.
    smaller = groups[:-1]
    yield from map(in_full, smaller[: MAX_IN_FULL - 1])
    yield _in_brief(smaller[MAX_IN_FULL - 1 :], "innermost frame", lambda p: p["stack"][0])
    yield from map(in_full, groups[-1:])
    for group in _grouped((p for p in peers if not p["stack"]), lambda p: p["status"]):
        yield Listing([f"no readable stack ({group[0]['status']})"], _name(group))


def _position(process: Record) -> Hashable:
    innermost, *outer = process["stack"]
    return process.get("position") or (re.sub(r":\d+\)$", "", innermost), *outer)


def _shared_outer_frames(stacks: Sequence[Sequence[str]]) -> int:
    """Count the outer frames that all stacks share, never including a stack's innermost."""
    levels = list(zip(*(reversed(stack[1:]) for stack in stacks), strict=False))
    return next((n for n, frames in enumerate(levels) if len(set(frames)) > 1), len(levels))


def _last_lines(peers: Group) -> Iterator[Listing]:
    groups = _grouped((p for p in peers if p["last_lines"]), lambda p: tuple(p["last_lines"]))
    yield from (Listing(group[0]["last_lines"], _name(group)) for group in groups[:MAX_IN_FULL])
    yield _in_brief(groups[MAX_IN_FULL:], "last line", lambda p: p["last_lines"][-1])


def _in_brief(groups: Sequence[Group], what: str, line: Callable[[Record], str]) -> Listing:
    alike = _grouped((process for group in groups for process in group), line)
    rows = [(_name(group), line(group[0])) for group in alike]
    return Listing(columns(rows), f"only the {what} of these (the rest is in --json)")


def _grouped(processes: Iterable[Record], key: Callable[[Record], Hashable]) -> list[Group]:
    groups: defaultdict[Hashable, list[Record]] = defaultdict(list)
    for process in processes:
        groups[key(process)].append(process)
    return list(groups.values())


def _name(group: Group) -> str:
    plural = "s" if len(group) > 1 else ""
    return _ranks(group) or f"{_noun(group[0])}{plural}, pid{plural} {_pids(group)}"


def _ranks(group: Group) -> str | None:
    return None if group[0]["rank"] is None else rank_ranges([p["rank"] for p in group])


def _noun(process: Record) -> str:
    return _NOUNS.get(process["role"], "helper")


def _pids(group: Group) -> str:
    more = f" and {len(group) - MAX_PIDS} more" if len(group) > MAX_PIDS else ""
    parts = []
    for on_one_node in _grouped(group[:MAX_PIDS], lambda process: process["node"]):
        pids, node = ", ".join(str(p["pid"]) for p in on_one_node), on_one_node[0]["node"]
        parts.append(f"{pids} on node {node}" if node else pids)
    return "; ".join(parts) + more


def _summary(incident: Record) -> list[Block]:
    title = f"Incident {incident['id']} of {incident['target']}: {cause_and_ranks(incident)}"
    frame = f", in {incident['frame']}" if incident["frame"] else ""
    return [Title(title + frame, incident["summary"]), Fields(summary_rows(incident))]


def _all_blocks(stored: Record) -> Iterator[Block]:
    """Yield the blocks of an incident's full report, the most urgent first."""
    incident = completed(stored)
    yield from _summary(incident)
    verdict = filled_fields(
        ("rule", incident["rule"]),
        (
            "reason",
            None if shortened(incident["reason"]) == incident["reason"] else incident["reason"],
        ),
    )
    quotes = Listing(columns([_quote(quote) for quote in incident["evidence"]]))
    yield from section("Evidence", verdict, quotes)
    requests = request_lines(incident["requests"], incident["unlisted_requests"])
    yield from section(REQUESTS_HEADING, Listing(requests))
    yield from section("Launch", _launch(incident))
    yield from _process_sections(incident)
    yield from _machine_sections(incident)


def _quote(quote: Record) -> tuple[str, str]:
    rank = "" if quote["rank"] is None else f", rank {quote['rank']}"
    log = f" of {quote['log']}" if quote["log"] else ""
    return f"line {quote['line']}{log}{rank}", quote["text"]


def request_lines(requests: Sequence[Record], unlisted: int) -> list[str]:
    """Describe the first few requests. The id comes last, so that it cannot pass for a column."""
    lines = columns([_request(request) for request in requests[:MAX_REQUESTS]])
    in_json = len(requests[MAX_REQUESTS:])
    if in_json or unlisted:
        count = f"{'at least ' if unlisted else ''}{in_json + unlisted}"
        where = f" ({in_json} in --json)" if in_json else ""
        lines.append(f"and {count} more{where}" if lines else f"{count}, cut off in the log")
    return lines


def _request(request: Record) -> tuple[str, ...]:
    prompt, computed = request["prompt_tokens"], request["computed_tokens"]
    lengths = [
        None if prompt is None else f"prompt of {prompt} tokens",
        f"{computed} tokens computed" if computed else None,
    ]
    settings = (n if value is True else f"{n}={value}" for n, value in request["sampling"].items())
    return (
        "new" if request["is_new"] else "running",
        ", ".join(filter(None, lengths)),
        " ".join(settings),
        f"id {request['id']}",
    )


def _launch(incident: Record) -> Fields:
    before, after = incident["launch_before"], incident["launch_after"]
    if before is not None and after in (None, before):
        after = "no relaunch" if after is None else "unchanged"
    return filled_fields(
        ("vLLM", incident["vllm_version"]),
        ("before", before),
        ("after", after),
        *launch_changes(incident),
        ("remedies", ", ".join(incident["remedies"])),
    )


def incident_table(incidents: Sequence[Record]) -> str:
    header = ("ID", "TIME", "TARGET", "CAUSE", "RANKS", "ACTION", "OUTCOME", "OUTAGE")
    rows = [
        (
            incident["id"],
            timestamp(incident["at"]),
            incident["target"],
            incident["cause"],
            ",".join(rank_runs(incident["ranks"])) or "-",
            action_of(incident),
            incident["outcome"],
            outage_length(incident) or "-",
        )
        for incident in map(completed, incidents)
    ]
    return "\n".join(columns([header, *rows])) if rows else "No incidents."


def control_table(controls: Sequence[Record]) -> str:
    header = ("TIME", "TARGET", "CONTROL", "BY", "NOTE", "ANSWER")
    rows = [
        (timestamp(c["at"]), c["target"], c["control"], c["by"] or "-", c["note"] or "-", c["plan"])
        for c in controls
    ]
    return "\n".join(columns([header, *rows])) if rows else "No controls."


def incident_in_brief(stored: Record, width: int | None = None) -> str:
    """Return the summary alone. With a `width`, long rows are wrapped beneath their first word."""
    more = "Add --full for its log lines, stacks, launch and machine."
    return as_text([*_summary(completed(stored)), Heading(more)], width)


def incident_text(incident: Record) -> str:
    return as_text(_all_blocks(incident))


def incident_markdown(incident: Record) -> str:
    return as_markdown(_all_blocks(incident))
