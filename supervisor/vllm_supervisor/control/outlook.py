"""What happens next, if nothing changes."""

from collections.abc import Sequence

from vllm_supervisor.control.target import Target, Task
from vllm_supervisor.detect.diagnosis import diagnose_hang
from vllm_supervisor.detect.rules import Facts, nearest_hang
from vllm_supervisor.detect.state import ServerState
from vllm_supervisor.model.incident import Response
from vllm_supervisor.model.states import State
from vllm_supervisor.model.status import Next
from vllm_supervisor.recover.decide import Decision, decide


def next_step(target: Target) -> Next | None:
    hold, is_watching = target.history.hold, target.task is Task.WATCHING
    if target.state is State.STOPPED or target.task in (Task.NEW, Task.DONE):
        return None
    if is_watching and target.drain:
        return Next("restart once it is idle, at the latest", target.drain.until)
    if hold and not target.relaunch_asked:
        return Next("the hold ends", hold.until)
    if target.is_deferred or target.suspension:
        return None
    if is_watching:
        return target.forecast
    if target.observing:
        return None
    if target.state is State.FAILED:
        if target.pause is not None:
            return Next("another attempt", target.launch_at)
        return Next("nothing more until `restart` or `reset`") if target.stays_alive else None
    if target.task in (Task.GATHERING, Task.STOPPING):
        return Next("relaunch once it has stopped")
    if target.awaited_hooks:
        return Next(f"relaunch after its hooks ({', '.join(target.awaited_hooks)})")
    return Next("relaunch", target.launch_at) if target.task is Task.WAITING else None


def look_ahead(target: Target, server: ServerState, engines: Sequence[Facts], now: float) -> None:
    """To the verdict that a doubt is heading for."""
    policy = target.policy
    target.coming_hang = target.forecast = None
    if not target.is_doubted or target.unacted:
        return
    if nearest := nearest_hang(policy, engines, target.patience(now)):
        target.coming_hang, seconds = nearest
        if target.is_deferred:
            return
        diagnosis = diagnose_hang(server, target.coming_hang, now)
        step = in_words(decide(diagnosis, target.history, target.command, policy, now), target)
        target.forecast = Next(f"would {step}" if target.observing else step, now + seconds)


def in_words(decision: Decision, target: Target) -> str:
    if decision.response is Response.FALLBACK:
        new = (a.remedy for a in decision.history.remedies if a not in target.history.remedies)
        return f"fall back to {', '.join(dict.fromkeys(new))}"
    return "restart" if decision.response is Response.RESTART else "give up"
