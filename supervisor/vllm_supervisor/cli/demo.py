"""The `demo` command, in which the real daemon recovers a simulated server."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import typer

from vllm_supervisor.model.states import UsageError
from vllm_supervisor.report.text import wants_colour

INTRODUCTION = """\
The server in this demo is simulated: four ranks, no GPU and no vLLM. The supervisor is the real
one, with deadlines cut to seconds. The server will compile for longer than a silent start-up is
allowed to last. Then rank 2 will hang on the first request, at every start, until the launch has
NCCL_P2P_DISABLE=1. After that it will answer nonsense, and at last it will slow down. These are
the supervisor's events; the server's own log is hidden.
"""
TIME_LIMIT = 120
_ROUTINE = {"start", "starting", "recovering", "phase", "probe", "patience"}
_CURE = "NCCL_P2P_DISABLE=1"
_PROMPT = "red green blue red green blue red green"
_NONSENSE, _SLOW = "nonsense", "slow"  # the files that set off these faults
_SUPERVISOR = (sys.executable, "-m", "vllm_supervisor")


def demo() -> None:
    """See a hang and wrong answers cured, on a simulated server. Needs no GPU and no vLLM."""
    if sys.platform != "linux":
        raise UsageError("the demo needs Linux")
    print(INTRODUCTION, flush=True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder, _daemon(Path(folder), port) as events:
        _show_until("recovered", events)
        print(f"\nA request now gets its answer: {_complete(port)}")

        Path(folder, _NONSENSE).touch()
        print("Now the model's output goes bad, though the server still replies with 200.")
        print(f"The same request gets nonsense: {_complete(port)}\n", flush=True)
        _show_until("recovered", events)
        print(f"\nThe answer is right again: {_complete(port)}")

        # Slow means slower than before at a like load, so these are as long as the checks' prompts.
        for _ in range(40):
            _complete(port, " ".join([_PROMPT] * 4))
        Path(folder, _SLOW).touch()
        print("Now every step gets slower. That earns a warning, and no restart.\n", flush=True)
        _show_until("warning", events)
        for command in ("status", "incidents"):
            print(f"\n$ vllm-supervisor {command}", flush=True)
            subprocess.run([*_SUPERVISOR, command, "--state-dir", folder], check=True)


def _show_until(last: str, events: Iterator[dict[str, Any]]) -> None:
    from vllm_supervisor.report.events import readable_event

    for event in events:
        if event.get("state", event["event"]) not in _ROUTINE:
            event.pop("command", None)  # the simulator's command says nothing about vLLM
            print(readable_event(event, colour=wants_colour(sys.stdout)), flush=True)
        if event["event"] == last:
            return
    print(f"The demo failed: the event `{last}` never came.", file=sys.stderr)
    raise typer.Exit(1)


@contextmanager
def _daemon(folder: Path, port: int) -> Iterator[Iterator[dict[str, Any]]]:
    from vllm_supervisor.simulator.faults import Fault, encode

    cold_cache = folder / "cold-cache"
    cold_cache.touch()
    faults = encode(
        Fault("compile", "warm-up", rank=1, seconds=10, token=str(cold_cache)),
        Fault("spin" if _can_read_stacks() else "freeze", "first-request", 2, unless=_CURE),
        Fault("garbage", "step", rank=0, token=str(folder / _NONSENSE)),
        Fault("slow", "step", rank=0, seconds=0.3, token=str(folder / _SLOW)),
    )
    env = {name: value for name, value in os.environ.items() if not name.startswith("NCCL_")}
    policy = Path(__file__).parents[1] / "simulator" / "demo-policy.yaml"
    argv = [
        *(*_SUPERVISOR, "run", "--name", "demo", "--policy", str(policy)),
        *("--state-dir", str(folder), "--listen", "127.0.0.1:0", "--"),
        *(sys.executable, "-m", "vllm_supervisor.simulator", "serve", "simulated-model"),
        *("-tp", "4", "--port", str(port)),
    ]
    with subprocess.Popen(
        argv, env=env | faults, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    ) as daemon:
        limit = threading.Timer(TIME_LIMIT, daemon.terminate)
        limit.start()
        try:
            yield (json.loads(line) for line in daemon.stderr or () if line.startswith("{"))
        finally:
            limit.cancel()
            daemon.terminate()
            daemon.communicate()


def _can_read_stacks() -> bool:
    """Tell whether stacks are readable. If not, a spinning rank cannot be named."""
    import asyncio

    from vllm_supervisor.probes.stacks import StackReader
    from vllm_supervisor.simulator.worker import allow_stack_reading
    from vllm_supervisor.system.children import Children

    async def read_own_stack() -> bool:
        with Children() as children:
            return bool((await StackReader(children).sample([os.getpid()], 5)).stacks)

    allow_stack_reading()
    return asyncio.run(read_own_stack())


def _complete(port: int, prompt: str = _PROMPT) -> str:
    from http.client import HTTPConnection

    connection = HTTPConnection("127.0.0.1", port, timeout=30)
    connection.request("POST", "/v1/completions", json.dumps({"prompt": prompt, "max_tokens": 4}))
    with connection.getresponse() as response:
        return f"{prompt!r} -> {json.load(response)['choices'][0]['text']!r}"
