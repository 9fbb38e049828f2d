"""Five failures from the field, each against a stand-in that fails until the right change comes."""

import json
import sys
from pathlib import Path

from tests.harness import Daemon, cli, free_port
from tests.integration.simulated import QUICK, Simulated
from vllm_supervisor.simulator.faults import Fault

POLICY = QUICK.replace(
    "hangs:\n",
    """hangs:
  stuck-first-request: {when: {unexplained_for: 4s}, without: {stacks: 4s}}
  nccl-init-hang: {when: {unexplained_for: 8s}, without: {stacks: 8s}}
  fatal-error-at-start: {when: {error_for: 4s, unexplained_for: 4s}, without: {stacks: 4s}}
  rank-raised-at-start: {when: {rank_raised_for: 2s, unexplained_for: 2s}}
""",
)


def summary(daemon):
    return [(i["cause"], i["ranks"], i["action"]) for i in daemon.incidents()]


def replays_the_same(daemon):
    options = ("--json", "--state-dir", daemon.state_dir, "--policy", daemon.folder / "policy.yaml")
    results = [cli("replay", incident["id"], *options) for incident in daemon.incidents()]
    return all(json.loads(result.stdout)["same"] for result in results)


def test_ninja_is_killed_until_it_gets_fewer_jobs(tmp_path):
    message = "Command '['ninja', '-v', '-C', '/cache/fp4_gemm']' returned non-zero exit status 9."
    faults = [
        Fault("compile", "warm-up", 0, seconds=3.5, unless="MAX_JOBS=2"),
        Fault("raise", "warm-up", 0, unless="MAX_JOBS=2", message=message),
    ]
    env = {"VLLM_RINGBUFFER_WARNING_INTERVAL": "1"}
    with Simulated(tmp_path, "-tp", "2", faults=faults, env=env, policy=POLICY) as daemon:
        assert daemon.wait_until("serving")["remedies"] == ["fewer-build-jobs"]
        assert daemon.answers()
    assert daemon.stdout.read_text().count("No available shared memory") >= 6
    assert summary(daemon) == [("jit-build-killed", [0], "fallback")] * 2
    assert [i["launch_after"].split()[0] for i in daemon.incidents()] == [
        "MAX_JOBS=4",
        "MAX_JOBS=2",
    ]
    assert replays_the_same(daemon)

    saved = json.loads(cli("diagnose", daemon.stdout, "--json").stdout)
    assert [start["cause"] for start in saved["starts"]] == ["jit-build-killed"] * 2 + [None]


def test_a_torch_mismatch_shows_only_in_the_companion_s_log(tmp_path):
    log, token = tmp_path / "lmcache.log", tmp_path / "waiting"
    mismatch = "RuntimeError: received sharable handle from a future version of torch"
    log.write_text(f"{mismatch} (old)\n")
    token.touch()
    faults, options = [Fault("sleep", "warm-up", 0, token=str(token))], ["--companion-log", log]
    with Simulated(tmp_path, faults=faults, options=options, policy=POLICY) as daemon:
        for number in (1, 2, 3):
            daemon.wait_for(lambda: not token.exists())
            token.touch()
            with log.open("a") as file:
                file.write(f"{mismatch}\n")
            daemon.wait_for_incident(number)
    assert summary(daemon) == [
        ("torch-ipc-mismatch", [], action) for action in ("restart", "restart", "give-up")
    ]
    shown = cli("incidents", 1, "--state-dir", daemon.state_dir).stdout
    assert "one torch version" in shown
    assert str(log) in shown
    assert "(old)" not in shown


def test_four_ranks_start_and_the_first_request_never_returns(tmp_path):
    fault = Fault("spin", "first-request", None, unless="--no-async-scheduling")
    flags, env = ("-tp", "4", "--disable-custom-all-reduce"), {"NCCL_P2P_DISABLE": "1"}
    with Simulated(tmp_path, *flags, faults=[fault], env=env, policy=POLICY, patience=90) as daemon:
        assert daemon.wait_until("serving")["remedies"] == ["no-async-scheduling"]
        assert daemon.answers()
    # The first fallback is no-p2p: the user's settings leave the newer all-reduces on.
    assert summary(daemon) == [
        ("stuck-first-request", [], action) for action in ("restart", "fallback", "fallback")
    ]
    assert replays_the_same(daemon)
    first, second, _ = daemon.incidents()
    assert first["outage_seconds"] == second["outage_seconds"] > second["at"] - first["at"]
    assert first["host"]["shm_total_bytes"]
    report = cli("incidents", 1, "--markdown", "--state-dir", daemon.state_dir).stdout
    assert report.count("launch_kernel (") == 1  # four like stacks


def test_a_new_version_fails_where_the_old_one_served(tmp_path):
    options = {"port": free_port(), "policy": POLICY}
    with Simulated(tmp_path, env={"SIMULATED_VERSION": "0.10.1"}, **options) as daemon:
        daemon.wait_until("serving")
    tma = "Trying to use TMA Descriptor Prefetch without CUTE_ARCH_TMA_SM90_ENABLED.\n"
    fault = Fault("raise", "warm-up", 0, message=f"{tma * 3}CUDA error: unspecified launch failure")
    with Simulated(
        tmp_path, faults=[fault], env={"SIMULATED_VERSION": "0.10.2"}, **options
    ) as daemon:
        daemon.logged("give-up")
    assert summary(daemon) == [
        ("cuda-launch-failure", [0], action) for action in ("fallback", "restart", "give-up")
    ]
    (event,) = daemon.events("give-up")
    assert event["advice"][0].startswith("Go back to the last launch that served (vLLM 0.10.1")
    assert event["advice"][0].endswith(f"serve model --port {daemon.port}")


def test_a_layer_does_not_fit_the_tiles_at_four_ranks(tmp_path):
    message = "size_n = 864 is not divisible by tile_n_size = 64"
    fault = Fault("raise", "load", None, unless="--tensor-parallel-size 2", message=message)
    with Simulated(tmp_path, "-tp", "4", faults=[fault], policy=POLICY) as daemon:
        daemon.wait_for_ranks(2)
        assert daemon.answers()
    assert summary(daemon) == [("tp-shape-mismatch", [0, 1, 2, 3], "fallback")]
    assert replays_the_same(daemon)


def test_a_layer_that_fits_at_no_size_ends_in_advice(tmp_path):
    fault = Fault(
        "raise", "load", None, message="size_n = 864 is not divisible by tile_n_size = 64"
    )
    with Simulated(tmp_path, "-tp", "2", faults=[fault], policy=POLICY) as daemon:
        assert daemon.exit_code() == 3
    assert [event["remedies"] for event in daemon.events("launch")] == [[], ["smaller-tp"]]
    assert "another checkpoint" in daemon.events("give-up")[0]["advice"][-1]


def test_a_ray_worker_asserts_and_later_starts_spin_in_nccl(tmp_path):
    (stale := tmp_path / "stale").touch()
    stand_in = Path(__file__).with_name("ray_stand_in.py")
    command = [sys.executable, stand_in, "serve", "model", "-tp", "2", "--port", free_port()]
    with Daemon(
        tmp_path, command, env={"STALE_DEVICES": str(stale)}, policy=POLICY, patience=90
    ) as daemon:
        assert daemon.wait_until("serving")["remedies"] == ["no-p2p"]
    assert summary(daemon) == [
        ("cuda-device-mismatch", [], "restart"),
        ("nccl-init-hang", [], "fallback"),
    ]
    assert [i["rule"] for i in daemon.incidents()] == ["rank-raised-at-start", "nccl-init-hang"]
    assert replays_the_same(daemon)
