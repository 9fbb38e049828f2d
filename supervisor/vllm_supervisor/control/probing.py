"""When to look at a running server, and taking in what was seen."""

from collections.abc import Sequence
from dataclasses import replace

from vllm_supervisor.control.cutting import cut_when_due
from vllm_supervisor.control.target import Actions, Target
from vllm_supervisor.detect.errors import errors_of
from vllm_supervisor.detect.first_error import fatal_error
from vllm_supervisor.detect.rules import Facts
from vllm_supervisor.detect.state import ServerState
from vllm_supervisor.detect.update import observe
from vllm_supervisor.model import observations as seen
from vllm_supervisor.model.actions import (
    Announce,
    CheckHold,
    ProbeAction,
    SampleGpus,
    SampleProcesses,
    SampleStacks,
    Scrape,
    SendCanary,
)
from vllm_supervisor.model.states import Probe
from vllm_supervisor.model.status import ProbeStatus

_RETRY_STACKS = 60  # seconds
_ANSWERS: dict[type, type] = {
    seen.ProcessesSampled: SampleProcesses,
    seen.StacksSampled: SampleStacks,
    seen.GpusSampled: SampleGpus,
    seen.Scraped: Scrape,
    seen.HoldChecked: CheckHold,
}


def receive(target: Target, server: ServerState, finding: seen.Finding, now: float) -> Actions:
    if asked_by := _ANSWERS.get(type(finding)):
        target.schedule.in_flight.discard(asked_by)
    if isinstance(finding, seen.CanaryReturned):
        _note_canary(target, server, finding, now)
    probes, phase, warnings = dict(server.probes), server.phase, server.shm_warning_count
    kept = observe(server, now, finding)
    if isinstance(finding, seen.Printed):
        target.counters.shm_warnings += server.shm_warning_count - warnings
    if target.recorder:
        target.recorder.add(now, kept)
        if target.recorder.needs_cut:  # a flood does not wait for a tick
            cut_when_due(target, server, now)
    if isinstance(kept, seen.CompanionPrinted) and any(kept.lines):
        yield from _announce_companion(target, server, kept.log)
    if server.version and server.version != target.history.version:
        target.history = replace(target.history, version=server.version)
    if server.shared_ray not in (None, target.history.shared_ray):
        target.history = replace(target.history, shared_ray=bool(server.shared_ray))
    if server.phase and server.phase != phase:
        yield Announce("phase", f"start-up is at {server.phase}", details={"phase": server.phase})
    for probe, status in server.probes.items():
        worked = probes[probe].working if probe in probes else True
        if status.working != worked:
            problem = f"unavailable: {status.problem}" if status.problem else "working again"
            needed = status.problem and probe is not Probe.GPUS
            yield Announce("probe", problem, "warning" if needed else "info", {"probe": probe})


def note_log(target: Target, problem: str | None) -> Actions:
    if problem or target.log_probe:
        reason = f"unavailable: {problem}" if problem else "working again"
        yield Announce("probe", reason, "warning" if problem else "info", {"probe": Probe.LOG})
    target.log_probe = ProbeStatus(not problem, problem)


def _note_canary(
    target: Target, server: ServerState, canary: seen.CanaryReturned, now: float
) -> None:
    target.counters.canaries[canary.reply] += 1
    if canary.canary and canary.canary != target.history.canary:
        target.history = replace(target.history, canary=canary.canary)
    engine = server.engines.get(canary.engine)
    sent_at = engine.canary_sent_at if engine else None
    if canary.reply is seen.Reply.ANSWERED and sent_at is not None:
        target.counters.canary.add(now - sent_at)


def _announce_companion(target: Target, server: ServerState, log: str) -> Actions:
    """At once, and once a launch: the server may well serve on without its companion."""
    errors = [error for error in errors_of(server.engines.values()) if error.quote.log == log]
    if (suspect := fatal_error(server, errors)) and (
        log,
        suspect.cause,
    ) not in target.companion_causes:
        target.companion_causes.add((log, suspect.cause))
        advice = target.policy.treatment(suspect.cause, suspect.signature).advice
        details = {"cause": suspect.cause, "log": log, "advice": [advice] if advice else []}
        yield Announce("companion", suspect.description, "warning", details)


def send_probes(
    target: Target, server: ServerState, engines: Sequence[Facts], now: float
) -> Actions:
    timing, schedule = target.policy.probes, target.schedule
    wanted: list[tuple[ProbeAction, float]] = [
        (
            SampleProcesses(() if target.launch.container else server.outside_workers()),
            timing.interval,
        ),
        (SampleGpus(), timing.gpu_interval),
    ]
    if server.has_http:
        wanted.append((Scrape(), timing.interval))
    if server.held:
        wanted.append((CheckHold(), timing.interval))
    if pids := _stacks_wanted(server, engines, schedule.sent_at.get(SampleStacks, 0), now):
        wanted.append((SampleStacks(pids), timing.interval))
    for action, interval in wanted:
        kind, sent_at = type(action), schedule.sent_at.get(type(action))
        # A little early, or the jitter of ticks would add a tick to every other interval.
        if kind not in schedule.in_flight and (sent_at is None or now - sent_at >= 0.95 * interval):
            schedule.in_flight.add(kind)
            schedule.sent_at[kind] = now
            yield action
    if server.up_at is not None and not server.held and not target.drain:
        yield from _send_canaries(server, target.history.canary, now)


def _stacks_wanted(
    server: ServerState, engines: Sequence[Facts], tried_at: float, now: float
) -> tuple[int, ...]:
    """Those of engines whose stall nothing else explains; and all, to try the probe.

    One failure must not stand for good: it may have met a wrapper's shell, or a torn stack.
    """
    works = Probe.STACKS in server.probes and server.probes[Probe.STACKS].working
    is_due = server.up_at is not None and (
        tried_at < server.up_at or now - tried_at >= _RETRY_STACKS
    )
    untried, after = is_due and not works, server.policy.probes.stacks_after
    stalled = [
        f.engine for f in engines if untried or f.seconds.get("unexplained_for", -1) >= after
    ]
    return tuple({member.pid: None for engine in stalled for member in server.processes_of(engine)})


def _send_canaries(server: ServerState, answered: str | None, now: float) -> Actions:
    timing = server.policy.probes
    for place, (index, engine) in enumerate(sorted(server.engines.items())):
        returned_at = engine.canary_returned_at
        # Where something looks wrong, let the server show at once that it works all the same.
        alarmed = server.stopped_since or any(error.alarming for error in engine.errors)
        wait = min(timing.canary_after, timing.interval / 2) if alarmed else timing.canary_after
        advanced_at = 0 if engine.failing else engine.advanced_at
        is_due = returned_at is None or now - max(advanced_at, returned_at) >= wait
        if engine.canary_sent_at is None and is_due:
            engine.canary_sent(now)
            # Where only the canary can show that the server works, it keeps its place in the queue.
            blind = not engine.metrics_fresh or engine.stall.cache_fell is not None
            timeout = timing.canary_timeout_without_metrics if blind else timing.canary_timeout
            yield SendCanary(index, place if len(server.engines) > 1 else None, timeout, answered)
