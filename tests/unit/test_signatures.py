"""The signature library against its examples, and the rules that pick one cause among several."""

from pathlib import Path

import pytest
import yaml

from tests.saved_logs import diagnose, rank_says, says
from tests.timeline import policy

EXAMPLES = yaml.load(
    Path(__file__).with_name("signature_examples.yaml").read_text(), yaml.CSafeLoader
)
HARMLESS = EXAMPLES.pop("harmless")
STARTING = "Starting to load model m..."
OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB."
LOST_PEER = "RuntimeError: [gloo/transport/tcp/pair.cc:547] Connection closed by peer [192.0.2.1]:4"
RAISED = "WorkerProc hit an exception."


@pytest.mark.parametrize("cause", EXAMPLES)
def test_each_example_gives_its_cause(cause):
    found = {example: diagnose(STARTING, example).cause for example in EXAMPLES[cause]}
    assert found == dict.fromkeys(EXAMPLES[cause], cause)


def test_harmless_lines_name_no_cause():
    causes = {example: diagnose(STARTING, example).cause for example in HARMLESS}
    assert not {
        e: c for e, c in causes.items() if c not in (None, "unknown", "ray-placement-stuck")
    }


def test_every_pattern_has_an_example():
    lines = {line for examples in EXAMPLES.values() for e in examples for line in e.splitlines()}
    by_signature = {name: [] for name in policy().signatures}
    for line in lines:
        for (kind, name), _ in policy().line_meanings.search(line):
            if kind == "signature":
                by_signature[name].append(line)
    for name, signature in policy().signatures.items():
        for pattern in signature.match:
            assert any(map(pattern.matches, by_signature[name])), (name, pattern.source)


def test_every_cause_can_be_reached():
    rules = {rule.cause or name for name, rule in policy().hangs.items()}
    shown = {signature.cause for signature in policy().symptoms.values()}
    fates = {"server-killed", "launch-failed", "unkillable-process"}
    fates |= {"recreate-failed", "docker-restarted", "node-lost"}
    instead = {cause.while_waiting for cause in policy().causes.values()} - {None}
    assert set(policy().causes) == rules | shown | fates | instead


@pytest.mark.parametrize(
    ("lines", "cause", "ranks"),
    [
        ([rank_says(1, OOM), says("RPC call to execute_model timed out.", "ERROR")], "gpu-oom", [1]),
        ([rank_says(0, RAISED), rank_says(0, LOST_PEER), rank_says(1, OOM)], "gpu-oom", [1]),
        ([rank_says(0, RAISED), rank_says(0, LOST_PEER), says("Worker proc VllmWorker-1 died unexpectedly", "ERROR")], "worker-died", [1]),
        ([rank_says(1, RAISED), rank_says(1, "KeyError: 'a'"), rank_says(0, RAISED), rank_says(0, LOST_PEER)], "unknown", [1]),
        ([rank_says(1, RAISED), rank_says(1, "KeyError: 'a'"), says("RPC call to execute_model timed out.", "ERROR")], "unknown", [1]),
        ([rank_says(1, RAISED), rank_says(1, "RuntimeError: operation failed due to a previous error during capture"), says("Worker proc VllmWorker-1 died unexpectedly", "ERROR")], "cudagraph-failure", []),
        ([rank_says(2, "RuntimeError: NCCL error: unhandled system error"), says("Worker proc VllmWorker-2 died unexpectedly", "ERROR"), "Error while creating shared memory segment /dev/shm/nccl-a"], "shm-too-small", []),
        ([rank_says(3, "[Rank 3] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=1)")], "nccl-timeout", []),
        ([f"[rank2]: {OOM}", f"[rank3]: {OOM}"], "gpu-oom", [2, 3]),
        (["Killed", "ninja: build stopped: subcommand failed."], "jit-build-killed", []),
        (["ninja: build stopped: subcommand failed.", "Killed"], "jit-build-killed", []),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)  # fmt: skip
def test_the_root_cause_is_told_from_what_followed(lines, cause, ranks):
    report = diagnose(STARTING, *lines)
    assert (report.verdict, report.cause, list(report.ranks)) == ("failed", cause, ranks)


def test_an_error_that_start_up_outlived_is_not_the_cause():
    report = diagnose(
        says("Initializing a V1 LLM engine (v0.32.0)"),
        "OSError: [Errno 28] No space left on device: '/usage_stats.json'",
        says(STARTING),
        says("Model loading took 1 GiB"),
        says(OOM, "ERROR"),
    )
    assert report.cause == "gpu-oom"


def test_a_user_s_signature_beats_a_built_in_one_on_the_same_line():
    rules = "signatures: {ours: {match: 'in fused_gate', cause: bad-arguments}}"
    assert diagnose(STARTING, f"{OOM} in fused_gate", rules=rules).cause == "bad-arguments"
