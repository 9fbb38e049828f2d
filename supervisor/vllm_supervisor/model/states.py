"""The named conditions of a target and of its processes."""

from enum import StrEnum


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
    METRICS = "metrics"
    PROCESSES = "processes"
    STACKS = "stacks"
    GPUS = "gpus"
