"""The named states of a target and its processes, `UsageError`, and phrases that messages share."""

from collections.abc import Sequence
from enum import IntEnum, StrEnum

LOGGER_NAME = "vllm-supervisor"  # tells our lines from the server's


class State(StrEnum):
    """What the supervisor reports of a target."""

    STARTING = "starting"
    WARMING = "warming"
    SERVING = "serving"
    SUSPECT = "suspect"
    RECOVERING = "recovering"
    HELD = "held"
    FAILED = "failed"
    STOPPED = "stopped"
    UNSUPERVISED = "unsupervised"  # only `status` can say so, as no supervisor runs


class Stage(StrEnum):
    """How far a launch has come, in order. Doubts and holds do not change it."""

    STARTING = "starting"
    WARMING = "warming"
    SERVING = "serving"


class Role(StrEnum):
    """What a process does in a vLLM server."""

    FRONTEND = "frontend"
    ENGINE = "engine"
    WORKER = "worker"
    HELPER = "helper"


class Probe(StrEnum):
    """A source of evidence."""

    CANARY = "canary"
    ANSWERS = "answers"
    METRICS = "metrics"
    PROCESSES = "processes"
    STACKS = "stacks"
    GPUS = "gpus"
    LOG = "log"  # only where it is read from a file


class RankState(StrEnum):
    """What is known of one rank. If several apply, the first is reported."""

    GONE = "gone"
    STOPPED = "stopped"
    RAISED = "raised"
    APART = "apart"  # busy elsewhere while its peers wait for it
    STALLED = "stalled"  # its engine does not advance, and it is not seen to work or to wait
    WORKING = "working"  # at something that explains a stall
    WAITING = "waiting"  # for its peers or for something outside, during a stall
    UNSEEN = "unseen"  # known from the log alone
    OK = "ok"


class Ending(IntEnum):
    """Why supervision is over. The values are the exit codes of `run`."""

    REQUESTED = 0
    SERVER_ENDED = 1  # an observed server has ended, and somebody else is to restart it
    BAD_LAUNCH = 3


class HookEvent(StrEnum):
    VERDICT = "verdict"
    BEFORE_RELAUNCH = "before-relaunch"
    RECOVERY = "recovery"
    GIVE_UP = "give-up"


class UsageError(Exception):
    """Bad usage, configuration or policy. The message names the cause; the exit code is 2."""


def duration(seconds: float) -> str:
    """Format seconds for people, such as "45 s" or "12 min"."""
    if seconds < 120:
        return f"{seconds:.0f} s" if seconds >= 1 else f"{seconds:.1f} s"
    if seconds < 7200:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h" if seconds < 2 * 86400 else f"{seconds / 86400:.1f} d"


def name_ranks(ranks: Sequence[int]) -> str:
    return ("rank " if len(ranks) == 1 else "ranks ") + ", ".join(map(str, ranks))


def waits_for(pattern_id: str) -> str:
    return f"waits for the {pattern_id.replace('-', ' ')}"
