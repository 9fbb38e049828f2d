"""Apply the policy's rules to the facts: is the server in doubt, or hung?

The named facts that policy rules combine, worked out for each engine.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from vllm_supervisor.detect.engine import LIKE_SAMPLES, EngineState, Trust
from vllm_supervisor.detect.processes import ServerProcess
from vllm_supervisor.detect.state import ServerState
from vllm_supervisor.model.diagnosis import Quote
from vllm_supervisor.model.states import Probe, Role, Stage
from vllm_supervisor.policy.schema import Guess, Hang, Policy, Rule
from vllm_supervisor.vllm.lines import Source

# No stall with one of these clears by itself, so patience does not apply.
_HARD_EVIDENCE = {"rank_gone_for", "engine_gone_for", "frontend_gone_for", "rank_raised_for"}
_AFTERMATH = 10  # seconds for which a process that has failed may still look busy
_TOGETHER = 5  # seconds by which engines that stall together may seem to differ


@dataclass(frozen=True)
class Facts:
    engine: EngineState
    state: Stage
    phase: str | None
    seconds: Mapping[str, float]  # by the name of the fact; one that is not true is absent
    shm_warnings: tuple[Quote, ...]
    has_stacks: bool
    has_metrics: bool
    has_processes: bool = True
    may_wait_for: str | None = None  # other servers, which we cannot see


def matches(rule: Rule, facts: Facts, patience: float = 0) -> bool:
    seconds = shortfall(rule, facts, patience)
    return seconds is not None and seconds <= 0


def shortfall(rule: Rule, facts: Facts, patience: float) -> float | None:
    """The seconds until the rule matches; None if it takes more than time.

    `patience` is the least `unexplained_for` that this target's past allows.
    """
    when = rule.when
    if not when.limits.keys() <= facts.seconds.keys():
        return None
    if facts.state not in when.state or (when.phase and facts.phase not in when.phase):
        return None
    if when.shm_warnings and len(facts.shm_warnings) < when.shm_warnings:
        return None
    least = max(
        0 if facts.has_stacks else rule.without.stacks,
        0 if facts.has_metrics else rule.without.metrics,
        0 if facts.has_processes else rule.without.processes,
        0 if facts.may_wait_for is None else rule.without.peers,
    )
    limits = {name: max(limit, least) for name, limit in when.limits.items()}
    if when.shm_warnings and (least or patience):
        limits.setdefault("unexplained_for", least)
    if "unexplained_for" in limits and not limits.keys() & _HARD_EVIDENCE:
        limits["unexplained_for"] = max(limits["unexplained_for"], patience)
    if not limits.keys() <= facts.seconds.keys():
        return None
    return max((limit - facts.seconds[name] for name, limit in limits.items()), default=0)


def facts_of(server: ServerState, engine: EngineState, now: float) -> Facts:
    # A stall counts only as far as the counters have confirmed it.
    until = engine.metrics_at if engine.metrics_fresh else now
    since = {} if server.held else _true_since(server, engine)
    warnings = max(engine.stall.shm_warnings.values(), key=len, default=[])
    seconds = {
        name: until - max(at, engine.advanced_at) for name, at in since.items() if at is not None
    }
    if engine.failing and not server.held:
        seconds["canary_failing_for"] = engine.failing.last_at - engine.failing.first_at
    return Facts(
        engine=engine,
        state=Stage.STARTING if server.up_at is None else engine.stage,
        phase=server.phase,
        seconds=seconds,
        shm_warnings=tuple(quote for at, quote in warnings if at <= until),
        has_stacks=_has_stacks(server, engine, now),
        has_metrics=engine.metrics_fresh,
        has_processes=not seconds or _has_processes(server, engine),
        may_wait_for=_may_wait_for(server, engine),
    )


def stopped_members(
    server: ServerState, engine: EngineState, role: Role
) -> dict[ServerProcess, float]:
    stopped = {server.members[Source(pid)]: at for pid, at in server.stopped_since.items()}
    return _of(engine, role, stopped)


def gone_members(
    server: ServerState, engine: EngineState, role: Role
) -> dict[ServerProcess, float]:
    """Not those that the engine has shown it can do without."""
    return _of(engine, role, server.lost_since(engine.advanced_at))


def _of(
    engine: EngineState, role: Role, members: Mapping[ServerProcess, float]
) -> dict[ServerProcess, float]:
    return {
        m: at for m, at in members.items() if m.role is role and m.engine in (engine.index, None)
    }


def _true_since(server: ServerState, engine: EngineState) -> dict[str, float | None]:
    def earliest(times: Iterable[float]) -> float | None:
        return min(times, default=None)

    owed, stall = server.owed_since(engine), engine.stall
    trusted = [error for error in engine.errors if error.trust is Trust.TRUSTED]
    worked_until = (stall.explained_at or 0) - _AFTERMATH  # an error before that stopped nothing
    since = {
        "unanswered_for": owed,
        "unexplained_for": None if owed is None else max([owed, *_explained_at(server, engine)]),
        "error_for": earliest(e.at for e in trusted if e.signature and e.at >= worked_until),
        "rank_raised_for": earliest(error.at for error in trusted if error.raised),
        "rank_apart_for": stall.apart_at[0] if len(stall.apart_at) >= LIKE_SAMPLES else None,
        "frontend_silent_for": server.responded_at if server.frontend_silent else None,
    }
    if stall.cache_fell and stall.cache_falls >= LIKE_SAMPLES and owed is not None:
        since["cache_refilling_for"] = stall.cache_fell[0]
    for name, role in (("rank", Role.WORKER), ("engine", Role.ENGINE), ("frontend", Role.FRONTEND)):
        if server.stopped_since:
            since[f"{name}_stopped_for"] = earliest(stopped_members(server, engine, role).values())
        if server.gone:
            since[f"{name}_gone_for"] = earliest(gone_members(server, engine, role).values())
    return since


def _explained_at(server: ServerState, engine: EngineState) -> list[float]:
    """Expert-parallel engines step together, so one may be waiting for another's stalled work."""
    owed = server.owed_since(engine) or 0
    stalls = (e.stall for e in server.engines.values() if e.advanced_at <= owed + _TOGETHER)
    return [stall.explained_at for stall in stalls if stall.explained_at is not None]


def _may_wait_for(server: ServerState, engine: EngineState) -> str | None:
    """Such a wait looks like a hang from here, so it lengthens deadlines and explains nothing."""
    if server.topology.has_outside_peers:
        return "data-parallel ranks on other nodes"
    gauges = engine.metrics if engine.metrics_fresh else None
    if not gauges or not gauges.requests or gauges.running != 0:
        return None
    if server.topology.transfers_cache:
        return "other servers to fetch or send KV cache"
    return "the input of its deferred requests" if gauges.deferred else None


def _has_processes(server: ServerState, engine: EngineState) -> bool:
    """Whether their reads, writes and children would show. In a saved log nothing is asked."""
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


@dataclass(frozen=True)
class Match:
    name: str
    rule: Rule
    facts: Facts

    @property
    def cause(self) -> str:
        """The rule's own, which a fatal error or a rank may overrule."""
        named = self.rule.cause if isinstance(self.rule, Hang | Guess) else None
        return named or self.name


@dataclass(frozen=True)
class Judgement:
    doubt: Match | None  # a hang is also a doubt
    hang: Match | None


def judge(policy: Policy, engines: Sequence[Facts], patience: Mapping[Stage, float]) -> Judgement:
    engines = [facts for facts in engines if facts.seconds or facts.shm_warnings]  # with symptoms
    if not engines:
        return Judgement(None, None)
    hang = first_match(policy.hangs, engines, patience)
    # Patience delays a kill, not the doubt: clients should go elsewhere meanwhile.
    return Judgement(hang or first_match(policy.doubts, engines, {}), hang)


def nearest_hang(
    policy: Policy, engines: Sequence[Facts], patience: Mapping[Stage, float]
) -> tuple[Match, float] | None:
    """The hang rule that will match first if only time passes, and in how many seconds."""
    coming = (
        (Match(name, rule, facts), max(seconds, 0))
        for name, rule in policy.hangs.items()
        for facts in engines
        if (seconds := shortfall(rule, facts, patience.get(facts.state, 0))) is not None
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
