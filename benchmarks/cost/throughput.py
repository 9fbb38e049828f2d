"""Whether a saturated server makes fewer tokens while the daemon watches it.

Two launches of vLLM differ by more than the effect, so one server runs throughout and the daemon
is suspended in every other window. What it catches up on afterwards counts against it.
"""

import signal
import threading
import time
from collections.abc import Iterator

from benchmarks.cost import servers
from benchmarks.cost.figures import PAIRS, Figure, Setting, mean_and_noise
from tests.e2e.real_vllm.server import MODEL
from tests.harness import Daemon, in_background, request

CLIENTS = 8
_PIPE = 2**16  # bytes


def measure(setting: Setting) -> Iterator[Figure]:
    window, done = 8 if setting.real else 2, threading.Event()
    with servers.one_server(setting, "throughput") as server:
        server.wait_for_ranks(2)
        clients = [in_background(_ask_until, server.port, 48 + n, done) for n in range(CLIENTS)]
        _tokens_a_second(server, 3 * window, watched=True)  # to warm up
        changes = []
        for pair in range(PAIRS):
            order = (True, False) if pair % 2 else (False, True)
            rate = {each: _tokens_a_second(server, window, watched=each) for each in order}
            changes.append(100 * (rate[True] / rate[False] - 1))
        done.set()
        printed = server.stdout.stat().st_size + server.stderr.stat().st_size
        for client in clients:
            client.result()
    # A server that had filled its pipe would have waited, and made us look good.
    if printed / (2 * PAIRS) > _PIPE / 2:
        raise RuntimeError("the server prints too much for this method")
    change, noise = mean_and_noise(changes)
    yield Figure(
        "Tokens a second, with us against without",
        f"{change:+.1f}% ± {noise:.1f}%",
        "within 1%, or the noise",
        change >= -max(1, noise),
    )


def _ask_until(port: int, tokens: int, done: threading.Event) -> None:
    body = {"model": MODEL, "prompt": "Hello", "max_tokens": tokens, "ignore_eos": True}
    while not done.is_set():
        status, text = request(port, "/v1/completions", body, timeout=300)
        if status != 200:
            raise RuntimeError(f"a request failed: {text}")


def _tokens_a_second(server: Daemon, seconds: float, *, watched: bool) -> float:
    def tokens() -> float:
        lines = request(server.port, "/metrics")[1].splitlines()
        series = (line for line in lines if line.startswith("vllm:generation_tokens_total"))
        return sum(float(line.split()[-1]) for line in series)

    try:
        server.process.send_signal(signal.SIGCONT if watched else signal.SIGSTOP)
        before, began = tokens(), time.monotonic()
        time.sleep(seconds)
        return (tokens() - before) / (time.monotonic() - began)
    finally:
        server.process.send_signal(signal.SIGCONT)
