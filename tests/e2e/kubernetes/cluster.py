"""A real kube-apiserver and etcd on loopback. With no controller or kubelet, nothing runs."""

import json
import secrets
import subprocess
from contextlib import ExitStack, contextmanager
from itertools import count

from tests.e2e.kubernetes.chart import CHART, helm, run, tool
from tests.e2e.lab.engine import wait_for
from tests.harness import free_port

CUSTOM_KINDS = [
    ("monitoring.coreos.com", "PodMonitor"),
    ("monitoring.coreos.com", "PrometheusRule"),
    ("leaderworkerset.x-k8s.io", "LeaderWorkerSet"),
]


class Cluster:
    def __init__(self, config):
        self.config, self._numbers = config, count()

    def kubectl(self, *arguments, **options):
        return run("kubectl", *arguments, config=self.config, **options)

    def create(self, namespace, *objects, check=True):
        # Not as a List, which kubectl would validate itself instead of asking the server.
        text = "\n".join(map(json.dumps, objects))
        argv = ["create", "--namespace", namespace, "--validate=strict", "--filename", "-"]
        return self.kubectl(*argv, input=text, check=check)

    def get(self, namespace, *what):
        return json.loads(self.kubectl("get", "--namespace", namespace, *what, "-ojson").stdout)

    def install(self, namespace, *values, release="chat", check=True):
        argv = ["upgrade", "--install", "--namespace", namespace, release, CHART]
        return helm(*argv, values=values, config=self.config, check=check)

    def namespace(self, level="baseline"):
        name, labels = f"test-{next(self._numbers)}", {"pod-security.kubernetes.io/enforce": level}
        metadata = {"name": name, "labels": labels}
        self.create(name, {"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})
        return name


@contextmanager
def running_cluster(folder):
    clients, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    port, token, key, log = free_port(), secrets.token_hex(16), folder / "key", folder / "log"
    subprocess.run(["openssl", "genrsa", "-out", key, "2048"], check=True, capture_output=True)
    (folder / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
    cluster = Cluster(folder / "kubeconfig")
    cluster.config.write_text(json.dumps(_kubeconfig(folder, port, token)))
    flags = {
        "etcd": {
            "data-dir": folder / "etcd",
            "listen-client-urls": clients,
            "advertise-client-urls": clients,
            "listen-peer-urls": peers,
            "initial-advertise-peer-urls": peers,
            "initial-cluster": f"default={peers}",
        },
        "kube-apiserver": {
            "etcd-servers": clients,
            "bind-address": "127.0.0.1",
            "advertise-address": "127.0.0.1",
            "endpoint-reconciler-type": "none",
            "secure-port": port,
            "cert-dir": folder / "certs",
            "token-auth-file": folder / "tokens.csv",
            "authorization-mode": "RBAC",
            "service-account-issuer": "https://localhost",
            "service-account-key-file": key,
            "service-account-signing-key-file": key,
            "service-cluster-ip-range": "10.0.0.0/24",
            "disable-admission-plugins": "ServiceAccount",  # no controller makes the default one
        },
    }
    with ExitStack() as stack:
        output = stack.enter_context(log.open("wb"))
        for name, settings in flags.items():
            argv = [tool(name), *(f"--{flag}={value}" for flag, value in settings.items())]
            process = subprocess.Popen(argv, env={}, stdout=output, stderr=output)
            stack.enter_context(process)
            stack.callback(process.kill)
        wait_for(
            lambda: cluster.kubectl("get", "--raw", "/readyz", check=False).returncode == 0,
            seconds=120,
            explain=lambda: log.read_text(errors="replace")[-6000:],
        )
        cluster.create("default", *(_schemaless(*kind) for kind in CUSTOM_KINDS))
        cluster.kubectl("wait", "--for=condition=Established", "crd", "--all", "--timeout=60s")
        yield cluster


def _kubeconfig(folder, port, token):
    authority = str(folder / "certs/apiserver.crt")
    server = {"server": f"https://127.0.0.1:{port}", "certificate-authority": authority}
    return {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "test", "cluster": server}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }


def _schemaless(group, kind):
    """No package offers the operators' own definitions. This one checks the metadata alone."""
    plural = f"{kind.lower()}s"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {
            "name": f"{plural}.{group}",
            "annotations": {"api-approved.kubernetes.io": "unapproved, for tests"},
        },
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
        },
    }
