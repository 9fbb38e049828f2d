"""When each probe is sent to a running server, and what is done with its result."""

import math
from collections.abc import Sequence
from dataclasses import replace

from vllm_supervisor.control.canaries import send_canaries
from vllm_supervisor.control.phases import Draining, Instance, Running
from vllm_supervisor.control.target import Actions, Target
from vllm_supervisor.detect.engine import COUNTER_LAG, EngineState
from vllm_supervisor.detect.errors import errors_of
from vllm_supervisor.detect.first_error import fatal_error
from vllm_supervisor.detect.rules import Facts
from vllm_supervisor.detect.state import ServerState
from vllm_supervisor.detect.update import observe
from vllm_supervisor.model import actions as do
from vllm_supervisor.model import observations as seen
from vllm_supervisor.model.incident import Checkpoint
from vllm_supervisor.model.observations import Reply
from vllm_supervisor.model.states import Probe, State
from vllm_supervisor.model.status import ProbeStatus

_EARLY = 0.95  # or the jitter of ticks would add a tick to every other interval
_RETRY_STACKS = 60  # seconds
_LOST_AFTER = 6  # times probes.timeout; a probe's limits, its wait for a turn included, are less
_OPTIONAL_PROBES = {Probe.GPUS, Probe.ANSWERS}  # many servers lack them, so that is no warning
_ANSWERS: dict[type, type] = {
    seen.ProcessesSampled: do.SampleProcesses,
    seen.StacksSampled: do.SampleStacks,
    seen.GpusSampled: do.SampleGpus,
    seen.Scraped: do.Scrape,
    seen.ScrapeSkipped: do.Scrape,
    seen.PauseChecked: do.CheckPaused,
}


def receive(target: Target, instance: Instance, finding: seen.Finding, now: float) -> Actions:
    """Take in a probe's result or the server's output, record it, and announce what is new."""
    server = instance.server
    if asked_by := _ANSWERS.get(type(finding)):
        instance.probes_due_by.pop(asked_by, None)
    if isinstance(finding, seen.CanaryReturned):
        instance.probes_due_by.pop(finding.engine, None)
        _note_canary(target, server, finding, now)
    if isinstance(finding, seen.EarlierOutput) and finding.has_gap:
        finding = replace(finding, came_up=instance.was_serving or target.observing)
    probes, phase, warnings = dict(server.probes), server.startup_step, server.shm_warning_count
    requests, tokens = server.traffic.requests.total, server.traffic.tokens.total
    kept = observe(server, now, finding)
    target.counters.client_requests += server.traffic.requests.total - requests
    target.counters.client_tokens += server.traffic.tokens.total - tokens
    # The next start loads the weights on disk, so answers from after an update are not stored.
    is_as_loaded = server.known.weights_changed_at is None
    if is_as_loaded and server.known.baseline is not target.history.baseline:
        target.history = replace(target.history, baseline=server.known.baseline)
    if isinstance(finding, seen.Printed):
        target.counters.shm_warnings += server.shm_warning_count - warnings
    if instance.recorder:
        instance.recorder.add(now, kept)
        if instance.recorder.needs_cut:  # a flood does not wait for a tick
            cut_recording(target, instance, now)
    if isinstance(kept, seen.CompanionPrinted) and any(kept.lines):
        yield from _announce_companion(target, instance, kept.log)
    if server.version and server.version != target.history.version:
        target.history = replace(target.history, version=server.version)
    if server.shared_ray not in (None, target.history.shared_ray):
        target.history = replace(target.history, shared_ray=bool(server.shared_ray))
    if (step := server.startup_step) and step != phase:
        yield do.Announce("phase", f"start-up is at {step}", details={"phase": step})
    for probe, status in server.probes.items():
        worked = probes[probe].working if probe in probes else True
        if status.working != worked:
            yield _probe_changed(probe, status.problem)


def note_log(target: Target, problem: str | None) -> Actions:
    if problem or target.log_probe:
        yield _probe_changed(Probe.LOG, problem)
    target.log_probe = ProbeStatus(not problem, problem)


def _probe_changed(probe: Probe, problem: str | None) -> do.Announce:
    reason = f"unavailable: {problem}" if problem else "working again"
    is_needed = problem and probe not in _OPTIONAL_PROBES
    return do.Announce("probe", reason, "warning" if is_needed else "info", {"probe": probe})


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


def _announce_companion(target: Target, instance: Instance, log: str) -> Actions:
    """At once, and once a launch: the server may well serve on without its companion."""
    server = instance.server
    errors = [error for error in errors_of(server.engines.values()) if error.quote.log == log]
    suspect = fatal_error(server, errors)
    if suspect and (log, suspect.cause) not in instance.companion_causes:
        instance.companion_causes.add((log, suspect.cause))
        advice = target.policy.treatment(suspect.cause, suspect.signature).advice
        details = {"cause": suspect.cause, "log": log, "advice": [advice] if advice else []}
        yield do.Announce("companion", suspect.description, "warning", details)


def send_probes(
    target: Target, instance: Instance, engines: Sequence[Facts], now: float
) -> Actions:
    """Send each probe that is due, unless the last of its kind may still be answered."""
    timing, server = target.policy.probes, instance.server
    ray_workers = () if target.launch.container else server.outside_workers()
    wanted: list[do.ProbeAction] = [do.SampleProcesses(ray_workers), do.SampleGpus()]
    if server.has_http:
        may_skip = _is_known_to_idle(instance, now) and not isinstance(target.phase, Draining)
        wanted.append(do.Scrape(is_optional=may_skip))
    if server.paused:
        wanted.append(do.CheckPaused())
    stacks_tried_at = instance.probes_sent_at.get(do.SampleStacks, 0)
    if pids := _stacks_wanted(server, engines, stacks_tried_at, now):
        wanted.append(do.SampleStacks(pids))
    intervals: dict[type, float] = {do.SampleGpus: timing.gpu_interval}
    if target.observing and isinstance(target.phase, Running) and target.phase.verdict:
        intervals[do.SampleStacks] = _RETRY_STACKS  # they decide nothing more, and cost the most
    for action in wanted:
        kind, sent_at = type(action), instance.probes_sent_at.get(type(action))
        interval = intervals.get(kind, timing.interval)
        is_due = sent_at is None or now - sent_at >= _EARLY * interval
        if is_due and now >= instance.probes_due_by.get(kind, now):
            instance.probes_due_by[kind] = now + _LOST_AFTER * timing.timeout
            instance.probes_sent_at[kind] = now
            yield action
    takes_requests = server.up_at is not None and not server.paused
    if takes_requests and target.sends_canaries and not isinstance(target.phase, Draining):
        yield from send_canaries(instance, target.history.canary, now)


def _is_known_to_idle(instance: Instance, now: float) -> bool:
    """Whether the last round's scrape showed no work, and nothing has happened since."""
    server = instance.server

    def idles(engine: EngineState) -> bool:
        is_counted = max(engine.advanced_at, engine.canary_returned_at or 0) + COUNTER_LAG
        is_asked = engine.asked_at is not None or engine.canary_sent_at is not None
        has_work = engine.requests != 0 or is_asked
        return is_counted < server.scraped_at and not has_work and not engine.errors

    is_recent = now - server.scraped_at < 1.5 * server.policy.probes.interval
    is_well = instance.health[0] is State.SERVING and not server.stopped_since and not server.gone
    return is_recent and is_well and all(map(idles, server.engines.values()))


def next_probe_at(instance: Instance, now: float) -> float:
    """Return when a server without symptoms next needs a look. Skipping ticks halves its cost."""
    server, timing = instance.server, instance.server.policy.probes
    engines = server.engines.values()
    if any(e.canary_sent_at is not None or e.answers.is_undecided for e in engines):
        return now
    quiet = (max(e.advanced_at, e.canary_returned_at or 0) + timing.canary_after for e in engines)
    sample_at = instance.probes_sent_at[do.SampleProcesses] + _EARLY * timing.interval
    return min([sample_at, *(at for at in quiet if at > now)])


def _stacks_wanted(
    server: ServerState, engines: Sequence[Facts], tried_at: float, now: float
) -> tuple[int, ...]:
    """The processes whose stacks to read: those of engines whose stall nothing else explains.

    Until the probe has worked it is also tried on all, now and then. One failure proves nothing,
    as it may have met a wrapper's shell or a torn stack.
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


def cut_recording(target: Target, instance: Instance, now: float) -> None:
    """Begin a new segment, if possible at a calm moment: older ones can then be dropped."""
    recorder, server = instance.recorder, instance.server
    if not recorder or not (recorder.needs_cut or recorder.wants_cut(now)):
        return
    at_rest = target.published.state in (State.SERVING, State.HELD)
    calm = at_rest and all(_is_calm(server, engine, now) for engine in server.engines.values())
    if calm or recorder.needs_cut:
        history = replace(target.history, baseline=server.known.baseline)
        rates = {index: e.step_times.token_seconds for index, e in server.engines.items()}
        known = {index: seconds for index, seconds in rates.items() if math.isfinite(seconds)}
        updates, lines = server.traffic.weight_updates, server.line_count
        recorder.cut(now, Checkpoint(history, lines, server.paused, calm, updates, known))


def _is_calm(server: ServerState, engine: EngineState, now: float) -> bool:
    quiet = now - engine.advanced_at <= server.policy.probes.canary_after
    unasked = engine.asked_at is None and engine.canary_reply is Reply.UNAVAILABLE
    settled = (quiet or server.paused or unasked) and engine.canary_sent_at is None
    settled &= not (engine.failing or engine.answers.is_undecided or engine.pace.crawl)
    settled &= engine.stall.cache_fell is None
    return settled and not any(error.alarming for error in engine.errors)
