"""Read the server's output into the `ServerState`.

Nearly every line of a flood is a client's text or means nothing. As a shortcut, only the first such
line with each header is classified in full, and later ones repeat its effect.
"""

import re
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from vllm_supervisor.detect import errors
from vllm_supervisor.detect.dumps import note_dump
from vllm_supervisor.detect.errors import ClassifiedLine, Meaning, Origin, classify
from vllm_supervisor.detect.processes import Clues, whole_number
from vllm_supervisor.detect.state import KEPT_LINES, ClientText, ServerState
from vllm_supervisor.model.diagnosis import Quote
from vllm_supervisor.model.observations import EarlierOutput
from vllm_supervisor.model.states import Role
from vllm_supervisor.vllm.lines import JSON_RECORD, Line, Source, head_splitter, needs_cleaning
from vllm_supervisor.vllm.tracebacks import is_heading_or_frame

MAX_BARS = 1024
MAX_SHAPES = 4096
MAX_WARNINGS = 100
STATISTICS_INTERVAL = 10.5  # seconds by which a line of statistics can trail the tokens
_WARNINGS_IN_A_ROW = 150  # seconds; vLLM repeats the warning every 60 while it waits
_VARYING = re.compile(r"\b[^\W\d]*+\d\w*")
# During start-up, a line that matches only these kinds can still count as a new kind of line.
_PLAIN = {"setting", "private", "relay", "harmless", "address", "own_ray", "shared_ray", "context"}
_PLAIN |= {"cache_hit", "cache_miss", "cache_unusable", "cache_off"}
# Once the API server takes requests, any other line that it prints may contain a client's text.
_SAFE_FROM_API_SERVER = {"tokens", "statistics", "listening", "failed", "shutdown", "rescaled"}
_ONCE_UP = {"listening", "response", "statistics", "tokens"}
_OF_THE_MOMENT = {"tokens", "progress_bar", "work", "shm_warning", "hold", "wait", "release"}
_MEANINGLESS = {"harmless"}
_KEPT = frozenset({"kept"})  # in place of the kinds of a meaningless line that is safe to record
_MAX_HEADERS = 256


def read_lines(server: ServerState, at: float, lines: Sequence[str], node: int) -> tuple[str, ...]:
    """Apply a batch of lines. Return them for recording, with unsafe ones left empty."""
    shortcut, kept = Shortcut(server), []
    take = shortcut.take
    for raw in lines:
        if (kinds := take(at, raw)) is not None:
            server.line_count += 1
            kept.append(raw if kinds is _KEPT else "")
            continue
        record = classify(server, at, raw, node) if raw else []
        kept.append(_apply_record(server, at, raw, record))
        if record:
            shortcut.learn(raw, record[0])
    return tuple(kept)


def read_earlier_output(server: ServerState, at: float, past: EarlierOutput) -> EarlierOutput:
    """Read a log from before we attached. Return a copy that is safe to record.

    Of a server that has come up, we read the start-up and the errors that no supervisor has seen.
    The rest is stale, and the probes show how things stand now.
    """
    errors_before = {index: list(engine.errors) for index, engine in server.engines.items()}
    kept: list[str] = []
    came_up, first_missed = past.came_up, len(past.lines) - past.missed
    for raw in past.lines[:first_missed] if came_up else past.lines:
        classified = classify(server, at, raw) if raw else []
        if any(not _ONCE_UP.isdisjoint(each.kinds) for each in classified):
            came_up = True
            break
        kept.append(_apply_record(server, at, raw, classified))
    unread = max(first_missed - len(kept), 0)
    server.line_count += unread
    kept += [""] * unread
    if came_up or server.up_at is not None:
        for index, survived in errors_before.items():
            server.engines[index].errors = survived
    missed = past.lines[len(kept) :]
    kept += _read_missed_lines(server, at, missed)
    if came_up and server.listening_at is None:
        server.listening_at = at  # so that a server which we cannot reach does not look stuck
    server.was_up |= came_up
    return EarlierOutput(tuple(kept), came_up, len(missed))


def _read_missed_lines(server: ServerState, at: float, lines: Sequence[str]) -> list[str]:
    """Note the errors among lines of unknown age. Return them, with unsafe ones left empty."""
    up_at, server.up_at = server.up_at, server.up_at or at  # as clients could write to the log
    kept, tokens_line = [], 0
    for raw in lines:
        record = classify(server, at, raw) if raw else []
        if any("tokens" in each.kinds and each.origin is Origin.SERVER for each in record):
            # One such line may trail a failure, but two show that the server went on.
            for engine in server.engines.values():
                engine.errors = [
                    e for e in engine.errors if e.lasting or e.quote.line > tokens_line
                ]
            tokens_line = server.line_count
        timeless = [
            each._replace(meanings=[m for m in each.meanings if m[0][0] not in _OF_THE_MOMENT])
            for each in record
        ]
        kept.append(_apply_record(server, at, raw, timeless))
    server.up_at = up_at
    return kept


def apply_line(server: ServerState, at: float, classified: ClassifiedLine) -> bool:
    """Apply one classified line. Return whether it is safe to keep, being free of clients' text."""
    if classified.origin is Origin.CLIENT:
        note_dump(server, at, classified)
        return False
    line = classified.line
    note_name(server, line)
    errors.note_errors(server, at, classified)
    if classified.origin is Origin.SIDE_ERROR and server.up_at is not None:
        return False
    if _may_quote_a_client(server, classified) and not _shows_where(server, at, classified):
        return False
    if "failed" in classified.kinds and _is_api_server_s_own(server, line):
        server.fatal_record = ClientText(line, line.text, at, is_error=True)
    if server.up_at is None and classified.kinds.keys() <= _PLAIN:
        _note_new_line(server, at, line, line.text)
    for meaning in classified.meanings:
        _interpret(server, at, line, meaning)
    server.last_lines[line.source].append(line.text)
    server.printed_at[line.source] = at
    return True


def note_name(server: ServerState, line: Line) -> None:
    """Learn which process printed a line from the name in its prefix."""
    if line.source not in server.last_lines:
        server.last_lines[line.source] = deque(maxlen=KEPT_LINES)
    if line.source and line.name and server.names.get(line.source) != line.name:
        server.names[line.source] = line.name
        server.renamings += 1
        clues = server.clues.get(line.source, Clues())
        if server.learn(line.source, clues.with_name(line.name, server.policy.processes)):
            server.identify_processes()


@dataclass(slots=True)
class _Header:
    """Earlier lines with one header."""

    of_a_client: Line | None = None
    meaningless: Line | None = None
    buffer: deque[str] | None = None  # for the meaningless ones, if they are safe to keep


class Shortcut:
    """Applies most lines of a busy server quickly: those of clients, and meaningless ones.

    It learns their headers from lines that were read in full.
    """

    def __init__(self, server: ServerState) -> None:
        self._server = server
        self.split = head_splitter(server.logging_prefix)
        self._kinds_in = server.policy.line_kinds
        self._headers: dict[str, _Header] = {}
        self._bracketed: dict[str, _Header] = {}  # the same, by what stands before their "] "
        self._basis: object = None

    def take(self, at: float, raw: str) -> frozenset[str] | None:
        """Apply a line and return its kinds, or return None if it must be read in full."""
        head, _, text = raw.partition("] ")
        header = self._bracketed.get(head)
        if header is None or ("[" in text and needs_cleaning(text)):
            head, text = self.split(raw)
            header = self._headers.get(head)
        if header is None or not text or text[0] == "{":  # a JSON record has its header inside it
            return None
        server, kinds = self._server, self._kinds_in(text)
        if "ignore" in kinds and header.of_a_client:
            server.client_text = ClientText(header.of_a_client, text, at, False)
            return kinds
        if not (earlier := header.meaningless) or (kinds and kinds != _MEANINGLESS):
            return None
        if server.client_text:
            if server.up_at is None:
                return None
            if server.client_text.takes(earlier, text, at):
                return kinds
            server.client_text = None
        if header.buffer is None:
            return kinds
        if server.up_at is None:
            _note_new_line(server, at, earlier, text)
        header.buffer.append(text)
        server.printed_at[earlier.source] = at
        return _KEPT

    def learn(self, raw: str, classified: ClassifiedLine) -> None:
        """Learn the header of a line that has just been read in full."""
        server, line = self._server, classified.line
        # Whether a header's lines are safe depends on these.
        fatal_place = server.fatal_record and server.fatal_record.opener.place
        basis = server.members, len(server.last_lines), server.renamings, server.up_at, fatal_place
        if basis != self._basis or len(self._headers) > _MAX_HEADERS:
            self._basis = basis
            self._headers.clear()
            self._bracketed.clear()
        is_client_s = "ignore" in classified.kinds
        if not is_client_s and (
            classified.origin is Origin.CLIENT or not classified.kinds.keys() <= _MEANINGLESS
        ):
            return
        place = line.place
        if place and (place == fatal_place or server.policy.processes.is_dump_file(place)):
            return  # each line of such a record is needed
        head, text = self.split(raw)
        if line.text != text or text.startswith("{"):
            return
        header = self._headers.setdefault(head, _Header())
        if head.endswith("] ") and raw.startswith(head):
            self._bracketed[head[:-2]] = header
        if is_client_s:
            header.of_a_client = line
        else:
            is_safe = not _may_quote_a_client(server, classified)
            header.meaningless = line
            header.buffer = server.last_lines.get(line.source) if is_safe else None


def _apply_record(server: ServerState, at: float, raw: str, record: list[ClassifiedLine]) -> str:
    """Apply every line of one record. Return as much of it as is safe to keep."""
    server.line_count += 1
    safe = [apply_line(server, at, classified) for classified in record]
    if not all(safe):
        return ""
    if server.fatal_record and record and server.is_in_fatal_record(line := record[0].line, at):
        # Its text may have been cut.
        return head_splitter(server.logging_prefix)(raw)[0] + line.text
    return raw


def _may_quote_a_client(server: ServerState, classified: ClassifiedLine) -> bool:
    if server.up_at is None or server.role_behind(classified.line) is not Role.FRONTEND:
        return False
    uncaught = classified.line.level is None and "exception" in classified.kinds
    return not uncaught and _SAFE_FROM_API_SERVER.isdisjoint(classified.kinds)


def _shows_where(server: ServerState, at: float, classified: ClassifiedLine) -> bool:
    """Whether it is a frame or the type of the exception that ended the API server."""
    line = classified.line
    is_safe = "exception" in classified.kinds or is_heading_or_frame(line.text)
    return is_safe and server.is_in_fatal_record(line, at)


def _is_api_server_s_own(server: ServerState, line: Line) -> bool:
    """Whether a serving API server logs this for itself, and not for one request."""
    if server.up_at is None or not line.place or line.place.startswith(JSON_RECORD):
        return False
    is_for_a_request = server.policy.processes.is_frontend_file(line.place)
    return not is_for_a_request and server.role_behind(line) is Role.FRONTEND


def _note_new_line(server: ServerState, at: float, line: Line, text: str) -> None:
    """Count a new kind of line during start-up as work. A loop that repeats itself is not work."""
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
        case "cache_hit" | "cache_miss" | "cache_unusable" | "cache_off" if server.up_at is None:
            server.cache_uses.add(kind)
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
        case "context" if server.up_at is None:
            server.contexts.add(name)
        case "crash_stack":
            server.awaits_crash_frame = True
        case "crash_frame" if server.awaits_crash_frame:
            server.crash_frame = Quote(server.line_count, line.text)
            server.awaits_crash_frame = False
        case "address" if server.up_at is None:
            server.logged_port = whole_number(groups.get("port"))
        case "rescaled" if line.level == "INFO":
            server.rescale(whole_number(groups.get("engines")) or 0)
        case "hold" | "wait" | "release" | "failed" if server.up_at is not None:
            if _from_engine(server, line):  # an API server's errors can echo a client
                _note_pause(server, at, kind, name)


def _note_pause(server: ServerState, at: float, kind: str, name: str) -> None:
    if kind == "release" and server.awaited:  # the server has recovered from its ranks' errors
        for engine in server.engines.values():
            engine.errors = []
    server.set_paused(at, kind in ("hold", "wait"))
    if kind == "wait":
        server.awaited = name, at


def _note_settings(server: ServerState, groups: Mapping[str, str]) -> None:
    """Keep the first value of each setting, as a draft model's follow the main model's."""
    for name, text in groups.items():
        flag = "--" + name.replace("_", "-")
        if (number := whole_number(text)) is not None:
            server.settings.setdefault(flag, number)
        elif text == "True":
            server.switches.add(flag)


def _note_rank(server: ServerState, source: Source, groups: Mapping[str, str]) -> None:
    clues = server.clues.get(source, Clues())
    # The first rank that is logged is global. Later lines may give the rank in a smaller group.
    if clues.rank is None and server.learn(source, clues.with_numbers(groups)):
        server.identify_processes()


def _enter_phase(server: ServerState, at: float, line: Line, phase: str) -> None:
    if phase != server.startup_step:
        server.begin_step(at, phase)
    _note_new_line(server, at, line, line.text)
    number = list(server.policy.phases).index(phase) + 1
    if server.address_is_guess and number == len(server.policy.phases):
        server.listening_at = at  # uvicorn's own message may be turned off
    if number > server.furthest_phase:
        server.furthest_phase, server.phase_count = number, server.phase_count + 1
        server.contexts.clear()
        errors.forget_survived_errors(server, at, line.source)


def _note_bar(server: ServerState, at: float, line: Line, groups: Mapping[str, str]) -> None:
    bar, position = groups.get("name", "")[:80], groups.get("position", line.text)
    if server.bars.get(bar) != position:
        if len(server.bars) >= MAX_BARS:
            server.bars.clear()
        server.bars[bar] = position
        _explain(server, at, line, "a progress bar is moving")


def _note_shm_warning(server: ServerState, at: float, line: Line) -> None:
    """Count shared-memory warnings per process, as several may warn about the same minute."""
    server.shm_warning_count += 1
    for engine in server.engines_of(server.author(line)):
        # An engine warns only while it waits for a step. Old workers also warn when idle.
        if server.paused or (
            server.pending_since(engine) is None and not _from_engine(server, line)
        ):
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
