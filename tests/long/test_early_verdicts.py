"""Verdicts from a server's own pace, for ranks as they stand on a GPU, and at start-up."""

from dataclasses import replace

import pytest

from tests.answering import AnsweringWorld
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
    policy,
    stack,
)
from vllm_supervisor.model.actions import SendCanary
from vllm_supervisor.model.incident import Checkpoint
from vllm_supervisor.offline.replay import replay

BATCH = "Chunked prefill is enabled with max_num_batched_tokens={}."
IN_KERNEL = "launch_kernel at attention.py:1"
OTHER_LAUNCH = stack("linear.py:gemm") + KERNEL[1:]
DP_SYNC = stack("vllm/v1/worker/gpu/dp_utils.py:sync_cudagraph_and_dp_padding") + KERNEL[1:]


def paced(flags="", *lines, step_seconds=0.01, **options):
    """A serving server that has logged its batch limit. A canary takes half a second."""

    def plant(server):
        server.step_seconds = step_seconds
        for line in lines or [BATCH.format(2048)]:
            server.say(line)

    return AnsweringWorld(flags, on_launch=plant, **options).serving().run(4)


def hang(world, stacks, others=None):
    """Stall the engines of these processes, with a client's request in each."""
    server = world.server
    for pid in stacks:
        index = pid - ENGINE if pid < WORKER else (pid - WORKER) // server.size
        server.engines[index].requests = 1
    world.run(4)
    server.stacks, server.other_threads = dict(stacks), others or {}
    for engine in server.engines.values():
        engine.stalled = bool(engine.requests)
    return world


def ranks(*stacks):
    return {WORKER + rank: place for rank, place in enumerate(stacks)}


def engines(*stacks):
    return {ENGINE + index: place for index, place in enumerate(stacks)}


WAITS = {WORKER: (DEVICE_WAIT,)}  # rank 0's output thread
ON_DEVICE = "rank 0 waits for the device in"
# The flags, the stacks of main and other threads, and the cause, ranks and words of the verdict.
SHAPES = {
    "one rank": ("", engines(KERNEL), {}, "engine-stall", (0,), f"engine 0 is in {IN_KERNEL}"),
    "one rank's device": ("", engines(DEVICE_WAIT), {}, "engine-stall", (0,), "engine 0 waits for"),
    "one engine of two": ("-dp 2", {ENGINE + 1: KERNEL}, {}, "engine-stall", (1,), "engine 1 is in"),
    "a device of two": ("-tp 2", ranks(IDLE, IDLE), WAITS, "engine-stall", (), ON_DEVICE),
    "a device, with full queues": ("-tp 2", ranks(KERNEL, KERNEL), WAITS, "engine-stall", (), ON_DEVICE),
    "a device among engines": ("-dp 2", engines(DEVICE_WAIT, KERNEL), {}, "engine-stall", (), "engine 1 is in"),
    "the scheduler": ("-tp 2", engines(KERNEL), {}, "engine-stall", (), "engine 0 is in launch"),
    "a stage": ("-pp 2", ranks(COLLECTIVE, KERNEL), {}, "engine-stall", (), "rank 1 is in launch"),
    "rank 0 of 2": ("-tp 2", ranks(KERNEL, IDLE), {}, "silent-rank", (0,), f"rank 0 is in {IN_KERNEL}"),
    "rank 0 of 8": ("-tp 8", ranks(KERNEL), {}, "silent-rank", (0,), "rank 0 is in launch"),
    "a rank whose peers' queues are full": (
        "-tp 4", ranks(OTHER_LAUNCH, OTHER_LAUNCH, KERNEL, OTHER_LAUNCH), WAITS, "silent-rank", (2,), "rank 2 is in launch",
    ),
    "a data-parallel peer": (
        "-dp 4", engines(COLLECTIVE, DP_SYNC, DEVICE_WAIT, KERNEL), {}, "silent-rank", (3,), "rank 3 is in launch",
    ),
    "both ranks of a data-parallel peer": (
        "-dp 2 -tp 2", ranks(DP_SYNC, DP_SYNC, KERNEL, KERNEL), {}, "silent-rank", (2, 3), "rank 2 is in launch",
    ),
}  # fmt: skip


@pytest.mark.parametrize("shape", SHAPES)
def test_a_hang_is_named_alike_whether_its_verdict_is_early_or_not(shape):
    flags, stacks, others, cause, blamed, words = SHAPES[shape]
    world = paced(flags)
    early, seconds = hang(world, stacks, others).verdict()
    assert seconds <= (30 if cause == "silent-rank" else 45)
    assert early.action == "restart"

    late, seconds = hang(world.serving().run(4), stacks, others).verdict()
    assert 100 < seconds <= 120
    assert late.action == "fallback"
    for incident in (early, late):
        assert (incident.cause, incident.ranks) == (cause, blamed)
        assert incident.reason.startswith(words)
        assert incident.frame in incident.reason


def test_a_slow_step_that_got_an_early_verdict_is_waited_for_the_next_time():
    world = paced()
    hang(world, engines(DEVICE_WAIT)).verdict()
    for _ in range(2):
        hang(world.serving().run(4), engines(DEVICE_WAIT)).run(60).server.cure()
    assert len(world.serving().incidents) == 1
    assert not world.status.remedies


def test_the_verdict_is_early_again_a_day_later():
    world = paced(rules="recovery: {recurrence: 2m}")
    hang(world, engines(KERNEL)).verdict()
    assert hang(world.serving().run(120), engines(KERNEL)).verdict()[1] <= 45


def blind(what):
    return lambda world: setattr(world.server, *what)


ENCODER = "Encoder cache will be initialized with a budget of 16384 tokens, and profiled"
NO_EARLY_VERDICT = {
    "an unknown batch limit": (lambda: paced("", "Starting to load model"), None),
    "a batch that may take minutes": (lambda: paced("", BATCH.format(131072)), None),
    "an encoder that may": (lambda: paced("", BATCH.format(2048), ENCODER), None),
    "slow canaries": (lambda: paced(step_seconds=1), None),
    "experts that are moved": (lambda: paced("--enable-eplb"), None),
    "an offload": (lambda: paced("--cpu-offload-gb 20"), None),
    "a deadline of the user's": (lambda: paced(rules="hangs: {engine-stall: {when: {unexplained_for: 5m}}}"), None),
    "a rule that the user has removed": (lambda: paced(rules="hangs: {engine-stall: null}"), None),
    "another limit of the user's": (lambda: paced(rules="hangs: {silent-rank: {when: {rank_apart_for: 5m}}}"), None),
    "a cause of the user's": (lambda: paced(rules="hangs: {engine-stall: {cause: shm-timeout}}"), None),
    "a cause that gets no plain restart": (lambda: paced(rules="causes: {engine-stall: {restart: last}}"), None),
    "an adapter that loads": (paced, blind(("stacks", engines(stack("vllm/lora/worker_manager.py:add_adapter") + KERNEL)))),
    "the patient policy": (lambda: paced(rules="patient"), None),
    "no stacks": (paced, blind(("ptrace", False))),
    "no metrics": (paced, blind(("stats", False))),
    "no processes": (paced, blind(("hidden", True))),
    "a request that has not reached the engine": (paced, blind(("stacks", {}))),
    "a compiler": (paced, blind(("stacks", engines(COMPILING)))),
}  # fmt: skip


@pytest.mark.parametrize("reason", NO_EARLY_VERDICT)
def test_a_step_of_100_s_is_left_alone_with(reason):
    make, change = NO_EARLY_VERDICT[reason]
    world = hang(make(), engines(DEVICE_WAIT)).run(8)
    if change:
        change(world)
    world.run(92).server.cure()
    assert not world.run(4).incidents


def test_idle_peers_hasten_no_verdict_unless_the_pace_is_known():
    incident, seconds = hang(paced("-tp 2", BATCH.format(131072)), ranks(KERNEL, IDLE)).verdict()
    assert (incident.cause, incident.ranks) == ("silent-rank", (0,))
    assert seconds > 100


def test_an_engine_that_runs_empty_batches_for_its_peers_is_not_stuck():
    world = hang(paced(), engines(DEVICE_WAIT))
    places = [DEVICE_WAIT, COLLECTIVE]
    world.server.every(
        6, lambda: world.server.stacks.update(engines(places[int(world.now / 6) % 2]))
    )
    assert not world.run(100).incidents


def test_an_engine_that_may_wait_for_one_that_we_do_not_sample_is_neither_hurried_nor_blamed():
    world = paced("-dp 2")
    world.server.fails_with = 401  # so that the other engine has no request that we know of
    incident, seconds = hang(world, engines(DP_SYNC)).verdict()
    assert (incident.cause, incident.ranks) == ("engine-stall", ())
    assert seconds > 100


def test_an_early_verdict_waits_for_a_rank_that_is_about_to_be_named():
    rules = "hangs: {overdue-step: {when: {same_step_for: 4s}}}"
    world = hang(paced("-tp 2", BATCH.format(64), rules=rules), ranks(COLLECTIVE, KERNEL))
    assert world.verdict()[0].ranks == (1,)


def test_the_deadline_grows_with_the_batch_limit():
    def deadline(tokens):
        return hang(paced("", BATCH.format(tokens)), engines(DEVICE_WAIT)).verdict()[1]

    assert deadline(512) == deadline(2048) < 45 < deadline(5000) < 100 < deadline(16384) <= 120


@pytest.mark.parametrize(
    ("flags", "line"),
    [
        ("--max-num-batched-tokens 2048", "Starting to load model"),
        ("", "Initializing a V1 LLM engine (v0.32.0) with config: {'compile_ranges_endpoints': [32, 2048], 'a': 1}"),
    ],
)  # fmt: skip
def test_other_sources_of_the_batch_limit(flags, line):
    world = paced(flags, line)
    assert world.target.server.longest_step(world.target.server.engines[0]) == pytest.approx(
        paced().target.server.longest_step(paced().target.server.engines[0])
    )


def test_the_prompts_of_clients_show_the_pace_better_than_a_canary_can():
    world = paced("", BATCH.format(16384))
    engine = world.server.engines[0]
    engine.metrics = replace(engine.metrics, prefill_seconds=60, prefill_tokens=10**6)
    assert hang(world, engines(DEVICE_WAIT)).verdict()[1] <= 45


def test_a_block_that_holds_a_whole_prompt_hides_its_prefill():
    world = paced()
    engine = world.server.engines[0]
    engine.metrics = replace(engine.metrics, block_tokens=262144)
    assert not hang(world, engines(DEVICE_WAIT)).run(100).incidents


def test_steps_of_55_s_of_which_two_pass_before_one_is_reported():
    world = World("", on_launch=lambda server: server.stall())
    world.until(lambda: world.status.state == "warming")
    engine = world.server.engines[0]
    engine.requests = 1
    for seconds in (55, 110, 55, 55, 110):
        world.run(seconds)
        engine.metrics = replace(engine.metrics, tokens=engine.metrics.tokens + 1)
    assert not world.incidents
    assert world.status.canaries == {"unanswered": 1}  # the first, before any step was seen


@pytest.mark.parametrize(
    ("slow_checks", "checks", "is_early"), [(0, 1, True), (2, 3, True), (9, 3, False)]
)
def test_a_first_check_that_compiles_is_timed_again_without_the_cache(
    slow_checks, checks, is_early
):
    def full_checks():
        return [a for a in world.actions if isinstance(a, SendCanary) and len(a.prompts) > 1]

    def plant(server):
        def compile_meanwhile():
            server.step_seconds = 0.9 if len(full_checks()) <= slow_checks else 0.01

        server.say(BATCH.format(1024))
        server.advance = lambda step=server.advance: (compile_meanwhile(), step())

    world = AnsweringWorld("", on_launch=plant)
    assert len(world.serving() and full_checks()) == checks
    assert len({check.cache_salt for check in full_checks()}) == checks
    assert world.run(35).count(SendCanary) > checks + 1
    assert [a for a in world.actions if isinstance(a, SendCanary)][-1].cache_salt is None
    assert (hang(world, engines(KERNEL)).verdict()[1] <= 45) == is_early


def test_a_first_check_that_is_too_slow_to_repeat_is_timed_again_once_the_server_is_quick():
    world = paced(step_seconds=3)
    world.server.step_seconds = 0.01
    assert hang(world.run(40), engines(KERNEL)).verdict()[1] <= 45


def test_a_slow_first_request_delays_no_verdict_once_the_server_is_quick():
    def plant(server):
        server.say(BATCH.format(2048))
        server.stall()

    world = AnsweringWorld("", on_launch=plant)
    world.until(lambda: world.status.state == "warming")
    world.run(50).server.cure()
    assert hang(world.serving(), engines(KERNEL)).verdict()[1] <= 45


def test_a_replay_knows_a_pace_that_was_measured_in_a_part_that_is_left_out():
    world = paced(step_seconds=1)
    world.run(130).server.step_seconds = 0.001
    world.target.server.engines[0].answers.wants_all = True
    world.run(40).server.step_seconds = 0.05
    incident, seconds = hang(world.run(720), engines(KERNEL)).verdict()
    recording = world.recordings[0].recording
    assert sum(isinstance(entry, Checkpoint) for _, entry in recording.entries) == 2
    replayed = replay(recording, policy()).incident
    assert seconds <= 45
    assert (replayed.at, replayed.rule) == (incident.at, "overdue-step")


def test_a_stall_is_one_cause_also_when_the_shared_memory_warnings_come_first():
    world = World("-tp 2 --disable-log-stats").serving()
    world.server.stall()
    world.server.every(60, lambda: world.server.say(SHM_WARNING))
    incident, _ = world.verdict()
    assert (incident.rule, incident.cause) == ("shm-timeout", "engine-stall")


@pytest.mark.parametrize(
    ("flags", "stacks", "ptrace", "expected"),
    [
        ("", engines(KERNEL), True, [("stalled", f"in {IN_KERNEL}")]),
        ("", engines(KERNEL), False, [("stalled", None)]),
        ("-tp 2", ranks(KERNEL, IDLE), True, [("apart", f"in {IN_KERNEL}"), ("waiting", "in dequeue")]),
        ("-dp 2", {ENGINE + 1: DEVICE_WAIT}, True, [("ok", None), ("waiting", "in synchronize")]),
    ],
)  # fmt: skip
def test_no_rank_of_a_stalled_engine_is_ok(flags, stacks, ptrace, expected):
    world = paced(flags)
    world.server.ptrace = ptrace
    hang(world, stacks).run(10 if ptrace else 20)
    assert [(rank.state, rank.detail) for rank in world.status.ranks] == expected


def starting(last_line, flags="-tp 2", work=None, **options):
    def plant(server):
        server.up_at = float("inf")
        server.say(last_line)
        server.hang(1)
        server.stacks[API] = stack("utils.py:wait_for_engine_startup")
        if work:
            work(server)

    return World(flags, on_launch=plant, **options)


CONNECTING = "world_size=2 rank=0 local_rank=0 backend=nccl"


@pytest.mark.parametrize("flags", ["-tp 2", "-dp 2"])
def test_a_rank_that_keeps_its_peers_from_connecting_within_90_s_and_then_in_180_s(flags):
    def in_engines(server):
        server.stacks |= engines(COLLECTIVE, KERNEL)

    world = starting(CONNECTING, flags, in_engines if "dp" in flags else None)
    for shortest, longest, action in ((60, 90, "restart"), (160, 195, "fallback")):
        incident, seconds = world.verdict()
        assert (incident.cause, incident.ranks, incident.frame) == ("silent-rank", (1,), IN_KERNEL)
        assert shortest < seconds <= longest
        assert incident.action == action


@pytest.mark.parametrize(
    "make",
    [
        lambda: starting("Starting to load model"),
        lambda: starting("Starting to load model", work=lambda s: s.say("NCCL INFO Channel 00/0")),
        lambda: starting(CONNECTING, work=lambda server: server.compile(1)),
        lambda: starting(CONNECTING, work=lambda server: server.hang(1, COLLECTIVE)),
        lambda: starting(CONNECTING, "-tp 2 --distributed-executor-backend ray"),
        lambda: starting(
            CONNECTING, rules="hangs: {nccl-init-hang: {when: {unexplained_for: 5m}}}"
        ),
    ],
    ids=[
        "loading alone",
        "NCCL logs again",
        "compiling alone",
        "no rank apart",
        "other nodes",
        "the user's limit",
    ],
)
def test_any_other_start_keeps_its_170_s(make):
    assert not make().run(165).incidents
