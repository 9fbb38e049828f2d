"""What every simulated process does alike: its title and its log format."""

import ctypes
import os
import sys
import time

from setproctitle import setproctitle

_PR_SET_PTRACER, _ANYONE = 0x59616D61, ctypes.c_ulong(-1)
_name = "MainProcess"


def become(name: str, *, titled: bool = True) -> None:
    global _name
    _name = name
    if titled:
        setproctitle(f"VLLM::{name}")
    allow_stack_reading()


def allow_stack_reading() -> None:
    """Where Yama lets only ancestors read a process, py-spy would otherwise need root."""
    ctypes.CDLL(None).prctl(_PR_SET_PTRACER, _ANYONE, 0, 0, 0)


def log(text: str, level: str = "INFO") -> None:
    header = f"({_name} pid={os.getpid()}) {level} {time.strftime('%m-%d %H:%M:%S')} [sim.py:1]"
    sys.stdout.write("".join(f"{header} {line}\n" for line in text.splitlines()))
    sys.stdout.flush()
