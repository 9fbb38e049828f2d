"""From a failure to a verdict, and the record of it: incidents, their evidence and their hooks."""

from collections.abc import Generator, Mapping
from dataclasses import replace
from random import Random

from vllm_supervisor.control.notifications import note_failure
from vllm_supervisor.control.phases import Instance, Restart, Verdict
from vllm_supervisor.control.restart_times import with_restart_times
from vllm_supervisor.control.target import Actions, Target
from vllm_supervisor.detect.answers import EngineAnswers
from vllm_supervisor.detect.processes import ServerProcess
from vllm_supervisor.detect.stacks import model_thread, position_of
from vllm_supervisor.detect.state import ServerState
from vllm_supervisor.model.actions import (
    Action,
    Announce,
    GatherEvidence,
    RunHooks,
    SaveIncident,
    SaveRecording,
)
from vllm_supervisor.model.diagnosis import CoreCause, Diagnosis
from vllm_supervisor.model.history import History
from vllm_supervisor.model.incident import (
    Incident,
    Outcome,
    ProcessEvidence,
    Recording,
    Response,
    SetUp,
)
from vllm_supervisor.model.observations import EvidenceGathered, Host
from vllm_supervisor.model.states import HookEvent, Role, Stage, State, duration
from vllm_supervisor.model.status import DEADLY_REQUEST, TargetWarning
from vllm_supervisor.recover.deadly import deadly_request
from vllm_supervisor.recover.decide import Decision, Retry, decide, pause_before
from vllm_supervisor.recover.history import as_running
from vllm_supervisor.vllm.secrets import without_secrets

MAX_FRAMES = 40
MAX_IN_OUTAGE = 50  # incidents that are updated with the outage's length when it ends


def give_verdict(
    target: Target, diagnosis: Diagnosis, now: float
) -> Generator[Action, None, Verdict]:
    """Decide what to do about a failure, and record and announce that."""
    if diagnosis.cause not in target.policy.causes:  # a reload has removed it during a hold
        diagnosis = replace(diagnosis, cause=CoreCause.UNKNOWN.value, signature=None)
    diagnosis = _since_the_doubt(target, diagnosis, now)
    diagnosis = replace(diagnosis, had_clients=_had_clients(target.server, diagnosis))
    _note_failed_check(target, diagnosis, now)
    decision = decide(diagnosis, target.history, target.command, target.policy, now)
    record = _record_observed if target.observing else _record
    verdict = yield from record(target, diagnosis, decision, now)
    yield from update_deadly_request(target, now)
    return verdict


def update_deadly_request(target: Target, now: float) -> Actions:
    """Raise or clear the warning. Unlike the others, it lasts from one launch to the next."""
    summary = deadly_request(target.history, target.policy.deadly_request, now)
    found = {DEADLY_REQUEST: summary} if summary else {}
    target.warnings = yield from changed_warnings(target.warnings, found, now)


def changed_warnings(
    before: Mapping[str, TargetWarning], summaries: Mapping[str, str], now: float
) -> Generator[Action, None, dict[str, TargetWarning]]:
    """Announce the warnings that begin or end, and return those that hold now."""
    warnings = {}
    for name, summary in summaries.items():
        warnings[name] = TargetWarning(name, summary, before[name].since if name in before else now)
        if name not in before:
            yield Announce("warning", summary, "warning", {"warning": name})
    for name in sorted(before.keys() - warnings.keys()):
        lasted = f"it is over, after {duration(now - before[name].since)}"
        yield Announce("warning-cleared", lasted, details={"warning": name})
    return warnings


def note_changed_relaunch(target: Target) -> Actions:
    """The incident says what the next launch has, and a loan may have ended since."""
    if target.outage and target.outage[-1].outcome is Outcome.PENDING:
        history, last = target.history, target.outage[-1]
        launch = target.shown(history.remedies)
        target.outage[-1] = replace(last, remedies=history.remedy_names, launch_after=launch)
        yield SaveIncident(target.outage[-1])


def note_unkillable(target: Target, reason: str, now: float) -> Generator[Action, None, Restart]:
    """Give up on a server that cannot be stopped. Each later attempt first tries to end it."""
    stage = target.server.stage if target.server else Stage.STARTING
    diagnosis = Diagnosis(CoreCause.UNKILLABLE.value, reason, stage)
    advice = tuple(filter(None, [target.policy.causes[diagnosis.cause].advice]))
    history = replace(target.history, last_cause=diagnosis.cause)
    why = "a second server must not start beside it"
    decision = Decision(Response.GIVE_UP, why, history, advice, Retry.OUTSIDE)
    verdict = yield from _record(target, diagnosis, decision, now)
    yield from notify_of_verdict(target, verdict, now)
    return verdict.restart


def withdraw_verdict(target: Target, instance: Instance, verdict: Verdict, now: float) -> Actions:
    """The server has come back before it was stopped, so the decision is not carried out."""
    if not target.observing:
        restore_history(target, verdict.history_before)
    was_restarted = instance.server.broke_off_at >= verdict.at  # by somebody, behind a proxy
    if verdict.diagnosis.stage is Stage.STARTING or not was_restarted:
        yield from close_incident(target, Outcome.CLEARED, now)
        if target.observing:
            yield Announce("observed", "it has come back without a restart", "warning")


def restore_history(target: Target, before: History) -> None:
    """Undo what a verdict or a reset has done to the remedies and the budget."""
    target.history = replace(
        target.history,
        gave_up=before.gave_up,
        recent_restarts=before.recent_restarts,
        failed_starts=before.failed_starts,
        remedies=before.remedies,
        cases=before.cases,
        crashes=before.crashes,
    )


def note_takeover(target: Target, now: float) -> Actions:
    """Somebody has stopped the server. To an observer, that may be their way of curing it."""
    if target.latest:
        target.latest.recorder = None
    if target.outage and not target.observing:
        yield from close_incident(target, Outcome.INTERRUPTED, now)
        target.taken_over, target.outage = target.outage[-1], []
        target.recovered_from = None


def in_words(decision: Decision, target: Target) -> str:
    if decision.response is Response.FALLBACK:
        new = (a.remedy for a in decision.history.remedies if a not in target.history.remedies)
        return f"fall back to {', '.join(dict.fromkeys(new))}"
    return "restart" if decision.response is Response.RESTART else "give up"


def gather_evidence(instance: Instance) -> GatherEvidence:
    processes = instance.server.live_members()
    return GatherEvidence(tuple(each.pid for each in processes if each.role is not Role.HELPER))


def _record(
    target: Target, diagnosis: Diagnosis, decision: Decision, now: float
) -> Generator[Action, None, Verdict]:
    before, earlier = target.history, target.calls_for_help
    gives_up = decision.response is Response.GIVE_UP
    calls_for_help = gives_up and (not earlier or decision.retry is Retry.NEVER)
    # Attempts can go on for days, and must not bury the other incidents or flood the hooks.
    same = diagnosis.cause, decision.history.remedy_names
    if gives_up and not calls_for_help and same in ((i.cause, i.remedies) for i in earlier):
        events: tuple[HookEvent, ...] = ()
        yield from close_incident(target, Outcome.FAILED_AGAIN, now)
    else:
        events = (HookEvent.VERDICT, HookEvent.GIVE_UP) if calls_for_help else (HookEvent.VERDICT,)
        yield from _open_incident(target, diagnosis, decision, now)

    summary = f"{diagnosis.cause}: {decision.reason}"
    target.history = replace(decision.history, gave_up=summary) if gives_up else decision.history
    chance = Random(f"{target.name} {now}").random()  # seeded, so that a replay agrees
    pause = pause_before(decision.retry, target.history, target.policy.recovery, now, chance)
    plan = decision.reason + ("" if pause is None else f"; trying again in {duration(pause)}")
    if calls_for_help:
        yield Announce(decision.response, plan, "error", {"advice": list(decision.advice)})
    elif gives_up:
        again = f"{diagnosis.reason}; {plan}"
        yield Announce("retry", again, "warning", {"cause": diagnosis.cause})
    else:
        remedies = list(target.history.remedy_names)
        details = {"remedies": remedies, "backoff_seconds": round(pause or 0, 1)}
        yield Announce(decision.response, decision.reason, "warning", details)
    return Verdict(
        now, diagnosis, Restart(summary, decision.retry, pause, gives_up), before, events
    )


def _record_observed(
    target: Target, diagnosis: Diagnosis, decision: Decision, now: float
) -> Generator[Action, None, Verdict]:
    before, would = target.history, f"would {in_words(decision, target)}"
    yield from _open_incident(target, diagnosis, decision, now)
    target.history = as_running(decision.history, target.command)
    details = {"action": decision.response, "advice": list(decision.advice)}
    yield Announce("observed", f"{would}: {decision.reason}", "warning", details)
    restart = Restart(f"{diagnosis.cause}: {diagnosis.reason}; {would}", decision.retry)
    return Verdict(now, diagnosis, restart, before, (HookEvent.VERDICT,))


def _note_failed_check(target: Target, diagnosis: Diagnosis, now: float) -> None:
    """Count the starts that fail during a check, as asking for logprobs can crash a server.

    A start that fails within a minute without a check shows that the check was not to blame.
    """
    server = target.instance.server if target.instance else None
    if not server or server.first_token_at is None:
        return
    began_at = now - diagnosis.down_for

    def is_suspect(answers: EngineAnswers) -> bool:
        if answers.asked_at is None:
            return False
        # A check is out in every hang, so only the first check of a start can be blamed for one.
        came_just_before = 0 <= began_at - answers.asked_at <= server.policy.probes.timeout
        return (came_just_before and not diagnosis.rule) or not (answers.key or answers.refused)

    if any(is_suspect(engine.answers) for engine in server.engines.values()):
        target.history = replace(target.history, failed_checks=target.history.failed_checks + 1)
    elif not server.known.is_harmful or diagnosis.served_for <= 60:
        target.history = replace(target.history, failed_checks=0)


def _had_clients(server: ServerState | None, diagnosis: Diagnosis) -> bool:
    """A request can crash a server before any probe has seen it. One that hangs it is seen."""
    if not server or diagnosis.stage is Stage.STARTING:
        return False
    has_crashed = diagnosis.stage is Stage.SERVING and not diagnosis.rule
    is_busy = any((engine.requests or 0) > 1 for engine in server.engines.values())  # one is ours
    traffic = server.traffic
    return bool(
        has_crashed or is_busy or diagnosis.requests or traffic.served_at or traffic.connections
    )


def _since_the_doubt(target: Target, diagnosis: Diagnosis, now: float) -> Diagnosis:
    """Deadlines start again after a hold, but the outage does not."""
    since, server = target.published.since or now, target.server
    if target.published.state is not State.SUSPECT or since > target.resumed_at or not server:
        return diagnosis
    served_for = max(since - (server.first_token_at or since), 0)
    return replace(diagnosis, down_for=max(diagnosis.down_for, now - since), served_for=served_for)


def _open_incident(target: Target, diagnosis: Diagnosis, decision: Decision, now: float) -> Actions:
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
        frame=diagnosis.frame,
        raised_in=diagnosis.raised_in,
        remedies=decision.history.remedy_names,
        advice=decision.advice,
        evidence=diagnosis.quotes,
        vllm_version=target.history.version,
        launch_before=target.shown(target.history.remedies),
        launch_after=None if is_last else target.shown(decision.history.remedies),
        outage_began_at=_outage_began_at(target, diagnosis, now),
        observed=target.observing,
        requests=diagnosis.requests,
        unlisted_requests=diagnosis.unlisted_requests,
    )
    target.outage = [*target.outage[:1], *target.outage[1:][2 - MAX_IN_OUTAGE :], incident]
    yield SaveIncident(incident)
    if (instance := target.latest) and instance.recorder:
        recording = Recording(_set_up(target), instance.recorder.entries())
        instance.recorder = None
        yield SaveRecording(incident, recording, instance.server.scrub)
    verdict = {"cause": diagnosis.cause, "ranks": list(diagnosis.ranks), "rule": diagnosis.rule}
    yield Announce("verdict", diagnosis.reason, "error", verdict)


def add_evidence(target: Target, server: ServerState, evidence: EvidenceGathered) -> Actions:
    processes = server.processes.values() if evidence.processes is None else evidence.processes
    statuses = {process.pid: process.status for process in processes}

    def describe(member: ServerProcess) -> ProcessEvidence:
        lines = server.recent_lines(member.source)
        if member.pid == server.top:  # lines without a prefix have no better owner
            lines += server.recent_lines(None)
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
    incidents, target.outage, target.taken_over = target.outage, [], None
    incidents[-1] = with_restart_times(incidents[-1], target, now)
    target.counters.to_recover.add(now - incidents[0].at)
    ended = [replace(i, outage_seconds=now - (i.outage_began_at or i.at)) for i in incidents]
    target.recovered_from = ended[-1]
    yield from map(SaveIncident, ended)
    yield from _run_hooks(target, HookEvent.RECOVERY, ended[-1])


def notify_after_takeover(target: Target, now: float) -> Actions:
    """Whoever was told of a failure is told of its end, also if the operator brought that about."""
    if incident := target.taken_over:
        target.taken_over, seconds = None, now - (incident.outage_began_at or incident.at)
        yield from _run_hooks(target, HookEvent.RECOVERY, replace(incident, outage_seconds=seconds))


def notify_of_verdict(target: Target, verdict: Verdict, now: float) -> Actions:
    """Call it once the incident has all the evidence that it will get."""
    yield from note_failure(target, verdict, now)
    for event in verdict.hook_events:
        yield from _run_hooks(target, event, target.outage[-1])


def _run_hooks(target: Target, event: HookEvent, incident: Incident) -> Actions:
    """A hook may do anything, so none runs for a server that we only observe."""
    if not target.observing and (hooks := target.policy.hooks_for(event, incident.cause)):
        yield RunHooks(hooks, event, incident)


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
        has_canaries=True,
        suspect_at=target.published.since if target.published.state is State.SUSPECT else None,
    )


def _since_launch(host: Host, server: ServerState) -> Host:
    if host.oom_kills is None or server.oom_kills is None:
        return replace(host, oom_kills=None)
    return replace(host, oom_kills=host.oom_kills - server.oom_kills[0])
