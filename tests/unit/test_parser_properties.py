"""What must hold whatever the parsers are given. `tools/fuzz.py` tries the same at length."""

import json
import math
import shlex
from contextlib import suppress
from dataclasses import asdict

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.saved_logs import UP, answered, api_says, rank_says, says, statistics
from tests.timeline import SHM_WARNING, policy
from vllm_supervisor.detect.diagnosis import diagnose_errors
from vllm_supervisor.detect.engine import Trust
from vllm_supervisor.detect.state import ServerState
from vllm_supervisor.detect.update import observe
from vllm_supervisor.logfiles.entries import read_entries
from vllm_supervisor.model.launch import Change, Launch, Topology
from vllm_supervisor.model.observations import Printed, Reach, Scraped
from vllm_supervisor.model.states import UsageError
from vllm_supervisor.offline.diagnose import LogReader
from vllm_supervisor.report.diagnosis import diagnosis_text
from vllm_supervisor.vllm.command import CannotEdit, Command, apply_change
from vllm_supervisor.vllm.lines import LineSplitter
from vllm_supervisor.vllm.metrics import MAX_ENGINES, parse_metrics
from vllm_supervisor.vllm.secrets import Redactor, launch_id, shell_words, without_secrets
from vllm_supervisor.vllm.settings import endpoint_of, shutdown_seconds, topology_of

POLICY = policy()
SECRET = "s3cr3t-of-ours"

CHANGES = [
    Change({"--max-num-seqs": "4"}),
    Change({"--enforce-eager": "true"}),
    Change({"--async-scheduling": "false"}),
    Change({"--compilation-config.cudagraph_mode": "NONE"}),
    Change(remove_flags=("--speculative-config",)),
    Change(env={"NCCL_DEBUG": "WARN"}),
    Change(remove_env=("NCCL_DEBUG",)),
]
WITH_A_SECRET = [
    ["--api-key", SECRET],
    ["--api_key", "first", SECRET],
    [f"--hf-tok={SECRET}"],
    ["--additional-config", json.dumps({"a": [{"password": SECRET}]})],
    [f"--additional-config.store.token={SECRET}"],
    [f"HF_TOKEN={SECRET}"],
]
WORDS = [
    *("vllm", "serve", "vllm serve m ", "env", "sh", "-c", "--", "m", "-1", "2", "9" * 400, "$X"),
    *("NCCL_DEBUG=INFO", "--config", "--model", "--port", "--host", "--uds", "--headless"),
    *("-tp", "-dp", "-dpl", "-dpr", "-dpn", "-dpe", "-n2", "-O3", "--shutdown-timeout"),
    *("--max_num_seqs", "--max-num-seq=8", "--no-enforce_eager", "--async-scheduling", "--en"),
    *("-cc", "-cc.mode", "-cc.cudagraph_mode=FULL", "--compilation_config.a.b", "-sc", "-sc.a=1"),
    *('{"mode": 3}', '{"cudagraph_mode": "none"}', "--served-model-name", "--api-key"),
]
LINES = [
    *(UP, answered(200), answered(500), statistics(9, 1, at=5), statistics(0, 1, at=400)),
    *(says(SHM_WARNING, at=60 * minute) for minute in (1, 2, 3)),
    api_says("vLLM API server version 0.14.0"),
    api_says("non-default args: {'model': 'm', 'data_parallel_size': 2, 'a': {'b': [1]}}"),
    api_says("Received request 1: prompt: 'CUDA out of memory', params: x"),
    api_says("EngineDeadError: EngineCore encountered an issue.", "ERROR"),
    says("Initializing a V1 LLM engine (v0.14.0) with config: tensor_parallel_size=2,"),
    says("Starting to load model m..."),
    rank_says(1, "world_size=2 rank=1 local_rank=1", "INFO"),
    rank_says(1, "WorkerProc hit an exception."),
    rank_says(0, f"torch.OutOfMemoryError: CUDA out of memory. Bearer {SECRET}"),
    "Loading safetensors checkpoint shards:  50% Completed | 1/2 [00:01<00:01,  1.0it/s]",
    '{"message": "ValueError: a\\nb", "levelname": "ERROR", "process": 7, "processName": "Worker"}',
    "(RayWorkerWrapper pid=7, ip=192.0.2.1) RuntimeError: x [repeated 2x across cluster]",
    "INFO:     Shutting down",
]
ENVELOPES = [
    *("llm-1  | ", "2026-03-04T10:00:00.000000001Z stdout P ", "[pod/a/b] ", "> ", "\x1b[0m"),
    *("Mar 04 10:00:00 host vllm[1]: ", "[  1.000000] ", "\r", "(Worker_DP1_TP0 pid=3) "),
    '{"log": "a\\n", "stream": "stdout", "time": "2026-03-04T10:00:00Z"}',
    '{"MESSAGE": [97], "__REALTIME_TIMESTAMP": "1", "SYSLOG_IDENTIFIER": "vllm"}',
]
SAMPLES = [
    *(POLICY.metrics.tokens + POLICY.metrics.cache_usage + POLICY.metrics.requests),
    *(f'{name}{{engine="1",model_name="a\\"}}"}} 1e308' for name in POLICY.metrics.requests),
    *(f"{name} 1e308" for name in POLICY.metrics.tokens),
    f'{POLICY.metrics.sleep_state}{{engine="0",sleep_state="awake"}} 0',
    *('{engine="', '"}', " 1.0", " NaN", " -1", " +Inf", " 1 2", "# HELP ", ",", "\\"),
]


def check_command_line(data):
    """Words end at a NUL, which no argument can hold."""
    words = data.decode(errors="surrogateescape").split("\0")
    version = [None, (0, 9), (0, 32)][len(data) % 3]
    half, secret = len(words) // 2, WITH_A_SECRET[len(data) % len(WITH_A_SECRET)]

    def read(*argv):
        return Command(Launch(argv), POLICY.command_line, version)

    for command in (
        read("./run", *words),
        read("env", *words[:half], "vllm", "serve", *words[half:]),
    ):
        endpoint = endpoint_of(command)
        assert endpoint is None or 0 < endpoint.port < 2**16
        assert 0 < len(topology_of(command).engines) <= MAX_ENGINES
        assert math.isfinite(shutdown_seconds(command))
        assert launch_id(command)
        with suppress(CannotEdit):
            _check_edit(command, CHANGES[len(data) % len(CHANGES)])
    if SECRET.encode() not in data:
        argv = ("vllm", "serve", "m", *words[:half], *secret, *words[half:])
        for command in read(*argv), read("sh", "-c", shlex.join(argv)):
            assert SECRET not in shell_words(without_secrets(command))


def _check_edit(before, change):
    after = apply_change(before, change)
    assert apply_change(after, change).launch == after.launch
    for name, value in change.flags.items():  # old versions turn a switch off by its absence
        assert after.has(name, value) or (value == "false" and not after.uses(name))
    assert not any(map(after.uses, change.remove_flags))
    env = {**before.env, **change.env}
    assert after.env == {name: env[name] for name in env if name not in change.remove_env}

    def others(command):
        flags = [name.partition(".")[0] for name in (*change.flags, *change.remove_flags)]
        meant = [use for flag in flags for use, _ in command.switch_uses(flag)]
        return [(o.spelling, o.key, o.values) for o in command.options if o not in meant]

    assert others(after) == others(before)
    assert not before.model_comes_first or after.model == before.model
    for flag, _, key in (name.partition(".") for name in change.flags if "." in name):
        assert json.dumps(after.json(flag) | {key: 0}, sort_keys=True) == json.dumps(
            before.json(flag) | {key: 0}, sort_keys=True
        )


def check_saved_log(data):
    def report_on(chunks):
        reader = LogReader(POLICY)
        try:
            for entry in read_entries(chunks):
                assert 0 < len(entry.text) <= LineSplitter.LONGEST
                reader.read([entry])
        except UsageError:
            return None
        return reader.report()

    if report := report_on(_in_chunks(data)):
        said = json.dumps(asdict(report), allow_nan=False) + diagnosis_text(report)
        assert f"Bearer {SECRET}" not in said
        assert said.replace("\n", "").isprintable()
        assert all(phase.seconds is None or phase.seconds >= 0 for phase in report.last.timeline)


def check_live_log(data):
    def split(chunks):
        splitter = LineSplitter()
        return [line for chunk in (*filter(None, chunks), b"") for line in splitter.feed(chunk)]

    lines = split([data])
    assert split(_in_chunks(data)) == lines
    redact = Redactor(Command(Launch(("vllm", "serve", "--api-key", SECRET)), POLICY.command_line))

    def read(batches, is_up):
        view = ServerState(POLICY, Topology(tensor=2), redact, launched_at=0)
        if is_up:
            observe(view, 0, Scraped(Reach.ANSWERED))
        kept = [line for batch in batches for line in observe(view, 1, Printed(batch)).lines]
        assert view.line_count == len(lines)
        return kept, asdict(diagnose_errors(view, 2, Trust.UNTRUSTED))

    for is_up in False, True:
        kept, diagnosis = read([tuple(lines)], is_up)
        assert read([(line,) for line in lines], is_up) == (kept, diagnosis)
        assert SECRET not in json.dumps(diagnosis, allow_nan=False)


def check_metrics(data):
    text = data.decode(errors="replace")
    engines = parse_metrics(text, POLICY.metrics)
    for index, engine in engines.items():
        assert 0 <= index < MAX_ENGINES
        assert all(map(math.isfinite, (engine.tokens, engine.cache_usage, engine.requests)))
    if 77 not in engines:  # whatever stands before a good line, it is read
        good = f'{POLICY.metrics.tokens[0]}{{engine="77"}} 5.0'
        assert parse_metrics(f"{text}\n{good}\n", POLICY.metrics)[77].tokens == 5


def _in_chunks(data):
    size = 1 + sum(data[:8]) % 97
    return [data[start : start + size] for start in range(0, len(data), size)]


# For each parser: its check, the pieces that its inputs are made of, and what stands between them.
PARSERS = {
    "command-line": (check_command_line, WORDS, "\0"),
    "saved-log": (check_saved_log, LINES + ENVELOPES, "\n"),
    "live-log": (check_live_log, LINES, "\n"),
    "metrics": (check_metrics, SAMPLES, "\n"),
}


def inputs(parser):
    _, pieces, end = PARSERS[parser]
    known = st.sampled_from([each.encode() for p in pieces for each in (p + end, p + end, p)])
    return st.lists(known | st.binary(max_size=3), min_size=2, max_size=16).map(b"".join)


@settings(max_examples=150)
@given(inputs("command-line"))
def test_an_edit_changes_only_what_it_means_to_and_no_secret_is_shown(data):
    check_command_line(data)


@settings(max_examples=60)
@given(inputs("saved-log"))
def test_a_saved_log_gets_a_printable_report_or_a_refusal(data):
    check_saved_log(data)


@settings(max_examples=60)
@given(inputs("live-log"))
def test_output_is_read_the_same_in_any_chunks_and_quoted_without_secrets(data):
    check_live_log(data)


@given(inputs("metrics"))
def test_metrics_are_finite_and_a_bad_line_spoils_no_other(data):
    check_metrics(data)
