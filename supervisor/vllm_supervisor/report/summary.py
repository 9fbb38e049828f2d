"""An incident in brief: what happened, where, what was done, and what to do now.

It fits one screen, and opens the full report. A message to people is made of the same rows.
"""

import re
from collections.abc import Iterator, Sequence

from vllm_supervisor.model.incident import CompileCache, Outcome, Response
from vllm_supervisor.model.states import duration
from vllm_supervisor.report.text import Record, rank_ranges, timestamp

Row = tuple[str, str]  # a label and a text

_LONGEST = 240  # characters of a text from the server
_CALLERS = 2
_SHORT_DIFFERENCE = 200  # characters
_NOTICEABLE = 0.02  # of a restart's time
_SHELL_WORD = r"(?:'[^']*'|\"[^\"]*\"|\S)+"
_SETTING = re.compile(rf"(?:-[^\s=]+ (?!-))?{_SHELL_WORD}")  # a flag stays with its value
_NEEDLESSLY_COLD = {
    CompileCache.LOST: (
        "vLLM compiled again what this launch had compiled before. Keep its cache (.cache/vllm in "
        "its home, or VLLM_CACHE_ROOT) on a volume that lasts."
    ),
    CompileCache.UNUSABLE: (
        "vLLM found its cache but could not load it, so it compiled again. Its log gives the "
        "reason, after the words 'load failure'."
    ),
    CompileCache.OFF: "vLLM's compile cache is turned off, so every start compiles.",
}


def cause_and_ranks(incident: Record) -> str:
    ranks = f", {rank_ranges(incident['ranks'])}" if incident["ranks"] else ""
    return f"{incident['cause']}{ranks}"


def summary_rows(incident: Record) -> list[Row]:
    return [
        ("when", f"{timestamp(incident['at'])}, while {incident['stage']}"),
        *what_happened(incident),
        *_companion_logs(incident),
        *_callers(incident),
        *what_was_done(incident),
        *_outcome(incident),
        *restart_rows(incident),
        *what_to_do(incident),
    ]


def what_happened(incident: Record) -> Iterator[Row]:
    seen = shortened(incident["reason"])
    yield "seen", seen
    for label, place in (("stuck in", incident["frame"]), ("raised in", incident["raised_in"])):
        if place and place not in seen:
            yield label, shortened(place)
    for message in (incident["host"] or {}).get("xid_errors") or ():
        if message["seconds_ago"] <= incident["at"] - (incident["outage_began_at"] or 0) + 60:
            yield "kernel", shortened(message["text"])
            break


def _companion_logs(incident: Record) -> Iterator[Row]:
    """Or the reader would search vLLM's own log in vain."""
    if logs := dict.fromkeys(quote["log"] for quote in incident["evidence"] if quote["log"]):
        yield "in the log", shortened(", ".join(logs))


def _callers(incident: Record) -> Iterator[Row]:
    """The frames around the place of a hang say more than that place, which may be in torch."""
    function = (incident["frame"] or "").partition(" ")[0]
    blamed_first = sorted(incident["processes"], key=lambda p: p["rank"] not in incident["ranks"])
    for stack in (process["stack"] for process in blamed_first if function):
        names = [frame.partition(" ")[0] for frame in stack]
        if function in names[:-1]:
            callers = stack[names.index(function) + 1 :][:_CALLERS]
            yield "called by", shortened(", ".join(map(_without_folders, callers)))
            return


def _without_folders(frame: str) -> str:
    return re.sub(r"\(.*/", "(", frame)


def what_was_done(incident: Record) -> Iterator[Row]:
    yield "done", f"{action_of(incident)}: {incident['action_reason']}"
    if change := "; ".join(f"{verb} {words}" for verb, words in launch_changes(incident)):
        yield "launch", change


def action_of(incident: Record) -> str:
    return f"{incident['action']} (not taken)" if incident["observed"] else str(incident["action"])


def launch_changes(incident: Record) -> list[Row]:
    """Return what the next launch has lost and gained, unless that is too long to help."""
    before, after = incident["launch_before"], incident["launch_after"]
    if None in (before, after):
        return []
    changes = [("removed", _only_in(before, after)), ("added", _only_in(after, before))]
    is_short = sum(len(words) for _, words in changes) <= _SHORT_DIFFERENCE
    return [(verb, words) for verb, words in changes if words and is_short]


def _only_in(command: str, other: str) -> str:
    shared = set(_SETTING.findall(other))
    return " ".join(setting for setting in _SETTING.findall(command) if setting not in shared)


def outage_length(incident: Record) -> str | None:
    """Describe the length of the outage. None if it ended under a version that did not measure."""
    if incident["outage_seconds"] is not None:
        return duration(incident["outage_seconds"])
    if incident["outcome"] == Outcome.FAILED_AGAIN:
        return "continued"
    return None if incident["outcome"] in (Outcome.RECOVERED, Outcome.CLEARED) else "not ended"


def _outcome(incident: Record) -> Iterator[Row]:
    ended_at = incident["ended_at"]
    took = f" after {duration(ended_at - incident['at'])}" if ended_at else ""
    yield "outcome", incident["outcome"] + took
    outage = outage_length(incident) or "not recorded"
    if outage == "continued":
        outage += " into the next incident"
    if incident["outage_began_at"] is not None:
        outage += f"; it began {timestamp(incident['outage_began_at'])}"
    yield "outage", outage


def restart_rows(incident: Record) -> Iterator[Row]:
    steps, cache = incident["restart_seconds"] or {}, incident["compile_cache"]
    if total := sum(steps.values()):
        long = ((step, length) for step, length in steps.items() if length >= _NOTICEABLE * total)
        parts = ", ".join(f"{step} {duration(length)}" for step, length in long)
        is_expected = cache and cache not in _NEEDLESSLY_COLD
        yield "restart", f"{parts}; {cache} compile cache" if is_expected else parts
    if cache in _NEEDLESSLY_COLD:
        yield "cold cache", _NEEDLESSLY_COLD[cache]


def with_later_news(incident: Record, history: Record, now: float) -> Record:
    """An incident is not updated by a later supervisor, but its target's stored history is."""
    hold, first_token_at = history.get("hold"), history.get("first_token_at") or 0
    is_held = bool(hold and now < hold["until"])
    return {**incident, "has_served_since": first_token_at > incident["at"], "is_held": is_held}


def what_to_do(incident: Record) -> Iterator[Row]:
    step, needs_a_person = _next_step(incident)
    yield "do now", step
    label = "try" if needs_a_person else "if it recurs"
    yield from ((label, advice) for advice in incident["advice"])


def _next_step(incident: Record) -> tuple[str, bool]:
    """Return what to do now, and whether the server stays down until a person acts."""
    outcome = incident["outcome"]
    if incident["outage_seconds"] is not None or outcome in (Outcome.RECOVERED, Outcome.CLEARED):
        is_own_launch = outcome == Outcome.RECOVERED and not incident["observed"]
        return after_recovery(incident["remedies"] if is_own_launch else ()), False
    if outcome == Outcome.FAILED_AGAIN:
        return "Read the later incidents: the next launch failed too.", False
    if outcome == Outcome.INTERRUPTED:
        return "See `vllm-supervisor status`: somebody took over, or stopped the supervisor.", False
    if incident.get("has_served_since"):
        return "Nothing. It has served since, under a later run of the supervisor.", False
    if incident.get("is_held"):
        return "It is on hold. `vllm-supervisor resume` lets the supervisor go on.", True
    if incident["observed"]:
        return "Restart it, unless something else does. The supervisor only observes.", True
    if incident["action"] != Response.GIVE_UP:
        return "Nothing yet. The supervisor is restarting it.", False
    if incident["launch_after"] is None:
        return "Correct the launch and start it again. The supervisor will not try again.", True
    return (
        "It needs you. The supervisor tries for as long as it runs, but that has not helped.",
        True,
    )


def after_recovery(remedies: Sequence[str]) -> str:
    if not remedies:
        return "Nothing. It came back."
    return (
        f"Nothing urgent. It came back with {', '.join(remedies)}, which may cost speed. "
        "`vllm-supervisor status` says when your own launch is tried again."
    )


def shortened(text: str) -> str:
    """Cut the middle, as a reason ends with where it was raised and how the server ended."""
    half = _LONGEST // 2
    return text if len(text) <= _LONGEST else f"{text[: half - 3]} ... {text[2 - half :]}"
