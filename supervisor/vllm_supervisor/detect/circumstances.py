"""Refine the cause of a failure by what surrounds it.

None of this shows a failure by itself: an OOM kill, a driver's complaint, the size of the server.
"""

import signal
from collections.abc import Sequence
from dataclasses import replace

from vllm_supervisor.detect.engine import ErrorLine
from vllm_supervisor.detect.errors import errors_of
from vllm_supervisor.detect.first_error import SuspectedCause, own_exceptions
from vllm_supervisor.detect.state import ServerState
from vllm_supervisor.model.diagnosis import CoreCause, Quote
from vllm_supervisor.policy.failures import ExceptionRule

_SHORTLY = 30  # seconds between a failure and what may explain it
_FEW_LINES = 10  # the same for the kernel's lines in a saved log, which have another clock
_DEATHS = (CoreCause.WORKER_DIED, CoreCause.ENGINE_DIED, CoreCause.SERVER_KILLED)


def in_its_circumstances(
    server: ServerState, suspect: SuspectedCause, ended_by: int | None, now: float
) -> SuspectedCause:
    """Return the suspect, or the cause that its circumstances point to."""
    policy, errors = server.policy, errors_of(server.engines.values())
    is_unexplained = suspect.cause == CoreCause.UNKNOWN and not suspect.signature
    if suspect.cause in _DEATHS or is_unexplained:
        suspect = _by_a_line(server, suspect, errors, now) or _by_signal(server, suspect, ended_by)
    cause = policy.causes[suspect.cause]
    if cause.with_one_rank and _has_one_rank(server):
        return replace(suspect, cause=cause.with_one_rank, signature=None)
    if cause.signals and (top := server.crash_frame):
        frame = server.clean(top.text).strip()
        description = ", at ".join(filter(None, [suspect.description, frame]))
        return _with_evidence(suspect, replace(top, text=frame), description)
    return suspect


def cause_after_oom_kill(
    server: ServerState, suspect: SuspectedCause, ended_by: int | None, now: float
) -> str | None:
    """Return the cause to name instead, if the kernel's OOM killer is likely to blame."""
    if server.oom_kill_at is None or now - server.oom_kill_at > _SHORTLY:
        return None
    policy = server.policy
    # Whatever an exception's frames suggest, it may only follow from another process's death.
    is_inferred = isinstance(policy.symptoms.get(suspect.signature or ""), ExceptionRule)
    cause = CoreCause.UNKNOWN if is_inferred else suspect.cause
    follows = _follows_from_oom_kill(server, suspect, ended_by, server.oom_kill_at)
    return policy.causes[cause].after_oom_kill if follows else None


def _by_a_line(
    server: ServerState, suspect: SuspectedCause, errors: Sequence[ErrorLine], now: float
) -> SuspectedCause | None:
    line = server.circumstance
    if not line or not (signature := server.policy.signatures.get(line.signature or "")):
        return None
    failure = next((error for error in errors if error.final or error.signature), None)
    is_near = abs((failure.at if failure else now) - line.at) <= _SHORTLY
    if not is_near and not (failure and abs(failure.order - line.order) <= _FEW_LINES):
        return None
    quote = replace(line.quote, text=server.clean(line.quote.text).strip())
    named = replace(suspect, cause=signature.cause, signature=line.signature)
    return _with_evidence(named, quote, quote.text)


def _by_signal(
    server: ServerState, suspect: SuspectedCause, ended_by: int | None
) -> SuspectedCause:
    name = next((each.name for each in signal.Signals if each == ended_by), None)
    named = (cause for cause, entry in server.policy.causes.items() if name in entry.signals)
    cause = next(named, None)
    return replace(suspect, cause=cause, signature=None) if cause else suspect


def _has_one_rank(server: ServerState) -> bool:
    """Whether the user's launch splits no layer.

    If a remedy has left one rank, the cause must stay the same, so that the remedy is taken back.
    A log's arguments may be cut short, so its ranks count too.
    """
    own = server.own_topology
    topology = own if own and own.sizes_known else server.topology
    ranks = (member.rank for member in server.members.values() if member.is_rank)
    is_whole = topology.sizes_known and topology.tensor * topology.data == 1
    return is_whole and (topology.pipeline > 1 or not any(ranks))


def _with_evidence(suspect: SuspectedCause, quote: Quote, description: str) -> SuspectedCause:
    others = (each for each in suspect.quotes if (each.line, each.log) != (quote.line, quote.log))
    quotes = sorted([*others, quote], key=lambda each: each.line)
    return replace(suspect, description=description, quotes=tuple(quotes))


def _follows_from_oom_kill(
    server: ServerState, suspect: SuspectedCause, ended_by: int | None, killed_at: float
) -> bool:
    """The kernel counts for a whole control group, so a failure with a cause of its own is out."""
    if signature := server.policy.signatures.get(suspect.signature or ""):
        return server.policy.is_second_hand(signature) or not signature.is_specific
    if ended_by not in (None, signal.SIGKILL) and not server.gone:
        return False
    errors = errors_of(server.engines.values())
    exceptions = own_exceptions(errors)
    if ended_by == signal.SIGKILL:  # some versions kill themselves after a fatal exception
        failed = {error.source for error in errors if error.raised or error.final}
        exceptions = [error for error in exceptions if error.source in failed]
    return not exceptions or _died_silently(server, errors, killed_at)


def _died_silently(server: ServerState, errors: Sequence[ErrorLine], killed_at: float) -> bool:
    """Whether the first processes to end did so at the OOM kill, and printed no error."""
    first_at = min(server.gone.values(), default=None)
    if first_at is None or abs(first_at - killed_at) > server.policy.probes.interval:
        return False
    first = {member.source for member, at in server.gone.items() if at == first_at}
    return first.isdisjoint(error.source for error in errors)
