"""Logs as people save them, and the clean lines that each must give."""

import bz2
import gzip
import io
import json
import lzma
import subprocess
import sys
import tracemalloc
from contextlib import suppress
from itertools import chain, pairwise, repeat

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from xopen import xopen

from vllm_supervisor.logfiles.cleaning import LONGEST
from vllm_supervisor.logfiles.decoding import BLOCK
from vllm_supervisor.logfiles.entries import read_entries
from vllm_supervisor.model.states import UsageError
from vllm_supervisor.vllm.lines import parse_line

RECORD = "(Worker_TP0 pid=7) ERROR 03-04 05:06:07 [core.py:1] it's broken"
FRAME = '  File "a_b.py", line 1, in <module>'
BAR = "Loading:  50%|##  | 1/2 [00:01<00:01, 3.00it/s]"
LOG = f"{RECORD}\n{FRAME}\n"
UTC = "2026-03-04T10:00:00.123456789Z"


def read(log):
    return list(read_entries([log if isinstance(log, bytes) else log.encode()]))


def texts(log):
    return [entry.text for entry in read(log)]


def docker(text, stream="stdout"):
    return json.dumps({"log": text, "stream": stream, "time": UTC}) + "\n"


def journal(message, second=0, **dumps):
    time = f"17000000{second:02}000000"
    fields = {"__REALTIME_TIMESTAMP": time, "SYSLOG_IDENTIFIER": "vllm", "MESSAGE": message}
    return json.dumps(fields, **dumps) + "\n"


def multiplexed(*payloads):
    return b"".join(b"\1\0\0\0" + len(payload).to_bytes(4) + payload for payload in payloads)


def compressed(data, format):
    packed = io.BytesIO()
    with xopen(packed, "wb", format=format, threads=0) as stream:
        stream.write(data)
    return packed.getvalue()


PREFIXES = [  # SS stands for the seconds
    ("2026-03-04T10:00:SS.123456789Z ", None),
    ("2026-03-04T10:00:SS.123456789+02:00 ", None),
    ("2026-03-04T10:00:SS.123456789Z  ", None),
    ("2026-03-04T10:00:SS.123456789Z env=prod,tag=a%2Fb ", None),
    ("2026-03-04 10:00:SS.123 | ", None),
    ("2026-03-04T10:00:SS.1Z stderr F ", None),
    ("llm-1  | ", "llm-1"),
    ("llm_1 | ", "llm_1"),
    ("vllm  | ", "vllm"),
    ("\x1b[36mllm-1  | \x1b[0m", "llm-1"),
    ("\x1b[36mllm_1  |\x1b[0m ", "llm_1"),
    ("llm-1\xa0 | 2026-03-04T10:00:SS.123456789Z ", "llm-1"),
    ("2026-03-04T10:00:SS.123456789Z ai_llm.1.x3k9a0b1c2d3@node-2    | ", "ai_llm.1"),
    ("Mar 04 10:00:SS gpu1 vllm[7SS]: ", "vllm"),
    ("Mar  4 10:00:SS.123456 gpu1.example.org vllm: ", "vllm"),
    ("Mar 04 10:00:SS vllm[7]: ", "vllm"),
    ("Mär 04 10:00:00 gpu1 vllm[7]: ", "vllm"),
    ("2026-03-04T10:00:SS+0100 gpu1 vllm[7]: ", "vllm"),
    ("2026-03-04T10:00:SS.123456+01:00 gpu1 vllm[7]: ", "vllm"),
    ("Wed 2026-03-04 10:00:SS CET gpu1 vllm@a.service[7]: ", "vllm@a.service"),
    ("Wed 2026-03-04 10:00:SS UTC gpu1 init.scope[1]: ", "systemd"),
    ("[  1SS.123456] gpu1 vllm[7]: ", "vllm"),
    ("[  1SS.123456 <   10.000000 >] gpu1 vllm[7]: ", "vllm"),
    ("[  1SS.123456                ] gpu1 vllm[7]: ", "vllm"),
    ("17000000SS.123456 gpu1 vllm[7]: ", "vllm"),
    ("Mar 04 10:00:SS gpu1 kernel: [  100.000000] ", "kernel"),
    ("[  1SS.123456] ", "kernel"),
    ("[Wed Mar  4 10:00:SS 2026] ", "kernel"),
    ("2026-03-04T10:00:SS,123456+00:00 ", "kernel"),
    ("[pod/llm-0/server] ", "llm-0/server"),
    ("[pod/llm-0/server] 2026-03-04T10:00:SS.123456789Z ", "llm-0/server"),
    ("llm-5d8f7c9b6d-x2k4p server ", "llm-5d8f7c9b6d-x2k4p/server"),
    (" 0: ", None),
    ("12: ", None),
    ("Mar 04 10:00:SS gpu1 docker[7]: llm-1  | ", "llm-1"),
    ("> ", None),
    ("&gt; > llm-1  | ", "llm-1"),
    ("    ", None),
    ("\tllm-1  | ", "llm-1"),
    ("    Mar 04 10:00:SS gpu1 vllm[7]: ", "vllm"),
]


@pytest.mark.parametrize(("prefix", "origin"), PREFIXES)
def test_prefixes(prefix, origin):
    first, second = read(
        f"{prefix.replace('SS', '10')}{RECORD}\n{prefix.replace('SS', '25')}{FRAME}"
    )
    assert (first.text, second.text) == (RECORD, FRAME)
    assert first.origin == second.origin == origin
    if "SS" in prefix:
        assert second.at - first.at == pytest.approx(15)
    else:
        assert (first.at is None, second.at) == (False, None)


SAVED = {
    "crlf": LOG.replace("\n", "\r\n"),
    "cr cr lf": LOG.replace("\n", "\r\r\n"),
    "cr": LOG.replace("\n", "\r"),
    "cat -v": LOG.replace("\n", "^M\n"),
    **{
        name: LOG.encode(name)
        for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
    },
    "utf-16-be with a mark": f"\ufeff{LOG}".encode("utf-16-be"),
    "gzip members": gzip.compress(LOG[:9].encode()) + gzip.compress(LOG[9:].encode()) + b"\0" * 9,
    "gzip of utf-16": gzip.compress(LOG.encode("utf-16")),
    "zstd": compressed(LOG.encode(), "zst"),
    "bzip2": bz2.compress(LOG.encode()),
    "xz": lzma.compress(LOG.encode(), preset=0),
    "holes": "\0" * 50001 + LOG.replace("\n", "\n\0\0\0"),
    "multiplexed": multiplexed(LOG[:10].encode(), LOG[10:].encode()),
    "json-file": docker(f"{RECORD}\n") + docker(f"\x1b[1m{FRAME}\r\n"),
    "fluent-bit": "".join(
        json.dumps({"date": 1.5, "log": line}) + "\n" for line in (RECORD, FRAME)
    ),
    "journal json": journal(RECORD) + journal(list(f"\x1b[1m{FRAME}".encode())),
    "journal json-seq": f"\x1e{journal(RECORD)}\x1e{journal(FRAME)}",
    "journal continuation": f"Mar 04 10:00:00 h v[7]: {RECORD}\n{' ' * 24}{FRAME}",
    "curly quotes": LOG.replace("'", "\u2019").replace('"a', "\u201ca").replace('"', "\u201d"),
    "odd spaces": LOG.replace(" ", "\xa0").replace("_", "_\u200b"),
    "entities": LOG.replace('"', "&quot;").replace("'", "&#39;").replace(">", "&gt;"),
    "markdown": LOG.replace("_", "\\_").replace("[", "\\[").replace("]", "\\]"),
    "title and cursor": f"\x1b]0;title\x07\x1b[?25l\x1b[2K\x1b(B{LOG}",
    **{
        f"colour as {escape!r}": f"{escape}[0;36m" + LOG.replace(") ", f"){escape}[0;0m ")
        for escape in ("\x1b", "^[", "\\x1b", "\\033", "#033", "␛", "�", "")
    },
}


@pytest.mark.parametrize("name", SAVED)
def test_ways_of_saving(name):
    assert [entry[:2] for entry in read(SAVED[name])] == [(1, RECORD), (2, FRAME)]


@pytest.mark.parametrize(
    "line",
    [
        BAR,
        "Loading shards: 27% Completed | 3/11 [00:00<00:01, 5.44it/s]",
        "Name | Value",
        "gpu-0  | 80 GiB | 70 GiB",
        "dtype  | bfloat16",
        "  123 | int x = 1 + y;",
        "    | ValueError: in an exception group",
        "    flags | more if a else b",
        "    ~~~~~~^^^",
        "0: not a label",
        ">>> import vllm",
        "user@gpu1:~$ docker logs llm | tail",
        "2026-03-04 10:00:00,123\tINFO worker.py:1 -- Started a local Ray instance.",
        "W0304 10:00:00.997000 8005 torch/x.py:53] glog",
        "[rank0]: rate(x[5m]) and \\[a-z\\]",
        "{not json",
        '{"message": "\u201cquoted\u201d"}',
        f"ValueError: bad prompt '{BAR}{RECORD}",
    ],
)
def test_ordinary_text_is_left_alone(line):
    assert read(line) == [(1, line, None, None)]


@pytest.mark.parametrize(
    ("log", "expected"),
    [
        (f"\n\r{BAR}\r{BAR}\n \nend", [(2, BAR), (2, BAR), (4, "end")]),
        (f"{BAR}{RECORD}", [(1, BAR), (1, RECORD)]),
        (
            f"(W pid=1) {BAR}(W pid=2) {BAR}Killed",
            [(1, f"(W pid=1) {BAR}"), (1, f"(W pid=2) {BAR}"), (1, "Killed")],
        ),
        (f"Loading: 5%| | 1/{RECORD}", [(1, "Loading: 5%| | 1/"), (1, RECORD)]),
        (f"{RECORD} {BAR}{RECORD}", [(1, f"{RECORD} {BAR}{RECORD}")]),
        (f"INFO:     {BAR}{RECORD}", [(1, f"INFO:     {BAR}{RECORD}")]),
        (
            f"{UTC} stdout P a \n{UTC} stderr F b\n{UTC} stdout F c\n{UTC} stdout P d",
            [(2, "b"), (1, "a c"), (4, "d")],
        ),
        (docker("a") + docker("b\n", "stderr") + docker("c\rd\n"), [(2, "b"), (1, "ac"), (1, "d")]),
        (
            journal("a\nb", indent="\t") + "{\n\tc\n}",
            [(1, "a"), (1, "b"), (6, "{"), (7, "\tc"), (8, "}")],
        ),
        ("```text\na\n```", [(2, "a")]),
        (b"caf\xe9", [(1, "caf\ufffd")]),
        (f"{UTC} Loading weights: done", [(1, "Loading weights: done")]),
    ],
    ids=range(12),
)
def test_where_lines_begin_and_end(log, expected):
    assert [entry[:2] for entry in read(log)] == expected


@pytest.mark.parametrize(
    ("log", "origin"),
    [
        ("\x1b[Kllm-1 exited with code 137", "llm-1"),
        ("Mar 04 10:00:00 gpu1 systemd[1]: vllm.service: Main process exited", "systemd"),
        ("Mar 04 10:00:00 gpu1 vllm[7]: [123B blob data]", "vllm"),
        ("[  100.000000] nvidia 0000:01:00.0: fell off the bus", "kernel"),
        ("vllm  | Traceback (most recent call last):", "vllm"),
        (json.dumps({"log": "a", "kubernetes": {"pod_name": "p", "container_name": "c"}}), "p/c"),
    ],
)
def test_origins(log, origin):
    assert [entry.origin for entry in read(log)] == [origin]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-le", "utf-16-be", "utf-32-le"])
def test_colours_do_not_hide_the_encoding(encoding):
    log = f"\x1b[1;36m{RECORD}\x1b[0m █\n" * 999
    assert set(texts(log.encode(encoding))) == {f"{RECORD} █"}


@pytest.mark.parametrize("bad", [b"\xe9", b"\xff\xfe", b"\0\0\0", b"\x08" * 40])
@pytest.mark.parametrize("before", [1, 999])
def test_bad_bytes_leave_the_rest_of_utf_8_readable(bad, before):
    assert texts(LOG.encode() * before + bad + "\ncafé █".encode())[-1] == "café █"


def test_the_end_of_a_very_long_bar_keeps_its_line_and_origin():
    steps = f"\r{'#' * 5000}" * 150
    assert read(f"llm-1  | {steps}\rKilled\nnext")[-2:] == [
        (1, "Killed", None, "llm-1"),
        (2, "next", None, None),
    ]


def test_a_long_json_record_stays_readable():
    record = {"levelname": "ERROR", "message": "x" * 9000, "exc_info": f"{FRAME}\nKeyError: 1"}
    *_, last = texts(json.dumps(record))
    assert parse_line(last)[0][:2] == ("KeyError: 1", "ERROR")


def headers(*times):
    return [f"INFO {time} [a.py:1] x" for time in times]


@pytest.mark.parametrize(
    ("lines", "gaps"),
    [
        (
            headers("12-31 23:59:00", "01-01 00:00:00", "12-31 23:59:59", "01-01 00:00:01.500"),
            [60, -1, 2.5],
        ),
        (headers("2026-12-31 23:59:00", "2027-01-01 00:00:00,500", "01-01 00:00:02"), [60.5, 1.5]),
        (headers("02-28 23:59:00", "03-01 00:00:00", "02-28 23:59:59"), [60, -1]),
        (headers("02-28 23:59:00", "02-29 00:00:00", "03-01 00:00:00"), [60, 86400]),
        (["Dec 31 23:59:00 h v[1]: x", "Jan 01 00:00:00 h v[1]: x"], [60]),
        (["2026-03-29T01:59:00+0100 h v[1]: x", "2026-03-29T03:00:00+0200 h v[1]: x"], [60]),
        ([f"{UTC} {RECORD}", *headers("03-04 05:07:00", "03-04 05:08:00"), f"{UTC} x"], [0, 60, 0]),
        (
            [RECORD, '{"asctime": "2026-03-04 05:06:08,500", "message": "x"}', BAR + RECORD],
            [1.5, -1.5],
        ),
        ([journal("x", 1), journal("x", 8)], [7]),
        ([*headers("02-30 00:00:00", "01-01 25:00:00"), "2026-13-01T00:00:00Z x", RECORD], []),
    ],
)
def test_times(lines, gaps):
    times = [entry.at for entry in read("\n".join(lines)) if entry.at is not None]
    assert [later - earlier for earlier, later in pairwise(times)] == pytest.approx(gaps)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "it is empty"),
        (b" \r\n\t\n", "it is empty"),
        (gzip.compress(b""), "it is empty"),
        (b"\0" * 99, "it is empty"),
        (b"\x89PNG\r\n\x1a\n", "binary.*png"),
        (b"SQLite format 3\0", "binary"),
        (gzip.compress(b"\x7fELF"), "binary"),
        (b"PK\x03\x04" + bytes(40), "zip.*unpack"),
        (gzip.compress(b"a.log".ljust(257, b"\0") + b"ustar\0"), "tar.*unpack"),
        (gzip.compress(gzip.compress(LOG.encode()), mtime=0), "gzip.*unpack"),
        (b"LPKSHHRH", "journal; export"),
        (b"\x1f\x8bnonsense", "corrupt or truncated"),
        *(
            (compressed(LOG.encode() * 999, format)[:-9], "corrupt or truncated")
            for format in ("gz", "bz2", "xz", "zst")
        ),
    ],
    ids=range(16),
)
def test_refusals(data, cause):
    with pytest.raises(UsageError, match=cause):
        read(data)


@pytest.mark.parametrize(
    "chunks",
    [
        repeat(b"x" * 100_000, 80),
        chain([gzip.compress(b"x" * 1_000_000) * 8]),
        repeat(f"{UTC} stdout P {'x' * 16000}\n".encode(), 500),
    ],
    ids=["one line", "bomb", "partial records"],
)
def test_memory_is_bounded(chunks):
    read(LOG)  # the libraries load their tables on first use
    tracemalloc.start()
    try:
        lengths = [len(entry.text) for entry in read_entries(chunks)]
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert lengths == [LONGEST]
    assert peak < 4_000_000


def test_detecting_the_encoding_loads_no_large_model():
    program = (
        "import tracemalloc, chardet, xopen\n"
        "from vllm_supervisor.logfiles.decoding import decode\n"
        "tracemalloc.start()\n"
        "list(decode([b'plain text'] * 99))\n"
        "print(tracemalloc.get_traced_memory()[1])"
    )
    assert int(subprocess.check_output([sys.executable, "-c", program])) < 4_000_000


def test_long_unfinished_lines_of_many_pods_are_not_all_held():
    records = (f"[pod/p{n}/c] {UTC} stdout P {'x' * 200_000}\n".encode() for n in range(30))
    assert next(read_entries(records)).origin == "p0/c"
    assert next(records, None)  # it came before the end of the file


@pytest.mark.parametrize("overhang", range(1, 6))
def test_a_character_and_a_line_ending_may_straddle_blocks(overhang):
    log = "x" * (BLOCK - overhang - 1) + "\n█\r\nend"
    assert [entry[:2] for entry in read(log)[1:]] == [(2, "█"), (3, "end")]


FRAGMENTS = [*SAVED.values(), *(prefix.replace("SS", "00") for prefix, _ in PREFIXES), BAR, "\r"]
fragments = st.sampled_from(
    [part if isinstance(part, bytes) else part.encode() for part in FRAGMENTS]
)


@settings(max_examples=80)
@given(st.lists(fragments | st.binary(), max_size=8).map(b"".join), st.integers(1, 99))
def test_any_bytes_read_the_same_in_any_chunks(data, size):
    def outcome(chunks):
        with suppress(UsageError):
            return list(read_entries(chunks))

    whole = outcome([data])
    assert whole == outcome(data[start : start + size] for start in range(0, len(data), size))
    assert all(0 < len(entry.text) <= LONGEST for entry in whole or ())
