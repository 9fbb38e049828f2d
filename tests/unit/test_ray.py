"""Workers that are Ray's and not ours."""

import pytest

from tests.timeline import API, COLLECTIVE, ENGINE, KERNEL, WORKER, World, stack
from vllm_supervisor.model import actions as do
from vllm_supervisor.model import observations as seen

FLAGS = "-tp 2 --distributed-executor-backend ray"
SHARED = "2026-01-01 00:00:00,000\tINFO worker.py:1 -- Connecting to existing Ray cluster at address: a:1..."
OWN = "2026-01-01 00:00:00,000\tINFO worker.py:2 -- Started a local Ray instance."
RAYLET = 7


def on_ray(*lines, fault=None, host=""):
    def plant(server):
        server.world.feed(seen.Printed(tuple(f"(EngineCore pid={ENGINE}) {x}" for x in lines)))
        for rank in (0, 1):
            server.add(WORKER + rank, RAYLET, "ray::RayWorkerProc.run")
            prefix = f"\x1b[36m(RayWorkerProc pid={WORKER + rank}{host * rank})\x1b[0m"
            record = f"INFO 01-01 00:00:00 [a.py:1] world_size=2 rank={rank} local_rank=0"
            server.world.feed(seen.Printed((f"{prefix} (Worker pid={WORKER + rank}) {record}",)))
        if fault:
            fault(server)

    return plant


def asked_for(world):
    return [a.outsiders for a in world.actions if isinstance(a, do.SampleProcesses)][-1]


@pytest.mark.parametrize(
    ("lines", "host", "outsiders"),
    [
        ([SHARED], "", (WORKER, WORKER + 1)),
        ([SHARED], ", ip=10.0.0.2", (WORKER,)),
        ([OWN, SHARED], "", ()),  # an engine joins the cluster that its API server has started
    ],
)
def test_only_a_shared_cluster_s_workers_on_this_machine_are_looked_for(lines, host, outsiders):
    assert asked_for(World(FLAGS, on_launch=on_ray(*lines, host=host)).serving()) == outsiders


@pytest.mark.parametrize(("host", "is_shared"), [("", False), (", ip=10.0.0.2", True)])
def test_a_ray_that_the_launch_s_own_script_starts_is_shared_only_with_other_machines(
    host, is_shared
):
    plant = on_ray(SHARED, host=host, fault=lambda server: server.add(RAYLET, API, "raylet"))
    assert World(FLAGS, on_launch=plant).serving().target.history.shared_ray is is_shared


def test_a_worker_that_ends_is_named():
    world = World(FLAGS, on_launch=on_ray(SHARED)).serving()
    world.server.stall()
    del world.server.processes[WORKER + 1]
    incident, _ = world.verdict()
    assert (incident.cause, incident.ranks) == ("worker-died", (1,))


def test_the_thread_of_a_compiled_graph_counts_and_not_the_main_one():
    world = World(FLAGS, on_launch=on_ray(SHARED)).serving()
    parked, graph = (
        stack("ray/worker.py:main_loop"),
        stack("ray/dag/compiled_dag_node.py:do_exec_tasks"),
    )
    world.server.hang(1, at=parked, peers_at=parked)
    world.server.other_threads = {WORKER: [COLLECTIVE + graph], WORKER + 1: [KERNEL + graph]}
    assert world.verdict()[0].ranks == (1,)
    stacks = {p.rank: p.stack for p in world.run(1).incidents[0].processes}
    assert stacks[1][0].startswith("launch_kernel")


@pytest.mark.parametrize(
    ("cluster", "variable", "env", "version", "is_applied"),
    [
        (OWN, "PYTORCH_ALLOC_CONF", {}, "0.32.0", True),
        (SHARED, "NCCL_P2P_DISABLE", {}, "0.32.0", True),
        (SHARED, "PYTORCH_ALLOC_CONF", {}, "0.32.0", False),
        (SHARED, "NCCL_P2P_DISABLE", {"NCCL_P2P_DISABLE": "0"}, "0.32.0", False),
        (SHARED, "NCCL_P2P_DISABLE", {}, "0.9.0", False),
    ],
)
def test_a_variable_that_would_not_reach_the_workers_is_advice(
    cluster, variable, env, version, is_applied
):
    rules = f"""
remedies: {{ours: {{summary: Ours., env: {{{variable}: "1"}}}}}}
causes: {{nccl-error: {{ladder: [ours, enforce-eager]}}}}
"""

    def fail(server):
        server.say(f"vLLM API server version {version}")
        server.say("RuntimeError: NCCL error: unhandled system error", level="ERROR")
        server.exit(1)

    world = World(FLAGS, rules, on_launch=on_ray(cluster, fault=fail), env=env)
    world.until(lambda: world.status.remedies)
    assert world.status.remedies == (("ours",) if is_applied else ("enforce-eager",))
    advice = " ".join(world.incidents[-1].advice)
    assert (f"not applied: {variable} would not reach" in advice) is not is_applied


def test_a_remedy_s_flags_are_applied_though_what_its_version_adds_would_not_arrive():
    def fail(server):
        server.say("vLLM API server version 0.14.0")
        server.say("RuntimeError: NCCL error: unhandled system error", level="ERROR")
        server.exit(1)

    rules = "causes: {nccl-error: {ladder: [no-custom-all-reduce]}}"
    world = World(FLAGS, rules, on_launch=on_ray(SHARED, fault=fail))
    world.until(lambda: world.status.remedies)
    assert world.status.remedies == ("no-custom-all-reduce",)
    assert "VLLM_ALLREDUCE_USE_SYMM_MEM may not reach" in " ".join(world.incidents[-1].advice)
