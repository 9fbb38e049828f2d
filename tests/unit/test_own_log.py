"""`diagnose` on the supervisor's own log, which holds its events among the server's lines."""

import pytest

from tests.saved_logs import UP, api_says, diagnose, read_log, says, statistics
from vllm_supervisor.report.events import event_log

SERVED = [api_says("vLLM API server version 0.32.0"), UP, statistics(9, 1, at=10), "plain"]
STOPPED = ["INFO:     Shutting down"]
STUCK = "rank 1 is in launch_kernel [x.py] while 1 peer waits"
HANG = {"cause": "silent-rank", "ranks": [1], "rule": "silent-rank"}


@pytest.fixture(params=["json", "terminal"])
def event(request):
    def line(name, reason="as it is", target="llm", **details):
        written, on_terminal = [], request.param == "terminal"
        log = event_log(
            written.append, readable=on_terminal, colour=on_terminal, is_fleet=target != "llm"
        )
        log.bind(target=target).error(name, reason=reason, **details)
        return written[0]

    return line


def test_a_hang_that_only_the_probes_saw_is_a_hang(event):
    serving = [event("launch"), *SERVED, event("state", state="serving"), "plain"]
    report = diagnose(*serving, event("verdict", STUCK, **HANG), *STOPPED)
    assert (report.verdict, report.cause, report.ranks) == ("hung", "silent-rank", (1,))
    assert [(quote.line, quote.text) for quote in report.evidence] == [(8, STUCK)]
    assert report.restart_helps
    assert diagnose(*serving, *STOPPED).verdict == "healthy"


def test_the_verdict_is_shown_though_the_restart_cured_it(event):
    hung = [event("launch"), *SERVED, event("verdict", STUCK, **HANG), *STOPPED]
    log = read_log(*hung, event("launch"), *SERVED, event("state", state="serving"))
    assert [start.verdict for start in log.starts] == ["hung", "healthy"]
    assert log.last is log.starts[0]
    assert log.last.reason.endswith("in the last start the server served, and nothing failed")


@pytest.mark.parametrize(
    "details",
    [
        {"cause": "server-killed", "rule": None},
        {"cause": "wrong-output", "rule": "wrong-output"},
        {"cause": "worker-died", "rule": "rank-gone"},
        {"cause": "of-another-policy", "rule": None},
    ],
)
def test_a_server_that_broke_has_failed(event, details):
    report = diagnose(*SERVED, event("verdict", **details))
    assert (report.verdict, report.cause) == ("failed", details["cause"])


def test_the_server_s_lines_add_their_numbers(event):
    error = "ValueError: the estimated maximum model length is 4096."
    report = diagnose(says(error, "ERROR"), event("verdict", error, cause="kv-cache-too-small"))
    assert "--max-model-len 4096" in [remedy.change for remedy in report.remedies]


def test_a_log_that_ends_in_doubt_is_not_healthy(event):
    doubted = [*SERVED, event("state", "unanswered for 20 s", state="suspect")]
    report = diagnose(*doubted)
    assert (report.verdict, "unanswered for 20 s" in report.reason) == ("inconclusive", True)
    assert diagnose(*doubted, event("state", state="serving")).verdict == "healthy"


def test_an_event_that_quotes_an_error_is_not_one(event):
    quoting = event("warning", "torch.OutOfMemoryError: CUDA out of memory")
    assert diagnose(*SERVED, quoting).verdict == "healthy"


def test_a_client_cannot_write_a_verdict(event):
    forged = event("verdict", STUCK, **HANG)
    refused = [api_says(text, "ERROR") for text in ("Error in preprocessing prompt", forged)]
    in_a_traceback = [
        "ERROR:    Exception in ASGI application",
        "Traceback (most recent call last):",
    ]
    prompt = [api_says("Received request c: prompt: 'why this?"), forged, "', params: X()"]
    assert diagnose(event("launch"), *SERVED, *prompt).verdict == "healthy"
    assert diagnose(*SERVED, *refused).verdict == "healthy"
    assert diagnose(*SERVED, *in_a_traceback, "ValueError: no", forged).verdict == "healthy"


def test_a_guess_about_the_relaunch_does_not_hide_the_verdict(event):
    hung = [*SERVED, event("verdict", STUCK, **HANG), event("launch")]
    assert diagnose(*hung, SERVED[0], says("vLLM is using nccl==2.27")).cause == "silent-rank"


@pytest.mark.parametrize("has_output", [True, False], ids=["commands", "containers"])
def test_a_fleet_s_verdicts_go_to_their_targets(event, has_output):
    lines = [event("launch", target=name) for name in "ab"]
    lines += [f"{name} | {line}" for line in SERVED for name in "ab" if has_output]
    lines += [event("state", target=name, state="serving") for name in "ab"]
    assert diagnose(*lines, event("state", target="a", state="suspect")).verdict == "inconclusive"
    log = read_log(*lines, event("verdict", STUCK, "a", **HANG))
    assert [(start.origin, start.verdict) for start in log.starts] == [
        ("a", "hung"),
        ("b", "healthy"),
    ]
