"""How each rank fares, for an operator. No decision depends on it."""

from vllm_supervisor.detect.engine import Credit
from vllm_supervisor.detect.positions import Activity
from vllm_supervisor.detect.roster import Member
from vllm_supervisor.detect.view import View
from vllm_supervisor.model.states import RankState
from vllm_supervisor.model.status import RankStatus

MAX_RANKS = 1024  # each is a label's value


def rank_statuses(view: View, now: float) -> tuple[RankStatus, ...]:
    """One for each rank. Of several processes that have had it, the live one."""
    members = sorted([*view.members.values(), *view.gone], key=view.is_live)
    by_rank = {m.rank: m for m in members if m.is_rank and m.rank is not None}
    return tuple(_status(view, by_rank[rank], rank, now) for rank in sorted(by_rank)[:MAX_RANKS])


def _status(view: View, member: Member, rank: int, now: float) -> RankStatus:
    state, detail = _condition(view, member, rank, now)
    worked_at, _ = view.rank_work.get(rank, (0, ""))
    advanced_at = view.engines_of(member)[0].worked_at or view.launched_at
    return RankStatus(
        rank,
        view.shown_pid(member),
        member.engine or 0,
        view.processes[member.pid].status if view.is_live(member) else "not seen",
        state,
        detail and view.clean(detail),
        silent_since=max(advanced_at, worked_at, view.printed_at.get(member.source, 0)),
        node=member.node,
    )


def _condition(view: View, member: Member, rank: int, now: float) -> tuple[RankState, str | None]:
    engine, is_live = view.engines_of(member)[0], view.is_live(member)
    if member in view.gone:
        return RankState.GONE, None
    if member.node in view.unseen_nodes:
        return RankState.UNSEEN, None
    if is_live and member.pid in view.stopped_since:
        return RankState.STOPPED, None
    for error in engine.errors:
        if error.raised and error.source == member.source and error.credit is Credit.TRUSTED:
            return RankState.RAISED, error.quote.text
    if not is_live:
        return RankState.UNSEEN, None
    position = engine.stall.last_position.get(member.pid)
    place = f"in {position.place}" if position else None
    worked_at, work = view.rank_work.get(rank, (engine.advanced_at, ""))
    if worked_at > max(engine.advanced_at, now - 2 * view.policy.probes.interval):
        return RankState.WORKING, work
    if engine.stall.apart and rank in engine.stall.apart.ranks:
        return RankState.APART, place
    if position and position.activity is Activity.WORK:
        return RankState.WORKING, position.place
    if position and position.waits and position.activity is not Activity.IDLE:
        return RankState.WAITING, place
    return RankState.OK, place
