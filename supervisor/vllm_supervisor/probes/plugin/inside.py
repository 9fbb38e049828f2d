"""vllm-supervisor's plugin for vLLM. It tells the supervisor where this process's threads are.

One thread sleeps until the supervisor connects, and two files appear beside this one:

    processes/PID.sock          each connection gets the stacks, read safely under the GIL
    processes/PID.THREAD.pipe   a thread that gets SIGNAL writes its own stack here, without the GIL

This file is copied for a Python that is not ours. So it imports only the standard library, and
runs on Python 3.8.
"""

from __future__ import annotations

import faulthandler
import gc
import os
import signal
import socket
import sys
import threading
from contextlib import ExitStack, suppress
from multiprocessing.util import register_after_fork
from pathlib import Path
from types import FrameType

NAME = "vllm_supervisor_stacks"
PROCESSES = "processes"
SIGNAL = 53  # a real-time signal far from both ends of the range, where libraries take theirs
END = "End\n"


def register() -> None:
    """vLLM calls this once in each process, and would not start if it raised."""
    _start()
    register_after_fork(_start, lambda start: start())  # a forked worker loads no plugins again


def status_of(process: str) -> dict[str, str]:
    lines = Path("/proc", process, "status").read_text("latin-1").split("\n")
    return {name: value.strip() for name, _, value in (line.partition(":") for line in lines)}


def has_signal(status: dict[str, str], mask: str) -> bool:
    """Whether SIGNAL is in that mask, such as SigCgt. A kernel that does not tell counts as no."""
    return bool(int(status.get(mask, "0"), 16) >> (SIGNAL - 1) & 1)


def _start() -> None:
    with suppress(Exception), ExitStack() as stack:
        folder = os.open(Path(__file__).with_name(PROCESSES), os.O_PATH)
        stack.callback(os.close, folder)
        here, pid = Path(f"/proc/self/fd/{folder}"), os.getpid()  # a socket's path must be short
        for earlier in here.glob(f"{pid}.*"):
            earlier.unlink()
        listener = socket.socket(socket.AF_UNIX)
        listener.settimeout(None)  # the server may have set a default
        listener.bind(f"{here}/{pid}.sock")
        listener.listen(socket.SOMAXCONN)  # questions pile up while the GIL is kept
        thread = threading.Thread(target=_serve, args=[listener], name=NAME, daemon=True)
        thread.start()

        faulthandler.unregister(SIGNAL)  # that of the process that we were forked from
        if not has_signal(status_of("self"), "SigCgt"):
            os.mkfifo(pipe := here / f"{pid}.{thread.native_id}.pipe", 0o600)
            writer = os.open(pipe, os.O_RDWR | os.O_NONBLOCK)  # it waits for no reader
            faulthandler.register(SIGNAL, writer, all_threads=False)


def _serve(listener: socket.socket) -> None:
    with suppress(Exception), listener:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # they are the server's
        while True:
            with listener.accept()[0] as asker, suppress(Exception):
                asker.sendall(_stacks().encode("ascii", "backslashreplace"))


def _stacks() -> str:
    """Write as faulthandler does, with the main thread first, but without its limit of 100."""
    # Before 3.11.9, a collection inside _current_frames can deadlock the process.
    pauses_collector = (3, 11) <= sys.version_info < (3, 11, 9) and gc.isenabled()
    if pauses_collector:
        gc.disable()
    try:
        innermost = sys._current_frames()
    finally:
        if pauses_collector:
            gc.enable()
    del innermost[threading.get_ident()]
    lines = []
    for thread in sorted(innermost, key=lambda thread: thread != threading.main_thread().ident):
        lines.append("Stack (most recent call first):\n")
        frame: FrameType | None = innermost.pop(thread)
        while frame:
            code = frame.f_code
            lines.append(f'  File "{code.co_filename}", line {frame.f_lineno} in {code.co_name}\n')
            frame = frame.f_back
    return "".join(lines) + END
