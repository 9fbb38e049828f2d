"""Error lines as evidence: which ranks they point to, and how they are quoted."""

from collections.abc import Iterable
from dataclasses import replace

from vllm_supervisor.detect.engine import Error
from vllm_supervisor.detect.roster import whole_number
from vllm_supervisor.detect.view import View
from vllm_supervisor.model.diagnosis import Quote
from vllm_supervisor.model.nodes import on_node
from vllm_supervisor.vllm.lines import Source

MAX_QUOTES = 8


def printer_of(view: View, error: Error) -> int | None:
    member = view.members.get(error.source) if error.source else None
    return member.rank if member and member.is_rank else error.quote.rank


def ranks_in(view: View, errors: Iterable[Error], *, printers: bool = True) -> tuple[int, ...]:
    """The ranks that the messages name, or else those that printed them."""
    ranks: set[int | None] = set()
    for error in errors:
        pid, rank = whole_number(error.about.get("pid")), whole_number(error.about.get("rank"))
        if rank is not None:
            member = view.members.get(error.source) if error.source else None
            engine, size = (member and member.engine) or 0, view.topology.ranks_per_engine
            ranks.add(rank + engine * size if rank < size else rank)
        elif pid is not None:
            member = view.members.get(Source(on_node(error.node, pid)))
            ranks.add(member.rank if member and member.is_rank else None)
        elif printers:
            ranks.add(printer_of(view, error))
    return tuple(sorted(rank for rank in ranks if rank is not None))


def quotes_of(view: View, errors: Iterable[Error]) -> tuple[Quote, ...]:
    """A process that repeats its error is quoted once."""
    distinct: dict[tuple[object, ...], Error] = {}
    for error in errors:
        distinct.setdefault((error.source, error.quote.text), error)
    chosen = sorted(list(distinct.values())[:MAX_QUOTES], key=lambda error: error.order)
    return tuple(
        replace(e.quote, text=view.clean(e.quote.text).strip(), rank=printer_of(view, e))
        for e in chosen
    )
