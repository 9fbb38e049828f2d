"""Make a report cite the lines of the user's file, where the log was read in another order."""

from collections.abc import Callable
from dataclasses import replace

from vllm_supervisor.model.diagnosis import LogReport, StartReport


def renumbered(report: LogReport, line_in_file: Callable[[int], int]) -> LogReport:
    def cited(start: StartReport) -> StartReport:
        first, last = sorted(map(line_in_file, (start.first_line, start.last_line)))
        return replace(
            start,
            evidence=tuple(replace(each, line=line_in_file(each.line)) for each in start.evidence),
            timeline=tuple(replace(each, line=line_in_file(each.line)) for each in start.timeline),
            first_line=first,
            last_line=last,
        )

    last = cited(report.last)  # the text form finds it among the starts by identity
    starts = tuple(last if start is report.last else cited(start) for start in report.starts)
    return replace(report, last=last, starts=starts)
