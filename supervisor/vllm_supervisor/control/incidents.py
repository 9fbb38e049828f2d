"""Keep the record of the current incident."""

from dataclasses import replace

from vllm_supervisor.control.target import Actions, Target
from vllm_supervisor.detect.roster import Member
from vllm_supervisor.detect.view import View
from vllm_supervisor.model.actions import SaveIncident
from vllm_supervisor.model.diagnosis import Diagnosis
from vllm_supervisor.model.incident import Incident, Outcome, ProcessEvidence, Response
from vllm_supervisor.model.observations import EvidenceGathered
from vllm_supervisor.model.states import Role
from vllm_supervisor.recover.decide import Decision

MAX_FRAMES = 40


def open_incident(target: Target, diagnosis: Diagnosis, decision: Decision, now: float) -> Actions:
    yield from close_incident(target, Outcome.FAILED_AGAIN, now)
    target.incident_counts[diagnosis.cause] += 1
    target.incident = Incident(
        target=target.name,
        at=now,
        cause=diagnosis.cause,
        summary=target.policy.causes[diagnosis.cause].summary,
        reason=diagnosis.reason,
        stage=diagnosis.stage,
        action=decision.response,
        action_reason=decision.reason,
        outcome=Outcome.GAVE_UP if decision.response is Response.GIVE_UP else Outcome.PENDING,
        rule=diagnosis.rule,
        ranks=diagnosis.ranks,
        remedies=tuple(applied.remedy for applied in decision.history.remedies),
        advice=decision.advice,
        evidence=diagnosis.quotes,
    )
    yield SaveIncident(target.incident)


def add_evidence(target: Target, view: View, evidence: EvidenceGathered) -> Actions:
    processes = view.processes.values() if evidence.processes is None else evidence.processes
    statuses = {process.pid: process.status for process in processes}

    def describe(member: Member) -> ProcessEvidence:
        lines = list(view.last_lines.get(member.source, ()))
        if member.pid == view.top:  # lines without a prefix have no better owner
            lines += view.last_lines.get(None, ())
        live = view.is_live(member)
        threads = evidence.stacks.get(member.pid) if live else None
        stack = threads[0][:MAX_FRAMES] if threads else ()
        return ProcessEvidence(
            member.pid,
            member.role,
            member.rank,
            statuses.get(member.pid, "ended") if live or member in view.gone else "not seen",
            stack=tuple(view.clean(f"{f.function} ({f.file}:{f.line})") for f in stack),
            last_lines=tuple(map(view.clean, lines)),
        )

    if target.incident:
        members = {**view.members, **{member.source: member for member in view.gone}}.values()
        described = tuple(describe(member) for member in members if member.role is not Role.HELPER)
        target.incident = replace(target.incident, processes=described, gpus=evidence.gpus)
        yield SaveIncident(target.incident)


def close_incident(target: Target, outcome: Outcome, now: float) -> Actions:
    incident, target.incident = target.incident, None
    if incident and incident.outcome is Outcome.PENDING:
        yield SaveIncident(replace(incident, outcome=outcome, ended_at=now))
