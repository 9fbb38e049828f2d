"""Tell from its stack what each process is doing, and which ranks the others are waiting for."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum

from vllm_supervisor.detect.processes import ServerProcess
from vllm_supervisor.model.observations import Stack, Threads
from vllm_supervisor.policy.grammar import Frames, Patterns

_OUTERMOST = 8  # this many outer frames show what a thread is for


class Activity(StrEnum):
    WORK = "work"
    OUTSIDE = "outside"
    COLLECTIVE = "collective"
    DEVICE_WAIT = "device_wait"
    IDLE = "idle"
    ELSEWHERE = "elsewhere"


@dataclass(frozen=True)
class Position:
    """What a process is doing, and where in its code."""

    activity: Activity
    place: str  # a function, or for work and outside waits the id of its pattern
    key: int  # equal for stacks that are at the same point
    frame: str  # the function with its file and line
    awaits_device: bool = False  # in another thread, while this one is elsewhere
    is_lengthy: bool = False  # in a part of a step that the engine's pace says nothing of

    @property
    def waits(self) -> bool:
        return self.activity not in (Activity.WORK, Activity.ELSEWHERE)


Positions = Mapping[ServerProcess, Position]


@dataclass(frozen=True)
class RanksApart:
    """Ranks that are busy elsewhere while their peers wait for them."""

    ranks: tuple[int, ...]
    waiting_at: frozenset[int]  # the peers' stack keys, so that samples differ once they move
    is_sure: bool  # False if a long but healthy step can look the same
    description: str = field(compare=False)  # a spinning rank may wander among a few functions
    frame: str = field(compare=False)


def position_of(threads: Threads, frames: Frames) -> Position:
    """Return the position of the model thread, or of another thread that waits on its behalf.

    With asynchronous scheduling one waits for the GPU, and in a download one waits for a lock.
    """
    stack = model_thread(threads, frames)
    main = replace(_position(stack, frames), is_lengthy=_is_any(stack, frames.lengthy))
    if main.activity not in (Activity.IDLE, Activity.ELSEWHERE):
        return main
    others = {p.activity: p for p in (_position(other, frames) for other in threads[:0:-1])}
    if main.activity is Activity.IDLE:
        return others.get(Activity.DEVICE_WAIT, main)
    if Activity.OUTSIDE in others and _is_any(stack[:1], frames.joining):
        return others[Activity.OUTSIDE]
    return replace(main, awaits_device=Activity.DEVICE_WAIT in others)


def model_thread(threads: Threads, frames: Frames) -> Stack:
    """Return the stack of the thread that runs the model."""
    for stack in threads[1:]:
        if _is_any(stack[-_OUTERMOST:], frames.stepping):
            return stack
    return threads[0]


def ranks_apart(
    own: Positions, stalled: Positions, *, data_parallel: bool, starting: bool
) -> RanksApart | None:
    """Return the few ranks that an engine is waiting for, if that is clear.

    `own` has the engine's processes, and `stalled` those of all the engines that do not advance.
    """
    stages = _by_stage(own)
    found = [
        *(_behind_waiting_peers(stage, data_parallel) for stage in stages),
        *(_behind_other_engines(stage, stalled, starting) for stage in _by_stage(stalled)),
        *(_behind_any_peers(stage) for stage in stages if not starting),
    ]
    return next(filter(None, found), None)


def in_host_code(positions: Positions) -> list[ServerProcess]:
    """Return the processes that wait for nothing that we know of.

    A GPU takes only so many kernels ahead. So a rank that awaits its device may be held up in any
    launch, and its peers in the same one.
    """
    held_up_at = {position.key for position in positions.values() if position.awaits_device}
    return [m for m in _doing(positions, Activity.ELSEWHERE) if positions[m].key not in held_up_at]


def _is_any(stack: Stack, marks: Patterns) -> bool:
    names = (f"{frame.file}:{frame.function}" for frame in stack)
    return any(mark.matches(name) for name in names for mark in marks.values())


def _position(stack: Stack, frames: Frames) -> Position:
    """Classify a stack, ignoring frames inside a wait loop and the innermost line number."""
    work = None
    for depth in reversed(range(len(stack))):
        frame = stack[depth]
        for (meaning, name), _ in frames.meanings.search(f"{frame.file}:{frame.function}")[:1]:
            if meaning == Activity.WORK:
                work = work or name
            elif not work or meaning == Activity.COLLECTIVE:
                place = name if meaning == Activity.OUTSIDE else None
                return _at(stack[depth:], Activity(meaning), place)
    return _at(stack, Activity.WORK if work else Activity.ELSEWHERE, work)


def _at(stack: Stack, activity: Activity, place: str | None) -> Position:
    if not stack:
        return Position(activity, "?", 0, "?")
    top = stack[0]
    frame = f"{top.function} at {top.file.rpartition('/')[2]}:{top.line}"
    return Position(
        activity, place or top.function, hash((top.file, top.function, stack[1:])), frame
    )


def _by_stage(positions: Positions) -> list[Positions]:
    """Group the ranks by pipeline stage, as different stages are normally at different places."""
    stages: defaultdict[int, dict[ServerProcess, Position]] = defaultdict(dict)
    for member in sorted((m for m in positions if m.is_rank), key=lambda m: m.rank or 0):
        stages[member.pipeline_stage][member] = positions[member]
    return list(stages.values())


def _doing(positions: Positions, *activities: Activity) -> list[ServerProcess]:
    return [member for member, position in positions.items() if position.activity in activities]


def _behind_waiting_peers(stage: Positions, data_parallel: bool) -> RanksApart | None:
    """Ranks of one stage run the same code, so a healthy one never keeps its peers waiting long."""
    waiting = _doing(stage, Activity.COLLECTIVE, Activity.DEVICE_WAIT)
    apart = in_host_code(stage)
    # On a GPU, ranks that have queued their kernels go idle while one waits for the result.
    # With data parallelism they also go idle while one waits for its peers in other engines.
    if not _doing(stage, Activity.ELSEWHERE, Activity.DEVICE_WAIT) and not data_parallel:
        apart = _doing(stage, Activity.IDLE)
    return _apart(stage, apart, waiting, is_sure=True)


def _behind_any_peers(stage: Positions) -> RanksApart | None:
    """Only the output rank waits for the GPU. If that one is stuck, its peers are merely idle."""
    apart = in_host_code(stage)
    return _apart(stage, apart, [member for member in stage if member not in apart], is_sure=False)


def _behind_other_engines(
    stage: Positions, stalled: Positions, starting: bool
) -> RanksApart | None:
    """Engines that share experts start and step together, though each has a batch of its own.

    The wait may be in a rank or in an engine. Only a collective shows that it is for another.
    """
    apart = in_host_code(stage)
    behind = {member.engine for member in apart}
    others = _doing(stalled, Activity.COLLECTIVE, Activity.DEVICE_WAIT)
    waiting = [member for member in others if member.engine not in behind]
    if not set(waiting).intersection(_doing(stalled, Activity.COLLECTIVE)):
        return None
    return _apart(stalled, apart, waiting, is_sure=starting)


def _apart(
    positions: Positions, apart: list[ServerProcess], waiting: list[ServerProcess], *, is_sure: bool
) -> RanksApart | None:
    if not apart or len(apart) > len(waiting) or _doing(positions, Activity.WORK):
        return None
    places = ", ".join(f"rank {member.rank} is in {positions[member].frame}" for member in apart)
    peers_wait = "its peer waits" if len(waiting) == 1 else f"{len(waiting)} peers wait"
    return RanksApart(
        ranks_of(apart),
        frozenset(positions[member].key for member in waiting),
        is_sure,
        f"{places} while {peers_wait} in {positions[waiting[0]].place}",
        positions[apart[0]].frame,
    )


def ranks_of(members: Iterable[ServerProcess]) -> tuple[int, ...]:
    return tuple(sorted({member.rank for member in members if member.rank is not None}))
