"""Reading URLs, and sending through the real Apprise."""

import json
import smtplib
from email import message_from_string
from unittest.mock import MagicMock

import pytest
import requests

from tests.harness import cli, free_port
from tests.webhook import NO_PROXY, SECRET, webhook
from vllm_supervisor.daemon import sender
from vllm_supervisor.daemon.destinations import heartbeat_urls
from vllm_supervisor.daemon.settings import from_file, with_destinations
from vllm_supervisor.model.states import UsageError

URL = f"https://127.0.0.1:1/{SECRET}"
OPENING = {"title": "it is down", "body": "Seen: this", "level": "failure", "key": "gpu-7/vllm/1"}
CLOSING = OPENING | {"title": "it serves again", "level": "success"}


@pytest.fixture(autouse=True)
def _no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", NO_PROXY["no_proxy"])


@pytest.fixture
def posted(monkeypatch):
    """For services whose address Apprise fixes. Nothing leaves this process."""
    bodies = []

    def post(_, method, url, data=None, **__):
        bodies.append(json.loads(data))
        return MagicMock(status_code=200, content=b"ok", text="ok")

    monkeypatch.setattr(requests.Session, "request", post)
    return bodies


@pytest.mark.parametrize(
    "content",
    [
        URL.encode(),
        f"\ufeff{URL}\r\n".encode(),
        f'# the pager\n\n  "{URL}"  # ours\n{URL},\n'.encode(),
        f'{URL},{URL};"{URL}"'.encode(),
    ],
)
def test_a_file_as_people_save_it(tmp_path, content):
    (tmp_path / "urls").write_bytes(content)
    assert heartbeat_urls(["urls"], tmp_path) == (URL,)


@pytest.mark.parametrize(
    ("content", "why"),
    [
        (URL.encode("utf-16"), "not text in UTF-8"),
        (b"# none\n", "holds no URL"),
        (f"{URL}\nURL={URL}\n".encode(), "line 2: expected URLs only"),
        (f"{URL} and more".encode(), "write a space in one as %20"),
        (f"ntfy://{SECRET}".encode(), "must be an http or https address"),
        (f"http://[{SECRET}".encode(), "must be an http or https address"),
        (" ".join(f"{URL}{n}" for n in range(17)).encode(), "16 URLs at most"),
        (URL.encode() * 2000, "longer than"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_without_quoting_it(tmp_path, content, why):
    (tmp_path / "urls").write_bytes(content)
    with pytest.raises(UsageError, match=why) as error:
        heartbeat_urls(["urls"], tmp_path)
    assert SECRET not in str(error.value)


@pytest.mark.parametrize(
    ("given", "why"),
    [
        (f"slak://{SECRET}", "knows no service"),
        (f"example.org/{SECRET}", "lacks ://"),
        ("", "empty"),
    ],
)
def test_a_bad_url_is_refused_before_anything_is_launched(tmp_path, given, why):
    done = cli("run", "--state-dir", tmp_path, "--notify", given, "--", "touch", tmp_path / "ran")
    assert (done.returncode, list(tmp_path.iterdir())) == (2, [])
    assert done.stderr.startswith("vllm-supervisor: --notify: ")
    assert why in done.stderr
    assert SECRET not in done.stderr


def test_a_url_in_the_wrong_place_is_not_quoted(tmp_path):
    (config := tmp_path / "config.yaml").write_text(
        f"version: 1\nnotify: {{{URL}}}\ntargets: {{}}\n"
    )
    for arguments in (["--config", config], ["--heartbeat", URL, URL, "--", "true"]):
        done = cli("run", "--state-dir", tmp_path, *arguments)
        assert (done.returncode, "URL" in done.stderr, SECRET in done.stderr) == (2, True, False)


def test_the_option_overrules_the_config_and_that_the_variable(tmp_path, monkeypatch):
    config = tmp_path / "config.yaml"
    plain = "version: 1\ntargets: {a: {command: [sleep, '1']}}\n"
    (tmp_path / "beside").write_text(f"{URL}/config")
    monkeypatch.setenv("SUPERVISOR_HEARTBEAT", f"{URL}/a {URL}/b")
    monkeypatch.setenv("SUPERVISOR_NOTIFY", "")

    def chosen(text, *option):
        config.write_text(text)
        settings = with_destinations(from_file(config), (), option)
        assert not settings.notify
        assert SECRET not in f"{settings} {settings.specs[0].launch.env}"
        return [url.rpartition("/")[2] for url in settings.heartbeat]

    assert chosen(plain) == ["a", "b"]
    assert chosen(f"{plain}heartbeat: beside") == ["config"]
    assert chosen(f"{plain}heartbeat: beside", f"{URL}/option") == ["option"]
    with pytest.raises(UsageError, match=r"config\.yaml:3.* heartbeat: it is neither"):
        chosen(f"{plain}heartbeat: missing")


def test_a_trial_says_how_each_url_fared():
    with webhook() as good, webhook() as refusing, webhook() as moved:
        refusing.statuses, moved.statuses = [404], [302]
        dead = f"json://127.0.0.1:{free_port()}/{SECRET}"
        done = cli(
            "test-notify", f"{good.url}//a?sig=a%2Fb+%2525&v=1&v=2", refusing.url, moved.url, dead
        )
    assert (done.returncode, done.stderr) == (1, "")
    assert done.stdout.splitlines() == [
        "sent to URL 1 (JSON)",
        "not sent to URL 2 (JSON): it answers with status 404",
        "not sent to URL 3 (JSON): it answers with status 302",
        "not sent to URL 4 (JSON): it cannot be reached",
    ]
    assert good.requests == [f"POST /{SECRET}//a?sig=a%2Fb+%2525&v=1&v=2"]
    assert good.messages[0]["title"].startswith("Trial message")


def test_pagerduty_resolves_the_page_that_it_opened(posted):
    for message in (OPENING, CLOSING):
        assert not sender._send("pagerduty://integration@api", message)["problem"]
    events = [(body["event_action"], body["dedup_key"]) for body in posted]
    assert events == [("trigger", OPENING["key"]), ("resolve", OPENING["key"])]
    assert posted[0]["payload"]["severity"] == "critical"


@pytest.mark.parametrize(
    ("url", "service"),
    [
        ("https://hooks.slack.com/services/T0000000/B0000000/xxxxxxxxxxxxxxxxxxxxxxxx", "Slack"),
        ("workflows://example.org/0123abcd/signature", "Power Automate / Workflows (for MSTeams)"),
        ("ntfys://example.org/topic", "ntfy"),
    ],
)
def test_a_chat_takes_one_line(posted, url, service):
    assert sender._send(url, OPENING) == {"service": service, "problem": None}
    assert all(words in json.dumps(posted) for words in ("it is down", "Seen: this"))


def test_e_mail_takes_one_line(monkeypatch):
    monkeypatch.setattr(smtplib, "SMTP", server := MagicMock())
    server().sendmail.return_value = {}
    url = "mailtos://user:password@example.org?to=on-call@example.org"
    assert sender._send(url, OPENING) == {"service": "E-Mail", "problem": None}
    _, recipients, text = server().sendmail.call_args.args
    assert (recipients, message_from_string(text)["Subject"]) == (
        ["on-call@example.org"],
        "it is down",
    )
