"""The supervisor's own log: readable on a terminal, and one JSON object a line otherwise."""

import logging
import time
from collections.abc import Callable, Mapping
from typing import Any

import structlog
from structlog.typing import EventDict, FilteringBoundLogger, Processor

from vllm_supervisor.report.text import Colour, coloured, printable

Log = FilteringBoundLogger
LOGGER_NAME = "vllm-supervisor"  # tells our lines from the server's
_NOT_DETAILS = {
    "logger",
    "target",
    "level",
    "timestamp",
    "event",
    "state",
    "reason",
    "advice",
    "exception",
}
_COLOURS = {"info": Colour.CYAN, "warning": Colour.YELLOW, "error": Colour.RED}


class _Sink:
    def __init__(self, write_line: Callable[[str], None]) -> None:
        self.info = self.warning = self.error = write_line


def event_log(write_line: Callable[[str], None], *, readable: bool, colour: bool) -> Log:
    def render(_: object, __: str, event: EventDict) -> str:
        return readable_event(event, colour=colour)

    as_json: list[Processor] = [
        structlog.processors.TimeStamper("iso", utc=True),
        structlog.processors.JSONRenderer(),
    ]
    log: Log = structlog.wrap_logger(
        _Sink(write_line),
        wrapper_class=structlog.make_filtering_bound_logger("info"),
        processors=[
            structlog.processors.add_log_level,
            structlog.processors.format_exc_info,
            *([render] if readable else as_json),
        ],
    ).bind(logger=LOGGER_NAME)
    return log


def capture_library_logs(log: Log) -> None:
    """Log libraries' problems by kind only, as aiohttp's messages quote requests and headers."""

    class Handler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            kind = record.exc_info[0] if record.exc_info else None
            log.warning(
                "library", reason=f"{record.name}: {kind.__name__ if kind else record.funcName}"
            )

    logging.basicConfig(handlers=[Handler()], force=True)


def readable_event(event: Mapping[str, Any], *, colour: bool) -> str:
    details = [
        f"{key}={','.join(map(str, value)) if isinstance(value, list) else value}"
        for key, value in event.items()
        if key not in _NOT_DETAILS and value not in (None, [])
    ]
    head = f"{time.strftime('%H:%M:%S')} supervisor {event.get('state', event['event']):<10}"
    if colour:
        head = coloured(head, _COLOURS[event["level"]])
    text = printable(event.get("reason", "") + (f"  [{' '.join(details)}]" if details else ""))
    below = [*event.get("advice", ()), *event.get("exception", "").splitlines()]
    return "\n".join([f"{head} {text}", *(f"    {printable(line)}" for line in below)])
