"""The chart in deploy/helm, as the real Helm renders it."""

import os
import subprocess
from pathlib import Path

import yaml

from tests.e2e.lab.engine import CACHE, PROJECT

TOOLS = Path(os.environ.get("KUBE_TOOLS") or CACHE / "kubernetes")
CHART = PROJECT / "deploy/helm/vllm-supervised"
EXAMPLES = PROJECT / "deploy/helm/examples"
REQUIRED = {
    "vllm": {"image": "lab-sim:1", "model": "model"},
    "supervisor": {"image": "vllm-supervisor"},
}
GROUP = {"group": {"nodes": 2, "existingSecret": "vllm-group"}}


def tool(name):
    assert (TOOLS / "complete").exists(), f"run tests/e2e/kubernetes/install {TOOLS}"
    return TOOLS / "bin" / name


def run(name, *arguments, config=os.devnull, check=True, input=None):
    """With no variables of ours, so that it cannot reach a cluster of the developer's."""
    env = {"KUBECONFIG": str(config), "HOME": str(Path(config).parent)}
    argv = [tool(name), *map(str, arguments)]
    done = subprocess.run(argv, env=env, input=input, capture_output=True, text=True, timeout=120)
    assert not (check and done.returncode), f"{argv[1:]}\n{done.stdout}\n{done.stderr}"
    return done


def merged(*layers):
    result = {}
    for layer in layers:
        for key, value in layer.items():
            both = isinstance(value, dict) and isinstance(result.get(key), dict)
            result[key] = merged(result[key], value) if both else value
    return result


def example(name):
    return yaml.safe_load((EXAMPLES / f"{name}.yaml").read_text())


def helm(*arguments, values=(), **options):
    text = yaml.safe_dump(merged(REQUIRED, *values))
    return run("helm", *arguments, "--values", "-", input=text, **options)


def render(*values, release="chat", chart=CHART):
    """The manifests, by kind. As there are several ConfigMaps, those are by name."""
    text = helm("template", release, chart, values=values).stdout
    return {
        each["metadata"]["name"] if each["kind"] == "ConfigMap" else each["kind"]: each
        for each in yaml.safe_load_all(text)
        if each
    }


def data_of(manifests):
    return {name: each["data"] for name, each in manifests.items() if each["kind"] == "ConfigMap"}


def variables_of(container, objects):
    """A later source overrides an earlier one, and `env` overrides them all."""
    variables = {}
    for source in container.get("envFrom", ()):
        variables |= objects[source["configMapRef"]["name"]]
    return variables | {each["name"]: each.get("value", "") for each in container.get("env", ())}


def pod_templates(manifests):
    """The one that takes traffic comes first."""
    if "Deployment" in manifests:
        return [manifests["Deployment"]["spec"]["template"]]
    group = manifests["LeaderWorkerSet"]["spec"]["leaderWorkerTemplate"]
    return [group["leaderTemplate"], group["workerTemplate"]]


def containers(template):
    spec = template["spec"]
    return {each["name"]: each for each in spec["initContainers"] + spec["containers"]}
