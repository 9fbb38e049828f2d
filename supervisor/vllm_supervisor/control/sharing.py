"""A server that is not our child. Its operator and Docker start and stop it too."""

from vllm_supervisor.control import lifecycle
from vllm_supervisor.control.incidents import close_incident
from vllm_supervisor.control.target import Actions, Target, Task
from vllm_supervisor.model.actions import Announce, Finish
from vllm_supervisor.model.incident import Outcome
from vllm_supervisor.model.launch import NEEDS_A_GROUP, Launch
from vllm_supervisor.model.observations import Blocker, Discovered
from vllm_supervisor.model.states import Ending, State
from vllm_supervisor.recover.history import afresh, as_running
from vllm_supervisor.vllm.command import Command
from vllm_supervisor.vllm.settings import topology_of


def found(target: Target, event: Discovered, now: float) -> Actions:
    nodes = topology_of(Command(event.launch, target.policy.command_line)).nodes
    if nodes > target.nodes and not target.observing:
        target.task = Task.NEW
        yield from target.enter(State.FAILED, NEEDS_A_GROUP, now)
        return
    hands_off = target.observing or (target.history.hold and not target.relaunch_asked)
    if hands_off and not event.running:
        if target.task is Task.NEW and not target.observing:
            yield from _await_end_of_hold(target, event, now)
        return
    if target.state is State.RECOVERING and not event.is_new and not hands_off:
        # Docker's restart policy has been quicker, and that counts as the restart that was due.
        if event.running and not target.awaited_hooks:
            yield from lifecycle.relaunch(target, now)
        return
    if not event.running and target.task is not Task.NEW and target.state is not State.STOPPED:
        return  # we have given up, and when to try again is for us to say
    if not event.running and Blocker.GROUP in target.deferrals:
        return
    target.launch = event.launch
    yield from lifecycle.adopt_history(target, now)
    if event.is_new and not target.observing:
        yield from close_incident(target, Outcome.INTERRUPTED, now)
        if names := list(target.history.remedy_names):
            reason = "the container has been replaced"
            yield Announce("remedies-forgotten", reason, details={"remedies": names})
        target.history = afresh(target.history)
    running = None
    if event.running:
        running = Command(event.running, target.policy.command_line, target.command.version)
        target.history = as_running(target.history, running)
    yield from lifecycle.launch(target, now, running)


def note_changed_launch(target: Target, launch: Launch, now: float) -> Actions:
    """A container that the kubelet has restarted may have other variables, such as a new key."""
    is_changed = (launch.argv, launch.env) != (target.launch.argv, target.launch.env)
    if is_changed and target.task not in (Task.NEW, Task.LAUNCHING, Task.DONE):
        target.launch = launch
        yield from lifecycle.adopt_history(target, now)


def _await_end_of_hold(target: Target, event: Discovered, now: float) -> Actions:
    target.launch, target.task, target.launch_at = event.launch, Task.WAITING, now
    yield from lifecycle.adopt_history(target, now)
    yield from target.enter(State.RECOVERING, "an earlier supervisor has stopped it", now)


def left(target: Target, reason: str, now: float) -> Actions:
    if not target.observing:  # or else this may be somebody's way of curing it
        yield from close_incident(target, Outcome.INTERRUPTED, now)
        target.lapsed, target.outage = target.outage[-1] if target.outage else target.lapsed, []
    target.task, target.relaunch_asked = Task.WAITING, False
    target.pid = target.recorder = target.suspension = target.pause = target.launch_at = None
    target.postponed = target.restart_wanted = None
    yield from target.enter(State.STOPPED, reason, now)


def suspended(target: Target, reason: str | None, now: float) -> Actions:
    if target.server and target.suspension and not reason:
        target.server.restart_clocks(now)
    target.suspension, target.ticked_at = reason, None
    if reason:
        yield from target.enter(State.HELD, reason, now)


def stop_requested(target: Target, signal: int, now: float) -> Actions:
    repeated, target.stop_signal = target.stop_signal is not None, signal
    if repeated:
        yield from _finish(target, now)


def let_go(target: Target, now: float) -> Actions:
    """Once asked to stop. The server is left as it is, but a restart is seen through.

    So is the next attempt at a container: once we have stopped it, Docker will not start it.
    """
    is_owed = target.state is State.RECOVERING or (
        target.state is State.FAILED and target.launch_at is not None and target.launch.container
    )
    if target.is_deferred:
        yield from _finish(target, now)
    elif target.task is Task.WAITING and is_owed:
        yield from lifecycle.relaunch_when_prepared(target, now)
    elif target.task not in (Task.LAUNCHING, Task.GATHERING, Task.STOPPING):
        yield from _finish(target, now)


def _finish(target: Target, now: float) -> Actions:
    yield from close_incident(target, Outcome.INTERRUPTED, now)
    target.task = Task.DONE
    yield Announce("detach", "the server is left as it is")
    yield Finish(Ending.REQUESTED)
