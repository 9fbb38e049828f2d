"""Faults to plant in a rank. The tests load this into real vLLM too, so it imports none of ours.

PLANTED_FAULTS holds a JSON list with the fields of `Fault`. A fault prints nothing: a real hang
gives no hint either.
"""

import ctypes
import json
import math
import os
import signal
import subprocess
import sys
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

VARIABLE = "PLANTED_FAULTS"
# Busy, but on a part of a core.
_NINJA = """
import setproctitle, time
setproctitle.setproctitle("ninja")
while True:
    until = time.process_time() + 0.005
    while time.process_time() < until:
        pass
    time.sleep(0.01)
"""
_PR_SET_DUMPABLE = 4
ILLEGAL_ACCESS = "CUDA error: an illegal memory access was encountered"
Moment = Literal["init", "load", "warm-up", "first-request", "step", "poison"]
Spoiled = Literal["nan", "garbage", "error"]  # what becomes of every later answer
Hang = Literal["spin", "sleep", "freeze", "device"]  # the last needs the simulator's GPU
Harmless = Literal["compile", "read-weights", "no-ptrace"]


@dataclass(frozen=True)
class Fault:
    kind: Hang | Spoiled | Harmless | Literal["raise", "crash", "slow", "stuck"]
    at: Moment
    rank: int | None = 1  # global; None for every rank
    seconds: float = 0  # of compiling or reading, or that each step is slower by
    unless: str = ""  # what cures it: NAME=VALUE, words of the command line, or both with " and "
    token: str = ""  # strikes only when this file exists, and removes it
    message: str = "the kernel returned an invalid result"  # to raise
    prompt_tokens: int = 77  # "poison" is the first step of each prompt of this length


class Crash(RuntimeError):
    """An error of the device, which the engine hears of if rank 0 raises it."""


@dataclass
class Damage:
    """What faults have left behind in this process."""

    output: Spoiled | None = None
    delay: float = 0
    device_delay: float = 0
    strands_requests: bool = False  # those in the next step never get another token


damage = Damage()


def encode(*faults: Fault) -> dict[str, str]:
    return {VARIABLE: json.dumps([asdict(fault) for fault in faults])}


def reached(moment: Moment, rank: int, prompts: Collection[int] = ()) -> None:
    """`prompts` has the lengths of the prompts that are new in this step."""
    for fields in json.loads(os.environ.get(VARIABLE, "[]")):
        fault = Fault(**fields)
        if fault.at != moment or fault.rank not in (rank, None) or _is_cured(fault):
            continue
        if moment == "poison" and fault.prompt_tokens not in prompts:
            continue
        if fault.token:
            if not Path(fault.token).exists():
                continue
            Path(fault.token).unlink()
        _strike(fault)


def _is_cured(fault: Fault) -> bool:
    def holds(condition: str) -> bool:
        name, _, value = condition.partition("=")
        return os.environ.get(name) == value or f" {condition} " in f"{' '.join(sys.argv)} "

    return bool(fault.unless) and all(map(holds, fault.unless.split(" and ")))


def _strike(fault: Fault) -> None:
    match fault.kind:
        case "spin":
            launch_kernel()
        case "sleep":
            while True:
                time.sleep(3600)
        case "freeze":
            os.kill(os.getpid(), signal.SIGSTOP)
        case "device":
            damage.device_delay = math.inf
        case "raise":
            raise RuntimeError(fault.message)
        case "crash":
            raise Crash(ILLEGAL_ACCESS)
        case "nan" | "garbage" | "error":
            damage.output = fault.kind
        case "slow":
            damage.delay = fault.seconds
        case "stuck":
            damage.strands_requests = True
        case "compile":
            with suppress(subprocess.TimeoutExpired):
                subprocess.run([sys.executable, "-c", _NINJA], timeout=fault.seconds, check=True)
        case "read-weights":
            read_weights(fault.seconds)
        case "no-ptrace":  # as under Yama, only CAP_SYS_PTRACE may now read this process
            ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0)


def read_weights(seconds: float) -> None:
    """As from a slow disk: one frame, no output and hardly any CPU. Only the memory grows."""
    weights, until = [], time.monotonic() + seconds
    while time.monotonic() < until:
        weights.append(b"w" * 2**20)
        time.sleep(0.25)


def launch_kernel() -> None:
    while True:
        pass
