"""The supervisor's own log: readable on a terminal, and one JSON object a line otherwise."""

import logging
import time
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import structlog
from structlog.typing import EventDict, FilteringBoundLogger, Processor

from vllm_supervisor.model.states import LOGGER_NAME
from vllm_supervisor.report.text import Colour, coloured, printable

Log = FilteringBoundLogger
_NEVER_SHOWN = ("logger", "timestamp")
_SHOWN_APART = ("level", "event", "state", "reason", "advice", "exception")
_COLOURS = {"info": Colour.CYAN, "warning": Colour.YELLOW, "error": Colour.RED}


def event_log(
    write_line: Callable[[str], None], *, readable: bool, colour: bool, is_fleet: bool
) -> Log:
    def render(_: object, __: str, event: EventDict) -> str:
        return readable_event(event, colour=colour, is_fleet=is_fleet)

    as_json: list[Processor] = [
        structlog.processors.TimeStamper("iso", utc=True),
        structlog.processors.JSONRenderer(),
    ]
    log: Log = structlog.wrap_logger(
        SimpleNamespace(info=write_line, warning=write_line, error=write_line),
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
            error = record.exc_info[0] if record.exc_info else None
            kind = error.__name__ if error else record.funcName
            log.warning("library", reason=f"{record.name}: {kind}")

    logging.basicConfig(handlers=[Handler()], force=True)


def readable_event(event: Mapping[str, Any], *, colour: bool, is_fleet: bool = False) -> str:
    hidden = _NEVER_SHOWN + _SHOWN_APART + (() if is_fleet else ("target",))
    details = [
        f"{key}={','.join(map(str, value)) if isinstance(value, list) else value}"
        for key, value in event.items()
        if key not in hidden and value not in (None, [])
    ]
    head = f"{time.strftime('%H:%M:%S')} supervisor {event.get('state', event['event']):<10}"
    if colour:
        head = coloured(head, _COLOURS[event["level"]])
    text = printable(event.get("reason", "") + (f"  [{' '.join(details)}]" if details else ""))
    below = [*event.get("advice", ()), *event.get("exception", "").splitlines()]
    return "\n".join([f"{head} {text}", *(f"    {printable(line)}" for line in below)])
