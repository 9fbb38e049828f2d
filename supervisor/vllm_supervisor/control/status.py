"""A target as the operator sees it."""

from vllm_supervisor.control.target import Target
from vllm_supervisor.model.states import Probe
from vllm_supervisor.model.status import ProbeStatus, RankStatus, TargetStatus
from vllm_supervisor.recover.budget import restarts_left


def status_of(target: Target, now: float) -> TargetStatus:
    view, history = target.view, target.history
    ranks = []
    if view and target.pid:
        ranks = [
            RankStatus(
                member.rank,
                view.shown_pid(member),
                member.engine or 0,
                view.processes[member.pid].status if view.is_live(member) else "not seen",
            )
            for member in view.members.values()
            if member.is_rank and member.rank is not None
        ]
    probes = view.probes if view else {}
    return TargetStatus(
        name=target.name,
        state=target.state,
        reason="; ".join(filter(None, [target.reason, target.deferral])),
        restarts=history.restarts,
        remedies=history.remedy_names,
        last_cause=history.last_cause,
        since=target.since,
        phase=view.phase if view and target.pid else None,
        pid=target.pid,
        vllm_version=history.version,
        restarts_left=restarts_left(history, target.policy.recovery.budget, now),
        incidents=dict(target.incident_counts),
        canaries=dict(target.canary_counts),
        on_probation=tuple(applied.remedy for applied in history.remedies if not applied.proven),
        ranks=tuple(sorted(ranks, key=lambda status: status.rank)),
        probes={probe: probes.get(probe, ProbeStatus()) for probe in Probe},
    )
