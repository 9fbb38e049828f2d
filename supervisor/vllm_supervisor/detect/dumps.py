"""Keep what an engine logs about a step that failed, and name the requests in it.

A dump holds clients' text. It stays in memory, decides nothing, and is parsed only for a diagnosis.
"""

from dataclasses import replace

from vllm_supervisor.detect.errors import ClassifiedLine
from vllm_supervisor.detect.state import ServerState, StepDump
from vllm_supervisor.model.diagnosis import StepRequest
from vllm_supervisor.model.states import Role
from vllm_supervisor.vllm.dump import read_dump
from vllm_supervisor.vllm.lines import JSON_RECORD, Line

MAX_DUMPS = 16
MAX_REQUESTS = 32
LONGEST_ID = 128


def note_dump(server: ServerState, at: float, classified: ClassifiedLine) -> None:
    """Take a line of clients' text, if it begins or continues an engine's dump."""
    line = classified.line
    if (dump := server.dumps.get(line.source)) and dump.takes(line, at):
        dump.add(line.text)
    elif "step_dump" in classified.kinds and _is_engine_s_dump(server, line):
        server.dumps = {s: d for s, d in server.dumps.items() if not _is_survived(server, d)}
        if len(server.dumps) < MAX_DUMPS:
            groups = next(g for (kind, _), g in classified.meanings if kind == "step_dump")
            engines = tuple(engine.index for engine in server.engines_of(server.author(line)))
            dump = server.dumps[line.source] = StepDump(at, line.place, engines)
            dump.add(groups.get("step", ""))


def requests_of_failed_step(server: ServerState) -> tuple[tuple[StepRequest, ...], int]:
    """Return the requests to list, new ones first, and the least number of others.

    The first engine to fail counts, since engines that step together with it only follow.
    """
    dumps = (dump for dump in server.dumps.values() if not _is_survived(server, dump))
    if (dump := min(dumps, key=lambda dump: dump.at, default=None)) is None:
        return (), 0
    defaults = server.policy.http.request_defaults
    requests, partial = read_dump("\n".join(dump.lines), defaults, is_cut=dump.is_cut)
    listed = sorted(requests, key=lambda request: not request.is_new)[:MAX_REQUESTS]
    shown = tuple(replace(request, id=_shown_id(server, request.id)) for request in listed)
    return shown, len(requests) - len(listed) + partial


def _is_engine_s_dump(server: ServerState, line: Line) -> bool:
    """An engine's other messages can quote a client too, so the source file counts as well."""
    place = line.place or ""
    opens_json_record = place.startswith(JSON_RECORD) and not line.continues
    if not (opens_json_record or server.policy.processes.is_dump_file(place)):
        return False
    if line.source is None:  # older versions put a prefix on workers' lines only
        named = (server.members.get(source) for source in server.names)
        return all(member is None or member.role is Role.WORKER for member in named)
    return server.role_behind(line) is Role.ENGINE


def _is_survived(server: ServerState, dump: StepDump) -> bool:
    engines = (server.engines[index] for index in dump.engines if index in server.engines)
    return all(engine.worked_after > dump.at for engine in engines)


def _shown_id(server: ServerState, raw: str) -> str:
    text = "".join(c if c.isprintable() else "?" for c in server.scrub(raw))
    return text if len(text) <= LONGEST_ID else text[: LONGEST_ID - 3] + "..."
