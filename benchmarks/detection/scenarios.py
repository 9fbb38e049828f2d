"""The scenarios of `make test-vllm`, in the order in which they start."""

from collections.abc import Callable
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
from vllm_supervisor.simulator.faults import Fault

OUTAGE = "outage"


@dataclass(frozen=True)
class Hung:
    name: str
    title: str
    strike: Callable[[Server], float]
    rank: int | None = None  # the one at fault
    setup: Setup = field(default_factory=Setup)
    simulator_only: bool = False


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
)
_COMPILING = Setup(
    ("-tp", "2", "--max-num-seqs", "2", "--disable-log-stats"),
    planted=Fault("compile", "first-request", seconds=200),
)
_TWO_ENGINES = Setup(("-dp", "2"), ("--api-server-count", "1"), planted=Fault("spin", "step"))

HEALTHY = (
    Healthy("overload", "Overload", workloads.overload, _NARROW, is_busy=True),
    Healthy(
        "prefill",
        "Long chunked prefill",
        workloads.long_prefill,
        _NARROW,
        is_busy=True,
        real_only=True,
    ),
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
)
# Those that spin or have traffic come late, as each takes a core from its neighbours. The short
# ones come last.
HUNG = (
    Hung(FROZEN_RANK, "Rank 1 frozen while idle", strikes.freeze_rank_1, 1),
    Hung("frozen-engine", "Engine core frozen", strikes.freeze_engine),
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
        _TWO_ENGINES,
    ),
    # In real vLLM only an engine's first rank computes the logits.
    Hung(
        NAN,
        "NaN under traffic",
        strikes.spoil_answers,
        setup=Setup(planted=Fault("nan", "step", 0)),
    ),
    Hung(
        NONSENSE,
        "Nonsense under traffic",
        strikes.spoil_answers,
        setup=Setup(planted=Fault("garbage", "step", 0)),
    ),
    Hung(
        NONSENSE_ENGINE,
        "Nonsense from one of two engines",
        strikes.spoil_answers_of_engine_1,
        1,
        replace(_TWO_ENGINES, planted=Fault("garbage", "step")),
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
