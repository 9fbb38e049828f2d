"""Format `status` for people, from the same JSON that programs get."""

from collections.abc import Sequence

from vllm_supervisor.model.states import RankState, State, duration
from vllm_supervisor.report.text import Colour, Record, coloured, columns, printable, timestamp

_MAX_RANK_ROWS = 16  # beyond this, the healthiest ranks are only counted
_COLOURS = {
    State.FAILED: Colour.RED,
    State.SUSPECT: Colour.RED,
    State.UNSUPERVISED: Colour.RED,
    State.RECOVERING: Colour.YELLOW,
    State.HELD: Colour.YELLOW,
    State.STOPPED: Colour.YELLOW,
    State.STARTING: Colour.CYAN,
    State.WARMING: Colour.CYAN,
    State.SERVING: Colour.GREEN,
}
AT_FAULT = (RankState.GONE, RankState.STOPPED, RankState.RAISED, RankState.APART)


def status_text(report: Record, *, colour: bool) -> str:
    """List the targets, worst first. With several, all headlines come before any detail."""
    targets = sorted(
        report["targets"], key=lambda t: (list(_COLOURS).index(t["state"]), t["ready"])
    )
    now, blocks = report["now"], list[list[str]]()
    if problem := report["reload_problem"]:
        warning = printable(f"The last reload failed, so the old files still hold: {problem}")
        blocks.append([coloured(warning, Colour.RED if colour else None)])
    headlines = [_headline(target, now, colour) for target in targets]
    if len(targets) > 1:
        blocks.append(headlines)
        headlines = [printable(target["name"]) for target in targets]
    for headline, target in zip(headlines, targets, strict=True):
        facts = columns([row for row in _facts(target, now) if row[1]], indent="  ")
        blocks += [[headline, *facts], _rank_table(target["ranks"], now, colour)]
    if not targets:
        blocks.append(["No targets." if report["running"] else "No supervisor is running."])
    return "\n\n".join("\n".join(block) for block in blocks if block)


def _headline(target: Record, now: float, colour: bool) -> str:
    state = f"{target['name']}: {target['state']}{_for(target['since'], now)}"
    what = f"{target['phase']}: " if target["phase"] and target["state"] == State.STARTING else ""
    what += target["reason"] + _for(target["busy_since"], now)
    if coming := target["next"]:
        at = coming["at"]
        when = "" if at is None else f" in {duration(at - now)}" if at - now >= 1 else " now"
        what += f"; {coming['step']}{when}"
    shade: Colour | None = _COLOURS[target["state"]]
    if warnings := [each["id"] for each in target.get("warnings", ())]:  # 0.1.0 sends none
        what += f"; warning: {', '.join(warnings)}"
        shade = Colour.YELLOW if target["state"] == State.SERVING else shade
    shade = shade if colour else None
    return f"{coloured(printable(state), shade)}: {printable(what)}"


def _for(since: float | None, now: float) -> str:
    return "" if since is None else f" for {duration(max(now - since, 0))}"


def _facts(target: Record, now: float) -> list[tuple[str, str | None]]:
    outage, hold, left = target["outage"], target["hold"], target["restarts_left"]
    remedies = [
        f"{name} (on probation)" if name in target["on_probation"] else name
        for name in target["remedies"]
    ]
    probes, warnings = target["probes"].items(), target.get("warnings", ())
    problems = [f"{name}: {probe['problem']}" for name, probe in probes if probe["problem"]]
    return [
        ("mode", "observing: it is judged, but never acted on" if target["observing"] else None),
        ("group", _group(target)),
        ("outage", outage and _outage(outage, now)),
        ("seen", outage and outage["reason"]),
        *(("warning", f"{each['id']}: {each['summary']}") for each in warnings),
        *(("advice", advice) for advice in target["advice"]),
        ("hold", hold and _hold(hold, target["ready"])),
        ("phase", target["phase"] and target["phase"] + _for(target["phase_since"], now)),
        ("restarts", f"{target['restarts']}" + ("" if left is None else f", {left} more allowed")),
        ("last cause", target["last_cause"]),
        ("remedies", ", ".join(remedies) or "none"),
        *(("on loan", _loan(loan, now)) for loan in target.get("loans", ()) if loan["until"]),
        ("vLLM", target["vllm_version"]),
        ("probes", ", ".join(name for name, probe in probes if probe["working"])),
        *(("unavailable", problem) for problem in problems),
    ]


def _group(target: Record) -> str | None:
    if not (nodes := target["nodes"]):
        return None
    role = f"node {target['node']}, following {nodes[0]['address']}"
    role = role if target["node"] else f"node 0, leading {len(nodes) + 1} nodes"
    absent = ", ".join(str(node["node"]) for node in nodes if not node["in_contact"])
    return f"{role}; no contact with node {absent}" if absent else role


def _outage(outage: Record, now: float) -> str:
    return f"{outage['cause']}{_for(outage['since'], now)}, since {timestamp(outage['since'])}"


def _loan(loan: Record, now: float) -> str:
    when = (
        "next launch" if loan["until"] <= now else f"first launch after {timestamp(loan['until'])}"
    )
    return f"{loan['remedy']}, until the {when}"


def _hold(hold: Record, is_ready: bool) -> str:
    note = f": {hold['note']}" if hold["note"] else ""
    readiness = "still ready" if is_ready else "not ready"
    return f"by {hold['by'] or 'an operator'} until {timestamp(hold['until'])}, {readiness}{note}"


def _rank_table(ranks: Sequence[Record], now: float, colour: bool) -> list[str]:
    shown = list(ranks)
    if len(ranks) > _MAX_RANK_ROWS:
        worst_first = sorted(ranks, key=lambda rank: list(RankState).index(rank["state"]))
        shown = sorted(worst_first[:_MAX_RANK_ROWS], key=lambda rank: rank["rank"])
    rows = []
    for rank in shown:
        pid = f"{rank['pid']} on node {rank['node']}" if rank["node"] else rank["pid"]
        silent = duration(max(now - rank["silent_since"], 0))
        rows.append((rank["rank"], pid, rank["state"], silent, rank["detail"] or ""))
    detail = "DETAIL" if any(rank["detail"] for rank in shown) else ""
    header, *lines = columns([("RANK", "PID", "STATE", "SILENT", detail), *rows], indent="  ")
    lines = [
        coloured(line, Colour.RED if colour and rank["state"] in AT_FAULT else None)
        for line, rank in zip(lines, shown, strict=True)
    ]
    if rest := len(ranks) - len(shown):
        lines.append(f"  and {rest} more, none of them worse; --json lists all")
    return [header, *lines] if ranks else []
