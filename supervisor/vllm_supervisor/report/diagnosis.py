"""Format the results of `diagnose` and `replay`."""

from collections.abc import Iterator
from dataclasses import asdict

from vllm_supervisor.model.diagnosis import LogReport, StartReport, Verdict
from vllm_supervisor.model.incident import Recording, Replayed
from vllm_supervisor.model.states import duration, name_ranks
from vllm_supervisor.report.incident import REQUESTS_HEADING, request_lines
from vllm_supervisor.report.text import Record, columns, printable, timestamp

_DECISION = ("at", "cause", "ranks", "rule", "action", "remedies", "launch_after")
_REASONS = ("reason", "action_reason")


def diagnosis_text(report: LogReport) -> str:
    sections = [_starts(report), _verdict(report.last), _evidence(report.last)]
    sections += [_requests(report.last), _timeline(report.last), _what_to_try(report.last)]
    texts = ("\n".join(map(printable, lines)) for lines in sections)
    return "\n\n".join(filter(None, texts))


def _starts(report: LogReport) -> Iterator[str]:
    if len(report.starts) < 2:
        return
    total = report.unlisted + len(report.starts)
    which = f", of which the last {len(report.starts)}" if report.unlisted else ""
    yield f"{total} starts{which}; the marked one follows in full"
    no_origin = "-" if any(start.origin for start in report.starts) else ""
    rows = []
    for number, start in enumerate(report.starts, report.unlisted + 1):
        mark = "*" if start is report.last else " "
        lines = f"lines {start.first_line}-{start.last_line}"
        rows.append((mark, number, lines, start.origin or no_origin, _headline(start)))
    yield from columns(rows)


def _headline(start: StartReport) -> str:
    if start.cause is None:
        return start.verdict
    ranks = f", {name_ranks(start.ranks)}" if start.ranks else ""
    probably = "probably " if start.verdict is Verdict.INCONCLUSIVE else ""
    return f"{start.verdict}: {probably}{start.cause}{ranks}"


def _verdict(start: StartReport) -> Iterator[str]:
    yield _headline(start)
    if start.summary:
        yield start.summary
    if all(quote.text != start.reason for quote in start.evidence):
        yield f"{start.reason[:1].upper()}{start.reason[1:]}."


def _evidence(start: StartReport) -> Iterator[str]:
    if start.evidence:
        yield "Evidence"
    rows = []
    for quote in start.evidence:
        rank = "" if quote.rank is None else name_ranks([quote.rank])
        rows.append((f"line {quote.line}", quote.log or rank, quote.text))
    yield from columns(rows, indent="  ")


def _requests(start: StartReport) -> Iterator[str]:
    if lines := request_lines([asdict(each) for each in start.requests], start.unlisted_requests):
        yield REQUESTS_HEADING
        yield from (f"  {line}" for line in lines)


def _timeline(start: StartReport) -> Iterator[str]:
    if start.timeline:
        yield f"Timeline (vLLM {start.vllm_version})" if start.vllm_version else "Timeline"
    rows = [
        (each.phase, f"line {each.line}", "" if each.seconds is None else duration(each.seconds))
        for each in start.timeline
    ]
    yield from columns(rows, indent="  ")


def _what_to_try(start: StartReport) -> Iterator[str]:
    if start.cause is None or not (start.remedies or start.advice or start.restart_helps):
        return
    yield "What to try"
    if start.restart_helps:
        again = " If the failure returns:" if start.remedies else ""
        yield f"  A plain restart may cure it.{again}"
    elif start.restart_helps is not None:
        yield "  A plain restart is unlikely to help."
    for number, remedy in enumerate(start.remedies, 1):
        noticed = " Clients will notice." if remedy.needs_allow else ""
        yield f"  {number}. {remedy.summary}{noticed} ({remedy.id})"
        yield f"       {remedy.change}"
    if start.advice:
        yield f"  {start.advice}"


def comparison(incident: Record, recording: Recording, replayed: Replayed, policy: str) -> Record:
    """Return the JSON of `replay`: the recorded decision beside the replayed one."""

    def decision(record: Record | None, suspect_at: float | None) -> Record:
        fields = {key: record and record[key] for key in (*_DECISION, *_REASONS)}
        lists = {key: list(value) for key, value in fields.items() if isinstance(value, tuple)}
        return {"suspect_at": suspect_at, **fields, **lists}

    was = decision(incident, recording.set_up.suspect_at)
    would = decision(asdict(replayed.incident) if replayed.incident else None, replayed.suspect_at)
    waiting = f"{replayed.state}: {replayed.reason}"
    return {
        "incident": incident["id"],
        "policy": policy,
        "same": all(was[key] == would[key] for key in ("suspect_at", *_DECISION)),
        "recorded": was,
        "replayed": would,
        "undecided": None if replayed.incident else waiting,
        "launched_at": recording.entries[0][0],
        "whole": replayed.whole,
    }


def replay_text(result: Record) -> str:
    return "\n".join(map(printable, _replay_lines(result)))


def _replay_lines(result: Record) -> Iterator[str]:
    was, would = result["recorded"], result["replayed"]
    yield f"Incident {result['incident']} with policy {result['policy']}: {_replay_summary(result)}"
    yield f"Times count from the launch at {timestamp(result['launched_at'])}."
    yield ""

    def cell(decision: Record, key: str) -> str:
        value = decision[key]
        if isinstance(value, float):
            return f"{value - result['launched_at']:.1f} s"
        return (", ".join(map(str, value)) if isinstance(value, list) else value) or "-"

    labels = {"suspect_at": "suspect", "at": "verdict"}
    keys = ("suspect_at", *_DECISION[:-1])
    rows = [(labels.get(key, key), cell(was, key), cell(would, key)) for key in keys]
    yield from columns([("", "WAS", "WOULD BE"), *rows], indent="  ")
    yield ""
    reasons = [("was", was)] if result["same"] else [("was", was), ("would be", would)]
    why = [(label, f"{d['reason']}; {d['action_reason']}") for label, d in reasons if d["at"]]
    yield from columns(why, indent="  ")
    if result["undecided"]:
        yield f"  When the recording ends, the target would be {result['undecided']}"
    elif would["launch_after"] not in (None, was["launch_after"]):
        yield f"  The next launch would be: {would['launch_after']}"
    if not result["whole"]:
        yield "  The recording outgrew its bound in the midst of the trouble, and lacks a part."


def _replay_summary(result: Record) -> str:
    was, would = result["recorded"], result["replayed"]
    if result["same"]:
        return "the same decision"
    if result["undecided"]:
        return "no verdict yet at the time of the real one"
    sooner = f", {duration(was['at'] - would['at'])} sooner" if would["at"] < was["at"] else ""
    return f"{would['action']} for {would['cause']}{sooner}"
