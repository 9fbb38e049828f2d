"""Launching a server, and stopping it on request."""

import shlex
from collections.abc import Mapping
from dataclasses import replace
from signal import SIGKILL, Signals

from vllm_supervisor.control.incidents import close_incident
from vllm_supervisor.control.recorder import Recorder
from vllm_supervisor.control.target import Actions, Schedule, Target, Task
from vllm_supervisor.detect.state import ServerState
from vllm_supervisor.model.actions import (
    Announce,
    AttachServer,
    Finish,
    PrepareRelaunch,
    StartServer,
    StopServer,
)
from vllm_supervisor.model.incident import Checkpoint, Outcome
from vllm_supervisor.model.observations import Launched
from vllm_supervisor.model.states import Ending, HookEvent, State
from vllm_supervisor.model.status import RestartReason
from vllm_supervisor.recover.decide import spend_restart, spends_budget
from vllm_supervisor.recover.history import adopt
from vllm_supervisor.recover.stored import recalled
from vllm_supervisor.vllm.command import Command
from vllm_supervisor.vllm.secrets import Redactor, launch_id
from vllm_supervisor.vllm.settings import (
    endpoint_of,
    states_its_address,
    topology_of,
)


def begin(target: Target, now: float) -> Actions:
    """A fresh run always gets one attempt, whatever is left of the budget."""
    yield from adopt_history(target, now)
    yield from launch(target, now)


def adopt_history(target: Target, now: float) -> Actions:
    before = recalled(target.history, target.command, target.policy)
    target.history = adopt(before, launch_id(target.command), target.policy, now)
    if dropped := [a.remedy for a in before.remedies if a not in target.history.remedies]:
        same_launch = before.launch_id == target.history.launch_id
        why = "the policy no longer permits them" if same_launch else "the launch has changed"
        yield Announce("remedies-forgotten", why, details={"remedies": dropped})


def config_changed(target: Target, config: Mapping[str, object], now: float) -> Actions:
    if target.next_launch:
        target.next_launch = replace(target.next_launch, config=config)
    else:
        target.launch = replace(target.launch, config=config)
        yield from adopt_history(target, now)


def relaunch_when_due(target: Target, now: float) -> Actions:
    due = target.launch_at is not None and now >= target.launch_at
    corrected = target.next_launch and target.state is State.FAILED
    if (corrected or due) and not target.is_deferred:
        yield from relaunch_when_prepared(target, now)


def relaunch_when_prepared(target: Target, now: float) -> Actions:
    if target.awaited_hooks:
        return
    if not target.is_prepared and (hooks := hooks_before_relaunch(target)):
        target.awaited_hooks = hooks
        yield PrepareRelaunch(hooks, target.outage[-1] if target.outage else None)
    else:
        yield from relaunch(target, now)


def hooks_before_relaunch(target: Target) -> tuple[str, ...]:
    cause = target.outage[-1].cause if target.outage else None
    return target.policy.hooks_for(HookEvent.BEFORE_RELAUNCH, cause)


def relaunch(target: Target, now: float) -> Actions:
    if target.next_launch:
        target.launch, target.next_launch = target.next_launch, None
        yield from adopt_history(target, now)
    target.history = replace(target.history, restarts=target.history.restarts + 1)
    reason = RestartReason.OPERATOR if target.relaunch_asked else RestartReason.FAILURE
    target.counters.restarts[reason] += 1
    if not target.relaunch_asked and spends_budget(target.retry, target.history):
        target.history = spend_restart(target.history, target.policy.recovery.budget, now)
    yield from launch(target, now)


def launch(target: Target, now: float, running: Command | None = None) -> Actions:
    """Start a server, or take up one that is `running`."""
    command = running or target.remedied
    redact, topology = Redactor(command, target.policy), topology_of(command)
    target.running, target.suspension = command.launch, None
    target.generation += 1
    target.task, target.schedule = Task.LAUNCHING, Schedule()
    target.launch_at = target.ticked_at = target.pid = target.restart_wanted = None
    target.drain = target.postponed = target.coming_hang = target.forecast = target.unacted = None
    target.awaited_hooks, target.is_prepared, target.stop_is_due = (), False, False
    target.has_served = target.is_remembered = target.is_doubted = target.is_hung = False
    target.companion_causes.clear()
    target.history = replace(target.history, gave_up=None)
    target.recorder = Recorder(now, Checkpoint(target.history))
    target.server = ServerState(
        target.policy,
        topology,
        redact,
        launched_at=now,
        has_http=target.has_url or endpoint_of(command) is not None,
        has_url=target.has_url,
        address_is_guess=not target.has_url and not states_its_address(command),
        logging_prefix=command.env.get("VLLM_LOGGING_PREFIX", ""),
        nodes_in_sight=target.nodes,
    )
    target.server.use_flags(command)
    added = [f"{k}={v}" for k, v in command.launch.env.items() if target.launch.env.get(k) != v]
    shown = redact(shlex.join(redact.words([*added, *command.launch.argv])))
    remedies = list(target.history.remedy_names)
    plain = "as given" if target.as_given else "with remedies that go at its next restart"
    reason = f"with {', '.join(remedies)}" if remedies else plain
    details = {"command": shown, "remedies": remedies}
    yield Announce("attach" if running else "launch", reason, details=details)
    began = "the server was found running" if running else "the server has been launched"
    yield from target.enter(State.STARTING, began, now)
    yield AttachServer(command.launch) if running else StartServer(command.launch)


def launched(target: Target, event: Launched, now: float) -> Actions:
    target.task, target.pid = Task.WATCHING, event.host_pid or event.pid
    target.relaunch_asked = False
    if target.server:
        target.server.top = event.pid
        target.server.restart_clocks(now)  # clearing leftovers may have taken a while
    if target.stop_signal and not target.attached:
        yield from stop_gracefully(target, target.stop_signal)


def stop_requested(target: Target, signal: int, now: float) -> Actions:
    repeated, target.stop_signal = target.stop_signal is not None, signal
    target.recorder = None  # no verdict can follow
    asked = f"asked to stop by {Signals(signal).name}"
    yield from target.enter(State.STOPPED, asked, now)
    if target.task in (Task.NEW, Task.WAITING):
        yield from after_stop(target, now)
    elif target.task is Task.WATCHING:
        yield from stop_gracefully(target, signal)
    elif target.task in (Task.GATHERING, Task.STOPPING) and repeated:
        target.task = Task.STOPPING
        yield Announce("kill", f"{asked} again", "warning")
        yield StopServer(SIGKILL, 0)


def stop_gracefully(target: Target, signal: int) -> Actions:
    target.task = Task.STOPPING
    yield StopServer(signal, target.grace)


def after_stop(target: Target, now: float) -> Actions:
    """No server is running: finish, or wait for the next launch."""
    target.pid = target.postponed = None
    ending = target.stop_signal and not target.attached
    if ending:
        yield from close_incident(target, Outcome.INTERRUPTED, now)
    if ending or target.is_finishing:
        target.task = Task.DONE
        yield Finish(Ending.BAD_LAUNCH if target.is_finishing else Ending.REQUESTED)
    else:
        target.task = Task.WAITING
        target.launch_at = None if target.pause is None else now + target.pause
