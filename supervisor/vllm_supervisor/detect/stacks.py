"""Tell from its stack what each process is doing, and which ranks the others are waiting for."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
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

    @property
    def waits(self) -> bool:
        return self.activity not in (Activity.WORK, Activity.ELSEWHERE)


@dataclass(frozen=True)
class RanksApart:
    """Ranks that are busy elsewhere while their peers wait for them."""

    ranks: tuple[int, ...]
    description: str = field(compare=False)  # a spinning rank may wander among a few functions
    waiting_at: frozenset[int]  # the peers' stack keys, so that samples differ once they move


def position_of(threads: Threads, frames: Frames) -> Position:
    """Return the position of the model thread, or of another thread that waits on its behalf.

    With asynchronous scheduling one waits for the GPU, and in a download one waits for a lock.
    """
    stack = model_thread(threads, frames)
    main = _position(stack, frames)
    if main.activity is Activity.IDLE:
        delegated = Activity.DEVICE_WAIT
    elif main.activity is Activity.ELSEWHERE and _is_any(stack[:1], frames.joining):
        delegated = Activity.OUTSIDE
    else:
        return main
    others = (_position(other, frames) for other in threads[1:])
    return next((other for other in others if other.activity is delegated), main)


def model_thread(threads: Threads, frames: Frames) -> Stack:
    """Return the stack of the thread that runs the model."""
    for stack in threads[1:]:
        if _is_any(stack[-_OUTERMOST:], frames.stepping):
            return stack
    return threads[0]


def ranks_apart(
    positions: Mapping[ServerProcess, Position], *, data_parallel: bool
) -> RanksApart | None:
    """Return the few ranks that others of their pipeline stage wait for, if that is clear."""
    stages: defaultdict[int, dict[int, Position]] = defaultdict(dict)
    for member, position in positions.items():
        if member.is_rank and member.rank is not None:
            stages[member.pipeline_stage][member.rank] = position
    return next(filter(None, (_apart_in_stage(s, data_parallel) for s in stages.values())), None)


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
                place = name if meaning == Activity.OUTSIDE else frame.function
                return Position(Activity(meaning), place, _key(stack[depth:]))
    if work:
        return Position(Activity.WORK, work, _key(stack))
    return Position(Activity.ELSEWHERE, stack[0].function if stack else "?", _key(stack))


def _key(stack: Stack) -> int:
    return hash((stack[0].file, stack[0].function, stack[1:])) if stack else 0


def _apart_in_stage(peers: Mapping[int, Position], data_parallel: bool) -> RanksApart | None:
    def doing(*activities: Activity) -> list[int]:
        return sorted(rank for rank, position in peers.items() if position.activity in activities)

    waiting = doing(Activity.COLLECTIVE, Activity.DEVICE_WAIT)
    apart = doing(Activity.ELSEWHERE)
    # On a GPU, ranks that have queued their kernels go idle while one waits for the result.
    # With data parallelism they also go idle while one waits for its peers in other engines.
    if not apart and not doing(Activity.DEVICE_WAIT) and not data_parallel:
        apart = doing(Activity.IDLE)
    if not apart or len(apart) > len(waiting) or doing(Activity.WORK):
        return None
    places = ", ".join(f"rank {rank} is in {peers[rank].place}" for rank in apart)
    peers_wait = "its peer waits" if len(waiting) == 1 else f"{len(waiting)} peers wait"
    description = f"{places} while {peers_wait} in {peers[waiting[0]].place}"
    return RanksApart(tuple(apart), description, frozenset(peers[rank].key for rank in waiting))
