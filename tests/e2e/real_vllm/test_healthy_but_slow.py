"""What looks like a hang and is not. No deadline here is longer than the default's."""

import json
import time

import pytest
import trustme

from tests.e2e.real_vllm.server import MODEL, RealVllm
from tests.harness import cli, in_background
from vllm_supervisor.simulator.faults import Fault

EARLY = pytest.mark.xdist_group("healthy")  # xdist starts with groups and ends with single tests
KEY = "sk-real-7f3a9c1e"
# Canaries go out between scrapes and give up soon, so that an overload holds them up.
POLICY = """
version: 1
probes: {canary_after: 0.5s, idle_canary_every: 0.5s, canary_timeout: 3s}
doubts: {stalled: {when: {unexplained_for: 5s}}}
hangs: {engine-stall: {when: {unexplained_for: 8s}}}
"""


@pytest.fixture(scope="class")
def server(tmp_path_factory):
    flags = ("-tp", "2", "--max-num-seqs", "2", "--max-num-batched-tokens", "2")
    flags += ("--block-size", "32")  # a prefill shows once a block, and the doubt comes after 5 s
    flags += ("--enable-log-requests",)
    env = {"VLLM_SERVER_DEV_MODE": "1", "TORCHDYNAMO_DISABLE": "0"}  # this one really compiles
    folder = tmp_path_factory.mktemp("healthy")
    with RealVllm(folder, *flags, key=KEY, env=env, policy=POLICY) as running:
        running.wait_for_ranks(2)
        yield running


def left_alone(server):
    return not server.incidents() and not {"suspect", "recovering"} & set(server.states())


def overload(server, requests):
    """Returns how long the queue took to clear, having checked readiness all the while."""
    began = time.monotonic()
    answers = [in_background(server.complete, 200) for _ in range(requests)]

    def finished():
        assert server.ready()
        return all(answer.done() for answer in answers)

    server.wait_for(finished)
    assert [answer.result() for answer in answers] == [200] * requests
    return time.monotonic() - began


@EARLY
class TestOneServer:
    def test_the_api_key_is_used_and_never_written(self, server):
        assert server.status()["probes"]["canary"]["working"]
        assert server.call("/v1/models", headers={"Authorization": "Bearer wrong"})[0] == 401
        assert (
            KEY not in str(server.events()) + cli("status", "--state-dir", server.state_dir).stdout
        )
        assert KEY.encode() not in (server.state_dir / "state.db").read_bytes()

    def test_requests_that_quote_a_fatal_error(self, server):
        fatal = "\ntorch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB\n"
        plain = {"model": MODEL, "prompt": fatal, "max_tokens": 1}
        chat = {"model": MODEL, "messages": [{"role": fatal, "content": fatal}]}
        requests = [
            ("/v1/completions", plain | {"stop": [fatal]}),
            ("/v1/completions", plain | {"model": fatal}),
            ("/v1/completions", plain | {"max_tokens": fatal}),
            ("/v1/completions", plain | {"structured_outputs": {"grammar": fatal}}),
            ("/v1/chat/completions", chat),
        ]
        for path, body in requests:
            server.call(path, body, {"X-Request-Id": fatal.strip()})
            for log in (server.stdout, server.stderr):
                assert json.loads(cli("diagnose", log, "--json").stdout)["verdict"] == "healthy"
        assert "CUDA out of memory" in server.stdout.read_text()
        assert left_alone(server)

    def test_an_overload_in_which_canaries_wait(self, server, report):
        def late():
            """One that was sent before the metrics showed the queue gives up, and others stay."""
            quick = server.metric("canary_duration_seconds_bucket", le="2.5")
            slow = server.metric("canary_duration_seconds_count") - quick
            return slow + server.metric("canaries_total", reply="unanswered")

        before = late()
        report("ready throughout", overload(server, 8))
        server.wait_for(lambda: late() > before, 60)
        assert left_alone(server)

    def test_a_long_chunked_prefill(self, server, report):
        began = time.monotonic()
        assert server.complete(1, prompt=list(range(1000, 1510))) == 1
        report("to its first token", time.monotonic() - began)
        assert left_alone(server)

    @pytest.mark.parametrize(
        ("hold", "release"), [("/pause?mode=keep", "/resume"), ("/sleep", "/wake_up")]
    )
    def test_a_pause_or_sleep_is_a_hold(self, server, hold, release):
        assert server.call(hold, {})[0] == 200
        server.wait_until("held")
        with pytest.raises(TimeoutError):  # for longer than a stall may last here
            server.complete(timeout=15)
        assert server.status()["state"] == "held"
        assert server.call(release, {})[0] == 200
        server.wait_until("serving")
        assert server.complete() == 2
        assert left_alone(server)


@EARLY
def test_a_200_s_compile_in_the_first_request_then_an_overload_without_stats(tmp_path, report):
    fault = Fault("compile", "first-request", rank=1, seconds=200)
    flags = ("-tp", "2", "--max-num-seqs", "2", "--disable-log-stats")
    with RealVllm(tmp_path, *flags, faults=[fault]) as server:
        server.wait_until("warming", reason="ninja is busy under rank 1")
        status = server.wait_until("serving")
        assert server.stdout.read_text().count("No available shared memory broadcast block") >= 3
        assert "--disable-log-stats" in status["probes"]["metrics"]["problem"]
        report("ready throughout the overload", overload(server, 8))
        assert left_alone(server)


@pytest.mark.parametrize(
    "model",
    [
        "sentence-transformers/all-MiniLM-L6-v2",
        pytest.param("cross-encoder/ms-marco-MiniLM-L6-v2", marks=pytest.mark.variant),
    ],
)
def test_the_canary_fits_a_pooling_model_behind_tls_or_a_unix_socket(tmp_path, model):
    pem = tmp_path / "server.pem"
    trustme.CA().issue_cert("llm.example").private_key_and_cert_chain_pem.write_to_path(pem)
    flags = ["--uds", tmp_path / "s"] if "cross" in model else ["--ssl-certfile", pem]
    with RealVllm(tmp_path, *flags, model=model) as server:
        server.wait_for_ranks(1)
        server.wait_for(lambda: server.metric("canaries_total", reply="answered") >= 2)
        assert left_alone(server)


@pytest.mark.parametrize(
    ("model", "flags", "route"),
    [
        ("openai/whisper-tiny", [], "/v1/audio/transcriptions"),
        pytest.param(
            MODEL, ["--skip-tokenizer-init"], "/v1/completions", marks=pytest.mark.variant
        ),
    ],
)
def test_the_canary_fits_a_server_that_refuses_text(tmp_path, model, flags, route):
    with RealVllm(tmp_path, *flags, model=model) as server:
        server.wait_until("serving", reason="it answers")
        server.wait_for(lambda: server.metric("canaries_total", reply="answered") >= 3)
        assert server.stdout.read_text().count(f'"POST {route} HTTP/1.1" 200') >= 2
        assert server.status()["canaries"].keys() == {"answered"}
        assert left_alone(server)
