"""A look at a running server on each tick: is it ready, in doubt or hung, and what comes next?

Nothing here changes the phase. `machine.py` does that with what is found.
"""

from collections.abc import Generator, Sequence

from vllm_supervisor.control.incidents import (
    changed_warnings,
    end_outage,
    in_words,
    notify_after_takeover,
)
from vllm_supervisor.control.phases import Instance, Running, Verdict
from vllm_supervisor.control.probing import cut_recording, next_probe_at, send_probes
from vllm_supervisor.control.target import Actions, Target
from vllm_supervisor.detect.diagnosis import (
    describe,
    describe_doubt,
    diagnose_exit,
    diagnose_hang,
    diagnose_outside_end,
    diagnose_vanishing,
)
from vllm_supervisor.detect.engine import EngineState
from vllm_supervisor.detect.errors import forget_idle_errors
from vllm_supervisor.detect.rules import (
    Facts,
    Judgement,
    facts_of,
    first_match,
    judge,
    nearest_hang,
)
from vllm_supervisor.detect.state import ServerState
from vllm_supervisor.model import observations as seen
from vllm_supervisor.model.actions import Action, Announce
from vllm_supervisor.model.diagnosis import CoreCause, Diagnosis
from vllm_supervisor.model.launch import IMAGE
from vllm_supervisor.model.observations import Reply
from vllm_supervisor.model.states import Stage, State, duration, waits_for
from vllm_supervisor.model.status import Next
from vllm_supervisor.policy.schema import Hang
from vllm_supervisor.recover.decide import decide
from vllm_supervisor.recover.history import (
    after_cleared_stall,
    after_first_token,
    after_serving,
    learn,
    patience,
)
from vllm_supervisor.recover.loans import after_serving_without

_UNREACHABLE = "no HTTP endpoint is in reach (see --url); watching its processes only"
_CHECKING = "checking its answers"
_FORECAST_LASTS = 4  # seconds; making one costs ten times as much as the rest of a tick


def judge_server(
    target: Target, instance: Instance, gap: float, now: float
) -> Generator[Action, None, list[Facts]]:
    """Apply the policy's rules, and return each engine's facts. `gap` is since the last tick."""
    server = instance.server
    if gap > target.policy.probes.longest_gap:
        server.restart_clocks(now)
        yield Announce("gap", f"we saw nothing for {duration(gap)}; deadlines restart", "warning")
    if (late := gap - target.policy.probes.tick) > 0:  # the probes' own limits stood still too
        instance.probes_due_by = {probe: at + late for probe, at in instance.probes_due_by.items()}
    forget_idle_errors(server, now)
    engines = [facts_of(server, engine, now) for engine in server.engines.values()]
    if target.history.hold or server.unseen_nodes:
        _forget_stalls(server)
    else:
        yield from _remember_cleared_stalls(target, engines, now)
    instance.judgement = Judgement()
    if ailing := [facts for facts in engines if facts.seconds or facts.shm_warnings]:
        hangs, least = _hang_rules(target, server, ailing, now), _patience(target, server, now)
        instance.judgement = judge(target.policy.doubts, hangs, ailing, least)
    instance.stalled = {facts.engine.index for facts in ailing if _is_stalled(instance, facts)}
    _note_first_service(target, instance, now)
    yield from _update_warnings(target, instance, engines, now)
    return engines


def may_give_verdict(target: Target) -> bool:
    """Doubt comes first: a server that is ready turns suspect before it is judged."""
    return not target.is_blocked and target.published.state is not State.SERVING


def has_come_back(target: Target, instance: Instance, verdict: Verdict) -> bool:
    """A doubt also lifts while somebody kills the server, so it takes a token to show that."""

    def works(engine: EngineState) -> bool:
        return (engine.last_token_at or 0) > verdict.at or _needs_traffic(target, engine)

    has_tokens = all(map(works, instance.server.engines.values()))
    has_come_up = verdict.diagnosis.stage is Stage.STARTING and instance.has_served
    return (has_tokens or has_come_up) and not instance.judgement.doubt


def assess(target: Target, instance: Instance, engines: Sequence[Facts]) -> Actions:
    """Work out the server's health, which is the public state while it runs."""
    if instance.server.unreachable and instance.health[1] != _UNREACHABLE:
        yield Announce("endpoint", _UNREACHABLE, "warning")
    instance.health = _health(target, instance, engines)


def carry_on(target: Target, instance: Instance, engines: Sequence[Facts], now: float) -> Actions:
    """The rest of a tick on which the server is left running."""
    if target.published.state is State.SERVING:
        yield from _note_serving(target, instance, now)
    yield from _announce_explanation(instance.server, engines)
    yield from send_probes(target, instance, engines, now)
    cut_recording(target, instance, now)
    _look_ahead(target, instance, now)
    if target.published.state is State.SERVING and not target.history.hold:
        has_symptoms = any(facts.seconds or facts.shm_warnings for facts in engines)
        instance.quiet_until = 0 if has_symptoms else next_probe_at(instance, now)


def diagnose_end(
    instance: Instance, event: seen.Exited | seen.NodeEnded | seen.Vanished, now: float
) -> Diagnosis | None:
    """Why the server has ended. None for a node that goes with a pod which is being deleted."""
    server = instance.server
    match event:
        case seen.Exited(with_docker=True):
            reason = "the container ended while the Docker Engine was away"
            return diagnose_outside_end(server, CoreCause.DOCKER_RESTARTED, reason, now)
        case seen.Exited(code, oom_kills):
            server.unseen_nodes = event.unseen_nodes
            server.note_oom_kills(now, oom_kills)
            return diagnose_exit(server, code, now)
        case seen.NodeEnded() if instance.suspension:
            return None
        case seen.NodeEnded(node, int(code), oom_kills):
            server.note_oom_kills(now, oom_kills)
            return diagnose_exit(server, code, now, node)
        case seen.NodeEnded(node):
            reason = f"node {node} no longer runs its part of the server"
            return diagnose_outside_end(server, CoreCause.NODE_LOST, reason, now)
        case seen.Vanished(reason):
            return diagnose_vanishing(server, reason, instance.coming_hang, now)


def _update_warnings(
    target: Target, instance: Instance, engines: Sequence[Facts], now: float
) -> Actions:
    rules = target.policy.warnings if any(facts.seconds for facts in engines) else {}
    summaries = {
        name: f"{rule.summary.rstrip('.')}: {describe(instance.server, match)}"
        for name, rule in rules.items()
        if (match := first_match({name: rule}, engines, {}))
    }
    instance.warnings = yield from changed_warnings(instance.warnings, summaries, now)


def _is_stalled(instance: Instance, facts: Facts) -> bool:
    """Without metrics and stacks, or before the first token, it takes a doubt to show a stall."""
    is_seen = facts.state is Stage.SERVING and facts.has_metrics and facts.engine.stall.is_in_step
    unexplained = facts.seconds.get("unexplained_for", 0)
    is_long = unexplained >= instance.server.policy.probes.stacks_after
    return is_long and (is_seen or instance.judgement.doubt is not None)


def _hang_rules(
    target: Target, server: ServerState, engines: Sequence[Facts], now: float
) -> dict[str, Hang]:
    """The rules that may give a verdict. An early one may be wrong, so it must never blame flags.

    A failure that recurs therefore gets the full deadline, in which a slow step can still end.
    """
    history, policy = target.history, target.policy

    def would_blame_flags(name: str, rule: Hang) -> bool:
        if (coming := nearest_hang({name: rule}, engines, {})) is None:
            return False
        diagnosis = diagnose_hang(server, coming[0], now)
        return learn(diagnosis, history, policy, now).wants_remedy(policy)

    rules = policy.active_hangs.items()
    return {
        name: rule for name, rule in rules if not (rule.early and would_blame_flags(name, rule))
    }


def _patience(target: Target, server: ServerState, now: float) -> dict[Stage, float]:
    """How long an unexplained stall may last at least, by the server's past and by its flags."""
    rule = target.policy.patience
    stages = patience(target.history, rule, now)
    # Unlike a single stall, slow steps come in a row, and two may pass before one is reported.
    if (slow := max(e.step_times.slow_step for e in server.engines.values())) >= rule.shortest:
        steps = min(target.policy.steps.margin * slow, rule.longest)
        stages[Stage.SERVING] = max(steps, stages.get(Stage.SERVING, 0))
    if least := server.least_patience:
        stages |= {s: max(least, stages.get(s, 0)) for s in (Stage.WARMING, Stage.SERVING)}
    return stages


def _look_ahead(target: Target, instance: Instance, now: float) -> None:
    """Forecast the verdict that a doubt is heading for, so that `status` can show it."""
    server, policy, doubt = instance.server, target.policy, instance.judgement.doubt
    last, last_hang, instance.forecast = instance.forecast, instance.coming_hang, None
    if not doubt and target.published.state is State.SUSPECT:
        return  # the evidence is lost, as when somebody kills it, and the last forecast names why
    instance.coming_hang = None
    if not doubt or (isinstance(target.phase, Running) and target.phase.verdict):
        return
    if nearest := instance.judgement.nearest:
        instance.coming_hang, seconds = nearest
        if target.is_blocked:
            return
        is_same_rule = last_hang is not None and last_hang.name == instance.coming_hang.name
        if last and is_same_rule and now - instance.forecast_made_at < _FORECAST_LASTS:
            step = last.step
        else:
            diagnosis = diagnose_hang(server, instance.coming_hang, now)
            decision = decide(diagnosis, target.history, target.command, policy, now)
            step = "would " * target.observing + in_words(decision, target)
            instance.forecast_made_at = now
        instance.forecast = Next(step, now + seconds)


def _needs_traffic(target: Target, engine: EngineState) -> bool:
    """Without a canary only real traffic can bring a token, and that needs our readiness."""
    has_no_canary = engine.canary_reply is Reply.UNAVAILABLE
    return has_no_canary and not engine.requests and not target.observing


def _note_first_service(target: Target, instance: Instance, now: float) -> None:
    server = instance.server

    def serves(engine: EngineState) -> bool:
        reply, sent_at = engine.canary_reply, engine.canary_sent_at
        if reply is None:  # tokens may be the first canary's, which can still fail
            is_queued = sent_at is not None and now - sent_at >= server.policy.probes.canary_after
            return is_queued and engine.last_token_at is not None
        if _needs_traffic(target, engine):
            return True
        if engine.answers.is_undecided:
            # Where clients have not waited for our readiness, the check may be in their queue.
            has_clients = server.traffic.served_at or not engine.metrics_fresh
            is_late = now - (engine.first_token_at or now) >= server.policy.probes.canary_after
            return bool(has_clients) and is_late and not engine.answers.wrong
        has_tokens = engine.last_token_at is not None and reply is not Reply.FAILED
        return reply is Reply.ANSWERED or has_tokens

    if not instance.has_served and server.up_at is not None and not server.paused:
        instance.has_served = all(map(serves, server.engines.values()))


def _health(target: Target, instance: Instance, engines: Sequence[Facts]) -> tuple[State, str]:
    server, doubt = instance.server, instance.judgement.doubt
    if server.paused:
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
    if not instance.has_served:
        plain = "waiting for the first token" + (", as the canary is unavailable" * no_canary)
        for answers in (engine.answers for engine in server.engines.values()):
            if answers.is_undecided:
                plain = server.clean(answers.wrong.detail) if answers.wrong else _CHECKING
        return State.WARMING, explanation or plain
    if doubt:
        return State.SUSPECT, describe_doubt(server, doubt)
    wrong = next((e.answers.wrong for e in server.engines.values() if e.answers.wrong), None)
    if wrong and server.known.excuses_faults(wrong.last_at, server.policy):
        return State.SUSPECT, f"it may be waiting for new weights; {server.clean(wrong.detail)}"
    if target.published.state is State.SUSPECT and _doubt_stands(target, server):
        return State.SUSPECT, target.published.reason
    if no_canary:
        return State.SERVING, explanation or "it takes requests, but not the canary"
    return State.SERVING, explanation or "it answers"


def _doubt_stands(target: Target, server: ServerState) -> bool:
    """Neither lost evidence nor the new deadlines after a hold show that the server works."""
    asked = (e for e in server.engines.values() if e.canary_reply is not Reply.UNAVAILABLE)
    since = target.published.since or 0
    unproven = any((engine.worked_at or 0) < since for engine in asked)
    return unproven and (server.frontend_silent or target.resumed_at >= since)


def _explanation(server: ServerState, facts: Facts) -> str | None:
    """What accounts for the present wait, if there is one and anything does."""
    timing = server.policy.probes
    waiting = facts.seconds.get("unanswered_for", 0) >= timing.canary_after
    fresh = facts.seconds.get("unexplained_for", 0) <= timing.stacks_after + 2 * timing.interval
    return facts.engine.stall.explanation if waiting and fresh else None


def _announce_explanation(server: ServerState, engines: Sequence[Facts]) -> Actions:
    """Say why we do not act, at doubling intervals so as not to flood the log."""
    for facts in engines[:1] if server.up_at is None else engines:
        stall, waited = facts.engine.stall, facts.seconds.get("unanswered_for", 0)
        due = max(2 * server.policy.probes.canary_after, 2 * stall.announced_after)
        if waited >= due and (explanation := _explanation(server, facts)):
            stall.announced_after = waited
            yield Announce("waiting", f"no answer for {duration(waited)}, but {explanation}")


def _forget_stalls(server: ServerState) -> None:
    """A stall that an operator or an unseen node may explain must not lengthen later deadlines."""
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
        # The waits of a crawl must not lengthen deadlines, and only the next scrape shows one.
        pace, engine = facts.engine.pace, facts.engine
        if pace.crawl or (facts.has_metrics and engine.metrics_at < engine.advanced_at):
            continue
        if pace.has_crawled:
            pace.has_crawled = False
            cleared.pop(Stage.SERVING, None)
        while cleared:
            stage, seconds = cleared.popitem()
            before = target.history
            target.history = after_cleared_stall(before, stage, seconds, rule, now)
            if target.history != before:
                least = duration(patience(target.history, rule, now).get(stage, 0))
                reason = f"a stall of {duration(seconds)} while {stage} cleared by itself"
                yield Announce("patience", f"{reason}; the next gets at least {least}")


def _note_serving(target: Target, instance: Instance, now: float) -> Actions:
    """End the outage, remember that this launch works, and count towards proving its remedies."""
    server = instance.server
    if target.outage:
        took = now - target.outage[-1].at
        details = {"cause": target.outage[-1].cause, "seconds": round(took, 1)}
        yield Announce("recovered", f"serving {duration(took)} after the verdict", details=details)
        yield from end_outage(target, now)
    yield from notify_after_takeover(target, now)
    if server.first_token_at is not None and not instance.is_in_history:
        instance.is_in_history = True
        command, image = target.shown(target.history.remedies), instance.launch.container.get(IMAGE)
        target.history = after_first_token(target.history, command, image, now)
        target.history = after_serving_without(target.history)
    on_probation = [applied.remedy for applied in target.history.remedies if not applied.proven]
    if on_probation or target.history.failed_starts:
        load = server.traffic.served_for
        spans = [
            engine.last_token_at - engine.first_token_at
            for engine in server.engines.values()
            if engine.last_token_at is not None and engine.first_token_at is not None
        ]
        target.history = after_serving(target.history, min(spans, default=0), load)
    for applied in target.history.remedies:
        if applied.proven and applied.remedy in on_probation:
            whom = " clients" * applied.needs_load
            reason = f"the server has served{whom} for {duration(applied.probation)} with it"
            yield Announce("remedy-proven", reason, details={"remedy": applied.remedy})
