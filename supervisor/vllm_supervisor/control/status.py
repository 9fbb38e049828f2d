"""A target as the operator sees it."""

from dataclasses import replace

from vllm_supervisor.control.outlook import next_step
from vllm_supervisor.control.target import Target
from vllm_supervisor.detect.ranks import rank_statuses
from vllm_supervisor.detect.state import ServerState
from vllm_supervisor.model.diagnosis import Verdict
from vllm_supervisor.model.states import Probe, State
from vllm_supervisor.model.status import EngineStatus, Outage, ProbeStatus, TargetStatus
from vllm_supervisor.recover.decide import restarts_left


def status_of(target: Target, now: float) -> TargetStatus:
    server, history = target.server, target.history
    needs_help = target.given_up or target.state is State.FAILED
    status = TargetStatus(
        name=target.name,
        state=target.state,
        reason="; ".join(dict.fromkeys([target.reason, *target.deferrals.values()])),
        restarts=history.restarts,
        remedies=history.remedy_names,
        last_cause=history.last_cause,
        ready=target.state is State.SERVING,
        observing=target.observing,
        since=target.since,
        next=next_step(target),
        outage=_outage(target),
        advice=target.outage[-1].advice if target.outage and needs_help else (),
        hold=history.hold,
        vllm_version=history.version,
        restarts_left=restarts_left(history, target.policy.recovery.budget, now),
        incidents=dict(target.counters.incidents),
        canaries=dict(target.counters.canaries),
        on_probation=tuple(applied.remedy for applied in history.remedies if not applied.proven),
        probes=_probes(target),
    )
    if server and target.pid is not None:
        status = _with_server(status, target, server, now)
    # The state goes on beneath a hold, and decides whether the target is ready.
    if history.hold and target.state not in (State.FAILED, State.STOPPED):
        reason = status.reason if status.ready else f"{status.state}: {status.reason}"
        status = replace(status, state=State.HELD, since=history.hold.since, reason=reason)
    return status


def _with_server(
    status: TargetStatus, target: Target, server: ServerState, now: float
) -> TargetStatus:
    engines = server.engines.values()
    is_explained = any(engine.stall.explanation == target.reason for engine in engines)
    is_starting = target.state in (State.STARTING, State.WARMING) and not server.unreachable
    return replace(
        status,
        busy_since=target.reason_since if is_explained else None,
        starting_since=server.launched_at if is_starting else None,
        phase=server.phase,
        phase_since=server.phase_since if server.phase else None,
        pid=target.pid or server.top or None,
        engines=tuple(
            EngineStatus(engine.index, engine.worked_at or server.launched_at, engine.requests)
            for engine in engines
        ),
        ranks=rank_statuses(server, now),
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
