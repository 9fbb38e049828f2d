"""A target as the operator sees it. All of it is worked out from the phase; nothing is decided."""

from collections.abc import Set
from dataclasses import replace
from signal import Signals

from vllm_supervisor.control import phases
from vllm_supervisor.control.planned import next_maintenance
from vllm_supervisor.control.target import Actions, Target
from vllm_supervisor.detect.engine import Trust
from vllm_supervisor.detect.processes import ServerProcess
from vllm_supervisor.detect.stacks import Activity
from vllm_supervisor.detect.state import ServerState
from vllm_supervisor.model.diagnosis import Diagnosis, Verdict
from vllm_supervisor.model.states import Probe, RankState, State
from vllm_supervisor.model.status import (
    EngineStatus,
    Loan,
    Next,
    Outage,
    ProbeStatus,
    RankStatus,
    TargetStatus,
)
from vllm_supervisor.recover.decide import restarts_left

MAX_RANKS = 1024  # each is a label's value


def publish(target: Target, now: float) -> Actions:
    """Bring the public state up to date, and announce a change."""
    return target.published.update(*_public_state(target), now)


def _public_state(target: Target) -> tuple[State, str]:
    if target.is_ending_its_server:
        reason = f"asked to stop by {Signals(target.requests.stop_signal or 0).name}"
        if isinstance(target.phase, phases.Draining):
            reason += f"; draining, {requests_left(target.phase.instance.server)}"
        return State.STOPPED, reason
    if target.suspension:
        return State.HELD, target.suspension
    match target.phase:
        case phases.Pending(str(refusal)):
            return State.FAILED, refusal
        case phases.Pending():
            return State.STARTING, target.unreachable or target.published.reason
        case phases.Launching(instance) | phases.Running(instance, verdict=None):
            return instance.health
        case phases.Running(verdict=phases.Verdict(diagnosis=failure)) if not target.observing:
            return State.SUSPECT, f"{failure.cause}: {failure.reason}"
        case phases.Running(verdict=phases.Verdict() as verdict):
            return State.SUSPECT, verdict.restart.reason
        case phases.Collecting(verdict=verdict) if target.observing:
            return State.SUSPECT, verdict.restart.reason
        case phases.Exited(failure=Diagnosis(reason=reason)):
            return State.SUSPECT, reason
        case phases.Draining(instance, restart):
            return State.RECOVERING, f"{restart.reason}; draining, {requests_left(instance.server)}"
        case phases.StoppedByOthers(reason) | phases.Stopping(then=phases.StoppedByOthers(reason)):
            return State.STOPPED, reason
    if plan := target.restart:
        return State.FAILED if plan.gave_up else State.RECOVERING, plan.reason
    return target.published.state, target.published.reason  # Done keeps the last


def _next_step(target: Target, now: float) -> Next | None:
    """What happens next, if nothing changes."""
    phase, restart, hold = target.phase, target.restart, target.history.hold
    if target.published.state is State.STOPPED or isinstance(phase, phases.Pending | phases.Done):
        return None
    if isinstance(phase, phases.Draining):
        return Next("restart once it is idle, at the latest", phase.until)
    if hold and not target.restarts_on_request:
        return Next("the hold ends", hold.until)
    if target.is_blocked or target.suspension:
        return None
    if isinstance(phase, phases.Running):
        return None if phase.verdict else phase.instance.forecast or _maintenance(target, now)
    if target.observing or not restart or isinstance(phase, phases.Launching):
        return None
    if restart.pause is None:
        return Next("nothing more until `restart` or `reset`") if target.stays_alive else None
    if restart.gave_up:
        return Next("another attempt", phase.retry_at if isinstance(phase, phases.GaveUp) else None)
    if isinstance(phase, phases.RunningHooks) and phase.hooks:
        return Next(f"relaunch after its hooks ({', '.join(phase.hooks)})")
    if isinstance(phase, phases.Collecting | phases.Stopping):
        return Next("relaunch once it has stopped")
    return Next("relaunch", phase.until if isinstance(phase, phases.Backoff) else None)


def _maintenance(target: Target, now: float) -> Next | None:
    at = next_maintenance(target, now)
    return None if at is None else Next("restart for maintenance", at)


def requests_left(server: ServerState) -> str:
    counts = [engine.requests for engine in server.engines.values()]
    if None in counts:
        return "its requests cannot be counted"
    return "1 request left" if (left := sum(filter(None, counts))) == 1 else f"{left} requests left"


def status_of(target: Target, now: float) -> TargetStatus:
    instance, history = target.instance, target.history
    needs_help = target.calls_for_help or target.published.state is State.FAILED
    status = TargetStatus(
        name=target.name,
        state=target.published.state,
        reason="; ".join(dict.fromkeys([target.published.reason, *target.blockers.values()])),
        restarts=history.restarts,
        remedies=history.remedy_names,
        last_cause=history.last_cause,
        ready=target.published.state is State.SERVING,
        observing=target.observing,
        since=target.published.since,
        next=_next_step(target, now),
        outage=_outage(target),
        advice=target.outage[-1].advice if target.outage and needs_help else (),
        hold=history.hold,
        vllm_version=history.version,
        restarts_left=restarts_left(history, target.policy.recovery.budget, now),
        incidents=dict(target.counters.incidents),
        canaries=dict(target.counters.canaries),
        on_probation=tuple(applied.remedy for applied in history.remedies if not applied.proven),
        loans=tuple({a.remedy: Loan(a.remedy, a.due_at) for a in history.remedies}.values()),
        warnings=tuple(target.warnings.values()),
        probes=_probes(target),
    )
    if instance and instance.pid is not None:
        status = _with_server(status, target, instance, now)
    # The state goes on beneath a hold, and decides whether the target is ready.
    if history.hold and target.published.state not in (State.FAILED, State.STOPPED):
        reason = status.reason if status.ready else f"{status.state}: {status.reason}"
        status = replace(status, state=State.HELD, since=history.hold.since, reason=reason)
    return status


def _with_server(
    status: TargetStatus, target: Target, instance: phases.Instance, now: float
) -> TargetStatus:
    server, published = instance.server, target.published
    engines = server.engines.values()
    is_explained = any(engine.stall.explanation == published.reason for engine in engines)
    is_starting = published.state in (State.STARTING, State.WARMING) and not server.unreachable
    return replace(
        status,
        busy_since=published.reason_since if is_explained else None,
        starting_since=server.launched_at if is_starting else None,
        phase=server.startup_step,
        phase_since=server.startup_step_since if server.startup_step else None,
        pid=instance.pid or server.top or None,
        engines=tuple(
            EngineStatus(engine.index, engine.worked_at or server.launched_at, engine.requests)
            for engine in engines
        ),
        ranks=_rank_statuses(instance, now),
        warnings=(*status.warnings, *instance.warnings.values()),
    )


def _probes(target: Target) -> dict[Probe, ProbeStatus]:
    untried = {probe: ProbeStatus() for probe in Probe if probe is not Probe.LOG}
    log = {Probe.LOG: target.log_probe} if target.log_probe else {}
    return untried | (target.server.probes if target.server else {}) | log


def _outage(target: Target) -> Outage | None:
    if not target.outage:
        return None
    first = target.outage[0]
    verdict = Verdict.HUNG if first.rule else Verdict.FAILED
    return Outage(first.cause, verdict, first.reason, first.outage_began_at or first.at)


def _rank_statuses(instance: phases.Instance, now: float) -> tuple[RankStatus, ...]:
    """One for each rank. Of several processes that have had it, the live one."""
    server = instance.server
    members = sorted([*server.members.values(), *server.gone], key=server.is_live)
    by_rank = {m.rank: m for m in members if m.is_rank and m.rank is not None}
    ranks = sorted(by_rank)[:MAX_RANKS]
    return tuple(_rank_status(server, by_rank[r], r, instance.stalled, now) for r in ranks)


def _rank_status(
    server: ServerState, member: ServerProcess, rank: int, stalled: Set[int], now: float
) -> RankStatus:
    is_stalled = server.engines_of(member)[0].index in stalled
    state, detail = _rank_state(server, member, rank, is_stalled, now)
    worked_at, _ = server.rank_work.get(rank, (0, ""))
    advanced_at = server.engines_of(member)[0].worked_at or server.launched_at
    return RankStatus(
        rank,
        server.shown_pid(member),
        member.engine or 0,
        server.processes[member.pid].status if server.is_live(member) else "not seen",
        state,
        detail and server.clean(detail),
        silent_since=max(advanced_at, worked_at, server.printed_at.get(member.source, 0)),
        node=member.node,
    )


def _rank_state(
    server: ServerState, member: ServerProcess, rank: int, is_stalled: bool, now: float
) -> tuple[RankState, str | None]:
    engine, is_live = server.engines_of(member)[0], server.is_live(member)
    if member in server.gone:
        return RankState.GONE, None
    if member.node in server.unseen_nodes:
        return RankState.UNSEEN, None
    if is_live and member.pid in server.stopped_since:
        return RankState.STOPPED, None
    for error in engine.errors:
        if error.raised and error.source == member.source and error.trust is Trust.TRUSTED:
            return RankState.RAISED, error.quote.text
    if not is_live:
        return RankState.UNSEEN, None
    position = engine.stall.last_position.get(member)
    place = f"in {position.place if position.waits else position.frame}" if position else None
    worked_at, work = server.rank_work.get(rank, (engine.advanced_at, ""))
    if worked_at > max(engine.advanced_at, now - 2 * server.policy.probes.interval):
        return RankState.WORKING, work
    if (apart := engine.stall.apart) and rank in apart.ranks and (apart.is_sure or is_stalled):
        return RankState.APART, place
    if position and position.activity is Activity.WORK:
        return RankState.WORKING, position.place
    if position and position.awaits_device:
        return RankState.WAITING, place
    if position and position.waits and (is_stalled or position.activity is not Activity.IDLE):
        return RankState.WAITING, place
    return RankState.STALLED if is_stalled else RankState.OK, place
