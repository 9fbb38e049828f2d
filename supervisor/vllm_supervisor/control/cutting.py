"""When to cut a recording."""

from vllm_supervisor.control.target import Target
from vllm_supervisor.detect.engine import EngineState
from vllm_supervisor.detect.state import ServerState
from vllm_supervisor.model.incident import Checkpoint
from vllm_supervisor.model.observations import Reply
from vllm_supervisor.model.states import State


def cut_when_due(target: Target, server: ServerState, now: float) -> None:
    recorder = target.recorder
    if not recorder or not (recorder.needs_cut or recorder.wants_cut(now)):
        return
    at_rest = target.state in (State.SERVING, State.HELD)
    calm = at_rest and all(_at_ease(server, engine, now) for engine in server.engines.values())
    if calm or recorder.needs_cut:
        recorder.cut(now, Checkpoint(target.history, server.line_count, server.held, calm))


def _at_ease(server: ServerState, engine: EngineState, now: float) -> bool:
    quiet = now - engine.advanced_at <= server.policy.probes.canary_after
    unasked = engine.asked_at is None and engine.canary_reply is Reply.UNAVAILABLE
    settled = (quiet or server.held or unasked) and engine.canary_sent_at is None
    settled &= engine.failing is None and engine.stall.cache_fell is None
    return settled and not any(error.alarming for error in engine.errors)
