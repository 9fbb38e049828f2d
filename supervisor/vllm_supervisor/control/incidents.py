"""Keep the record of the current incident."""

from dataclasses import replace

from vllm_supervisor.control.target import Actions, Target
from vllm_supervisor.detect.processes import ServerProcess
from vllm_supervisor.detect.stacks import model_thread, position_of
from vllm_supervisor.detect.state import ServerState
from vllm_supervisor.model.actions import Announce, Notify, SaveIncident, SaveRecording
from vllm_supervisor.model.diagnosis import Diagnosis
from vllm_supervisor.model.incident import (
    Incident,
    Outcome,
    ProcessEvidence,
    Recording,
    Response,
    SetUp,
)
from vllm_supervisor.model.observations import EvidenceGathered, Host
from vllm_supervisor.model.states import HookEvent, Role, Stage, State
from vllm_supervisor.recover.decide import Decision, Retry
from vllm_supervisor.vllm.secrets import without_secrets

MAX_FRAMES = 40
MAX_IN_OUTAGE = 50  # that are told of its length


def open_incident(target: Target, diagnosis: Diagnosis, decision: Decision, now: float) -> Actions:
    """Call while the history still has the remedies of the launch that failed."""
    yield from close_incident(target, Outcome.FAILED_AGAIN, now)
    target.counters.incidents[diagnosis.cause] += 1
    if diagnosis.progress:  # or else there was no server to watch
        target.counters.to_detect.add(max(diagnosis.down_for, 0))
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
    if recorder and target.server:
        yield SaveRecording(
            incident, Recording(_set_up(target), recorder.entries()), target.server.scrub
        )
    verdict = {"cause": diagnosis.cause, "ranks": list(diagnosis.ranks), "rule": diagnosis.rule}
    yield Announce("verdict", diagnosis.reason, "error", verdict)


def add_evidence(target: Target, server: ServerState, evidence: EvidenceGathered) -> Actions:
    processes = server.processes.values() if evidence.processes is None else evidence.processes
    statuses = {process.pid: process.status for process in processes}

    def describe(member: ServerProcess) -> ProcessEvidence:
        lines = list(server.last_lines.get(member.source, ()))
        if member.pid == server.top:  # lines without a prefix have no better owner
            lines += server.last_lines.get(None, ())
        live = server.is_live(member)
        threads = evidence.stacks.get(member.pid) if live else None
        stack = model_thread(threads, server.policy.frames)[:MAX_FRAMES] if threads else ()
        return ProcessEvidence(
            server.shown_pid(member),
            member.role,
            member.rank,
            statuses.get(member.pid, "ended") if live or member in server.gone else "not seen",
            stack=tuple(server.clean(f"{f.function} ({f.file}:{f.line})") for f in stack),
            last_lines=tuple(map(server.clean, lines)),
            position=f"{position_of(threads, server.policy.frames).key:x}" if threads else None,
            node=member.node,
        )

    members = {**server.members, **{member.source: member for member in server.gone}}.values()
    target.outage[-1] = replace(
        target.outage[-1],
        processes=tuple(describe(member) for member in members if member.role is not Role.HELPER),
        gpus=evidence.gpus,
        host=evidence.host and _since_launch(evidence.host, server),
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
    target.counters.to_recover.add(now - incidents[0].at)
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
    if target.server and diagnosis.stage is not Stage.SERVING:
        return target.server.launched_at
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


def _since_launch(host: Host, server: ServerState) -> Host:
    if host.oom_kills is None or server.oom_kills is None:
        return replace(host, oom_kills=None)
    return replace(host, oom_kills=host.oom_kills - server.oom_kills[0])
