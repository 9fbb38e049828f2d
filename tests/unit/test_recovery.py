"""Restart, fall back, prove, give up."""

import signal
from itertools import pairwise

import pytest

from tests.timeline import API, WORKER, World
from vllm_supervisor.model.observations import ConfigChanged, Exited, StopRequested

KV_ERROR = (
    "ValueError: To serve at least one request with the model's max seq len (9999), more KV cache"
    " is needed. Based on the available memory, the estimated maximum model length is 4096."
)
UNFUSED = '{"pass_config": {"fuse_allreduce_rms": false}}'
NCCL_WITHOUT_P2P = {
    "NCCL_P2P_DISABLE": "1",
    "VLLM_ALLREDUCE_USE_SYMM_MEM": "0",
    "VLLM_ALLREDUCE_USE_FLASHINFER": "0",
}


def hangs_at_first_request(unless=lambda launch: False):
    return lambda server: unless(server.launch) or server.hang(1)


def p2p_is_off(launch):
    return launch.env.get("NCCL_P2P_DISABLE") == "1"


def dies_saying(text):
    return lambda server: (server.say(text, level="ERROR"), server.exit(1))


def freeze_and_recover(world, after=30):
    world.serving().run(after).server.freeze(WORKER + 1)
    return world.verdict()[0]


def remedies_tried(world):
    return [list(incident.remedies) for incident in world.incidents]


def test_a_first_failure_gets_a_plain_restart_and_an_exit_with_code_0_is_one():
    world = World().serving()
    world.server.exit(0)
    assert (world.incidents[0].action, world.incidents[0].outcome) == ("restart", "pending")
    world.serving()
    assert world.launches[0] == world.launches[1]
    assert (world.incidents[0].outcome, world.status.restarts) == ("recovered", 1)


def test_evidence_is_kept_before_the_server_is_stopped():
    world = World().serving()
    world.server.say("my last words", WORKER + 1)
    world.server.hang(1)
    world.until(lambda: world.stops)
    rank = next(p for p in world.incidents[0].processes if p.rank == 1)
    assert (rank.stack[0], rank.last_lines) == (
        "launch_kernel (attention.py:1)",
        ("my last words",),
    )


def test_a_first_request_hang_is_cured_by_the_second_relaunch():
    world = World(on_launch=hangs_at_first_request(unless=p2p_is_off)).serving()
    assert [(i.action, i.outcome) for i in world.incidents] == [
        ("restart", "failed-again"),
        ("fallback", "recovered"),
    ]
    added = ("--disable-custom-all-reduce", "--compilation-config", UNFUSED)
    assert world.launches[2].argv == (*world.launches[0].argv, *added)
    assert world.status.on_probation == ("no-p2p",)
    assert world.run(590).status.on_probation
    assert (world.run(30).status.on_probation, world.status.remedies) == ((), ("no-p2p",))


def test_each_rung_is_taken_back_then_all_are_combined_then_it_gives_up():
    world = World(on_launch=hangs_at_first_request())
    world.given_up()
    ladder = ["no-p2p", "no-async-scheduling", "enforce-eager"]
    assert remedies_tried(world) == [[], *([rung] for rung in ladder), ladder, []]
    assert (world.finished, world.status.state, world.server) == (None, "failed", None)


@pytest.mark.parametrize(
    ("flags", "env", "first_rung"),
    [
        (
            "-tp 2 --disable_custom_all_reduce -cc.pass_config.fuse_allreduce_rms=false",
            NCCL_WITHOUT_P2P,
            "no-async-scheduling",
        ),
        ("--no-async-scheduling", {}, "enforce-eager"),  # one rank has no peer
    ],
)
def test_rungs_that_would_change_nothing_are_skipped(flags, env, first_rung):
    world = World(flags, env=env, on_launch=lambda server: server.stall())
    world.until(lambda: len(world.incidents) == 2)
    assert world.status.remedies == (first_rung,)


def test_probation_is_twice_the_last_time_to_failure():
    world = World()
    freeze_and_recover(world)
    freeze_and_recover(world, after=1800)
    assert world.serving().run(3500).status.on_probation == ("piecewise-graphs",)
    assert world.run(200).status.on_probation == ()


def test_only_tokens_prove_a_remedy():
    world = World()
    freeze_and_recover(world)
    freeze_and_recover(world)
    world.on_launch = lambda server: setattr(server, "turns_away", "401")
    assert world.serving().run(3600).status.on_probation == ("piecewise-graphs",)


def test_a_later_different_failure_keeps_the_remedy_and_adds():
    world = World(on_launch=hangs_at_first_request(unless=p2p_is_off))
    freeze_and_recover(world)
    freeze_and_recover(world)
    assert world.status.remedies == ("no-p2p", "piecewise-graphs")


def test_a_remedy_that_breaks_the_launch_is_taken_back_for_good():
    def plant(server):
        if "--no-async-scheduling" in server.launch.argv:
            dies_saying("vllm: error: unrecognized arguments: --no-async-scheduling")(server)
        else:
            server.hang(1)

    world = World(on_launch=plant)
    world.given_up()
    assert remedies_tried(world)[2:5] == [
        ["no-async-scheduling"],
        ["enforce-eager"],
        ["no-p2p", "enforce-eager"],
    ]


def test_a_proven_flag_that_an_upgraded_vllm_rejects_is_dropped():
    first = World(on_launch=hangs_at_first_request(unless=p2p_is_off)).serving().run(700)
    rejects = dies_saying("vllm: error: unrecognized arguments: --disable-custom-all-reduce")
    second = World(
        history=first.target.history, on_launch=lambda s: p2p_is_off(s.launch) and rejects(s)
    )
    assert second.serving().status.remedies == ()


def test_a_failure_a_day_later_is_a_first_failure_again():
    world = World()
    freeze_and_recover(world)
    world.serving().now += 25 * 3600
    assert freeze_and_recover(world).action == "restart"


def test_a_nccl_set_up_hang_climbs_at_once():
    def plant(server):
        if not p2p_is_off(server.launch):
            server.up_at = float("inf")
            server.say("vLLM is using nccl==2.27", WORKER)

    assert remedies_tried(World(on_launch=plant).serving()) == [["no-p2p"]]


def test_a_rung_that_this_version_lacks_is_skipped():
    def plant(server):
        server.up_at = float("inf")
        server.say("vLLM API server version 0.6.6", API)
        server.say("RPC call to execute_model timed out.", level="ERROR")
        server.exit(1)

    world = World(on_launch=plant)
    world.given_up()
    assert remedies_tried(world)[1:3] == [["enforce-eager"], ["no-async-output"]]


def test_a_remedy_that_clients_would_notice_is_advice_unless_allowed():
    def plant(server):
        return "4096" in server.launch.argv or dies_saying(KV_ERROR)(server)

    full = "--gpu-memory-utilization 0.95"
    world = World(full, on_launch=plant)
    world.given_up()
    assert (len(world.launches), world.finished) == (1, "gave up")
    assert (
        "(--max-model-len 4096) The policy needs `allow: [shorten-context]`"
        in world.incidents[0].advice[0]
    )

    allowed = World(full, rules="allow: [shorten-context]", on_launch=plant).serving()
    assert allowed.status.remedies == ("shorten-context",)


def test_the_no_fallback_policy_never_changes_the_launch():
    world = World(rules="no-fallback", on_launch=hangs_at_first_request(unless=p2p_is_off))
    world.given_up()
    assert world.launches == [world.launches[0]] * 3
    assert world.incidents[-1].advice[0].startswith("no-p2p: ")


def test_remedies_outlive_the_supervisor_but_not_the_launch_or_the_permission():
    flags = "-tp 2 --api-key first-key"
    history = World(flags, on_launch=hangs_at_first_request(p2p_is_off)).serving().target.history

    def remembered(flags, **options):
        return p2p_is_off(World(flags, history=history, **options).serving().launches[0])

    assert remembered(flags, env={"HOSTNAME": "another-pod"})
    assert remembered("-tp 2 --api-key rotated-key")
    assert not remembered("-tp 4 --api-key first-key")
    assert not remembered(flags, env={"NCCL_ALGO": "Tree"})
    assert not remembered(flags, rules="no-fallback")


def test_an_edited_config_file_is_a_new_launch():
    world = World(on_launch=hangs_at_first_request(unless=p2p_is_off)).serving()
    world.feed(ConfigChanged({"max-num-seqs": 4}))
    assert (world.status.remedies, world.status.restarts) == ((), 2)


def test_backoff_grows_with_jitter_until_the_budget_is_spent():
    world = World()
    while world.status.state != "failed":
        world.serving().server.exit(0)
        world.run(4)
    pauses = [e.details["backoff_seconds"] for e in world.announced if e.event == "restart"]
    assert len(pauses) == world.status.restarts == 8
    nominal = [1, 2, 4, 8, 16, 32, 64, 120]
    assert pauses == pytest.approx(nominal, rel=0.25)
    assert pauses != nominal
    gaps = [later - earlier for earlier, later in pairwise(world.launched_at)]
    assert all(gap >= 30 + pause for gap, pause in zip(gaps, pauses, strict=True))

    fresh = World(history=world.target.history).serving()  # it still gets one attempt
    fresh.server.exit(0)
    assert fresh.run(10).status.state == "failed"


def test_as_pid_1_a_permanent_cause_is_never_retried():
    world = World(
        stays_alive=True, on_launch=dies_saying("vllm: error: unrecognized arguments: -x")
    )
    world.run(2 * 3600)
    assert (len(world.launches), world.status.state, world.finished) == (1, "failed", None)
    world.feed(StopRequested(signal.SIGTERM))
    assert world.finished == "stopped"


def test_a_process_that_survives_sigkill_is_an_incident_and_nothing_starts_beside_it():
    world = World()
    world.survivors = (WORKER + 1,)
    freeze_and_recover(world)
    world.given_up()
    assert [incident.cause for incident in world.incidents] == ["silent-rank", "unkillable-process"]
    assert len(world.run(600).launches) == 1
    world.survivors = ()
    assert world.until(lambda: len(world.launches) == 2) < 30


def test_a_requested_stop_is_no_failure_and_waits_for_vllm_to_drain():
    world = World("--shutdown-timeout 60").serving()
    world.feed(StopRequested(signal.SIGINT))
    world.server.exit(0)
    world.until(lambda: world.finished)
    assert [(stop.signal, stop.grace) for stop in world.stops] == [(signal.SIGINT, 68)]
    assert (world.finished, world.incidents) == ("stopped", [])


@pytest.mark.parametrize("delay", [0, 0.5, 2, 4])
def test_a_stop_during_recovery_launches_nothing(delay):
    world = World(rules="recovery: {backoff: {first: 10s}}").serving()
    world.server.exit(1)
    world.run(delay).feed(StopRequested(signal.SIGTERM))
    world.run(60)
    assert (world.finished, world.server, len(world.launches)) == ("stopped", None, 1)
    assert world.incidents[0].outcome == "interrupted"


def test_a_late_result_from_an_earlier_launch_is_dropped():
    world = World().serving()
    world.server.exit(1)
    world.serving().feed(Exited(1), generation=1)
    assert len(world.run(10).incidents) == 1


def test_a_rejected_flag_costs_only_the_remedy_that_added_it():
    def plant(server):
        if "--compilation-config" in server.launch.argv:
            dies_saying("vllm: error: unrecognized arguments: --compilation-config {}")(server)
        hangs_at_first_request(unless=p2p_is_off)(server)

    world = World("-tp 2", "remedies: {no-p2p: {also_since: null}}", plant)
    freeze_and_recover(world)
    freeze_and_recover(world)
    assert world.serving().status.remedies == ("no-p2p", "enforce-eager")


@pytest.mark.parametrize(("early_failures", "kept"), [(1, "no-p2p"), (2, "no-async-scheduling")])
def test_one_early_failure_is_bad_luck_and_two_are_the_remedy_s_fault(early_failures, kept):
    def plant(server):
        if len(server.world.launches) <= 2:
            server.hang(1)
        elif len(server.world.launches) <= 2 + early_failures:
            dies_saying("ConnectionError: the model hub is down")(server)

    assert World(on_launch=plant).serving().status.remedies == (kept,)


def test_a_ladder_that_failed_long_ago_is_climbed_again():
    first = World(on_launch=hangs_at_first_request())
    first.given_up()
    later = World(history=first.target.history, on_launch=hangs_at_first_request(p2p_is_off))
    later.now += 30 * 86400
    assert later.serving().status.remedies == ("no-p2p",)


@pytest.mark.parametrize("flags", ["-O0", "-cc.cudagraph_mode=none", "--enforce_eager"])
def test_graphs_that_are_off_are_not_turned_back_on(flags):
    world = World(f"-tp 2 {flags}")
    freeze_and_recover(world)
    assert "piecewise-graphs" not in freeze_and_recover(world).remedies
