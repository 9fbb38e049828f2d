"""Roughly how much memory a start holds. Each part has a bound, but they multiply."""

from itertools import chain

from vllm_supervisor.detect.engine import Credit
from vllm_supervisor.detect.errors import errors_of
from vllm_supervisor.detect.view import View

OVERHEAD = 1000  # bytes for a process, an engine or an error, apart from its text


def weight_of(view: View) -> int:
    engines = view.engines.values()
    warnings = (each for engine in engines for each in engine.stall.shm_warnings.values())
    quotes = [error.quote for error in errors_of(engines, Credit.HEARSAY)]
    quotes += (quote for _, quote in chain.from_iterable(warnings))
    texts = chain(*view.last_lines.values(), view.bars.values(), (quote.text for quote in quotes))
    objects = len(view.last_lines) + len(engines) + len(quotes) + len(view.line_shapes) // 16
    return OVERHEAD * objects + sum(map(str.__sizeof__, texts))
