"""Apply the results of the probes to the `ServerState`."""

import math
from collections.abc import Sequence
from dataclasses import replace
from http import HTTPStatus

from vllm_supervisor.detect.engine import COUNTER_LAG, EngineState
from vllm_supervisor.detect.errors import note_companion_line
from vllm_supervisor.detect.output import read_earlier_output, read_lines
from vllm_supervisor.detect.pace import UNKNOWN_LOAD, prefilled
from vllm_supervisor.detect.processes import Clues, signs_of_work
from vllm_supervisor.detect.stacks import position_of, ranks_apart
from vllm_supervisor.detect.state import ServerState
from vllm_supervisor.model import observations as seen
from vllm_supervisor.model.launch import Launch, node_of
from vllm_supervisor.model.observations import (
    OVERLOADED,
    EngineMetrics,
    ProcessSample,
    Reach,
    Reply,
)
from vllm_supervisor.model.states import Probe, Role, Stage
from vllm_supervisor.model.status import ProbeStatus
from vllm_supervisor.vllm.command import Command
from vllm_supervisor.vllm.lines import Source, head_splitter
from vllm_supervisor.vllm.secrets import Redactor, without_secrets
from vllm_supervisor.vllm.settings import endpoint_of, topology_of

_STAND_IN_RESPONSE = '- "GET / HTTP/1.1" 200'


def observe(server: ServerState, at: float, finding: seen.Finding) -> seen.Finding:
    """Apply a finding. Return a copy that is safe to record, without secrets or clients' text."""
    match finding:
        case seen.Printed(lines, node):
            server.traffic.note_polls(lines)
            safe = read_lines(server, at, lines, node)
            return seen.Printed(_note_responses(server, at, lines, safe), node)
        case seen.FlagsFound(launch):
            command = Command(launch, server.policy.command_line)
            return seen.FlagsFound(_note_flags(server, at, command))
        case seen.EarlierOutput():
            return read_earlier_output(server, at, finding)
        case seen.CompanionPrinted(log, lines):
            kept = (line if note_companion_line(server, at, log, line) else "" for line in lines)
            return seen.CompanionPrinted(log, tuple(kept))
        case seen.ProcessesSampled(processes, problem, oom_kills, listening, unseen_nodes):
            if listening and server.listening_at is None:
                server.listening_at = at
            server.note_oom_kills(at, oom_kills)
            _note_probe(server, Probe.PROCESSES, problem)
            server.unseen_nodes = unseen_nodes
            if processes or not problem:
                unseen = (p for p in server.processes.values() if node_of(p.pid) in unseen_nodes)
                _note_processes(server, at, {p.pid: p for p in (*processes, *unseen)})
        case seen.StacksSampled():
            _note_stacks(server, at, finding)
        case seen.Scraped():
            _note_scrape(server, at, finding)
        case seen.CanaryReturned():
            _note_canary(server, at, finding)
        case seen.PauseChecked():
            _note_pause(server, at, finding)
        case seen.GpusSampled(_, problem):
            _note_probe(server, Probe.GPUS, problem)
    return finding


def _note_responses(
    server: ServerState, at: float, lines: Sequence[str], kept: tuple[str, ...]
) -> tuple[str, ...]:
    """Count an access-log line as a response: the API server may only be too busy for our probes.

    Clients choose the text of the access log, so a fixed line replaces it in the recording.
    """
    if not server.frontend_silent:
        return kept
    split = head_splitter(server.logging_prefix)
    for place, raw in enumerate(lines):
        if "response" in server.policy.line_kinds(split(raw)[1]):
            server.responded_at = at
            return (*kept[:place], _STAND_IN_RESPONSE, *kept[place + 1 :])
    return kept


def _note_flags(server: ServerState, at: float, command: Command) -> Launch:
    """Adopt the flags that were found behind a script. Return the launch without its secrets."""
    server.script = server.script or server.command
    server.use_flags(command)
    server.topology = topology_of(command)
    server.redact = Redactor(command, server.policy, server.script)
    if server.up_at is None:
        server.has_http = server.has_url or endpoint_of(command) is not None
        server.engines = {
            i: server.engines.get(i) or EngineState(i, at) for i in server.topology.engines
        }
    server.identify_processes()
    return without_secrets(command, policy=server.policy)


def _note_probe(server: ServerState, probe: Probe, problem: str | None) -> None:
    if probe not in server.probes or server.probes[probe].problem != problem:
        server.probes[probe] = ProbeStatus(not problem, server.clean(problem) if problem else None)


def _note_processes(server: ServerState, at: float, after: dict[int, ProcessSample]) -> None:
    before, sampled_at = server.processes, server.processes_at
    first_engine = min(server.engines)
    for member in server.live_members():
        may_be_removed = server.topology.is_elastic and member.engine not in (None, first_engine)
        if member.pid not in after and member.essential and not may_be_removed:
            server.gone[member] = at
    server.processes, server.processes_at = after, at
    server.top = server.top or next(iter(after), None)  # if the server was found by its address
    if _tree_shape(before) != _tree_shape(after):
        _read_titles(server, before)
        server.identify_processes()
        known = server.host_pids | {pid: p.host_pid for pid, p in after.items() if p.host_pid}
        server.host_pids = {
            pid: host for pid, host in known.items() if Source(pid) in server.members
        }
    _note_earlier_deaths(server, at)
    server.stopped_since = {
        pid: server.stopped_since.get(pid, at) for pid, process in after.items() if process.stopped
    }
    if sampled_at is not None and at > sampled_at:
        signs = signs_of_work(
            before,
            after,
            at - sampled_at,
            server.members,
            server.peak_memory,
            server.policy,
            starting=server.up_at is None,
        )
        for member, explanation in signs:
            if member.rank is not None:
                server.rank_work[member.rank] = at, explanation
            for engine in server.engines_explained_by(member):
                engine.explain(at, explanation)
    server.peak_memory = {
        pid: max(process.resident_bytes, server.peak_memory.get(pid, 0))
        for pid, process in after.items()
    }


def _note_earlier_deaths(server: ServerState, at: float) -> None:
    """Notice that the server in the log died before we attached, leaving only its wrapper."""
    if server.unreachable and server.processes and not server.gone:
        essential = [member for member in server.members.values() if member.essential]
        if not any(map(server.is_live, essential)):
            server.gone = {member: at for member in essential if member.source.host is None}


def _tree_shape(processes: dict[int, ProcessSample]) -> set[tuple[int, int, str]]:
    return {(process.pid, process.parent, process.command) for process in processes.values()}


def _read_titles(server: ServerState, before: dict[int, ProcessSample]) -> None:
    for pid in before.keys() - server.processes.keys():
        server.stack_read_at.pop(pid, None)
        member = server.members.get(Source(pid))
        if member and member.role is Role.HELPER:
            server.clues.pop(member.source, None)
    for pid, process in server.processes.items():
        _, titled, title = process.command.partition(" ")[0].partition("::")
        if titled:
            clues = server.clues.get(Source(pid), Clues())
            server.learn(Source(pid), clues.with_name(title, server.policy.processes))


def _note_stacks(server: ServerState, at: float, sample: seen.StacksSampled) -> None:
    # The top process may be a shell, and an API server is not needed to tell ranks apart.
    problems = [
        problem
        for pid, problem in sample.problems.items()
        if pid in server.processes
        and (not sample.stacks or server.members[Source(pid)].role is not Role.FRONTEND)
    ]
    if problems or sample.stacks:
        _note_probe(server, Probe.STACKS, problems[0] if problems else None)
    server.stack_read_at |= dict.fromkeys(sample.stacks, at)
    positions = {
        pid: position_of(threads, server.policy.frames)
        for pid, threads in sample.stacks.items()
        if pid not in server.stopped_since  # frozen in a compiler frame is not compiling
    }
    by_engine = {
        index: {m: positions[m.pid] for m in server.processes_of(engine) if m.pid in positions}
        for index, engine in server.engines.items()
        if server.pending_since(engine) is not None
    }
    stalled = {member: p for each in by_engine.values() for member, p in each.items()}
    several = max(server.topology.data, len(server.engines)) > 1
    for index in filter(by_engine.get, by_engine):
        engine = server.engines[index]
        uncounted = server.stage is Stage.SERVING and not engine.metrics_fresh
        engine.note_positions(at, by_engine[index], uncounted=uncounted)
        own = {member: p for member, p in by_engine[index].items() if member.engine == index}
        apart = ranks_apart(own, stalled, data_parallel=several, starting=server.up_at is None)
        engine.note_ranks_apart(at, apart, sum(member.is_rank for member in own))


def _note_scrape(server: ServerState, at: float, scrape: seen.Scraped) -> None:
    _note_traffic(server, at, scrape)
    server.reach, server.scraped_at = scrape.reach, at
    if scrape.reach is Reach.ANSWERED:
        server.responded_at = at
        if server.up_at is None:
            _come_up(server, at)
    if server.up_at is not None or server.unreachable:
        _note_probe(server, Probe.METRICS, scrape.problem)
    if scrape.version and scrape.version != server.version:
        server.version = server.clean(scrape.version[:64])
    was_asleep = _asleep(server)
    for index in scrape.engines.keys() - server.engines.keys():
        if index < server.engine_limit:
            server.engines[index] = EngineState(index, at)
    for index, engine in server.engines.items():
        before, after = engine.metrics, scrape.engines.get(index)
        if scrape.reach is Reach.REFUSED or (before and after and after.tokens < before.tokens):
            server.broke_off_at = at
        if after:
            _note_pace(server, engine, at, after)
        elif at - engine.metrics_at > server.policy.speed.crawl_step:
            engine.pace.excuse(at)  # only the metrics could show that a crawl has ended
        engine.note_metrics(at, after)
    if _asleep(server) != was_asleep:
        server.set_paused(at, not was_asleep)


def _note_traffic(server: ServerState, at: float, scrape: seen.Scraped) -> None:
    traffic, engines = server.traffic, server.engines.values()
    traffic.note_connections(at, scrape.connections)
    for engine in engines:
        if engine.metrics and (after := scrape.engines.get(engine.index)):
            traffic.note_growth(engine.metrics, after)
    sent = [engine.canary_sent_at for engine in engines if engine.canary_sent_at is not None]
    counted_at = max(engine.canary_returned_at or 0 for engine in engines) + COUNTER_LAG
    # A canary that has been out for long is in a queue of clients, or in a hang.
    if not sent or at - max(sent) > server.policy.probes.canary_timeout / 2:
        usage = sum(metrics.cache_usage for metrics in scrape.engines.values())
        traffic.settle(at, usage, is_final=not sent and at >= counted_at)
    has_ours = bool(sent) or server.scraped_at < counted_at - COUNTER_LAG
    traffic.note_replies(at, scrape.replies, has_ours=has_ours)
    if scrape.replies and scrape.replies.weight_updates != traffic.weight_updates:
        traffic.weight_updates = scrape.replies.weight_updates
        server.known.baseline = None
        server.expect_new_weights(at)


def _note_pace(server: ServerState, engine: EngineState, at: float, after: EngineMetrics) -> None:
    """Call it before the engine takes in these metrics."""
    pace, rule = engine.pace, server.policy.speed
    # Expert-parallel engines step together, so each takes as long as the one with the most load.
    peers = [each.pace.latest for each in server.engines.values() if each.pace.latest]
    peers += [UNKNOWN_LOAD] * server.topology.has_outside_peers
    pace.note_metrics(at, after, peers, rule)
    before, waits = engine.metrics or after, (engine.asked_at, engine.busy_since)
    pace.weigh_explanations(at, rule, has_stepped=after != before)
    if tokens := max(after.tokens - before.tokens, 0) + prefilled(before, after):
        since = min((each for each in waits if each is not None), default=at)
        # A long prefill has slow steps too, but each of them gets through many tokens.
        is_prefill = tokens > rule.crawl_prefill + 2 * after.requests
        least_wait = math.inf if is_prefill else max(rule.crawl_step, server.least_patience)
        unseen = at - engine.metrics_at  # the step may have come just after the last scrape
        pace.note_step(at, since, tokens, rule, least_wait + unseen)
    # Once the requests are gone, only the next canary can show that a crawl goes on.
    has_canary = engine.canary_reply in (Reply.ANSWERED, Reply.UNANSWERED)
    if pace.crawl and not after.requests:
        was_one_stall = pace.crawl.steps == 1 and engine.asked_at is None
        if was_one_stall or not has_canary:
            pace.crawl = None


def _note_pause(server: ServerState, at: float, check: seen.PauseChecked) -> None:
    """Apply a check for sleep or pause. Silence ends the state, so that it cannot hide a hang."""
    if server.awaited:  # only the log shows such a wait, and vLLM's routes do not
        server.set_paused(at, at - server.awaited[1] < server.policy.probes.longest_wait)
        return
    if not check.silent:
        server.pause_confirmed_at = at
    if check.held is not None:
        server.set_paused(at, check.held)
    elif at - server.pause_confirmed_at >= server.policy.probes.hold_silence:
        server.set_paused(at, False)


def _asleep(server: ServerState) -> bool:
    return any(engine.metrics and engine.metrics.asleep for engine in server.engines.values())


def _come_up(server: ServerState, at: float) -> None:
    server.begin_step(at, None)
    server.up_at = at
    server.gone.clear()
    server.line_shapes.clear()
    for engine in server.engines.values():
        engine.cleared[Stage.STARTING] = engine.stall.longest_unexplained
        if not server.was_up:
            engine.errors = []
        engine.restart_clocks(at)


def _note_canary(server: ServerState, at: float, canary: seen.CanaryReturned) -> None:
    if canary.status == HTTPStatus.BAD_REQUEST:  # vLLM's answer for an engine that it has removed
        server.rescale(min(canary.engine, server.engine_limit))
    if not (engine := server.engines.get(canary.engine)):
        return
    server.traffic.claim(canary)
    canary = _in_context(server, engine, at, canary)
    is_current = (engine.canary_sent_at or at) >= (server.known.weights_changed_at or 0)
    if canary.reply is Reply.ANSWERED and is_current:
        problem = server.known.note(engine.answers, canary, server.policy, at)
        if problem or canary.answers:
            _note_probe(server, Probe.ANSWERS, problem)
    elif canary.reply is Reply.UNAVAILABLE and canary.status not in OVERLOADED:
        engine.answers.wrong = None  # no check could confirm it or clear it
    # Pooling models and old versions ignore which engine a request asks for. So with several
    # engines, only the metrics prove which one answered.
    sure = len(server.engines) == 1 or not engine.metrics_fresh
    engine.canary_returned(at, canary, surely_this_engine=sure)
    if canary.answers and not engine.answers.is_undecided:
        engine.step_times.retime(server.longest_step(engine))
        engine.answers.wants_all |= engine.step_times.is_retiming
    if canary.reply is Reply.HELD:
        server.set_paused(at, True)
    elif canary.reply is not Reply.UNANSWERED:
        server.responded_at = at
        _note_probe(server, Probe.CANARY, None if canary.reply is Reply.ANSWERED else canary.detail)


def _in_context(
    server: ServerState, engine: EngineState, at: float, canary: seen.CanaryReturned
) -> seen.CanaryReturned:
    """Decide by the rest of the evidence whether an error is the server's fault or the canary's."""
    traffic, share, status = server.traffic, server.policy.answers.failing_share, canary.status or 0
    if canary.has_worked and _is_hidden_failure(server, engine, at, canary):
        return replace(canary, reply=Reply.FAILED)
    is_server_error = status >= HTTPStatus.INTERNAL_SERVER_ERROR and status not in OVERLOADED
    # Once the server is unready its clients leave, so their errors need not go on. But if it has
    # served one since it first failed a canary that has never worked, that is known not to fit.
    traffic.has_failed_a_canary |= is_server_error
    has_company = (traffic.mostly_fails(share) or engine.failing) and not traffic.has_succeeded
    is_unfit = status == HTTPStatus.NOT_IMPLEMENTED
    if canary.reply is Reply.UNAVAILABLE and is_server_error and has_company and not is_unfit:
        detail = f"it answers {status}, to nearly all clients too"
        return replace(canary, reply=Reply.FAILED, detail=detail)
    # While another engine takes the canary, the clients' successes may all be that engine's.
    others = (e for e in server.engines.values() if e is not engine)
    is_ours_alone = traffic.is_served(at, share) and all(e.failing or e.refused for e in others)
    if canary.reply is Reply.FAILED and status >= HTTPStatus.BAD_REQUEST and is_ours_alone:
        detail = f"{canary.detail}, though clients were served in the last minute"
        return replace(canary, reply=Reply.UNAVAILABLE, detail=detail)
    return canary


def _is_hidden_failure(
    server: ServerState, engine: EngineState, at: float, canary: seen.CanaryReturned
) -> bool:
    """Detect a full queue on an idle engine, or a responsive server that hangs up at once."""
    if canary.status == HTTPStatus.SERVICE_UNAVAILABLE:
        is_idle = all(each.requests == 0 for each in server.engines.values())
        return is_idle and (engine.worked_at or 0) <= (engine.canary_returned_at or at)
    at_once = at - (engine.canary_sent_at or 0) < server.policy.probes.interval
    is_cut = canary.reply is Reply.UNANSWERED and canary.status is None
    return is_cut and at_once and not server.frontend_silent
