"""The results as one SVG picture."""

from collections.abc import Iterator
from html import escape

from benchmarks.detection import scoring
from benchmarks.detection.report import seconds
from benchmarks.detection.results import FROZEN_RANK, SPINNING_RANK, Results, Trial
from benchmarks.detection.settings import US

_WIDTH, _MARGIN, _TOP, _ROW, _BAR = 860, 20, 96, 28, 16
_PANELS = {FROZEN_RANK: 150, SPINNING_RANK: 420}  # where each begins
_PANEL_WIDTH, _MISSES_AT, _FALSE_KILLS_AT = 225, 725, 805
# It has its own background, as a page's theme need not be the browser's.
_STYLE = """
text { font: 13px system-ui, sans-serif; fill: #1f2328 }
.card { fill: #ffffff; stroke: #d1d9e0 } .grid { stroke: #e4e8ec }
.peer { fill: #9aa4af } .ours { fill: #0969da }
.title { font-size: 16px } .title, .strong, .bad { font-weight: 600 }
.faint { fill: #59636e; font-size: 12px } .bad { fill: #cf222e }
@media (prefers-color-scheme: dark) {
  text { fill: #f0f6fc }
  .card { fill: #0d1117; stroke: #3d444d } .grid { stroke: #262c36 }
  .peer { fill: #656c76 } .ours { fill: #4493f8 } .faint { fill: #9198a1 } .bad { fill: #ff7b72 }
}
"""


def svg(results: Results) -> str:
    bottom = _TOP + _ROW * len(results.watchers)
    height, title = bottom + 34, "Seconds from the fault to the verdict"
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height}" '
        f'viewBox="0 0 {_WIDTH} {height}" role="img">',
        f"<title>{title}, by watcher</title><style>{_STYLE}</style>",
        f'<rect class="card" x=".5" y=".5" width="{_WIDTH - 1}" height="{height - 1}" rx="6"/>',
        _text(_MARGIN, 30, title, "title"),
        _text(_MARGIN, 49, f"On {results.subject}; {results.machine}", "faint"),
        *_names_and_counts(results),
    ]
    for name, left in _PANELS.items():
        if trial := results.trial(name):
            parts += _panel(results, trial, left, bottom)
    return "\n".join([*parts, "</svg>\n"])


def _names_and_counts(results: Results) -> Iterator[str]:
    columns = [
        (_MISSES_AT, "Misses", f"{len(results.hung)} faults", scoring.misses),
        (_FALSE_KILLS_AT, "False kills", f"{len(results.trials)} scenarios", scoring.false_kills),
    ]
    for x, heading, scope, _ in columns:
        yield _text(x, _TOP - 26, heading, "strong", "middle")
        yield _text(x, _TOP - 10, scope, "faint", "middle")
    for watcher, y in _baselines(results):
        yield _text(_MARGIN, y, watcher, "strong" if watcher == US else "")
        for x, _, _, count_of in columns:
            count = count_of(results, watcher)
            yield _text(x, y, str(count), "bad" if count else "", "middle")


def _panel(results: Results, trial: Trial, left: int, bottom: int) -> Iterator[str]:
    scale = _PANEL_WIDTH / results.horizon
    yield _text(left, _TOP - 10, trial.title, "strong")
    for tick in range(0, int(results.horizon) + 1, 100):
        x = left + tick * scale
        yield f'<line class="grid" x1="{x:.1f}" x2="{x:.1f}" y1="{_TOP}" y2="{bottom}"/>'
        yield _text(x, bottom + 16, str(tick), "faint", "middle")
    for watcher, y in _baselines(results):
        if not (alert := scoring.verdict(trial, watcher, results.horizon)):
            yield _text(left + 5, y, "missed", "bad")
            continue
        width, is_ours = max(alert.at * scale, 1), watcher == US
        yield (
            f'<rect class="{"ours" if is_ours else "peer"}" x="{left}" y="{y - _BAR + 3}" '
            f'width="{width:.1f}" height="{_BAR}"/>'
        )
        yield _text(left + width + 5, y, seconds(alert.at), "strong" if is_ours else "")


def _baselines(results: Results) -> list[tuple[str, int]]:
    return [(watcher, _TOP + _ROW * row + 19) for row, watcher in enumerate(results.watchers)]


def _text(x: float, y: float, words: str, style: str, anchor: str = "start") -> str:
    place = f'x="{x:.1f}" y="{y}" text-anchor="{anchor}"'
    return f'<text class="{style}" {place}>{escape(words)}</text>'
