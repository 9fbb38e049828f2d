"""Keep the record of the current incident."""

from dataclasses import replace

from vllm_supervisor.control.target import Actions, Target
from vllm_supervisor.detect.positions import model_thread, position_of
from vllm_supervisor.detect.roster import Member
from vllm_supervisor.detect.view import View
from vllm_supervisor.model.actions import Announce, Notify, SaveIncident, SaveRecording
from vllm_supervisor.model.diagnosis import Diagnosis
from vllm_supervisor.model.incident import Incident, Outcome, ProcessEvidence, Response
from vllm_supervisor.model.observations import EvidenceGathered, Host
from vllm_supervisor.model.recording import Recording, SetUp
from vllm_supervisor.model.states import HookEvent, Role, Stage, State
from vllm_supervisor.recover.budget import Retry
from vllm_supervisor.recover.decide import Decision
from vllm_supervisor.vllm.showing import without_secrets

MAX_FRAMES = 40
MAX_IN_OUTAGE = 50  # that are told of its length


def open_incident(target: Target, diagnosis: Diagnosis, decision: Decision, now: float) -> Actions:
    """Call while the history still has the remedies of the launch that failed."""
    yield from close_incident(target, Outcome.FAILED_AGAIN, now)
    target.tally.incidents[diagnosis.cause] += 1
    if diagnosis.progress:  # or else there was no server to watch
        target.tally.to_detect.add(max(diagnosis.down_for, 0))
    gives_up, is_last = decision.response is Response.GIVE_UP, decision.retry is Retry.NEVER
    incident = Incident(
        target=target.name,
        at=now,
        cause=diagnosis.cause,
        summary=target.policy.causes[diagnosis.cause].summary,
        reason=diagnosis.reason,
        stage=diagnosis.stage,
        action=decision.response,
        action_reason=decision.reason,
        outcome=Outcome.GAVE_UP if gives_up and not target.observing else Outcome.PENDING,
        rule=diagnosis.rule,
        ranks=diagnosis.ranks,
        remedies=decision.history.remedy_names,
        advice=decision.advice,
        evidence=diagnosis.quotes,
        vllm_version=target.history.version,
        launch_before=target.shown(target.history.remedies),
        launch_after=None if is_last else target.shown(decision.history.remedies),
        outage_began_at=_outage_began_at(target, diagnosis, now),
        observed=target.observing,
    )
    target.outage = [*target.outage[:1], *target.outage[1:][2 - MAX_IN_OUTAGE :], incident]
    yield SaveIncident(incident)
    recorder, target.recorder = target.recorder, None
    if recorder and target.view:
        yield SaveRecording(
            incident, Recording(_set_up(target), recorder.entries()), target.view.scrub
        )
    verdict = {"cause": diagnosis.cause, "ranks": list(diagnosis.ranks), "rule": diagnosis.rule}
    yield Announce("verdict", diagnosis.reason, "error", verdict)


def add_evidence(target: Target, view: View, evidence: EvidenceGathered) -> Actions:
    processes = view.processes.values() if evidence.processes is None else evidence.processes
    statuses = {process.pid: process.status for process in processes}

    def describe(member: Member) -> ProcessEvidence:
        lines = list(view.last_lines.get(member.source, ()))
        if member.pid == view.top:  # lines without a prefix have no better owner
            lines += view.last_lines.get(None, ())
        live = view.is_live(member)
        threads = evidence.stacks.get(member.pid) if live else None
        stack = model_thread(threads, view.policy.frames)[:MAX_FRAMES] if threads else ()
        return ProcessEvidence(
            view.shown_pid(member),
            member.role,
            member.rank,
            statuses.get(member.pid, "ended") if live or member in view.gone else "not seen",
            stack=tuple(view.clean(f"{f.function} ({f.file}:{f.line})") for f in stack),
            last_lines=tuple(map(view.clean, lines)),
            position=f"{position_of(threads, view.policy.frames).key:x}" if threads else None,
            node=member.node,
        )

    members = {**view.members, **{member.source: member for member in view.gone}}.values()
    target.outage[-1] = replace(
        target.outage[-1],
        processes=tuple(describe(member) for member in members if member.role is not Role.HELPER),
        gpus=evidence.gpus,
        host=evidence.host and _since_launch(evidence.host, view),
        other_nodes=evidence.other_nodes,
    )
    yield SaveIncident(target.outage[-1])


def close_incident(target: Target, outcome: Outcome, now: float) -> Actions:
    if target.outage and target.outage[-1].outcome is Outcome.PENDING:
        target.outage[-1] = replace(target.outage[-1], outcome=outcome, ended_at=now)
        yield SaveIncident(target.outage[-1])


def end_outage(target: Target, now: float) -> Actions:
    yield from close_incident(target, Outcome.RECOVERED, now)
    incidents, target.outage, target.lapsed = target.outage, [], None
    target.tally.to_recover.add(now - incidents[0].at)
    ended = [replace(i, outage_seconds=now - (i.outage_began_at or i.at)) for i in incidents]
    yield from map(SaveIncident, ended)
    yield from _notify(target, HookEvent.RECOVERY, ended[-1])


def notify_of_lapsed(target: Target, now: float) -> Actions:
    """Whoever was told of a failure is told of its end, also if the operator brought that about."""
    if incident := target.lapsed:
        target.lapsed, seconds = None, now - (incident.outage_began_at or incident.at)
        yield from _notify(target, HookEvent.RECOVERY, replace(incident, outage_seconds=seconds))


def notify_of_verdict(target: Target) -> Actions:
    """Once the incident has all the evidence that it will get."""
    if target.is_repeat:
        return
    incident = target.outage[-1]
    yield from _notify(target, HookEvent.VERDICT, incident)
    if target.given_up == [incident] or target.retry is Retry.NEVER:
        yield from _notify(target, HookEvent.GIVE_UP, incident)


def _notify(target: Target, event: HookEvent, incident: Incident) -> Actions:
    """A hook may do anything, so none runs for a server that we only observe."""
    if not target.observing and (hooks := target.policy.hooks_for(event, incident.cause)):
        yield Notify(hooks, event, incident)


def _outage_began_at(target: Target, diagnosis: Diagnosis, now: float) -> float | None:
    if target.outage:
        return target.outage[0].outage_began_at
    if target.view and diagnosis.stage is not Stage.SERVING:
        return target.view.launched_at
    return now - diagnosis.down_for


def _set_up(target: Target) -> SetUp:
    touched = [name for remedy in target.policy.remedies.values() for name in remedy.settings]
    return SetUp(
        target.name,
        without_secrets(target.command, touched, target.policy),
        probes=dict(target.policy.probes),
        has_url=target.has_url,
        stays_alive=target.stays_alive,
        nodes=target.nodes,
        suspect_at=target.since if target.state is State.SUSPECT else None,
    )


def _since_launch(host: Host, view: View) -> Host:
    if host.oom_kills is None or view.oom_kills is None:
        return replace(host, oom_kills=None)
    return replace(host, oom_kills=host.oom_kills - view.oom_kills[0])
