"""Advice and remedies fit the launch that failed."""

import re

import pytest

from tests.saved_logs import api_says, diagnose, rank_says, says
from tests.timeline import World, command, policy
from tests.unit.test_remedies import fails, to_the_end, values
from vllm_supervisor.model.diagnosis import Diagnosis
from vllm_supervisor.model.history import History
from vllm_supervisor.model.states import Stage
from vllm_supervisor.recover.decide import decide

BUSY = (
    "ValueError: Free memory on device cuda:0 ({}/79.2 GiB) on startup is less than desired GPU "
    "memory utilization (0.9, 71.3 GiB)."
)
NO_BACKEND = "ValueError: No valid attention backend found for cuda with head_size=80."


def flags(**pairs):
    return api_says(f"non-default args: { ({'model': 'm'} | pairs)!r}")


def changes(report):
    return [remedy.change for remedy in report.remedies]


@pytest.mark.parametrize(
    ("free", "share"), [([30], 0.35), ([70], 0.85), ([60, 20, 40], 0.23), ([5], None)]
)
def test_the_utilization_fits_the_fullest_gpu(free, share):
    errors = [rank_says(rank, BUSY.format(each)) for rank, each in enumerate(free)]
    report = diagnose(flags(gpu_memory_utilization=0.9, tensor_parallel_size=4), *errors)
    assert changes(report) == ([f"--gpu-memory-utilization {share}"] if share else [])


def test_a_server_beside_another_process_comes_up_with_the_first_remedy():
    def error_for(launch):
        return float(launch.value("--gpu-memory-utilization")) * 79.2 > 30 and BUSY.format(30)

    world = World("--gpu-memory-utilization 0.9", on_launch=fails(error_for)).serving()
    assert set(values(to_the_end(world), "--gpu-memory-utilization")) == {"0.9", "0.35"}


@pytest.mark.parametrize(
    "too_little",
    [
        "ValueError: To serve at least one request with the model's max seq len, more is needed.",
        "ValueError: No available memory for the cache blocks.",
        "torch.OutOfMemoryError: CUDA out of memory.",
    ],
)
def test_a_model_that_does_not_fit_beside_another_process_waits_for_the_memory(too_little):
    def error_for(launch):
        if launch.value("--gpu-memory-utilization"):
            return too_little
        return not freed and BUSY.format(30)

    freed = []
    world = World(on_launch=fails(error_for)).run(600)
    assert values(world, "--gpu-memory-utilization").count("0.35") == 1
    freed.append(True)
    assert world.until(lambda: world.status.ready) < 60
    assert world.status.remedies == ()


@pytest.mark.parametrize(
    ("error", "change"),
    [
        ("ValueError: User-specified max_model_len (9000) is greater than the derived max_model_len (n_positions=1024.0 or None)", "--max-model-len 1024"),
        ("AssertionError: In Mamba cache align mode, block_size (2096) must be <= max_num_batched_tokens (2048).", "--max-num-batched-tokens 2096"),
    ],
)  # fmt: skip
def test_a_value_comes_from_the_message(error, change):
    assert changes(diagnose(flags(), says(error, "ERROR"))) == [change]


def test_a_flag_is_named_only_to_a_launch_that_has_it():
    def named(**pairs):
        report = diagnose(flags(**pairs), says(NO_BACKEND, "ERROR"))
        return set(re.findall(r"--[\w-]+", " ".join([report.advice, *changes(report)])))

    assert named() == named(kv_cache_dtype="auto") == set()
    assert named(kv_cache_dtype="fp8") == {"--kv-cache-dtype"}
    assert named(speculative_config={"method": "ngram"}) == {"--speculative-config"}


@pytest.mark.parametrize("found", [(), ("--speculative-config",)])
def test_behind_a_script_only_the_flags_that_vllm_had_are_named(found):
    diagnosis = Diagnosis("no-attention-backend", "", Stage.STARTING, flags=found)
    decision = decide(diagnosis, History(), command("./serve.sh"), policy(), now=0)
    assert set(re.findall(r"--[\w-]+", " ".join(decision.advice))) == set(found)


def test_advice_for_any_launch_names_only_flags_to_add():
    for entry in (*policy().causes.values(), *policy().symptoms.values()):
        for sentence in re.split(r"\. ", entry.advice or ""):
            before, flag, _ = sentence.partition("--")
            assert not flag or re.search(r"(?i)\b(set|pass|use|with)\b", before), sentence


def test_every_remedy_is_on_a_ladder():
    ladders = [policy().recovery.last_resort, *(s.ladder or () for s in policy().symptoms.values())]
    for cause in policy().causes.values():
        ladders += [cause.ladder, *cause.ladder_while.values()]
    assert set(policy().remedies) == {name for ladder in ladders for name in ladder}
