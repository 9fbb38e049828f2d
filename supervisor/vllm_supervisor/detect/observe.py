"""Take each finding of the probes into the view."""

from collections.abc import Sequence
from dataclasses import replace
from http import HTTPStatus

from vllm_supervisor.detect.engine import Engine
from vllm_supervisor.detect.errors import note_companion_line
from vllm_supervisor.detect.intake import read_lines
from vllm_supervisor.detect.output import recall
from vllm_supervisor.detect.positions import position_of
from vllm_supervisor.detect.roster import Clues
from vllm_supervisor.detect.view import View
from vllm_supervisor.detect.work import signs_of_work
from vllm_supervisor.model.launch import Launch
from vllm_supervisor.model.nodes import node_of
from vllm_supervisor.model.observations import (
    CanaryReturned,
    CompanionPrinted,
    Finding,
    FlagsFound,
    GpusSampled,
    HoldChecked,
    Printed,
    ProcessesSampled,
    ProcessSample,
    Reach,
    Recalled,
    Reply,
    Scraped,
    StacksSampled,
)
from vllm_supervisor.model.states import Probe, Role, Stage
from vllm_supervisor.model.status import ProbeStatus
from vllm_supervisor.vllm.command import Command
from vllm_supervisor.vllm.lines import Source, head_splitter
from vllm_supervisor.vllm.secrets import Redactor
from vllm_supervisor.vllm.settings import endpoint_of, topology_of
from vllm_supervisor.vllm.showing import without_secrets

_A_RESPONSE = '- "GET / HTTP/1.1" 200'


def observe(view: View, at: float, finding: Finding) -> Finding:
    """Returns the finding as it may be kept: lines that may hold a client's text are empty."""
    match finding:
        case Printed(lines, node):
            return Printed(
                _note_responses(view, at, lines, read_lines(view, at, lines, node)), node
            )
        case FlagsFound(launch):
            return FlagsFound(_note_flags(view, at, Command(launch, view.policy.command_line)))
        case Recalled():
            return recall(view, at, finding)
        case CompanionPrinted(log, lines):
            kept = (line if note_companion_line(view, at, log, line) else "" for line in lines)
            return CompanionPrinted(log, tuple(kept))
        case ProcessesSampled(processes, problem, oom_kills, listening, unseen_nodes):
            if listening and view.listening_at is None:
                view.listening_at = at
            view.note_oom_kills(at, oom_kills)
            _note_probe(view, Probe.PROCESSES, problem)
            view.unseen_nodes = unseen_nodes
            if processes or not problem:
                as_last_seen = (
                    p for p in view.processes.values() if node_of(p.pid) in unseen_nodes
                )
                _note_processes(view, at, {p.pid: p for p in (*processes, *as_last_seen)})
        case StacksSampled():
            _note_stacks(view, at, finding)
        case Scraped():
            _note_scrape(view, at, finding)
        case CanaryReturned():
            _note_canary(view, at, finding)
        case HoldChecked():
            _note_hold(view, at, finding)
        case GpusSampled(_, problem):
            _note_probe(view, Probe.GPUS, problem)
    return finding


def _note_responses(
    view: View, at: float, lines: Sequence[str], kept: tuple[str, ...]
) -> tuple[str, ...]:
    """An API server that is too busy for us but answers clients has not stalled.

    Clients choose the text of the access log, so a line of ours stands in for it in a recording.
    """
    if not view.frontend_silent:
        return kept
    split = head_splitter(view.logging_prefix)
    for place, raw in enumerate(lines):
        if "response" in view.policy.line_kinds(split(raw)[1]):
            view.responded_at = at
            return (*kept[:place], _A_RESPONSE, *kept[place + 1 :])
    return kept


def _note_flags(view: View, at: float, command: Command) -> Launch:
    """Returns the launch as it may be kept."""
    view.script = view.script or view.command
    view.use_flags(command)
    view.topology = topology_of(command)
    view.redact = Redactor(command, view.policy, view.script)
    if view.up_at is None:
        view.has_http = view.has_url or endpoint_of(command) is not None
        view.engines = {i: view.engines.get(i) or Engine(i, at) for i in view.topology.engines}
    view.refresh_roster()
    return without_secrets(command, policy=view.policy)


def _note_probe(view: View, probe: Probe, problem: str | None) -> None:
    if probe not in view.probes or view.probes[probe].problem != problem:
        view.probes[probe] = ProbeStatus(not problem, view.clean(problem) if problem else None)


def _note_processes(view: View, at: float, after: dict[int, ProcessSample]) -> None:
    before, sampled_at = view.processes, view.processes_at
    for member in view.live_members():
        may_be_removed = view.topology.is_elastic and member.engine not in (None, min(view.engines))
        if member.pid not in after and member.essential and not may_be_removed:
            view.gone[member] = at
    view.processes, view.processes_at = after, at
    view.top = view.top or next(iter(after), None)  # of a server that was found by its address
    if _outline(before) != _outline(after):
        _read_titles(view, before)
        view.refresh_roster()
        known = view.host_pids | {pid: p.host_pid for pid, p in after.items() if p.host_pid}
        view.host_pids = {pid: host for pid, host in known.items() if Source(pid) in view.members}
    _note_earlier_deaths(view, at)
    view.stopped_since = {
        pid: view.stopped_since.get(pid, at) for pid, process in after.items() if process.stopped
    }
    if sampled_at is not None and at > sampled_at:
        signs = signs_of_work(
            before,
            after,
            at - sampled_at,
            view.members,
            view.peak_memory,
            view.policy,
            starting=view.up_at is None,
        )
        for member, explanation in signs:
            if member.rank is not None:
                view.rank_work[member.rank] = at, explanation
            for engine in view.engines_explained_by(member):
                engine.explain(at, explanation)
    view.peak_memory = {
        pid: max(process.resident_bytes, view.peak_memory.get(pid, 0))
        for pid, process in after.items()
    }


def _note_earlier_deaths(view: View, at: float) -> None:
    """The log shows a server that came up before we attached, and only its wrapper is left."""
    if view.unreachable and view.processes and not view.gone:
        essential = [member for member in view.members.values() if member.essential]
        if not any(map(view.is_live, essential)):
            view.gone = {member: at for member in essential if member.source.host is None}


def _outline(processes: dict[int, ProcessSample]) -> set[tuple[int, int, str]]:
    return {(process.pid, process.parent, process.command) for process in processes.values()}


def _read_titles(view: View, before: dict[int, ProcessSample]) -> None:
    for pid in before.keys() - view.processes.keys():
        view.stack_read_at.pop(pid, None)
        member = view.members.get(Source(pid))
        if member and member.role is Role.HELPER:
            view.clues.pop(member.source, None)
    for pid, process in view.processes.items():
        _, titled, title = process.command.partition(" ")[0].partition("::")
        if titled:
            clues = view.clues.get(Source(pid), Clues())
            view.learn(Source(pid), clues.with_name(title, view.policy.processes))


def _note_stacks(view: View, at: float, sample: StacksSampled) -> None:
    # The top process may be a shell, and an API server is not needed to tell ranks apart.
    problems = [
        problem
        for pid, problem in sample.problems.items()
        if pid in view.processes
        and (not sample.stacks or view.members[Source(pid)].role is not Role.FRONTEND)
    ]
    if problems or sample.stacks:
        _note_probe(view, Probe.STACKS, problems[0] if problems else None)
    view.stack_read_at |= dict.fromkeys(sample.stacks, at)
    positions = {
        pid: position_of(threads, view.policy.frames)
        for pid, threads in sample.stacks.items()
        if pid not in view.stopped_since  # frozen in a compiler frame is not compiling
    }
    for engine in view.engines.values():
        members = [m for m in view.processes_of(engine) if m.pid in positions]
        if members and view.owed_since(engine) is not None:
            uncounted = view.stage is Stage.SERVING and not engine.metrics_fresh
            own = {member: positions[member.pid] for member in members}
            several = max(view.topology.data, len(view.engines)) > 1
            engine.note_positions(at, own, uncounted=uncounted, data_parallel=several)


def _note_scrape(view: View, at: float, scrape: Scraped) -> None:
    view.reach, view.scraped_at = scrape.reach, at
    if scrape.reach is Reach.ANSWERED:
        view.responded_at = at
        if view.up_at is None:
            _come_up(view, at)
    if view.up_at is not None or view.unreachable:
        _note_probe(view, Probe.METRICS, scrape.problem)
    if scrape.version:
        view.version = view.clean(scrape.version[:64])
    was_asleep = _asleep(view)
    for index in scrape.engines.keys() - view.engines.keys():
        if index < view.engine_limit:
            view.engines[index] = Engine(index, at)
    for index, engine in view.engines.items():
        before, after = engine.metrics, scrape.engines.get(index)
        if scrape.reach is Reach.REFUSED or (before and after and after.tokens < before.tokens):
            view.broke_off_at = at
        engine.note_metrics(at, after)
    if _asleep(view) != was_asleep:
        view.set_held(at, not was_asleep)


def _note_hold(view: View, at: float, check: HoldChecked) -> None:
    """A server that hangs during a hold, or on waking, must not hide behind it."""
    if view.awaited:  # vLLM's routes know nothing of such a wait
        view.set_held(at, at - view.awaited[1] < view.policy.probes.longest_wait)
        return
    if not check.silent:
        view.hold_confirmed_at = at
    if check.held is not None:
        view.set_held(at, check.held)
    elif at - view.hold_confirmed_at >= view.policy.probes.hold_silence:
        view.set_held(at, False)


def _asleep(view: View) -> bool:
    return any(engine.metrics and engine.metrics.asleep for engine in view.engines.values())


def _come_up(view: View, at: float) -> None:
    view.up_at, view.phase = at, None
    view.gone.clear()
    view.line_shapes.clear()
    for engine in view.engines.values():
        engine.cleared[Stage.STARTING] = engine.stall.longest_unexplained
        engine.errors.clear()
        engine.restart_clocks(at)


def _note_canary(view: View, at: float, canary: CanaryReturned) -> None:
    if canary.status == HTTPStatus.BAD_REQUEST:  # so vLLM answers for an engine that it has removed
        view.rescale(min(canary.engine, view.engine_limit))
    if not (engine := view.engines.get(canary.engine)):
        return
    if canary.has_worked and _is_failure_after_all(view, engine, at, canary):
        canary = replace(canary, reply=Reply.FAILED)
    # Pooling models and old versions ignore the pin, so among several only metrics are sure.
    sure = len(view.engines) == 1 or not engine.metrics_fresh
    engine.canary_returned(at, canary, surely_this_engine=sure)
    if canary.reply is Reply.HELD:
        view.set_held(at, True)
    elif canary.reply is not Reply.UNANSWERED:
        view.responded_at = at
        _note_probe(view, Probe.CANARY, None if canary.reply is Reply.ANSWERED else canary.detail)


def _is_failure_after_all(view: View, engine: Engine, at: float, canary: CanaryReturned) -> bool:
    """A full queue on an idle engine, or a connection that a responsive server cuts at once."""
    if canary.status == HTTPStatus.SERVICE_UNAVAILABLE:
        is_idle = all(each.requests == 0 for each in view.engines.values())
        return is_idle and (engine.worked_at or 0) <= (engine.canary_returned_at or at)
    at_once = at - (engine.canary_sent_at or 0) < view.policy.probes.interval
    is_cut = canary.reply is Reply.UNANSWERED and canary.status is None
    return is_cut and at_once and not view.frontend_silent
