"""From alerts to verdicts, misses, false kills and targets. No I/O and no clock."""

from dataclasses import dataclass

from benchmarks.detection.results import (
    FROZEN_RANK,
    NAN,
    NONSENSE,
    NONSENSE_ENGINE,
    SLOW,
    SPINNING_RANK,
    Alert,
    Results,
    Trial,
)
from benchmarks.detection.settings import US

_VLLM, _GREP, _STEPS = "vLLM itself", "Log grep", "Step counter"
# How many times sooner than which peer, in the same run.
SPEED_UPS = {
    FROZEN_RANK: (20, _VLLM),
    SPINNING_RANK: (10, _VLLM),
    "no-ptrace": (2, _GREP),
    "lone-spin": (1, _GREP),
    "lone-sleep": (1, _GREP),
    # A rank inside its engine gives the grep no warning to find.
    "in-engine-spin": (2, _STEPS),
    "in-engine-sleep": (2, _STEPS),
    "spinning-engine": (2, _STEPS),
    "gpu-rank-0": (1, _GREP),
    "gpu-rank-1": (2, _GREP),
    "gpu-device": (1, _GREP),
    "gpu-lone-device": (2, _STEPS),
    "gpu-experts": (4, _STEPS),
}
# The manual's seconds hold on any machine where the policy's clock alone decides them.
RANK_NAMED_WITHIN = {
    "no-ptrace": 30,
    "start-up": 90,
    "gpu-rank-0": 45,
    "gpu-rank-1": 30,
    "gpu-experts": 30,
}
SLOW_WITHIN = 180
# These wait for the server's pace, which is the same on every machine only for the simulator.
BY_PACE = (
    *("lone-spin", "lone-sleep", "in-engine-spin", "in-engine-sleep", "spinning-engine"),
    *("gpu-device", "gpu-lone-device"),
)
BY_PACE_WITHIN = 45
WRONG_OUTPUT_WITHIN, WRONG_OUTPUT_WAITS = 35, 3  # seconds, and a client's waits on top
RELAUNCH_SPEED_UP = 12  # over a plain restart, which waits for vLLM to give up


@dataclass(frozen=True)
class Target:
    claim: str
    seen: str = ""
    met: bool | None = None  # None if its scenarios were not run


def verdict(trial: Trial, watcher: str, horizon: float) -> Alert | None:
    """The first alert after the fault. None is a miss."""
    return next((alert for alert in trial.alerts[watcher] if 0 <= alert.at <= horizon), None)


def false_kill(trial: Trial, watcher: str) -> Alert | None:
    """The first alert about a server that was well."""
    return next((alert for alert in trial.alerts[watcher] if not trial.hung or alert.at < 0), None)


def misses(results: Results, watcher: str) -> int:
    trials = watched_in_full(results, watcher)
    return sum(verdict(trial, watcher, results.horizon) is None for trial in trials)


def watched_in_full(results: Results, watcher: str) -> list[Trial]:
    """The faults in which its silence is a miss. None is cut short before our own verdict."""
    return [trial for trial in results.hung if watcher == US or not trial.is_cut_short]


def false_kills(results: Results, watcher: str) -> int:
    """One at most for each scenario, as the first would have ended it."""
    return sum(false_kill(trial, watcher) is not None for trial in results.trials)


def ranks_named(results: Results, watcher: str) -> tuple[int, int]:
    """How often the rank at fault was named, and how often any other."""
    right = wrong = 0
    for trial in results.hung:
        if (alert := verdict(trial, watcher, results.horizon)) and alert.ranks:
            right += alert.ranks == [trial.rank]
            wrong += alert.ranks != [trial.rank]
    return right, wrong


def targets(results: Results) -> list[Target]:
    return [
        _none_of("No miss", misses(results, US), len(results.hung)),
        _none_of("No false kill", false_kills(results, US), len(results.trials)),
        *(_sooner(results, name) for name in SPEED_UPS if name not in results.simulator_only),
        *(_ahead_of_peers(results, name) for name in (FROZEN_RANK, SPINNING_RANK)),
        *(_named(results, n) for n in RANK_NAMED_WITHIN if n not in results.simulator_only),
        *(_by_pace(results, name) for name in BY_PACE if not results.real),
        *(_wrong_output(results, name) for name in (NAN, NONSENSE, NONSENSE_ENGINE)),
        _slow_warning(results),
        _short_outage(results),
    ]


def _none_of(claim: str, count: int, scenarios: int) -> Target:
    return Target(claim, f"{count} in {scenarios}", count == 0) if scenarios else Target(claim)


def _time_of(trial: Trial, peer: str, horizon: float) -> float:
    """A peer that stayed silent took at least as long as it was watched."""
    alert = verdict(trial, peer, horizon)
    return alert.at if alert else trial.seconds


def _sooner(results: Results, name: str) -> Target:
    times, peer = SPEED_UPS[name]
    claim = f"`{name}`: {f'{times} times sooner' if times > 1 else 'sooner'} than {peer}"
    if not (trial := results.trial(name)):
        return Target(claim)
    if not (ours := verdict(trial, US, results.horizon)):
        return Target(claim, "no verdict", False)
    limit = _time_of(trial, peer, results.horizon) / times
    return Target(claim, f"{ours.at:.1f} s, of {limit:.1f} s allowed", ours.at <= limit)


def _named(results: Results, name: str) -> Target:
    claim = f"`{name}`: the rank named within {RANK_NAMED_WITHIN[name]} s"
    if not (trial := results.trial(name)):
        return Target(claim)
    if not (ours := verdict(trial, US, results.horizon)):
        return Target(claim, "no verdict", False)
    met = ours.ranks == [trial.rank] and ours.at <= RANK_NAMED_WITHIN[name]
    return Target(claim, f"{ours.at:.1f} s, ranks {ours.ranks}", met)


def _by_pace(results: Results, name: str) -> Target:
    claim = f"`{name}`: a verdict within {BY_PACE_WITHIN} s"
    if not (trial := results.trial(name)):
        return Target(claim)
    if not (ours := verdict(trial, US, results.horizon)):
        return Target(claim, "no verdict", False)
    return Target(claim, f"{ours.at:.1f} s", ours.at <= BY_PACE_WITHIN)


def _ahead_of_peers(results: Results, name: str) -> Target:
    claim = f"`{name}`: ahead of every peer"
    if not (trial := results.trial(name)):
        return Target(claim)
    verdicts = {watcher: verdict(trial, watcher, results.horizon) for watcher in results.watchers}
    if not (ours := verdicts.pop(US)):
        return Target(claim, "no verdict", False)
    if not (peers := [(alert.at, watcher) for watcher, alert in verdicts.items() if alert]):
        return Target(claim, f"{ours.at:.1f} s; every peer missed it", True)
    seconds, best = min(peers)
    return Target(claim, f"{ours.at:.1f} s; {best} {seconds:.1f} s", ours.at < seconds)


def _wrong_output(results: Results, name: str) -> Target:
    claim = f"`{name}`: `wrong-output` within {WRONG_OUTPUT_WITHIN} s"
    claim += f" and {WRONG_OUTPUT_WAITS} of a client's waits"
    if not (trial := results.trial(name)):
        return Target(claim)
    if not (ours := verdict(trial, US, results.horizon)):
        return Target(claim, "no verdict", False)
    if ours.cause != "wrong-output":
        return Target(claim, f"`{ours.cause}` after {ours.at:.1f} s", False)
    limit = WRONG_OUTPUT_WITHIN + WRONG_OUTPUT_WAITS * trial.longest_wait
    return Target(claim, f"{ours.at:.1f} s, of {limit:.1f} s allowed", ours.at <= limit)


def _slow_warning(results: Results) -> Target:
    claim = f"`{SLOW}`: the warning `slow` within {SLOW_WITHIN} s, and no kill"
    if not (trial := results.trial(SLOW)):
        return Target(claim)
    if kill := false_kill(trial, US):
        return Target(claim, f"a kill at {kill.at:.1f} s", False)
    if not (first := next((each for each in trial.warnings if each.cause == "slow"), None)):
        return Target(claim, "no warning", False)
    if first.at < 0:
        return Target(claim, "a warning before it was slow", False)
    return Target(claim, f"{first.at:.1f} s", first.at <= SLOW_WITHIN)


def _short_outage(results: Results) -> Target:
    """The server's own start is left out, as a plain restart needs it too."""
    claim = f"Outage: a relaunch {RELAUNCH_SPEED_UP} times sooner than {_VLLM} gives up"
    outage, frozen = results.outage, results.trial(FROZEN_RANK)
    if not (outage and frozen):
        return Target(claim)
    limit = _time_of(frozen, _VLLM, results.horizon) / RELAUNCH_SPEED_UP
    seen = f"{outage.relaunch:.1f} s, of {limit:.1f} s allowed"
    return Target(claim, seen, outage.relaunch <= limit)
