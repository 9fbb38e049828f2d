"""A server that waits for something outside itself is not hung. Frames and lines are vLLM 0.36's."""

from dataclasses import replace
from itertools import cycle

import pytest

from tests.timeline import (
    API,
    COLLECTIVE,
    COMPILING,
    DEVICE_WAIT,
    ENGINE,
    IDLE,
    KERNEL,
    SHM_WARNING,
    WORKER,
    World,
    command,
    stack,
)
from vllm_supervisor.model.actions import SendCanary
from vllm_supervisor.model.observations import (
    CanaryReturned,
    EngineMetrics,
    FlagsFound,
    PauseChecked,
    Printed,
    Reach,
    Reply,
)
from vllm_supervisor.offline.replay import replay

LOCK = stack("/lib/filelock/_api.py:acquire", "weight_utils.py:download_weights_from_hf")
DOWNLOAD = stack("/lib/huggingface_hub/file_download.py:xet_get")
JOINING = stack(
    "/lib/threading.py:wait", "/lib/huggingface_hub/_snapshot_download.py:snapshot_download"
)
DP_SYNC = stack(
    "vllm/distributed/utils.py:cpu_all_reduce_", "dp_utils.py:sync_cudagraph_and_dp_padding"
)
AT_START = {
    "file lock": LOCK,
    "model hub": stack("/lib/huggingface_hub/utils/_http.py:_http_backoff_base"),
    "weight store": stack("vllm/model_loader/weight_utils.py:runai_safetensors_weights_iterator"),
    "weight cache": stack("vllm/model_loader/ipc_weight_cache_loader.py:_with_startup_wait"),
    "ray cluster": stack("vllm/v1/executor/ray_utils.py:_wait_until_pg_ready"),
}
WHILE_SERVING = {
    "file lock": LOCK,
    "trainer": COLLECTIVE[:1] + stack("vllm/v1/worker/gpu_worker.py:update_weights"),
    "lora adapter": stack("vllm/lora/utils.py:get_adapter_absolute_path"),
    "profiler": stack("vllm/profiler/wrapper.py:_call_stop"),
}
EXTERNAL = ["-dp 8 -dpn 0 -ep", "-dp 16 -dpl 8 -dpr 0 --data-parallel-hybrid-lb -ep"]
PREFILL = """-tp 2 --kv-transfer-config '{"kv_connector": "MooncakeConnector"}'"""


def never_up(server):
    server.up_at = float("inf")


def starting(flags="-tp 2"):
    return World(flags, on_launch=never_up).run(5)


@pytest.mark.parametrize("what", AT_START)
def test_a_start_says_what_it_waits_for(what):
    world = starting()
    world.server.hang(1, AT_START[what])
    # Any kind outlasts the deadlines for a start, 590 s at most here. One shows that it goes on.
    assert not world.run(1800 if what == "file lock" else 660).incidents
    assert world.status.reason == f"rank 1 waits for the {what}"


def test_the_hub_s_own_lock_is_taken_in_a_thread_of_a_pool():
    world = starting()
    world.server.hang(1, JOINING, peers_at=LOCK)
    world.server.other_threads[WORKER + 1] = [LOCK]
    assert not world.run(1800).incidents


def test_a_thread_in_the_background_does_not_cover_for_a_rank_that_spins():
    world = World().serving()
    world.server.hang(1)
    world.server.other_threads[WORKER + 1] = [LOCK]
    assert world.verdict()[1] <= 30


def test_a_lock_that_a_stuck_rank_of_our_own_may_hold_is_no_excuse():
    world = starting()
    world.server.hang(1, DOWNLOAD, peers_at=LOCK)
    assert world.verdict()[1] <= 180


def test_a_wait_that_outlasts_the_ceiling_is_not_blamed_on_the_flags():
    world = World(rules="hangs: {starting-ceiling: {when: {unanswered_for: 5m}}}")
    world.on_launch = lambda server: (never_up(server), server.hang(1, LOCK))
    world.run(1600)
    assert {incident.cause for incident in world.incidents} == {"dependency-stall"}
    assert world.launches == [world.target.launch] * 6


@pytest.mark.parametrize("what", WHILE_SERVING)
def test_a_serving_rank_says_what_it_waits_for(what):
    world = World().serving()
    world.server.hang(1, WHILE_SERVING[what])
    assert not world.run(600).incidents
    assert world.status.reason == f"rank 1 waits for the {what}"


def test_an_api_server_whose_access_log_moves_is_overloaded_and_not_stalled():
    world = World().serving().run(10)
    server, line = world.server, 'INFO:     10.0.0.9:1 - "POST /v1/secret HTTP/1.1" 200 OK'
    server.reach = Reach.SILENT
    server.every(1, lambda: world.feed(Printed((f"(APIServer pid={API}) {line}",))))
    assert not world.run(300).incidents
    assert "suspect" not in world.states
    assert [a.timeout for a in world.actions if isinstance(a, SendCanary)][-1] > 150

    server.each_second.clear()
    incident, seconds = world.verdict()
    assert (incident.cause, seconds <= 120) == ("frontend-stall", True)
    recording = world.recordings[0].recording
    assert replay(recording, world.target.policy).incident.at == incident.at
    assert "secret" not in str(recording.entries)


@pytest.mark.parametrize("sync", [COLLECTIVE, DP_SYNC])
@pytest.mark.parametrize("as_child", [False, True])
def test_one_rank_of_another_engine_compiles_while_an_idle_rank_seems_apart(sync, as_child):
    world = World("-dp 2 -tp 2 -ep").serving()
    server = world.server
    server.hang(0, sync, peers_at=IDLE)
    server.hang(2, KERNEL if as_child else COMPILING, peers_at=IDLE)
    if as_child:
        world.run(18).server.compile(2)
    assert not world.run(600).incidents


def test_an_idle_rank_is_not_blamed_for_a_hang_in_another_engine():
    world = World("-dp 2 -tp 2 -ep").serving()
    world.server.hang(0, COLLECTIVE, peers_at=IDLE)
    world.server.hang(2, KERNEL, peers_at=IDLE)
    assert 1 not in world.verdict()[0].ranks


def faults_and_waits():
    world = World("-tp 2 --enable-fault-tolerance").serving()
    server = world.server
    server.stall()
    server.say("WorkerProc hit an exception.", WORKER, "ERROR")
    world.run(1).server.say(
        "[FT] Busy loop raised RuntimeError. Waiting for recovery.", level="WARNING"
    )
    server.say("[FT] Engine 0 status -> UNHEALTHY:")
    return world


def test_a_fault_tolerant_engine_waits_for_its_orchestrator():
    world = faults_and_waits()
    world.feed(PauseChecked(False))  # it is not paused, and the wait goes on all the same
    assert not world.run(235).incidents
    assert (world.status.ready, world.status.reason) == (False, "it waits for the orchestrator")
    world.server.say("[FT] Engine 0 status -> HEALTHY")
    world.run(20).server.cure()  # the first step after it is slow
    assert not world.serving().run(200).incidents


@pytest.mark.parametrize(
    ("last_words", "within"), [("EngineCore encountered a fatal error.", 15), (None, 920)]
)
def test_an_orchestrator_that_never_comes_does_not_hide_the_failure(last_words, within):
    world = faults_and_waits().run(5)
    if last_words:
        world.server.say(last_words, level="ERROR")
    assert world.verdict()[1] <= within


def test_only_an_engine_can_say_that_it_waits():
    world = World().serving()
    world.server.say("[FT] Busy loop raised RuntimeError. Waiting for recovery.", API, "WARNING")
    assert world.run(1).status.ready


def pin_the_cache(world, **gauges):
    world.server.stall()
    engine = world.server.engines[0]
    engine.metrics = replace(engine.metrics, cache_usage=0.99, requests=9, **gauges)


@pytest.mark.parametrize("ptrace", [True, False])
@pytest.mark.parametrize(("flags", "deferred"), [(PREFILL, 0), ("-tp 2", 8)])
def test_a_scheduler_that_runs_nothing_waits_for_other_servers(flags, deferred, ptrace):
    world = World(flags).serving()
    world.server.ptrace = ptrace
    pin_the_cache(world, running=0, deferred=deferred)
    assert not world.run(560).incidents
    assert "may be waiting for" in world.status.reason
    incident, _ = world.verdict()
    assert (incident.cause, incident.remedies) == ("dependency-stall", ())


@pytest.mark.parametrize(("flags", "running"), [(PREFILL, 1), ("-tp 2", 0)])
def test_any_other_stall_with_a_full_cache_is_a_hang(flags, running):
    world = World(flags).serving()
    pin_the_cache(world, running=running)
    assert world.verdict()[1] <= 120


def test_a_cache_that_fills_and_empties_for_want_of_a_prefill_server_is_no_livelock():
    world = World(PREFILL).serving()
    engine, uses = world.server.engines[0], cycle([0.7, 0.8, 0.9])
    pin_the_cache(world, running=0, deferred=9)
    world.server.every(
        5, lambda: setattr(engine, "metrics", replace(engine.metrics, cache_usage=next(uses)))
    )
    incident, seconds = world.verdict()
    assert (incident.cause, seconds > 560) == ("dependency-stall", True)


def test_a_script_whose_vllm_listens_out_of_our_sight_is_left_alone():
    world = World(on_launch=never_up)
    world.target.launch = command("./start.sh").launch
    world.run(5).feed(FlagsFound(command("docker run image vllm serve m -tp 2").launch))
    world.server.say("Starting vLLM server on http://0.0.0.0:8000", API)
    assert not world.run(900).incidents


@pytest.mark.parametrize("flags", EXTERNAL)
def test_a_start_waits_for_data_parallel_ranks_on_other_nodes(flags):
    world = starting(flags)
    world.server.say("world_size=16 rank=0 local_rank=0")
    assert not world.run(700).incidents  # past every other limit of a start
    assert "data-parallel ranks on other nodes" in world.status.reason


@pytest.mark.parametrize("peer_at", [IDLE, DEVICE_WAIT])
def test_a_compile_on_another_node_is_waited_for(peer_at):
    world = World("-tp 2 -dp 8 -dpn 0 -ep").serving()
    world.server.hang(0, DP_SYNC, peers_at=peer_at)
    world.server.every(60, lambda: world.server.say(SHM_WARNING))
    world.run(560).server.cure()
    assert not world.serving().incidents


def test_a_rank_of_such_a_node_is_still_named_and_gets_no_remedy_alone():
    world = World("-tp 2 -dp 8 -dpn 0 -ep")
    for _ in range(3):
        world.serving().server.hang(1)
        incident, seconds = world.verdict()
        assert (incident.ranks, incident.remedies, seconds <= 30) == ((1,), (), True)
    assert "on every node" in incident.advice[0]


def test_such_a_node_keeps_trying_while_its_peers_are_away():
    def plant(server):
        server.say(
            "TimeoutError: Timed out waiting for engine core processes to start.", API, "ERROR"
        )
        server.exit(1)

    assert len(World(EXTERNAL[0], on_launch=plant).run(600).launches) > 20


def scale_down(world):
    del world.server.processes[ENGINE + 1]
    world.server.stall(1)


@pytest.mark.parametrize("left_in_gauge", [0, 3])
@pytest.mark.parametrize("delay", [0, 1.5, 3, 4.5])
def test_elastic_expert_parallelism_scales_down(delay, left_in_gauge):
    world = World("-dp 2 -ep --enable-elastic-ep").serving()
    world.server.engines[1].requests = left_in_gauge
    scale_down(world.run(10 + delay))
    world.run(9).server.say("[Elastic EP] Scale down completed, new data parallel size: 1", API)
    assert not world.run(400).incidents
    assert (len(world.status.engines), world.status.ready) == (1, True)

    world.server.engines[1].stalled = False
    world.server.say("[Elastic EP] Scale up completed, new data parallel size: 2", API)
    assert len(world.run(10).status.engines) == 2


def test_an_engine_that_was_removed_before_our_time_is_found_out_by_its_canary():
    world = World("-dp 2 -ep --enable-elastic-ep").serving()
    scale_down(world)
    world.feed(CanaryReturned(1, Reply.FAILED, "/v1/completions answers 400", 400))
    assert not world.run(400).incidents


def test_an_elastic_commit_may_take_minutes():
    world = World("-dp 2 -ep --enable-elastic-ep").serving()
    world.server.say("[Elastic EP] Committing prepared reconfiguration")
    world.server.reach = Reach.SILENT
    world.run(590).server.cure()
    world.server.say("setting pause state to UNPAUSED")
    assert not world.serving().incidents


def test_without_the_flag_an_engine_that_ends_has_died():
    world = World("-dp 2 -ep").serving().run(5)
    scale_down(world)
    world.server.say("[Elastic EP] Scale down completed, new data parallel size: 1", API)
    assert world.verdict()[0].cause == "engine-died"


def test_gauges_that_an_older_release_recorded_show_no_idle_scheduler():
    world = World(PREFILL).serving()
    world.server.stall()
    world.server.engines[0].metrics = EngineMetrics(requests=9)
    assert world.verdict()[1] <= 120
