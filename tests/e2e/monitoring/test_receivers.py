"""The Compose example's start of Alertmanager, with URLs in its variables, and what it sends."""

import re
import shlex

import pytest

from tests.e2e.monitoring.stack import ALERTMANAGER, PROJECT, Alertmanager, Webhook, run
from tests.e2e.monitoring.test_routing import Routing

NOBODY = "nobody will be told"
# With what a shell, sed, awk or YAML would take for its own.
SECRET = "/T0/it's,a:secret?a=$HOME&b=[1]{2}|\\1"


def notes(name):
    link = f"http://runbook.invalid/#{name}"
    return {"summary": f"{name} in short", "description": f"{name} at length", "runbook_url": link}


def attachments(slack):
    return [attachment for message in slack.received for attachment in message["attachments"]]


def test_slack_shows_each_firing_alerts_summary_description_and_link(tmp_path):
    names = "VllmHung", "VllmSupervisorDown"
    with Webhook() as slack, Alertmanager(tmp_path, PAGE_SLACK_URL=slack.url + SECRET) as running:
        routing = Routing(running, None)
        for name in names:
            routing.fire(name, annotations=notes(name))
        both = running.wait_for(
            lambda: [each for each in attachments(slack) if each["text"].count("Runbook") == 2]
        )[0]
        assert both["title"] == both["fallback"] == "Page: VllmHung in short"
        assert both["text"].splitlines() == [
            "VllmHung at length",
            "<http://runbook.invalid/#VllmHung|Runbook: VllmHung>",
            "",
            "*VllmSupervisorDown in short*",
            "VllmSupervisorDown at length",
            "<http://runbook.invalid/#VllmSupervisorDown|Runbook: VllmSupervisorDown>",
        ]

        def wait_for_title(title):
            return running.wait_for(lambda: [a for a in attachments(slack) if a["title"] == title])

        routing.resolve(names[0], annotations=notes(names[0]))
        assert names[0] not in wait_for_title("Page: VllmSupervisorDown in short")[0]["text"]
        routing.resolve(names[1], annotations=notes(names[1]))
        wait_for_title("Resolved: VllmSupervisorDown in short")
        routing.fire("VllmSlow", annotations=notes("VllmSlow"))
        wait_for_title("Ticket: VllmSlow in short")

        assert set(slack.paths) == {SECRET}
        assert NOBODY not in running.log()
        assert "secret" not in running.log()


def test_tickets_with_a_url_of_their_own_stay_away_from_the_pager(tmp_path):
    with (
        Webhook() as pager,
        Webhook() as slack,
        Alertmanager(tmp_path, PAGE_WEBHOOK_URL=pager.url, TICKET_SLACK_URL=slack.url) as running,
    ):
        routing = Routing(running, pager)
        routing.fire("VllmSlow", target="embed", annotations=notes("VllmSlow"))
        running.wait_for(lambda: slack.received)
        routing.fire("VllmHung", annotations=notes("VllmHung"))
        routing.wait_for_page("VllmHung")
        assert [message["commonAnnotations"] for message in pager.received] == [notes("VllmHung")]
        assert [each["title"] for each in attachments(slack)] == ["Ticket: VllmSlow in short"]


def test_the_manuals_trial_page_arrives(tmp_path):
    [command] = re.findall(
        r"amtool (.*?)\n```", (PROJECT / "docs/docker.md").read_text(), re.DOTALL
    )
    with Webhook() as pager, Alertmanager(tmp_path, PAGE_WEBHOOK_URL=pager.url) as running:
        command = re.sub(r"http://\S+", running.url, command).replace("\\\n", "")
        result = run("amtool", *shlex.split(command))
        assert result.returncode == 0, result.stderr
        [message] = running.wait_for(lambda: pager.messages("page"))
        assert message["commonAnnotations"]["summary"]


def test_without_a_url_it_runs_with_no_receiver_that_would_fail_and_says_so(tmp_path):
    with Alertmanager(tmp_path) as running:
        assert "_configs" not in running.get("/api/v2/status")["config"]["original"]
        assert NOBODY in running.log()


def test_a_receiver_that_was_written_into_the_file_still_works(tmp_path):
    with Webhook() as own:
        line = f"webhook_configs: [{{url: '{own.url}'}}]"
        text = re.sub(r"# webhook_configs: .*PAGE_.*", line, ALERTMANAGER.read_text())
        with Alertmanager(tmp_path, text, PAGE_WEBHOOK_URL=f"{own.url}/unused") as running:
            routing = Routing(running, own)
            routing.fire("VllmHung")
            routing.wait_for_page("VllmHung")
            assert own.paths == ["/"]
            assert "PAGE_WEBHOOK_URL is not used" in running.log()
            assert NOBODY not in running.log()


@pytest.mark.parametrize("url", ["127.0.0.1/secret", "http://127.0.0.1/secret\nroute:"])
def test_what_is_no_url_is_refused_by_name_and_not_repeated(tmp_path, url):
    refused = Alertmanager(tmp_path, TICKET_WEBHOOK_URL=url)
    with pytest.raises(AssertionError, match="TICKET_WEBHOOK_URL must be one URL"), refused:
        pass
    assert refused.process.returncode == 2
    assert "secret" not in refused.log()
