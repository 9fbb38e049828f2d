"""Read the server's output into the view."""

import re
from collections import deque
from collections.abc import Mapping

from vllm_supervisor.detect import errors
from vllm_supervisor.detect.hearing import Heard, Meaning, Voice, hear
from vllm_supervisor.detect.roster import Clues, whole_number
from vllm_supervisor.detect.view import View
from vllm_supervisor.model.diagnosis import Quote
from vllm_supervisor.model.observations import Recalled
from vllm_supervisor.model.states import Role
from vllm_supervisor.vllm.lines import Line, Source

LAST_LINES = 15
MAX_BARS = 1024
MAX_SHAPES = 4096
MAX_WARNINGS = 100
STATISTICS_INTERVAL = 10.5  # seconds by which a line of statistics can trail the tokens
_WARNINGS_IN_A_ROW = 150  # seconds; vLLM repeats the warning every 60 while it waits
_VARYING = re.compile(r"\b[^\W\d]*+\d\w*")
# These do not make a line any less of a novelty.
_PLAIN = {"setting", "private", "relay", "harmless", "address", "own_ray", "shared_ray"}
# Any other line of an API server that takes requests may hold a client's text.
_API_SERVER_S_OWN = {"tokens", "statistics", "listening", "failed", "shutdown", "rescaled"}
_ONCE_UP = {"listening", "response", "statistics", "tokens"}


def recall(view: View, at: float, past: Recalled) -> Recalled:
    """Read the start-up in a past log. Returns it as it may be kept.

    What follows it is stale, and may hold clients' text; the probes show how things stand now.
    """
    errors_before = {index: list(engine.errors) for index, engine in view.engines.items()}
    kept: list[str] = []
    came_up = past.came_up
    for raw in past.lines:
        heard = hear(view, at, raw) if raw else []
        if any(not _ONCE_UP.isdisjoint(each.kinds) for each in heard):
            came_up = True
            break
        kept.append(raw if take_line(view, at, heard) else "")
    unread = len(past.lines) - len(kept)
    view.line_count += unread
    if came_up or view.up_at is not None:
        for index, survived in errors_before.items():
            view.engines[index].errors = survived
    if came_up and view.listening_at is None:
        view.listening_at = at  # so that a server which we cannot reach is not taken to be stuck
    return Recalled((*kept, *[""] * unread), came_up)


def take_line(view: View, at: float, record: list[Heard]) -> bool:
    """Whether the line is fit to keep."""
    view.line_count += 1
    fit = [take_in(view, at, heard) for heard in record]
    return all(fit)


def take_in(view: View, at: float, heard: Heard) -> bool:
    """Whether the line is fit to keep."""
    if heard.voice is Voice.CLIENT:
        return False
    line = heard.line
    note_name(view, line)
    errors.note_errors(view, at, heard)
    if heard.voice is Voice.SIDE_ERROR and view.up_at is not None:
        return False
    if may_quote_a_client(view, heard):
        return False
    if view.up_at is None and heard.kinds.keys() <= _PLAIN:
        note_novelty(view, at, line, line.text)
    for meaning in heard.meanings:
        _interpret(view, at, line, meaning)
    view.last_lines[line.source].append(line.text)
    view.printed_at[line.source] = at
    return True


def may_quote_a_client(view: View, heard: Heard) -> bool:
    if view.up_at is None or view.role_behind(heard.line) is not Role.FRONTEND:
        return False
    uncaught = heard.line.level is None and "exception" in heard.kinds
    return not uncaught and _API_SERVER_S_OWN.isdisjoint(heard.kinds)


def note_name(view: View, line: Line) -> None:
    if line.source not in view.last_lines:
        view.last_lines[line.source] = deque(maxlen=LAST_LINES)
    if line.source and line.name and view.names.get(line.source) != line.name:
        view.names[line.source] = line.name
        clues = view.clues.get(line.source, Clues())
        if view.learn(line.source, clues.with_name(line.name, view.policy.processes)):
            view.refresh_roster()


def note_novelty(view: View, at: float, line: Line, text: str) -> None:
    """During start-up a new kind of line shows work. A loop that repeats itself does not."""
    if line.level in ("ERROR", "CRITICAL") or len(view.line_shapes) >= MAX_SHAPES:
        return
    shape = hash(words := _VARYING.sub("", text[:60]))
    if shape not in view.line_shapes and any(map(str.isalpha, words)):
        view.line_shapes.add(shape)
        _explain(view, at, line, "the log is moving")


def _interpret(view: View, at: float, line: Line, meaning: Meaning) -> None:
    (kind, name), groups = meaning
    match kind:
        case "setting" if view.up_at is None:
            _note_settings(view, groups)
        case "version" if view.version is None and "version" in groups:
            view.version = view.clean(groups["version"][:64])
        case "own_ray" | "shared_ray" if view.up_at is None and view.joined_ray is None:
            view.joined_ray = kind == "shared_ray"
        case "rank" if line.source:
            _note_rank(view, line.source, groups)
        case "phase" if view.up_at is None:
            _enter_phase(view, at, line, name)
        case "listening" if view.listening_at is None:
            view.listening_at = at
        case "tokens":
            engine = view.engines.get(whole_number(groups.get("engine")) or 0)
            if engine and not engine.metrics_fresh:
                engine.advance(at, at - STATISTICS_INTERVAL, token=True)
        case "progress_bar":
            _note_bar(view, at, line, groups)
        case "work":
            _explain(view, at, line, f"the log reports work ({name})")
        case "shm_warning":
            _note_shm_warning(view, at, line)
        case "address" if view.up_at is None:
            view.logged_port = whole_number(groups.get("port"))
        case "rescaled" if line.level == "INFO":
            view.rescale(whole_number(groups.get("engines")) or 0)
        case "hold" | "wait" | "release" | "failed" if view.up_at is not None:
            if _from_engine(view, line):  # an API server's errors can echo a client
                _note_hold(view, at, kind, name)


def _note_hold(view: View, at: float, kind: str, name: str) -> None:
    if kind == "release" and view.awaited:  # it has got over whatever its ranks raised
        for engine in view.engines.values():
            engine.errors.clear()
    view.set_held(at, kind in ("hold", "wait"))
    if kind == "wait":
        view.awaited = name, at


def _note_settings(view: View, groups: Mapping[str, str]) -> None:
    """The first value holds: a draft model's follow the main model's."""
    for name, text in groups.items():
        flag = "--" + name.replace("_", "-")
        if (number := whole_number(text)) is not None:
            view.settings.setdefault(flag, number)
        elif text == "True":
            view.switches.add(flag)


def _note_rank(view: View, source: Source, groups: Mapping[str, str]) -> None:
    clues = view.clues.get(source, Clues())
    # The first is the world's; later lines may give the rank in a smaller group.
    if clues.rank is None and view.learn(source, clues.with_numbers(groups)):
        view.refresh_roster()


def _enter_phase(view: View, at: float, line: Line, phase: str) -> None:
    if phase != view.phase:
        view.phase, view.phase_since = phase, at
    note_novelty(view, at, line, line.text)
    number = list(view.policy.phases).index(phase) + 1
    if view.address_is_guess and number == len(view.policy.phases):
        view.listening_at = at  # uvicorn's own word may be turned off
    if number > view.furthest_phase:
        view.furthest_phase, view.phase_count = number, view.phase_count + 1
        errors.outlive_errors(view, at, line.source)


def _note_bar(view: View, at: float, line: Line, groups: Mapping[str, str]) -> None:
    bar, position = groups.get("name", "")[:80], groups.get("position", line.text)
    if view.bars.get(bar) != position:
        if len(view.bars) >= MAX_BARS:
            view.bars.clear()
        view.bars[bar] = position
        _explain(view, at, line, "a progress bar is moving")


def _note_shm_warning(view: View, at: float, line: Line) -> None:
    """Counted per process, as several may warn of the same minute."""
    view.shm_warning_count += 1
    for engine in view.engines_of(view.author(line)):
        # An engine warns only while it waits for a step. Old workers also warn when idle.
        if view.held or (view.owed_since(engine) is None and not _from_engine(view, line)):
            continue
        warnings = engine.stall.shm_warnings.setdefault(line.source, [])
        if warnings and view.up_at is not None and at - warnings[-1][0] > _WARNINGS_IN_A_ROW:
            warnings.clear()
        warnings[MAX_WARNINGS:] = [(at, Quote(view.line_count, line.text))]


def _explain(view: View, at: float, line: Line, explanation: str) -> None:
    for engine in view.engines_explained_by(view.author(line)):
        engine.explain(at, explanation)


def _from_engine(view: View, line: Line) -> bool:
    author = view.author(line)
    return author is not None and author.role is Role.ENGINE
