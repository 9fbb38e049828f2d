"""The check of answers, clients' connections and the model's files, against real sockets and files."""

import os
import socket
from contextlib import ExitStack

import pytest
from aiohttp import web

from tests.harness import free_port
from tests.integration.test_probes import ANSWER, POLICY, server  # noqa: F401 - a fixture
from tests.timeline import command
from vllm_supervisor.model.actions import SendCanary
from vllm_supervisor.model.launch import Endpoint
from vllm_supervisor.model.observations import Replies, Reply
from vllm_supervisor.probes.api_server import ClientConnections, model_digest
from vllm_supervisor.probes.canary import CanarySender
from vllm_supervisor.system import procfs
from vllm_supervisor.vllm.metrics import parse_metrics, parse_replies

NAN_ERROR = {"error": {"message": "Out of range float values are not JSON compliant: nan"}}


def completion(logprob=-0.1, top=None):
    logprobs = {"tokens": [" D"], "token_logprobs": [logprob], "top_logprobs": [top or {" E": -5}]}
    return {"choices": [{"text": " D", "logprobs": logprobs}], "usage": {"total_tokens": 21}}


@pytest.fixture
def check(server):  # noqa: F811
    """Lets the plain canary work once, and then sends two prompts, which get `reply`."""

    async def send(reply, path="/v1/completions", prompts=("letters", "fox")):
        server.routes[path] = ANSWER if "completions" in path else (200, {"data": [1]})
        await server.ask()
        server.routes[path] = reply
        return await server.canary.send(SendCanary(0, None, 30, prompts=prompts))

    return send


async def test_each_prompt_is_a_request_and_its_tokens_are_counted(check):
    result = await check((200, completion(top={" D": -9, " E": -5})))
    assert (result.check, result.requests, result.tokens) == ("generate", 2, 42)
    assert result.answers["fox"].logprobs == ({" D": -0.1, " E": -5},)


@pytest.mark.parametrize(
    "reply",
    [(400, NAN_ERROR), (500, NAN_ERROR), (200, completion(None)), (200, completion(float("nan")))],
)
async def test_nan_is_an_answer_however_it_arrives(check, reply):
    result = await check(reply)
    assert (result.reply, result.answers["fox"].is_finite) == (Reply.ANSWERED, False)


@pytest.mark.parametrize(("last", "is_finite"), [(1.0, True), (None, False)])
async def test_a_part_of_an_embedding_is_kept_and_all_of_it_must_be_finite(check, last, is_finite):
    reply = 200, {"data": [{"embedding": [1.0] * 4095 + [last]}]}
    answer = (await check(reply, "/v1/embeddings", ("cat",))).answers["cat"]
    assert (answer.is_finite, answer.vector) == (is_finite, (0.0625,) * 256 * is_finite)


@pytest.mark.parametrize(
    "logprobs",
    [None, {}, {"tokens": ["a"]}, {"tokens": [1], "token_logprobs": ["x"], "top_logprobs": [3]}],
)
async def test_without_usable_logprobs_the_plain_canary_decides(check, logprobs):
    result = await check((200, {"choices": [{"text": "a", "logprobs": logprobs}]}))
    assert (result.reply, result.answers) == (Reply.ANSWERED, {})
    assert "answers 200 to the check" in result.unchecked


@pytest.mark.parametrize(("status", "reply"), [(500, Reply.FAILED), (429, Reply.UNAVAILABLE)])
async def test_an_error_or_a_full_queue_is_no_wrong_answer(check, status, reply):
    result = await check((status, {}))
    assert (result.reply, result.answers) == (reply, {})


async def test_prompts_that_overflow_a_short_queue_are_sent_again(check):
    statuses = iter([200, 503, 200])

    async def reply(_):
        return web.json_response(completion(), status=next(statuses))

    assert (await check(reply)).answers.keys() == {"letters", "fox"}


async def test_random_weights_get_no_check(server):  # noqa: F811
    server.routes["/v1/completions"] = ANSWER
    sender = CanarySender(server.client, POLICY, command("vllm serve m --load-format dummy"))
    assert (await sender.send(SendCanary(0, None, 30))).check is None


@pytest.mark.parametrize("is_unix", [False, True])
def test_connections_are_those_that_the_server_has_accepted(tmp_path, is_unix):
    endpoint = Endpoint("127.0.0.1", free_port(), str(tmp_path / "s") if is_unix else None)
    family = socket.AF_UNIX if is_unix else socket.AF_INET
    address, reader = endpoint.unix_socket or (endpoint.host, endpoint.port), ClientConnections()
    with ExitStack() as stack:
        client = stack.enter_context(socket.socket(family))
        assert reader.read([os.getpid()], endpoint) is None  # nothing of this process listens there
        listener = stack.enter_context(socket.create_server(address, family=family))
        assert reader.read([os.getpid()], endpoint) == ()
        client.connect(address)
        with listener.accept()[0]:
            (port,) = reader.read([os.getpid()], endpoint)
            assert is_unix or port == client.getsockname()[1]
        assert reader.read([os.getpid()], endpoint) == ()


def test_our_own_connections_cost_no_read_of_the_kernel_s_table_and_hide_no_client(monkeypatch):
    endpoint, reader, reads = Endpoint("127.0.0.1", free_port()), ClientConnections(), []
    read_table = procfs.connections_to
    monkeypatch.setattr(procfs, "connections_to", lambda *a: reads.append(a) or read_table(*a))
    with ExitStack() as stack:
        listener = stack.enter_context(socket.create_server((endpoint.host, endpoint.port)))
        ours, theirs = (stack.enter_context(socket.socket()) for _ in range(2))

        def connect(end):
            end.connect((endpoint.host, endpoint.port))
            stack.enter_context(listener.accept()[0])
            return end.getsockname()[1]

        assert reader.read([os.getpid()], endpoint) == ()
        own_ports = [connect(ours)]
        assert (reader.read([os.getpid()], endpoint, own_ports), len(reads)) == ((), 1)
        client = connect(theirs)
        assert reader.read([os.getpid()], endpoint, own_ports) == (client,)


@pytest.mark.parametrize("on_hub", [False, True])
def test_the_digest_of_a_model_follows_its_files(tmp_path, on_hub):
    folder = tmp_path / "hub/models--org--name/refs" if on_hub else tmp_path / "model"
    launch = command("vllm serve m", {"HF_HOME": str(tmp_path)})

    def look():
        return model_digest(os.getpid(), "org/name" if on_hub else str(folder), launch)

    assert look() is None
    folder.mkdir(parents=True)
    (folder / "main").write_text("first")
    first = look()
    assert first is not None
    assert look() == first
    (folder / "main").write_text("second")
    assert look() not in (first, None)


def test_speed_and_replies_are_read_from_vllm_s_series():
    text = """
vllm:generation_tokens_total{engine="0"} 9.0
vllm:cache_config_info{block_size="16",engine="0",num_gpu_blocks="100"} 1.0
vllm:request_success_total{engine="0",finished_reason="length"} 5.0
vllm:request_success_total{engine="0",finished_reason="abort"} 7.0
vllm:request_success_total{engine="0",finished_reason="error"} 3.0
vllm:inter_token_latency_seconds_count{engine="0"} 0.0
vllm:request_inference_time_seconds_count{engine="0"} 4.0
vllm:request_inference_time_seconds_sum{engine="0"} 0.5
http_requests_total{handler="/v1/models",method="GET",status="2xx"} 50.0
http_requests_total{handler="/v1/completions",method="POST",status="2xx"} 7.0
http_requests_total{handler="/v1/completions",method="POST",status="4xx"} 20.0
http_requests_total{handler="/v1/completions",method="POST",status="5xx"} 1.0
http_requests_total{handler="/collective_rpc",method="POST",status="2xx"} 1.0
"""
    engine = parse_metrics(text, POLICY.metrics)[0]
    assert (engine.cache_tokens, engine.block_tokens, engine.finished) == (1600, 16, 5)
    assert (engine.latencies, engine.latency_seconds) == (4, 0.5)
    assert parse_replies(text, POLICY.metrics) == Replies(7, 1, weight_updates=1, errors=3)
