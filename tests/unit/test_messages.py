"""The words of a message, and of an incident in brief."""

import re
import unicodedata
from dataclasses import asdict, replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from tests.timeline import ENGINE, World, policy
from tests.unit.test_notifications import sent
from vllm_supervisor.model.observations import Host, KernelMessage, StopRequested
from vllm_supervisor.report.incident import incident_in_brief, incident_text
from vllm_supervisor.report.messages import outage_message
from vllm_supervisor.report.summary import with_later_news

MARKUP = [
    *("<!channel>", "<@U1>", "@everyone", "#general", "~town-square", "<b>", "&lt;", ":fire:"),
    *(
        "*a*",
        "**b**",
        "_c_",
        "__d__",
        "~~e~~",
        "||f||",
        "`g`",
        "```",
        "$h$",
        "\\",
        "\n# i",
        "\r> j",
    ),
    *("[k](l)", "![m](n)", "https://example.org/o", "www.example.org", "example.org/p", "10.0.0.1"),
    *(
        "mailto:q@example.org",
        "example.py/r",
        "example.so",
        "example.py",
        "example\u3002org",
        " :100:",
        "_",
        "]",
        "(",
        " ",
        "\u202e",
        "a",
    ),
]
ACTIVE = re.compile(
    r"[<@*~|#$`\\]|://|&\w+;|:fire:| :100:|example[.\u3002][a-z]{2}|\d\.\d+\.\d+\.\d"
)


def worded(order, **changes):
    incident = asdict(replace(order.incident, **changes))
    return outage_message(order, "chat", "gpu-7", incident, "vllm-supervisor incidents 1")


def in_brief(incident, width=None):
    return incident_in_brief({"id": 1, **asdict(incident)}, width)


@pytest.fixture(scope="module")
def hung():
    """Twice, so that it ends on a fallback."""
    world = World("-tp 8")
    for _ in range(2):
        world.serving().run(40 * 60).server.hang(5)
        world.verdict()
    return world.serving().run(150)


def test_the_opening_says_what_to_do_where_it_stuck_and_what_was_done(hung):
    message = worded(sent(hung)[2])
    assert message.title == "chat on gpu-7 is down: silent-rank, rank 5"
    lines = message.body.splitlines()
    assert lines[0] == "Do now: Nothing yet. The supervisor is restarting it."
    assert re.search("^Seen: .*launch_kernel at attention.py:1", message.body, re.M)
    assert "Done: fallback: it has happened before; trying piecewise-graphs" in lines
    assert lines[-3].startswith("If it recurs: If it is always the same rank")
    assert lines[-2].startswith("Outage: since ")
    assert lines[-1] == "More: vllm-supervisor incidents 1"


def test_the_closing_names_the_fallback_and_resolves_its_own_opening_only(hung):
    first, _, opening, closing = map(worded, sent(hung))
    length = round(hung.incidents[1].outage_seconds)
    assert re.fullmatch(
        f"chat on gpu-7 serves again after ({length}|{length + 1}) s", closing.title
    )
    assert "It came back with piecewise-graphs" in closing.body
    assert (opening.level, closing.level) == ("failure", "success")
    assert "Try: If it is always the same rank" in closing.body
    elsewhere = outage_message(sent(hung)[-1], "chat", "another-container", None, "")
    assert first.key != opening.key == closing.key == elsewhere.key


def test_a_stop_soon_after_an_outage_is_not_called_a_recovery():
    world = World().serving()
    world.server.exit(1)
    world.run(1).serving().run(5).feed(StopRequested(15))
    message = worded(sent(world)[-1])
    assert message.title.endswith("but its supervisor is being stopped")
    assert re.search(r"It had served for only \d(\.\d)? s", message.body)


def test_advice_that_had_to_be_changed_says_so(hung):
    body = worded(sent(hung)[0], advice=("Run `ls ~/a`.", "Run `ls /a`.")).body
    assert "'ls \uff5e/a'. (copy this from the incident)\nIf it recurs: Run 'ls /a'.\n" in body


def test_a_closing_needs_no_incident(hung):
    message = outage_message(sent(hung)[-1], "chat", "gpu-7", None, "vllm-supervisor incidents")
    assert "Cause: silent-rank\n" in message.body


@given(st.lists(st.sampled_from(MARKUP), min_size=1, max_size=12).map("".join))
def test_text_from_a_log_neither_mentions_nor_links_nor_formats(hung, text):
    xid = Host(xid_errors=(KernelMessage(1, text),))
    order = sent(hung)[0]
    body = worded(order, reason=text, frame=f"x{text}", raised_in=f"y{text}", host=xid).body
    assert not ACTIVE.search(body)
    assert all(re.match("[A-Z][a-z ]+: ", line) for line in body.splitlines())
    (_, paragraph, _) = MarkdownIt("commonmark").enable("strikethrough").parse(body)
    assert {token.type for token in paragraph.children} == {"text", "softbreak"}


def test_the_text_can_still_be_read_and_searched_for(hung):
    text = "torch.OutOfMemoryError: <class 'x'> in _run at a_b.py:3, 1.5 GiB, see https://a.org"
    body = worded(sent(hung)[0], reason=text).body
    assert "in _run at a_b\u2024py:3, 1.5 GiB" in body
    assert f"Seen: {text}\n" in unicodedata.normalize("NFKC", body)


def test_a_long_one_keeps_what_to_do_and_fits_a_pager(hung):
    long = dict.fromkeys(("reason", "raised_in"), "é" * 600)
    message = worded(sent(hung)[0], **long, advice=("a" * 2000, "Look."))
    assert len(message.title) + len(message.body) <= 1000
    assert re.fullmatch(
        "Do now: .*\nIf it recurs: Look.\n(Outage: .*\n)?More: .*", message.body, re.S
    )


def test_an_incident_fits_24_lines_of_80_columns(hung):
    lines = in_brief(hung.incidents[1], 80).splitlines()
    assert len(lines) <= 24
    assert max(map(len, lines[2:])) <= 80
    labels = [line[:15].strip() for line in lines[3:-2] if line[:15].strip()]
    assert labels == [
        *("when", "seen", "called by", "done", "launch", "outcome", "outage", "restart"),
        *("do now", "if it recurs"),
    ]


def test_the_full_report_has_all_of_a_reason_that_the_brief_one_cuts(hung):
    incident = replace(hung.incidents[0], reason=f"first {'word ' * 100}last")
    assert re.search("first .* [.]{3} .*last", in_brief(incident))
    assert incident.reason in incident_text({"id": 1, **asdict(incident)})


def test_a_known_message_says_where_it_was_raised():
    world = World().serving()
    for line in (
        "EngineCore encountered a fatal error.",
        "Traceback (most recent call last):",
        '  File "/usr/lib/python3/site-packages/vllm/v1/sample/sampler.py", line 9, in sample',
        "RuntimeError: CUDA error: an illegal memory access was encountered",
    ):
        world.server.say(line, ENGINE, "ERROR")
    world.server.exit(1)
    (incident,) = world.run(1).incidents
    assert incident.cause == "cuda-illegal-access"
    assert re.search("raised in +sample at vllm/v1/sample/sampler.py\n", in_brief(incident))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"outcome": "pending"}, "Nothing yet"),
        ({"outcome": "pending", "observed": True}, "Restart it"),
        ({"outcome": "failed-again"}, "Read the later incidents"),
        ({"outcome": "interrupted"}, "See `vllm-supervisor status`"),
        ({"outcome": "gave-up", "action": "give-up"}, "It needs you"),
        ({"outcome": "gave-up", "action": "give-up", "launch_after": None}, "Correct the launch"),
        ({"outcome": "gave-up", "action": "give-up", "outage_seconds": 900}, "Nothing. It came"),
        ({"outcome": "cleared", "observed": True}, "Nothing. It came back."),
        ({"outcome": "recovered"}, "Nothing urgent. It came back with piecewise-graphs"),
    ],
)
def test_what_to_do_follows_from_the_outcome(hung, changes, words):
    incident = replace(hung.incidents[1], **{"outage_seconds": None, **changes})
    assert re.search(f"do now +{re.escape(words)}", in_brief(incident))


@pytest.mark.parametrize(
    ("history", "words"),
    [
        ({}, "It needs you"),
        ({"first_token_at": 90, "hold": {"until": 150}}, "It needs you"),
        ({"first_token_at": 110}, "Nothing. It has served since"),
        ({"hold": {"until": 250}}, "It is on hold"),
    ],
)
def test_what_to_do_about_an_open_incident_follows_what_came_later(hung, history, words):
    changes = {"at": 100, "outcome": "gave-up", "action": "give-up", "outage_seconds": None}
    incident = with_later_news({"id": 1, **asdict(hung.incidents[0]), **changes}, history, now=200)
    assert re.search(f"do now +{words}", incident_in_brief(incident))


@pytest.mark.parametrize(("seconds_ago", "is_shown"), [(20, True), (7200, False)])
def test_only_a_gpu_error_from_the_time_of_the_failure_is_in_brief(hung, seconds_ago, is_shown):
    host = Host(xid_errors=(KernelMessage(seconds_ago, "NVRM: Xid 79"),))
    assert ("Xid 79" in in_brief(replace(hung.incidents[0], host=host))) == is_shown


def test_every_cause_has_advice():
    assert [name for name, cause in policy().causes.items() if not cause.advice] == []
