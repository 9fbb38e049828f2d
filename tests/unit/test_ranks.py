"""Lines, processes and metrics are put down to the right rank, phase and engine."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.timeline import command, policy
from vllm_supervisor.detect.state import ServerState
from vllm_supervisor.detect.update import observe
from vllm_supervisor.model.observations import (
    EngineMetrics,
    Printed,
    ProcessesSampled,
    ProcessSample,
)
from vllm_supervisor.vllm.lines import Line, LineSplitter, Source, parse_line
from vllm_supervisor.vllm.metrics import parse_metrics
from vllm_supervisor.vllm.secrets import Redactor
from vllm_supervisor.vllm.settings import topology_of

INFO = "INFO 01-02 03:04:05 [core.py:12]"
SPAWNED = "python -c from multiprocessing.spawn import spawn_main; spawn_main()"


def view_of(flags, lines=(), processes=()):
    typed = command(f"vllm serve m {flags}")
    view = ServerState(policy(), topology_of(typed), Redactor(typed), 0, top=1)
    samples = tuple(ProcessSample(pid, parent, pid, title) for pid, parent, title in processes)
    observe(view, 1, ProcessesSampled(samples))
    observe(view, 2, Printed(tuple(lines)))
    return view


def ranks(view):
    return {member.pid: member.rank for member in view.members.values() if member.is_rank}


@pytest.mark.parametrize(
    ("raw", "expected"),
    [
        ("INFO 01-02 03:04:05 api_server.py:154] hi", Line("hi", "INFO")),
        ("INFO:     hi", Line("hi", "INFO")),
        (f"(APIServer pid=7) {INFO} hi", Line("hi", "INFO", Source(7), "APIServer")),
        (f"\x1b[1;36m(VllmWorker rank=1 pid=7)\x1b[0;0m {INFO} hi", Line("hi", "INFO", Source(7), "VllmWorker rank=1")),
        ("(EngineCore pid=1) (Worker_TP1 pid=7) hi", Line("hi", None, Source(7), "Worker_TP1")),
        ("(pid=7) hi [repeated 3x across cluster] (Ray deduplicates)", Line("hi", None, Source(7))),
        ("(RayWorkerProc pid=7, ip=192.0.2.1) (Worker_TP1 pid=7) hi", Line("hi", None, Source(7, "192.0.2.1"), "Worker_TP1")),
        (f"pod-1 (Worker pid=7) {INFO} hi", Line("hi", "INFO", Source(7), "Worker")),
        (f"(Worker pid=7) pod-1 {INFO} hi", Line("hi", "INFO", Source(7), "Worker")),
        (f"{INFO} says (Worker pid=7) hi", Line("says (Worker pid=7) hi", "INFO")),
        ('{"not": "a record"}', Line('{"not": "a record"}')),
    ],
)  # fmt: skip
def test_a_line_is_taken_apart(raw, expected):
    assert [line[:4] for line in parse_line(raw, logging_prefix="pod-1 ")] == [expected[:4]]


def test_a_json_record_with_a_traceback():
    record = {"levelname": "ERROR", "processName": "Worker_TP1", "process": 7, "message": "Oops."}
    lines = parse_line(json.dumps(record | {"exc_info": "Traceback:\nKeyError: 1"}))
    assert [line.text for line in lines] == ["Oops.", "Traceback:", "KeyError: 1"]
    assert {line[1:4] for line in lines} == {("ERROR", Source(7), "Worker_TP1")}


@given(st.binary(max_size=200) | st.text("a\r\né", max_size=50).map(str.encode), st.integers(1, 9))
def test_lines_do_not_depend_on_how_the_stream_is_cut(data, size):
    whole, pieces = LineSplitter(), LineSplitter()
    chunks = [data[start : start + size] for start in range(0, len(data), size)]
    expected = [line for chunk in ([data, b""]) for line in whole.feed(chunk)]
    assert [line for chunk in [*chunks, b""] for line in pieces.feed(chunk)] == expected


def test_an_endless_line_is_cut():
    splitter = LineSplitter()
    assert not any(splitter.feed(b"x" * 2**16) for _ in range(50))
    assert splitter.feed(b"\nnext\n") == ("x" * 8192, "next")


@pytest.mark.parametrize(
    ("flags", "line", "rank"),
    [
        ("-tp 2", "(Worker_TP1 pid=7) hi", 1),
        ("-tp 2", "(VllmWorker rank=1 pid=7) hi", 1),
        ("-tp 2", "(VllmWorker-1 pid=7) hi", 1),
        ("-tp 2", f"(Worker pid=7) {INFO} world_size=2 rank=1 local_rank=1", 1),
        ("-tp 2 -pp 2", "(Worker_PP1_TP0 pid=7) hi", 2),
        ("-tp 2 -pcp 2 -pp 2", "(Worker_PP1_PCP1_TP1_DCP1 pid=7) hi", 7),
        ("-tp 2 -dp 2", "(Worker_DP1_TP1_EP3 pid=7) hi", 3),
        ("", "(Worker_TP3 pid=7) a script hid the size", 3),
        ("", "(EngineCore_DP0 pid=7) one GPU", 0),
        ("-dp 2", "(EngineCore_1 pid=7) hi", 1),
        ("-tp 8 --worker-use-ray", "(RayWorkerWrapper pid=7, ip=192.0.2.1) [rank5]: oops", 5),
        ("-tp 2 --worker-use-ray", "(RayWorkerVllm pid=7) h:7:8 [1] NCCL INFO comm 0x5 rank 1 nranks 2", 1),
        ("-tp 2 --worker-use-ray", "(RayWorkerVllm pid=7) nothing gives it away", None),
        ("-tp 2", "(EngineCore pid=7) hi", None),
        ("", "(APIServer_DPRank_0 pid=7) hi", None),
    ],
)  # fmt: skip
def test_a_rank_is_read_from_its_lines(flags, line, rank):
    assert ranks(view_of(flags, [line])).get(7) == rank


def test_workers_with_one_title_are_told_apart_by_their_engines():
    processes = [(1, 0, "vllm"), (2, 1, "VLLM::DPCoordinator"), (3, 1, "VLLM::EngineCore_DP0")]
    processes += [(4, 1, "VLLM::EngineCore_DP1"), (5, 4, "VLLM::Worker"), (6, 3, "VLLM::Worker")]
    assert ranks(view_of("-dp 2", processes=processes)) == {5: 1, 6: 0}


def test_workers_that_have_not_named_themselves_are_ranked_by_age():
    processes = [
        (1, 0, "vllm"),
        (2, 1, "VLLM::EngineCore"),
        (3, 2, SPAWNED),
        (4, 2, "VLLM::Worker"),
    ]
    assert ranks(view_of("-tp 2", processes=processes)) == {3: 0, 4: 1}
    assert ranks(view_of("-tp 4", processes=processes)) == {}


def test_a_fork_of_a_worker_is_not_a_second_rank():
    processes = [
        (1, 0, "vllm"),
        (2, 1, "X::EngineCore"),
        (3, 2, "X::Worker_TP1"),
        (4, 3, "X::Worker_TP1"),
    ]
    assert ranks(view_of("-tp 2", processes=processes)) == {3: 1}


def test_an_orphan_does_not_take_the_place_of_the_api_server():
    orphans = [(2, 0, "python -c from multiprocessing.resource_tracker import main")]
    view = view_of("", processes=[*orphans, (3, 0, "VLLM::EngineCore")])
    assert [member.role for member in view.members.values()] == ["helper", "engine"]


def test_in_v0_the_parent_of_the_workers_is_rank_0():
    processes = [(1, 0, "vllm"), (2, 1, SPAWNED), (3, 2, SPAWNED), (4, 2, SPAWNED)]
    lines = ["(VllmWorkerProcess pid=4) hi", "(VllmWorkerProcess pid=3) hi"]
    assert ranks(view_of("-tp 3", lines, processes)) == {2: 0, 3: 1, 4: 2}


@pytest.mark.parametrize(
    ("text", "phase"),
    [
        ("vLLM API server version 0.4.0", "launch"),
        ("Initializing an LLM engine (v0.6.6) with config", "engine"),
        ("Initializing a V1 LLM engine (v0.32.0) with config", "engine"),
        ("vLLM is using nccl==2.18.1", "distributed"),
        ("Loading model from scratch...", "load"),
        ("Loading safetensors checkpoint shards:   0% Completed | 0/1 [00:00<?, ?it/s]", "load"),
        ("Model loading took 1.2 GiB", "profile"),
        ("Dynamo bytecode transform time: 20.65 s", "compile"),
        ("# GPU blocks: 100, # CPU blocks: 10", "kv-cache"),
        ("Running FlashInfer autotune", "warm-up"),
        ("Capturing CUDA graphs (FULL):  25%|##  | 1/4 [00:05<00:15]", "graphs"),
        ("init engine (profile, create kv cache, warmup model) took 2 s", "http"),
    ],
)
def test_start_up_phases(text, phase):
    assert view_of("", [f"{INFO} {text}"]).startup_step == phase


@pytest.mark.parametrize(
    "text",
    [
        "vLLM API server version 0.9.1",
        " ▄▄ ▄█ █  version 0.9.1",
        "Initializing a V1 LLM engine (v0.9.1) with",
    ],
)
def test_the_version_is_read_from_the_log(text):
    assert view_of("", [f"{INFO} {text}"]).version == "0.9.1"


FRAGMENTS = ["(Worker_TP", "(EngineCore_DP", " pid=", ", ip=", ") ", "9" * 30, "1", "²", "\x1b[", INFO,
             '{"message": "', '\\ud800"', ', "process": 1', "}", "[rank", "]:", "Error: ", "%| 1/", " "]  # fmt: skip


@given(st.lists(st.lists(st.sampled_from(FRAGMENTS), max_size=9).map("".join) | st.text()))
def test_any_output_can_be_read(lines):
    assert view_of("-tp 2", lines).line_count == len(lines)


def test_metrics_per_engine():
    text = """
# HELP vllm:generation_tokens_total Number of generation tokens processed.
vllm:generation_tokens_total{engine="0",model_name="a \\"b\\" {c}"} 5.0
vllm:generation_tokens_created{engine="0",model_name="m"} 1.7e+09
vllm:prompt_tokens_total{engine="0",model_name="m"} 1e+01
vllm:num_requests_running{engine="0",model_name="m"} 2.0
vllm:num_requests_waiting{engine="0",model_name="m"} 1.0
vllm:num_requests_waiting_by_reason{engine="0",reason="capacity"} 1.0
vllm:kv_cache_usage_perc{engine="0"} 0.5
vllm:num_requests_waiting_by_reason{engine="0",reason="capacity"} 7.0
vllm:num_requests_waiting_by_reason{engine="0",reason="deferred"} 1.0
vllm:request_success_total{engine="0",finished_reason="abort"} 9.0
vllm:prompt_tokens_total{engine="1"} 0.0
vllm:engine_sleep_state{engine="1",sleep_state="awake"} 0.0
vllm:engine_sleep_state{engine="1",sleep_state="discard_all"} 1.0
vllm:prompt_tokens_total{engine="2"} NaN
vllm:prompt_tokens_total{engine="3
"""
    expected = {0: EngineMetrics(15, 0.5, 3, running=2, deferred=1), 1: EngineMetrics(asleep=True)}
    assert parse_metrics(text, policy().metrics) == expected


def test_metrics_of_v0_have_no_engine_label():
    text = 'vllm:prompt_tokens_total{model_name="m"} 3.0\nvllm:gpu_cache_usage_perc 0.25'
    assert parse_metrics(text, policy().metrics) == {0: EngineMetrics(3, 0.25)}


@given(st.text('{}="\\, 01e.#engine-\n', max_size=30))
def test_garbled_metrics_give_numbers_or_nothing(tail):
    engines = parse_metrics(f"vllm:prompt_tokens_total{tail}", policy().metrics)
    assert all(abs(engine.tokens) < float("inf") for engine in engines.values())
