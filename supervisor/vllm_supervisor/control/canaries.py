"""When each engine gets a canary, and with which prompts.

A canary is a real request, so an idle server gets few. While a client may be waiting it gets one as
soon as it has been quiet for `probes.canary_after`, since vLLM's metrics show a request only after
its first step, and a hang in that step would look like an idle server.
"""

from vllm_supervisor.control.phases import Instance
from vllm_supervisor.control.target import Actions
from vllm_supervisor.detect.engine import EngineState
from vllm_supervisor.detect.state import ServerState
from vllm_supervisor.model.actions import SendCanary
from vllm_supervisor.model.incident import CanarySent
from vllm_supervisor.model.observations import Reply
from vllm_supervisor.model.states import State

_CONFIRMING = 60  # seconds


def send_canaries(instance: Instance, answered: str | None, now: float) -> Actions:
    """`answered` is the digest of the canary that this launch has answered before."""
    server, timing = instance.server, instance.server.policy.probes
    waiting = server.traffic.waiting_since(server.scraped_at, timing.keep_alive)
    is_awaited = bool(waiting) or instance.health[0] is not State.SERVING
    # Once weights change, what the prefix cache has of our prompts may be nonsense.
    is_cache_stale = server.known.weights_changed_at is not None
    for place, (index, engine) in enumerate(sorted(server.engines.items())):
        is_free = now >= instance.probes_due_by.get(index, now)
        if not is_free or not _is_due(server, engine, is_awaited, now):
            continue
        # The wait began when the client came, and not when we noticed it.
        newcomers = (at for at in waiting if at > (engine.canary_returned_at or now))
        sent = CanarySent(index, min(newcomers, default=now))
        engine.canary_sent(now, sent.wait_began_at)
        if instance.recorder:
            instance.recorder.add(now, sent)
        is_patient = _must_keep_its_place(server, engine)
        timeout = timing.canary_timeout_without_metrics if is_patient else timing.canary_timeout
        instance.probes_due_by[index] = now + timeout + timing.timeout
        pin = place if len(server.engines) > 1 else None
        # A crawling engine gets the smallest request, or our own prompt would pass for progress.
        is_plain = engine.pace.crawl is not None
        prompts = () if is_plain else server.known.prompts_for(engine.answers, server.policy)
        if prompts:
            engine.answers.asked_at = engine.answers.asked_at or now
        is_timed = engine.step_times.is_retiming  # so all its tokens must be computed
        salt = f"vllm-supervisor-{now:.1f}" if is_cache_stale or is_timed else None
        yield SendCanary(index, pin, timeout, answered, prompts, salt)


def _is_due(server: ServerState, engine: EngineState, is_awaited: bool, now: float) -> bool:
    timing, returned_at = server.policy.probes, engine.canary_returned_at
    if returned_at is None:
        return True
    since_last, quiet_for = now - returned_at, now - max(engine.advanced_at, returned_at)
    if engine.answers.is_undecided and engine.canary_reply in (Reply.ANSWERED, Reply.HELD):
        wrong = engine.answers.wrong  # for long only where we may not act, as under `--observe`
        pause = timing.interval if wrong and wrong.seconds < _CONFIRMING else timing.check_every
        return not wrong or since_last >= pause
    # Where something looks wrong, let the server show at once that it works all the same.
    if server.stopped_since or any(error.alarming for error in engine.errors):
        if quiet_for >= min(timing.canary_after, timing.interval / 2):
            return True
    elif quiet_for >= timing.canary_after and (is_awaited or _may_owe_work(server, engine)):
        return True
    if since_last < timing.canary_after:
        return False
    if engine.failing or server.traffic.mostly_fails(server.policy.answers.failing_share):
        return True
    if server.traffic.served_at > returned_at or engine.requests:
        return since_last >= timing.check_every
    # An idle server's engines take turns, and a canary that took several requests counts for each.
    last_asked = [e.canary_sent_at or e.canary_returned_at or 0 for e in server.engines.values()]
    pause = timing.idle_canary_every * max(engine.refusals, 1)
    return returned_at <= min(last_asked) and now - max(last_asked) >= pause


def _may_owe_work(server: ServerState, engine: EngineState) -> bool:
    is_blind = server.traffic.connections is None or server.frontend_silent
    return is_blind or bool(server.gone) or engine.pending_since is not None


def _must_keep_its_place(server: ServerState, engine: EngineState) -> bool:
    """Whether the canary is the only witness, or would otherwise never get through the queue."""
    gauges = engine.metrics if engine.metrics_fresh else None
    if gauges is None or engine.stall.cache_fell is not None:
        return True
    # A step whose request has been taken back makes no token, and so looks like part of a stall.
    if engine.step_times.slow_step >= server.policy.patience.shortest:
        return True
    has_queue = gauges.running is not None and gauges.requests > gauges.running
    return has_queue and engine.answers.check is not None
