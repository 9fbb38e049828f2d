"""`--notify` and `--heartbeat`, from the real daemon to a webhook on loopback."""

import gzip
import re
import signal
import unicodedata

import pytest

from tests.harness import SUPERVISOR, cli, free_port, request
from tests.integration.simulated import QUICK, Simulated
from tests.webhook import NO_PROXY, SECRET, webhook
from vllm_supervisor.simulator.faults import Fault
from vllm_supervisor.store.database import read_recording

LOUD = "<!channel> @here *now* [fix](https://example.org/x) <b>www.example.org</b> _it_ ||is||"
STEADY = "notifications: {steady_for: 3s, heartbeat_every: 0.2s}\n"
POLICY = QUICK.replace("first: 0s}", "first: 0s}, retry_after: 1s") + STEADY
POLICY = POLICY.replace(
    "hangs:", "hangs:\n  rank-raised: {when: {rank_raised_for: 0.3s, unexplained_for: 0.3s}}"
)


def notifying(folder, *options, policy=POLICY, env=None, **more):
    env = NO_PROXY | (env or {})
    return Simulated(folder, "-tp", 2, options=options, policy=policy, env=env, **more)


def all_that_it_says_and_keeps(daemon):
    numbers = [incident["id"] for incident in daemon.incidents()]
    recordings = (read_recording(daemon.state_dir / "state.db", number) for number in numbers)
    files = [
        daemon.stdout,
        daemon.stderr,
        *filter(lambda f: f.is_file(), daemon.state_dir.rglob("*")),
    ]
    stored = [*map(gzip.decompress, filter(None, recordings)), *(f.read_bytes() for f in files)]
    shown = [daemon.ask("incidents", "--json"), daemon.ask("status", "--json")]
    served = [request(daemon.listen, route)[1] for route in ("/metrics", "/api/v1/status")]
    return "\n".join([*(data.decode("latin-1") for data in stored), *shown, *served])


def nine_crashes_give_two_messages(folder, program):
    token = folder / "token"
    crash = Fault("raise", "step", 0, token=str(token), message=LOUD)
    with (
        webhook() as chat,
        notifying(folder, "--notify", chat.url, faults=[crash], program=program) as daemon,
    ):
        for number in range(1, 10):
            daemon.wait_until("serving", restarts=number - 1)
            token.touch()
            daemon.wait_for_incident(number)
        daemon.logged("notify", 2)
        assert daemon.status()["state"] == "serving"
        assert len(daemon.events("give-up")) == 1
        assert SECRET not in all_that_it_says_and_keeps(daemon)
    opening, closing = chat.messages
    assert (opening["type"], closing["type"]) == ("failure", "success")
    assert re.fullmatch(r"vllm on \S+ is down: \S+, rank 0", opening["title"])
    assert "with 9 failures" in closing["message"]
    assert LOUD in unicodedata.normalize("NFKC", opening["message"])
    assert not re.search(r"[<@*|]|://|\]\(|example\.org|_it_", opening["message"])
    command = opening["message"].rpartition("More: vllm-supervisor ")[2]
    assert cli(*command.split()).stdout.startswith("Incident 1 of vllm: ")


@pytest.mark.variant  # test_install.py does the same with the wheel
def test_nine_crashes_give_one_opening_and_one_closing_message(tmp_path):
    nine_crashes_give_two_messages(tmp_path, SUPERVISOR)


def test_neither_a_stalled_nor_a_dead_service_delays_recovery_and_both_get_their_messages(tmp_path):
    port = free_port()
    with webhook() as stalled:
        stalled.may_answer.clear()
        urls = {"SUPERVISOR_NOTIFY": f"{stalled.url} json://127.0.0.1:{port}/{SECRET}"}
        with notifying(tmp_path, env=urls) as daemon:
            daemon.wait_for_ranks(2)[1].suspend()
            daemon.wait_for(lambda: stalled.messages and daemon.events("notify"))
            daemon.wait_for_incident(1, "recovered")
            assert {event["result"] for event in daemon.events("notify")} == {"failed"}
            assert SECRET not in str([rank.environ() for rank in daemon.wait_for_ranks(2)])

            stalled.may_answer.set()
            with webhook(port) as revived:
                daemon.wait_for(lambda: len(revived.messages) == len(stalled.messages) == 2)
            assert [message["type"] for message in revived.messages] == ["failure", "success"]
            assert daemon.metric("notifications_total", kind="message", result="failed")
            assert SECRET not in all_that_it_says_and_keeps(daemon)


def test_a_launch_that_cannot_work_is_told_before_the_exit_and_closed_by_the_next_run(tmp_path):
    with webhook() as chat:
        (file := tmp_path / "urls").write_text(f"{chat.url}\n")
        options, env = ["--notify", file], NO_PROXY
        for _ in range(2):
            with Simulated(tmp_path, "--nope", options=options, env=env) as daemon:
                assert daemon.exit_code() == 3
        (opening,) = chat.messages
        assert "The supervisor will not try again" in opening["message"]

        with notifying(tmp_path, *options) as daemon:
            daemon.logged("notify")
            assert "It has served since" in daemon.ask("incidents", "1")
            assert daemon.ask("test-notify") == "sent to the URL (JSON)\n"
    assert [message["type"] for message in chat.messages] == ["failure", "success", "info"]


def test_an_outage_that_nobody_heard_of_is_told_by_the_next_run(tmp_path):
    with webhook() as chat:
        for options in ([], ["--notify", f"http://127.0.0.1:{free_port()}"]):
            with Simulated(tmp_path, "--nope", options=options, env=NO_PROXY) as daemon:
                if options:
                    assert daemon.logged("notify")[0]["kind"] == "opening"
                    daemon.process.terminate()
                daemon.exit_code()
        with Simulated(tmp_path, "--nope", options=["--notify", chat.url], env=NO_PROXY) as daemon:
            assert daemon.exit_code() == 3
    (message,) = chat.messages
    assert "Do now: Correct the launch" in message["message"]


def test_a_url_that_a_reload_corrects_gets_the_waiting_message(tmp_path):
    (file := tmp_path / "urls").write_text(f"http://127.0.0.1:{free_port()}")
    with webhook() as chat, notifying(tmp_path, "--notify", file, policy=QUICK) as daemon:
        daemon.wait_for_ranks(2)[0].kill()
        daemon.logged("notify")
        file.write_text(chat.url)
        daemon.process.send_signal(signal.SIGHUP)
        assert " is down: " in daemon.wait_for(lambda: chat.messages)[0]["title"]
        assert any("has been removed" in event["reason"] for event in daemon.events("notify"))


def test_the_heartbeat_stops_while_the_server_needs_a_person(tmp_path):
    policy = QUICK.replace("first: 0s}", "first: 0s}, budget: {restarts: 0}") + STEADY
    with webhook() as watch, notifying(tmp_path, "--heartbeat", watch.url, policy=policy) as daemon:
        watch.statuses = [500]
        ranks = daemon.wait_for_ranks(2)
        reasons = [event["reason"] for event in daemon.logged("heartbeat", 2)]
        assert reasons == ["not sent to the URL: it answers with status 500", "sent to the URL"]

        ranks[0].kill()
        daemon.wait_until("failed")

        def beats_after(seconds):
            daemon.wait_for(lambda: daemon.metric("state_duration_seconds") > seconds)
            return len(watch.requests)

        beats = beats_after(1)
        assert beats_after(3) == beats
        daemon.ask("reset")
        daemon.wait_for(lambda: len(watch.requests) > beats)
        assert set(watch.requests) == {f"GET /{SECRET}"}
        assert SECRET not in all_that_it_says_and_keeps(daemon)
