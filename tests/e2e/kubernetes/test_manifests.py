"""What the chart renders, and what a real API server makes of it."""

import re

import pytest
import yaml

from tests.e2e.kubernetes.chart import (
    CHART,
    GROUP,
    containers,
    example,
    helm,
    merged,
    pod_templates,
    render,
    run,
)
from tests.e2e.kubernetes.cluster import running_cluster
from tests.e2e.lab.engine import PROJECT

PTRACE = {"supervisor": {"ptrace": True}}
NO_RDMA = {"securityContext": {"capabilities": {"add": []}}}
MONITORED = {"monitoring": {"podMonitor": True, "rules": True, "labels": {"release": "stack"}}}
EVERY_VALUE = {
    "replicas": 3,
    "vllm": {
        "port": 8080,
        "envFrom": [{"secretRef": {"name": "keys"}}],
        "lifecycle": {"preStop": {"sleep": {"seconds": 5}}},
    },
    "supervisor": {
        "env": [{"name": "TZ", "value": "UTC"}],
        "volumeMounts": [{"name": "hooks", "mountPath": "/hooks"}],
    },
    "cache": {"volume": {"persistentVolumeClaim": {"claimName": "cache"}}},
    "policy": {"existingConfigMap": "mine"},
    "service": {"type": "NodePort", "port": 80, "annotations": {"team": "a"}},
    "strategy": {"rollingUpdate": {"maxSurge": 0, "maxUnavailable": 1}},
    "pod": {
        "labels": {"team": "a"},
        "annotations": {"team": "a"},
        "volumes": [{"name": "hooks", "configMap": {"name": "hooks"}}],
        "spec": {"nodeSelector": {"gpu": "h100"}},
    },
}
SHAPES = {
    "defaults": {},
    "single-node": merged(example("single-node"), MONITORED),
    "leader-worker-set": merged(example("leader-worker-set"), NO_RDMA, MONITORED),
    "observe": {"supervisor": {"observe": True}},
    "state-claim": {"supervisor": {"stateClaim": "state"}},
    "every-value": EVERY_VALUE,
}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with running_cluster(tmp_path_factory.mktemp("cluster")) as running:
        yield running


def pods(manifests):
    """As a controller would make them. Pod Security refuses pods only, never their templates."""
    return [
        merged(template, {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": f"pod-{index}"}})
        for index, template in enumerate(pod_templates(manifests))
    ]


@pytest.mark.parametrize("shape", SHAPES)
def test_it_is_accepted_and_its_pods_pass_the_baseline_level(cluster, shape):
    manifests, namespace = render(SHAPES[shape]), cluster.namespace("baseline")
    for manifest in manifests.values():
        manifest["metadata"]["namespace"] = namespace
    done = cluster.create(namespace, *manifests.values(), *pods(manifests))
    assert not done.stderr


@pytest.mark.parametrize("shape", ["single-node", "leader-worker-set"])
def test_with_ptrace_the_pods_need_the_privileged_level(cluster, shape):
    wanted, baseline = pods(render(SHAPES[shape], PTRACE)), cluster.namespace("baseline")
    refusal = cluster.create(baseline, *wanted, check=False).stderr
    assert refusal.count('container "supervisor" must not include "SYS_PTRACE"') == len(wanted)
    assert not cluster.get(baseline, "pods")["items"]

    privileged = cluster.namespace("privileged")
    cluster.install(privileged, SHAPES[shape], PTRACE)
    cluster.create(privileged, *wanted)


def test_the_example_for_two_nodes_may_lock_memory_and_needs_the_privileged_level(cluster):
    wanted = pods(render(example("leader-worker-set")))
    for pod in wanted:
        for name in ("vllm", "supervisor"):  # the sidecar reads only a process that has no more
            capabilities = containers(pod)[name]["securityContext"]["capabilities"]
            assert capabilities == {"drop": ["ALL"], "add": ["IPC_LOCK"]}
    refusal = cluster.create(cluster.namespace("baseline"), *wanted, check=False).stderr
    assert refusal.count('must not include "IPC_LOCK"') == len(wanted)
    cluster.create(cluster.namespace("privileged"), *wanted)


def test_as_another_user_the_pod_passes_the_restricted_level(cluster):
    user = {"securityContext": {"runAsUser": 2000, "runAsNonRoot": True}}
    cluster.create(cluster.namespace("restricted"), *pods(render(user)))


def test_the_api_server_would_notice_a_misspelt_field(cluster):
    wanted = pods(render({"pod": {"spec": {"nodeSelecter": {"gpu": "h100"}}}}))
    refusal = cluster.create(cluster.namespace(), *wanted, check=False).stderr
    assert 'unknown field "spec.nodeSelecter"' in refusal


def test_a_new_policy_does_not_replace_the_pods(cluster):
    namespace = cluster.namespace()
    cluster.install(namespace)
    text, base = "version: 1\nextends: base.yaml\nhangs: {silent-rank: null}\n", "version: 1\n"
    cluster.install(namespace, {"policy": {"text": text, "files": {"base.yaml": base}}})

    files = cluster.get(namespace, "configmap/chat-policy")["data"]
    assert files == {"policy.yaml": text, "base.yaml": base}
    assert cluster.get(namespace, "deployment/chat")["metadata"]["generation"] == 1


def test_the_service_selects_the_leader_and_the_monitor_every_node(cluster):
    manifests, namespace = render(GROUP, MONITORED), cluster.namespace()
    cluster.create(namespace, *pods(manifests))

    def selected(labels):
        selector = ",".join(f"{name}={value}" for name, value in labels.items())
        found = cluster.get(namespace, "pods", "--selector", selector)["items"]
        return [pod["metadata"]["name"] for pod in found]

    assert selected(manifests["Service"]["spec"]["selector"]) == ["pod-0"]
    assert selected(manifests["PodMonitor"]["spec"]["selector"]["matchLabels"]) == [
        "pod-0",
        "pod-1",
    ]


def test_a_second_release_cannot_repeat_the_rules(cluster):
    namespace = cluster.namespace()
    cluster.install(namespace, MONITORED)
    refusal = cluster.install(namespace, MONITORED, release="code", check=False).stderr
    assert 'PrometheusRule "vllm-supervisor"' in refusal
    cluster.install(namespace, {"monitoring": {"podMonitor": True}}, release="code")


def test_the_rules_are_those_of_the_compose_example_also_in_a_packaged_chart(tmp_path):
    rules = yaml.safe_load((PROJECT / "deploy/prometheus/alerts.yml").read_text())
    run("helm", "package", CHART, "--destination", tmp_path)
    for chart in (CHART, *tmp_path.glob("*.tgz")):
        assert render(MONITORED, chart=chart)["PrometheusRule"]["spec"] == rules


def test_one_value_gives_every_alert_its_link_and_helm_asks_for_it(cluster):
    address = "https://git.example/docs/runbook.md?a=$1&b"
    linked = {"monitoring": {"runbookUrl": address}}
    [group] = render(MONITORED, linked)["PrometheusRule"]["spec"]["groups"]
    links = {r["alert"]: r["annotations"]["runbook_url"] for r in group["rules"] if "alert" in r}
    assert links
    assert links == {name: f"{address}#{name.lower()}" for name in links}

    namespace = cluster.namespace()
    assert "monitoring.runbookUrl" in cluster.install(namespace, MONITORED).stdout
    assert "monitoring.runbookUrl" not in cluster.install(namespace, MONITORED, linked).stdout


def test_the_monitor_scrapes_the_sidecar_under_the_job_that_the_rules_name():
    manifests = render(MONITORED)
    [endpoint] = manifests["PodMonitor"]["spec"]["podMetricsEndpoints"]
    sidecar = containers(pod_templates(manifests)[0])["supervisor"]
    assert {"name": endpoint["port"], "containerPort": 9847} in sidecar["ports"]
    written = {step.get("targetLabel"): step for step in endpoint["relabelings"]}
    rules = (CHART / "alerts.yml").read_text()
    assert set(re.findall(r'job="([^"]+)"', rules)) == {written["job"]["replacement"]}
    assert "__meta_kubernetes_pod_name" in written["instance"]["sourceLabels"]


def test_kubernetes_is_left_nothing_to_restart_vllm_for():
    manifests = render(GROUP)
    group = manifests["LeaderWorkerSet"]
    assert group["spec"]["leaderWorkerTemplate"]["restartPolicy"] == "None"
    assert group["spec"]["startupPolicy"] == "LeaderCreated"
    assert group["metadata"]["name"] != manifests["Service"]["metadata"]["name"]
    for template in pod_templates(manifests):
        assert not [key for key in containers(template)["vllm"] if key.endswith("Probe")]
        assert template["spec"]["automountServiceAccountToken"] is False


def test_numbers_and_maps_among_the_flags_become_words():
    flags = ["--max-model-len", 1048576, "--gpu-memory-utilization", 0.85, "-cc", {"mode": 3}]
    [template] = pod_templates(render({"vllm": {"args": [*flags, '--x={"a": 1}']}}))
    words = containers(template)["vllm"]["args"][-7:]
    assert (words[1], words[3], *words[5:]) == ("1048576", "0.85", '{"mode":3}', '--x={"a": 1}')


BAD_VALUES = [
    ({"vllm": {"model": ""}}, "set vllm.model"),
    ({"vllm": {"image": ""}}, "set vllm.image"),
    ({"supervisor": {"image": ""}}, "set supervisor.image"),
    ({"supervisor": {"ptrase": True}}, "'ptrase' not allowed"),
    ({"vllm": {"args": "-tp 2"}}, "'/vllm/args': got string, want array"),
    ({"vllm": {"args": ["-tp 2"]}}, '"-tp 2" is several words'),
    ({"vllm": {"args": ["--port=80"]}}, "the chart sets --port; use vllm.port"),
    ({"vllm": {"args": ["--node_rank", 1]}}, "the chart sets --node-rank; use group.nodes"),
    ({"vllm": {"port": 9847}}, "are the supervisor's"),
    ({"vllm": {"shmSize": "16g"}}, "'/vllm/shmSize'"),
    ({"monitoring": {"runbookUrl": "docs/runbook.md"}}, "'/monitoring/runbookUrl'"),
    ({"cache": {"volume": {"claimName": "cache"}}}, "'/cache/volume/claimName'"),
    ({"cache": {"enabled": False, "volume": {"emptyDir": {}}}}, "needs cache.enabled"),
    ({"group": {"nodes": 0}}, "'/group/nodes'"),
    ({"group": {"nodes": 2}}, "set group.existingSecret"),
    ({**GROUP, "supervisor": {"observe": True}}, "a group cannot only observe"),
    ({**GROUP, "strategy": {"type": "Recreate"}}, "strategy is for a Deployment"),
    ({**PTRACE, "securityContext": {"runAsUser": 2000}}, "only root gets an added capability"),
    ({"securityContext": {"runAsUser": None}}, "missing property 'runAsUser'"),
    ({"replicas": 2, "supervisor": {"stateClaim": "state"}}, "is for a single pod"),
    ({"policy": {"text": {"version": 1}}}, "'/policy/text': got object, want string"),
    ({"policy": {"files": {"policy.yaml": ""}}}, "as policy.text"),
    ({"pod": {"spec": {"shareProcessNamespace": False}}}, "the chart sets shareProcessNamespace"),
]


@pytest.mark.parametrize(("values", "message"), BAD_VALUES, ids=[case[1] for case in BAD_VALUES])
def test_a_bad_value_is_explained(values, message):
    done = helm("template", "chat", CHART, values=[values], check=False)
    assert done.returncode
    assert message in done.stderr


def test_a_name_too_long_for_a_group_is_explained():
    done = helm("template", "a" * 43, CHART, values=[GROUP], check=False)
    assert "42 characters at most" in done.stderr
