"""Hangs in the shapes that they have on a GPU, where only the output rank waits for the device."""

import pytest

from tests.harness import in_background, request
from tests.integration.simulated import GPU, MOE_ON_GPU, QUICK, Simulated
from vllm_supervisor.simulator.faults import Fault

# The later rules keep their minutes, so only these can give a verdict before the wait ends.
EARLY = QUICK.replace(
    "hangs:",
    """hangs:
  rank-behind: {when: {rank_behind_for: 1s, same_step_for: 1s}}
  silent-rank-at-start: {when: {rank_apart_for: 2s, unexplained_for: 2s}}""",
)
# Apart from the others, as it would fire before enough stacks have been read to name a rank.
OVERDUE = QUICK.replace("hangs:", "hangs:\n  overdue-step: {when: {same_step_for: 2s}}")
SMALL_BATCH = ("--max-num-batched-tokens", "64")  # keeps the longest healthy step short
variant = pytest.mark.variant


def hang(tmp_path, flags, env, kind, rank, policy):
    """The incident for a fault in a client's request, once the server's pace is known."""
    token = tmp_path / "now"
    options = {"faults": [Fault(kind, "step", rank, token=str(token))], "env": env}
    with Simulated(tmp_path, *flags.split(), *SMALL_BATCH, policy=policy, **options) as daemon:
        daemon.wait_until("serving")
        daemon.wait_for(daemon.answers)
        token.touch()
        pinned = {"X-data-parallel-rank": "1"} if "-dp" in flags else {}
        in_background(request, daemon.port, "/v1/completions", {"max_tokens": 50}, pinned)
        return daemon.wait_for_incident(1)


@pytest.mark.parametrize(
    ("flags", "env", "rank"),
    [
        pytest.param("-tp 2", GPU, 0, id="its peer is idle"),
        pytest.param("-tp 2", GPU, 1, id="an output thread waits"),
        pytest.param("-tp 2 --no-async-scheduling", GPU, 1, id="rank 0 waits", marks=variant),
        pytest.param("-dp 2", MOE_ON_GPU, 1, id="another engine waits"),
        pytest.param("-dp 2 -tp 2", MOE_ON_GPU, 2, id="one of its ranks waits", marks=variant),
    ],
)
def test_a_rank_that_is_stuck_on_the_host_is_named(tmp_path, flags, env, rank):
    incident = hang(tmp_path, flags, env, "spin", rank, EARLY)
    assert (incident["cause"], incident["ranks"]) == ("silent-rank", [rank])
    assert "launch_kernel" in incident["reason"]


def test_a_hang_on_one_of_two_devices_blames_no_rank(tmp_path):
    incident = hang(tmp_path, "-tp 2", GPU, "device", 1, OVERDUE)
    assert (incident["cause"], incident["rule"]) == ("engine-stall", "overdue-step")
    assert (incident["ranks"], "synchronize" in incident["reason"]) == ([], True)


@pytest.mark.parametrize(
    ("kind", "frame"),
    [("spin", "launch_kernel"), pytest.param("device", "synchronize", marks=variant)],
)
def test_the_only_rank_hangs_inside_the_engine(tmp_path, kind, frame):
    incident = hang(tmp_path, "", GPU, kind, 0, OVERDUE)
    assert (incident["cause"], incident["rule"]) == ("engine-stall", "overdue-step")
    assert frame in incident["reason"]


def test_a_rank_that_keeps_its_peer_from_connecting_is_named(tmp_path):
    faults = [Fault("spin", "init", 1)]
    with Simulated(tmp_path, "-tp", "2", faults=faults, env=GPU, policy=EARLY) as daemon:
        incident = daemon.wait_for_incident(1)
    assert (incident["cause"], incident["ranks"]) == ("silent-rank", [1])
    assert "launch_kernel" in incident["reason"]
