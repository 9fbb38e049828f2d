"""How each rank fares, for an operator. No decision depends on it."""

from vllm_supervisor.detect.engine import Trust
from vllm_supervisor.detect.processes import ServerProcess
from vllm_supervisor.detect.stacks import Activity
from vllm_supervisor.detect.state import ServerState
from vllm_supervisor.model.states import RankState
from vllm_supervisor.model.status import RankStatus

MAX_RANKS = 1024  # each is a label's value


def rank_statuses(server: ServerState, now: float) -> tuple[RankStatus, ...]:
    """One for each rank. Of several processes that have had it, the live one."""
    members = sorted([*server.members.values(), *server.gone], key=server.is_live)
    by_rank = {m.rank: m for m in members if m.is_rank and m.rank is not None}
    return tuple(_status(server, by_rank[rank], rank, now) for rank in sorted(by_rank)[:MAX_RANKS])


def _status(server: ServerState, member: ServerProcess, rank: int, now: float) -> RankStatus:
    state, detail = _condition(server, member, rank, now)
    worked_at, _ = server.rank_work.get(rank, (0, ""))
    advanced_at = server.engines_of(member)[0].worked_at or server.launched_at
    return RankStatus(
        rank,
        server.shown_pid(member),
        member.engine or 0,
        server.processes[member.pid].status if server.is_live(member) else "not seen",
        state,
        detail and server.clean(detail),
        silent_since=max(advanced_at, worked_at, server.printed_at.get(member.source, 0)),
        node=member.node,
    )


def _condition(
    server: ServerState, member: ServerProcess, rank: int, now: float
) -> tuple[RankState, str | None]:
    engine, is_live = server.engines_of(member)[0], server.is_live(member)
    if member in server.gone:
        return RankState.GONE, None
    if member.node in server.unseen_nodes:
        return RankState.UNSEEN, None
    if is_live and member.pid in server.stopped_since:
        return RankState.STOPPED, None
    for error in engine.errors:
        if error.raised and error.source == member.source and error.trust is Trust.TRUSTED:
            return RankState.RAISED, error.quote.text
    if not is_live:
        return RankState.UNSEEN, None
    position = engine.stall.last_position.get(member.pid)
    place = f"in {position.place}" if position else None
    worked_at, work = server.rank_work.get(rank, (engine.advanced_at, ""))
    if worked_at > max(engine.advanced_at, now - 2 * server.policy.probes.interval):
        return RankState.WORKING, work
    if engine.stall.apart and rank in engine.stall.apart.ranks:
        return RankState.APART, place
    if position and position.activity is Activity.WORK:
        return RankState.WORKING, position.place
    if position and position.waits and position.activity is not Activity.IDLE:
        return RankState.WAITING, place
    return RankState.OK, place
