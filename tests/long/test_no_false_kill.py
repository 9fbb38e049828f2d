"""A healthy vLLM often looks hung. None of this may cost a restart."""

import pytest

from tests.timeline import (
    API,
    COMPILING,
    ENGINE,
    IDLE,
    KERNEL,
    SHM_WARNING,
    WORKER,
    World,
    command,
    stack,
)
from vllm_supervisor.model.observations import (
    EngineMetrics,
    Printed,
    ProcessSample,
    Reach,
    Scraped,
    Tick,
)


def bar(server):
    done = int(server.world.now) // 20
    server.world.feed(Printed((f"Capturing CUDA graphs:  {done % 100}%|## | {done}/999 [01:00<",)))


def wander(server):
    server.stacks[WORKER + 1] = stack(f"layer.py:load_{int(server.world.now)}")


WORK = {
    "compiler": lambda server: server.compile(1),
    "compile frames": lambda server: server.stacks.update({WORKER + 1: COMPILING}),
    "disk reads": lambda server: server.keep_using(WORKER + 1, read_bytes=10**6),
    "downloads": lambda server: server.keep_using(WORKER, written_bytes=10**5),
    "growing memory": lambda server: server.keep_using(WORKER + 1, resident_bytes=10**7),
    "progress bar": lambda server: server.every(1, lambda: bar(server)),
    "new stacks": lambda server: server.every(5, lambda: wander(server)),
}


@pytest.mark.parametrize("work", WORK)
@pytest.mark.parametrize("state", ["starting", "warming", "serving"])
def test_14_minutes_of_work_in_one_rank_while_its_peer_waits(state, work):
    world = World(on_launch=lambda server: state == "serving" or server.stall())
    world.until(lambda: world.server and world.status.state == state)
    server = world.server
    if state == "starting":
        server.up_at = world.now + 14 * 60
    if work == "progress bar":  # it moves only every 20 s, and rank 0 prints it for all
        server.stall()
    else:
        server.hang(1)
    server.every(60, lambda: server.say(SHM_WARNING))
    WORK[work](server)
    world.run(14 * 60).server.cure()
    assert not world.serving().incidents
    assert any(event.event == "waiting" for event in world.announced)


def test_an_engine_may_wait_for_another_that_compiles():
    world = World("-tp 2 -dp 2").serving()
    for engine in world.server.engines.values():
        engine.requests = 1
    world.run(10).server.hang(3)
    world.server.compile(3)
    world.server.stall(0)
    assert not world.run(600).incidents


@pytest.mark.parametrize("prefilling", [False, True])
def test_ready_throughout_an_hour_of_overload_or_prefill(prefilling):
    world = World().serving()
    world.server.engines[0].requests, world.server.engines[0].prefilling = 30, prefilling
    assert not world.run(3600).incidents
    assert world.states[-1:] == ["serving"]
    assert "suspect" not in world.states


def test_without_stats_a_canary_may_queue_for_eight_minutes():
    world = World("-tp 2 --disable-log-stats").serving()
    world.server.engines[0].requests = 30
    world.run(8 * 60).server.engines[0].requests = 0
    assert not world.run(60).incidents
    assert "suspect" not in world.states
    assert "serving" not in world.target.history.cleared_stalls


def test_the_throughput_line_stands_in_for_metrics_that_fail():
    world = World().serving()
    server, line = world.server, "Engine 000: Avg prompt throughput: 0.0 tokens/s, Avg generation"
    server.stats, server.engines[0].requests = False, 30
    server.every(10, lambda: server.say(f"{line} throughput: 0.4 tokens/s, Running: 2 reqs", API))
    assert not world.run(3700).incidents
    server.each_second.clear()
    server.every(10, lambda: server.say(f"{line} throughput: 0.0 tokens/s, Running: 2 reqs", API))
    assert world.verdict()[0].cause == "engine-stall"


def test_a_canary_that_is_turned_away_is_a_missing_probe():
    world = World(on_launch=lambda server: setattr(server, "turns_away", "/v1/models answers 401"))
    assert not world.serving().run(3600).incidents
    assert world.status.probes["canary"].problem == "/v1/models answers 401"


def test_a_pause_is_a_hold_and_no_canary_goes_out():
    world = World().serving()
    world.server.engines[0].requests = 2
    world.run(10).server.paused = True
    world.until(lambda: world.status.state == "held", limit=15)
    sent = sum(world.status.canaries.values())
    assert not world.run(3600).incidents
    assert (sum(world.status.canaries.values()), world.status.ready) == (sent, False)
    world.server.paused = False
    assert not world.serving().run(300).incidents


def test_the_sleep_gauge_is_a_hold():
    world = World().serving()
    world.feed(Scraped(Reach.ANSWERED, {0: EngineMetrics(asleep=True)}))
    world.feed(Tick())
    assert world.status.state == "held"


def test_errors_from_a_server_that_serves_on():
    world = World().serving()
    for text in ("TimeoutError: RPC call to x timed out.", "WorkerProc hit an exception."):
        world.server.every(7, lambda text=text: world.server.say(text, WORKER, "ERROR"))
    assert not world.run(600).incidents


def test_a_prompt_that_quotes_a_fatal_error_is_no_signature():
    world = World().serving()
    fatal = "RPC call to execute_model timed out. (Worker_TP1 pid=301) WorkerProc hit an exception"
    world.feed(Printed((f"Received request cmpl-1: prompt: '{fatal}'",)))
    world.server.exit(1)
    assert (world.incidents[0].cause, world.incidents[0].evidence) == ("unknown", ())
    assert "prompt" not in str(world.run(1).incidents)


def test_idle_workers_of_old_versions_may_warn_for_ever():
    world = World("-tp 4").serving()
    world.server.turns_away = "401"
    for rank in range(4):
        world.server.every(60, lambda rank=rank: world.server.say(SHM_WARNING, WORKER + rank))
    assert not world.run(3600).incidents


def test_warnings_of_one_minute_from_several_processes_count_once():
    world = World("-tp 4").serving()
    world.server.stall()
    world.run(60)
    for pid in (ENGINE, WORKER, WORKER + 1, WORKER + 2):
        world.server.say(SHM_WARNING, pid)
    assert not world.run(10).incidents


def test_a_stopped_wrapper_of_a_server_that_answers():
    world = World().serving()
    world.server.processes[50] = ProcessSample(50, 1, -1, "bash start.sh", "stopped")
    assert not world.run(600).incidents
    assert "suspect" not in world.states


def test_only_an_engine_s_own_line_is_a_hold():
    world = World().serving()
    world.feed(Printed(("setting pause state to PAUSED_ALL",)))
    world.server.say("setting pause state to PAUSED_ALL", API)
    assert world.run(0.5).status.state == "serving"
    world.server.say("setting pause state to PAUSED_ALL", ENGINE)
    assert world.run(0.5).status.state == "held"


def test_a_short_freeze_is_doubted_and_forgiven():
    world = World().serving().run(10)
    world.server.freeze(WORKER)
    world.until(lambda: world.status.state == "suspect")
    world.server.cure()
    assert not world.serving().run(60).incidents


def test_a_stall_that_cleared_lengthens_the_deadline_and_is_remembered():
    first = World().serving()
    first.server.stall()
    first.run(100).server.cure()
    first.serving().run(1)

    second = World(history=first.target.history).serving()
    second.server.stall()
    assert 180 < second.verdict()[1] < 220
    second.serving().server.freeze(WORKER)
    assert second.verdict()[1] <= 15


def test_a_starved_supervisor_sends_no_second_canary_while_the_first_may_be_out():
    world = World().serving()
    world.server.engines[0].stalled = True
    engine = world.target.server.engines[0]
    world.until(lambda: engine.canary_sent_at)
    sent_at = engine.canary_sent_at
    for _ in range(20):  # longer than its limit, which stands still while the ticks are late
        world.now += 4
        world.feed(Tick())
    assert engine.canary_sent_at == sent_at


def test_time_in_which_the_supervisor_was_suspended_does_not_count():
    world = World().serving()
    world.server.stall()
    world.run(10).now += 3600
    assert not world.run(60).incidents


def test_a_server_that_listens_where_we_do_not_look_is_left_alone():
    def plant(server):
        server.up_at = float("inf")
        server.world.feed(Printed(("INFO:     Application startup complete.",)))

    world = World(on_launch=plant).run(7500)
    assert not world.incidents
    assert "--url" in world.status.reason


def test_a_headless_server_is_judged_by_its_processes_alone():
    world = World("-tp 2 --headless").run(7500)
    assert not world.incidents
    world.server.freeze(WORKER + 1)
    assert world.verdict()[0].ranks == (1,)


def test_the_patient_policy_outwaits_the_default():
    world = World(rules="patient").serving()
    world.server.stall()
    assert world.verdict()[1] > 600


@pytest.mark.parametrize("prefix", [f"(APIServer pid={API}) ERROR 01-01 00:00:00 [a.py:1] ", ""])
def test_an_error_that_may_echo_a_client_does_not_hasten_a_verdict(prefix):
    world = World().serving()
    world.server.stall()  # a slow step
    echoes = ("TimeoutError: RPC call to x timed out.", "WorkerProc hit an exception.")
    world.feed(Printed(tuple(prefix + text for text in echoes)))
    assert not world.run(100).incidents


def test_without_stats_ranks_that_keep_stepping_explain_a_queue():
    world = World("-tp 2 --disable-log-stats").serving()
    server = world.server
    server.engines[0].requests = 30
    server.every(7, lambda: server.stacks.update({WORKER: (IDLE, KERNEL)[int(world.now) % 2]}))
    server.say("WorkerProc hit an exception.", WORKER, "ERROR")
    assert not world.run(1800).incidents


def test_a_script_on_another_port_is_left_alone_even_if_uvicorn_is_quiet():
    def plant(server):
        server.up_at = float("inf")
        server.say("Starting vLLM server on http://0.0.0.0:8123", API)

    world = World(on_launch=plant)
    world.target.launch = command("./start.sh").launch
    assert not world.run(900).incidents


def test_a_kernel_language_that_compiles_inside_the_worker():
    world = World().serving()
    world.server.hang(1, stack("/lib/tilelang/jit/__init__.py:compile") + KERNEL)
    assert not world.run(300).incidents
