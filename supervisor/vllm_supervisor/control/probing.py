"""When to look at a running server, and taking in what was seen."""

from collections.abc import Sequence
from dataclasses import replace

from vllm_supervisor.control.cutting import cut_when_due
from vllm_supervisor.control.target import Actions, Target
from vllm_supervisor.detect.errors import errors_of
from vllm_supervisor.detect.facts import Facts
from vllm_supervisor.detect.leads import fatal_error
from vllm_supervisor.detect.observe import observe
from vllm_supervisor.detect.view import View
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


def receive(target: Target, view: View, finding: seen.Finding, now: float) -> Actions:
    if asked_by := _ANSWERS.get(type(finding)):
        target.schedule.in_flight.discard(asked_by)
    if isinstance(finding, seen.CanaryReturned):
        _note_canary(target, view, finding, now)
    probes, phase, warnings = dict(view.probes), view.phase, view.shm_warning_count
    kept = observe(view, now, finding)
    if isinstance(finding, seen.Printed):
        target.tally.shm_warnings += view.shm_warning_count - warnings
    if target.recorder:
        target.recorder.add(now, kept)
        if target.recorder.needs_cut:  # a flood does not wait for a tick
            cut_when_due(target, view, now)
    if isinstance(kept, seen.CompanionPrinted) and any(kept.lines):
        yield from _announce_companion(target, view, kept.log)
    if view.version and view.version != target.history.version:
        target.history = replace(target.history, version=view.version)
    if view.shared_ray not in (None, target.history.shared_ray):
        target.history = replace(target.history, shared_ray=bool(view.shared_ray))
    if view.phase and view.phase != phase:
        yield Announce("phase", f"start-up is at {view.phase}", details={"phase": view.phase})
    for probe, status in view.probes.items():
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


def _note_canary(target: Target, view: View, canary: seen.CanaryReturned, now: float) -> None:
    target.tally.canaries[canary.reply] += 1
    if canary.canary and canary.canary != target.history.canary:
        target.history = replace(target.history, canary=canary.canary)
    engine = view.engines.get(canary.engine)
    sent_at = engine.canary_sent_at if engine else None
    if canary.reply is seen.Reply.ANSWERED and sent_at is not None:
        target.tally.canary.add(now - sent_at)


def _announce_companion(target: Target, view: View, log: str) -> Actions:
    """At once, and once a launch: the server may well serve on without its companion."""
    errors = [error for error in errors_of(view.engines.values()) if error.quote.log == log]
    if (lead := fatal_error(view, errors)) and (log, lead.cause) not in target.companion_causes:
        target.companion_causes.add((log, lead.cause))
        advice = target.policy.treatment(lead.cause, lead.signature).advice
        details = {"cause": lead.cause, "log": log, "advice": [advice] if advice else []}
        yield Announce("companion", lead.description, "warning", details)


def send_probes(target: Target, view: View, engines: Sequence[Facts], now: float) -> Actions:
    timing, schedule = target.policy.probes, target.schedule
    wanted: list[tuple[ProbeAction, float]] = [
        (
            SampleProcesses(() if target.launch.container else view.outside_workers()),
            timing.interval,
        ),
        (SampleGpus(), timing.gpu_interval),
    ]
    if view.has_http:
        wanted.append((Scrape(), timing.interval))
    if view.held:
        wanted.append((CheckHold(), timing.interval))
    if pids := _stacks_wanted(view, engines, schedule.sent_at.get(SampleStacks, 0), now):
        wanted.append((SampleStacks(pids), timing.interval))
    for action, interval in wanted:
        kind, sent_at = type(action), schedule.sent_at.get(type(action))
        # A little early, or the jitter of ticks would add a tick to every other interval.
        if kind not in schedule.in_flight and (sent_at is None or now - sent_at >= 0.95 * interval):
            schedule.in_flight.add(kind)
            schedule.sent_at[kind] = now
            yield action
    if view.up_at is not None and not view.held and not target.drain:
        yield from _send_canaries(view, target.history.canary, now)


def _stacks_wanted(
    view: View, engines: Sequence[Facts], tried_at: float, now: float
) -> tuple[int, ...]:
    """Those of engines whose stall nothing else explains; and all, to try the probe.

    One failure must not stand for good: it may have met a wrapper's shell, or a torn stack.
    """
    works = Probe.STACKS in view.probes and view.probes[Probe.STACKS].working
    is_due = view.up_at is not None and (tried_at < view.up_at or now - tried_at >= _RETRY_STACKS)
    untried, after = is_due and not works, view.policy.probes.stacks_after
    stalled = [
        f.engine for f in engines if untried or f.seconds.get("unexplained_for", -1) >= after
    ]
    return tuple({member.pid: None for engine in stalled for member in view.processes_of(engine)})


def _send_canaries(view: View, answered: str | None, now: float) -> Actions:
    timing = view.policy.probes
    for place, (index, engine) in enumerate(sorted(view.engines.items())):
        returned_at = engine.canary_returned_at
        # Where something looks wrong, let the server show at once that it works all the same.
        alarmed = view.stopped_since or any(error.alarming for error in engine.errors)
        wait = min(timing.canary_after, timing.interval / 2) if alarmed else timing.canary_after
        advanced_at = 0 if engine.failing else engine.advanced_at
        is_due = returned_at is None or now - max(advanced_at, returned_at) >= wait
        if engine.canary_sent_at is None and is_due:
            engine.canary_sent(now)
            # Where only the canary can show that the server works, it keeps its place in the queue.
            blind = not engine.metrics_fresh or engine.stall.cache_fell is not None
            timeout = timing.canary_timeout_without_metrics if blind else timing.canary_timeout
            yield SendCanary(index, place if len(view.engines) > 1 else None, timeout, answered)
