"""Ladders for fatal errors, computed values, and the launch that last served."""

import pytest

from tests.timeline import API, ENGINE, WORKER, World, command, policy
from vllm_supervisor.model.observations import CompanionPrinted, Exited, Printed, ProcessesSampled
from vllm_supervisor.policy.failures import Remedy
from vllm_supervisor.recover.ladder import change_of
from vllm_supervisor.vllm.secrets import shell_words, without_secrets

OOM = "torch.OutOfMemoryError: CUDA out of memory."
KV = "ValueError: To serve at least one request with it, the estimated maximum model length is {}."
NINJA = "subprocess.CalledProcessError: Command '['ninja', '-v']' returned non-zero exit status 9."
MISMATCH = "RuntimeError: received sharable handle from a future version of torch"


def fails(error_for):
    """`error_for` takes the launch's command, and gives its error or None."""

    def plant(server):
        if error := error_for(command(" ".join(server.launch.argv), server.launch.env)):
            server.say("Chunked prefill is enabled with max_num_batched_tokens=8192.", API)
            server.say(error, level="ERROR")
            server.exit(1)

    return plant


def to_the_end(world):
    world.until(lambda: world.finished or world.status.ready or world.status.state == "failed")
    world.run(5)
    return world


def values(world, setting):
    return [command(" ".join(x.argv), x.env).setting(setting) for x in world.launches]


@pytest.mark.parametrize(
    ("formula", "present", "numbers", "expected"),
    [
        ({"multiply": 0.5}, "9", {}, "4"),
        ({"multiply": 0.5}, "0.9", {}, "0.45"),
        ({"multiply": 0.5}, None, {}, None),
        ({"multiply": 0.5}, None, {"--x": 64}, "32"),
        ({"multiply": 0.5, "default": 8}, "auto", {}, "4"),
        ({"multiply": 0.5, "min": 6}, "8", {}, "6"),
        ({"multiply": 0.5, "min": 6}, "4", {}, None),
        ({"multiply": 1e308}, "256", {}, None),
        ({"add": -300}, "256", {}, None),
        ({"add": -0.05}, "1", {}, "0.95"),
        ({"add": 0.05, "max": 0.95}, "0.98", {}, None),
        ({"add": 0.1, "default": 0.5, "default_since": {"0.14": 0.7, "0.40": 0.8}}, None, {}, "0.8"),
        ({"captured": "n"}, "9", {"n": 2000000}, "2000000"),
        ({"captured": "n", "min": 1}, "9", {"n": 0}, None),
        ({"step_down": [4, 2, 1]}, None, {}, "4"),
        ({"step_down": [4, 2, 1]}, "3", {}, "2"),
        ({"step_down": [4, 2, 1]}, "1", {}, None),
        ({"step_down": [4, 2, 1], "must_divide": True}, "8", {"total": 14}, "2"),
        ({"step_down": [4, 2, 1], "must_divide": True}, "8", {"shard": 48, "tile": 64}, "2"),
        ({"step_down": [4, 2, 1], "must_divide": True}, "2", {"shard": 10, "tile": 64}, None),
        ({"replace": {"a:on": "a:off"}}, "b:1,a:on", {}, "b:1,a:off"),
        ({"replace": {"a:on": "a:off"}}, None, {}, None),
    ],
)  # fmt: skip
def test_a_formula(formula, present, numbers, expected):
    remedy = Remedy(summary="", compute={"--x": formula})
    launch = command(f"vllm serve m --x {present}" if present else "vllm serve m", version=(0, 32))
    change = change_of(remedy, launch, numbers)
    assert (change and change.flags["--x"]) == expected


def test_a_killed_build_gets_4_then_2_then_1_jobs_and_then_advice():
    world = to_the_end(World(on_launch=fails(lambda _: NINJA)))
    assert values(world, "MAX_JOBS") == [None, "4", "2", "1"]
    assert world.status.state == "failed"
    assert "more memory" in world.incidents[-1].advice[-1]


def test_a_proven_step_is_stepped_from_when_the_failure_returns():
    world = to_the_end(World(on_launch=fails(lambda c: "MAX_JOBS" not in c.env and NINJA))).run(700)
    fails(lambda _: NINJA)(world.server)
    assert values(world.serving(), "MAX_JOBS") == [None, "4", "2"]
    assert world.status.remedies == ("fewer-build-jobs",)


def test_each_smaller_size_is_checked_against_the_latest_message():
    def error_for(launch):
        size = launch.number("--tensor-parallel-size")
        bad = next((total for total in (48, 14) if total % size), None)
        return bad and f"AssertionError: {bad} is not divisible by {size}"

    world = to_the_end(World("-tp 32", on_launch=fails(error_for)))
    assert values(world, "--tensor-parallel-size") == ["32", "16", "2"]


def test_ranks_on_other_nodes_keep_their_number():
    world = to_the_end(
        World(
            "-tp 8 --nnodes 2",
            on_launch=fails(lambda _: "AssertionError: 12 is not divisible by 8"),
        )
    )
    assert (len(world.launches), world.finished) == (1, "gave up")


def test_the_batch_is_halved_from_the_size_that_the_log_shows():
    cured = fails(lambda c: (c.number("--max-num-batched-tokens") or 8192) > 2048 and OOM)
    assert values(to_the_end(World(on_launch=cured)), "--max-num-batched-tokens") == [
        None,
        "4096",
        "2048",
    ]


def test_too_little_cache_and_too_little_memory_do_not_oscillate():
    def error_for(launch):
        share = float(launch.value("--gpu-memory-utilization"))
        return OOM if share > 0.85 else KV.format(1000)

    world = to_the_end(World("--gpu-memory-utilization 0.85", on_launch=fails(error_for)))
    assert world.status.state == "failed"
    launches = [launch.argv for launch in world.launches]
    assert len(set(launches)) == len(launches)


def test_the_context_is_cut_to_the_estimate_for_the_launch_that_it_is_added_to():
    def error_for(launch):
        fits = round(10000 * float(launch.value("--gpu-memory-utilization")))
        return (launch.number("--max-model-len") or 99999) > fits and KV.format(fits)

    world = World("--gpu-memory-utilization 0.9", "allow: [shorten-context]", fails(error_for))
    assert values(to_the_end(world), "--max-model-len") == [None, None, "9000"]


def test_a_hardware_fault_gets_plain_restarts():
    world = World()
    for _ in range(2):
        fails(lambda _: "RuntimeError: CUDA error: uncorrectable ECC error encountered")(
            world.serving().server
        )
    assert [incident.action for incident in world.incidents] == ["restart", "restart"]


def test_a_hub_that_is_down_is_retried_sooner_than_one_that_refuses():
    def launches(error):
        return len(World(on_launch=fails(lambda _: error)).run(250).launches)

    assert launches("OSError: We couldn't connect to 'https://hub.example' to load the files") > 10
    assert launches("huggingface_hub.errors.GatedRepoError: 401 Client Error.") == 3


@pytest.mark.parametrize(
    ("marker", "within"), [("Error executing method x. This might cause deadlock", 15), ("", 130)]
)
def test_a_start_that_failed_and_stays_alive_is_ended(marker, within):
    def plant(server):
        server.up_at, server.ptrace = float("inf"), False
        server.say("RuntimeError: CUDA error: invalid device ordinal", WORKER + 1, "ERROR")
        server.say(marker, WORKER + 1, "ERROR")

    world = World(on_launch=plant)
    incident, seconds = world.verdict()
    assert (incident.cause, incident.ranks) == ("cuda-device-mismatch", (1,))
    assert seconds <= within
    assert len(to_the_end(world).launches) == 3


def test_an_error_at_start_is_no_reason_to_end_a_server_that_works_on():
    def plant(server):
        server.up_at += 600
        server.say(OOM, WORKER, "ERROR")
        server.compile(0)

    assert not World(on_launch=plant).serving().incidents


@pytest.mark.parametrize(("kills", "cause"), [(7, "server-killed"), (8, "host-oom")])
def test_the_kernel_s_count_tells_an_oom_kill(kills, cause):
    world = World().serving()
    world.feed(ProcessesSampled(tuple(world.server.processes.values()), oom_kills=7))
    world.feed(Exited(-9, kills))
    assert world.incidents[0].cause == cause


def test_a_companion_s_error_is_announced_and_names_a_failure_but_causes_none():
    world = World().serving()
    for _ in range(2):
        world.feed(CompanionPrinted("cache.log", (OOM, MISMATCH)))
    (event,) = [event for event in world.announced if event.event == "companion"]
    assert event.details["cause"] == "torch-ipc-mismatch"
    assert not world.run(60).incidents

    world.feed(CompanionPrinted("cache.log", (MISMATCH,)))
    world.server.stall()
    incident, _ = world.verdict()
    assert (incident.cause, incident.evidence[0].log, incident.evidence[0].line) == (
        "torch-ipc-mismatch",
        "cache.log",
        5,
    )


def test_the_last_launch_that_served_is_offered_while_the_new_one_is_new():
    def offers(world):
        return [text for text in world.incidents[-1].advice if text.startswith("Go back")]

    old = World("--api-key hush-hush", env={"VLLM_OLD": "1", "HOME": "/x"}).serving()
    old.server.exit(1)
    assert not offers(old)

    new = World(history=old.target.history).serving()
    new.server.exit(1)
    (offer,) = offers(new)
    assert "vLLM 0.32.0" in offer
    assert offer.endswith(": VLLM_OLD=1 vllm serve model --api-key '***'")

    new.serving().now += 2 * policy().recovery.recurrence
    new.server.exit(1)
    assert not offers(new)


def test_an_outage_runs_from_the_first_unanswered_request_through_every_relaunch():
    world = World().serving()
    world.on_launch = lambda server: len(world.launches) == 2 and server.exit(1)
    world.server.freeze(ENGINE)
    world.until(lambda: world.incidents)
    began = world.now - 8
    world.serving()
    assert [i.outage_seconds for i in world.incidents] == [
        pytest.approx(world.now - began, abs=2)
    ] * 2


@pytest.mark.parametrize(
    "line",
    [
        "cp: error writing '/cache/x': No space left on device",
        "[W101 00:00:00.1 socket.cpp:469] [c10d] The client socket has timed out after 10ms",
        "node:1:1 [0] NCCL INFO Cuda failure 'out of memory', trying another way",
    ],
)
def test_a_grumble_at_start_does_not_shorten_the_deadline(line):
    def plant(server):
        server.up_at += 130
        server.world.feed(Printed((line,)))

    assert not World(on_launch=plant).serving().incidents


def slow_step(world, seconds=30):
    world.server.stall()
    world.run(seconds).server.cure()
    return world.run(10)


def test_an_error_that_work_or_a_pause_followed_does_not_hasten_a_later_stall():
    world = World().serving()
    world.server.say(OOM, WORKER, "ERROR")
    world.server.stall()
    world.server.compile(0)
    world.run(60).server.each_second.clear()
    assert not slow_step(world).incidents

    world.server.paused = True
    world.until(lambda: world.status.state == "held")
    world.server.say(OOM, WORKER, "ERROR")
    world.run(120).server.paused = False
    assert not slow_step(world).incidents

    world.feed(CompanionPrinted("cache.log", (MISMATCH,)))
    assert not slow_step(world).incidents


@pytest.mark.parametrize(("order", "launches"), [(1, 3), (-1, 4)])
def test_two_faults_of_one_cause_are_both_cured(order, launches):
    def error_for(launch):
        faults = [
            "VLLM_USE_FLASHINFER_SAMPLER" not in launch.env and "FAILED: sampling/renorm.cuda.o",
            not launch.value("--attention-backend") and "FAILED: batch_prefill/a.cuda.o",
        ]
        return next(filter(None, faults[::order]), None)

    world = to_the_end(World(on_launch=fails(error_for)))
    assert set(world.status.remedies) == {"no-flashinfer-sampler", "triton-attention"}
    assert len(world.launches) == launches


def test_the_numbers_of_an_earlier_message_do_not_rule_out_a_size():
    errors = {8: "size_n = 432 is not divisible by tile_n_size = 64", 2: "7 is not divisible by 2"}
    world = World(
        "-tp 8", on_launch=fails(lambda c: errors.get(c.number("--tensor-parallel-size")))
    )
    assert values(to_the_end(world), "--tensor-parallel-size") == ["8", "2", "1"]


def test_a_division_by_something_else_costs_no_ranks():
    world = World(
        "-tp 8", on_launch=fails(lambda _: "AssertionError: 1000 is not divisible by 128")
    )
    assert len(to_the_end(world).launches) == 1


def test_a_relaunch_that_stumbles_is_tried_again():
    world = World().serving()
    world.on_launch = fails(lambda _: len(world.launches) == 2 and "Gloo connectFullMesh failed")
    world.server.exit(1)
    assert [incident.action for incident in to_the_end(world).incidents] == ["restart", "restart"]


def test_remedies_that_were_proven_do_not_ratchet_down_for_ever():
    world = World("--max-num-batched-tokens 8192", "recovery: {probation: 10s}")
    for _ in range(5):
        for _ in range(2):
            fails(lambda _: OOM)(world.serving().server)
        world.serving().run(30).now += 3 * 86400
    assert min(filter(None, values(world, "--max-num-batched-tokens")), key=int) == "2048"


def test_the_last_exception_of_a_rank_that_died_is_quoted():
    world = World().serving()
    world.server.say("TypeError: bad plugin", WORKER + 1, "ERROR")
    fails(lambda _: "Worker proc VllmWorker-1 died unexpectedly")(world.server)
    assert world.incidents[0].evidence[0].text == "TypeError: bad plugin"


def test_a_wrapper_s_secret_is_not_in_the_launch_that_is_shown():
    launch = command("uv run --token S3 vllm serve m --ssl-keyfile-password S3 --port 1")
    assert "S3" not in shell_words(without_secrets(launch))


@pytest.mark.parametrize("frame", ["process_weights_after_loading", "load_weights", "load_model"])
def test_weights_that_do_not_fit_get_no_ladder_where_vllm_does_not_say_so(frame):
    def plant(server):
        server.say(f'  File "/venv/vllm/model_executor/a.py", line 1, in {frame}', level="ERROR")
        fails(lambda _: OOM)(server)

    world = to_the_end(World(on_launch=plant))
    assert world.launches == [world.target.launch] * 3
    assert "The weights do not fit" in world.incidents[-1].advice[-1]
