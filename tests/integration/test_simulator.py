"""Where the simulator must fail as vLLM does, with no supervisor to step in."""

from tests.harness import alive, request
from tests.integration.simulated import Simulated
from vllm_supervisor.simulator.faults import Fault


def test_a_step_that_outlasts_vllms_own_timeout_fails_its_request_and_ends_the_server(tmp_path):
    token = tmp_path / "now"
    with Simulated(
        tmp_path,
        *("-tp", "2"),
        faults=[Fault("sleep", "step", token=str(token))],
        env={"VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS": "2"},
        options=["--observe"],
        policy=None,
    ) as daemon:
        ranks = daemon.wait_for_ranks(2)
        token.touch()
        assert request(daemon.port, "/v1/completions", {"max_tokens": 2})[0] == 500
        daemon.exit_code()
        assert "TimeoutError: RPC call to execute_model timed out." in daemon.stdout.read_text()
        assert "exited with code 0" in daemon.incidents()[0]["reason"]
        assert not alive(ranks)
