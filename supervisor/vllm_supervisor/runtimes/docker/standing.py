"""Whose move it is with a container that we are not watching: ours, or the operator's."""

from dataclasses import dataclass
from enum import Enum, auto

from vllm_supervisor.model.custody import Custody
from vllm_supervisor.runtimes.docker.container import Container
from vllm_supervisor.runtimes.docker.events import Fate


class Standing(Enum):
    UNWATCHED = auto()  # it has a run, live or crashed, that the core has not heard of
    OWED = auto()  # we are to start it, or to start it again
    STOPPED = auto()  # by the operator, or not known to be otherwise
    REMOVED = auto()


@dataclass(frozen=True)
class Sight:
    container: Container | None  # that bears the name, or the last that did
    exists: bool
    fate: Fate  # of its last run
    watched_run: str  # the last that this supervisor has watched
    began_at: int  # when this supervisor did


def standing(sight: Sight, custody: Custody) -> Standing:
    container, fate = sight.container, sight.fate
    if container is None:
        return Standing.REMOVED
    ended_by_us = custody.stopping == container.run
    if not sight.exists:
        by_operator = fate.was_asked or (fate.removed and not container.started_at)
        went_by_itself = container.removes_itself and (ended_by_us or not by_operator)
        return Standing.OWED if custody.owes_start and went_by_itself else Standing.REMOVED

    owed = custody.owes_start and container.id == custody.current
    watched = container.run == sight.watched_run
    if container.is_running:
        condemned = (ended_by_us and fate.was_asked) or (watched and not fate.was_asked)
        return Standing.OWED if owed and condemned else Standing.UNWATCHED
    if fate.was_asked and not ended_by_us:
        return Standing.STOPPED
    # A container that crashed long ago, in nobody's care, may be meant to stay down.
    in_our_time = container.run == custody.run or container.started_at > sight.began_at
    crashed = container.is_restarting or (fate.exit_code is not None and in_our_time)
    dealt_with = watched or ended_by_us or (owed and container.run == custody.run)
    if crashed and not dealt_with:
        return Standing.UNWATCHED
    return Standing.OWED if owed else Standing.STOPPED
