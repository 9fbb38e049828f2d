"""An incident's processes, with like ones told once so that the odd one stands out."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import groupby

from vllm_supervisor.model.states import Role
from vllm_supervisor.report.incident_blocks import Block, Listing, section
from vllm_supervisor.report.incident_record import Record
from vllm_supervisor.report.text import columns

MAX_IN_FULL = 8  # groups of one kind; any others get a line each
MAX_PIDS = 8

Group = Sequence[Record]
_NOUNS = {Role.WORKER: "worker", Role.ENGINE: "engine", Role.FRONTEND: "API server"}


def process_sections(incident: Record) -> Iterator[Block]:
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


def rank_ranges(ranks: Sequence[int]) -> str:
    return ("rank " if len(ranks) == 1 else "ranks ") + ", ".join(rank_runs(ranks))


def rank_runs(ranks: Sequence[int]) -> Iterator[str]:
    """Such as 0, 1 and 3-63."""
    for _, pairs in groupby(enumerate(sorted(ranks)), lambda pair: pair[1] - pair[0]):
        run = [str(rank) for _, rank in pairs]
        yield from [f"{run[0]}-{run[-1]}"] if len(run) > 3 else run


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

    # What the odd ones are compared with, the largest group, is always in full.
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
    """Never a stack's innermost."""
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
    by_node = _grouped(group[:MAX_PIDS], lambda process: process["node"])
    return "; ".join(map(_pids_on_one_node, by_node)) + more


def _pids_on_one_node(group: Group) -> str:
    node = f" on node {group[0]['node']}" if group[0]["node"] else ""
    return ", ".join(str(process["pid"]) for process in group) + node
