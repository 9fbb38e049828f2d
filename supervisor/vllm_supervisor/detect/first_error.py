"""Find the error that began a failure among those that followed it, and the ranks to blame."""

import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from vllm_supervisor.detect.engine import ErrorLine, Trust
from vllm_supervisor.detect.errors import errors_of
from vllm_supervisor.detect.processes import whole_number
from vllm_supervisor.detect.state import ServerState
from vllm_supervisor.model.diagnosis import CoreCause, Quote
from vllm_supervisor.model.launch import on_node
from vllm_supervisor.model.states import name_ranks
from vllm_supervisor.policy.failures import ExceptionRule, Signature
from vllm_supervisor.policy.schema import exception_id
from vllm_supervisor.vllm.lines import Source, ends_in_quotes
from vllm_supervisor.vllm.tracebacks import innermost_frame

MAX_QUOTES = 8
_LAST_WORDS = 5  # lines, such as the rest of its message, that may follow a fatal exception
_NEXT_LINES = 2  # pydantic puts the name of a field between its heading and its message


@dataclass(frozen=True)
class SuspectedCause:
    """A cause and its evidence, from which a `Diagnosis` is made."""

    cause: str
    description: str
    ranks: tuple[int, ...] = ()
    quotes: tuple[Quote, ...] = ()
    signature: str | None = None
    numbers: Mapping[str, float] = field(default_factory=dict)
    frame: str | None = None


class _SignatureMatch(NamedTuple):
    signature: Signature
    error: ErrorLine


def fatal_error(server: ServerState, errors: Sequence[ErrorLine]) -> SuspectedCause | None:
    """Blame the earliest error that matches a signature, unless it only follows from another."""
    known = [
        _SignatureMatch(server.policy.signatures[e.signature], e) for e in errors if e.signature
    ]
    if not known or not (root := _behind_an_exception(server, _root(server, known), known, errors)):
        return None
    signature, first = root
    alike = [k for k in known if k.signature.cause == signature.cause and _counts_as_much(k, root)]
    specific = next((k.error for k in (root, *alike) if k.signature.is_specific), first)
    lines = [k.error for k in alike]
    # Of several that died, the others followed the first.
    dead = _ranks_in(server, [first], printers=False) if _is_from_non_rank(server, first) else ()
    last_words = [e for e in errors if _printing_rank(server, e) in dead and e.order < first.order]
    is_first_hand = not server.policy.is_second_hand(signature)
    return SuspectedCause(
        signature.cause,
        description=server.clean(first.quote.text).strip(),
        ranks=dead or _ranks_in(server, lines, printers=is_first_hand),
        quotes=_quotes_of(
            server, [first, specific, *_below_heading(first, errors), *last_words[-1:], *lines]
        ),
        signature=specific.signature,
        numbers=_numbers_of(first, lines),
    )


def raised_rank(server: ServerState, errors: Sequence[ErrorLine]) -> SuspectedCause | None:
    """Blame the workers that reported a failed step, if there are any."""
    if not (raised := _raised(server, errors)):
        return None
    ranks = _ranks_in(server, raised)
    quotes = _quotes_of(server, [raised[0], *_ends_of_chain(_exceptions_after(raised[0], errors))])
    who = name_ranks(ranks) if ranks else "a worker"
    return SuspectedCause(
        CoreCause.SILENT_RANK, f"{who} raised: {quotes[:2][-1].text}", ranks, quotes
    )


def first_exception(server: ServerState, errors: Sequence[ErrorLine]) -> SuspectedCause:
    """When no signature fits, quote the first process to fail, or else the first exception."""
    if raised := raised_rank(server, errors):
        suspect = replace(raised, cause=CoreCause.UNKNOWN, description=raised.quotes[:2][-1].text)
    else:
        finals = [error for error in errors if error.final][:1]
        own = [error for final in finals for error in _exceptions_after(final, errors)]
        exceptions = own or sorted(own_exceptions(errors), key=lambda error: -error.trust)
        chosen = _ends_of_chain(exceptions) or finals
        quotes = _quotes_of(server, chosen)
        description = quotes[0].text if quotes else ""
        suspect = SuspectedCause(CoreCause.UNKNOWN, description, _ranks_in(server, chosen), quotes)
    chain = _fatal_exceptions(server, errors)
    if not (found := _best_rule(server, chain)):
        return suspect
    name, exception = found
    (quote,), place = _quotes_of(server, [exception]), _place_of(server, exception)
    # An uncaught exception often says only that the reason was logged above.
    above = [e for e in own_exceptions(errors) if chain[0].uncaught and e.order < chain[0].order]
    quotes = suspect.quotes if raised else _quotes_of(server, [*above[-1:], *_ends_of_chain(chain)])
    return SuspectedCause(
        server.policy.exceptions[name].cause,
        description=f"{quote.text}, raised in {place}" if place else quote.text,
        ranks=suspect.ranks if raised else _ranks_in(server, chain),
        quotes=tuple(sorted(dict.fromkeys([*quotes, quote]), key=lambda each: each.line)),
        signature=exception_id(name),
    )


def raised_in(server: ServerState, suspect: SuspectedCause) -> str | None:
    """Return where the exception behind a cause was raised, if its traceback was printed."""
    errors = [error for error in errors_of(server.engines.values()) if error.frames]
    by_line = {error.quote.line: error for error in errors}
    quotes = sorted(suspect.quotes, key=lambda quote: quote.text not in suspect.description)
    quoted = (by_line[q.line] for q in quotes if q.line in by_line and not q.log)
    return next((_place_of(server, error) for error in quoted), None)


def _place_of(server: ServerState, exception: ErrorLine) -> str | None:
    return server.clean(innermost_frame(exception.frames)) if exception.frames else None


def reported_exceptions(server: ServerState, errors: Sequence[ErrorLine]) -> list[ErrorLine]:
    """Return the chain of exceptions with which the first process to fail reported that."""
    markers = _markers(server, errors)
    if not markers or _is_exception(markers[0], errors):  # a wrapper is followed by clean-up only
        return []
    reported = _exceptions_after(markers[0], errors)
    return [error for error in reported if error.uncaught == reported[0].uncaught]


def _markers(server: ServerState, errors: Sequence[ErrorLine]) -> list[ErrorLine]:
    return _raised(server, errors) or [error for error in errors if error.final]


def _best_rule(server: ServerState, chain: Sequence[ErrorLine]) -> tuple[str, ErrorLine] | None:
    """Return the rule that explains a chain of exceptions, and the exception that it fits.

    For each traceback the last rule counts, and its last line, as the first may be only a heading.
    Among tracebacks, one with a known cause comes first, then the later rule, then the earliest.
    """
    rules = list(server.policy.exceptions.items())
    best: dict[tuple[str, ...], tuple[int, ErrorLine]] = {}  # by the frames
    for error in chain:
        fitting = (place for place, rule in enumerate(rules) if _fits(server, *rule, error))
        if (place := max(fitting, default=-1)) >= best.get(error.frames, (0, error))[0]:
            best[error.frames] = place, error
    if not best:
        return None
    place, error = max(
        best.values(), key=lambda fit: (rules[fit[0]][1].cause != CoreCause.UNKNOWN, fit[0])
    )
    return rules[place][0], error


def _fits(server: ServerState, name: str, rule: ExceptionRule, error: ErrorLine) -> bool:
    if server.stage not in rule.stages or (rule.after and name not in server.contexts):
        return False
    heads = [head for each in rule.match if (head := each.through(error.quote.text)) is not None]
    if server.up_at is not None:  # what it quotes may be a client's
        heads = [head for head in heads if not ends_in_quotes(head)]
    return bool(heads or not rule.match) and rule.is_raised_in(error.frames)


def _fatal_exceptions(server: ServerState, errors: Sequence[ErrorLine]) -> list[ErrorLine]:
    """Return the chain of exceptions that ended the first process to fail.

    Healthy servers log exceptions too, so one counts only if it was uncaught, or came after a
    report of failure, or is the last thing that was printed.
    """
    errors = [error for error in errors if error.trust > Trust.UNTRUSTED]
    if reported := reported_exceptions(server, errors):
        return reported
    markers = _markers(server, errors)
    exceptions = [e for e in own_exceptions(errors) if not markers or e.order < markers[0].order]
    if uncaught := [error for error in exceptions if error.uncaught]:
        return [error for error in uncaught if error.source == uncaught[0].source]
    last = exceptions[-1:] if not markers else []
    return [error for error in last if server.line_count - error.quote.line <= _LAST_WORDS]


def _below_heading(first: ErrorLine, errors: Sequence[ErrorLine]) -> list[ErrorLine]:
    """Return the exception that a message only announces: a thread's, or a failed check's."""
    below = _exceptions_after(first, errors)[:1]
    return [error for error in below if first.lasting or error.order - first.order <= _NEXT_LINES]


def _is_exception(marker: ErrorLine, errors: Sequence[ErrorLine]) -> bool:
    plain = (e for e in errors if not (e.signature or e.final or e.raised))
    return any(error.order == marker.order for error in plain)


def _raised(server: ServerState, errors: Sequence[ErrorLine]) -> list[ErrorLine]:
    """Return the workers' reports of failure, without those of ranks that only lost a peer."""
    raised = [error for error in errors if error.raised]
    echoes = {
        e.source for e in errors if e.signature and server.policy.signatures[e.signature].echo
    }
    return [error for error in raised if error.source not in echoes] or raised


def own_exceptions(errors: Sequence[ErrorLine]) -> list[ErrorLine]:
    """Return the plain exceptions, without those that only say that something else has failed."""
    wrappers = {error.order for error in errors if error.final or error.raised}
    return [error for error in errors if not error.signature and error.order not in wrappers]


def _printing_rank(server: ServerState, error: ErrorLine) -> int | None:
    """Return the rank that printed an error, if it is known."""
    member = server.members.get(error.source) if error.source else None
    return member.rank if member and member.is_rank else error.quote.rank


def _ranks_in(
    server: ServerState, errors: Iterable[ErrorLine], *, printers: bool = True
) -> tuple[int, ...]:
    """Return the ranks that the messages name, or else those that printed them."""
    ranks: set[int | None] = set()
    for error in errors:
        pid, rank = whole_number(error.about.get("pid")), whole_number(error.about.get("rank"))
        if rank is not None:
            member = server.members.get(error.source) if error.source else None
            engine, size = (member and member.engine) or 0, server.topology.ranks_per_engine
            ranks.add(rank + engine * size if rank < size else rank)
        elif pid is not None:
            member = server.members.get(Source(on_node(error.node, pid)))
            ranks.add(member.rank if member and member.is_rank else None)
        elif printers:
            ranks.add(_printing_rank(server, error))
    return tuple(sorted(rank for rank in ranks if rank is not None))


def _quotes_of(server: ServerState, errors: Iterable[ErrorLine]) -> tuple[Quote, ...]:
    """Return the errors as clean quotes. A process that repeats its error is quoted once."""
    distinct: dict[tuple[object, ...], ErrorLine] = {}
    for error in errors:
        distinct.setdefault((error.source, error.quote.text), error)
    chosen = sorted(list(distinct.values())[:MAX_QUOTES], key=lambda error: error.order)
    return tuple(
        replace(e.quote, text=server.clean(e.quote.text).strip(), rank=_printing_rank(server, e))
        for e in chosen
    )


def _ends_of_chain(exceptions: Sequence[ErrorLine]) -> list[ErrorLine]:
    """Return the first and the last exception of the process that raised first.

    The first is often the cause. But if it was handled, or is only a heading, the last is.
    """
    chain = [error for error in exceptions if error.source == exceptions[0].source]
    return [*chain[:1], *chain[1:][-1:]]


def _root(server: ServerState, known: Sequence[_SignatureMatch]) -> _SignatureMatch:
    """Return the earliest error that is not an `echo`, or the error that it `yields_to`."""
    place = list(server.policy.signatures).index

    def precedence(each: _SignatureMatch) -> tuple[bool, int, int]:
        # On one line the last defined wins, so a user's signature beats a built-in one.
        return each.signature.echo, each.error.order, -place(each.error.signature or "")

    root, *others = sorted(known, key=precedence)
    others = [each for each in others if _counts_as_much(each, root)]
    while reasons := [each for each in others if each.signature.cause in root.signature.yields_to]:
        root = reasons[0]
        others.remove(root)
    return root


def _behind_an_exception(
    server: ServerState,
    root: _SignatureMatch,
    known: Sequence[_SignatureMatch],
    errors: Sequence[ErrorLine],
) -> _SignatureMatch | None:
    """Look behind a lost peer, a timeout or a death for an earlier exception that caused it.

    Return that exception's match, None if it matches no signature, or `root` if there is none.
    """
    signature, first = root
    earlier = [error for error in errors if error.order < first.order]
    if not server.policy.is_second_hand(signature):
        return root
    markers = [e for e in earlier if e.raised or (e.final and _exceptions_after(e, earlier))]
    if signature.echo:
        markers += [e for e in own_exceptions(earlier) if e.trust is Trust.TRUSTED]
    if not markers:
        return root
    source = markers[0].source
    exception_lines = {error.order for error in own_exceptions(errors)}
    own = [k for k in known if k.error.source == source and k.error.order in exception_lines]
    if not own:
        return None
    named = set(_ranks_in(server, [first], printers=False))
    return root if named - {_printing_rank(server, markers[0])} else _root(server, own)


def _counts_as_much(one: _SignatureMatch, other: _SignatureMatch) -> bool:
    """An `echo` only follows from another failure, so it counts for less than any other error."""
    return other.signature.echo or not one.signature.echo


def _is_from_non_rank(server: ServerState, error: ErrorLine) -> bool:
    """Whether a known process that is not a rank printed the error."""
    return error.source is not None and _printing_rank(server, error) is None


def _exceptions_after(marker: ErrorLine, errors: Sequence[ErrorLine]) -> list[ErrorLine]:
    own = own_exceptions(errors)
    return [error for error in own if error.source == marker.source and error.order > marker.order]


def _numbers_of(first: ErrorLine, alike: Sequence[ErrorLine]) -> dict[str, float]:
    """Merge the messages' numbers. Where ranks differ, as in free memory, the least must do."""
    own = [_numbers(e.about) for e in alike if e.signature == first.signature]
    least = min(own, key=lambda numbers: (-len(numbers), *numbers.values()))
    return {k: v for e in reversed(alike) for k, v in _numbers(e.about).items()} | least


def _numbers(groups: Mapping[str, str]) -> dict[str, float]:
    numbers = {}
    for name, text in groups.items():
        with suppress(ValueError):
            if math.isfinite(number := float(text.replace(",", ""))):
                numbers[name] = number
    return numbers
