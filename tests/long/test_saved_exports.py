"""Exported, reversed, wrapped and cut logs give the result of the clean log, or say why not."""

import json
import re
import shutil
import subprocess
import textwrap
import tracemalloc
from itertools import chain

import pytest
from typer.testing import CliRunner

from tests.exported_logs import CONSOLES, EXPORTS, WITH_ORIGINS, Event, cut, journal, lines, table
from tests.saved_logs import UP, answered, api_says, rank_says, says, statistics
from tests.timeline import SHM_WARNING
from vllm_supervisor.cli import app
from vllm_supervisor.logfiles.entries import read_entries
from vllm_supervisor.model.states import UsageError

TEN = 1772618400_000  # o'clock, in milliseconds
TRACEBACK = [
    "Traceback (most recent call last):",
    '  File "/opt/venv/lib/python3.12/site-packages/vllm/v1/worker/gpu_worker.py", line 12, in load',
    "    return self.model_runner.load_model(eep_scale_up=eep_scale_up)",
    "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB, of which 1 GiB is free",
]
ARGUMENTS = ", ".join(f"'option_{letter}': \"a | {letter * 7}\"" for letter in "abcdefghijklmnop")
HUNG = [
    (0, api_says("vLLM API server version 0.18.1", place="api_server.py:1")),
    (0, api_says(f"non-default args: {{{ARGUMENTS}}}", place="utils.py:2")),
    (5, says("Loading weights: took café ██ seconds, which is more than it usually takes", at=5)),
    (9, UP),
    (20, statistics(50, 1, at=20)),
    *((at, says(SHM_WARNING, at=at, place="shm_broadcast.py:5")) for at in (80, 140, 200, 260)),
]
EVENTS = [Event(TEN + 1000 * at, text) for at, text in HUNG]
LINES = [text for _, text in HUNG]
LOG = lines(LINES)


def read(log, may_be_unsure=False):
    saved = read_entries([log if isinstance(log, bytes) else log.encode()])
    entries = list(saved)
    assert saved.damage is None or (may_be_unsure and "wrapped" in saved.damage)
    return entries


def texts(log, may_be_unsure=False):
    about_the_query = ("2026/03/04", "Common labels", "Line limit", "Total bytes")
    entries = read(log, may_be_unsure)
    return [entry.text for entry in entries if not entry.text.startswith(about_the_query)]


def diagnose(folder, log, *options):
    (path := folder / "log").write_text(log)
    return CliRunner().invoke(app, ["diagnose", str(path), *options])


@pytest.mark.parametrize("step", [1, -1], ids=["oldest first", "newest first"])
@pytest.mark.parametrize("form", EXPORTS)
def test_an_export_gives_the_lines_in_order_and_their_places(form, step):
    export = EXPORTS[form](EVENTS[::step])
    assert texts(export) == LINES
    log = read_entries([export.encode()])
    entries = list(log)
    assert [entry.number for entry in entries] == sorted({entry.number for entry in entries})
    assert entries[-1].at - entries[-2].at == 60
    up = next(entry for entry in entries if entry.text == UP)
    assert UP in export.split("\n")[log.line_in_file(up.number) - 1]


@pytest.mark.parametrize("form", WITH_ORIGINS)
def test_pods_are_origins_and_their_streams_are_not(form):
    events = [
        Event(TEN + 1000 * at, says(f"line {at}", at=at), pod, stream)
        for at, (pod, stream) in enumerate(
            [("a", "stdout"), ("bbb", "stdout"), ("a", "stderr")] * 3
        )
    ]
    entries = [entry for entry in read(EXPORTS[form](events[::-1])) if "line" in entry.text]
    assert [entry.text for entry in entries] == [event.text for event in events]
    first, second, third = (entry.origin for entry in entries[:3])
    assert first == third != second


@pytest.mark.parametrize("form", EXPORTS)
def test_a_record_of_several_lines_keeps_their_order(form):
    events = [
        *EVENTS[:5],
        Event(TEN + 30_000, "\n".join([says("failed", at=30), *TRACEBACK])),
        EVENTS[5],
    ]
    assert texts(EXPORTS[form](events[::-1])) == "\n".join(e.text for e in events).split("\n")


@pytest.mark.parametrize("form", ["logcli", "grafana txt", "insights csv", "gcloud"])
@pytest.mark.parametrize("is_stable", [False, True])
def test_records_of_one_time_may_be_listed_either_way(form, is_stable):
    events = [*EVENTS[:5], *(Event(TEN + 30_000, text) for text in TRACEBACK)]
    listed = sorted(events, key=lambda event: -event.ms) if is_stable else events[::-1]
    assert texts(EXPORTS[form](listed)) == [event.text for event in events]


@pytest.mark.parametrize("text", ["no", "1e3", "2026-03-04", "null", "!!python/name:os.system"])
def test_yaml_text_stays_text(text):
    payload = repr(text) if "!" in text else text
    assert texts(f"---\ninsertId: a\ntextPayload: {payload}\n") == [text]


def test_a_json_record_that_the_store_has_parsed_is_put_together_again():
    record = {"levelname": "ERROR", "process": 41, "message": "failed", "exc_info": "KeyError: 1"}
    (text,) = texts(json.dumps([{"jsonPayload": record, "timestamp": "2026-03-04T10:00:00Z"}]))
    assert record.items() <= json.loads(text).items()


@pytest.mark.parametrize("form", ["gcloud", "gcloud json", "insights csv", "logcli"])
def test_a_prompt_may_stand_above_an_export(form):
    found = texts(f"$ fetch-logs --limit 1000\n{EXPORTS[form](EVENTS[::-1])}")
    assert [text for text in found if "fetch-logs" not in text] == LINES


def test_the_report_cites_the_lines_of_the_file(tmp_path):
    clean = json.loads(diagnose(tmp_path, LOG, "--json").stdout)
    report = json.loads(diagnose(tmp_path, lines(LINES[::-1]), "--json").stdout)
    assert clean["verdict"] == "hung"
    assert clean["evidence"]
    for each in (clean, *clean["starts"]):
        for cited in (*each["evidence"], *each["timeline"]):
            cited["line"] = len(LINES) + 1 - cited["line"]
    assert report == clean


def test_the_list_of_starts_marks_the_last_one_of_a_reversed_log(tmp_path):
    again = [api_says("vLLM API server version 0.18.1", at=300), says("a", at=301)]
    rows = diagnose(tmp_path, lines([*LINES, *again][::-1])).stdout.split("\n")
    assert rows[1].split()[:3] == ["1", "lines", "3-11"]
    assert rows[2].split()[:4] == ["*", "2", "lines", "1-2"]


def at_times(*seconds):
    return [says(f"line {number}", at=at) for number, at in enumerate(seconds)]


@pytest.mark.parametrize(
    "log",
    [
        TRACEBACK,
        TRACEBACK[1:],
        [rank_says(0, text) for text in TRACEBACK],
        ["INFO:     Waiting for application startup.", UP],
        at_times(0, 10),
        at_times(0, 0, 1, 2, 1, 3, 4, 5),
        [*LINES, *TRACEBACK],
    ],
    ids=range(7),
)
def test_tac_is_undone_in_short_logs(log):
    assert texts(lines(log[::-1])) == log


@pytest.mark.parametrize(
    "log",
    [
        at_times(1, 0),
        at_times(2, 1, 1, 0),
        at_times(5, 4, 6, 5, 7, 6, 8),
        at_times(900, 910, 600, 610, 300, 310, 0, 10),
        [rank_says(0, text, at=at) for at in (900, 600, 300, 0) for text in TRACEBACK],
        at_times(900, 900, 0, 0),
    ],
    ids=["jitter", "more jitter", "late lines", "rotated files", "excerpts", "two excerpts"],
)
def test_a_log_out_of_order_is_not_reversed(log):
    assert texts(lines(log)) == log


def test_the_whole_log_overrules_a_beginning_that_runs_back():
    back = [says("x" * 8000, at=3000 - at) for at in range(70)]
    log = [*back, *at_times(*range(100))]
    assert texts(lines(log)) == log


def test_a_log_that_turns_back_late_is_refused():
    with pytest.raises(UsageError, match="newest line first"):
        read(lines(at_times(*range(900), *range(3500, 1000, -1))))


def test_parts_of_a_line_are_joined_after_the_reversal():
    parts = [
        f"{e.time()} stdout {tag} {part}"
        for e in EVENTS
        for tag, part in (("P", e.text[:9]), ("F", e.text[9:]))
    ]
    assert texts(lines(parts[::-1])) == LINES


@pytest.mark.parametrize("width", [80, 100, 132, 200, 250])
@pytest.mark.parametrize("console", CONSOLES)
@pytest.mark.parametrize("form", ["raw", "journal", "logcli"])
def test_wrapped_lines_are_rejoined(form, console, width):
    log = EXPORTS[form](EVENTS[::-1] if form == "logcli" else EVENTS)
    found = texts(CONSOLES[console](log, width), may_be_unsure=width >= 200)  # few rows are full
    if console == "words, stripped":  # a full row may have ended within a word, or after one
        assert [text.replace(" ", "") for text in found] == [
            text.replace(" ", "") for text in LINES
        ]
    else:
        assert [text.split() for text in found] == [text.split() for text in LINES]


@pytest.mark.skipif(not shutil.which("fold"), reason="needs fold")
@pytest.mark.parametrize("options", ["-w", "-sw"])
def test_fold_counts_the_bytes_of_colours(options):
    coloured = LOG.replace("(", "\x1b[0;36m(").replace(") ", ")\x1b[0;0m ")
    folded = subprocess.check_output(["fold", options, "120"], input=coloured.encode())
    assert texts(folded) == LINES


def test_a_rejoined_line_has_the_number_of_its_first_row():
    wrapped = CONSOLES["columns"](lines([answered(200)] * 2000 + LINES), 100)
    rows = wrapped.split("\n")
    entries = read(wrapped)[2000:]
    assert [rows[entry.number - 1] for entry in entries] == [text[:100] for text in LINES]


@pytest.mark.parametrize(
    "log",
    [
        [statistics(50, 1, at=at) for at in range(50)],
        [says(f"Added request {letter * 40}.") for letter in "abcdefgh"],
        [
            f"node1:300:300 [0] NCCL INFO {word} opCount 1 sendbuff 0x7f00000000 count 4096"
            for word in ("AllReduce", "AllGather", "Broadcast")
        ],
        TRACEBACK[:3] * 9,
        [
            f'  File "/opt/venv/lib/python3.12/site-packages/{name}.py", line 1, in <module>'
            for name in ("ab", "cd")
        ],
        ["=" * 80, "starting the server", "=" * 80, UP],
        [f"| {name * 70} |" for name in "abcdef"],
        [says("Waiting for the weights to be downloaded..."), UP] * 5,
    ],
    ids=range(8),
)
def test_lines_of_equal_length_are_left_alone(log):
    assert texts(lines(log)) == log


@pytest.mark.parametrize("width", [80, 120, 200])
@pytest.mark.parametrize(("mark", "tail"), [("", 0), (">", 0), ("…", 8), ("...", 8)])
@pytest.mark.parametrize("form", ["raw", "journal"])
def test_cut_lines_give_the_cause_with_a_warning_or_are_refused(form, mark, tail, width, tmp_path):
    config = Event(TEN, says(f"Initializing an engine with config: Config({ARGUMENTS})"))
    result = diagnose(tmp_path, cut(EXPORTS[form]([config, *EVENTS]), width, mark, tail))
    assert f"cut off at {width} columns" in f"{result.stderr} {result.exception}"
    assert result.stdout.partition("\n")[0] == ("hung: shm-timeout" if width == 200 else "")


def test_the_supervisor_s_events_are_read_alone_and_as_google_cloud_has_parsed_them(tmp_path):
    event = {"logger": "vllm-supervisor", "target": "a", "event": "verdict", "reason": "stuck"}
    event |= {"cause": "silent-rank", "ranks": [2], "rule": "silent-rank"}
    parsed = {"timestamp": "2026-03-04T10:00:00Z", "jsonPayload": event, "insertId": "a"}
    for log in json.dumps(event), json.dumps(parsed), json.dumps([parsed], indent=2):
        assert diagnose(tmp_path, log).stdout.startswith("hung: silent-rank, rank 2\n")


@pytest.mark.parametrize("width", [*range(70, 130, 7), 112])
def test_an_excerpt_with_one_wrapped_message_is_never_healthy(width, tmp_path):
    more = (
        " This typically happens when some processes are hanging or doing some time-consuming work."
    )
    warning = says(SHM_WARNING + more * 2, place="shm_broadcast.py:5", at=80)
    for rows in textwrap.wrap(warning, width), re.findall(f".{{1,{width}}}", warning):
        result = diagnose(tmp_path, lines([UP, answered(200), *(row.rstrip() for row in rows)]))
        assert "stuck-first-request" in result.stdout or "wrapped" in str(result.exception)


def test_a_row_that_begins_like_an_exception_may_be_the_rest_of_one():
    log = [*LINES, says("ModuleNotFoundError: No module named 'lmcache'", "ERROR", at=300)]
    width = log[-1].index("ndError")
    assert texts(CONSOLES["columns"](lines(log), width))[-1] == log[-1]


@pytest.mark.parametrize(
    "log",
    [
        ["usage: vllm serve [options]", "   [--port PORT]", "vllm serve: error: no"],
        [LINES[1], api_says("Resolved architecture: GPT2LMHeadModel"), "Aborted"],
    ],
    ids=["usage", "one second"],
)
def test_the_order_of_a_start_s_first_lines_shows_the_direction(log):
    assert texts(lines(log[::-1])) == log
    assert texts(lines(log * 3)) == log * 3


def test_a_cut_command_line_above_whole_lines_does_no_harm():
    status = f"   CGroup: /system.slice/vllm.service\n           └─7 vllm serve {ARGUMENTS}\n"
    assert texts(cut(status + journal(EVENTS[3:4]), 100, ">"))[-1] == UP


@pytest.mark.parametrize(
    "log",
    [
        json.dumps([{"text": line} for line in LINES]),
        json.dumps({"hits": [{"text": line} for line in LINES]}),
        json.dumps({"hits": [{"text": line} for line in LINES]}, indent=2),
        lines(json.dumps({"text": line}) for line in LINES),
        lines(json.dumps({"text": line}) for line in TRACEBACK),
        table(["when", "text"], enumerate(TRACEBACK)),
        table([0, LINES[0]], enumerate(LINES)),
        '{"events": []}',
        "timestamp,message\n",
        EXPORTS["gcloud json"](EVENTS)[:-99],
        EXPORTS["cloudwatch csv"](EVENTS[:2])[:-99],
        EXPORTS["get-log-events text"](EVENTS)[:-99],
        EXPORTS["insights markdown"](EVENTS)[:-99],
        "---\ninsertId: a\ntextPayload: 'cut short",
        *(
            CONSOLES["columns"](EXPORTS[form](EVENTS), 100)
            for form in ("gcloud json", "cloudwatch csv", "loki api")
        ),
    ],
    ids=range(17),
)
def test_an_unknown_or_broken_export_is_refused(log):
    with pytest.raises(UsageError, match=r"it is an? [\w ]*export"):
        read(log)


def test_an_export_on_one_line_is_not_held_in_memory():
    record = json.dumps({"line": says("x" * 8000)}).encode()
    chunks = chain([b"[", record], [b"," + record] * 700, [b"]"])
    read(EXPORTS["grafana json"](EVENTS))  # the libraries load on first use
    tracemalloc.start()
    try:
        count = sum(1 for _ in read_entries(chunks))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert count == 701
    assert peak < 2_000_000
