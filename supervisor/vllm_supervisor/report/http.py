"""The read-only HTTP interface.

Its callers are not authenticated. A server's output can quote its clients, and our reasons quote
that output. So no text is copied from the full status. It is written anew, from states, numbers
and the policy's own words. A field that is not named here keeps its default.
"""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from aiohttp import web

from vllm_supervisor.control.phases import Draining, Exited, Running
from vllm_supervisor.control.target import Target
from vllm_supervisor.model.diagnosis import Diagnosis
from vllm_supervisor.model.states import Probe, State, name_ranks, waits_for
from vllm_supervisor.model.status import (
    DEADLY_REQUEST,
    Outage,
    ProbeStatus,
    RankStatus,
    Status,
    TargetStatus,
)
from vllm_supervisor.policy.failures import Cause, Symptom
from vllm_supervisor.policy.schema import Policy
from vllm_supervisor.report.status import AT_FAULT

_RELEASE = re.compile(r"[0-9]{1,3}(\.[0-9]{1,3}){1,3}((a|b|rc)[0-9]{1,2})?")
_EXPOSITION = "text/plain; version=0.0.4; charset=utf-8"
_PROBE_PROBLEM = "it does not work; `vllm-supervisor status` says why"
_IN_GENERAL = {
    State.STARTING: "waiting for the server to listen",
    State.WARMING: "waiting for the first token",
    State.SERVING: "it answers",
    State.SUSPECT: "it may be hung",
    State.RECOVERING: "it is being restarted",
    State.HELD: "it is paused, asleep or held by an operator",
    State.FAILED: "the supervisor has given up",
    State.STOPPED: "no server runs",
}


def public_status(status: TargetStatus, target: Target) -> TargetStatus:
    policy, outage = target.policy, status.outage
    release = _RELEASE.match(status.vllm_version or "")
    entries: list[Cause | Symptom] = [*policy.causes.values(), *policy.symptoms.values()]
    advice = {text for each in entries for text in (each.advice, *each.advice_with.values())}
    summaries = {name: rule.summary for name, rule in policy.warnings.items()}
    summaries[DEADLY_REQUEST] = policy.deadly_request.summary
    return TargetStatus(
        name=status.name,
        state=status.state,
        reason="; ".join(dict.fromkeys(filter(None, _reasons(status, target)))),
        restarts=status.restarts,
        remedies=status.remedies,
        last_cause=status.last_cause,
        ready=status.ready,
        observing=status.observing,
        since=status.since,
        busy_since=status.busy_since,
        next=status.next,  # made of the ids of remedies and hooks
        outage=outage
        and Outage(outage.cause, outage.verdict, _named(outage.cause, policy), outage.since),
        warnings=tuple(
            replace(each, summary=summaries[each.id])
            for each in status.warnings
            if each.id in summaries
        ),
        advice=tuple(each for each in status.advice if each in advice),
        hold=status.hold,  # given through the private socket
        starting_since=status.starting_since,
        phase=status.phase,
        phase_since=status.phase_since,
        pid=status.pid,
        vllm_version=release[0] if release else None,
        restarts_left=status.restarts_left,
        incidents=status.incidents,
        canaries=status.canaries,
        on_probation=status.on_probation,
        loans=status.loans,
        engines=status.engines,
        ranks=tuple(
            RankStatus(r.rank, r.pid, r.engine, r.status, r.state, None, r.silent_since, r.node)
            for r in status.ranks
        ),
        node=status.node,
        nodes=status.nodes,
        probes={
            probe: ProbeStatus(each.working, each.problem and _PROBE_PROBLEM)
            for probe, each in status.probes.items()
        },
    )


def _reasons(status: TargetStatus, target: Target) -> list[str | None]:
    """Suspensions and blockers are safe to quote: runtimes never read the server's lines."""
    if status.node and not any(node.in_contact for node in status.nodes):
        return ["no contact with the leader"]
    state = target.published.state if status.hold else status.state  # the one beneath a hold
    first = (
        target.suspension
        or _by_its_cause(state, status, target)
        or _by_state(state, status, target)
    )
    return [first, *_ranks_at_fault(status), *target.blockers.values()]


def _by_its_cause(state: State, status: TargetStatus, target: Target) -> str | None:
    """Word a reason from its cause, which is all that a group's member knows of a verdict."""
    cause = None
    phase = target.phase
    has_verdict = isinstance(phase, Running) and phase.verdict is not None
    is_down = state in (State.RECOVERING, State.FAILED) or (
        target.observing and not target.instance
    )
    if isinstance(phase, Exited) and isinstance(phase.failure, Diagnosis):
        cause = phase.failure.cause
    elif target.outage and (has_verdict or is_down):
        cause = target.outage[-1].cause
    elif status.node and state is State.FAILED:
        cause = status.last_cause
    return _named(cause, target.policy) if cause and not target.restarts_on_request else None


def _by_state(state: State, status: TargetStatus, target: Target) -> str:
    if state is State.STOPPED and target.requests.stop_signal:
        return "asked to stop"
    if isinstance(target.phase, Draining):
        return f"draining: {target.phase.restart.reason}"  # in our words, as nothing has failed
    if state is State.STARTING and target.server and target.server.unreachable:
        return "no HTTP endpoint is in reach (see --url)"
    if state is State.HELD and target.server and target.server.awaited:
        return f"it {waits_for(target.server.awaited[0])}"
    engines = target.server.engines.values() if target.server else ()
    if state in (State.SUSPECT, State.WARMING) and any(each.answers.wrong for each in engines):
        return "its answers are wrong"
    if status.busy_since is not None:
        return "it is busy with work that explains the wait"
    if state is State.SERVING and status.probes.get(Probe.CANARY, ProbeStatus()).working is False:
        return "it takes requests, but not the canary"
    return _IN_GENERAL.get(state, state.value)


def _ranks_at_fault(status: TargetStatus) -> Iterator[str]:
    if status.state is State.SUSPECT:
        for state in AT_FAULT:
            if ranks := [each.rank for each in status.ranks if each.state is state]:
                yield f"{name_ranks(ranks)}: {state}"


def _named(cause: str, policy: Policy) -> str:
    """Look it up in the policy. A reload may have removed it, or it may be the leader's."""
    known = policy.causes.get(cause)
    return f"{cause}: {known.summary.rstrip('.')}" if known else cause


def application(look: Callable[[], Status], metrics_text: Callable[[], bytes]) -> web.Application:
    async def metrics(_: web.Request) -> web.Response:
        return web.Response(body=metrics_text(), headers={"Content-Type": _EXPOSITION})

    async def healthz(_: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def ready(request: web.Request) -> web.Response:
        name = request.match_info.get("target")
        targets = [status for status in look().targets if name in (None, status.name)]
        if not targets:
            code, text = (404, "no such target\n") if name else (503, "no targets\n")
            return web.Response(status=code, text=text)
        text = "".join(f"{status.name}: {status.state}\n" for status in targets)
        return web.Response(status=200 if all(t.ready for t in targets) else 503, text=text)

    async def status(_: web.Request) -> web.Response:
        return web.json_response(look(), dumps=partial(json.dumps, default=vars))

    async def close_connection(_: web.Request, response: web.StreamResponse) -> None:
        """A connection that stayed open would be cut by an upgrade, perhaps during a request."""
        response.force_close()
        response.headers["Connection"] = "close"

    app = web.Application()
    app.on_response_prepare.append(close_connection)
    app.router.add_get("/metrics", metrics)
    app.router.add_get("/healthz", healthz)
    app.router.add_get("/ready", ready)
    app.router.add_get("/ready/{target}", ready)
    app.router.add_get("/api/v1/status", status)
    return app
