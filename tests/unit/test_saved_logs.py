"""`diagnose`: verdicts from a log alone."""

import json
import tracemalloc
from dataclasses import asdict

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.saved_logs import UP, answered, api_says, diagnose, rank_says, read_log, says, statistics
from tests.timeline import SHM_WARNING, policy
from vllm_supervisor.logfiles.cleaning import Entry
from vllm_supervisor.offline import diagnose as log_module
from vllm_supervisor.offline import launch as start_module
from vllm_supervisor.report.diagnosis import diagnosis_text

BANNER = api_says("vLLM API server version 0.14.0")
LOADING = says("Starting to load model m...")
OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB."
DEAD = api_says(
    "vllm.v1.engine.exceptions.EngineDeadError: EngineCore encountered an issue.", "ERROR"
)
SERVED = [BANNER, UP, statistics(50, 2, at=10)]
WAITING = "Waiting for 1 local, 0 remote core engine proc(s) to start."
ENGINE_READY = says("init engine (profile, create kv cache, warmup model) took 9 seconds")
ENGINE_GONE = "Engine core proc EngineCore died unexpectedly, shutting down client."
LEAVING = rank_says(0, "Parent process exited, terminating worker queues", "INFO", at=12)
MISSED = [
    says("Unexpected error pre-processing request c", "ERROR", at=12),
    says("AssertionError: Expected a cached item for mm_hash='0a'", "ERROR", at=12),
    answered(500),
]
FAILED_START = [
    BANNER,
    LOADING,
    says(OOM, "ERROR"),
    "RuntimeError: Engine core initialization failed.",
]


def warnings(count, first=60):
    return [says(SHM_WARNING, at=first + 60 * minute) for minute in range(count)]


def arguments(pairs):
    return api_says(f"non-default args: {{{pairs}}}")


VERDICTS = {
    "idle for an hour": ([*SERVED, statistics(0, 0, at=20), says("something", at=3500)], "healthy", None),
    "an error, and it serves on": ([*SERVED, says(OOM, "ERROR", at=12), statistics(9, 1, at=20)], "healthy", None),
    "a stall that cleared": ([*SERVED, *warnings(4), statistics(9, 1, at=300)], "healthy", None),
    "a long prefill": ([*SERVED, *(statistics(0, 1, at=t, cache=t / 10) for t in range(20, 400, 10))], "healthy", None),
    "paused": ([*SERVED, says("setting pause state to PAUSED_ALL"), *warnings(3)], "healthy", None),
    "stopped on request": ([*SERVED, "INFO:     Shutting down", DEAD, "Killed"], "healthy", None),
    "compiling while it serves": ([*SERVED, *warnings(2), rank_says(0, "JIT compilation during inference", "WARNING", at=150)], "healthy", None),
    "the first request": ([BANNER, UP, answered(200), *warnings(3)], "hung", "stuck-first-request"),
    "the same, without uvicorn's stream": ([BANNER, api_says("Starting vLLM server on :8000"), *warnings(3)], "hung", "stuck-first-request"),
    "a response on a Unix socket": ([BANNER, 'INFO:      - "GET /health HTTP/1.1" 200 OK'], "healthy", None),
    "no statistics, and answers resume": ([arguments("'disable_log_stats': True"), UP, answered(200), *warnings(3), answered(200), answered(200)], "healthy", None),
    "no statistics, and streams open all along": ([arguments("'disable_log_stats': True"), UP, *(x for w in warnings(4) for x in (w, answered(200))), answered(200)], "hung", "shm-timeout"),
    "warnings while serving": ([*SERVED, *warnings(12)], "hung", "shm-timeout"),
    "requests and no tokens": ([*SERVED, *(statistics(0, 3, at=t) for t in range(20, 200, 10))], "hung", "engine-stall"),
    "hung, then stopped": ([*SERVED, *warnings(3), "INFO:     Shutting down", DEAD], "hung", "shm-timeout"),
    "hung, then killed": ([*SERVED, *warnings(3), says("Engine core proc 0 died unexpectedly", "ERROR"), DEAD], "hung", "shm-timeout"),
    "statistics that trail the error": ([*SERVED, rank_says(1, OOM, at=15), statistics(9, 1, at=20), *warnings(3)], "failed", "gpu-oom"),
    "a native error while serving": ([*SERVED, "[rank0]: RuntimeError: CUDA error: an illegal memory access was encountered"], "failed", "cuda-illegal-access"),
    "a dead engine": ([*SERVED, DEAD, answered(500)], "failed", "unknown"),
    "only the API server tells": ([answered(200), "ERROR:    Exception in ASGI application", OOM, "vllm.engine.AsyncEngineDeadError: Task finished"], "failed", "gpu-oom"),
    "an import fails": (['  File "/venv/vllm/main.py", line 1', "ImportError: no such thing"], "failed", "broken-install"),
    "a harmless exception at start": ([BANNER, says("KeyError: 1", "ERROR"), says("going on")], "inconclusive", None),
    "an excerpt that begins with the error": ([OOM, answered(500)], "failed", "gpu-oom"),
    "an old engine, then a streaming request": ([UP, says(OOM, "ERROR", who=None), answered(200)], "failed", "gpu-oom"),
    "an old engine's unknown error": ([UP, says("KeyError('a')", "ERROR", who=None), answered(500)], "failed", "unknown"),
    "a rank raised, and statistics trail": ([*SERVED, rank_says(1, "WorkerProc hit an exception.", at=12), statistics(9, 1, at=20)], "failed", "unknown"),
    "one engine of two": ([*SERVED, says(OOM, "ERROR", "EngineCore_DP1 pid=21", at=12), says("EngineCore encountered a fatal error.", "ERROR", "EngineCore_DP1 pid=21", at=12), statistics(9, 1, at=40)], "failed", "gpu-oom"),
    "the stop was saved before its reason": ([*SERVED, "INFO:     Shutting down", says(OOM, "ERROR", at=12)], "failed", "gpu-oom"),
    "idle, then Ctrl-C": ([*SERVED, "^C", says("Worker proc VllmWorker-0 died unexpectedly", "ERROR", at=900)], "healthy", None),
    "terminated in NCCL's set-up": ([BANNER, says("vLLM is using nccl==2.27"), "KeyboardInterrupt: terminated"], "inconclusive", "nccl-init-hang"),
    "tear-down after an uncaught exception": ([LOADING, "[rank0]: KeyError: 'w'", says("Killing local vLLM worker processes")], "failed", "unknown"),
    "a death in the tear-down": ([*SERVED, says("EngineCore encountered a fatal error.", "ERROR"), says("AssertionError", "ERROR"), says("Worker proc VllmWorker-0 died unexpectedly", "ERROR")], "failed", "unknown"),
    "a background thread fails": ([LOADING, "Exception in thread Thread-1 (_report_usage_worker):", "Traceback (most recent call last):", "OSError: [Errno 28] No space left on device"], "inconclusive", None),
    "a cache that the start can do without": ([BANNER, api_says("Error saving model info cache.", "ERROR"), api_says("OSError: [Errno 30] Read-only file system: '/.cache'", "ERROR")], "inconclusive", None),
    "a title that guesses": (["[Bug]: NCCL error: unhandled system error", *FAILED_START, "$ vllm serve m"], "failed", "gpu-oom"),
    "a prompt under another logger's header": ([UP, f"10:00 vllm | Received request c: prompt: '{OOM}'"], "healthy", None),
    "lines from grep -n": ([f"{n}:{line}" for n, line in enumerate([*SERVED, *warnings(3)])], "hung", "shm-timeout"),
    "a clock that jumps": ([says("x", at=3500), *SERVED, *(statistics(0, 3, at=t) for t in range(20, 200, 10))], "hung", "engine-stall"),
    "it ends while loading": ([BANNER, LOADING], "inconclusive", None),
    "it ends while compiling": ([BANNER, LOADING, *warnings(2)], "inconclusive", None),
    "one rank needs no peer": ([BANNER, says("world_size=1 rank=0 local_rank=0")], "inconclusive", None),
    "it ends in NCCL's set-up": ([BANNER, says("vLLM is using nccl==2.27")], "inconclusive", "nccl-init-hang"),
    "it waits for Ray": ([BANNER, says("Waiting for creating a placement group of specs")], "inconclusive", "ray-placement-stuck"),
    "start-up only warns": ([BANNER, LOADING, *warnings(20)], "inconclusive", "startup-stall"),
    "one warning while serving": ([*SERVED, *warnings(1)], "inconclusive", "shm-timeout"),
    "requests that get no token, and no more statistics": ([*SERVED, statistics(0, 2, at=20), answered(200)], "inconclusive", "engine-stall"),
    "a request that has only just come": ([BANNER, UP, statistics(9, 0, at=10), statistics(0, 1, at=20)], "healthy", None),
    "slow steps, as just before": ([*SERVED, statistics(0, 2, at=20), statistics(1, 2, at=50), statistics(0, 2, at=60)], "healthy", None),
    "a stall, long after a slow step": ([*SERVED, statistics(0, 2, at=20), statistics(1, 2, at=50), statistics(1, 2, at=900), statistics(0, 2, at=910)], "inconclusive", "engine-stall"),
    "a script's lines before the banner": ([says("patching", at=0), says("patching", at=90)], "inconclusive", None),
    "statistics that trail a death": ([*SERVED, says("Worker proc VllmWorker-0 died unexpectedly", "ERROR", at=15), statistics(9, 1, at=20)], "failed", "worker-died"),
    "the workers leave unasked": ([*SERVED, LEAVING], "inconclusive", None),
    "the workers leave before the request shows": ([*SERVED, LEAVING, "INFO:     Shutting down"], "healthy", None),
    "a prefill that has begun": ([*SERVED, statistics(0, 2, at=20, cache=9)], "healthy", None),
    "a start that waits for half an hour": ([BANNER, LOADING, *(api_says(WAITING, "DEBUG", at=t) for t in range(10, 1800, 10))], "inconclusive", "startup-stall"),
    "a start that waits for ten minutes": ([BANNER, LOADING, *(api_says(WAITING, "DEBUG", at=t) for t in range(10, 600, 10))], "inconclusive", None),
    "the engine dies, and the log ends": ([*SERVED, api_says(ENGINE_GONE, "ERROR", at=12)], "failed", "engine-died"),
    "a newer engine dies": ([*SERVED, api_says("[shutdown] MPClient: engine core exited unexpectedly", "WARNING", at=12), DEAD], "failed", "engine-died"),
    "a script exits": ([ENGINE_READY, says(ENGINE_GONE, "ERROR", who=None, at=3000)], "inconclusive", None),
    "a script's engine dies": ([ENGINE_READY, says(ENGINE_GONE, "ERROR", who=None), "vllm.v1.engine.exceptions.EngineDeadError: x"], "failed", "engine-died"),
    "every request fails": ([BANNER, UP, *[answered(500)] * 3], "failed", "requests-failing"),
    "two requests fail": ([BANNER, UP, *[answered(500)] * 2], "healthy", None),
    "the first requests fail, and others do not": ([BANNER, UP, *[answered(500), answered(400)] * 3], "inconclusive", "requests-failing"),
    "a client retries after service": ([*SERVED, *[answered(500)] * 9], "healthy", None),
    "every request fails after service": ([*SERVED, *[answered(500)] * 10], "inconclusive", "requests-failing"),
    "requests fail, and then one does not": ([BANNER, UP, *[answered(500)] * 20, answered(200)], "healthy", None),
    "requests fail among tokens": ([BANNER, UP, *[answered(500)] * 20, statistics(9, 0, at=10)], "healthy", None),
    "each retry misses the cache": ([*SERVED, *MISSED * 3], "inconclusive", "mm-cache-desync"),
    "one request misses the cache": ([*SERVED, *MISSED], "healthy", None),
    "requests that fail quote a fatal error": ([BANNER, UP, *[api_says("Error in handling request", "ERROR"), api_says(OOM, "ERROR"), answered(500)] * 3], "failed", "requests-failing"),
    "one line, pasted": (["ModuleNotFoundError: No module named 'flashinfer'"], "failed", "broken-install"),
    "a command, and its error": (["$ vllm serve m", "ImportError: libtorch_cuda.so: cannot open shared object file"], "failed", "broken-install"),
    "a message without its type": (["There is no module or parameter named 'v_head' in GPT2Model"], "failed", "checkpoint-mismatch"),
    "an excerpt with a few 500s": ([answered(500)] * 3, "healthy", None),
    "an excerpt that begins with a warning": ([*warnings(1), 'INFO:     a:1 - "GET /health HTTP/1.1" 200 OK'], "inconclusive", "shm-timeout"),
    "one line that nothing knows": (["KeyError: 'gate'"], "failed", "unknown"),
    "warnings and nothing else": (warnings(3), "inconclusive", "shm-timeout"),
}  # fmt: skip


@pytest.mark.parametrize("name", VERDICTS)
def test_the_verdict(name):
    lines, verdict, cause = VERDICTS[name]
    report = diagnose(*lines)
    assert (report.verdict, report.cause) == (verdict, cause)
    assert bool(report.evidence) == bool(cause)
    assert all(quote.text in lines[quote.line - 1] for quote in report.evidence)


def test_each_start_is_listed_and_the_last_one_counts():
    log = read_log(*FAILED_START, *FAILED_START, *SERVED)
    found = [(start.first_line, start.last_line, start.cause) for start in log.starts]
    assert found == [(1, 4, "gpu-oom"), (5, 8, "gpu-oom"), (9, 11, None)]
    assert log.last.verdict == "healthy"
    assert (
        diagnose(*SERVED, "usage: vllm [-h]", "vllm: error: unrecognized arguments: -x").cause
        == "bad-arguments"
    )


def test_the_services_of_one_file_are_kept_apart():
    proxy = "proxy-1  | OSError: [Errno 98] Address already in use"
    assert diagnose(*(f"a-1  | {line}" for line in SERVED), proxy).verdict == "healthy"
    pairs = zip(FAILED_START, [*SERVED, statistics(5, 1, at=20)], strict=True)
    log = read_log(*(line for a, b in pairs for line in (f"a-1  | {a}", f"b-1  | {b}")))
    assert [(start.origin, start.verdict) for start in log.starts] == [
        ("a-1", "failed"),
        ("b-1", "healthy"),
    ]
    assert log.last.origin == "a-1"


def test_a_companion_in_the_same_file_names_the_cause():
    mismatch = "cache-1  | RuntimeError: received sharable handle from a future version of torch"
    report = diagnose(f"llm-1  | {BANNER}", mismatch, "llm-1  | TimeoutError: no reply")
    assert (report.cause, report.evidence[0].log, report.evidence[0].line) == (
        "torch-ipc-mismatch",
        "cache-1",
        2,
    )


def test_the_timeline_gives_each_phase_its_time():
    report = diagnose(
        BANNER,
        says("Starting to load model m", at=20),
        says("Model loading took 1 GiB", at=95),
        says("x", at=100),
        UP,
    )
    assert [(p.phase, p.line, p.seconds) for p in report.timeline] == [
        ("launch", 1, 20),
        ("load", 2, 75),
        ("profile", 3, 5),
        ("warming", 5, 0),
    ]


@pytest.mark.parametrize(
    ("pairs", "changes"),
    [
        ("'max_num_seqs': 64, 'gpu_memory_utilization': 0.8, 'enforce_eager': True", ["--max-num-seqs 32", "--gpu-memory-utilization 0.75"]),
        ("'x': Y(a=<E.B: 'c, d'>), 'max_num_batched_tokens': 4096, 'max_num_seqs': 1", ["--max-num-batched-tokens 2048", "--gpu-memory-utilization 0.85", "--enforce-eager"]),
    ],
)  # fmt: skip
def test_remedies_start_from_the_logged_arguments(pairs, changes):
    report = diagnose(BANNER, arguments(pairs), says(OOM, "ERROR"))
    assert [remedy.change for remedy in report.remedies] == changes


def test_a_secret_from_the_arguments_is_masked_wherever_it_stands():
    log = read_log(
        arguments("'api_key': ['s3cr3t-value']"), says("ValueError: bad s3cr3t-value", "ERROR")
    )
    assert log.last.evidence[0].text == "ValueError: bad ***"
    assert "s3cr3t" not in json.dumps(asdict(log))


def test_text_from_the_log_cannot_steer_the_terminal():
    text = diagnosis_text(read_log(BANNER, says("ValueError: a\x07b\u202ec\x9b", "ERROR")))
    assert r"b\u202ec" in text
    assert all(line.isprintable() for line in text.split("\n"))


def test_an_unrelated_file_is_not_judged():
    assert read_log("Dear diary,", "Traceback (most recent call last):", "KeyError: 1") is None


def test_only_the_latest_starts_are_kept(monkeypatch):
    monkeypatch.setattr(log_module, "MAX_STARTS", 2)
    log = read_log(*FAILED_START * 6)
    assert ([start.first_line for start in log.starts], log.unlisted) == ([13, 17, 21], 3)


ENGINE_START = "Initializing a V1 LLM engine (v0.14.0)"
ENDLESS = {  # the origin and text of the nth line
    "programs": lambda n: (f"{n:01000}", "hello"),
    "processes": lambda n: (None, says("x" * 4000, who=f"p pid={n // 15}")),
    "servers with errors": lambda n: (str(n // 20), says("ValueError: " + "x" * 4000, "ERROR")),
    "engines": lambda n: (None, json.dumps({"message": ENGINE_START, "processName": f"{n:01000}"})),
}


@pytest.mark.parametrize("name", ENDLESS)
def test_memory_does_not_grow_with_the_log(name, monkeypatch):
    for limit, value in ("MAX_STARTS", 1), ("MAX_ORIGINS", 30), ("MAX_SIZE", 40_000):
        monkeypatch.setattr(log_module, limit, value)
    monkeypatch.setattr(start_module, "MAX_ENGINES", 8)
    reader, held = log_module.LogReader(policy()), []
    reader.read([Entry(1, BANNER, None, None)])
    tracemalloc.start()
    try:
        for number in range(2, 400):
            origin, text = ENDLESS[name](number)
            reader.read([Entry(number, text, None, origin)])
            held.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert max(held[250:]) - max(held[:150]) < 60_000


def test_a_companion_s_lines_do_not_revive_the_error_of_a_refused_request():
    refused = [api_says(f"ValueError: {OOM}", "ERROR"), answered(400)]
    before, after = ([f"llm-1 | {line}" for line in part] for part in (SERVED, [*refused, DEAD]))
    assert diagnose(*before, *after).cause == "unknown"
    assert diagnose(*before, "db-1 | all is well here", *after).cause == "unknown"


def test_a_crowd_of_other_programs_does_not_split_a_server_s_start(monkeypatch):
    monkeypatch.setattr(log_module, "MAX_ORIGINS", 3)
    first, *rest = (f"[pod/llm/vllm] {line}" for line in FAILED_START)
    log = read_log(first, *(f"[pod/p{n}/c] hello" for n in range(5)), *rest)
    assert [(start.first_line, start.cause) for start in log.starts] == [(1, "gpu-oom")]


@given(
    st.lists(
        st.sampled_from(sorted({x for lines, *_ in VERDICTS.values() for x in lines})), max_size=12
    )
)
def test_any_mix_of_lines_gets_a_verdict_and_a_failure_gets_its_evidence(lines):
    report = diagnose(BANNER, *lines)
    assert report.verdict in ("healthy", "inconclusive") or (report.cause and report.evidence)


def test_starts_without_a_banner_are_told_apart_but_not_the_engines_of_one():
    def begins(who="EngineCore pid=20"):
        return says("Initializing a V1 LLM engine (v0.14.0)", who=who)

    log = read_log(begins(), "KeyError: 1", begins(), OOM)
    assert [start.cause for start in log.starts] == ["unknown", "gpu-oom"]
    first, second = "EngineCore_DP0 pid=20", "EngineCore_DP1 pid=21"
    failure = [says(text, "ERROR", first) for text in ("EngineCore failed to start.", OOM)]
    assert [s.cause for s in read_log(begins(first), *failure, begins(second)).starts] == [
        "gpu-oom"
    ]


def test_a_whole_journal_s_other_services_are_not_the_server_s():
    def verdict(unit):
        lines = [f"vllm[7]: {line}" for line in SERVED] + ["cron[9]: hello"]
        lines += [f"systemd[1]: {unit}.service: Main process exited, code=killed, status=9/KILL"]
        return diagnose(*(f"Mar 04 10:00:00 host {line}" for line in lines)).verdict

    assert (verdict("certbot"), verdict("vllm")) == ("healthy", "failed")


def test_an_unknown_error_is_quoted_with_its_reason():
    report = diagnose(
        BANNER,
        "pydantic_core.ValidationError: 1 validation error for X",
        "  Value error, no such model",
    )
    assert [quote.line for quote in report.evidence] == [2, 3]


def test_every_key_of_several_is_masked():
    log = read_log(arguments("'api_key': ['first-key', 'second-key']"), "ValueError: second-key")
    assert "second-key" not in json.dumps(asdict(log))
    rejected = diagnose("vllm: error: unrecognized arguments: --api-key first-key second-key --x")
    assert rejected.evidence[0].text.endswith("--api-key *** --x")
