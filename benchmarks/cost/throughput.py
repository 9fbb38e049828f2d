"""Whether a saturated server makes fewer tokens while the daemon watches it.

Two launches of vLLM differ by more than the effect, so one server runs throughout and the daemon
is suspended in every other window. What it catches up on afterwards counts against it. That
includes the checks of answers that fell due meanwhile. The tokens that they get are not counted.
"""

import signal
import threading
import time
from collections.abc import Iterator

from benchmarks.cost import servers
from benchmarks.cost.figures import PAIRS, Figure, Setting, mean_and_noise
from tests.e2e.real_vllm.server import MODEL, RealVllm
from tests.harness import counted, in_background, request
from tests.integration.simulated import Simulated

CLIENTS = 8
LEAST_CHECKS = 3  # the default policy has one every 20 s under traffic
_GENERATED = "generation_tokens_total"
_PIPE = 2**16  # bytes


def measure(setting: Setting) -> Iterator[Figure]:
    window, done = 8 if setting.real else 4, threading.Event()
    with servers.one_server(setting, "throughput") as server:
        server.wait_for_ranks(2)
        at_first = counted(server, _GENERATED)
        clients = [in_background(_ask_until, server.port, 48 + n, done) for n in range(CLIENTS)]
        _tokens_a_second(server, 3 * window, watched=True)  # to warm up
        earlier_checks, rates = server.metric("canaries_total", reply="answered"), []
        for pair in range(PAIRS):
            order = (True, False) if pair % 2 else (False, True)
            rates.append({each: _tokens_a_second(server, window, watched=each) for each in order})
        checks = server.metric("canaries_total", reply="answered") - earlier_checks
        done.set()
        printed = server.stdout.stat().st_size + server.stderr.stat().st_size
        theirs = sum(client.result() for client in clients)
        ours = counted(server, _GENERATED) - at_first - theirs
    if checks < LEAST_CHECKS:
        raise RuntimeError(f"only {checks:.0f} checks of answers fell into the comparison")
    # A server that had filled its pipe would have waited, and made us look good.
    if printed / (2 * PAIRS) > _PIPE / 2:
        raise RuntimeError("the server prints too much for this method")
    our_rate = ours / (PAIRS * window)
    changes = [100 * ((rate[True] - our_rate) / rate[False] - 1) for rate in rates]
    change, noise = mean_and_noise(changes)
    yield Figure(
        "Tokens a second, with us against without",
        f"{change:+.1f}% ± {noise:.1f}%, with {checks:.0f} checks of answers",
        "within 1%, or the measured noise",
        change >= -max(1, noise),
    )


def _ask_until(port: int, tokens: int, done: threading.Event) -> int:
    """Returns how many tokens it got."""
    total = 0
    body = {"model": MODEL, "prompt": "Hello", "max_tokens": tokens, "ignore_eos": True}
    while not done.is_set():
        status, text = request(port, "/v1/completions", body, timeout=300)
        if status != 200:
            raise RuntimeError(f"a request failed: {text}")
        total += tokens
    return total


def _tokens_a_second(server: RealVllm | Simulated, seconds: float, *, watched: bool) -> float:
    try:
        server.process.send_signal(signal.SIGCONT if watched else signal.SIGSTOP)
        before, began = counted(server, _GENERATED), time.monotonic()
        time.sleep(seconds)
        return (counted(server, _GENERATED) - before) / (time.monotonic() - began)
    finally:
        server.process.send_signal(signal.SIGCONT)
