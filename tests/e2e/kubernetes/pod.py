"""A rendered pod template on the private Docker Engine: this does the kubelet's part."""

import json
import os
import re
import signal
from itertools import count
from pathlib import Path

import psutil

from tests.e2e.kubernetes.chart import containers, variables_of
from tests.e2e.lab import caches
from tests.e2e.lab.engine import wait_for
from tests.harness import events_in, free_port, request
from tests.integration.simulated import answers

# Like Kubernetes' pause, it holds the namespaces and reaps orphans.
PAUSE = "import signal; signal.signal(signal.SIGCHLD, signal.SIG_IGN); signal.pause()"
NETWORK = "pods"

# A field that the chart gains must be taught to this file, or the tests would prove less.
CONTAINER_FIELDS = {
    *(
        "name",
        "image",
        "command",
        "args",
        "env",
        "envFrom",
        "ports",
        "volumeMounts",
        "securityContext",
    ),
    *("resources", "restartPolicy", "readinessProbe", "livenessProbe"),
}


class Pod:
    """`objects` has the data of ConfigMaps and Secrets by name; `injected`, a webhook's variables."""

    def __init__(self, engine, folder, template, objects, name="pod", injected=None):
        self.engine, self.folder, self.name = engine, folder / name, name
        self.spec, self.containers = template["spec"], containers(template)
        self.objects, self.injected = objects, injected or {}
        self._versions, self._volumes, self._ports = count(), {}, {}

    def create(self, *host_names):
        """The volumes, the sandbox and the init containers."""
        for volume in self.spec["volumes"]:
            self._volumes[volume["name"]] = self._make_volume(volume)
        self._make_sandbox(host_names)
        for container in self.spec["initContainers"]:
            self.run(container["name"])
        return self

    def start(self, *host_names):
        self.create(*host_names).run("vllm")
        return self

    def run(self, name):
        container, sandbox = self.containers[name], f"container:{self.name}"
        assert container.keys() <= CONTAINER_FIELDS
        env = dict(self.injected)
        for variable, value in variables_of(container, self.objects).items():
            env[variable] = _expand(value, env)
        words = [_expand(word, env) for word in container["command"] + container.get("args", [])]
        options = [f"--name={self.name}-{name}", f"--network={sandbox}", f"--ipc={sandbox}"]
        options += [f"--env={key}={value}" for key, value in env.items()]
        options += [f"--memory={_bytes(container['resources']['limits']['memory'])}"]
        options += _security(container["securityContext"])
        if self.spec.get("shareProcessNamespace"):
            options.append(f"--pid={sandbox}")
        for mount in container["volumeMounts"]:
            assert mount.keys() <= {"name", "mountPath", "readOnly"}
            options.append(self._mount(mount["name"], mount["mountPath"], mount.get("readOnly")))
        if container in self.spec["containers"] or container.get("restartPolicy") == "Always":
            options += ["--detach", "--restart=always"]
        self.engine.docker(
            "run", *options, "--entrypoint", words[0], container["image"], *words[1:]
        )

    def replace(self, name):
        """The kubelet's restart, which unlike Docker's keeps none of the container's own files."""
        self.engine.docker("rm", "--force", f"{self.name}-{name}")
        self.run(name)

    def caches(self, verb):
        return caches.in_container(self.engine, f"{self.name}-vllm", verb, self.status()["pid"])

    def stop(self):
        """Sidecars last, as the kubelet does. Gives the exit codes."""
        grace, codes = self.spec["terminationGracePeriodSeconds"], {}
        for name in ("vllm", "supervisor"):
            self.engine.docker("stop", "--time", grace, f"{self.name}-{name}")
            codes[name] = self.inspect(name)["State"]["ExitCode"]
        return codes

    def project(self, volume, files):
        """As the kubelet writes a ConfigMap: a new folder, then one link that is swapped."""
        folder = self.folder / volume
        version = folder / f"..{next(self._versions)}"
        version.mkdir(parents=True)
        for name, text in files.items():
            (version / name).write_text(text)
        old = (folder / "..data").resolve() if (folder / "..data").exists() else None
        (folder / "..data_tmp").symlink_to(version.name)
        (folder / "..data_tmp").replace(folder / "..data")
        for name in files:
            if not (folder / name).is_symlink():
                (folder / name).symlink_to(f"..data/{name}")
        if old:
            for path in old.iterdir():
                path.unlink()
            old.rmdir()

    def kill(self, name):
        """Not `docker kill`, which would also turn the restart policy off."""
        os.kill(self.inspect(name)["State"]["Pid"], signal.SIGKILL)

    def inspect(self, name):
        return self.engine.inspect(f"{self.name}-{name}")

    def restarts(self):
        return {name: self.inspect(name)["RestartCount"] for name in ("vllm", "supervisor")}

    def processes(self):
        """Of the vLLM container, as this machine numbers them."""
        table = self.engine.docker("top", f"{self.name}-vllm", "-o", "pid")
        return {psutil.Process(int(pid)) for pid in table.split()[1:]}

    def exec(self, name, *command):
        return self.engine.docker("exec", f"{self.name}-{name}", *command)

    def cli(self, *arguments):
        return self.exec("supervisor", "vllm-supervisor", *arguments)

    def logs(self, name):
        return self.engine.logs(f"{self.name}-{name}")

    def launches(self):
        return self.logs("vllm").count("vLLM API server version")

    def events(self, name=None):
        return events_in(self.logs("supervisor").split("\n"), name)

    def incidents(self):
        return json.loads(self.cli("incidents", "--json"))

    def probe(self, kind):
        wanted = self.containers["supervisor"][f"{kind}Probe"]["httpGet"]
        try:
            return request(self._ports[wanted["port"]], wanted["path"])[0] == 200
        except ConnectionError:
            return False

    def ready(self):
        return self.probe("readiness")

    def answers(self):
        return answers(self.port("http"))

    def port(self, name):
        declared = (port for each in self.containers.values() for port in each.get("ports", ()))
        return self._ports[next(port["containerPort"] for port in declared if port["name"] == name)]

    def report(self):
        return json.loads(request(self.port("supervisor"), "/api/v1/status")[1])

    def status(self):
        return next(iter(self.report()["targets"]), {})

    def wait_for(self, condition):
        def last_words():
            lines = (line for line in self.logs("vllm").split("\n") if 'HTTP/1.1" 200' not in line)
            status = self.status() if self.probe("liveness") else "the sidecar does not answer"
            return "\n".join(
                ["\n".join(lines)[-4000:], self.logs("supervisor")[-6000:], str(status)]
            )

        return wait_for(condition, 90, last_words)

    def wait_until(self, state, **fields):
        wanted = {"state": state, **fields}.items()
        return self.wait_for(lambda: (now := self.status()).items() >= wanted and now)

    def wait_for_ranks(self, number=2):
        """Serving, with every rank's process known and every probe tried."""

        def settled():
            status = self.wait_until("serving")
            pids = [rank["pid"] for rank in status["ranks"] if rank["pid"]]
            tried = status["probes"]["stacks"]["working"] is not None
            return tried and len(pids) == number and pids

        return self.wait_for(settled)

    def _make_volume(self, volume):
        name = volume["name"]
        match volume:
            case {"emptyDir": {"medium": "Memory", "sizeLimit": size}}:
                settings = ["type=tmpfs", "device=tmpfs", f"o=size={_bytes(size)},mode=1777"]
                options = [f"--opt={setting}" for setting in settings]
                return self.engine.docker("volume", "create", *options, f"{self.name}-{name}")
            case {"emptyDir": _}:
                _open_folder(self.folder / name)
            case {"persistentVolumeClaim": {"claimName": claim}}:
                return _open_folder(self.folder.parent / claim)
            case {"configMap": {"name": source}}:
                self.project(name, self.objects[source])
            case {"secret": {"secretName": source, "items": items}}:
                self.project(name, {i["path"]: self.objects[source][i["key"]] for i in items})
            case _:
                raise AssertionError(f"unknown kind of volume: {volume}")
        return self.folder / name

    def _mount(self, name, path, read_only=False):
        source = self._volumes[name]
        # Without nocopy, Docker would give a volume the mode of the folder that it covers.
        modes = ["ro" if read_only else "rw", *([] if isinstance(source, Path) else ["nocopy"])]
        return f"--volume={source}:{path}:{','.join(modes)}"

    def _make_sandbox(self, host_names):
        if not self.engine.docker("network", "ls", "--quiet", "--filter", f"name={NETWORK}"):
            self.engine.docker("network", "create", NETWORK)
        options = [f"--name={self.name}", "--ipc=shareable", "--memory=64m", f"--network={NETWORK}"]
        options += [f"--network-alias={name}" for name in host_names]
        for container in self.containers.values():
            for port in container.get("ports", ()):
                published = self._ports[port["containerPort"]] = free_port()
                options.append(f"--publish=127.0.0.1:{published}:{port['containerPort']}")
        # Docker empties a tmpfs volume that no container has mounted.
        options += [self._mount(name, f"/held/{name}") for name in self._volumes]
        self.engine.docker("run", "--detach", *options, "lab-base:1", "python3", "-Sc", PAUSE)


def _open_folder(path):
    path.mkdir(parents=True, exist_ok=True)
    path.chmod(0o777)
    return path


def _expand(text, env):
    """Kubernetes would leave an unknown $(NAME) as it is, which in the chart is a mistake."""
    return re.sub(r"\$\$|\$\((\w+)\)", lambda found: env[found[1]] if found[1] else "$", text)


def _bytes(quantity):
    return int(quantity[:-2]) << {"Mi": 20, "Gi": 30}[quantity[-2:]]


def _security(context):
    context = dict(context)
    capabilities = context.pop("capabilities")
    options = [f"--user={context.pop('runAsUser')}:{context.pop('runAsGroup')}"]
    options += [f"--cap-{verb}={name}" for verb, names in capabilities.items() for name in names]
    if not context.pop("allowPrivilegeEscalation"):
        options.append("--security-opt=no-new-privileges")
    if context.pop("readOnlyRootFilesystem", False):
        options.append("--read-only")
    assert context == {"seccompProfile": {"type": "RuntimeDefault"}}  # as is Docker's
    return options
