"""A small model on a real vLLM, named by the variable VLLM."""

import json
import os
import shutil
import time
from contextlib import contextmanager, suppress
from http.client import HTTPException
from pathlib import Path
from threading import Event

import psutil

from tests.harness import (
    Daemon,
    alive,
    as_script,
    cli,
    free_port,
    in_background,
    request,
    shm_files_of,
)
from vllm_supervisor.simulator.faults import encode

MODEL = "distilbert/distilgpt2"
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PLANT = Path(__file__).with_name("plant")
SMALL = ("--enforce-eager", "--dtype", "float32", "--kv-cache-memory-bytes", "100M")
ENV = {
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "TORCHDYNAMO_DISABLE": "1",  # even an eager server compiles its sampler, for a quarter of a start
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "PYTHONPATH": f"{PLANT}:{Path(__file__).parents[3] / 'supervisor'}",
}


def vllm_command():
    command = shutil.which(os.environ.get("VLLM", ""))
    assert command, "set VLLM to a `vllm` command, or run `make test-vllm`"
    return command


@contextmanager
def steady_traffic(server, clients=2):
    """Clients that keep asking, whatever they get and also while the server restarts."""
    path, body = "/v1/completions", {"prompt": "Once upon a time", "max_tokens": 16}
    if "cross-encoder" in server.model:
        path, body = "/v1/score", {"text_1": "Who?", "text_2": "Nobody."}
    elif "sentence" in server.model:
        path, body = "/v1/embeddings", {"input": "Once upon a time"}
    ended = Event()

    def ask():
        while not ended.wait(0.2):
            with suppress(OSError, HTTPException):
                server.call(path, body | {"model": server.model}, timeout=60)

    for _ in range(clients):
        in_background(ask)
    try:
        yield
    finally:
        ended.set()


class RealVllm(Daemon):
    def __init__(
        self,
        folder,
        *flags,
        model=MODEL,
        faults=(),
        env=None,
        key=None,
        policy=None,
        options=(),
        port=None,
        in_script=False,
        **more,
    ):
        self.port, self.model = port or free_port(), model
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}
        command = [vllm_command(), "serve", model, "--host", "127.0.0.1", "--port", self.port]
        command += ["--max-model-len", "256" if model != MODEL else "512"]
        command += [*SMALL, *flags]
        command += ["--api-key", key] if key else []
        command += ["--worker-cls", "planted_worker.PlantedWorker"] if faults else []
        command = [as_script(folder, command)] if in_script else command
        env = ENV | encode(*faults) | (env or {})
        self._policy = ("--policy", folder / "policy.yaml") if policy else ()
        super().__init__(
            folder, command, env=env, policy=policy, options=options, patience=600, **more
        )

    def call(self, path, body=None, headers=None, timeout=600):
        return request(self.port, path, body, self._headers | (headers or {}), timeout)

    def complete(self, tokens=2, prompt="Hello", **options):
        """The number of tokens that came back."""
        body = {"model": MODEL, "prompt": prompt, "max_tokens": tokens, "ignore_eos": True}
        status, text = self.call("/v1/completions", body, **options)
        assert status == 200, text
        return json.loads(text)["usage"]["completion_tokens"]

    def gauge(self, name):
        lines = self.call("/metrics")[1].splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(f"vllm:{name}{{"))

    def survive(self, strike, report):
        """Do harm to a serving server, and see it through to a clean recovery."""
        workers = self.wait_for_ranks(2)
        number = len(self.incidents()) + 1
        tree = psutil.Process(self.status()["pid"])
        processes = [tree, *tree.children(recursive=True)]
        shm_files = shm_files_of(processes)
        assert shm_files

        strike(workers)
        struck_at = time.time()
        incident = self.wait_for_incident(number)
        assert not self.ready()
        report(f"verdict ({incident['cause']}, {incident['rule']})", incident["at"] - struck_at)
        incident = self.wait_for_incident(number, "recovered")
        report("serving again", incident["ended_at"] - struck_at)

        replayed = cli("replay", number, "--json", "--state-dir", self.state_dir, *self._policy)
        assert json.loads(replayed.stdout)["same"], replayed.stdout
        assert self.complete() == 2
        assert not alive(processes)
        assert not [path for path in shm_files if path.exists()]
        return incident
