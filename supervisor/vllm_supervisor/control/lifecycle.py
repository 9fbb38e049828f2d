"""Launching a server, and stopping it on request."""

import shlex
from dataclasses import replace
from signal import SIGKILL, Signals

from vllm_supervisor.control.incidents import close_incident
from vllm_supervisor.control.recorder import Recorder
from vllm_supervisor.control.target import Actions, Schedule, Target, Task
from vllm_supervisor.detect.view import View
from vllm_supervisor.model.actions import Announce, Finish, StartServer, StopServer
from vllm_supervisor.model.incident import Outcome
from vllm_supervisor.model.recording import Checkpoint
from vllm_supervisor.model.states import State
from vllm_supervisor.recover.budget import restarts_left, spend_restart
from vllm_supervisor.recover.ladder import with_remedies
from vllm_supervisor.recover.memory import adopt
from vllm_supervisor.vllm.secrets import Redactor, launch_id
from vllm_supervisor.vllm.settings import endpoint_of, states_its_address, topology_of


def begin(target: Target, now: float) -> Actions:
    """A fresh run always gets one attempt, whatever is left of the budget."""
    yield from adopt_history(target, now)
    if _address_is_guess(target):
        guess = "the command does not show vLLM's port; assuming port 8000 (see --url)"
        yield Announce("endpoint", guess, "warning")
    yield from _launch(target, now)


def _address_is_guess(target: Target) -> bool:
    return not target.has_url and not states_its_address(target.command)


def adopt_history(target: Target, now: float) -> Actions:
    before = target.history
    target.history = adopt(before, launch_id(target.command), target.policy, now)
    if dropped := [a.remedy for a in before.remedies if a not in target.history.remedies]:
        same_launch = before.launch_id == target.history.launch_id
        why = "the policy no longer permits them" if same_launch else "the launch has changed"
        yield Announce("remedies-forgotten", why, details={"remedies": dropped})


def relaunch_when_due(target: Target, now: float) -> Actions:
    budget = target.policy.recovery.budget
    due = target.launch_at is not None and now >= target.launch_at
    if due and restarts_left(target.history, budget, now):
        target.history = spend_restart(target.history, budget, now)
        yield from _launch(target, now)


def _launch(target: Target, now: float) -> Actions:
    command = with_remedies(target.command, target.history.remedies)
    redact = Redactor(command)
    target.generation += 1
    target.task, target.schedule = Task.LAUNCHING, Schedule()
    target.launch_at = target.ticked_at = None
    target.has_served = target.is_remembered = False
    target.companion_causes.clear()
    target.history = replace(target.history, gave_up=None)
    target.recorder = Recorder(now, Checkpoint(target.history))
    target.view = View(
        target.policy,
        topology_of(command),
        redact,
        launched_at=now,
        has_http=target.has_url or endpoint_of(command) is not None,
        address_is_guess=_address_is_guess(target),
        logging_prefix=command.env.get("VLLM_LOGGING_PREFIX", ""),
    )
    added = [f"{k}={v}" for k, v in command.launch.env.items() if target.launch.env.get(k) != v]
    shown = redact(shlex.join(map(redact, (*added, *command.launch.argv))))
    remedies = list(target.history.remedy_names)
    reason = f"with {', '.join(remedies)}" if remedies else "as given"
    yield Announce("launch", reason, details={"command": shown, "remedies": remedies})
    yield from target.enter(State.STARTING, "the server has been launched", now)
    yield StartServer(command.launch)


def launched(target: Target, pid: int, now: float) -> Actions:
    target.task, target.pid = Task.WATCHING, pid
    if target.view:
        target.view.top = pid
        target.view.restart_clocks(now)  # clearing leftovers may have taken a while
    if target.stop_signal:
        yield from _stop_gracefully(target, target.stop_signal)


def stop_requested(target: Target, signal: int, now: float) -> Actions:
    repeated, target.stop_signal = target.stop_signal is not None, signal
    target.recorder = None  # no verdict can follow
    asked = f"asked to stop by {Signals(signal).name}"
    yield from target.enter(State.STOPPED, asked, now)
    if target.task in (Task.NEW, Task.WAITING):
        yield from after_stop(target, now)
    elif target.task is Task.WATCHING:
        yield from _stop_gracefully(target, signal)
    elif target.task in (Task.GATHERING, Task.STOPPING) and repeated:
        target.task = Task.STOPPING
        yield Announce("kill", f"{asked} again", "warning")
        yield StopServer(SIGKILL, 0)


def _stop_gracefully(target: Target, signal: int) -> Actions:
    target.task = Task.STOPPING
    draining = max(target.command.number("--shutdown-timeout") or 0, 0)
    yield StopServer(signal, target.policy.stop.grace + draining)


def after_stop(target: Target, now: float) -> Actions:
    """No server is running: finish, or wait for the next launch."""
    target.pid = None
    if target.stop_signal:
        yield from close_incident(target, Outcome.INTERRUPTED, now)
    gave_up = target.state is State.FAILED
    if target.stop_signal or (gave_up and not target.stays_alive):
        target.task = Task.DONE
        yield Finish(gave_up)
    else:
        target.task = Task.WAITING
        target.launch_at = None if target.pause is None else now + target.pause
