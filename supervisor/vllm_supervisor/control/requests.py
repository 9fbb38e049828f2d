"""What an operator can ask of a supervised target, short of stopping it."""

from signal import SIGTERM

from vllm_supervisor.control import lifecycle
from vllm_supervisor.control.incidents import close_incident
from vllm_supervisor.control.target import Actions, Target, Task
from vllm_supervisor.model.actions import Action, Announce, RestoreOriginal, SaveHistory
from vllm_supervisor.model.incident import Outcome
from vllm_supervisor.model.launch import Launch
from vllm_supervisor.model.states import State
from vllm_supervisor.policy.schema import Policy
from vllm_supervisor.recover.memory import afresh


def reset(target: Target, now: float) -> Actions:
    """While watching or waiting. A server that runs as the user gave it is not disturbed."""
    details = {"remedies": list(target.history.remedy_names)}
    target.reset_wanted, target.history = False, afresh(target.history)
    yield Announce("reset", "back to the launch as given, with a full budget", details=details)
    if _runs_as_given(target):
        return
    yield from close_incident(target, Outcome.INTERRUPTED, now)
    target.outage, target.recorder = [], None
    if target.state is State.STOPPED:  # by the operator, so it stays stopped
        target.task = Task.STOPPING
        yield RestoreOriginal()
        return
    target.pause, target.launch_at = 0, now
    yield from target.enter(State.RECOVERING, "reset by the operator", now)
    if target.task is Task.WATCHING and target.attached:  # stopped once its successor is ready
        yield from lifecycle.relaunch(target, now)
    elif target.task is Task.WATCHING:
        yield from lifecycle.stop_gracefully(target, SIGTERM)


def reset_plan(target: Target) -> str:
    """What a reset will come to, for the one who asks."""
    if target.stop_signal:
        return "the supervisor is stopping; run `reset` again once it has"
    if target.suspension:
        return f"{target.suspension}; the reset follows when that is over"
    if _runs_as_given(target):
        return "it runs as given and is left alone; its budget is full again"
    if target.state is State.STOPPED:
        return "the original is put back if need be, and stays stopped"
    return "restarting it as given, with a full budget; `status` shows how far it has come"


def _runs_as_given(target: Target) -> bool:
    running = target.task in (Task.LAUNCHING, Task.WATCHING)
    return running and target.as_given and not target.next_launch


def reconfigure(target: Target, policy: Policy, launch: Launch | None, now: float) -> list[Action]:
    """The policy holds from now on. A changed launch waits until the server has ended."""
    target.policy, actions = policy, list[Action]()
    if view := target.view:
        view.policy = policy
        for engine in view.engines.values():
            engine.errors = [e for e in engine.errors if e.signature in (None, *policy.signatures)]
    if launch:
        target.next_launch = None if launch == target.launch else launch
    if target.next_launch:
        actions.append(
            Announce("reload", "the changed command applies from the next restart, or `reset`")
        )
    if target.generation:
        actions += lifecycle.adopt_history(target, now)
        actions.append(SaveHistory(target.history))
    return actions
