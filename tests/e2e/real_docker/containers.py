"""The simulator in a container, and the real daemon attached to it."""

import json
import time

from tests.e2e.lab.engine import wait_for
from tests.harness import Daemon, free_port, request
from tests.integration.simulated import QUICK, answers
from vllm_supervisor.simulator.faults import Fault, encode

CURE = "NCCL_P2P_DISABLE=1"
# It freezes at the first request of every start, until the ladder's first rung is applied.
RECURRING_HANG = Fault("freeze", "first-request", unless=CURE)
SERVE = ("vllm", "serve", "model", "--host", "0.0.0.0", "-tp", "2")


class Server:
    """`docker run OPTIONS IMAGE COMMAND`, with port 8000 published on loopback."""

    def __init__(self, engine, *options, name="vllm", faults=(), image="lab-sim:1", command=SERVE):
        self.engine, self.name, self.port = engine, name, free_port()
        variables = [f"--env={name}={value}" for name, value in encode(*faults).items()]
        self._run = ["run", "-d", "--name", name, "-m", "1g", *variables, *options]
        if not any(str(option).startswith("--network=host") for option in options):
            self._run += ["-p", f"127.0.0.1:{self.port}:8000"]
        self.create(image, command)

    def create(self, image="lab-sim:1", command=SERVE):
        self.engine.docker(*self._run, image, *command)

    def docker(self, verb, *options):
        return self.engine.docker(verb, *options, self.name)

    def inspect(self):
        return self.engine.inspect(self.name)

    def life(self):
        """Changes if it is restarted or replaced."""
        now = self.inspect()
        return now["Id"], now["State"]["StartedAt"]

    def is_running(self):
        return self.inspect()["State"]["Running"]

    def answers(self):
        return answers(self.port)

    def up(self):
        wait_for(lambda: request(self.port, "/health")[0] == 200)
        return self


def attached(folder, engine, *options, name="vllm", policy="", url=None, **more):
    return supervisor(
        folder, url or engine.url, "--container", name, *options, policy=policy, **more
    )


def supervisor(folder, url, *options, policy="", **more):
    (folder / "quick.yaml").write_text(QUICK)
    policy, env = f"version: 1\nextends: quick.yaml\n{policy}", {"DOCKER_HOST": url}
    return Daemon(folder, (), options=options, policy=policy, env=env, patience=90, **more)


def names(engine):
    return sorted(engine.docker("ps", "-a", "--format", "{{.Names}}").split())


def starts(engine, name="vllm", since="0"):
    """How often the engine has started a container of this name."""
    # `--until 0s` would be rounded down to a whole second, and miss a start just made.
    window = ["--since", since, "--until", f"{time.time():.6f}"]
    filters = ["--filter", f"container={name}", "--filter", "event=start"]
    return len(engine.docker("events", *window, *filters, "--format", "{{.ID}}").split())


def differences(before, after, path=""):
    """Between two outputs of inspect, leaving out what names one container rather than another."""
    if not path:
        before, after = _comparable(before), _comparable(after)
    if isinstance(before, dict) and isinstance(after, dict):
        keys = before.keys() | after.keys()
        found = (differences(before.get(k), after.get(k), f"{path}.{k}") for k in keys)
        return {where: pair for each in found for where, pair in each.items()}
    return {} if (before or None) == (after or None) else {path[1:]: (before, after)}


def _comparable(document):
    text = json.dumps(document).replace(document["Id"], "ID").replace(document["Id"][:12], "ID")
    document = json.loads(text)
    for key in ("Created", "State", "GraphDriver", "RestartCount", "ExecIDs", "Args"):
        del document[key]
    document["Mounts"] = {
        mount["Destination"]: (mount["Type"], mount.get("Name") or mount["Source"], mount["RW"])
        for mount in document["Mounts"]
    }
    settings = document["NetworkSettings"]
    document["NetworkSettings"] = {
        "Ports": settings["Ports"],
        **{
            name: {"Aliases": sorted(each["Aliases"] or ()), "IPAMConfig": each["IPAMConfig"]}
            for name, each in settings["Networks"].items()
        },
    }
    return document
