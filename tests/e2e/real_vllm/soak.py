"""Half an hour of mixed load. It runs only when it is named: see docs/architecture.md."""

import time
from concurrent.futures import ThreadPoolExecutor
from random import Random

import pytest

from tests.e2e.real_vllm.server import CHAT_MODEL, MODEL, RealVllm

SECONDS = 1800
# Clients at once, and the requests of each. The server runs 8 at a time.
LOADS = [(0, 0), (1, 6), (4, 4), (8, 3), (32, 1), (64, 1)]


def one_client(server, seed, requests):
    random = Random(seed)
    for _ in range(requests):
        prompt = [random.randrange(1000, 9000) for _ in range(random.choice([2, 20, 180]))]
        body = {"model": server.model, "prompt": prompt, "max_tokens": random.choice([1, 16, 60])}
        body |= {"stream": random.random() < 0.5, "temperature": random.choice([0, 1])}
        is_bad = random.random() < 0.05
        status, text = server.call("/v1/completions", body | {"max_tokens": -1} if is_bad else body)
        assert status == (400 if is_bad else 200), text


@pytest.mark.parametrize(("model", "dtype"), [(MODEL, "float32"), (CHAT_MODEL, "bfloat16")])
def test_no_false_verdict_or_warning(tmp_path, report, model, dtype):
    random = Random(model)
    with RealVllm(tmp_path, "--dtype", dtype, "--max-num-seqs", "8", model=model) as server:
        assert server.wait_until("serving")["probes"]["answers"]["working"]
        began, longest = time.monotonic(), 0
        while (now := time.monotonic()) - began < SECONDS:
            clients, requests = random.choice(LOADS)
            with ThreadPoolExecutor(64) as pool:
                seeds = [random.random() for _ in range(clients)]
                for client in [pool.submit(one_client, server, s, requests) for s in seeds]:
                    client.result()
            longest = max(longest, time.monotonic() - now)
            if not clients:
                asked = server.metric("canaries_total", reply="answered")
                server.wait_for(
                    lambda n=asked: server.metric("canaries_total", reply="answered") > n
                )
        report("of load", time.monotonic() - began)
        report("the longest burst", longest)
        report("(a count) clients' requests", server.metric("client_requests_total"))
        report("(a count) checks", server.metric("canaries_total", reply="answered"))
        assert (server.incidents(), server.events("warning")) == ([], [])
        assert server.states() == ["starting", "warming", "serving"]
