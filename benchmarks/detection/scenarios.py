"""The faults and the healthy work, in the order of the report."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from benchmarks.detection import strikes, workloads
from benchmarks.detection.results import (
    FROZEN_RANK,
    NAN,
    NONSENSE,
    NONSENSE_ENGINE,
    SLOW,
    SPINNING_RANK,
)
from benchmarks.detection.server import Server, Setup
from benchmarks.detection.settings import GLIMPSE, HORIZON, SHORT_HORIZON
from tests.integration.simulated import GPU, MOE_ON_GPU
from vllm_supervisor.simulator.faults import Fault, Hang

OUTAGE = "outage"


@dataclass(frozen=True)
class Hung:
    name: str
    title: str
    strike: Callable[[Server], float]
    rank: int | None = None  # the one at fault
    setup: Setup = field(default_factory=Setup)
    simulator_only: bool = False
    # The peers get a glimpse only where another scenario shows them the same fault in full.
    horizon: float = HORIZON


@dataclass(frozen=True)
class Healthy:
    """Those with the same setup share a server."""

    name: str
    title: str
    work: Callable[[Server], float | None]
    setup: Setup
    is_busy: bool = False  # it wants the machine to itself
    real_only: bool = False


_NARROW = Setup(
    ("-tp", "2", "--max-num-seqs", "2", "--max-num-batched-tokens", "2"),
    real_flags=("--block-size", "32", "--enable-log-requests"),
    env={"VLLM_SERVER_DEV_MODE": "1"},
    planted=Fault("read-weights", "init", 0, seconds=120),
)
_COMPILING = Setup(
    ("-tp", "2", "--max-num-seqs", "2", "--disable-log-stats"),
    planted=Fault("compile", "first-request", seconds=200),
)
_TWO_ENGINES = Setup(("-dp", "2"), ("--api-server-count", "1"), planted=Fault("spin", "step"))
# vLLM for CPUs gives a lone rank a process of its own. This puts it in the engine, as on a GPU.
_IN_THE_ENGINE = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
# The simulator's pace where the verdict depends on it: a GPU's, and not that of our CPUs.
_QUICK_STEPS = {"SIMULATED_STEP_SECONDS": "0.01"}


def _one_rank(kind: Hang, env: Mapping[str, str]) -> Setup:
    return Setup((), env={**env, **_QUICK_STEPS}, planted=Fault(kind, "step", 0))


def _on_gpus(name: str, title: str, rank: int | None, setup: Setup) -> Hung:
    strike = strikes.in_a_request_to_engine_1 if "-dp" in setup.flags else strikes.in_a_request
    setup = replace(setup, env={**setup.env, **_QUICK_STEPS})
    return Hung(name, f"Simulated GPUs: {title}", strike, rank, setup, simulator_only=True)


HEALTHY = (
    Healthy("slow-start", "Rank 0 loads alone for 120 s at start", workloads.slow_start, _NARROW),
    Healthy("overload", "Overload", workloads.overload, _NARROW, is_busy=True),
    Healthy("prefill", "Long chunked prefill", workloads.long_prefill, _NARROW, is_busy=True),
    Healthy("pause", f"Paused for {workloads.HOLD} s in a request", workloads.pause, _NARROW),
    Healthy("sleep", f"Asleep for {workloads.HOLD} s", workloads.sleep, _NARROW),
    Healthy(
        "quoted-error",
        "Requests quote a fatal error",
        workloads.quote_a_fatal_error,
        _NARROW,
        real_only=True,
    ),
    Healthy(
        "compile",
        "200 s compile, then overload without stats",
        workloads.first_request_then_overload,
        _COMPILING,
    ),
    Healthy(
        SLOW,
        "Steps 2 s slower",
        workloads.slow_steps,
        Setup(planted=Fault("slow", "step", None, seconds=2)),
    ),
    Healthy(
        "always-slow",
        "One rank, and every step takes 55 s",
        workloads.always_slow,
        Setup((), planted=Fault("slow", "first-request", 0, seconds=55)),
    ),
)
HUNG = (
    Hung(FROZEN_RANK, "Rank 1 frozen while idle", strikes.freeze_rank_1, 1),
    Hung("frozen-engine", "Engine core frozen", strikes.freeze_engine, horizon=SHORT_HORIZON),
    Hung(
        "raising-rank",
        "Rank 1 raises and stays alive",
        strikes.in_a_request,
        1,
        Setup(planted=Fault("raise", "step")),
    ),
    Hung(
        "start-up",
        "Rank 1 hangs during start-up",
        strikes.when_planted_fault_strikes,
        1,
        Setup(planted=Fault("sleep", "init")),
        horizon=SHORT_HORIZON,
    ),
    Hung(
        "crawl",
        "Steps 100 s slower",
        strikes.slow_to_a_crawl,
        setup=Setup(planted=Fault("slow", "step", None, seconds=100)),
    ),
    Hung(
        SPINNING_RANK,
        "Rank 1 spins in a request",
        strikes.in_a_request,
        1,
        Setup(planted=Fault("spin", "step")),
    ),
    Hung(
        "first-request",
        "Rank 1 hangs in the first request",
        strikes.in_the_first_request,
        1,
        Setup(planted=Fault("spin", "first-request")),
    ),
    Hung(
        "spinning-engine",
        "One of two engines spins",
        strikes.in_a_request_to_engine_1,
        1,
        replace(_TWO_ENGINES, env=_QUICK_STEPS),
    ),
    Hung(
        "no-ptrace",
        "Rank 1 spins, and ptrace is denied",
        strikes.in_a_request_without_ptrace,
        1,
        Setup(planted=Fault("spin", "step"), may_ptrace=False),
        horizon=GLIMPSE,
    ),
    *(
        Hung(
            f"lone-{kind}",
            f"The only rank {kind}s",
            strikes.in_a_request,
            0,
            _one_rank(kind, {"SIMULATED_WORKER_PROCESS": "1"}),
            horizon=GLIMPSE,
        )
        for kind in ("spin", "sleep")
    ),
    *(
        Hung(
            f"in-engine-{kind}",
            f"The only rank {kind}s inside the engine",
            strikes.in_a_request,
            0,
            _one_rank(kind, _IN_THE_ENGINE),
            horizon=SHORT_HORIZON,
        )
        for kind in ("spin", "sleep")
    ),
    _on_gpus("gpu-rank-0", "rank 0 sleeps", 0, Setup(env=GPU, planted=Fault("sleep", "step", 0))),
    _on_gpus("gpu-rank-1", "rank 1 sleeps", 1, Setup(env=GPU, planted=Fault("sleep", "step"))),
    _on_gpus("gpu-device", "a kernel hangs", None, Setup(env=GPU, planted=Fault("device", "step"))),
    _on_gpus("gpu-lone-device", "the only rank's kernel hangs", 0, _one_rank("device", GPU)),
    _on_gpus(
        "gpu-experts",
        "one of two engines that step together sleeps",
        1,
        Setup(("-dp", "2"), env=MOE_ON_GPU, planted=Fault("sleep", "step")),
    ),
    # In real vLLM only an engine's first rank computes the logits.
    Hung(
        NAN,
        "NaN under traffic",
        strikes.spoil_answers,
        setup=Setup(planted=Fault("nan", "step", 0)),
        horizon=SHORT_HORIZON,
    ),
    Hung(
        NONSENSE,
        "Nonsense under traffic",
        strikes.spoil_answers,
        setup=Setup(planted=Fault("garbage", "step", 0)),
        horizon=SHORT_HORIZON,
    ),
    Hung(
        NONSENSE_ENGINE,
        "Nonsense from one of two engines",
        strikes.spoil_answers_of_engine_1,
        1,
        replace(_TWO_ENGINES, planted=Fault("garbage", "step")),
        horizon=SHORT_HORIZON,
    ),
    Hung(
        "failing",
        "Every request fails with 500",
        strikes.spoil_answers,
        setup=Setup(planted=Fault("error", "step", 0)),
        simulator_only=True,
    ),
    Hung("killed-worker", "Rank 1 killed", strikes.kill_rank_1, 1),
    Hung("killed-api-server", "API server killed", strikes.kill_api_server),
)
NAMES = (*(scenario.name for scenario in (*HUNG, *HEALTHY)), OUTAGE)
