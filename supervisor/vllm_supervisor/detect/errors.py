"""Keep the lines that would explain a failure, and forget those that did no harm."""

from collections.abc import Iterable
from dataclasses import replace

from vllm_supervisor.detect.engine import Credit, Engine, Error
from vllm_supervisor.detect.hearing import Heard, Voice
from vllm_supervisor.detect.roster import whole_number
from vllm_supervisor.detect.view import View
from vllm_supervisor.model.diagnosis import Quote
from vllm_supervisor.model.states import Role
from vllm_supervisor.policy.failures import Signature
from vllm_supervisor.vllm.lines import Line, Source, ends_in_quotes, may_quote, parse_line

KINDS = frozenset({"signature", "raised", "failed", "exception"})
_HARMLESS = {"DEBUG", "INFO", "WARNING"}
_IDLE_MEMORY = 60  # seconds
_REORDERING = 1  # seconds by which a process's two streams may be read out of order


def note_errors(view: View, at: float, heard: Heard) -> None:
    line = heard.line
    kinds = {"failed"} if line.level in _HARMLESS else KINDS
    if kinds.isdisjoint(heard.kinds) or "harmless" in heard.kinds:
        return
    ranks = (groups.get("rank") for (kind, _), groups in heard.meanings if kind == "rank")
    quote = Quote(view.line_count, line.text, whole_number(next(ranks, None)))
    for (kind, name), groups in heard.meanings:
        signature = view.policy.signatures[name] if kind == "signature" else None
        if kind not in kinds or (signature and not _in_context(view, line, signature)):
            continue
        error = Error(
            at,
            quote,
            line.source,
            order=_order(view),
            credit=_credit(view, heard, kind, signature),
            signature=name if signature else None,
            raised=kind == "raised",
            final=kind == "failed",
            uncaught=line.level is None,
            about=groups,
            phase_count=view.phase_count,
            node=line.node,
        )
        for engine in view.engines_of(view.author(line)):
            engine.note_error(error)


def note_companion_line(view: View, at: float, log: str, raw: str) -> bool:
    """Whether it shows a failure. Another program's troubles are mostly its own."""
    view.companion_line_counts[log] += 1
    errors = [
        Error(
            at,
            Quote(view.companion_line_counts[log], line.text, log=log),
            None,
            order=_order(view),
            credit=Credit.TRUSTED if view.up_at is None else Credit.PLAUSIBLE,
            signature=name,
            about=groups,
            phase_count=view.phase_count,
        )
        for line in parse_line(raw)
        for (kind, name), groups in view.policy.line_meanings.search(line.text)
        if kind == "signature" and view.policy.signatures[name].companion
    ]
    for error in errors:
        for engine in view.engines.values():
            engine.note_error(error)
    return bool(errors)


def outlive_errors(view: View, at: float, source: Source | None) -> None:
    """`source` has entered a new phase of start-up, so earlier errors may have done no harm.

    But one rank can fail while another goes on alone, as far as their next collective.
    """
    for engine in view.engines.values():
        failed = {error.source for error in engine.errors if error.raised or error.final}

        def outlived(error: Error) -> bool:
            if not error.signature:
                return True
            went_on = source is not None and error.source == source and at - error.at > _REORDERING
            return went_on or view.phase_count - error.phase_count >= 2

        engine.errors = [e for e in engine.errors if e.source in failed or not outlived(e)]


def forget_idle_errors(view: View, now: float) -> None:
    """Without an advance to clear them: while the server is held, or cannot be asked."""
    for engine in view.engines.values():
        if engine.errors and view.owed_since(engine) is None:
            engine.errors = [e for e in engine.errors if e.raised or now - e.at < _IDLE_MEMORY]


def as_if_serving(view: View, error: Error) -> Error:
    """With no more credit than its process gets once clients can reach the server."""
    member = view.members.get(error.source) if error.source else None
    most = Credit.PLAUSIBLE if member is None else Credit.TRUSTED
    if member and member.role is Role.FRONTEND:
        most = Credit.PLAUSIBLE if error.final else Credit.HEARSAY
    return replace(error, credit=min(error.credit, most))


def errors_of(engines: Iterable[Engine], least: Credit = Credit.PLAUSIBLE) -> list[Error]:
    """The earliest first."""
    every = {id(e): e for engine in engines for e in engine.errors if e.credit >= least}
    return sorted(every.values(), key=lambda error: error.order)


def _in_context(view: View, line: Line, signature: Signature) -> bool:
    """A common exception can tell a cause by the frames of its traceback."""
    after = signature.after
    return after is None or any(map(after.matches, view.last_lines.get(line.source, ())))


def _order(view: View) -> int:
    return view.line_count + view.companion_line_counts.total()


def _credit(view: View, heard: Heard, kind: str, signature: Signature | None) -> Credit:
    role = view.role_behind(heard.line)
    computes = role in (Role.ENGINE, Role.WORKER)
    if heard.voice is Voice.SIDE_ERROR:
        return Credit.HEARSAY
    if view.up_at is None:  # no client yet, but a wrapper or a library may only be grumbling
        uncaught = "exception" in heard.kinds and (heard.line.level is None or bool(signature))
        fatal = uncaught or kind == "raised" or "failed" in heard.kinds
        return Credit.TRUSTED if computes or fatal else Credit.PLAUSIBLE
    if signature and may_quote(heard.line.text) and _is_quoted(signature, heard):
        return Credit.HEARSAY
    if role is Role.FRONTEND:  # what it logs is about a request; what it leaves uncaught is its own
        its_own = kind == "failed" or (kind == "exception" and heard.line.level is None)
        return Credit.PLAUSIBLE if its_own else Credit.HEARSAY
    return Credit.TRUSTED if computes else Credit.PLAUSIBLE


def _is_quoted(signature: Signature, heard: Heard) -> bool:
    relayed = (groups.get("text") for (kind, _), groups in heard.meanings if kind == "relay")
    text = next(relayed, None) or heard.line.text
    heads = [head for pattern in signature.match if (head := pattern.before(text)) is not None]
    return bool(heads) and all(map(ends_in_quotes, heads))
