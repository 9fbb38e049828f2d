"""The named facts that policy rules combine, worked out for each engine."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from vllm_supervisor.detect.engine import LIKE_SAMPLES, Credit, Engine
from vllm_supervisor.detect.roster import Member
from vllm_supervisor.detect.view import View
from vllm_supervisor.model.diagnosis import Quote
from vllm_supervisor.model.states import Probe, Role, Stage
from vllm_supervisor.policy.schema import Rule
from vllm_supervisor.vllm.lines import Source

# No stall with one of these clears by itself, so patience does not apply.
_HARD_EVIDENCE = {"rank_gone_for", "engine_gone_for", "frontend_gone_for", "rank_raised_for"}
_AFTERMATH = 10  # seconds for which a process that has failed may still look busy
_TOGETHER = 5  # seconds by which engines that stall together may seem to differ


@dataclass(frozen=True)
class Facts:
    engine: Engine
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


def facts_of(view: View, engine: Engine, now: float) -> Facts:
    # A stall counts only as far as the counters have confirmed it.
    until = engine.metrics_at if engine.metrics_fresh else now
    since = {} if view.held else _true_since(view, engine)
    warnings = max(engine.stall.shm_warnings.values(), key=len, default=[])
    seconds = {
        name: until - max(at, engine.advanced_at) for name, at in since.items() if at is not None
    }
    if engine.failing and not view.held:
        seconds["canary_failing_for"] = engine.failing.last_at - engine.failing.first_at
    return Facts(
        engine=engine,
        state=Stage.STARTING if view.up_at is None else engine.stage,
        phase=view.phase,
        seconds=seconds,
        shm_warnings=tuple(quote for at, quote in warnings if at <= until),
        has_stacks=_has_stacks(view, engine, now),
        has_metrics=engine.metrics_fresh,
        has_processes=not seconds or _has_processes(view, engine),
        may_wait_for=_may_wait_for(view, engine),
    )


def stopped_members(view: View, engine: Engine, role: Role) -> dict[Member, float]:
    stopped = {view.members[Source(pid)]: at for pid, at in view.stopped_since.items()}
    return _of(engine, role, stopped)


def gone_members(view: View, engine: Engine, role: Role) -> dict[Member, float]:
    """Not those that the engine has shown it can do without."""
    return _of(engine, role, view.lost_since(engine.advanced_at))


def _of(engine: Engine, role: Role, members: Mapping[Member, float]) -> dict[Member, float]:
    return {
        m: at for m, at in members.items() if m.role is role and m.engine in (engine.index, None)
    }


def _true_since(view: View, engine: Engine) -> dict[str, float | None]:
    def earliest(times: Iterable[float]) -> float | None:
        return min(times, default=None)

    owed, stall = view.owed_since(engine), engine.stall
    trusted = [error for error in engine.errors if error.credit is Credit.TRUSTED]
    worked_until = (stall.explained_at or 0) - _AFTERMATH  # an error before that stopped nothing
    since = {
        "unanswered_for": owed,
        "unexplained_for": None if owed is None else max([owed, *_explained_at(view, engine)]),
        "error_for": earliest(e.at for e in trusted if e.signature and e.at >= worked_until),
        "rank_raised_for": earliest(error.at for error in trusted if error.raised),
        "rank_apart_for": stall.apart_at[0] if len(stall.apart_at) >= LIKE_SAMPLES else None,
        "frontend_silent_for": view.responded_at if view.frontend_silent else None,
    }
    if stall.cache_fell and stall.cache_falls >= LIKE_SAMPLES and owed is not None:
        since["cache_refilling_for"] = stall.cache_fell[0]
    for name, role in (("rank", Role.WORKER), ("engine", Role.ENGINE), ("frontend", Role.FRONTEND)):
        if view.stopped_since:
            since[f"{name}_stopped_for"] = earliest(stopped_members(view, engine, role).values())
        if view.gone:
            since[f"{name}_gone_for"] = earliest(gone_members(view, engine, role).values())
    return since


def _explained_at(view: View, engine: Engine) -> list[float]:
    """Expert-parallel engines step together, so one may be waiting for another's stalled work."""
    owed = view.owed_since(engine) or 0
    stalls = (e.stall for e in view.engines.values() if e.advanced_at <= owed + _TOGETHER)
    return [stall.explained_at for stall in stalls if stall.explained_at is not None]


def _may_wait_for(view: View, engine: Engine) -> str | None:
    """Such a wait looks like a hang from here, so it lengthens deadlines and explains nothing."""
    if view.topology.has_outside_peers:
        return "data-parallel ranks on other nodes"
    gauges = engine.metrics if engine.metrics_fresh else None
    if not gauges or not gauges.requests or gauges.running != 0:
        return None
    if view.topology.transfers_cache:
        return "other servers to fetch or send KV cache"
    return "the input of its deferred requests" if gauges.deferred else None


def _has_processes(view: View, engine: Engine) -> bool:
    """Whether their reads, writes and children would show. In a saved log nothing is asked."""
    probe = view.probes.get(Probe.PROCESSES)
    if probe is None:
        return True
    workers = (m for m in view.members.values() if m.engine == engine.index and m.source.host)
    return bool(probe.working) and not any(workers)


def _has_stacks(view: View, engine: Engine, now: float) -> bool:
    probes = view.policy.probes
    recent = now - 3 * probes.interval - probes.timeout
    if max(view.stack_read_at.values(), default=recent) <= recent:
        return False
    members = view.processes_of(engine)
    readable = [m for m in members if view.stack_read_at.get(m.pid, recent) > recent]
    unreadable = [m for m in members if m.role is not Role.FRONTEND and m not in readable]
    ranks = {m.rank for m in members if m.is_rank and m.engine == engine.index}
    sees_all = view.topology.all_local or len(ranks) >= view.topology.ranks_per_engine
    return sees_all and bool(readable) and not unreadable
