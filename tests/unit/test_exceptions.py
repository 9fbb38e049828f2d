"""Causes from an exception's type and frames, and the near misses that must name none."""

from itertools import chain
from pathlib import Path

import pytest
import yaml

from tests.saved_logs import (
    UP,
    answered,
    api_says,
    diagnose,
    rank_says,
    says,
    statistics,
    traceback,
)
from tests.timeline import API, ENGINE, WORKER, World, policy
from tests.unit.test_oom_kills import sample
from tests.unit.test_signatures import EXAMPLES as MESSAGES
from vllm_supervisor.model.observations import Exited, Printed
from vllm_supervisor.model.states import Stage
from vllm_supervisor.policy.failures import Restart
from vllm_supervisor.policy.schema import exception_id

EXAMPLES = yaml.safe_load(Path(__file__).with_name("exception_examples.yaml").read_text())
BANNER = api_says("vLLM API server version 0.32.0")
LOADING = says("Starting to load model m...")
FAILED = "EngineCore failed to start."
WRAPPER = "(APIServer pid=1) RuntimeError: Engine core initialization failed. See root cause above."
NO_MODULE = traceback(
    "ModuleNotFoundError: No module named 'plug'", "vllm/plugins/__init__.py:load"
)
BAD_WEIGHT = traceback("KeyError: 'w'", "vllm/model_executor/models/llama.py:load_weights")
ENGINE_STOPS = says("[shutdown] EngineCore: trigger received signal=SIGTERM")
THREAD_DIED = "Exception in thread Thread-2 (process_input_sockets):"
CAUSES_OF_ANY_LINE = (
    "broken-install",
    "unsupported-model",
    "kernel-backend-failed",
    "thread-limit",
)
CAUSES_OF_ANY_LINE += ("native-crash", "mm-cache-desync", "engine-thread-died", "container-user")
CAUSES_OF_ANY_LINE += ("kv-connector-failed", "no-attention-backend")


def lines_of(example):
    """An example may begin with a line that is logged before its traceback."""
    before = [says(example[0])] if ": " not in example[0] and " " in example[0] else []
    return before, traceback(*example[len(before) :])


def logged(lines, level="ERROR", **options):
    return [says(line, level, **options) for line in lines]


@pytest.mark.parametrize("name", EXAMPLES)
def test_each_example_is_named_by_its_rule(name):
    rules = f"exceptions: {{{name}: {{advice: mine, advice_with: {{}}}}}}"
    for example in EXAMPLES[name]:
        before, lines = lines_of(example)
        report = diagnose(BANNER, LOADING, *before, *logged([FAILED, *lines]), WRAPPER, rules=rules)
        assert (report.cause, report.advice) == (policy().exceptions[name].cause, "mine"), example
        assert report.evidence[-1].text == lines[-1].strip()


def test_every_pattern_has_an_example():
    for name, rule in policy().exceptions.items():
        parts = [
            line for example in EXAMPLES[name] for part in example for line in part.split("\n")
        ]
        for pattern in rule.match:
            assert any(map(pattern.matches, parts)), (name, pattern.source)
        for pattern in rule.raised_in:
            assert any(pattern.matches(f"site-packages/{part}") for part in parts), (
                name,
                pattern.source,
            )


def test_no_inferred_cause_ends_supervision():
    rules = [(exception_id(name), rule) for name, rule in policy().exceptions.items()]
    restarts = {policy().treatment(r.cause, name).restart for name, r in rules}
    assert restarts <= {Restart.FIRST, Restart.LAST, Restart.WHILE_SERVING}


def near_misses():
    exceptions = [lines_of(example)[1] for examples in EXAMPLES.values() for example in examples]
    messages = [e.splitlines() for cause in CAUSES_OF_ANY_LINE for e in MESSAGES.get(cause, ())]
    return exceptions, messages


def test_the_same_words_in_a_start_that_succeeds_name_nothing():
    for lines in near_misses()[0]:
        going_on = [BANNER, *logged(lines), LOADING]
        assert diagnose(*going_on).cause is None, lines
        assert diagnose(*going_on, UP, statistics(9, 1, at=9)).verdict == "healthy", lines


def test_the_same_words_in_a_warning_name_nothing():
    exceptions, messages = near_misses()
    says_it_is_lost = policy().logs.failed.values()
    for lines in exceptions + messages:
        warned = logged((f"Falling back: {line}" for line in lines), "WARNING")
        if not any(pattern.matches(line) for pattern in says_it_is_lost for line in lines):
            assert diagnose(BANNER, LOADING, *warned).cause is None, lines
            assert diagnose(BANNER, UP, *warned).verdict == "healthy", lines


def test_the_same_words_in_a_client_s_prompt_name_nothing():
    for lines in chain(*near_misses()):
        prompt = api_says(f"Received request c: prompt: {chr(10).join(lines)!r}, params: X()")
        refusal = [api_says(line, "ERROR") for line in ["Error in preprocessing prompt", *lines]]
        assert diagnose(BANNER, UP, prompt, answered(200)).verdict == "healthy", lines
        assert diagnose(BANNER, UP, *refusal, answered(400)).verdict == "healthy", lines
        died = api_says("Engine core proc EngineCore died unexpectedly", "ERROR", at=9)
        assert diagnose(BANNER, UP, *refusal, answered(400), died).cause == "engine-died", lines


CHAINS = {
    "a survived import, then a bad weight": ([*logged(NO_MODULE), *logged([FAILED, *BAD_WEIGHT])], "checkpoint-mismatch"),
    "a survived import, then an uncaught bug": ([*logged(NO_MODULE), *traceback("NameError: x")], "unknown"),
    "a survived import, then a silent death": ([*logged(NO_MODULE), WRAPPER], "unknown"),
    "an import behind another exception": (logged([FAILED, *NO_MODULE, *traceback("RuntimeError: no")]), "broken-install"),
    "an error in the clean-up": (logged([FAILED, *BAD_WEIGHT, *traceback("BrokenPipeError: x")]), "checkpoint-mismatch"),
    "a crash in the clean-up": ([*logged([FAILED, *BAD_WEIGHT]), "Fatal Python error: Segmentation fault"], "checkpoint-mismatch"),
    "a rank, and then the engine": ([*(rank_says(1, x) for x in ["WorkerProc failed to start.", *BAD_WEIGHT]), *logged([FAILED, *NO_MODULE])], "checkpoint-mismatch"),
    "the API server fails, and stops its engine first": ([ENGINE_STOPS, *NO_MODULE], "broken-install"),
    "a signature beats the frames": (logged([FAILED, *traceback("RuntimeError: CUDA out of memory", "flashinfer/prefill.py:plan")]), "gpu-oom"),
    "the frames of another traceback": (logged([*BAD_WEIGHT, FAILED, *traceback("KeyError: 1")]), "unknown"),
    "a cache that an earlier phase loaded": ([says("Directly load AOT compilation from path /c"), says("GPU KV cache size: 9"), *logged([FAILED, *traceback("KeyError: 1", "torch/_dynamo/aot_compile.py:f")])], "unknown"),
}  # fmt: skip


@pytest.mark.parametrize("name", CHAINS)
def test_only_the_exception_that_ended_the_server_counts(name):
    lines, cause = CHAINS[name]
    report = diagnose(BANNER, LOADING, *lines)
    assert (report.verdict, report.cause) == ("failed", cause)


@pytest.mark.parametrize(
    ("message", "at_start", "serving"),
    [
        ("TypeError: x", False, True),
        ("TimeoutError: x", True, True),
        ("ImportError: x", False, False),
    ],
)
def test_the_exception_tells_whether_a_restart_helps(message, at_start, serving):
    failure = logged(["EngineCore encountered a fatal error.", *traceback(message)], at=20)
    assert diagnose(BANNER, LOADING, *failure).restart_helps is at_start
    assert diagnose(BANNER, UP, statistics(9, 1, at=9), *failure).restart_helps is serving


def test_an_exception_in_a_stop_that_was_asked_for_is_no_failure():
    asked = [ENGINE_STOPS, "KeyboardInterrupt: terminated"]
    for stop in asked, asked[::-1]:
        assert diagnose(BANNER, LOADING, *stop, *traceback("OSError: x")).verdict == "inconclusive"


def test_an_exception_that_points_above_is_quoted_with_what_it_points_to():
    inspection = logged([*traceback("RuntimeError: in subprocess"), *NO_MODULE])
    refusal = traceback("ValueError: Model architectures ['A'] failed to be inspected.")
    report = diagnose(BANNER, *inspection, *refusal)
    assert [quote.text for quote in report.evidence] == [NO_MODULE[-1], refusal[-1]]


@pytest.mark.parametrize(
    "text", ["InductorError: x", "please install x", "CUBLAS_STATUS_NOT_SUPPORTED"]
)
def test_what_a_fatal_exception_quotes_of_a_client_names_nothing(text):
    lines = [
        "EngineCore encountered a fatal error.",
        *traceback(f"ValueError: Bad grammar: '{text}'"),
    ]
    assert diagnose(BANNER, UP, *logged(lines)).cause == "unknown"


def test_no_inferred_cause_changes_a_serving_launch_at_its_first_failure():
    for name, rule in policy().exceptions.items():
        cause = policy().treatment(rule.cause, exception_id(name))
        if Stage.SERVING in rule.stages and cause.ladder:
            assert cause.restart_helps(Stage.SERVING), name


def test_the_reason_says_where_it_was_raised():
    report = diagnose(BANNER, *logged([FAILED, *BAD_WEIGHT]))
    assert report.reason == (
        "KeyError: 'w', raised in load_weights at vllm/model_executor/models/llama.py"
    )


def test_a_crash_quotes_the_top_frame_of_the_thread_that_crashed():
    other = ["Thread 0x00007f (most recent call first):", '  File "threading.py", line 9 in wait']
    own = [
        "Current thread 0x00007e (most recent call first):",
        '  File "nixl/_api.py", line 3 in put',
    ]
    outer = ['  File "worker.py", line 5 in step'] * 80
    died = says("Worker proc VllmWorker-1 died unexpectedly (exit code: -11)", "ERROR")
    report = diagnose(UP, "Fatal Python error: Segmentation fault", *other * 20, *own, *outer, died)
    assert (report.cause, report.ranks) == ("native-crash", (1,))
    assert report.reason.endswith('at File "nixl/_api.py", line 3 in put')


def test_the_driver_s_complaint_explains_only_a_death_that_follows_it():
    complaint = "NVRM: Check failed: Out of memory [NV_ERR_NO_MEMORY] (0x00000051)"
    work = [says(f"step {n}", at=n) for n in range(60)]
    assert diagnose(BANNER, complaint, WRAPPER).cause == "host-oom"
    assert diagnose(BANNER, complaint, *work, WRAPPER).cause == "unknown"
    assert (
        diagnose(BANNER, complaint, *logged([FAILED, *BAD_WEIGHT])).cause == "checkpoint-mismatch"
    )
    assert diagnose(BANNER, complaint, UP).verdict == "healthy"


@pytest.mark.parametrize(
    ("size", "cause"), [(1, "kernel-backend-failed"), (2, "tp-shape-mismatch")]
)
def test_a_shape_is_blamed_on_the_split_only_if_there_is_one(size, cause):
    flags = api_says(f"non-default args: {{'tensor_parallel_size': {size}}}")
    error = says("RuntimeError: size_n = 96 is not divisible by tile_n_size = 64", "ERROR")
    assert diagnose(flags, error).cause == cause
    assert diagnose(error).cause == "tp-shape-mismatch"


@pytest.mark.parametrize(
    ("size", "cause"), [(1, "kernel-backend-failed"), (2, "tp-shape-mismatch")]
)
def test_a_remedy_that_leaves_one_rank_does_not_change_the_cause(size, cause):
    def plant(server):
        server.say("RuntimeError: size_n = 864 is not divisible by tile_n_size = 64", level="ERROR")
        server.exit(1)

    world = World(f"-tp {size}", on_launch=plant).run(60)
    assert {incident.cause for incident in world.incidents} == {cause}
    assert world.status.remedies == ()


def test_a_kernel_library_that_fails_at_start_is_turned_off():
    def plant(server):
        if server.launch.env.get("VLLM_USE_DEEP_GEMM") != "0":
            for line in [FAILED, *traceback("RuntimeError: no", "vllm/utils/deep_gemm.py:gemm")]:
                server.say(line, level="ERROR")
            server.exit(1)

    world = World(on_launch=plant).serving()
    assert [(i.cause, i.remedies) for i in world.incidents] == [
        ("kernel-backend-failed", ("no-deep-gemm",))
    ]


def test_an_engine_that_is_seen_to_end_is_named_by_its_exception():
    world = World().serving()
    for line in ["EngineCore encountered a fatal error.", *BAD_WEIGHT]:
        world.server.say(line, level="ERROR")
    sample(world, None, without=[ENGINE])
    world.feed(Exited(0))
    assert world.incidents[0].cause == "checkpoint-mismatch"


def test_an_engine_that_a_failing_api_server_has_stopped_is_not_the_cause():
    world = World().run(10)
    sample(world, None, without=[ENGINE])
    world.feed(Printed(tuple(NO_MODULE)))
    world.feed(Exited(1))
    assert (world.incidents[0].cause, world.incidents[0].stage) == ("broken-install", "starting")


def test_an_exception_that_the_server_outlived_does_not_name_its_exit():
    world = World().serving()
    for line in NO_MODULE:
        world.server.say(line, level="ERROR")
    for _ in range(10):
        world.server.say("going on")
    world.feed(Exited(1))
    assert world.incidents[0].cause == "unknown"


def test_a_broken_install_is_tried_again_until_somebody_mends_it():
    def plant(server):
        if not mended:
            for line in [FAILED, *NO_MODULE]:
                server.say(line, level="ERROR")
            server.exit(1)

    mended = []
    world = World(on_launch=plant).given_up()
    assert {incident.cause for incident in world.incidents} == {"broken-install"}
    mended.append(True)
    assert world.serving().status.ready


def test_a_rank_that_raised_and_left_the_others_waiting_is_named_by_its_exception():
    world = World().serving()
    for line in ["WorkerProc hit an exception.", *traceback("KeyError: 1", "lmcache/v1/a.py:get")]:
        world.server.say(line, WORKER + 1, "ERROR")
    world.server.stall()
    incident, _ = world.verdict()
    assert (incident.cause, incident.ranks) == ("kv-connector-failed", (1,))


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        ("msgspec.ValidationError: Expected `int`", "engine-thread-died"),
        ("AssertionError: Expected a cached item for mm_hash='0a'", "mm-cache-desync"),
    ],
)
@pytest.mark.parametrize("prefix", [f"(EngineCore pid={ENGINE}) ", ""], ids=["named", "bare"])
def test_a_dead_thread_is_not_forgotten_while_the_last_requests_finish(error, cause, prefix):
    world = World().serving()
    lines = [THREAD_DIED, *traceback(error, "vllm/v1/engine/core.py:process_input_sockets")]
    world.server.engines[0].requests = 1
    world.feed(Printed(tuple(prefix + line for line in lines)))
    assert not world.run(40).incidents
    world.server.stall()
    incident, _ = world.verdict()
    # Without a prefix nothing proves whose line it is, so it does not hasten the verdict.
    assert (incident.cause, incident.rule == "fatal-error") == (cause, bool(prefix))
    assert error in [quote.text for quote in incident.evidence]


def test_the_same_words_are_forgotten_once_a_canary_is_answered():
    world = World().serving()
    world.feed(Printed((THREAD_DIED,)))
    world.run(40).server.stall()
    assert world.verdict()[0].cause == "engine-stall"


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        ("OverflowError: private words\nand private lines", "engine-thread-died"),
        ("vllm.v1.engine.exceptions.EngineDeadError: EngineCore encountered an issue.", "unknown"),
    ],
)
def test_the_output_handler_is_blamed_for_its_own_exceptions_only(error, cause):
    world = World().serving()
    frame = "vllm/v1/engine/async_llm.py:output_handler"
    for line in ["AsyncLLM output_handler failed.", *traceback(error, frame)]:
        world.server.say(line, API, "ERROR")
    world.feed(Exited(0))
    assert world.run(30).incidents[0].cause == cause
    assert world.recordings
    assert "private" not in repr([world.incidents, world.recordings])


@pytest.mark.parametrize(
    ("code", "cause"), [(-11, "native-crash"), (139, "native-crash"), (-9, "server-killed")]
)
def test_the_signal_that_ended_the_server_names_a_crash(code, cause):
    world = World().serving()
    world.feed(Exited(code))
    assert world.incidents[0].cause == cause
