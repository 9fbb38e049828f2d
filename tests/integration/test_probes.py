"""Each probe against a server or a process of the test's own."""

import asyncio
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from types import SimpleNamespace

import pynvml
import pytest
from aiohttp import web

from tests.harness import free_port
from tests.timeline import command, policy
from vllm_supervisor.model.actions import SendCanary
from vllm_supervisor.model.launch import Endpoint
from vllm_supervisor.model.observations import Gpu, Reach, Reply
from vllm_supervisor.probes.canary import CanarySender
from vllm_supervisor.probes.host import GpuReader, wait_for_gpu_memory
from vllm_supervisor.probes.http import Client, Scraper
from vllm_supervisor.probes.stacks import StackReader
from vllm_supervisor.system import procfs
from vllm_supervisor.system.children import Children
from vllm_supervisor.system.waiting import wait_until

POLICY = policy("probes: {interval: 0.05s}")
ANSWER = (200, {"choices": [{"text": "a b"}]})


@pytest.fixture
async def server():
    """Answers from `routes`: a (status, JSON) pair or a handler. Any other path gets 404."""
    stub = SimpleNamespace(routes={"/v1/models": (200, {"data": [{"id": "m"}]})}, seen=[])
    stub.routes["/health"] = (200, {})

    async def handle(request):
        stub.seen.append((request.path, request.headers, (await request.read()).decode("latin-1")))
        route = stub.routes.get(request.path, (404, {}))
        return (
            await route(request)
            if callable(route)
            else web.json_response(route[1], status=route[0])
        )

    runner = web.ServerRunner(web.Server(handle, handler_cancellation=True))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", port := free_port()).start()
    stub.client = Client(None, f"http://127.0.0.1:{port}", "key", connect_seconds=30)
    stub.canary = CanarySender(stub.client, POLICY)
    stub.ask = lambda pin=None, seconds=30: stub.canary.send(SendCanary(0, pin, seconds))
    yield stub
    await stub.client.close()
    await runner.cleanup()


async def never(_):
    await asyncio.Event().wait()


async def test_each_canary_has_an_id_of_its_own_that_marks_it_as_ours(server):
    server.routes["/v1/completions"] = ANSWER
    await server.ask()
    await server.ask()
    ids = {headers["X-Request-Id"] for _, headers, body in server.seen if body}
    assert len(ids) == 2
    assert all(re.fullmatch("vllm-supervisor-[0-9a-f]{32}", each) for each in ids)


async def test_the_canary_is_two_pinned_tokens(server):
    server.routes["/v1/completions"] = ANSWER
    assert (await server.ask(pin=1)).reply is Reply.ANSWERED
    _, headers, body = server.seen[-1]
    assert (headers["X-data-parallel-rank"], headers["Authorization"]) == ("1", "Bearer key")
    assert '"model": "m"' in body
    assert '"max_tokens": 2, "ignore_eos": true' in body


@pytest.mark.parametrize("path", ["/v1/embeddings", "/v1/score", "/pooling"])
async def test_the_canary_finds_the_model_s_task_once(server, path):
    server.routes |= {
        "/v1/completions": (200, {"error": "not supported"}),
        path: (200, {"data": [1]}),
    }
    assert (await server.ask()).reply is Reply.ANSWERED
    server.seen.clear()
    assert (await server.ask()).reply is Reply.ANSWERED
    assert [path for path, *_ in server.seen] == [path]


@pytest.mark.parametrize("status", [400, 401, 404, 429, 500, 503])
async def test_being_turned_away_is_not_a_hang(server, status):
    server.routes["/v1/completions"] = (status, {})
    result = await server.ask()
    assert result.reply is Reply.UNAVAILABLE
    assert f"/v1/completions answers {status}" in result.detail


async def test_an_error_counts_once_the_canary_has_worked_or_the_server_admits_it(server):
    server.routes["/v1/completions"] = ANSWER
    await server.ask()
    server.routes["/v1/completions"] = (500, {})
    assert (await server.ask()).reply is Reply.FAILED
    server.routes["/v1/completions"] = (503, {})
    assert (await server.ask()).reply is Reply.UNAVAILABLE
    server.routes["/health"] = (503, {})
    assert (await server.ask()).reply is Reply.UNANSWERED


@pytest.mark.parametrize("relaunched", [False, True])
@pytest.mark.parametrize("reply", [(500, {}), (400, {}), (404, {}), (200, {"choices": []})])
async def test_a_canary_that_has_worked_for_this_launch_has_failed(server, reply, relaunched):
    server.routes["/v1/completions"] = ANSWER
    digest = (await server.ask()).canary
    server.routes["/v1/completions"] = reply
    sender = CanarySender(server.client, POLICY) if relaunched else server.canary
    assert (await sender.send(SendCanary(0, None, 30, digest))).reply is Reply.FAILED


@pytest.mark.parametrize(("status", "reply"), [(400, Reply.ANSWERED), (500, Reply.FAILED)])
async def test_another_canary_stands_in_only_for_one_that_a_new_server_refuses(
    server, status, reply
):
    server.routes["/v1/score"] = server.routes["/pooling"] = (200, {"data": [1]})
    order = SendCanary(0, None, 30, (await server.ask()).canary)
    server.routes["/v1/score"] = (status, {})
    assert (await server.canary.send(order)).reply is Reply.FAILED
    assert (await CanarySender(server.client, POLICY).send(order)).reply is reply


@pytest.mark.parametrize("status", [408, 502, 504])
async def test_a_proxy_that_tires_of_waiting_is_no_failure_of_the_canary(server, status):
    server.routes["/v1/completions"] = ANSWER
    await server.ask()
    server.routes["/v1/completions"] = (status, {})
    assert (await server.ask()).reply is Reply.UNANSWERED


async def test_what_one_model_has_answered_is_not_held_against_another(server):
    server.routes["/v1/completions"] = ANSWER
    order = SendCanary(0, None, 30, (await server.ask()).canary)
    server.routes["/v1/models"] = (200, {"data": [{"id": "m", "root": "another"}]})
    server.routes["/v1/completions"] = (500, {})
    assert (await CanarySender(server.client, POLICY).send(order)).reply is Reply.UNAVAILABLE


async def test_a_server_that_answers_503_to_everything_owes_an_answer(server):
    server.routes["/v1/completions"] = ANSWER
    await server.ask()
    server.routes["/v1/completions"] = server.routes["/v1/models"] = (503, {})
    assert [(await server.ask()).reply for _ in range(2)] == [Reply.UNAVAILABLE, Reply.UNANSWERED]


async def test_an_edited_canary_is_sent_at_once_and_its_refusal_kills_nothing(server):
    server.routes["/v1/completions"] = ANSWER
    order = SendCanary(0, None, 30, (await server.ask()).canary)
    server.canary.policy = policy(
        """http: {canaries: {generate: {body: '{"prompt": "NEW"}'}}, hold_checks: {/mine: paused}}"""
    )
    server.routes["/v1/completions"] = (400, {})
    assert (await server.canary.send(order)).reply is Reply.UNAVAILABLE
    assert "NEW" in str(server.seen)
    assert "/mine" in [path for path, *_ in server.seen]


async def test_no_canary_goes_to_a_server_that_it_would_crash(server):
    launch = command("""vllm serve m --kv-transfer-config '{"kv_connector":"P2pNcclConnector"}'""")
    result = await CanarySender(server.client, POLICY, launch).send(SendCanary(0, None, 30))
    assert (result.reply, server.seen) == (Reply.UNAVAILABLE, [])


async def test_a_slow_scrape_gets_longer_the_next_time(server):
    async def slow(_):
        await asyncio.sleep(0.6)
        return web.Response(text="vllm:prompt_tokens_total 3\n")

    scraper = Scraper(server.client, policy("probes: {timeout: 0.5s}"))
    server.routes["/metrics"] = never
    assert (await scraper.scrape()).reach is Reach.SILENT
    server.routes["/metrics"] = slow
    assert (await scraper.scrape()).reach is Reach.ANSWERED


async def test_headers_alone_are_no_answer(server):
    async def headers_only(request):
        await web.StreamResponse().prepare(request)
        await never(request)

    server.routes["/v1/completions"] = headers_only
    assert (await server.ask(seconds=0.3)).reply is Reply.UNANSWERED


@pytest.mark.parametrize(
    ("route", "reply"), [((200, {"is_sleeping": True}), Reply.HELD), (never, Reply.UNANSWERED)]
)
async def test_no_canary_goes_to_an_engine_that_may_be_asleep(server, route, reply):
    server.routes["/is_sleeping"] = route
    assert (await server.ask(seconds=30 if reply is Reply.HELD else 0.3)).reply is reply
    assert "/v1/completions" not in [path for path, *_ in server.seen]


async def test_a_pause_that_catches_the_canary_in_flight(server):
    async def pause(request):
        server.routes["/is_paused"] = (200, {"is_paused": True})
        await never(request)

    server.routes |= {"/is_paused": (200, {"is_paused": False}), "/v1/completions": pause}
    assert (await server.ask()).reply is Reply.HELD


async def test_a_scrape_tells_silence_from_refusal_and_from_missing_series(server):
    async def endless(request):
        await (response := web.StreamResponse()).prepare(request)
        while True:
            await response.write(b"x" * 2**20)

    server.routes |= {"/metrics": endless, "/version": (200, {"version": "0.6.6"})}
    scraped = await Scraper(server.client, POLICY).scrape()
    assert (scraped.reach, scraped.engines, scraped.version) == (Reach.ANSWERED, {}, "0.6.6")
    server.routes["/metrics"] = never
    assert (
        await Scraper(server.client, policy("probes: {timeout: 0.2s}")).scrape()
    ).reach is Reach.SILENT
    server.client.url = f"http://127.0.0.1:{free_port()}"
    assert (await Scraper(server.client, POLICY).scrape()).reach is Reach.REFUSED


@pytest.mark.parametrize("lag", [0, 0.03], ids=["with CPU to spare", "starved"])
async def test_an_address_that_drops_our_packets_is_not_a_silent_server(lag):
    rules, loop = policy("probes: {timeout: 1s}"), asyncio.get_running_loop()

    def hold_up_the_loop():
        if deaf.fileno() >= 0:
            time.sleep(lag)
            loop.call_later(0.001, hold_up_the_loop)

    loop.call_soon(hold_up_the_loop)
    with socket.create_server(("127.0.0.1", 0), backlog=0) as deaf:
        address = deaf.getsockname()
        with socket.create_connection(address):  # fills its queue
            client = Client(Endpoint(*address), None, None, connect_seconds=0.5)
            assert (await Scraper(client, rules).scrape()).reach is Reach.REFUSED
            await client.close()


async def test_those_who_ask_for_the_gpus_together_share_a_reading(nvml):
    reader = GpuReader()
    first, second = await asyncio.gather(reader.sample(30), reader.sample(30))
    assert first.gpus
    assert first is second


async def test_an_old_server_redirects_its_metrics(server):
    async def metrics(_):
        return web.Response(text="vllm:prompt_tokens_total 3")

    server.routes |= {"/metrics": (307, {}), "/metrics/": metrics}
    assert (await Scraper(server.client, POLICY).scrape()).engines[0].tokens == 3


SLEEPER = """
import threading, time
from vllm_supervisor.simulator.worker import allow_stack_reading
def doze():
    allow_stack_reading()
    print(flush=True)
    time.sleep(600)
threading.Thread(target=time.sleep, args=[600], daemon=True).start()
doze()
"""


@pytest.mark.parametrize("stopped", [False, True])
async def test_the_main_thread_s_stack_is_read_even_from_a_stopped_process(stopped):
    with Children() as children:
        child = children.spawn([sys.executable, "-c", SLEEPER])
        with child.stdout, child.stderr:
            child.stdout.readline()
            await children.run(["sh", "-c", f"kill -{'STOP' if stopped else 'CONT'} {child.pid}"])
            sample = await StackReader(children).sample([child.pid], 30)
            os.kill(child.pid, signal.SIGKILL)
            await child.exit_code
    assert [frame.function for frame in sample.stacks[child.pid][0]] == ["doze", "<module>"]


@pytest.mark.parametrize(
    ("behaviour", "seconds", "problem"),
    [
        ("echo 'Permission Denied: Try running again' >&2; exit 1", 30, "CAP_SYS_PTRACE"),
        ("echo not json", 30, "printed no stack"),
        ("sleep 600", 0.2, "does not finish in time"),
    ],
)
async def test_stacks_that_cannot_be_read_say_why(
    tmp_path, monkeypatch, behaviour, seconds, problem
):
    (tmp_path / "py-spy").write_text(f"#!/bin/sh\n{behaviour}\n")
    (tmp_path / "py-spy").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    with Children() as children:
        sample = await StackReader(children).sample([os.getpid()], seconds)
    assert not sample.stacks
    assert problem in sample.problems[os.getpid()]


@pytest.fixture
def nvml(monkeypatch):
    """Stands in for the driver: one GPU, which cannot report its utilisation."""

    def unsupported(_):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    gpu = SimpleNamespace(readings=[(7, [42])], reserved=2, is_old=False)

    def memory(_, version=None):
        if version and gpu.is_old:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)
        used, gpu.pids = gpu.readings.pop(0)
        return SimpleNamespace(used=used if version else used + gpu.reserved, total=80)

    for name, function in {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetCount": lambda: 1,
        "nvmlDeviceGetHandleByIndex": lambda index: index,
        "nvmlDeviceGetName": lambda _: "H100",
        "nvmlDeviceGetMemoryInfo": memory,
        "nvmlDeviceGetUtilizationRates": unsupported,
        "nvmlDeviceGetComputeRunningProcesses": lambda _: [
            SimpleNamespace(pid=p) for p in gpu.pids
        ],
    }.items():
        monkeypatch.setattr(pynvml, name, function)
    return gpu


async def test_a_gpu_reports_what_it_can_and_what_its_driver_reserves_is_not_in_use(nvml):
    assert (await GpuReader().sample(30)).gpus == (Gpu(0, "H100", 7, 80, None, (42,)),)


async def test_an_old_driver_s_memory_is_read_too(nvml):
    nvml.is_old = True
    (gpu,) = (await GpuReader().sample(30)).gpus
    assert (gpu.used_bytes, gpu.total_bytes) == (9, 80)


async def test_a_stuck_driver_is_a_missing_probe(nvml, monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(pynvml, "nvmlInit", released.wait)
    assert "does not answer" in (await GpuReader().sample(0.1)).problem
    monkeypatch.setattr(pynvml, "nvmlDeviceGetCount", lambda: 0)
    released.set()


async def test_the_wait_for_gpu_memory_ends_when_ours_is_freed(nvml):
    nvml.readings = [(70, [42, 9]), (70, [42, 9]), (10, [9]), (10, [9]), "not reached"]
    await wait_for_gpu_memory(GpuReader(), {42}, 30)
    assert nvml.readings == ["not reached"]


def test_a_process_at_rest_gives_the_same_sample_until_it_reads():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as cat:

        def at_rest_after_echoing():
            cat.stdin.write(b"x")
            assert cat.stdout.read(1) == b"x"
            assert asyncio.run(wait_until(lambda: procfs.stat(cat.pid).state == "S", 10))
            return procfs.stat(cat.pid)

        stat = at_rest_after_echoing()
        first = procfs.sample(stat)
        assert procfs.sample(stat) is first
        at_rest_after_echoing()
        assert procfs.sample(stat).read_bytes == first.read_bytes + 1
