"""`incidents`, in a terminal and as Markdown."""

import json
import re
import sqlite3
from contextlib import closing
from dataclasses import asdict, fields
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from vllm_supervisor.cli.offline import incidents
from vllm_supervisor.model.diagnosis import Quote
from vllm_supervisor.model.incident import Incident, ProcessEvidence
from vllm_supervisor.model.observations import Gpu, Host, KernelMessage
from vllm_supervisor.model.states import UsageError
from vllm_supervisor.report.incident import incident_markdown, incident_table, incident_text

OUTER = ("execute (w.py:3)", "loop (w.py:2)", "main (w.py:1)")
WAITING = ("all_reduce (c.py:9)", *OUTER)
STUCK = ("launch_kernel (k.py:5)", *OUTER)
GIB = 2**30


def record(**given):
    usual = {"target": "vllm", "at": 1e9, "cause": "silent-rank", "summary": "A rank stopped."}
    usual |= {
        "reason": "no tokens",
        "stage": "serving",
        "action": "restart",
        "action_reason": "new",
    }
    return json.loads(json.dumps({"id": 7, **asdict(Incident(**usual | given))}))


def rank(number, stack=WAITING, status="running", lines=(), **more):
    return asdict(ProcessEvidence(100 + number, "worker", number, status, stack, lines)) | more


def part(heading, **given):
    """The lines of one section, without their padding."""
    sections = incident_text(record(**given)).split("\n\n")
    (found,) = (section for section in sections if section.startswith(heading))
    return [" ".join(line.split()) for line in found.splitlines()[1:]]


def test_the_odd_rank_comes_first_and_shared_frames_are_folded():
    processes = [
        ProcessEvidence(1, "frontend", None, "sleeping", ("serve (a.py:1)",)),
        ProcessEvidence(2, "engine", None, "sleeping", ("dequeue (e.py:1)",)),
        rank(0),
        rank(1, ("all_reduce (c.py:10)", *OUTER)),
        rank(2, STUCK),
        rank(3),
        rank(4, (), "disk-sleep"),
    ]
    folded = "... 3 frames that all share, from execute (w.py:3) out"
    assert part("Stacks", processes=processes) == [
        *("rank 2: THE ODD ONE OUT", STUCK[0], folded),
        *("ranks 0, 1, 3", WAITING[0], folded),
        *("rank 4", "no readable stack (disk-sleep)"),
        *("engine, pid 2", "dequeue (e.py:1)"),
        *("API server, pid 1", "serve (a.py:1)"),
    ]


def test_ranks_at_one_position_are_one_group_whatever_their_frames():
    spinning = rank(1, ("sched_yield (u.py:4)", *WAITING), position="a")
    assert part("Stacks", processes=[rank(0, position="a"), spinning]) == ["ranks 0, 1", *WAITING]


def test_without_a_majority_none_is_odd_and_the_blamed_rank_leads():
    lines = part("Stacks", ranks=[1], processes=[rank(0), rank(1, STUCK)])
    assert lines[::3] == ["rank 1", "rank 0"]


def test_64_ranks_fit_on_a_screen():
    processes = [rank(n, STUCK if n == 17 else WAITING, lines=["loaded"]) for n in range(64)]
    assert len(incident_text(record(ranks=[17], processes=processes)).splitlines()) < 30
    assert "ranks 0-16, 18-63" in part("Stacks", processes=processes)
    assert part("Last lines", processes=processes) == ["ranks 0-63", "loaded"]
    assert part("Processes", ranks=[17], processes=processes)[1] == "rank 17 worker running 117"


def test_64_ranks_that_all_differ_are_cut_short_but_all_named():
    processes = [rank(n, [f"f{n} (a.py:1)"] * 20, lines=[f"said {n}"] * 20) for n in range(64)]
    for heading in ("Stacks", "Last lines"):
        lines = part(heading, ranks=[40], processes=processes)
        assert len(lines) < 250
        assert lines[0] == "rank 40"
        assert sorted(map(int, re.findall(r"rank (\d+)", "\n".join(lines)))) == list(range(64))


def test_evidence_says_where_each_line_is_from():
    evidence = [Quote(5, "CUDA error", rank=0), Quote(9, "lost", log="lmcache.log")]
    expected = ["line 5, rank 0 CUDA error", "line 9 of lmcache.log lost"]
    assert part("Evidence", evidence=evidence) == expected


@pytest.mark.parametrize(
    ("after", "ending"),
    [
        ("vllm serve m --seqs 8 --tp 2", ["after unchanged"]),
        (None, ["after no relaunch"]),
        ("A=1 vllm serve m --seqs 2 --tp 2", ["removed --seqs 8", "added A=1 --seqs 2"]),
        ("vllm serve m --seqs 8 --tp 2 -c '{a: 8}' --eager", ["added -c '{a: 8}' --eager"]),
        ("x" * 300, ["after " + "x" * 300]),
    ],
)
def test_the_launch_and_what_changed(after, ending):
    before = "vllm serve m --seqs 8 --tp 2"
    lines = part("Launch", vllm_version="0.32.0", launch_before=before, launch_after=after)
    assert lines[:2] == ["vLLM 0.32.0", f"before {before}"]
    assert lines[-len(ending) :] == ending


@pytest.mark.parametrize(
    ("outcome", "seconds", "said"),
    [
        ("recovered", 300, "5 min"),
        ("pending", None, "not ended"),
        ("gave-up", None, "not ended"),
        ("failed-again", None, "continued"),
    ],
)
def test_the_outage(outcome, seconds, said):
    incident = record(outcome=outcome, outage_seconds=seconds)
    assert re.search(f"outage +{said}", incident_text(incident))
    assert re.fullmatch(f".*OUTAGE\n.*  {said}", incident_table([incident]))


def test_a_stranger_on_a_gpu_is_called_out():
    gpus = [Gpu(0, "H100", GIB, 80 * GIB, 0, (100, 999)), Gpu(1, "H100", None, None, None)]
    assert part("GPUs", gpus=gpus, processes=[rank(0)]) == [
        "GPU 0 H100 1.0 of 80.0 GiB used 0% busy held by pid 999: NOT among this incident's processes",
        "GPU 1 H100 memory not readable",
    ]
    assert "in a container" in part("GPUs", gpus=gpus, processes=[rank(5)])[-1]


def test_the_host_tells_none_from_not_readable():
    assert all(line.endswith("not readable") for line in part("Host", host=Host()))
    assert part("Host", host=Host(xid_errors=()))[0] == "Xid errors none in the last 24 h"
    xid, kill = KernelMessage(30, "NVRM: Xid 79"), KernelMessage(2, "Killed process 100")
    assert part("Host", host=Host(2**26, 2**25, 4 * GIB, GIB, 1, (xid,), (kill,))) == [
        "Xid errors 30 s before: NVRM: Xid 79",
        "/dev/shm 32 of 64 MiB used",
        "memory 1.0 of 4.0 GiB used",
        "OOM kills 1 since the launch",
        "OOM killer 2 s before: Killed process 100",
    ]


@pytest.mark.parametrize(
    "text",
    [
        "EVIL <img src=x> ![a](b) [c](d) https://example.invalid @someone #12 | **e** &lt;",
        "EVIL\n\n# EVIL\r```\n~~~\n| a |\n|---|\x1b[2J\x9b\u202e\u2066\u2028\0\ud800",
        "`EVIL`` ``` EVIL ````",
        "``` EVIL",
        " EVIL\\",
        "`" * 300 + "EVIL",
    ],
)
def test_text_from_the_record_stays_text(text):
    plain = "target cause summary reason stage action action_reason outcome rule vllm_version"
    message = (KernelMessage(1, text),)
    incident = record(
        **dict.fromkeys(plain.split(), text),
        remedies=[text],
        advice=[text],
        launch_before=text,
        launch_after=f"{text} {text}x",
        evidence=[Quote(1, text, 0, text)],
        gpus=[Gpu(0, text, 1, 2, 3)],
        host=Host(xid_errors=message, oom_messages=message),
        processes=[
            *(rank(n, [f"{text}{n}", text, text], text, [text, "```", str(n)]) for n in range(10)),
            ProcessEvidence(1, text, None, text),
        ],
    )
    terminal, markdown = incident_text(incident), incident_markdown(incident)
    assert (terminal + markdown + incident_table([incident])).replace("\n", "").isprintable()
    assert "`" * 80 not in markdown

    blocks = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(markdown)
    tokens = [token for block in blocks for token in block.children or [block]]
    code = "".join(token.content for token in tokens if token.type in ("fence", "code_inline"))
    assert code.count("EVIL") == markdown.count("EVIL") == terminal.count("EVIL") > 40
    assert {token.tag for token in tokens} <= {"", "h2", "h3", "p", "ul", "li", "strong", "code"}
    assert not any(token.type.startswith("html") for token in tokens)
    assert [token.tag for token in tokens if token.type == "heading_open"] == ["h2"] + ["h3"] * 7


def test_records_of_format_1_print_and_have_every_key(tmp_path, capsys):
    with closing(sqlite3.connect(tmp_path / "state.db")) as connection:
        connection.executescript(Path(__file__).with_name("state-format-1.sql").read_text())

    def printed(number, **options):
        incidents(number, tmp_path, **options)
        return capsys.readouterr().out

    assert printed(None).endswith(" -\n")
    assert "not recorded" in printed(2)
    assert "no relaunch" not in printed(2)
    assert "**rank 1**\n\n```text\nlaunch_kernel (" in printed(2, markdown=True)
    incident = json.loads(printed(2, as_json=True))
    assert json.loads(printed(None, as_json=True))[1] == incident
    assert set(incident) == {"id", *(field.name for field in fields(Incident))}
    assert set(incident["processes"][0]) == {field.name for field in fields(ProcessEvidence)}
    assert (incident["host"], incident["outage_seconds"]) == (None, None)


@pytest.mark.parametrize(
    ("number", "as_json", "message"), [(None, False, "give its ID"), (1, True, "not both")]
)
def test_markdown_needs_an_id_and_excludes_json(tmp_path, number, as_json, message):
    with pytest.raises(UsageError, match=message):
        incidents(number, tmp_path, as_json, markdown=True)
