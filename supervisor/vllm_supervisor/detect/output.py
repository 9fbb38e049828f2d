"""Read the server's output into the view.

Read the server's output in batches, with a shortcut for floods.

Nearly every line of a flood is a client's, or means nothing. The first such line with each head
takes the whole path, and those after it only repeat what that did. The outcome is the same.
"""

import re
from collections import deque
from collections.abc import Mapping, Sequence

from vllm_supervisor.detect import errors
from vllm_supervisor.detect.errors import ClassifiedLine, Meaning, Origin, classify
from vllm_supervisor.detect.processes import Clues, whole_number
from vllm_supervisor.detect.state import ClientText, ServerState
from vllm_supervisor.model.diagnosis import Quote
from vllm_supervisor.model.observations import EarlierOutput
from vllm_supervisor.model.states import Role
from vllm_supervisor.vllm.lines import Line, Source, head_splitter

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


def recall(server: ServerState, at: float, past: EarlierOutput) -> EarlierOutput:
    """Read the start-up in a past log. Returns it as it may be kept.

    What follows it is stale, and may hold clients' text; the probes show how things stand now.
    """
    errors_before = {index: list(engine.errors) for index, engine in server.engines.items()}
    kept: list[str] = []
    came_up = past.came_up
    for raw in past.lines:
        classified = classify(server, at, raw) if raw else []
        if any(not _ONCE_UP.isdisjoint(each.kinds) for each in classified):
            came_up = True
            break
        kept.append(raw if take_line(server, at, classified) else "")
    unread = len(past.lines) - len(kept)
    server.line_count += unread
    if came_up or server.up_at is not None:
        for index, survived in errors_before.items():
            server.engines[index].errors = survived
    if came_up and server.listening_at is None:
        server.listening_at = at  # so that a server which we cannot reach is not taken to be stuck
    return EarlierOutput((*kept, *[""] * unread), came_up)


def take_line(server: ServerState, at: float, record: list[ClassifiedLine]) -> bool:
    """Whether the line is fit to keep."""
    server.line_count += 1
    fit = [take_in(server, at, classified) for classified in record]
    return all(fit)


def take_in(server: ServerState, at: float, classified: ClassifiedLine) -> bool:
    """Whether the line is fit to keep."""
    if classified.voice is Origin.CLIENT:
        return False
    line = classified.line
    note_name(server, line)
    errors.note_errors(server, at, classified)
    if classified.voice is Origin.SIDE_ERROR and server.up_at is not None:
        return False
    if may_quote_a_client(server, classified):
        return False
    if server.up_at is None and classified.kinds.keys() <= _PLAIN:
        note_novelty(server, at, line, line.text)
    for meaning in classified.meanings:
        _interpret(server, at, line, meaning)
    server.last_lines[line.source].append(line.text)
    server.printed_at[line.source] = at
    return True


def may_quote_a_client(server: ServerState, classified: ClassifiedLine) -> bool:
    if server.up_at is None or server.role_behind(classified.line) is not Role.FRONTEND:
        return False
    uncaught = classified.line.level is None and "exception" in classified.kinds
    return not uncaught and _API_SERVER_S_OWN.isdisjoint(classified.kinds)


def note_name(server: ServerState, line: Line) -> None:
    if line.source not in server.last_lines:
        server.last_lines[line.source] = deque(maxlen=LAST_LINES)
    if line.source and line.name and server.names.get(line.source) != line.name:
        server.names[line.source] = line.name
        clues = server.clues.get(line.source, Clues())
        if server.learn(line.source, clues.with_name(line.name, server.policy.processes)):
            server.identify_processes()


def note_novelty(server: ServerState, at: float, line: Line, text: str) -> None:
    """During start-up a new kind of line shows work. A loop that repeats itself does not."""
    if line.level in ("ERROR", "CRITICAL") or len(server.line_shapes) >= MAX_SHAPES:
        return
    shape = hash(words := _VARYING.sub("", text[:60]))
    if shape not in server.line_shapes and any(map(str.isalpha, words)):
        server.line_shapes.add(shape)
        _explain(server, at, line, "the log is moving")


def _interpret(server: ServerState, at: float, line: Line, meaning: Meaning) -> None:
    (kind, name), groups = meaning
    match kind:
        case "setting" if server.up_at is None:
            _note_settings(server, groups)
        case "version" if server.version is None and "version" in groups:
            server.version = server.clean(groups["version"][:64])
        case "own_ray" | "shared_ray" if server.up_at is None and server.joined_ray is None:
            server.joined_ray = kind == "shared_ray"
        case "rank" if line.source:
            _note_rank(server, line.source, groups)
        case "phase" if server.up_at is None:
            _enter_phase(server, at, line, name)
        case "listening" if server.listening_at is None:
            server.listening_at = at
        case "tokens":
            engine = server.engines.get(whole_number(groups.get("engine")) or 0)
            if engine and not engine.metrics_fresh:
                engine.advance(at, at - STATISTICS_INTERVAL, token=True)
        case "progress_bar":
            _note_bar(server, at, line, groups)
        case "work":
            _explain(server, at, line, f"the log reports work ({name})")
        case "shm_warning":
            _note_shm_warning(server, at, line)
        case "address" if server.up_at is None:
            server.logged_port = whole_number(groups.get("port"))
        case "rescaled" if line.level == "INFO":
            server.rescale(whole_number(groups.get("engines")) or 0)
        case "hold" | "wait" | "release" | "failed" if server.up_at is not None:
            if _from_engine(server, line):  # an API server's errors can echo a client
                _note_hold(server, at, kind, name)


def _note_hold(server: ServerState, at: float, kind: str, name: str) -> None:
    if kind == "release" and server.awaited:  # it has got over whatever its ranks raised
        for engine in server.engines.values():
            engine.errors.clear()
    server.set_held(at, kind in ("hold", "wait"))
    if kind == "wait":
        server.awaited = name, at


def _note_settings(server: ServerState, groups: Mapping[str, str]) -> None:
    """The first value holds: a draft model's follow the main model's."""
    for name, text in groups.items():
        flag = "--" + name.replace("_", "-")
        if (number := whole_number(text)) is not None:
            server.settings.setdefault(flag, number)
        elif text == "True":
            server.switches.add(flag)


def _note_rank(server: ServerState, source: Source, groups: Mapping[str, str]) -> None:
    clues = server.clues.get(source, Clues())
    # The first is the world's; later lines may give the rank in a smaller group.
    if clues.rank is None and server.learn(source, clues.with_numbers(groups)):
        server.identify_processes()


def _enter_phase(server: ServerState, at: float, line: Line, phase: str) -> None:
    if phase != server.phase:
        server.phase, server.phase_since = phase, at
    note_novelty(server, at, line, line.text)
    number = list(server.policy.phases).index(phase) + 1
    if server.address_is_guess and number == len(server.policy.phases):
        server.listening_at = at  # uvicorn's own word may be turned off
    if number > server.furthest_phase:
        server.furthest_phase, server.phase_count = number, server.phase_count + 1
        errors.outlive_errors(server, at, line.source)


def _note_bar(server: ServerState, at: float, line: Line, groups: Mapping[str, str]) -> None:
    bar, position = groups.get("name", "")[:80], groups.get("position", line.text)
    if server.bars.get(bar) != position:
        if len(server.bars) >= MAX_BARS:
            server.bars.clear()
        server.bars[bar] = position
        _explain(server, at, line, "a progress bar is moving")


def _note_shm_warning(server: ServerState, at: float, line: Line) -> None:
    """Counted per process, as several may warn of the same minute."""
    server.shm_warning_count += 1
    for engine in server.engines_of(server.author(line)):
        # An engine warns only while it waits for a step. Old workers also warn when idle.
        if server.held or (server.owed_since(engine) is None and not _from_engine(server, line)):
            continue
        warnings = engine.stall.shm_warnings.setdefault(line.source, [])
        if warnings and server.up_at is not None and at - warnings[-1][0] > _WARNINGS_IN_A_ROW:
            warnings.clear()
        warnings[MAX_WARNINGS:] = [(at, Quote(server.line_count, line.text))]


def _explain(server: ServerState, at: float, line: Line, explanation: str) -> None:
    for engine in server.engines_explained_by(server.author(line)):
        engine.explain(at, explanation)


def _from_engine(server: ServerState, line: Line) -> bool:
    author = server.author(line)
    return author is not None and author.role is Role.ENGINE


_MEANINGLESS = {"harmless"}


def read_lines(
    server: ServerState, at: float, lines: Sequence[str], node: int = 0
) -> tuple[str, ...]:
    """Returns them as they may be kept. An empty one stands for one that was not fit to keep."""
    split, kinds_in = head_splitter(server.logging_prefix), server.policy.line_kinds
    precedents = _Precedents(server, at, node)
    clients, meaningless = precedents.clients, precedents.meaningless
    is_up, kept = server.up_at is not None, []
    for raw in lines:
        head, text = split(raw)
        # A JSON record has its head inside.
        if (head in meaningless or head in clients) and text and text[0] != "{":
            kinds = kinds_in(text)
            if "ignore" in kinds and head in clients:
                server.line_count += 1
                server.client_text = ClientText(clients[head], text, at, False)
                kept.append("")
                continue
            if kinds <= _MEANINGLESS and head in meaningless and (is_up or not server.client_text):
                like, last_lines = meaningless[head]
                server.line_count += 1
                if server.client_text and not server.client_text.takes(like, text, at):
                    server.client_text = None
                if server.client_text or last_lines is None:
                    kept.append("")
                    continue
                if not is_up:
                    note_novelty(server, at, like, text)
                last_lines.append(text)
                server.printed_at[like.source] = at
                kept.append(raw)
                continue
        kept.append(raw if precedents.read_in_full(raw, head, text) else "")
    return tuple(kept)


class _Precedents:
    """By head: an earlier line of this batch, and for a meaningless one where such are kept."""

    def __init__(self, server: ServerState, at: float, node: int) -> None:
        self._server, self._at, self._node = server, at, node
        self.clients: dict[str, Line] = {}
        self.meaningless: dict[str, tuple[Line, deque[str] | None]] = {}

    def read_in_full(self, raw: str, head: str, text: str) -> bool:
        server = self._server
        if not raw:
            return take_line(server, self._at, [])
        first, *_ = record = classify(server, self._at, raw, self._node)
        line, before = first.line, self._who_is_who(first.line.source)
        is_fit = take_line(server, self._at, record)
        if self._who_is_who(line.source) != before:
            self.clients.clear()
            self.meaningless.clear()
        elif line.text == text and not text.startswith("{"):
            self._learn(head, first)
        return is_fit

    def _learn(self, head: str, classified: ClassifiedLine) -> None:
        server, line = self._server, classified.line
        if "ignore" in classified.kinds:
            self.clients[head] = line
        elif classified.voice is not Origin.CLIENT and classified.kinds.keys() <= _MEANINGLESS:
            is_fit = not may_quote_a_client(server, classified)
            self.meaningless[head] = line, server.last_lines[line.source] if is_fit else None

    def _who_is_who(self, source: Source | None) -> object:
        server = self._server
        return server.members, len(server.last_lines), source and server.names.get(source)
