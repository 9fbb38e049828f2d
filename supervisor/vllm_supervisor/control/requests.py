"""What an operator can ask of a supervised target, and what the answer is."""

from dataclasses import replace

from vllm_supervisor.control import lifecycle, restarting
from vllm_supervisor.control.incidents import close_incident
from vllm_supervisor.control.target import Actions, Target, Task
from vllm_supervisor.model import observations as seen
from vllm_supervisor.model.actions import Action, Announce, RestoreOriginal, SaveHistory
from vllm_supervisor.model.diagnosis import CoreCause
from vllm_supervisor.model.incident import Outcome
from vllm_supervisor.model.launch import Launch
from vllm_supervisor.model.states import State, duration
from vllm_supervisor.policy.schema import Policy
from vllm_supervisor.recover.history import afresh

_BUSY = (Task.GATHERING, Task.STOPPING)


def refusal(target: Target, request: seen.Request) -> str | None:
    """Why it cannot be done."""
    if target.stop_signal or target.task is Task.DONE or target.is_finishing:
        return "the supervisor is stopping"
    match request:
        case seen.RestartRequested() | seen.ResetRequested() if target.observing:
            return "it is only observed, so nothing is changed"
        case seen.RestartRequested() if target.suspension or target.state is State.STOPPED:
            return target.reason
        case seen.RestartRequested() if target.task is Task.NEW:
            return target.obstacle or target.reason
        case seen.RestartRequested() if target.task is Task.LAUNCHING:
            return "it is being launched just now"
        case seen.RestartRequested():
            return target.obstacle
        case seen.ResetRequested() if not _runs_as_given(target):
            return target.obstacle
    return None


def plan(target: Target, request: seen.Request) -> str:
    """What a request that is not refused will come to. Call before the target hears of it."""
    match request:
        case seen.HoldRequested(seconds):
            held = (
                f"held for {duration(seconds)}: it is watched, but neither stopped nor relaunched"
            )
            if target.has_request_to_call_off:
                return f"{held}; the restart is called off"
            under_way = target.task is Task.STOPPING or target.relaunch_asked
            return f"{held}; what is under way is seen through" if under_way else held
        case seen.ResumeRequested():
            return "supervision goes on" if target.history.hold else "it was not held"
        case seen.RestartRequested(drain):
            return _restart_plan(target, target.policy.stop.drain if drain is None else drain)
        case seen.ResetRequested():
            return _reset_plan(target)


def _restart_plan(target: Target, drain: float) -> str:
    if drain and restarting.may_have_requests(target):
        least = duration(min(target.policy.stop.unready_for, drain))
        return f"unready now; restarting it once it is idle, in {least} to {duration(drain)}"
    if target.task in _BUSY:
        return "it is being stopped, and is relaunched as soon as that is over"
    return "restarting it now"


def _reset_plan(target: Target) -> str:
    if target.suspension:
        return f"{target.suspension}; the reset follows when that is over"
    if _runs_as_given(target):
        return "it runs as given and is left alone; its budget is full again"
    if target.state is State.STOPPED:
        return "the original is put back if need be, and stays stopped"
    return f"{_restart_plan(target, target.policy.stop.drain)}, as given and with a full budget"


def reset(target: Target, now: float) -> Actions:
    """While watching or waiting. A server that runs as the user gave it is not disturbed."""
    details = {"remedies": list(target.history.remedy_names)}
    before = target.history
    target.reset_wanted, target.history = False, afresh(before)
    yield Announce("reset", "back to the launch as given, with a full budget", details=details)
    if _runs_as_given(target):
        return
    yield from close_incident(target, Outcome.INTERRUPTED, now)
    if target.state is State.STOPPED:  # by the operator, so it stays stopped
        target.task = Task.STOPPING
        yield RestoreOriginal()
    else:
        yield from restarting.restart(
            target, "reset by the operator", target.policy.stop.drain, now, before
        )


def _runs_as_given(target: Target) -> bool:
    running = target.task in (Task.LAUNCHING, Task.WATCHING) and not target.postponed
    return running and target.as_given and not target.next_launch


def reconfigure(target: Target, policy: Policy, launch: Launch | None, now: float) -> list[Action]:
    """The policy holds from now on. A changed launch waits until the server has ended."""
    target.policy, actions = policy, list[Action]()
    if server := target.server:
        server.policy = policy
        server.use_flags(server.command or target.command)
        for engine in server.engines.values():
            engine.errors = [e for e in engine.errors if e.signature in (None, *policy.signatures)]
    target.coming_hang = None  # its cause may be gone; the next tick looks again
    if target.postponed and target.postponed.cause not in policy.causes:
        target.postponed = replace(target.postponed, cause=CoreCause.UNKNOWN.value, signature=None)
    if launch:
        target.next_launch = None if launch == target.launch else launch
    if target.next_launch:
        actions.append(Announce("reload", "the changed command applies from the next restart"))
    if target.generation:
        actions += lifecycle.adopt_history(target, now)
        actions.append(SaveHistory(target.history))
    return actions
