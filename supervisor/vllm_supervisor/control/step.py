"""The one way into the core."""

from vllm_supervisor.control import (
    failures,
    holding,
    lifecycle,
    probing,
    requests,
    restarting,
    sharing,
    watching,
)
from vllm_supervisor.control.incidents import add_evidence
from vllm_supervisor.control.target import Actions, Target, Task
from vllm_supervisor.detect.diagnosis import (
    diagnose_docker_restart,
    diagnose_exit,
    diagnose_lost_node,
    diagnose_vanishing,
)
from vllm_supervisor.model import observations as seen
from vllm_supervisor.model.actions import Action, SaveHistory
from vllm_supervisor.model.diagnosis import Diagnosis
from vllm_supervisor.model.states import Stage, State

# A finding is kept once it has been read. The others hold secrets, or are no part of the evidence.
_NOT_RECORDED = (
    seen.Finding | seen.Discovered | seen.ResetRequested | seen.RestartRequested | seen.LogChecked
)


def step(target: Target, observation: seen.Observation) -> list[Action]:
    """Bring `target` up to date, and say what to do.

    The same observations always give the same actions. The target is changed in place, because
    a copy for each of a server's log lines would cost more than reading them.
    """
    if observation.generation != target.generation:
        return []
    history, event = target.history, observation.event
    waits = target.postponed and history.hold and observation.at < history.hold.until
    idle = (target.suspension or waits) and isinstance(event, seen.Tick)
    if target.recorder and not idle and not isinstance(event, _NOT_RECORDED):
        target.recorder.add(observation.at, event)
    actions = list(_react(target, event, observation.at))
    if target.history != history:
        actions.insert(0, SaveHistory(target.history))
    return actions


def _react(target: Target, event: seen.Event, now: float) -> Actions:
    server = target.server
    if isinstance(event, seen.Discovered) and not event.running:
        yield from sharing.note_changed_launch(target, event.launch, now)
    match target.task, event:
        case Task.DONE, _:
            return
        case _, seen.StopRequested(signal):
            stopping = sharing if target.attached else lifecycle
            yield from stopping.stop_requested(target, signal, now)
        case _, seen.ResetRequested():
            target.reset_wanted = True
        case _, seen.RestartRequested(drain):
            target.restart_wanted = target.policy.stop.drain if drain is None else drain
        case _, seen.HoldRequested():
            yield from holding.hold(target, event, now)
        case _, seen.ResumeRequested():
            yield from holding.resume(target, "the operator has ended the hold", now)
        case _, seen.LogChecked(problem):
            yield from probing.note_log(target, problem)
        case _, seen.HooksRan():
            target.awaited_hooks, target.is_prepared = (), True
        case _, seen.Blocked(by, reason):
            target.deferrals.pop(by, None)
            target.deferrals |= {by: reason} if reason else {}
        case _, seen.ConfigChanged(config):
            yield from lifecycle.config_changed(target, config, now)
        case _, seen.Tick():
            yield from _tick(target, now)
        case Task.NEW | Task.WAITING, seen.Discovered():
            yield from sharing.found(target, event, now)
        case Task.WATCHING, seen.Discovered(running=running) if running and target.postponed:
            yield from sharing.found(target, event, now)
        case Task.NEW | Task.WAITING | Task.WATCHING, seen.StoppedExternally(reason):
            yield from sharing.left(target, reason, now)
        case Task.LAUNCHING, seen.StoppedExternally(reason, answers_start=True):
            yield from sharing.left(target, reason, now)
        case Task.LAUNCHING, seen.Launched():
            yield from lifecycle.launched(target, event, now)
        case Task.LAUNCHING, seen.LaunchFailed(cause, reason, remedy) if server:
            diagnosis = Diagnosis(cause, server.clean(reason), Stage.STARTING, refused=remedy)
            yield from failures.never_started(target, diagnosis, now)
        case Task.WATCHING, _ if target.postponed:
            return
        case Task.WATCHING, seen.Suspended(reason):
            yield from sharing.suspended(target, reason, now)
        case Task.WATCHING, seen.Exited(with_docker=True) if server:
            yield from failures.ended(target, server, diagnose_docker_restart(server, now), now)
        case Task.WATCHING, seen.Exited(code, oom_kills, unseen_nodes=unseen) if server:
            server.unseen_nodes = unseen
            server.note_oom_kills(now, oom_kills)
            yield from failures.ended(target, server, diagnose_exit(server, code, now), now)
        case Task.WATCHING, seen.NodeEnded() if target.suspension:  # all its pods are being deleted
            return
        case Task.WATCHING, seen.NodeEnded(node, None) if server:
            yield from failures.ended(target, server, diagnose_lost_node(server, node, now), now)
        case Task.WATCHING, seen.NodeEnded(node, int(code), oom_kills) if server:
            server.note_oom_kills(now, oom_kills)
            yield from failures.ended(target, server, diagnose_exit(server, code, now, node), now)
        case Task.WATCHING, seen.Vanished(reason) if server:
            diagnosis = diagnose_vanishing(server, reason, target.coming_hang, now)
            yield from failures.ended(target, server, diagnosis, now)
        case Task.WATCHING, seen.EvidenceGathered() if server and target.unacted:
            yield from add_evidence(target, server, event)
        case Task.WATCHING, _ if server and isinstance(event, seen.Finding):
            yield from probing.receive(target, server, event, now)
        case Task.GATHERING, seen.EvidenceGathered() if server:
            yield from failures.evidence_gathered(target, server, event, now)
        case Task.STOPPING, seen.ServerStopped(survivors):
            if survivors:
                yield from failures.survived(target, survivors, now)
            yield from lifecycle.after_stop(target, now)


def _tick(target: Target, now: float) -> Actions:
    yield from holding.resume_when_due(target, now)
    if target.attached and target.stop_signal:
        yield from sharing.let_go(target, now)
    elif target.task is Task.NEW and target.obstacle and target.state is State.STARTING:
        yield from target.enter(State.STARTING, target.obstacle, now)
    elif target.task is Task.NEW and not target.attached:
        yield from lifecycle.begin(target, now)
    elif target.task is Task.GATHERING:
        yield from failures.stop_unless_held(target)
    elif target.task not in (Task.WAITING, Task.WATCHING) or target.suspension:
        return
    elif target.reset_wanted:
        yield from requests.reset(target, now)
    elif target.restart_wanted is not None:
        yield from restarting.restart(target, "restart by the operator", target.restart_wanted, now)
    elif target.task is Task.WAITING:
        if not target.observing:
            yield from lifecycle.relaunch_when_due(target, now)
    elif target.server and target.postponed:
        if not target.history.hold:
            yield from failures.ended(target, target.server, target.postponed, now)
    elif target.server:
        yield from watching.tick(target, target.server, now)
