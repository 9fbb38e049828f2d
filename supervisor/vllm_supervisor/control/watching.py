"""One look at a running server: what state is it in, and is it time to act?"""

from collections.abc import Sequence

from vllm_supervisor.control import failures, observing, restarting
from vllm_supervisor.control.cutting import cut_when_due
from vllm_supervisor.control.incidents import end_outage, notify_of_lapsed
from vllm_supervisor.control.outlook import look_ahead
from vllm_supervisor.control.probing import send_probes
from vllm_supervisor.control.target import Actions, Target, Task
from vllm_supervisor.detect.diagnosis import describe_doubt, diagnose_hang
from vllm_supervisor.detect.engine import EngineState
from vllm_supervisor.detect.errors import forget_idle_errors
from vllm_supervisor.detect.rules import Facts, Match, facts_of, judge
from vllm_supervisor.detect.state import ServerState
from vllm_supervisor.model.actions import Announce
from vllm_supervisor.model.observations import Reply
from vllm_supervisor.model.states import Stage, State, duration, waits_for
from vllm_supervisor.recover.history import (
    after_cleared_stall,
    after_first_token,
    after_serving,
    patience,
)

_UNREACHABLE = "no HTTP endpoint is in reach (see --url); watching its processes only"


def tick(target: Target, server: ServerState, now: float) -> Actions:
    policy = target.policy
    gap = 0 if target.ticked_at is None else now - target.ticked_at
    target.ticked_at = now
    if gap > policy.probes.longest_gap:
        server.restart_clocks(now)
        yield Announce("gap", f"we saw nothing for {duration(gap)}; deadlines restart", "warning")

    forget_idle_errors(server, now)
    engines = [facts_of(server, engine, now) for engine in server.engines.values()]
    if target.history.hold or server.unseen_nodes:
        _forget_stalls(server)
    else:
        yield from _remember_cleared_stalls(target, engines, now)
    judgement = judge(policy, engines, target.patience(now))
    target.is_doubted, target.is_hung = bool(judgement.doubt), bool(judgement.hang)
    if target.drain:
        yield from restarting.keep_draining(target, server, target.drain, now)
        if target.task is Task.WATCHING:
            yield from send_probes(target, server, engines, now)
        return
    # Doubt first: a server that is ready turns suspect before it is judged.
    may_judge = not (target.is_deferred or target.unacted)
    if judgement.hang and may_judge and target.state is not State.SERVING:
        yield from failures.hung(target, server, diagnose_hang(server, judgement.hang, now), now)
        return

    _note_first_service(target, server, now)
    if target.unacted:
        yield from observing.note_comeback(target, server, now)
    if server.unreachable and target.reason != _UNREACHABLE:
        yield Announce("endpoint", _UNREACHABLE, "warning")
    yield from target.enter(*_state(target, server, engines, judgement.doubt), now)
    if target.state is State.SERVING:
        yield from _serving(target, server, now)
    yield from _announce_explanation(server, engines)
    yield from send_probes(target, server, engines, now)
    cut_when_due(target, server, now)
    if target.is_doubted or target.state is not State.SUSPECT:
        look_ahead(target, server, engines, now)
    else:
        target.forecast = None


def _note_first_service(target: Target, server: ServerState, now: float) -> None:
    def serves(engine: EngineState) -> bool:
        reply, sent_at = engine.canary_reply, engine.canary_sent_at
        if reply is None:  # tokens may be the first canary's, which can still fail
            is_queued = sent_at is not None and now - sent_at >= server.policy.probes.canary_after
            return is_queued and engine.last_token_at is not None
        if reply is Reply.UNAVAILABLE and not engine.requests and not target.observing:
            return True  # only real traffic can bring a token, and that needs readiness
        has_tokens = engine.last_token_at is not None and reply is not Reply.FAILED
        return reply is Reply.ANSWERED or has_tokens

    if not target.has_served and server.up_at is not None and not server.held:
        target.has_served = all(map(serves, server.engines.values()))


def _state(
    target: Target, server: ServerState, engines: Sequence[Facts], doubt: Match | None
) -> tuple[State, str]:
    if target.unacted:
        return State.SUSPECT, target.unacted
    if server.held:
        why = f"it {waits_for(server.awaited[0])}" if server.awaited else "vLLM is paused or asleep"
        return State.HELD, why
    if server.unreachable:
        return State.STARTING, _UNREACHABLE
    explanation = next(filter(None, (_explanation(server, facts) for facts in engines)), None)
    if server.up_at is None:
        peers = engines[0].may_wait_for
        plain = "waiting for the server to listen" + (f", which needs {peers}" if peers else "")
        return State.STARTING, explanation or plain
    no_canary = all(engine.canary_reply is Reply.UNAVAILABLE for engine in server.engines.values())
    if not target.has_served:
        plain = "waiting for the first token" + (", as the canary is unavailable" * no_canary)
        return State.WARMING, explanation or plain
    if doubt:
        return State.SUSPECT, describe_doubt(server, doubt)
    if target.state is State.SUSPECT and _doubt_stands(target, server):
        return State.SUSPECT, target.reason
    if no_canary:
        return State.SERVING, explanation or "it takes requests, but not the canary"
    return State.SERVING, explanation or "it answers"


def _doubt_stands(target: Target, server: ServerState) -> bool:
    """Neither lost evidence nor the new deadlines after a hold show that the server works."""
    asked = (e for e in server.engines.values() if e.canary_reply is not Reply.UNAVAILABLE)
    since = target.since or 0
    unproven = any((engine.worked_at or 0) < since for engine in asked)
    return unproven and (server.frontend_silent or target.resumed_at >= since)


def _explanation(server: ServerState, facts: Facts) -> str | None:
    """What accounts for the present wait, if there is one and anything does."""
    timing = server.policy.probes
    waiting = facts.seconds.get("unanswered_for", 0) >= timing.canary_after
    fresh = facts.seconds.get("unexplained_for", 0) <= timing.stacks_after + 2 * timing.interval
    return facts.engine.stall.explanation if waiting and fresh else None


def _announce_explanation(server: ServerState, engines: Sequence[Facts]) -> Actions:
    """Not acting is a decision too. Said at doubling intervals, so as not to flood the log."""
    for facts in engines[:1] if server.up_at is None else engines:
        stall, waited = facts.engine.stall, facts.seconds.get("unanswered_for", 0)
        due = max(2 * server.policy.probes.canary_after, 2 * stall.announced_after)
        if waited >= due and (explanation := _explanation(server, facts)):
            stall.announced_after = waited
            yield Announce("waiting", f"no answer for {duration(waited)}, but {explanation}")


def _forget_stalls(server: ServerState) -> None:
    """Those that an operator or an unseen node may explain must not lengthen later deadlines."""
    for engine in server.engines.values():
        engine.stall.longest_unexplained = 0
        engine.cleared.clear()


def _remember_cleared_stalls(target: Target, engines: Sequence[Facts], now: float) -> Actions:
    rule = target.policy.patience
    for facts in engines:
        stall, cleared = facts.engine.stall, facts.engine.cleared
        may_be_a_queue = facts.state is Stage.SERVING and not facts.has_metrics
        if not may_be_a_queue and not facts.may_wait_for:
            unexplained = facts.seconds.get("unexplained_for", 0)
            stall.longest_unexplained = max(stall.longest_unexplained, unexplained)
        while cleared:
            stage, seconds = cleared.popitem()
            before = target.history
            target.history = after_cleared_stall(before, stage, seconds, rule, now)
            if target.history != before:
                least = duration(patience(target.history, rule, now).get(stage, 0))
                reason = f"a stall of {duration(seconds)} while {stage} cleared by itself"
                yield Announce("patience", f"{reason}; the next gets at least {least}")


def _serving(target: Target, server: ServerState, now: float) -> Actions:
    if target.outage:
        took = now - target.outage[-1].at
        details = {"cause": target.outage[-1].cause, "seconds": round(took, 1)}
        yield Announce("recovered", f"serving {duration(took)} after the verdict", details=details)
        yield from end_outage(target, now)
    yield from notify_of_lapsed(target, now)
    if server.first_token_at is not None and not target.is_remembered:
        target.is_remembered = True
        command = target.shown(target.history.remedies)
        target.history = after_first_token(target.history, command, target.image, now)
    on_probation = [applied.remedy for applied in target.history.remedies if not applied.proven]
    if on_probation or target.history.failed_starts:
        spans = [
            engine.last_token_at - engine.first_token_at
            for engine in server.engines.values()
            if engine.last_token_at is not None and engine.first_token_at is not None
        ]
        target.history = after_serving(target.history, min(spans, default=0))
    for applied in target.history.remedies:
        if applied.proven and applied.remedy in on_probation:
            reason = f"the server has served for {duration(applied.probation)} with it"
            yield Announce("remedy-proven", reason, details={"remedy": applied.remedy})
