"""Every hang is found within the default policy's deadline, and blamed on the right rank."""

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
    stack,
)
from vllm_supervisor.model import actions as do
from vllm_supervisor.model.observations import Printed, Reach

FOREVER = float("inf")


def named(incident):
    return incident.cause, list(incident.ranks)


@pytest.fixture(params=[0, 1.5, 3, 4.5, 6, "loaded"])
def world(request):
    """Serving, at each point of the probes' cycles, idle and under load."""
    world = World("-tp 4").serving()
    if request.param == "loaded":
        world.server.engines[0].requests = 6
        return world.run(20)
    return world.run(20 + request.param)


@pytest.mark.parametrize(
    ("pid", "expected"),
    [
        (WORKER + 2, ("silent-rank", [2])),
        (ENGINE, ("engine-stall", [])),
        (API, ("frontend-stall", [])),
    ],
)
def test_a_stopped_process_within_15_s(world, pid, expected):
    world.server.freeze(pid)
    incident, seconds = world.verdict()
    assert named(incident) == expected
    assert seconds <= 15
    assert world.states[-3:] == ["serving", "suspect", "recovering"]


@pytest.mark.parametrize(
    ("pid", "expected"), [(WORKER + 3, ("worker-died", [3])), (ENGINE, ("engine-died", []))]
)
def test_a_process_that_is_gone_within_15_s(world, pid, expected):
    del world.server.processes[pid]
    world.server.stall()
    incident, seconds = world.verdict()
    assert named(incident) == expected
    assert seconds <= 15


def test_a_rank_that_raised_within_15_s(world):
    world.server.say("WorkerProc hit an exception.", WORKER + 1, "ERROR")
    world.server.say("KeyError: 'gate'", WORKER + 1, "ERROR")
    world.server.stall()
    incident, seconds = world.verdict()
    assert named(incident) == ("silent-rank", [1])
    assert incident.evidence[-1].text == "KeyError: 'gate'"
    assert seconds <= 15


@pytest.mark.parametrize(
    ("at", "peers_at"), [(KERNEL, COLLECTIVE), (KERNEL, DEVICE_WAIT), (IDLE, COLLECTIVE)]
)
def test_a_rank_apart_from_its_waiting_peers_within_30_s(world, at, peers_at):
    world.server.hang(2, at, peers_at)
    for rank in range(4):
        world.server.keep_using(WORKER + rank, cpu_seconds=1)  # NCCL spins; that is not work
    incident, seconds = world.verdict()
    assert named(incident) == ("silent-rank", [2])
    assert seconds <= 30


def test_a_rank_that_spins_through_several_functions_is_still_named():
    world = World().serving()
    server, places = world.server, [KERNEL, stack("lock.py:retry") + KERNEL]
    server.hang(1)
    server.every(2, lambda: server.stacks.update({WORKER + 1: places[int(world.now / 2) % 2]}))
    incident, seconds = world.verdict()
    assert named(incident) == ("silent-rank", [1])
    assert seconds <= 30


@pytest.mark.parametrize(
    ("flags", "stacks"),
    [
        ("-tp 2", [COLLECTIVE, COLLECTIVE]),
        ("-tp 2", [DEVICE_WAIT, IDLE]),  # how any slow step looks on GPUs
        ("-tp 4", [KERNEL, KERNEL, KERNEL, COLLECTIVE]),
        ("-pp 2", [KERNEL, COLLECTIVE]),  # stages differ normally
        ("", []),
    ],
)
def test_without_rank_evidence_or_a_known_pace_none_is_blamed_and_it_takes_up_to_120_s(
    flags, stacks
):
    world = World(flags).serving().run(10)
    world.server.stall()
    world.server.stacks = {WORKER + rank: place for rank, place in enumerate(stacks)}
    incident, seconds = world.verdict()
    assert named(incident) == ("engine-stall", [])
    assert 100 < seconds <= 120


def test_without_stacks_a_stall_while_serving_takes_up_to_120_s(world):
    world.server.ptrace = False
    world.server.hang(1)
    incident, seconds = world.verdict()
    assert named(incident) == ("engine-stall", [])
    assert 100 < seconds <= 120


@pytest.mark.parametrize("every", [3, 5, 7])
def test_a_sample_that_misses_a_rank_does_not_delay_its_verdict(every):
    world = World().serving()
    world.server.hang(1)
    threads = world.server.threads

    def missing_some(pids):
        is_missed = world.count(do.SampleStacks) % every == 0
        return threads(pid for pid in pids if not (is_missed and pid == WORKER + 1))

    world.server.threads = missing_some
    incident, seconds = world.verdict()
    assert (incident.cause, incident.ranks) == ("silent-rank", (1,))
    assert seconds <= 30


def test_ranks_are_numbered_across_pipeline_stages_and_engines():
    world = World("-tp 2 -pp 2 -dp 2").serving()
    world.server.hang(7)
    assert named(world.verdict()[0]) == ("silent-rank", [7])


def test_one_hung_engine_is_found_while_the_other_answers():
    world = World("-dp 2").serving()
    world.server.engines[0].requests = 3
    world.server.keep_using(ENGINE, read_bytes=10**8)  # the healthy one's work explains nothing
    world.server.stall(1)
    incident, seconds = world.verdict()
    assert (incident.cause, incident.reason[:9]) == ("engine-stall", "engine 1:")
    assert seconds <= 125


@pytest.mark.parametrize(("ptrace", "deadline"), [(True, 90), (False, 600)])
def test_a_stuck_first_request(ptrace, deadline):
    def plant(server):
        server.stall()
        server.ptrace = ptrace

    world = World(on_launch=plant)
    world.until(lambda: world.status.state == "warming")
    incident, seconds = world.verdict()
    assert named(incident) == ("stuck-first-request", [])
    assert deadline - 15 < seconds <= deadline


@pytest.mark.parametrize(("ptrace", "deadline"), [(True, 180), (False, 600)])
@pytest.mark.parametrize(
    ("last_line", "cause"),
    [("vLLM is using nccl==2.27", "nccl-init-hang"), ("Starting to load model", "startup-stall")],
)
def test_a_start_up_without_work(last_line, cause, ptrace, deadline):
    def plant(server):
        server.up_at, server.ptrace = FOREVER, ptrace
        server.say(last_line, WORKER)
        server.keep_using(WORKER, cpu_seconds=1)
        server.every(60, lambda: server.say(SHM_WARNING))

    incident, seconds = World(on_launch=plant).verdict()
    assert named(incident) == (cause, [])
    assert deadline - 15 < seconds <= deadline


def test_a_start_up_that_only_repeats_itself_is_stalled():
    def plant(server):
        server.up_at = FOREVER
        server.every(1, lambda: server.say(f"Retrying after {server.world.now} s"))
        server.every(1, lambda: server.world.feed(Printed(("Loading:  50%|#  | 1/2 [00:09<",))))

    incident, seconds = World(on_launch=plant).verdict()
    assert incident.cause == "startup-stall"
    assert seconds <= 180


def test_the_third_shm_warning_is_enough_where_nothing_else_can_be_seen():
    world = World("-tp 2 --disable-log-stats").serving()
    server = world.server
    server.ptrace, server.turns_away = False, "401"
    server.stall()
    server.every(60, lambda: server.say(SHM_WARNING))
    incident, seconds = world.verdict()
    assert named(incident) == ("shm-timeout", [])
    assert 179 <= seconds <= 182
    assert len(incident.evidence) == 3


def test_three_shm_warnings_in_the_first_request_are_named_after_that_phase():
    world = World(on_launch=lambda server: (server.stall(), setattr(server, "ptrace", False)))
    world.until(lambda: world.status.state == "warming")
    world.server.every(60, lambda: world.server.say(SHM_WARNING))
    incident, seconds = world.verdict()
    assert named(incident) == ("stuck-first-request", [])
    assert seconds <= 182


@pytest.mark.parametrize("reach", [Reach.SILENT, Reach.REFUSED])
@pytest.mark.parametrize("ptrace", [True, False])
def test_an_api_server_that_stops_responding(reach, ptrace):
    world = World().serving().run(10)
    world.server.reach, world.server.ptrace = reach, ptrace
    incident, seconds = world.verdict()
    assert incident.cause == "frontend-stall"
    assert seconds <= 120


@pytest.mark.parametrize(
    "noise",
    [
        lambda server: server.compile(1, cpu=0.001),  # a compiler that sits idle
        lambda server: server.keep_using(API, read_bytes=10**8, resident_bytes=10**8),
        lambda server: server.keep_using(ENGINE, resident_bytes=10**7),  # requests pile up
        lambda server: server.keep_using(WORKER, read_bytes=1000, resident_bytes=4096),
        lambda server: server.every(1, lambda: server.say('1.2.3.4:5 - "GET / HTTP/1.1" 200', API)),
    ],
)
def test_noise_does_not_put_off_a_verdict(noise):
    world = World().serving().run(10)
    world.server.stall()
    noise(world.server)
    assert world.verdict()[1] <= 120


@pytest.mark.parametrize(
    ("state", "cause", "minutes"),
    [
        ("serving", "engine-stall", 15),
        ("warming", "stuck-first-request", 30),
        ("starting", "startup-stall", 120),
    ],
)
def test_no_explanation_outlasts_the_ceiling(state, cause, minutes):
    world = World(on_launch=lambda server: state == "serving" or server.stall())
    world.until(lambda: world.server and world.status.state == state)
    if state == "starting":
        world.server.up_at = FOREVER
    world.server.hang(1, COMPILING)
    assert not world.run(minutes * 60 - 15).incidents
    incident, seconds = world.verdict()
    assert named(incident) == (cause, [])
    assert seconds <= 30


def test_the_first_fatal_error_names_the_failure():
    world = World().serving()
    world.server.say("Worker proc VllmWorker-1 died unexpectedly", level="ERROR")
    world.server.say("TimeoutError: RPC call to execute_model timed out.", level="ERROR")
    world.server.exit(0)
    assert named(world.incidents[0]) == ("worker-died", [1])


def test_an_exit_with_no_signature_quotes_the_first_exception_since_the_last_advance():
    world = World().serving()
    world.server.say("ValueError: one bad request, long ago", API, "ERROR")
    world.run(30)
    world.server.say("KeyError: 'gate'", level="ERROR")
    world.server.say("RuntimeError: Engine core initialization failed.", API, "ERROR")
    world.server.exit(1)
    assert world.incidents[0].cause == "unknown"
    assert [quote.text for quote in world.incidents[0].evidence] == ["KeyError: 'gate'"]


def test_a_rule_and_a_cause_from_the_user_s_policy():
    rules = """
signatures:
  our-kernel-assert: {match: 'fused_gate: assertion \\d+ failed', cause: our-kernel}
causes:
  our-kernel: {summary: The fused gate kernel failed., restart: never, ladder: [plain-gate]}
remedies:
  plain-gate: {summary: Use the unfused gate., env: {FUSED_GATE: off}}
"""
    world = World(rules=rules).serving()
    world.server.say("fused_gate: assertion 7 failed", WORKER + 1, "ERROR")
    world.server.stall()
    incident, seconds = world.verdict()
    assert named(incident) == ("our-kernel", [1])
    assert seconds <= 15
    assert world.serving().launches[1].env == {"FUSED_GATE": "off"}


def test_with_asynchronous_scheduling_the_wait_is_in_another_thread():
    world = World("-tp 4").serving()
    world.server.hang(2, KERNEL, peers_at=IDLE)
    world.server.other_threads[WORKER] = (stack("threading.py:wait"), DEVICE_WAIT)
    incident, seconds = world.verdict()
    assert named(incident) == ("silent-rank", [2])
    assert seconds <= 30


def test_a_queue_that_fills_up_behind_a_hang_does_not_hide_it():
    world = World("").serving()
    world.server.stall()
    world.run(30).server.turns_away = "503"
    assert world.verdict()[1] <= 90


def test_an_engine_that_freezes_during_a_hold():
    world = World().serving()
    world.server.paused = True
    world.until(lambda: world.status.state == "held")
    world.server.freeze(ENGINE)
    incident, seconds = world.verdict()
    assert incident.cause == "engine-stall"
    assert 120 <= seconds <= 140


@pytest.mark.parametrize("flags", ["-tp 2", "-tp 2 --headless"])
def test_a_lost_rank_is_found_where_no_canary_can_be_sent(flags):
    world = World(flags, on_launch=lambda server: setattr(server, "turns_away", "401")).run(60)
    del world.server.processes[WORKER + 1]
    incident, seconds = world.verdict()
    assert named(incident) == ("worker-died", [1])
    assert seconds <= 15


def test_a_make_that_runs_the_server_is_no_compiler():
    world = World().serving()
    world.server.add(1, 0, "make serve")
    world.server.hang(1)
    world.server.keep_using(WORKER + 1, cpu_seconds=1)
    assert world.verdict()[1] <= 30
