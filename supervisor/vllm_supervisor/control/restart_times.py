"""Where the time of a restart went, and whether it compiled what it could have kept."""

from dataclasses import replace

from vllm_supervisor.control.phases import Instance
from vllm_supervisor.control.target import Target
from vllm_supervisor.model.incident import CompileCache, Incident
from vllm_supervisor.model.launch import IMAGE


def note_stopped(target: Target, now: float) -> None:
    """Later attempts that open no incident of their own count as waiting."""
    if target.outage and target.stopped_at < target.outage[-1].at:
        target.stopped_at = now


def with_restart_times(incident: Incident, target: Target, now: float) -> Incident:
    """Call it as the server serves again, before this launch is added to the history."""
    instance = target.instance
    if not instance or instance.server.launched_at < incident.at or instance.server.was_up:
        return incident  # it came back by itself, or we did not see it start
    server = instance.server
    has_stopped = incident.at <= target.stopped_at <= server.launched_at
    stopped_at = target.stopped_at if has_stopped else incident.at
    steps = {
        "stop": stopped_at - incident.at,
        "wait": server.launched_at - stopped_at,
        **server.step_seconds,
        "first-request": now - (server.up_at or now),
    }
    seconds = {step: round(length, 1) for step, length in steps.items()}
    return replace(incident, restart_seconds=seconds, compile_cache=_cache(target, instance))


def _cache(target: Target, instance: Instance) -> CompileCache | None:
    uses, history = instance.server.cache_uses, target.history
    if "cache_off" in uses:
        return CompileCache.OFF
    if "cache_unusable" in uses:
        return CompileCache.UNUSABLE
    if "cache_miss" not in uses:
        return CompileCache.WARM if "cache_hit" in uses else None
    # The cache's key has the flags, the variables and the code, so any change makes it cold.
    image = instance.launch.container.get(IMAGE)
    this = history.launch_id, history.version, target.shown(history.remedies), image
    before = [(s.launch_id, s.version, s.command, s.image) for s in history.served]
    return CompileCache.LOST if this in before else CompileCache.COLD
