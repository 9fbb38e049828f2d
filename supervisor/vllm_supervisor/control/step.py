"""The one way into the core."""

from dataclasses import replace

from vllm_supervisor.control import failures, lifecycle, probing, watching
from vllm_supervisor.control.target import Actions, Target, Task
from vllm_supervisor.detect.naming import diagnose_exit
from vllm_supervisor.model.actions import Action, SaveHistory
from vllm_supervisor.model.diagnosis import Diagnosis
from vllm_supervisor.model.observations import (
    ConfigChanged,
    Event,
    EvidenceGathered,
    Exited,
    Finding,
    Launched,
    LaunchFailed,
    Observation,
    ServerStopped,
    StopRequested,
    Tick,
)
from vllm_supervisor.model.states import Stage


def step(target: Target, observation: Observation) -> list[Action]:
    """Bring `target` up to date, and say what to do.

    The same observations always give the same actions. The target is changed in place, because
    a copy for each of a server's log lines would cost more than reading them.
    """
    if observation.generation != target.generation:
        return []
    history, event = target.history, observation.event
    if target.recorder and not isinstance(event, Finding):  # a finding is kept once it is read
        target.recorder.add(observation.at, event)
    actions = list(_react(target, event, observation.at))
    if target.history != history:
        actions.insert(0, SaveHistory(target.history))
    return actions


def _react(target: Target, event: Event, now: float) -> Actions:
    view = target.view
    match target.task, event:
        case Task.DONE, _:
            return
        case _, StopRequested(signal):
            yield from lifecycle.stop_requested(target, signal, now)
        case _, ConfigChanged(config):
            target.launch = replace(target.launch, config=config)
            yield from lifecycle.adopt_history(target, now)
        case Task.NEW, Tick():
            yield from lifecycle.begin(target, now)
        case Task.WAITING, Tick():
            yield from lifecycle.relaunch_when_due(target, now)
        case Task.LAUNCHING, Launched(pid):
            yield from lifecycle.launched(target, pid, now)
        case Task.LAUNCHING, LaunchFailed(cause, reason) if view:
            diagnosis = Diagnosis(cause, view.clean(reason), Stage.STARTING)
            yield from failures.fail(target, diagnosis, now)
            yield from lifecycle.after_stop(target, now)
        case Task.WATCHING, Tick() if view:
            yield from watching.tick(target, view, now)
        case Task.WATCHING, Exited(code, oom_kills) if view:
            view.note_oom_kills(now, oom_kills)
            yield from failures.fail_running(target, view, diagnose_exit(view, code, now), now)
        case Task.WATCHING, _ if view and isinstance(event, Finding):
            yield from probing.receive(target, view, event, now)
        case Task.GATHERING, EvidenceGathered() if view:
            yield from failures.evidence_gathered(target, view, event)
        case Task.STOPPING, ServerStopped(survivors):
            if survivors:
                yield from failures.survived(target, survivors, now)
            yield from lifecycle.after_stop(target, now)
