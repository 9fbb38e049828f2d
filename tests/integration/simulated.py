"""The simulator under the real daemon, with deadlines cut to a second or two."""

import json
import sys

from tests.harness import Daemon, free_port, request
from vllm_supervisor.simulator.faults import encode

QUICK = """
version: 1
probes: {interval: 0.2s, canary_after: 0.3s, idle_canary_every: 0.3s, stacks_after: 0.2s}
hangs:
  rank-stopped: {when: {rank_stopped_for: 0.5s}}
  engine-stopped: {when: {engine_stopped_for: 0.5s}}
  frontend-stopped: {when: {frontend_stopped_for: 0.5s}}
  silent-rank: {when: {rank_apart_for: 1s, unexplained_for: 1s}}
recovery: {backoff: {first: 0s}}
stop: {unready_for: 0.3s, grace: 2s, failed_grace: 0.2s}
"""
GPU = {"SIMULATED_GPU": "1"}
MOE_ON_GPU = GPU | {"SIMULATED_MOE": "1"}


def answers(port):
    status, text = request(port, "/v1/completions", {"max_tokens": 1})
    return status == 200 and json.loads(text)["choices"][0]["text"] == " token"


def python(code):
    return [sys.executable, "-c", code]


def script(folder, command, **options):
    """A command that is not vLLM."""
    return Daemon(folder, command, **{"policy": QUICK, **options})


class Simulated(Daemon):
    def __init__(self, folder, *flags, faults=(), port=None, env=None, **options):
        self.port = port or free_port()
        command = [sys.executable, "-m", "vllm_supervisor.simulator", "serve", "model"]
        env = encode(*faults) | (env or {})
        options = {"policy": QUICK, **options}
        super().__init__(folder, [*command, "--port", self.port, *flags], env=env, **options)

    def answers(self):
        return answers(self.port)
