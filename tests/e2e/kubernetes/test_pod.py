"""The rendered pod on a real Docker Engine, with the simulator in place of vLLM's image."""

import time
from contextlib import suppress

import pytest

from tests.e2e.kubernetes.chart import GROUP, data_of, pod_templates, render
from tests.e2e.kubernetes.pod import Pod
from tests.e2e.lab.caches import ALL, COMPILED
from tests.e2e.lab.engine import Engine
from tests.e2e.real_docker.containers import CURE, RECURRING_HANG
from tests.e2e.real_docker.test_deploy import build
from tests.harness import alive, request, steady
from tests.integration.simulated import QUICK
from vllm_supervisor.simulator.faults import Fault, encode

POLICY = "version: 1\nextends: quick.yaml\n"
LEADER = "chat-group-0.chat-group.default"
SMALL = {
    "vllm": {"args": ["-tp", 2], "shmSize": "64Mi", "resources": {"limits": {"memory": "1Gi"}}},
    "policy": {"text": POLICY, "files": {"quick.yaml": QUICK}},
}


# Not for the session: the engine takes this process into its own network, and the other files here
# expect the machine's.
@pytest.fixture(scope="module")
def engine():
    with Engine() as running:
        build(running, "Dockerfile", "lab-base:1", "vllm-supervisor")
        yield running


@pytest.fixture
def pods(engine, tmp_path):
    """Renders the chart and gives its pods, not yet created."""
    made = []

    def make(*values, faults=(), env=None):
        variables = [{"name": k, "value": v} for k, v in (encode(*faults) | (env or {})).items()]
        manifests = render(SMALL, {"vllm": {"env": variables}}, *values)
        objects = data_of(manifests) | {"vllm-group": {"secret": "sixteen characters or more"}}
        first = len(made)
        for index, template in enumerate(pod_templates(manifests)):
            injected = {"LWS_LEADER_ADDRESS": LEADER, "LWS_WORKER_INDEX": str(index)}
            injected = injected if "LeaderWorkerSet" in manifests else {}
            made.append(Pod(engine, tmp_path, template, objects, f"pod{len(made)}", injected))
        return made[first:]

    yield make
    errors = [event for pod in made for event in pod.events("internal-error")]
    engine.clean()
    assert not errors


def text_of(path):
    with suppress(FileNotFoundError):
        return path.read_text()


def restart(pod, name):
    """SIGKILL, and the restart policy does the rest. Gives the time of the kill."""
    before, killed_at = pod.restarts()[name], time.time()
    pod.kill(name)
    pod.wait_for(lambda: pod.restarts()[name] > before and pod.inspect(name)["State"]["Pid"])
    return killed_at


@pytest.mark.parametrize(
    "values",
    [{"supervisor": {"ptrace": True}}, {"securityContext": {"runAsUser": 2000}}],
    ids=["with-ptrace", "not-as-root"],
)
def test_a_frozen_rank_is_named_and_the_container_lives_on(pods, values):
    [pod] = pods(values)
    ranks = pod.start().wait_for_ranks()
    assert pod.status()["probes"]["processes"] == {"working": True, "problem": None}
    assert pod.ready()
    old = pod.processes()
    assert pod.caches("write") >= COMPILED

    frozen_at = time.time()
    pod.exec("vllm", "kill", "-STOP", ranks[1])
    pod.wait_for(lambda: not pod.ready())
    assert pod.probe("liveness")
    pod.wait_until("serving", restarts=1)
    print(f"from a frozen rank to serving: {time.time() - frozen_at:.1f} s")

    [incident] = pod.incidents()
    assert (incident["cause"], incident["ranks"]) == ("silent-rank", [1])
    frozen = next(process for process in incident["processes"] if process["rank"] == 1)
    assert (frozen["pid"], frozen["status"]) == (ranks[1], "stopped")
    if "supervisor" in values:  # only py-spy reads a stopped process, if ptrace_scope lets it
        assert any("worker_main" in frame for frame in frozen["stack"])
    assert pod.answers()
    assert [process.cmdline()[1] for process in alive(old)] == ["/vllm-supervisor/launcher.py"]
    assert pod.restarts() == {"vllm": 0, "supervisor": 0}


def test_without_py_spy_a_spinning_rank_is_named_through_the_plugin(engine, pods):
    """As in the default pod on a node with Yama."""
    dockerfile = (
        "FROM vllm-supervisor\nRUN rm /opt/vllm-supervisor/bin/py-spy && ! command -v py-spy"
    )
    engine.docker("build", "--network", "none", "--tag", "no-py-spy", "-", input=dockerfile)
    fault = Fault("spin", "step", 1, token="/dev/shm/spin")
    [pod] = pods({"supervisor": {"image": "no-py-spy"}}, faults=[fault])
    pod.start().wait_for_ranks()
    pod.exec("vllm", "touch", fault.token)
    pod.wait_until("serving", restarts=1)
    [incident] = pod.incidents()
    assert (incident["cause"], incident["ranks"]) == ("silent-rank", [1])
    assert "launch_kernel" in incident["reason"]


def test_a_remedy_goes_through_the_launcher_and_outlives_either_container(pods):
    [pod] = pods(faults=[RECURRING_HANG])
    pod.start().wait_until("serving", remedies=["no-p2p"])
    assert [incident["action"] for incident in pod.incidents()] == ["restart", "fallback"]
    assert CURE in pod.exec("vllm", "cat", f"/proc/{pod.status()['pid']}/environ")
    assert pod.launches() == 3
    assert pod.restarts() == {"vllm": 0, "supervisor": 0}

    cured = pod.status()["pid"]
    restart(pod, "supervisor")
    pod.wait_until("serving", remedies=["no-p2p"], pid=cured)

    assert pod.caches("write") == ALL
    pod.replace("vllm")
    pod.wait_until("serving", remedies=["no-p2p"], restarts=3)
    assert pod.answers()
    assert pod.launches() == 1  # in the new container's log
    assert pod.caches("find") == COMPILED
    assert [incident["cause"] for incident in pod.incidents()[2:]] == ["server-killed"]


def test_a_flag_is_edited_kept_on_a_claim_for_the_next_pod_and_reset(pods):
    values = {
        "supervisor": {"stateClaim": "state"},
        "cache": {"volume": {"persistentVolumeClaim": {"claimName": "cache"}}},
        "policy": {"text": POLICY + "causes: {silent-rank: {ladder: [enforce-eager]}}"},
    }
    faults = [Fault("freeze", "first-request", unless="--enforce-eager")]
    [old], [new] = pods(values, faults=faults), pods(values, faults=faults)
    old.start().wait_until("serving", remedies=["enforce-eager"])
    assert old.caches("write") == ALL
    old.stop()

    new.start().wait_until("serving", remedies=["enforce-eager"])
    assert new.launches() == 1
    assert new.caches("find") == ALL
    assert "'enforce_eager': True" in new.logs("vllm")

    new.cli("reset")
    new.wait_for(lambda: "'enforce_eager': None" in new.logs("vllm"))


def test_killing_the_sidecar_drops_no_request(pods):
    # The default policy, so that the times are those that a user would see.
    [pod] = pods({"policy": {"text": "version: 1"}})
    pod.start().wait_until("serving")
    server, processes = pod.status()["pid"], pod.processes()

    with steady(pod.answers) as outcomes:
        for _ in range(3):
            killed_at = restart(pod, "supervisor")
            pod.wait_for(pod.ready)
            print(f"from SIGKILL of the sidecar to /ready: {time.time() - killed_at:.1f} s")
            assert pod.status()["pid"] == server
    print(f"{len(outcomes)} requests, all answered")

    assert pod.processes() == processes
    assert not pod.incidents()
    assert pod.restarts() == {"vllm": 0, "supervisor": 3}


def test_a_rank_that_freezes_while_the_sidecar_is_away_is_named(engine, pods):
    [pod] = pods()
    ranks = pod.start().wait_for_ranks()
    engine.docker("stop", f"{pod.name}-supervisor")
    assert pod.answers()
    pod.exec("vllm", "kill", "-STOP", ranks[1])
    engine.docker("start", f"{pod.name}-supervisor")

    pod.wait_until("serving", restarts=1)
    assert [(each["cause"], each["ranks"]) for each in pod.incidents()] == [("silent-rank", [1])]


def test_failed_is_no_crash_loop(pods):
    [pod] = pods(faults=[Fault("raise", "load", message="the weights are upside down")])
    pod.start().wait_until("failed")
    assert [each["action"] for each in pod.incidents()] == ["restart", "restart", "give-up"]
    assert (pod.probe("liveness"), pod.ready()) == (True, False)
    assert pod.restarts() == {"vllm": 0, "supervisor": 0}

    restart(pod, "vllm")
    pod.wait_for(lambda: pod.logs("vllm").count("waiting for the supervisor's order") == 2)
    # A reload takes the sidecar several rounds, in which it might have launched.
    pod.project("policy", {"policy.yaml": POLICY, "quick.yaml": QUICK})
    pod.wait_for(lambda: pod.events("reload"))
    assert (pod.status()["state"], pod.launches(), len(pod.processes())) == ("failed", 3, 1)

    # Like any fresh supervisor, a restarted sidecar gets one attempt.
    restart(pod, "supervisor")
    pod.wait_for(lambda: len(pod.events("give-up")) == 2)
    assert (pod.status()["state"], pod.launches(), len(pod.incidents())) == ("failed", 4, 4)


def test_a_changed_configmap_is_reloaded_and_a_bad_one_survived(pods):
    def budget(restarts):
        return f"{POLICY}recovery: {{budget: {{restarts: {restarts}}}}}\n"

    [pod] = pods()
    server = pod.start().wait_until("serving", restarts_left=8)["pid"]

    pod.project("policy", {"policy.yaml": budget(5), "quick.yaml": QUICK})
    pod.wait_until("serving", restarts_left=5)
    copy = pod.folder / "state/last-good-policy.yaml"  # made just after the reload
    pod.wait_for(lambda: "restarts: '5'" in (text_of(copy) or ""))

    pod.project("policy", {"policy.yaml": budget("many"), "quick.yaml": QUICK})
    assert "restarts" in pod.wait_for(lambda: pod.report()["reload_problem"])
    restart(pod, "supervisor")
    pod.wait_until("serving", restarts_left=5, pid=server)
    assert "restarts" in pod.report()["reload_problem"]
    metrics = request(pod.port("supervisor"), "/metrics")[1]
    assert "vllm_supervisor_last_reload_successful 0" in metrics

    pod.project("policy", {"policy.yaml": POLICY, "quick.yaml": QUICK})
    pod.wait_until("serving", restarts_left=8, pid=server)
    assert not pod.report()["reload_problem"]
    assert pod.restarts() == {"vllm": 0, "supervisor": 1}


def test_it_waits_for_vllms_container_and_the_pod_stops_cleanly(pods):
    [pod] = pods(env={"VLLM_API_KEY": "a-key-for-vllm-alone"})
    pod.create()  # and vLLM's image is still being pulled
    pod.wait_for(lambda: pod.probe("liveness") and "launcher" in pod.status().get("reason", ""))
    assert not pod.ready()

    pod.run("vllm")
    pod.wait_for_ranks()
    assert pod.status()["probes"]["canary"]["working"]
    assert "a-key-for-vllm-alone" not in pod.logs("supervisor")

    assert pod.stop() == {"vllm": 0, "supervisor": 0}
    assert "Shutting down" in pod.logs("vllm")
    assert not pod.events("verdict")
    assert pod.launches() == 1


def test_observing_leaves_restarts_to_the_kubelet(pods):
    [pod] = pods({"supervisor": {"observe": True}})
    ranks = pod.start().wait_for_ranks()
    server = pod.status()["pid"]

    pod.exec("vllm", "kill", "-STOP", ranks[1])
    pod.wait_for(lambda: pod.events("observed"))
    assert [(each["cause"], each["ranks"]) for each in pod.incidents()] == [("silent-rank", [1])]
    assert (pod.launches(), pod.restarts()["vllm"]) == (1, 0)

    pod.exec("vllm", "kill", "-KILL", server)
    pod.wait_for(lambda: pod.restarts()["vllm"] == 1)
    pod.wait_for(lambda: pod.wait_until("serving")["pid"] != server)
    assert pod.answers()


def test_a_group_of_two_pods_restarts_as_one_with_the_same_remedy(pods):
    leader, worker = both = pods(GROUP, faults=[RECURRING_HANG])
    leader.start(LEADER)
    worker.start()
    leader.wait_until("serving", remedies=["no-p2p"])
    worker.wait_for(worker.ready)
    incidents = [(each["cause"], each["ranks"], each["action"]) for each in leader.incidents()]
    assert incidents == [("silent-rank", [1], "restart"), ("silent-rank", [1], "fallback")]
    for pod in both:
        assert any(CURE.split("=")[0] in process.environ() for process in pod.processes())
        assert pod.restarts() == {"vllm": 0, "supervisor": 0}

    processes = [pod.processes() for pod in both]
    with steady(leader.answers):
        for pod in (worker, leader):
            killed_at = restart(pod, "supervisor")
            pod.wait_for(lambda: leader.ready() and worker.ready())
            print(
                f"from SIGKILL of {pod.name}'s sidecar to both ready: {time.time() - killed_at:.1f} s"
            )
    assert [pod.processes() for pod in both] == processes

    restart(worker, "vllm")
    leader.wait_until("serving", remedies=["no-p2p"], restarts=3)
    assert leader.answers()
    assert leader.restarts()["vllm"] == 0
