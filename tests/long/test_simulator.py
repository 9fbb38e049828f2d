"""Where the simulator must count and fail as vLLM does, with no supervisor to step in."""

from contextlib import closing
from http.client import HTTPConnection

import pytest

from tests.harness import alive, request
from tests.integration.simulated import GPU, Simulated
from vllm_supervisor.simulator.faults import Damage, Fault
from vllm_supervisor.simulator.scheduler import Request, Scheduler


def test_a_chunked_prompt_shows_only_in_the_cache_until_its_first_token():
    scheduler = Scheduler(slots=8, batch_tokens=32)
    scheduler.requests[0] = Request(prompt_tokens=70, max_tokens=2)
    steps = [scheduler.update_from_output(scheduler.schedule(), [Damage()]) for _ in range(4)]
    assert [(s.prompt_tokens, s.tokens) for s in steps] == [(0, 0), (0, 0), (70, 1), (0, 1)]
    assert 0 < steps[0].cache_usage < steps[1].cache_usage < steps[2].cache_usage
    assert [step.prefill_seconds > 0 for step in steps] == [False, False, False, True]
    assert (steps[-1].finished, steps[-1].cache_usage) == ((0,), 0)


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


@pytest.mark.parametrize(("ranks", "env"), [(1, {}), (2, {}), (2, GPU)])
def test_a_poisoned_prompt_crashes_the_engine_which_logs_the_request(tmp_path, ranks, env):
    poison = Fault("crash", "poison", rank=None, prompt_tokens=3)
    with Simulated(tmp_path, "-tp", ranks, faults=[poison], env=env) as daemon:
        daemon.wait_until("serving")
        assert daemon.answers()
        body = {"prompt": "one two three", "max_tokens": 5, "stop": ["CONFIDENTIAL"]}
        assert request(daemon.port, "/v1/completions", body, {"X-Request-Id": "mine"})[0] == 500
        incident = daemon.wait_for_incident(1)
        (named,) = incident["requests"]
        assert named["id"].startswith("cmpl-mine-0-")
        assert (named["prompt_tokens"], named["sampling"]) == (3, {"stop": True, "max_tokens": 5})
        assert incident["cause"] == "cuda-illegal-access"
        assert "cmpl-mine" not in str(daemon.public_status())


def test_an_upload_to_a_model_that_takes_none_is_refused_as_by_vllm(tmp_path):
    with Simulated(tmp_path) as daemon:
        daemon.wait_until("serving")
        with closing(HTTPConnection("127.0.0.1", daemon.port, timeout=30)) as connection:
            form = {"Content-Type": "multipart/form-data; boundary=x"}
            connection.request("POST", "/v1/audio/transcriptions", b"--x\r\n\xa0\r\n--x--", form)
            assert connection.getresponse().status == 404
