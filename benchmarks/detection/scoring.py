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
from benchmarks.detection.settings import SLOW_WITHIN, US, VLLM_TIMEOUT, WRONG_OUTPUT_WITHIN

SPEED_UPS = {FROZEN_RANK: 20, SPINNING_RANK: 10}  # over vLLM's own timeout
OUTAGE_MARGIN = 25  # seconds, beyond the server's own start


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
    return sum(verdict(trial, watcher, results.horizon) is None for trial in results.hung)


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
        *(_sooner_than_vllm(results, name) for name in SPEED_UPS),
        *(_ahead_of_peers(results, name) for name in SPEED_UPS),
        *(_wrong_output(results, name) for name in (NAN, NONSENSE, NONSENSE_ENGINE)),
        _slow_warning(results),
        _short_outage(results),
    ]


def _none_of(claim: str, count: int, scenarios: int) -> Target:
    return Target(claim, f"{count} in {scenarios}", count == 0) if scenarios else Target(claim)


def _sooner_than_vllm(results: Results, name: str) -> Target:
    claim = f"`{name}`: {SPEED_UPS[name]} times sooner than vLLM's {VLLM_TIMEOUT} s"
    if not (trial := results.trial(name)):
        return Target(claim)
    if not (ours := verdict(trial, US, results.horizon)):
        return Target(claim, "no verdict", False)
    limit = VLLM_TIMEOUT / SPEED_UPS[name]
    return Target(claim, f"{ours.at:.1f} s, of {limit:.0f} s allowed", ours.at <= limit)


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
    if not (trial := results.trial(name)):
        return Target(claim)
    if not (ours := verdict(trial, US, results.horizon)):
        return Target(claim, "no verdict", False)
    if ours.cause != "wrong-output":
        return Target(claim, f"`{ours.cause}` after {ours.at:.1f} s", False)
    return Target(claim, f"{ours.at:.1f} s", ours.at <= WRONG_OUTPUT_WITHIN)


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
    claim = f"Outage at most the server's own start plus {OUTAGE_MARGIN} s"
    if not (outage := results.outage):
        return Target(claim)
    beyond = outage.next_token - outage.own_start
    return Target(claim, f"plus {beyond:.1f} s", beyond <= OUTAGE_MARGIN)
