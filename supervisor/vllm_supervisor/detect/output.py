"""Read the server's output into the view."""

import re
from collections import deque
from collections.abc import Mapping

from vllm_supervisor.detect.engine import Error
from vllm_supervisor.detect.roster import Clues, Member, whole_number
from vllm_supervisor.detect.view import View
from vllm_supervisor.model.diagnosis import Quote
from vllm_supervisor.model.states import Role
from vllm_supervisor.vllm.lines import Line, Source, parse_line

LAST_LINES = 15
MAX_SOURCES = 1024
MAX_SHAPES = 4096
MAX_WARNINGS = 100
_WARNINGS_IN_A_ROW = 150  # seconds; vLLM repeats the warning every 60 while it waits
_HARMLESS = {"DEBUG", "INFO", "WARNING"}
_VARYING = re.compile(r"\w*\d\w*")


def read_line(view: View, at: float, raw: str) -> None:
    view.line_count += 1
    for line in parse_line(raw, view.logging_prefix):
        meanings = view.policy.line_meanings.search(line.text)
        if any(meaning == "ignore" for (meaning, _), _ in meanings):
            continue
        if line.source not in view.last_lines and len(view.last_lines) >= MAX_SOURCES:
            line = line._replace(source=None, name=None)
        _remember(view, line)
        if view.up_at is None and not meanings:
            _note_novelty(view, at, line)
        for (meaning, name), groups in meanings:
            _interpret(view, at, line, meaning, name, groups)


def _remember(view: View, line: Line) -> None:
    if line.source not in view.last_lines:
        view.last_lines[line.source] = deque(maxlen=LAST_LINES)
    view.last_lines[line.source].append(line.text)
    if line.source and line.name and view.names.get(line.source) != line.name:
        view.names[line.source] = line.name
        clues = view.clues.get(line.source, Clues())
        if view.learn(line.source, clues.with_name(line.name, view.policy.processes)):
            view.refresh_roster()


def _note_novelty(view: View, at: float, line: Line) -> None:
    """During start-up a new kind of line shows work. A loop that repeats itself does not."""
    if line.level in ("ERROR", "CRITICAL") or len(view.line_shapes) >= MAX_SHAPES:
        return
    shape = hash(_VARYING.sub("", line.text[:60]))
    if shape not in view.line_shapes:
        view.line_shapes.add(shape)
        _explain(view, at, line, "the log is moving")


def _interpret(
    view: View, at: float, line: Line, meaning: str, name: str, groups: Mapping[str, str]
) -> None:
    match meaning:
        case "version" if view.version is None and "version" in groups:
            view.version = view.clean(groups["version"][:64])
        case "rank" if line.source:
            _note_rank(view, line.source, groups)
        case "phase" if view.up_at is None:
            _enter_phase(view, at, line, name)
        case "listening" if view.listening_at is None:
            view.listening_at = at
        case "tokens":
            engine = view.engines.get(whole_number(groups.get("engine")) or 0)
            if engine and not engine.metrics_fresh:  # the line trails the counters by up to 10 s
                engine.advance(at, at - 10, token=True)
        case "progress_bar":
            _note_bar(view, at, line, groups)
        case "work":
            _explain(view, at, line, f"the log reports work ({name})")
        case "shm_warning":
            _note_shm_warning(view, at, line)
        case "hold" | "release" if view.up_at is not None and _from_engine(view, line):
            view.set_held(at, meaning == "hold")  # an API server's errors can echo a client
        case "signature" | "raised" | "exception" if line.level not in _HARMLESS:
            _note_error(view, at, line, meaning, name, groups)


def _note_error(
    view: View, at: float, line: Line, meaning: str, name: str, groups: Mapping[str, str]
) -> None:
    """Once clients can reach the server, its API server's errors may be echoes of their text."""
    author = _author(view, line)
    role = author.role if author else None
    if view.up_at is not None and role is Role.FRONTEND and meaning != "exception":
        return
    error = Error(
        at,
        _quote(view, line),
        line.source,
        cause=view.policy.signatures[name].cause if meaning == "signature" else None,
        raised=meaning == "raised",
        trusted=view.up_at is None or role in (Role.ENGINE, Role.WORKER),
        about=groups,
    )
    for engine in view.engines_of(author):
        engine.note_error(error)


def _note_rank(view: View, source: Source, groups: Mapping[str, str]) -> None:
    clues = view.clues.get(source, Clues())
    # The first is the world's; later lines may give the rank in a smaller group.
    if clues.rank is None and view.learn(source, clues.with_numbers(groups)):
        view.refresh_roster()


def _enter_phase(view: View, at: float, line: Line, phase: str) -> None:
    view.phase = phase
    _note_novelty(view, at, line)
    number = list(view.policy.phases).index(phase) + 1
    if view.address_is_guess and number == len(view.policy.phases):
        view.listening_at = at  # uvicorn's own word may be turned off
    if number > view.furthest_phase:
        view.furthest_phase = number
        for engine in view.engines.values():  # start-up went on, so those did no harm
            engine.errors = [error for error in engine.errors if error.cause or error.raised]


def _note_bar(view: View, at: float, line: Line, groups: Mapping[str, str]) -> None:
    bar, position = groups.get("name", "")[:80], groups.get("position", line.text)
    if view.bars.get(bar) != position:
        if len(view.bars) >= MAX_SOURCES:
            view.bars.clear()
        view.bars[bar] = position
        _explain(view, at, line, "a progress bar is moving")


def _note_shm_warning(view: View, at: float, line: Line) -> None:
    """Counted per process, as several may warn of the same minute."""
    for engine in view.engines_of(_author(view, line)):
        # An engine warns only while it waits for a step. Old workers also warn when idle.
        if view.held or (view.owed_since(engine) is None and not _from_engine(view, line)):
            continue
        warnings = engine.stall.shm_warnings.setdefault(line.source, [])
        if warnings and at - warnings[-1][0] > _WARNINGS_IN_A_ROW:
            warnings.clear()
        warnings[MAX_WARNINGS:] = [(at, _quote(view, line))]


def _explain(view: View, at: float, line: Line, explanation: str) -> None:
    for engine in view.engines_explained_by(_author(view, line)):
        engine.explain(at, explanation)


def _author(view: View, line: Line) -> Member | None:
    return view.members.get(line.source) if line.source else None


def _from_engine(view: View, line: Line) -> bool:
    author = _author(view, line)
    return author is not None and author.role is Role.ENGINE


def _quote(view: View, line: Line) -> Quote:
    return Quote(view.line_count, view.clean(line.text))
