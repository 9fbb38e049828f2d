"""Decide whether a server is in doubt or hung.

`facts_of` works out the named facts for one engine, and `judge` matches the policy's rules on them.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from vllm_supervisor.detect.answers import Streak
from vllm_supervisor.detect.engine import REPEATS_NEEDED, EngineState, Stall, Trust
from vllm_supervisor.detect.processes import ServerProcess
from vllm_supervisor.detect.state import ServerState
from vllm_supervisor.model.diagnosis import Quote
from vllm_supervisor.model.observations import Reply
from vllm_supervisor.model.states import Probe, Role, Stage, duration
from vllm_supervisor.policy.schema import Guess, Hang, Rule
from vllm_supervisor.vllm.lines import Source

# No stall with one of these clears by itself, so patience does not apply.
_HARD_EVIDENCE = {"rank_gone_for", "engine_gone_for", "frontend_gone_for", "rank_raised_for"}
# A server can go on answering for days with these, so they do not date an outage.
NO_OUTAGE = {"slow_for", "request_stuck_for", "no_canary_for"}
_AFTERMATH = 10  # seconds for which a process that has failed may still look busy
_TOGETHER = 5  # seconds by which engines that stall together may seem to differ


@dataclass(frozen=True)
class Facts:
    """The inputs of the rules, for one engine at one moment."""

    engine: EngineState
    state: Stage
    phase: str | None
    seconds: Mapping[str, float]  # how long each fact has been true; false ones are absent
    shm_warnings: tuple[Quote, ...]
    has_stacks: bool
    has_metrics: bool
    has_processes: bool = True
    is_on_one_node: bool = True
    is_furthest_phase: bool = True  # NCCL also connects later, and its lines turn the phase back
    step_limit: float = 0  # the least `same_step_for` that the engine's pace allows
    may_wait_for: str | None = None  # something that we cannot see, such as another server
    details: Mapping[str, str] = field(default_factory=dict)  # what was seen, for some facts


@dataclass(frozen=True)
class Match:
    """A rule that matches an engine's facts."""

    name: str
    rule: Rule
    facts: Facts

    @property
    def cause(self) -> str:
        """The cause that the rule names. A fatal error or a failed rank may overrule it."""
        named = self.rule.cause if isinstance(self.rule, Hang | Guess) else None
        return named or self.name


@dataclass(frozen=True)
class Judgement:
    doubt: Match | None = None  # a hang is also a doubt
    hang: Match | None = None
    nearest: tuple[Match, float] | None = None  # the hang that a doubt is heading for, in seconds


def judge(
    doubts: Mapping[str, Rule],
    hangs: Mapping[str, Rule],
    engines: Sequence[Facts],
    patience: Mapping[Stage, float],
) -> Judgement:
    """Return the first doubt rule and the first hang rule that match any engine."""
    hang = first_match(hangs, engines, patience)
    # Patience delays a kill, not the doubt: clients should go elsewhere meanwhile.
    doubt = hang or first_match(doubts, engines, {})
    return Judgement(doubt, hang, nearest_hang(hangs, engines, patience) if doubt else None)


def nearest_hang(
    hangs: Mapping[str, Rule], engines: Sequence[Facts], patience: Mapping[Stage, float]
) -> tuple[Match, float] | None:
    """Return the hang rule that will match first if only time passes, and in how many seconds."""
    coming = (
        (Match(name, rule, facts), max(seconds, 0))
        for name, rule in hangs.items()
        for facts in engines
        if (seconds := seconds_until_match(rule, facts, patience.get(facts.state, 0))) is not None
    )
    return min(coming, key=lambda pair: pair[1], default=None)


def first_match(
    rules: Mapping[str, Rule], engines: Sequence[Facts], patience: Mapping[Stage, float]
) -> Match | None:
    found = (
        Match(name, rule, facts)
        for name, rule in rules.items()
        for facts in engines
        if matches(rule, facts, patience.get(facts.state, 0))
    )
    return next(found, None)


def matches(rule: Rule, facts: Facts, patience: float) -> bool:
    seconds = seconds_until_match(rule, facts, patience)
    return seconds is not None and seconds <= 0


def seconds_until_match(rule: Rule, facts: Facts, patience: float) -> float | None:
    """Return the seconds until a rule matches, or None if time alone will not make it match.

    `patience` is the least length of an unexplained stall that this target's earlier stalls allow.
    """
    when = rule.when
    if not when.limits.keys() <= facts.seconds.keys():
        return None
    if facts.state not in when.state or (when.phase and facts.phase not in when.phase):
        return None
    if when.phase and isinstance(rule, Hang) and rule.early and not facts.is_furthest_phase:
        return None
    if when.shm_warnings and len(facts.shm_warnings) < when.shm_warnings:
        return None
    least = max(
        0 if facts.has_stacks else rule.without.stacks,
        0 if facts.has_metrics else rule.without.metrics,
        0 if facts.has_processes else rule.without.processes,
        0 if facts.may_wait_for is None else rule.without.peers,
        0 if facts.is_on_one_node else rule.without.one_node,
    )
    limits = {name: max(limit, least) for name, limit in when.limits.items()}
    if when.shm_warnings and (least or patience):
        limits.setdefault("unexplained_for", least)
    if "unexplained_for" in limits and not limits.keys() & _HARD_EVIDENCE:
        limits["unexplained_for"] = max(limits["unexplained_for"], patience)
    if "same_step_for" in limits:
        limits["same_step_for"] = max(limits["same_step_for"], facts.step_limit, patience)
    if not limits.keys() <= facts.seconds.keys():
        return None
    return max((limit - facts.seconds[name] for name, limit in limits.items()), default=0)


def facts_of(server: ServerState, engine: EngineState, now: float) -> Facts:
    """Work out which facts are true of an engine, and for how long."""
    # A stall counts only as far as the counters have confirmed it.
    has_metrics = engine.metrics_fresh
    until = engine.metrics_at if has_metrics else now
    since = {} if server.paused else _true_since(server, engine)
    warnings = max(engine.stall.shm_warnings.values(), key=len, default=[])
    seconds = {
        name: until - max(at, engine.advanced_at) for name, at in since.items() if at is not None
    }
    streaks = {} if server.paused else _streaks(server, engine, until)
    seconds |= {name: streak.seconds for name, streak in streaks.items()}
    details = {name: streak.detail for name, streak in streaks.items()}
    if longest_step := _longest_step(server, engine) if "unexplained_for" in seconds else None:
        seconds["same_step_for"] = min(seconds["unexplained_for"], until - engine.stall.moved_at)
        details["same_step_for"] = f"its largest batch should take {duration(longest_step)} at most"
    return Facts(
        engine=engine,
        state=Stage.STARTING if server.up_at is None else engine.stage,
        phase=server.startup_step,
        seconds=seconds,
        shm_warnings=tuple(quote for at, quote in warnings if at < until or not has_metrics),
        has_stacks=_has_stacks(server, engine, now),
        has_metrics=has_metrics,
        has_processes=not seconds or _has_processes(server, engine),
        is_on_one_node=server.topology.all_local,
        is_furthest_phase=server.is_furthest_phase,
        step_limit=server.policy.steps.margin * (longest_step or 0),
        may_wait_for=_may_wait_for(server, engine),
        details=details,
    )


def stopped_members(
    server: ServerState, engine: EngineState, role: Role
) -> dict[ServerProcess, float]:
    """Return an engine's processes of this role that a signal has stopped, and since when."""
    stopped = {server.members[Source(pid)]: at for pid, at in server.stopped_since.items()}
    return _belonging_to(engine, role, stopped)


def gone_members(
    server: ServerState, engine: EngineState, role: Role
) -> dict[ServerProcess, float]:
    """Return an engine's processes of this role that ended since it last advanced, and when."""
    return _belonging_to(engine, role, server.lost_since(engine.advanced_at))


def _belonging_to(
    engine: EngineState, role: Role, members: Mapping[ServerProcess, float]
) -> dict[ServerProcess, float]:
    return {
        m: at for m, at in members.items() if m.role is role and m.engine in (engine.index, None)
    }


def _true_since(server: ServerState, engine: EngineState) -> dict[str, float | None]:
    def earliest(times: Iterable[float]) -> float | None:
        return min(times, default=None)

    pending, stall = server.pending_since(engine), engine.stall
    trusted = [error for error in engine.errors if error.trust is Trust.TRUSTED]
    worked_until = (stall.explained_at or 0) - _AFTERMATH  # earlier errors did not stop the work
    since = {
        "unanswered_for": pending,
        "unexplained_for": None
        if pending is None
        else max([pending, *_explained_at(server, engine)]),
        "error_for": earliest(e.at for e in trusted if e.signature and e.at >= worked_until),
        "rank_raised_for": earliest(error.at for error in trusted if error.raised),
        "frontend_silent_for": server.responded_at if server.frontend_silent else None,
    }
    if apart := stall.confirmed_apart:
        since["rank_apart_for" if apart.is_sure else "rank_behind_for"] = stall.apart_at[0]
    if stall.cache_fell and stall.cache_falls >= REPEATS_NEEDED and pending is not None:
        since["cache_refilling_for"] = stall.cache_fell[0]
    for name, role in (("rank", Role.WORKER), ("engine", Role.ENGINE), ("frontend", Role.FRONTEND)):
        if server.stopped_since:
            since[f"{name}_stopped_for"] = earliest(stopped_members(server, engine, role).values())
        if server.gone:
            since[f"{name}_gone_for"] = earliest(gone_members(server, engine, role).values())
    return since


def _streaks(server: ServerState, engine: EngineState, until: float) -> dict[str, Streak]:
    """Return the facts that can be true of an engine while it makes tokens."""
    is_excused = server.known.excuses_faults(until, server.policy)
    streaks = {
        "canary_failing_for": engine.failing,
        "wrong_output_for": None if is_excused else engine.answers.wrong,
        "slow_for": engine.pace.slow,
    }
    lost_check = engine.answers.refused if engine.answers.key else None
    if refused := engine.refused or lost_check:  # it is asked seldom, and stays refused in between
        streaks["no_canary_for"] = replace(refused, last_at=until)
    if crawl := engine.pace.crawl:
        detail = f"{crawl.tokens:.0f} tokens in all, after {engine.pace.best_rate:.0f} a second"
        began_at = crawl.counts_from(until, server.policy.speed)
        streaks["crawling_for"] = Streak(began_at, until, detail)
    gauges, answered_at = engine.metrics, engine.canary_returned_at
    has_request = engine.metrics_fresh and gauges and gauges.requests > gauges.deferred
    if has_request and answered_at and engine.canary_reply is Reply.ANSWERED:
        since = max(engine.busy_since or until, server.traffic.served_at, server.pause_confirmed_at)
        if answered_at > since:
            detail = f"vLLM counts {engine.requests} in progress"
            streaks["request_stuck_for"] = Streak(since, answered_at, detail)
    return {name: streak for name, streak in streaks.items() if streak}


def _stalls_with(server: ServerState, engine: EngineState) -> list[Stall]:
    """Return this engine's stall, and those of the engines that have not advanced since it began.

    Expert-parallel engines step together, so one may be waiting for another's slow work.
    """
    pending = server.pending_since(engine) or 0
    return [e.stall for e in server.engines.values() if e.advanced_at <= pending + _TOGETHER]


def _explained_at(server: ServerState, engine: EngineState) -> list[float]:
    return [s.explained_at for s in _stalls_with(server, engine) if s.explained_at is not None]


def _longest_step(server: ServerState, engine: EngineState) -> float | None:
    """Return how long the present step should take, if stacks show an ordinary one in progress."""
    stall = engine.stall
    if not stall.is_in_step or stall.apart != stall.confirmed_apart:  # the rank gives the cause
        return None
    samples = [each.last_position.values() for each in _stalls_with(server, engine)]
    if not all(samples) or any(position.is_lengthy for each in samples for position in each):
        return None
    return server.longest_step(engine)


def _may_wait_for(server: ServerState, engine: EngineState) -> str | None:
    """Name what the engine may be waiting for outside the server.

    Such a wait looks like a hang from here, so it lengthens deadlines but explains nothing.
    """
    if server.topology.has_outside_peers:
        return "data-parallel ranks on other nodes"
    gauges = engine.metrics if engine.metrics_fresh else None
    if not gauges or not gauges.requests or gauges.running != 0:
        return None
    if server.topology.transfers_cache:
        return "other servers to fetch or send KV cache"
    return "the input of its deferred requests" if gauges.deferred else None


def _has_processes(server: ServerState, engine: EngineState) -> bool:
    """Whether the engine's reads, writes and children would be seen. A saved log has no probe."""
    probe = server.probes.get(Probe.PROCESSES)
    if probe is None:
        return True
    workers = (m for m in server.members.values() if m.engine == engine.index and m.source.host)
    return bool(probe.working) and not any(workers)


def _has_stacks(server: ServerState, engine: EngineState, now: float) -> bool:
    probes = server.policy.probes
    recent = now - 3 * probes.interval - probes.timeout
    if max(server.stack_read_at.values(), default=recent) <= recent:
        return False
    members = server.processes_of(engine)
    readable = [m for m in members if server.stack_read_at.get(m.pid, recent) > recent]
    unreadable = [m for m in members if m.role is not Role.FRONTEND and m not in readable]
    ranks = {m.rank for m in members if m.is_rank and m.engine == engine.index}
    sees_all = server.topology.all_local or len(ranks) >= server.topology.ranks_per_engine
    return sees_all and bool(readable) and not unreadable
