"""The state machine: takes in one observation, moves between phases, and says what to do.

`phases.py` has the phases and their edges. Every move is made in this file, by `_move`.
"""

from dataclasses import replace
from signal import SIGKILL, SIGTERM, Signals

from vllm_supervisor.control import incidents, launches, notifications, probing, requests, running
from vllm_supervisor.control.launches import Reloaded
from vllm_supervisor.control.phases import (
    Backoff,
    Busy,
    Collecting,
    Done,
    Draining,
    Exited,
    GaveUp,
    Instance,
    Launching,
    Pending,
    Phase,
    Restart,
    Running,
    RunningHooks,
    StoppedByOthers,
    Stopping,
    Verdict,
    Watched,
    is_edge,
    time_limit,
)
from vllm_supervisor.control.planned import MaintenanceTurn, planned_restart
from vllm_supervisor.control.restart_times import note_stopped
from vllm_supervisor.control.status import publish
from vllm_supervisor.control.target import Actions, Target
from vllm_supervisor.detect.diagnosis import diagnose_hang
from vllm_supervisor.model import actions as do
from vllm_supervisor.model import observations as seen
from vllm_supervisor.model.diagnosis import CoreCause, Diagnosis
from vllm_supervisor.model.history import History
from vllm_supervisor.model.incident import Outcome
from vllm_supervisor.model.launch import NEEDS_A_GROUP, name_pid
from vllm_supervisor.model.states import Ending, Stage
from vllm_supervisor.recover.decide import Retry
from vllm_supervisor.recover.history import reset_history
from vllm_supervisor.vllm.command import Command

Event = seen.Event | Reloaded | MaintenanceTurn
_ServerEnded = seen.Exited | seen.NodeEnded | seen.Vanished
_NoServer = Pending | Backoff | RunningHooks | GaveUp | StoppedByOthers
# A finding is recorded once it has been read. The others hold secrets, or are not evidence.
_NOT_RECORDED = (
    seen.Finding
    | seen.Discovered
    | seen.ResetRequested
    | seen.RestartRequested
    | seen.LogChecked
    | seen.StopFailed
    | Reloaded
    | MaintenanceTurn
)


def step(target: Target, observation: seen.Observation[Event]) -> list[do.Action]:
    """Bring `target` up to date, and return what is to be done.

    The same observations always give the same actions. The target is changed in place, because
    a copy for each of a server's log lines would cost more than reading them.
    """
    if observation.generation != target.generation:
        return []
    history, event, now = target.history, observation.event, observation.at
    recorder = target.latest.recorder if target.latest else None
    if recorder and not isinstance(event, _NOT_RECORDED) and not _is_idle_tick(target, event, now):
        recorder.add(now, event)
    if target.latest and not isinstance(event, seen.Tick):
        target.latest.quiet_until = 0
    actions = list(_react(target, event, now))
    if target.history is not history and target.history != history:
        actions.insert(0, do.SaveHistory(target.history))
    return actions


def _is_idle_tick(target: Target, event: Event, now: float) -> bool:
    """Nothing can happen at such a tick, and days of them would fill a recording."""
    hold = target.history.hold
    waits = isinstance(target.phase, Exited) and hold and now < hold.until
    return isinstance(event, seen.Tick) and bool(waits or target.suspension)


def _move(target: Target, phase: Phase, now: float) -> Actions:
    """The only way to change the phase."""
    assert is_edge(target.phase, phase), f"no edge from {type(target.phase)} to {type(phase)}"
    target.phase, target.waiting_since = phase, now
    yield from publish(target, now)


def _react(target: Target, event: Event, now: float) -> Actions:
    match target.phase, event:
        case Done(ending), seen.Tick():  # the last one must have been lost
            yield do.Finish(ending)
        case Done(), _:
            return
        case _, seen.Tick():
            yield from _tick(target, now)
            yield from notifications.follow_up(target, now)
        case ((Running(instance) | Draining(instance)), _) if isinstance(event, seen.Finding):
            yield from probing.receive(target, instance, event, now)

        # From the operator.
        case _, seen.StopRequested(signal):
            yield from notifications.close_if_well(target, "stopping", now)
            yield from _stop_requested(target, signal, now)
        case _, seen.ResetRequested():
            target.requests.reset = True
        case _, seen.RestartRequested(drain):
            target.requests.restart = target.policy.stop.drain if drain is None else drain
        case _, seen.HoldRequested():
            yield from requests.hold(target, event, now)
            yield from _call_off_restart(target, now)
        case _, seen.ResumeRequested():
            yield from requests.resume(target, "the operator has ended the hold", now)
        case _, Reloaded():
            yield from launches.reload(target, event, now)

        # Answers to our actions.
        case Launching(instance), seen.Launched():
            yield from _launched(target, instance, event, now)
        case Launching(instance), seen.LaunchFailed(cause, reason, remedy):
            reason = instance.server.clean(reason)
            failure = Diagnosis(cause, reason, Stage.STARTING, refused=remedy)
            yield from _launch_failed(target, failure, now, may_run=False)
        case Collecting() as collecting, seen.EvidenceGathered():
            yield from _collected(target, collecting, event, now)
        case Running(instance, Verdict()), seen.EvidenceGathered() if target.observing:
            yield from incidents.add_evidence(target, instance.server, event)
        case Stopping(then=then), seen.ServerStopped(survivors):
            if survivors:
                still_there = f"{', '.join(map(name_pid, survivors))} is still there after SIGKILL"
                then = yield from incidents.note_unkillable(target, still_there, now)
            yield from _stopped(target, then, now)
        case Stopping() as stopping, seen.StopFailed():
            yield from _stop_again(target, stopping, now)
        case RunningHooks(restart), seen.HooksRan():
            yield from _move(target, RunningHooks(restart, ()), now)

        # From the server, its runtime and the fleet.
        case ((Running(instance) | Draining(instance)), _) if isinstance(event, _ServerEnded):
            if why := running.diagnose_end(instance, event, now):
                yield from _ended(target, instance, why, now)
        case Collecting(has_exited=False) as collecting, _ if isinstance(event, _ServerEnded):
            yield from _move(target, replace(collecting, has_exited=True), now)
        case Running(instance) | Draining(instance) | Collecting(instance), seen.Suspended(reason):
            if instance.suspension and not reason:
                instance.server.restart_clocks(now)
            instance.suspension = reason
            yield from publish(target, now)
        case _, seen.Discovered():
            yield from _discovered(target, event, now)
        case phase, seen.StoppedExternally(reason, answers_start):
            # In these phases it is our own doing, or old news. The runtime says it again later.
            if not isinstance(phase, Busy) or (isinstance(phase, Launching) and answers_start):
                yield from incidents.note_takeover(target, now)
                target.requests.restart = None
                yield from _move(target, StoppedByOthers(reason), now)
        case _, seen.Blocked(blocker, reason):
            target.blockers.pop(blocker, None)
            target.blockers |= {blocker: reason} if reason else {}
        case _, MaintenanceTurn(is_granted):
            target.has_maintenance_turn = is_granted
        case _, seen.ConfigChanged(config):
            yield from launches.config_changed(target, config, now)
        case _, seen.LogChecked(problem):
            yield from probing.note_log(target, problem)


# The passing of time.


def _tick(target: Target, now: float) -> Actions:
    gap = 0 if target.ticked_at is None else now - target.ticked_at
    target.ticked_at = now
    if target.history.hold and now >= target.history.hold.until:
        yield from requests.resume(target, "the hold has run out", now)
    if target.history.crashes or target.warnings:
        yield from incidents.update_deadly_request(target, now)
    if target.unreachable or gap > target.policy.probes.longest_gap:
        target.waiting_since = now  # no answer could have come meanwhile

    phase, limit = target.phase, time_limit(target.phase, target.policy)
    if limit is not None and now - target.waiting_since > limit:
        yield from _overdue(target, limit, now)
    elif target.attached and target.requests.stop_signal:
        yield from _let_go(target, now)
    elif isinstance(phase, Busy) or target.suspension:
        return
    elif isinstance(phase, Pending):
        yield from _begin(target, now)
    elif target.requests.reset:
        yield from _reset(target, now)
    elif target.requests.restart is not None and not isinstance(phase, StoppedByOthers):
        yield from _restart(
            target, Restart("restart by the operator"), target.requests.restart, now
        )
    elif isinstance(phase, Watched):
        yield from _watch(target, phase, gap, now)
    elif isinstance(phase, Exited) and not target.history.hold:
        if isinstance(phase.failure, Verdict):
            yield from _stop_after_verdict(target, phase.failure.restart, now)
        else:
            yield from _ended(target, phase.instance, phase.failure, now)
    elif _is_relaunch_due(target, now) and not target.is_blocked and not target.observing:
        yield from _prepare_relaunch(target, now)


def _is_relaunch_due(target: Target, now: float) -> bool:
    match target.phase:
        case Backoff(until=until):
            return now >= until
        case GaveUp(retry_at=retry_at):  # a corrected command is tried at once
            return target.next_launch is not None or (retry_at is not None and now >= retry_at)
    return isinstance(target.phase, RunningHooks)


def _overdue(target: Target, limit: float, now: float) -> Actions:
    """An action has had no answer, which is a fault of ours. Go on without one."""
    late = f"{type(target.phase).__name__} has had no answer for {limit:.0f} s"
    yield do.Announce("deadline", late, "error")
    match target.phase:
        case Launching():
            reason = "the launch has not finished in time"
            failure = Diagnosis(CoreCause.LAUNCH_FAILED.value, reason, Stage.STARTING)
            yield from _launch_failed(target, failure, now, may_run=True)
        case Collecting() as collecting:
            yield from _collected(target, collecting, seen.EvidenceGathered(), now)
        case Stopping() as stopping:
            yield from _stop_again(target, stopping, now)
        case RunningHooks(restart):
            yield from _move(target, RunningHooks(restart, ()), now)


# Launching.


def _begin(target: Target, now: float) -> Actions:
    """A fresh run always gets one attempt. An attached server has to be discovered first."""
    if target.unreachable:
        yield from publish(target, now)
    elif not target.attached:
        yield from launches.use_launch(target, target.launch, now)
        yield from _launch(target, None, now)


def _prepare_relaunch(target: Target, now: float) -> Actions:
    phase = target.phase
    assert isinstance(phase, Backoff | GaveUp | RunningHooks)
    hooks = phase.hooks if isinstance(phase, RunningHooks) else launches.hooks_before(target)
    if not hooks:
        yield from _launch(target, phase.restart, now)
    elif not isinstance(phase, RunningHooks):
        yield from _move(target, RunningHooks(phase.restart, hooks), now)
        yield do.PrepareRelaunch(hooks, target.outage[-1] if target.outage else None)


def _launch(
    target: Target, restart: Restart | None, now: float, found: Command | None = None
) -> Actions:
    """Start a server, or attach to one that was `found` running."""
    if restart:
        yield from launches.count_restart(target, restart, now)
    target.generation += 1
    target.requests.restart = None
    target.latest = instance = yield from launches.new_instance(target, restart, found, now)
    yield from _move(target, Launching(instance), now)
    yield do.AttachServer(instance.launch) if found else do.StartServer(instance.launch)


def _launched(target: Target, instance: Instance, event: seen.Launched, now: float) -> Actions:
    instance.pid, instance.server.top = event.host_pid or event.pid, event.pid
    instance.server.restart_clocks(now)  # clearing leftovers may have taken a while
    yield from _move(target, Running(instance), now)
    if target.is_ending_its_server:
        yield from _drain_and_end(target, instance, now)


def _launch_failed(target: Target, failure: Diagnosis, now: float, *, may_run: bool) -> Actions:
    verdict = yield from incidents.give_verdict(target, failure, now)
    yield from incidents.notify_of_verdict(target, verdict, now)
    if target.observing:
        yield from _observed_end(target, verdict, now)
    elif may_run or (target.attached and verdict.restart.gave_up):
        yield from _stop_after_verdict(target, verdict.restart, now)
    else:
        yield from _stopped(target, verdict.restart, now)


# While it runs.


def _watch(target: Target, phase: Watched, gap: float, now: float) -> Actions:
    instance = phase.instance
    if now < instance.quiet_until:
        return
    if instance.quiet_until and gap <= target.policy.probes.longest_gap:
        # Nothing has been seen since the server was found well. The next tick judges the answers.
        instance.quiet_until = 0
        yield from probing.send_probes(target, instance, (), now)
        return
    engines = yield from running.judge_server(target, instance, gap, now)
    hang = instance.judgement.hang
    if isinstance(phase, Running) and (plan := planned_restart(target, instance, now)):
        if (cured := instance.cured_history) and not plan.is_maintenance:
            incidents.restore_history(target, cured)
        yield from _restart(target, plan, target.policy.stop.drain, now)
        return
    if isinstance(phase, Draining):
        yield from _keep_draining(target, phase, now)
        if isinstance(target.phase, Watched):
            yield from probing.send_probes(target, instance, engines, now)
        return
    if phase.verdict and running.has_come_back(target, instance, phase.verdict):
        yield from incidents.withdraw_verdict(target, instance, phase.verdict, now)
        yield from running.assess(target, instance, engines)
        yield from _move(target, Running(instance), now)
    elif hang and phase.verdict and not target.observing and not target.is_blocked:
        # The operator may have cured it during the hold, so it has had to hang all over again.
        yield from _stop_after_verdict(target, phase.verdict.restart, now)
        return
    elif hang and not phase.verdict and running.may_give_verdict(target):
        failure = diagnose_hang(instance.server, hang, now)
        verdict = yield from incidents.give_verdict(target, failure, now)
        if target.observing:  # somebody may end the server before the evidence is in
            yield from _move(target, Running(instance, verdict), now)
            yield from incidents.notify_of_verdict(target, verdict, now)
        else:
            yield from _move(target, Collecting(instance, verdict, has_exited=False), now)
        yield incidents.gather_evidence(instance)
        return
    else:
        yield from running.assess(target, instance, engines)
        yield from publish(target, now)
    yield from running.carry_on(target, instance, engines, now)


def _ended(target: Target, instance: Instance, failure: Diagnosis, now: float) -> Actions:
    """The server has ended without being asked to."""
    phase = target.phase
    verdict = phase.verdict if isinstance(phase, Running) else None
    if target.is_ending_its_server:
        yield from _end_own_server(target, now)
    elif verdict and target.observing:
        yield from _observed_end(target, verdict, now)
    elif target.history.hold and (target.attached or not target.observing):
        if isinstance(phase, Draining):
            target.requests.restart = 0
        instance.pid = None
        yield from _move(target, Exited(instance, verdict or failure), now)
    elif verdict:
        yield from _stop_after_verdict(target, verdict.restart, now)
    else:
        verdict = yield from incidents.give_verdict(target, failure, now)
        yield from _move(target, Collecting(instance, verdict, has_exited=True), now)
        yield incidents.gather_evidence(instance)


def _collected(
    target: Target, phase: Collecting, evidence: seen.EvidenceGathered, now: float
) -> Actions:
    instance, verdict, asked = phase.instance, phase.verdict, target.requests
    if verdict.hook_events:
        yield from incidents.add_evidence(target, instance.server, evidence)
    yield from incidents.notify_of_verdict(target, verdict, now)
    if target.observing:
        yield from _observed_end(target, verdict, now)
    elif not target.history.hold or asked.stop_signal or asked.wants_relaunch:
        yield from _stop_after_verdict(target, verdict.restart, now)
    elif phase.has_exited:
        instance.pid = None
        yield from _move(target, Exited(instance, verdict), now)
    else:
        instance.probes_due_by.clear()  # their answers were dropped while we collected
        yield from _move(target, Running(instance, verdict), now)


def _observed_end(target: Target, verdict: Verdict, now: float) -> Actions:
    """Whoever else looks after the server must find things as they would be without us."""
    if target.attached:
        yield from _move(target, StoppedByOthers(verdict.restart.reason), now)
        return
    yield from _move(target, GaveUp(replace(verdict.restart, gave_up=True), None), now)
    if target.requests.stop_signal:
        yield from _finish(target, Ending.REQUESTED, now)
    elif not target.stays_alive:
        is_at_fault = verdict.restart.retry is Retry.NEVER
        yield from _finish(target, Ending.BAD_LAUNCH if is_at_fault else Ending.SERVER_ENDED, now)


# Stopping.


def _stop(
    target: Target,
    order: do.StopServer | do.RestoreOriginal,
    then: Restart | StoppedByOthers | None,
    now: float,
    *,
    is_last_try: bool = False,
) -> Actions:
    yield from _move(target, Stopping(target.instance, order, then, is_last_try), now)
    yield order


def _stop_again(target: Target, phase: Stopping, now: float) -> Actions:
    """A stop has come to nothing. Try once more with SIGKILL, and then call for help."""
    if isinstance(phase.order, do.RestoreOriginal):
        yield from _stopped(target, phase.then, now)
    elif not phase.is_last_try:
        kill = replace(phase.order, signal=SIGKILL, grace=0)
        yield from _stop(target, kill, phase.then, now, is_last_try=True)
    else:
        reason = "the server has not stopped, even after SIGKILL"
        restart = yield from incidents.note_unkillable(target, reason, now)
        yield from _stopped(target, restart, now)


def _stop_after_verdict(target: Target, restart: Restart, now: float) -> Actions:
    # If no relaunch is near, a container's restart policy must not bring it back.
    rests = target.attached and (restart.gave_up or seen.Blocker.BREAKER in target.blockers)
    leave_as = target.remedied.launch if rests else None
    order = do.StopServer(SIGTERM, target.policy.stop.failed_grace, leave_as)
    yield from _stop(target, order, restart, now)


def _stopped(target: Target, then: Restart | StoppedByOthers | None, now: float) -> Actions:
    """No server runs now."""
    note_stopped(target, now)
    if then is None or target.is_ending_its_server:
        yield from _finish(target, Ending.REQUESTED, now)
    elif isinstance(then, StoppedByOthers):
        yield from _move(target, then, now)
    elif not then.gave_up:
        yield from _move(target, Backoff(then, now + (then.pause or 0)), now)
    elif then.pause is not None:
        yield from _move(target, GaveUp(then, now + then.pause), now)
    else:
        yield from _move(target, GaveUp(then, None), now)
        if not target.stays_alive:
            yield from _finish(target, Ending.BAD_LAUNCH, now)


def _finish(target: Target, ending: Ending, now: float) -> Actions:
    yield from incidents.close_incident(target, Outcome.INTERRUPTED, now)
    yield from _move(target, Done(ending), now)
    if target.attached:
        yield do.Announce("detach", "the server is left as it is")
    yield do.Finish(ending)


# The operator's requests.


def _stop_requested(target: Target, signal: int, now: float) -> Actions:
    phase, is_repeated = target.phase, target.requests.stop_signal is not None
    target.requests.stop_signal = signal
    if target.attached:  # the next tick lets it go
        if is_repeated:
            yield from _finish(target, Ending.REQUESTED, now)
        return
    if target.latest:
        target.latest.recorder = None  # no verdict can follow
    yield from publish(target, now)
    if isinstance(phase, _NoServer):
        yield from _finish(target, Ending.REQUESTED, now)
    elif is_repeated:
        yield do.Announce("kill", f"asked to stop by {Signals(signal).name} again", "warning")
        yield from _stop(target, do.StopServer(SIGKILL, 0), None, now)
    elif isinstance(phase, Running | Draining | Exited):
        yield from _drain_and_end(target, phase.instance, now)


def _drain_and_end(target: Target, instance: Instance, now: float) -> Actions:
    if not requests.drains_before_stop(target):
        yield from _end_own_server(target, now)
        return
    target.requests.restart, target.requests.reset = None, False
    instance.probes_sent_at.pop(do.Scrape, None)  # so that an idle server need not wait
    until = now + target.policy.stop.grace
    yield from _move(target, Draining(instance, Restart("stop"), now, until), now)


def _end_own_server(target: Target, now: float) -> Actions:
    """Requests and the server's own shutdown share one grace, as our own is limited too."""
    phase, grace = target.phase, target.grace
    if isinstance(phase, Draining) and requests.drains_before_stop(target):
        grace = max(grace - (now - phase.since), min(target.policy.stop.failed_grace, grace))
    order = do.StopServer(target.requests.stop_signal or SIGTERM, grace)
    yield from _stop(target, order, None, now)


def _let_go(target: Target, now: float) -> Actions:
    """Leave an attached server as it is, but see a restart through.

    That includes a container's next attempt: once we have stopped it, Docker will not start it.
    """
    match target.phase:
        case Launching() | Collecting() | Stopping() if not target.is_blocked:
            return
        case Backoff(restart) | RunningHooks(restart) | GaveUp(restart, retry_at=float() | int()):
            if not target.is_blocked and (target.launch.container or not restart.gave_up):
                yield from _prepare_relaunch(target, now)
                return
    yield from _finish(target, Ending.REQUESTED, now)


def _reset(target: Target, now: float) -> Actions:
    """A server that runs as the user gave it is not disturbed."""
    before, details = target.history, {"remedies": list(target.history.remedy_names)}
    target.requests.reset, target.history = False, reset_history(before)
    if target.latest:
        target.latest.cured_history, server = None, target.latest.server
        server.known.baseline, server.known.is_harmful = None, False
        for engine in server.engines.values():
            engine.answers.start_afresh()
    yield do.Announce("reset", "back to the launch as given, with a full budget", details=details)
    if requests.runs_as_given(target):
        return
    yield from incidents.close_incident(target, Outcome.INTERRUPTED, now)
    if isinstance(target.phase, StoppedByOthers):  # by the operator, so it stays stopped
        yield from _stop(target, do.RestoreOriginal(), target.phase, now)
    else:
        restart = Restart("reset by the operator")
        yield from _restart(target, restart, target.policy.stop.drain, now, before)


def _restart(
    target: Target,
    restart: Restart,
    drain: float,
    now: float,
    history_before: History | None = None,
) -> Actions:
    phase, target.requests.restart = target.phase, None
    if isinstance(phase, RunningHooks):
        yield from _move(target, replace(phase, restart=restart), now)
    elif not isinstance(phase, Running | Draining | Exited):
        yield from _move(target, Backoff(restart, now), now)
    elif not drain or not requests.may_have_requests(target):
        yield from _replace_server(target, restart, now)
    elif isinstance(phase, Draining):
        before = phase.history_before or history_before
        longer = replace(phase, restart=restart, until=now + drain, history_before=before)
        yield from _move(target, longer, now)
    else:
        draining = Draining(phase.instance, restart, now, now + drain, history_before)
        yield from _move(target, draining, now)


def _keep_draining(target: Target, phase: Draining, now: float) -> Actions:
    if target.unreachable and not target.is_ending_its_server:
        yield do.Announce("drained", f"the restart is called off: {target.unreachable}", "warning")
        yield from _call_off_restart(target, now)
    elif end := requests.end_of_drain(target, phase, now):
        yield end
        if target.is_ending_its_server:
            yield from _end_own_server(target, now)
        else:
            yield from _replace_server(target, phase.restart, now)
    else:
        yield from publish(target, now)


def _replace_server(target: Target, restart: Restart, now: float) -> Actions:
    # A container is stopped once its successor is ready, unless a hook must run between the two.
    if target.launch.container and not launches.hooks_before(target):
        yield from _launch(target, restart, now)
    else:
        yield from _stop(target, do.StopServer(SIGTERM, target.grace), restart, now)


def _call_off_restart(target: Target, now: float) -> Actions:
    """Drop whatever has been asked for and has not touched the server yet."""
    target.requests.restart, target.requests.reset = None, False
    if isinstance(phase := target.phase, Draining):
        if phase.history_before:
            incidents.restore_history(target, phase.history_before)
        yield from _move(target, Running(phase.instance), now)


# Servers that we have not started ourselves.


def _discovered(target: Target, event: seen.Discovered, now: float) -> Actions:
    """A container or a launcher's server has been found, running or ready to start."""
    phase, restart = target.phase, target.restart
    if not event.running and not isinstance(phase, Pending | Launching):
        yield from launches.note_changed_launch(target, event.launch, now)
    if not isinstance(phase, _NoServer) and not (isinstance(phase, Exited) and event.running):
        return
    hands_off = target.observing or (target.history.hold and not target.restarts_on_request)
    if launches.needs_a_group(target, event.launch):
        yield from _move(target, Pending(NEEDS_A_GROUP), now)
    elif hands_off and not event.running:
        if isinstance(phase, Pending) and not target.observing:
            yield from launches.use_launch(target, event.launch, now)
            owed = Restart("an earlier supervisor has stopped it", Retry.BACKOFF)
            yield from _move(target, Backoff(owed, now), now)
    elif restart and not restart.gave_up and not event.is_new and not hands_off:
        # Docker's restart policy has been quicker, and that counts as the restart that was due.
        if event.running and not (isinstance(phase, RunningHooks) and phase.hooks):
            yield from _launch(target, restart, now)
    elif event.running or (
        isinstance(phase, Pending | StoppedByOthers) and seen.Blocker.GROUP not in target.blockers
    ):
        found, cured = yield from launches.adopt_discovered(target, event, now)
        yield from _launch(target, None, now, found)
        if target.instance:
            launches.note_discovery(target.instance, event, cured)
