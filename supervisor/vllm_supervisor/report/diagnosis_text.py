"""`diagnose` for people."""

from collections.abc import Iterator

from vllm_supervisor.model.report import LogReport, StartReport, Verdict
from vllm_supervisor.model.words import duration, name_ranks
from vllm_supervisor.report.text import columns, printable


def diagnosis_text(report: LogReport) -> str:
    sections = [_starts(report), _verdict(report.last), _evidence(report.last)]
    sections += [_timeline(report.last), _what_to_try(report.last)]
    texts = ("\n".join(map(printable, lines)) for lines in sections)
    return "\n\n".join(filter(None, texts))


def _starts(report: LogReport) -> Iterator[str]:
    if len(report.starts) < 2:
        return
    total = report.unlisted + len(report.starts)
    which = f", of which the last {len(report.starts)}" if report.unlisted else ""
    yield f"{total} starts{which}; the marked one follows in full"
    rows = [
        (
            "*" if start is report.last else " ",
            number,
            f"lines {start.first_line}-{start.last_line}",
            *([start.origin or "-"] if any(each.origin for each in report.starts) else []),
            _headline(start),
        )
        for number, start in enumerate(report.starts, report.unlisted + 1)
    ]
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
    if not start.evidence:
        return
    yield "Evidence"
    rows = [
        (
            f"line {quote.line}",
            quote.log or (name_ranks([quote.rank]) if quote.rank is not None else ""),
        )
        for quote in start.evidence
    ]
    labels = columns(rows, indent="  ")
    width = max(map(len, labels))
    for label, quote in zip(labels, start.evidence, strict=True):
        yield f"{label.ljust(width)}  {quote.text}"


def _timeline(start: StartReport) -> Iterator[str]:
    if start.timeline:
        yield f"Timeline (vLLM {start.vllm_version})" if start.vllm_version else "Timeline"
    rows = [
        (
            phase.phase,
            f"line {phase.line}",
            "" if phase.seconds is None else duration(phase.seconds),
        )
        for phase in start.timeline
    ]
    yield from columns(rows, indent="  ")


def _what_to_try(start: StartReport) -> Iterator[str]:
    if start.cause is None or not (start.remedies or start.advice or start.restart_helps):
        return
    yield "What to try"
    if start.restart_helps is not None:
        again = " If the failure returns:" if start.remedies else ""
        yield (
            f"  A plain restart may cure it.{again}"
            if start.restart_helps
            else "  A plain restart is unlikely to help."
        )
    for number, remedy in enumerate(start.remedies, 1):
        noticed = " Clients will notice." if remedy.needs_allow else ""
        yield f"  {number}. {remedy.summary}{noticed} ({remedy.id})"
        yield f"       {remedy.change}"
    if start.advice:
        yield f"  {start.advice}"
