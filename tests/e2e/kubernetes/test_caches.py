"""On which volume each cache lands, for the values that users have. test_pod.py writes to them."""

import shutil
from pathlib import PurePosixPath

import pytest
import yaml

from tests.e2e.kubernetes.chart import (
    CHART,
    GROUP,
    containers,
    data_of,
    example,
    merged,
    pod_templates,
    render,
    variables_of,
)
from tests.e2e.lab.caches import ALL, COMPILED, folders

CLAIM = {"cache": {"volume": {"persistentVolumeClaim": {"claimName": "kernels"}}}}
NOT_ROOT = {"securityContext": {"runAsUser": 2000}}
OURS = "vllm-supervisor-cache"


def mounted(path, **options):
    return {
        "vllm": {"volumeMounts": [{"name": "own", "mountPath": path, **options}]},
        "pod": {"volumes": [{"name": "own", "persistentVolumeClaim": {"claimName": "own"}}]},
    }


def env(**variables):
    return {"vllm": {"env": [{"name": name, "value": value} for name, value in variables.items()]}}


def places(*values, home="/root", **options):
    """For each pod, {cache: (volume, folder)}. The volume is None in the container's own files."""
    manifests = render(*values, **options)
    objects = data_of(manifests) | {"paths": {"VLLM_CACHE_ROOT": "/data/vllm"}}
    for template in pod_templates(manifests):
        vllm = containers(template)["vllm"]
        mounts = {mount["mountPath"].rstrip("/"): mount["name"] for mount in vllm["volumeMounts"]}
        assert set(mounts.values()) <= {volume["name"] for volume in template["spec"]["volumes"]}

        def volume_of(folder, mounts=mounts):
            above = map(str, [folder, *PurePosixPath(folder).parents])
            return next((mounts[path] for path in above if path in mounts), None)

        found = folders({"HOME": home} | variables_of(vllm, objects))
        yield {name: (volume_of(folder), folder) for name, folder in found.items()}


def on(volume, names):
    return dict.fromkeys(names, volume)


CASES = {
    "defaults": ({}, on(OURS, COMPILED)),
    "group": (GROUP, on(OURS, COMPILED)),
    "not root": (NOT_ROOT, on(OURS, COMPILED)),
    "claim": (merged(GROUP, CLAIM), on(OURS, ALL)),
    "off": ({"cache": {"enabled": False}}, {}),
    "single-node": (example("single-node"), on("cache", ALL)),
    "leader-worker-set": (example("leader-worker-set"), on("cache", ALL)),
    "example with a claim": (merged(example("single-node"), CLAIM), on(OURS, ALL)),
    "example, not root": (merged(example("single-node"), NOT_ROOT), on(OURS, COMPILED)),
    "own .cache": (mounted("/root/.cache/"), on("own", ALL)),
    "own .cache, not root": (merged(mounted("/home/vllm/.cache"), NOT_ROOT), on("own", ALL)),
    "own home, not root": (merged(mounted("/home/vllm"), NOT_ROOT), on("own", ALL)),
    "own .cache, another home": (mounted("/home/vllm/.cache"), on("own", ALL)),
    "own HOME": (merged(mounted("/data"), env(HOME="/data/home")), on("own", ALL)),
    "own XDG_CACHE_HOME": (merged(mounted("/data"), env(XDG_CACHE_HOME="/data/c")), on("own", ALL)),
    "own models": (mounted("/root/.cache/huggingface"), on(OURS, COMPILED) | {"models": "own"}),
    "own models and a claim": (merged(mounted("/root/.cache/huggingface/hub"), CLAIM), on(OURS, COMPILED) | {"models": "own"}),
    "own Triton": (mounted("/root/.triton/cache"), on(OURS, COMPILED) | {"triton": "own"}),
    "own variable": (merged(mounted("/data"), env(TRITON_CACHE_DIR="/data/t")), on(OURS, COMPILED) | {"triton": "own"}),
    "own envFrom": (merged(mounted("/data"), {"vllm": {"envFrom": [{"configMapRef": {"name": "paths"}}]}}), on(OURS, COMPILED) | {"vllm": "own"}),
    "read-only .cache": (mounted("/root/.cache", readOnly=True), on(OURS, ALL) | on("own", ["models", "vllm", "flashinfer"])),
}  # fmt: skip


@pytest.mark.parametrize("case", CASES)
def test_each_cache_is_on_a_volume_and_none_leaves_the_users(case):
    values, expected = CASES[case]
    home = "/home/vllm" if case.endswith(("not root", "another home")) else "/root"
    [before, *_] = places(values, {"cache": {"enabled": False, "volume": None}}, home=home)
    for after in places(values, home=home):
        assert {name: volume for name, (volume, _) in after.items() if volume} == expected
        kept = {name: place for name, place in before.items() if place[0] == "own"}
        assert kept.items() <= after.items()


def test_the_defaults_of_a_chart_without_the_new_values_will_do(tmp_path):
    """That is what `helm upgrade --reuse-values` renders with."""
    chart = shutil.copytree(CHART, tmp_path / "chart")
    defaults = yaml.safe_load((chart / "values.yaml").read_text())
    del defaults["cache"], defaults["monitoring"]["runbookUrl"]
    (chart / "values.yaml").write_text(yaml.safe_dump(defaults))
    rules = {"monitoring": {"rules": True}}
    assert render(rules, chart=chart) == render(rules)
