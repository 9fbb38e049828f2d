"""What the error lines say of a failure: which came first, and which only followed."""

import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from vllm_supervisor.detect.engine import Error
from vllm_supervisor.detect.roster import whole_number
from vllm_supervisor.detect.view import View
from vllm_supervisor.model.diagnosis import CoreCause, Quote
from vllm_supervisor.model.words import name_ranks
from vllm_supervisor.policy.failures import Signature
from vllm_supervisor.vllm.lines import Source

MAX_QUOTES = 8


@dataclass(frozen=True)
class Lead:
    cause: str
    description: str
    ranks: tuple[int, ...] = ()
    quotes: tuple[Quote, ...] = ()
    signature: str | None = None
    numbers: Mapping[str, float] = field(default_factory=dict)


def fatal_error(view: View, errors: Sequence[Error]) -> Lead | None:
    """The earliest line that a signature knows, unless it only follows from another."""
    known = [(view.policy.signatures[e.signature], e) for e in errors if e.signature]
    if not known:
        return None
    signature, first = _root(view, known)
    raised = next((error for error in errors if error.raised and error.order < first.order), None)
    onlooker = first.source is not None and _printer(view, first) is None
    if raised and raised.source != first.source and (signature.echo or onlooker):
        # A timeout or a death may only follow from that rank's exception.
        own = [(s, e) for s, e in known if e.source == raised.source]
        if not own:
            return None
        if set(_ranks_in(view, [first], printers=False)) <= {_printer(view, raised)}:
            signature, first = _root(view, own)
    alike = [(s, e) for s, e in known if s.cause == signature.cause and s.echo <= signature.echo]
    specific = next((e for s, e in [(signature, first), *alike] if s.is_specific), first)
    lines = [error for _, error in alike]
    blames_printers = not signature.echo and not view.policy.causes[signature.cause].felt_by_peers
    # Of several that died, the others followed the first.
    ranks = _ranks_in(view, [first], printers=False) if onlooker else ()
    ranks = ranks or _ranks_in(view, lines, printers=blames_printers)
    numbers = {k: v for error in reversed(lines) for k, v in _numbers(error.about).items()}
    quotes = _quotes(view, [first, specific, *lines])
    description = view.clean(first.quote.text).strip()
    return Lead(signature.cause, description, ranks, quotes, specific.signature, numbers)


def raised_rank(view: View, errors: Sequence[Error]) -> Lead | None:
    raised = [error for error in errors if error.raised]
    if not raised:
        return None
    # A rank that only lost its peer is not among those that failed.
    echoes = {e.source for e in errors if e.signature and view.policy.signatures[e.signature].echo}
    raised = [error for error in raised if error.source not in echoes] or raised
    ranks = _ranks_in(view, raised)
    quotes = _quotes(view, [raised[0], *_exceptions_after(raised[0], errors)[:1]])
    who = name_ranks(ranks) if ranks else "a worker"
    return Lead(CoreCause.SILENT_RANK, f"{who} raised: {quotes[-1].text}", ranks, quotes)


def first_exception(view: View, errors: Sequence[Error]) -> Lead:
    """Where no signature fits: that of the first process to fail, or else the very first."""
    if raised := raised_rank(view, errors):
        return replace(raised, cause=CoreCause.UNKNOWN, description=raised.quotes[-1].text)
    finals = [error for error in errors if error.final][:1]
    wrappers = {error.order for error in errors if error.final}
    own = [
        e for final in finals for e in _exceptions_after(final, errors) if e.order not in wrappers
    ]
    chosen = own[:1] or [error for error in errors if error.order not in wrappers][:1] or finals
    quotes = _quotes(view, chosen)
    description = quotes[0].text if quotes else ""
    return Lead(CoreCause.UNKNOWN, description, _ranks_in(view, chosen), quotes)


def _root(view: View, known: Sequence[tuple[Signature, Error]]) -> tuple[Signature, Error]:
    names = list(view.policy.signatures)
    # On one line the last defined wins, so a user's signature beats a built-in one.
    queue = sorted(known, key=lambda k: (k[0].echo, k[1].order, -names.index(k[1].signature or "")))
    signature, error = queue.pop(0)
    began = error.order
    while better := [
        (s, e)
        for s, e in queue
        if s.cause in signature.yields_to and e.order >= began and s.echo <= signature.echo
    ]:
        signature, error = better[0]
        queue.remove(better[0])
    return signature, error


def _exceptions_after(marker: Error, errors: Iterable[Error]) -> list[Error]:
    return [
        error
        for error in errors
        if error.source == marker.source and error.order > marker.order
        if not error.raised and not error.final
    ]


def _printer(view: View, error: Error) -> int | None:
    member = view.members.get(error.source) if error.source else None
    return member.rank if member and member.is_rank else error.quote.rank


def _ranks_in(view: View, errors: Iterable[Error], *, printers: bool = True) -> tuple[int, ...]:
    """The ranks that the messages name, or else those that printed them."""
    ranks: set[int | None] = set()
    for error in errors:
        pid, rank = whole_number(error.about.get("pid")), whole_number(error.about.get("rank"))
        if rank is not None:
            member = view.members.get(error.source) if error.source else None
            engine, size = (member and member.engine) or 0, view.topology.ranks_per_engine
            ranks.add(rank + engine * size if rank < size else rank)
        elif pid is not None:
            member = view.members.get(Source(pid))
            ranks.add(member.rank if member and member.is_rank else None)
        elif printers:
            ranks.add(_printer(view, error))
    return tuple(sorted(rank for rank in ranks if rank is not None))


def _quotes(view: View, errors: Iterable[Error]) -> tuple[Quote, ...]:
    """A process that repeats its error is quoted once."""
    distinct: dict[tuple[object, ...], Error] = {}
    for error in errors:
        distinct.setdefault((error.source, error.quote.text), error)
    chosen = sorted(list(distinct.values())[:MAX_QUOTES], key=lambda error: error.order)
    return tuple(
        replace(e.quote, text=view.clean(e.quote.text).strip(), rank=_printer(view, e))
        for e in chosen
    )


def _numbers(groups: Mapping[str, str]) -> dict[str, float]:
    numbers = {}
    for name, text in groups.items():
        with suppress(ValueError):
            if math.isfinite(number := float(text.replace(",", ""))):
                numbers[name] = number
    return numbers
