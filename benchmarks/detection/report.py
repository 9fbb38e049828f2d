"""The results as Markdown."""

from collections.abc import Iterable, Sequence

from benchmarks.detection import scoring
from benchmarks.detection.results import Results, Trial
from benchmarks.detection.settings import SHORT_HORIZON, US

_OUTCOMES = {True: "met", False: "MISSED", None: "not run"}


def markdown(results: Results) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in results.versions.items())
    blocks = [
        f"# Detection on {results.subject}",
        f"{results.date}; {results.machine}; {versions}.",
        *_verdicts(results),
        *_false_kills(results),
        *_totals(results),
        *_outage(results),
        "## Targets",
        _table(
            ["Target", "Seen", "Result"],
            ([t.claim, t.seen, _OUTCOMES[t.met]] for t in scoring.targets(results)),
        ),
        *(f"BROKEN, and not counted: `{name}`: {why}" for name, why in results.broken.items()),
    ]
    if results.real_only:
        names = ", ".join(f"`{name}`" for name in results.real_only)
        blocks.append(f"Only with `--real`, as the simulator cannot imitate them: {names}.")
    if results.simulator_only:
        names = ", ".join(f"`{name}`" for name in results.simulator_only)
        blocks.append(f"Only on the simulator, as they cannot be planted in real vLLM: {names}.")
    return "\n\n".join(blocks)


def seconds(value: float) -> str:
    return f"{value:.1f}" if value < 100 else f"{value:.0f}"


def _verdicts(results: Results) -> list[str]:
    def cell(trial: Trial, watcher: str) -> str:
        alert = scoring.verdict(trial, watcher, results.horizon)
        early = ", false kill before" if scoring.false_kill(trial, watcher) else ""
        silence = f"> {trial.seconds:.0f}" if trial.is_cut_short and watcher != US else "miss"
        return (seconds(alert.at) if alert else silence) + early

    def named(trial: Trial) -> str:
        if not (alert := scoring.verdict(trial, US, results.horizon)):
            return ""
        ranks = ", ".join(map(str, alert.ranks))
        wrong = "" if alert.ranks == [trial.rank] else " (WRONG)"
        return f"`{alert.cause}`" + (f", rank {ranks}{wrong}" if ranks else "")

    rows = [[t.title, *(cell(t, w) for w in results.watchers), named(t)] for t in results.hung]
    return _section(
        "Seconds from the fault to the verdict",
        ["Fault", *results.watchers, "We named"],
        rows,
        f"A miss is silence for {results.horizon:.0f} s, or until the server had exited and the "
        "watcher could no longer fire. Where vLLM's own timeout does not run, "
        f"it is silence for {SHORT_HORIZON} s. A figure after > is where a watch was cut short, "
        "which is no miss.",
    )


def _false_kills(results: Results) -> list[str]:
    def cell(trial: Trial, watcher: str) -> str:
        alert = scoring.false_kill(trial, watcher)
        return f"KILL at {alert.at:.0f} s" if alert else "-"

    def warned(trial: Trial) -> str:
        return ", ".join(f"`{each.cause}` at {each.at:.0f} s" for each in trial.warnings) or "-"

    rows = [
        [t.title, f"{t.seconds:.0f} s", *(cell(t, w) for w in results.watchers), warned(t)]
        for t in results.healthy
    ]
    header = ["Work", "Lasted", *results.watchers, "We warned"]
    return _section("False kills of a healthy server", header, rows)


def _totals(results: Results) -> list[str]:
    with_rank = sum(trial.rank is not None for trial in results.hung)

    def row(watcher: str) -> list[str]:
        right, wrong = scoring.ranks_named(results, watcher)
        watched = scoring.watched_in_full(results, watcher)
        return [
            watcher,
            f"{scoring.misses(results, watcher)} of {len(watched)}",
            str(scoring.false_kills(results, watcher)),
            f"{right} of {with_rank}" + (f", {wrong} WRONG" if wrong else ""),
            results.watchers[watcher],
        ]

    return _section(
        "Watchers",
        ["Watcher", "Misses", "False kills", "Rank named", "Settings"],
        [row(watcher) for watcher in results.watchers if results.trials],
        "All only alert. But for the first two, each is armed once `/health` first answers.",
    )


def _outage(results: Results) -> list[str]:
    if not (outage := results.outage):
        return []
    times = (outage.verdict, outage.relaunch, outage.next_token, outage.own_start)
    return _section(
        "Outage: rank 1 frozen, and we act",
        ["Verdict", "Relaunch", "A client's next token", "Of which the server's own start"],
        [[f"{value:.1f} s" for value in times]],
    )


def _section(title: str, header: Sequence[str], rows: list[list[str]], *notes: str) -> list[str]:
    return [f"## {title}", _table(header, rows), *notes] if rows else []


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, *rows]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
